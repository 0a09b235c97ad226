"""Tests 2 and 3 of docs/privacy.md, for every query: neighbours and oracles."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from privateset.methods import merf
from privateset.methods.dpsgd.baseline import Baseline
from privateset.methods.dpsgd.queries import predictor_query
from privateset.methods.matching import kmeans
from privateset.methods.matching.fast import LastLayerMatching
from privateset.methods.matching.last_layer import BIAS, LinearHead, last_layer_query
from privateset.methods.matching.paper import WholeGradientMatching
from privateset.methods.matching.textures import Textures
from privateset.models.architecture import Architecture
from privateset.models.classifiers import CLASSIFIERS
from privateset.models.fused.classifier import FusedConvNet
from privateset.models.predictors import Network, ScatteringHead
from privateset.privacy.gradients import gradient_query
from privateset.privacy.layerwise import is_plain
from privateset.privacy.query import Part, Query, Vectors
from privateset.privacy.records import Records
from privateset.privacy.size import histogram_query
from tests.support.data import CPU, noiseless, private_data, random_records
from tests.support.oracles import (
    FAST,
    PAPER,
    PEOPLE,
    SHAPE,
    assert_close,
    by_record_and_person,
    owners,
    slow_sum,
    with_unit,
)


class Tied(nn.Module):
    """What Opacus's hooks get wrong: a weight reused through F.linear, and an in-place layer."""

    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, classes)

    def forward(self, x):
        return self.last(F.linear(F.relu(self.first(x.flatten(1)), inplace=True), self.first.weight))


class Branching(Tied):
    """It passes any probe, and mixes records only when one is extreme. Its branch also defeats vmap."""

    def forward(self, x):
        return super().forward(x + x.mean(0) if x.max() > 500 else x)


def fast_query(arch, **changes):
    return LastLayerMatching(replace(FAST, **changes), [arch], SHAPE, 3, CPU).query_and_loss(torch.rand(6, *SHAPE), 0)[
        0
    ]


def paper_query(arch, **changes):
    return WholeGradientMatching(replace(PAPER, **changes), [arch], SHAPE, 3, CPU).query_and_loss(
        torch.rand(6, *SHAPE), 0
    )[0]


def baseline_query(arch):
    return Baseline(arch.build(SHAPE, 5), not arch.factory).query(private_data(random_records(3)), [4, 0, 2])


def plain(shape, classes):
    """Stock layers with what the built-in networks lack: a stride, no bias and a linear map of rows."""
    return nn.Sequential(
        nn.Conv2d(1, 4, (3, 2), stride=(2, 1), padding=(0, 1), bias=False),
        nn.GroupNorm(2, 4),
        nn.Linear(9, 5),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(60, classes),
    )


def published_query(name, factory=None):
    return predictor_query(Network(Architecture(name, factory), SHAPE, 3, CPU))


QUERIES = {
    "count": lambda: histogram_query(1, 64),
    "histogram": lambda: histogram_query(3, 64),
    "k-means": lambda: kmeans.cluster_query(torch.rand(3, 2, *SHAPE), SHAPE, is_first=False),
    "textures": lambda: Textures.guessed(torch.rand(3, *SHAPE), torch.ones(3)).query(SHAPE),
    "fast": lambda: fast_query(Architecture("convnet")),
    "fast, pupils": lambda: fast_query(Architecture("convnet"), life=5, mlp_weight=1, blur=2),
    "fast, many": lambda: fast_query(Architecture("convnet"), trained=1, whitening=170, pooled=1, jitter=2),
    "fast, one task": lambda: fast_query(Architecture("convnet"), head_weight=0),
    "fast, lenet": lambda: fast_query(Architecture("lenet")),
    "fast, user's": lambda: fast_query(Architecture("tied", Tied)),
    "fast, branching": lambda: fast_query(Architecture("branching", Branching)),
    "paper": lambda: paper_query(Architecture("lenet")),
    "paper, convnet": lambda: paper_query(Architecture("convnet-16")),
    "paper, augmented": lambda: paper_query(Architecture("mlp"), shared_augment=True),
    "paper, user's": lambda: paper_query(Architecture("tied", Tied)),
    "paper, branching": lambda: paper_query(Architecture("branching", Branching)),
    "merf": lambda: merf.embedding_query(torch.randn(64, 16), SHAPE, 3),
    "publish, ghost": lambda: published_query("mlp"),
    "publish, plain": lambda: published_query("plain", plain),
    "dp-sgd": lambda: baseline_query(Architecture("convnet-8")),
    "dp-sgd, branching": lambda: baseline_query(Architecture("branching", Branching)),
}


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr("privateset.privacy.clipping._BLOCK", 5)  # So that people straddle blocks.
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("pixel", "copies"),
    [(1, 1), (1e3, 1), (1e30, 1), (math.nan, 1), (math.inf, 5), (1e3, 5), (1, 1000), (math.nan, 300)],
)
@pytest.mark.parametrize("name", QUERIES)
def test_one_more_unit_moves_each_sum_by_at_most_its_bound(name, pixel, copies):
    query, records = QUERIES[name](), random_records(12, None if copies == 1 else PEOPLE)
    before, after = noiseless(records, query), noiseless(with_unit(records, pixel, copies), query)
    for part, a, b in zip(query.parts, before, after, strict=True):
        change = torch.linalg.vector_norm(b - a, 2 if query.mechanism == "gaussian" else 1)
        assert change <= part.bound  # A NaN fails this too.
        assert pixel != 1 or change > 1e-3 * part.bound


def test_huge_vectors_that_nearly_cancel_stay_within_the_bound():
    query = Query((Part((1, 64), 1.0),), lambda batch: [Vectors(torch.ones(len(batch.y), 1), batch.x.flatten(1))])
    for size in (1e4, 1e9, 1e18, 1e37):
        x = size * torch.rand(2, *SHAPE)
        x[1] = -x[0]
        x[:, 0, 0, 0] = 50
        person = Records(x, torch.zeros(2, dtype=torch.int64), ("a",), torch.zeros(2, dtype=torch.int64))
        assert noiseless(person, query)[0].norm() <= 1


def test_a_unit_with_one_nan_record_adds_nothing():
    query, records = QUERIES["fast"](), random_records(12, PEOPLE)
    neighbour = with_unit(records, 1, 3)
    neighbour.x[1, 0, 2, 2] = math.nan
    torch.testing.assert_close(noiseless(neighbour, query), noiseless(records, query), atol=1e-5, rtol=0)


def check_whole_gradients(network, built_in, owner, micro_batch_size):
    records = random_records(12, owner)
    gradients = [
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(F.cross_entropy(network(x[None]), y[None]), network.parameters())]
        )
        for x, y in zip(records.x, records.y, strict=True)
    ]
    bound = torch.stack(gradients).norm(dim=1).median().item()  # Some are clipped and some are not.
    query = replace(gradient_query(network, SHAPE, bound, lambda x: x, built_in), micro_batch_size=micro_batch_size)
    assert_close(noiseless(records, query)[0], slow_sum(gradients, owners(records), bound))
    assert all(weight.grad is None and not hasattr(weight, "grad_sample") for weight in network.parameters())


@by_record_and_person
@pytest.mark.parametrize("build", [CLASSIFIERS["convnet"], CLASSIFIERS["mlp"], plain, Tied, Branching])
def test_whole_gradients_equal_autograd_on_one_record_at_a_time(build, owner, micro_batch_size):
    check_whole_gradients(build(SHAPE, 3), build is CLASSIFIERS["convnet"], owner, micro_batch_size)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_layer_by_layer_gives_the_true_gradients_of_every_classifier(name, monkeypatch):
    monkeypatch.setattr(FusedConvNet, "suits", lambda _: False)  # As on a GPU.
    check_whole_gradients(CLASSIFIERS[name](SHAPE, 3, 8), True, None, 5)


def reused():
    layer = nn.Linear(64, 64)
    return [layer, nn.Tanh(), layer]


def hooked():
    layer = nn.Linear(64, 64)
    layer.register_forward_hook(lambda layer, given, output: F.linear(output, layer.weight))
    return [layer]


@pytest.mark.parametrize("layers", [reused, hooked, lambda: [nn.Linear(64, 64), nn.ReLU(inplace=True)]])
def test_a_row_of_stock_layers_that_hooks_would_get_wrong_is_right(layers):
    check_whole_gradients(nn.Sequential(nn.Flatten(), *layers(), nn.Linear(64, 3)), False, None, 5)


STOCK = {
    "grouped": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2),
    "dilated": lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, bias=False),
    "uneven": lambda: nn.Conv2d(4, 4, (1, 3), padding=(0, 1)),
    "layer norm": lambda: nn.LayerNorm((4, 8, 8)),
    "layer norm of rows": lambda: nn.LayerNorm(8),
    "layer norm with no weights": lambda: nn.LayerNorm(8, elementwise_affine=False),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
}
NOT_STOCK = {
    "reflected": lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "layer norm with no bias": lambda: nn.LayerNorm(8, bias=False),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", STOCK | NOT_STOCK)
def test_the_layers_that_opacus_serves_equal_autograd(name, layout):
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), (STOCK | NOT_STOCK)[name](), nn.Flatten(), nn.Linear(256, 3)
    network = nn.Sequential(*layers).to(memory_format=layout)
    assert is_plain(network) == (name in STOCK)
    check_whole_gradients(network, False, None, 5)


@by_record_and_person
def test_a_scattering_heads_sum_equals_autograd_on_one_image_at_a_time(owner, micro_batch_size):
    learner, images = ScatteringHead(SHAPE, 3, CPU), random_records(12, owner)
    nn.init.normal_(learner.network.weight, std=0.1)
    losses = (
        F.cross_entropy(learner.network(learner.convert(x[None]).float()), y[None])
        for x, y in zip(images.x, images.y, strict=True)
    )
    slow = [
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, learner.network.parameters())]) for loss in losses
    ]
    [fast] = noiseless(
        replace(images, x=learner.convert(images.x)),
        replace(predictor_query(learner), micro_batch_size=micro_batch_size),
    )
    assert_close(fast, slow_sum(slow, owners(images), 1.0))


@by_record_and_person
def test_last_layer_sums_equal_autograd_on_one_record_at_a_time(owner, micro_batch_size):
    records, means = random_records(12, owner), 0.1 * torch.randn(3, 10)
    people = owners(records)
    weights = [FAST.class_weights[y] / math.sqrt(people.count(p)) for y, p in zip(records.y, people, strict=True)]
    backbones = [nn.Sequential(nn.Flatten(), nn.Linear(64, width)).requires_grad_(False) for width in (10, 7)]
    linear_heads = [
        LinearHead(backbone, None, 0.3 * torch.randn(backbone[1].out_features + 1, 3)) for backbone in backbones
    ]
    gaps, *heads = noiseless(records, last_layer_query(linear_heads, means, FAST, micro_batch_size))

    residuals = []
    for x, y, weight in zip(records.x, records.y, weights, strict=True):
        centres = means.clone().requires_grad_()
        [pull] = torch.autograd.grad(-(backbones[0](x[None])[0] - centres[y]).square().sum() / 2, centres)
        residuals.append(weight * pull * min(1, 1 / pull.norm()))
    assert_close(gaps, slow_sum(residuals, people, 1.0))
    for head, fast in zip(linear_heads, heads, strict=True):
        gradients = []
        for x, y, weight in zip(records.x, records.y, weights, strict=True):
            layer, z = (FAST.temperature * head.weights).requires_grad_(), head.features(x[None])[0]
            logits = torch.cat([z, torch.tensor([BIAS])]) @ layer + torch.tensor(FAST.class_shares).log()
            [gradient] = torch.autograd.grad(F.cross_entropy(logits, y), layer)
            gradients.append(weight * gradient.T * min(1, FAST.bound / gradient.norm()))
        assert_close(fast, slow_sum(gradients, people, FAST.bound))


@by_record_and_person
def test_cluster_sums_equal_a_loop_over_the_records(owner, micro_batch_size):
    records, centres = random_records(12, owner), torch.rand(3, 2, *SHAPE)
    query, people = (
        replace(kmeans.cluster_query(centres, SHAPE, is_first=False), micro_batch_size=micro_batch_size),
        owners(records),
    )
    sums, counts = torch.zeros(12, 3, 2, *SHAPE), torch.zeros(12, 3, 2)
    for index, (x, y) in enumerate(zip(records.x, records.y, strict=True)):
        nearest = min(range(2), key=lambda cluster: (x - centres[y, cluster]).norm())
        counts[index, y, nearest] = 1 / people.count(people[index])
        sums[index, y, nearest] = (x - centres[y, nearest]) * counts[index, y, nearest]
    for fast, slow, part in zip(noiseless(records, query), (sums, counts), query.parts, strict=True):
        assert_close(fast, slow_sum(slow, people, part.bound))


@by_record_and_person
def test_the_embedding_equals_a_loop_over_the_records(owner, micro_batch_size):
    records, frequencies = random_records(12, owner), torch.randn(64, 5)
    rows, people = torch.zeros(12, 3, 10), owners(records)
    for index, (x, y) in enumerate(zip(records.x, records.y, strict=True)):
        waves = torch.exp(1j * (x.flatten() @ frequencies))
        rows[index, y] = torch.cat([waves.real, waves.imag]) / math.sqrt(5) / people.count(people[index])
    [fast] = noiseless(records, replace(merf.embedding_query(frequencies, SHAPE, 3), micro_batch_size=micro_batch_size))
    assert_close(fast, slow_sum(rows, people, 1.0))


def test_a_person_counts_once_across_their_classes():
    records = replace(random_records(5, torch.tensor([0, 0, 0, 0, 1])), y=torch.tensor([0, 0, 0, 1, 2]))
    assert noiseless(records, histogram_query(3, 64))[0].flatten().tolist() == pytest.approx([0.75, 0.25, 1], rel=1e-3)
    assert noiseless(records, histogram_query(1, 2))[0].item() == pytest.approx(2, rel=1e-3)
