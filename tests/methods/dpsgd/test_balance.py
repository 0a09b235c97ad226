"""`publish` treats the classes alike."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import privateset
from privateset.methods.dpsgd import balance
from privateset.methods.dpsgd.balance import class_offsets, rates_query
from privateset.methods.dpsgd.queries import BOUND, predictor_query
from privateset.models.architecture import Architecture
from privateset.models.encoders.text import TextEncoder
from privateset.models.predictors import AdaptedEncoder, Network
from privateset.models.pretrained import PAD
from privateset.privacy.gradients import trainable
from privateset.privacy.records import Records
from privateset.privacy.size import PublicSize
from tests.support.data import CPU, noiseless, random_records, stripes
from tests.support.oracles import PEOPLE, SHAPE, assert_close, owners, slow_sum
from tests.support.stopping import stop_at_checkpoint

OFFSETS = (1.5, -4.0, 0.5)


class Residual(nn.Module):
    """A user's network that is not a row of stock layers, and has no last bias."""

    def __init__(self, shape, classes):
        super().__init__()
        self.linear = nn.Linear(math.prod(shape), classes, bias=False)

    def forward(self, x):
        return self.linear(x.flatten(1)) + x.flatten(1)[:, :3]


def plain(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


NETWORKS = [
    Architecture("mlp"),
    Architecture("convnet-16"),
    Architecture("plain", plain),
    Architecture("own", Residual),
]


def with_several_labels(records):
    return replace(records, y=(torch.arange(3 * len(records.y)).view(-1, 3) % 4 < 2).long())


def slow_gradients(network, inputs, labels):
    gradients = []
    for x, y in zip(inputs, labels, strict=True):
        logits = network(x[None])[0] + torch.tensor(OFFSETS)
        if y.ndim:
            loss = F.binary_cross_entropy_with_logits(logits, y.float(), reduction="sum")
        else:
            loss = -logits.log_softmax(0)[y]
        parts = torch.autograd.grad(loss, list(trainable(network).values()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    return gradients


@pytest.mark.parametrize("arch", NETWORKS, ids=lambda arch: arch.name)
@pytest.mark.parametrize(("owner", "multi_label"), [(None, False), (PEOPLE, False), (PEOPLE, True)])
def test_the_sum_with_offsets_equals_autograd_on_one_record_at_a_time(arch, owner, multi_label):
    torch.manual_seed(0)
    predictor = Network(arch, SHAPE, 3, CPU)
    records = random_records(12, owner)
    if multi_label:
        records = with_several_labels(records)
    before = predictor.weights()
    [fast] = noiseless(records, predictor_query(predictor, OFFSETS))
    slow = slow_gradients(predictor.network, predictor.prepare(records.x), records.y)
    assert_close(fast, slow_sum(slow, owners(records), BOUND))
    torch.testing.assert_close(predictor.weights(), before, rtol=0, atol=0)


def test_loras_sum_with_offsets_equals_autograd_on_one_text_at_a_time(tiny_encoder):
    predictor = AdaptedEncoder(TextEncoder(tiny_encoder, CPU), 8, 3)
    for weight in trainable(predictor.network).values():
        nn.init.normal_(weight, std=0.01)
    records = Records(predictor.convert(["the", "the was", "today was the", "was"]), torch.arange(4) % 3, tuple("abc"))
    slow = slow_gradients(predictor.network, [row[row != PAD].long() for row in records.x], records.y)
    assert_close(noiseless(records, predictor_query(predictor, OFFSETS))[0], slow_sum(slow, owners(records), BOUND))


@pytest.mark.parametrize("pixel", [1e3, 1e30, math.nan])
def test_one_more_person_moves_each_sum_by_at_most_its_bound(pixel):
    records = with_several_labels(random_records(12, PEOPLE))
    neighbour = replace(
        records,
        x=torch.cat([records.x, torch.full((300, *SHAPE), pixel)]),
        y=torch.cat([records.y, torch.ones(300, 3, dtype=torch.int64)]),
        owner=torch.cat([PEOPLE, torch.full((300,), int(PEOPLE.max()) + 1)]),
    )
    for query in (predictor_query(Network(NETWORKS[0], SHAPE, 3, CPU), OFFSETS), rates_query(3)):
        change = noiseless(neighbour, query)[0] - noiseless(records, query)[0]
        assert change.norm() <= query.parts[0].bound


def test_the_counts_of_labels_equal_those_of_one_record_at_a_time():
    records = with_several_labels(random_records(12, PEOPLE))
    people = owners(records)
    count = torch.tensor([0.2 * math.sqrt(3)])
    rows = [torch.cat([y, count]) / math.sqrt(people.count(p)) for y, p in zip(records.y, people, strict=True)]
    assert_close(noiseless(records, rates_query(3))[0], slow_sum(rows, people, math.sqrt(3)))


def test_offsets_follow_the_counts_only_as_far_as_their_noise_allows():
    rare, common = class_offsets(PublicSize(2500, (100, 2400), noise=0))
    assert common - rare == pytest.approx(2 * math.log(24))
    assert class_offsets(PublicSize(900, (250, 350, 300), noise=50)) == ()
    assert class_offsets(PublicSize(900)) == ()
    empty, rare, _ = class_offsets(PublicSize(2500, (3, 100, 2400), noise=10))
    assert rare < -5 < -0.5 < empty


def faint(count, seed):
    """Two classes that overlap, so that a classifier gains by never naming a rare one."""
    x, y = stripes(count, seed, shape=(8, 8), classes=2)
    return (0.12 * x + np.random.default_rng(seed).normal(100, 30, x.shape)).clip(0, 255).astype(np.uint8), y


@pytest.mark.parametrize("case", ["records", "people", "several labels"])
def test_a_class_with_4_percent_of_the_records_is_predicted(source, monkeypatch, case):
    x, y = faint(4800, seed=0)
    is_kept = (y == 0) | (np.arange(4800) < 200)
    x, y = x[is_kept], y[is_kept]
    test_x, test_y = faint(400, seed=1)
    options = {"arch": plain, "epochs": 20, "learning_rate": 0.05, "progress": False}
    if case == "people":
        options["unit"] = [f"{label} {row // 4}" for row, label in enumerate(y)]
    if case == "several labels":
        options["labels"] = ["common", "rare"]
        y = np.eye(2, dtype=int)[y]

    def recalls():
        logits = privateset.publish((x, y), 8, **options).logits(test_x[:, None]).numpy()
        says_rare = logits[:, 1] > (0 if case == "several labels" else logits[:, 0])
        return (~says_rare[test_y == 0]).mean(), says_rare[test_y == 1].mean()

    assert min(recalls()) > 0.55
    monkeypatch.setattr(balance, "STRENGTH", 0)
    assert recalls()[1] < 0.2


@pytest.mark.parametrize("checkpoint", [1, 4])
def test_a_run_with_several_labels_resumes_with_its_counts(tiny, tmp_path, monkeypatch, checkpoint):
    x, y = stripes(150)
    data = (x, np.eye(3, dtype=int)[y])
    options = {"labels": ["a", "b", "c"], "epochs": 10, "batch_size": 150, "records": 150, **tiny}
    unbroken = privateset.publish(data, math.inf, **options)
    assert unbroken.recipe["settings"]["label_events"] == 1
    stop_at_checkpoint(monkeypatch, checkpoint)
    with pytest.raises(KeyboardInterrupt):
        privateset.publish(data, math.inf, out=tmp_path / "model", **options)
    resumed = privateset.publish(data, math.inf, out=tmp_path / "model", resume=True, **options)
    torch.testing.assert_close(resumed.weights, unbroken.weights)
