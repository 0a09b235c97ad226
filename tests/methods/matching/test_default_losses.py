"""The fast preset's losses, against the objectives that they stand for, written out with plain autograd."""

import copy
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from privateset.methods.matching import backbones, fast, last_layer, proxies
from privateset.methods.text import objectives
from privateset.models.architecture import Architecture
from privateset.models.classifiers import mlp
from privateset.models.features import random_kernels
from privateset.models.probe import Probe
from privateset.privacy.records import Records
from tests.support.data import CPU, noiseless, random_records
from tests.support.oracles import FAST, PROBE

SHAPE, LABELS = (2, 16, 16), torch.tensor([0, 0, 1, 1, 2, 2])
# No record reaches the bound, since clipping has its own tests. The expected batch is not the 12 that are drawn.
UNCLIPPED = {"expected_batch_size": 10.0, "bound": 1e3, "temperature": 3.0}
PLAN = replace(FAST, augmented=0, **UNCLIPPED)
SHARES = torch.tensor(PLAN.class_shares)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same_gradient(objective, samples, records, expected):
    query, loss = objective.query_and_loss(samples, 0)
    [found], [slow] = (torch.autograd.grad(value, samples) for value in (loss(noiseless(records, query)), expected))
    assert (found - slow).norm() < 2e-3 * slow.norm()


def with_bias(z):
    return torch.cat([z, torch.full((len(z), 1), 0.3)], dim=1)


def convnet(x, kernels, blur):
    for kernel in kernels:
        x = F.avg_pool2d(F.instance_norm(F.conv2d(x, kernel, padding=1)).relu(), 2)
    return (x + blur * x.mean((2, 3), keepdim=True)).flatten(1)  # Each of 2 × 2 cells has them all around it.


def scaled(ours, theirs):
    """Both sets of features in the samples' units, which count as constants."""
    centre, scale = ours.detach().mean(0), ours.detach().var(0, correction=0).sum().sqrt()
    return (ours - centre) / scale, (theirs - centre) / scale


def misfit(ours, labels, theirs, y):
    """Each record's cross-entropy under the ridge regression on the samples, over the temperature."""
    z, targets = with_bias(ours).double(), torch.eye(3).double()[labels] - 1 / 3
    head = torch.linalg.solve(z.T @ z + PLAN.ridge * torch.eye(z.shape[1]), z.T @ targets).float()
    logits = PLAN.temperature * with_bias(theirs) @ head + SHARES.log()
    return F.cross_entropy(logits, y, reduction="none") / PLAN.temperature


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"head_weight": 0},
        {"mean_weight": 0, "augmented": 2},
        {"mean_weight": 5, "mlp_weight": 3, "blur": 2},
        {"mean_weight": 0, "whitening": 170, "blur": 2, "pooled": 1},
    ],
    ids=["both terms", "the means", "the head, with copies", "with the MLP", "whitened"],
)
def test_images_descend_the_records_loss_at_the_samples_head_and_the_gap_between_class_means(monkeypatch, changes):
    plan, records = replace(PLAN, **changes), random_records(12, shape=SHAPE)
    kernels, network = random_kernels(SHAPE[0], CPU), mlp(SHAPE, 3)
    monkeypatch.setattr(backbones, "random_kernels", lambda *_: kernels)
    monkeypatch.setattr(proxies, "mlp", Mock(return_value=copy.deepcopy(network)))
    monkeypatch.setattr(fast, "paper_augmentation", lambda _: lambda x: x.flip(3))
    monkeypatch.setattr(fast, "MLP_COPIES", 6)
    monkeypatch.setattr(last_layer, "MEAN_BOUND", 1e3)

    samples = (torch.rand(6, *SHAPE) * torch.tensor([1, 0.6]).view(2, 1, 1)).requires_grad_()
    deviation, mean = torch.std_mean(samples.detach(), (0, 2, 3), correction=0, keepdim=True)
    x, real, y = (samples - mean) / deviation, (records.x - mean) / deviation, records.y
    seen, labels = (torch.cat([x, x.flip(3)]), LABELS.repeat(2)) if plan.augmented else (x, LABELS)
    ours, theirs = scaled(*(convnet(images, kernels, plan.blur + plan.pooled) for images in (seen, real)))
    means = torch.stack([ours[:6][label == LABELS].mean(0) for label in range(3)])
    losses = plan.mean_weight * (theirs - means[y]).square().sum(1) / 2 / (3 * SHARES[y])
    losses = losses + plan.head_weight * misfit(ours, labels, theirs, y)

    F.cross_entropy(network(x.detach().flip(3)), LABELS).backward()
    torch.optim.SGD(network.parameters(), 0.05).step()
    hidden = torch.nn.Sequential(*list(network.children())[:-1])
    ours, theirs = scaled(hidden(x.flip(3)), hidden(real))
    losses = losses + plan.mlp_weight * misfit(ours, LABELS, theirs, y)

    expected = torch.tensor(plan.class_weights)[y] @ losses / plan.expected_batch_size
    objective = fast.LastLayerMatching(plan, [Architecture("convnet")], SHAPE, 3, CPU)
    assert_same_gradient(objective, samples, records, expected)


@pytest.mark.parametrize("most_tokens", [24, 8], ids=["whole", "recomputed"])
@pytest.mark.parametrize("mean_weight", [0, 30])
def test_texts_turn_the_samples_gradient_to_the_records_and_close_the_gap_between_means(
    monkeypatch, mean_weight, most_tokens
):
    monkeypatch.setattr(objectives, "MAX_TOKENS", most_tokens)
    plan, mixing = replace(PROBE, mean_weight=mean_weight, **UNCLIPPED), torch.randn(5, 8)
    encoder = SimpleNamespace(device=CPU, pooled=lambda x, quick=False: F.normalize((x @ mixing).tanh().mean(1)))
    samples = torch.randn(6, 4, 5, requires_grad=True)
    ours = encoder.pooled(samples)
    probe = Probe.fitted(ours, LABELS, 3)
    theirs, y = probe.centre + 0.8 * F.normalize(torch.randn(12, 8) + 0.5), torch.arange(12) % 3  # Within the bound.

    def gradient(features, labels, head, offsets):
        head = head.clone().requires_grad_()
        loss = F.cross_entropy(with_bias(features - probe.centre) @ head + offsets, labels, reduction="sum")
        return torch.autograd.grad(loss, head, create_graph=True)[0]

    agreement = gradient(ours, LABELS, probe.head, 0) * gradient(theirs, y, 3 * probe.head, SHARES.log())
    gap = (theirs - ours.mean(0)).square().sum() / 2
    expected = (mean_weight * gap - 10 * agreement.sum()) / plan.expected_batch_size
    objective = objectives.ProbeMatching(plan, encoder, "abc")
    assert_same_gradient(objective, samples, Records(theirs, y, tuple("abc")), expected)
