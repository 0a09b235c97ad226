"""Clipped sums worked out slowly, one record at a time, and the neighbours that they are tried on."""

import pytest
import torch

from privateset.methods.matching.planning import fast_plan
from privateset.methods.matching.plans import FastPlan, ImagePaperPlan
from privateset.methods.method import Setup
from privateset.methods.text.objectives import ProbePlan
from privateset.privacy.records import Records
from privateset.privacy.stages import Budget
from privateset.system.labelling import Modality, Schema

SHAPE = (1, 8, 8)

_ONE_STEP = {"spc": 2, "steps": 1, "sample_rate": 1.0, "expected_batch_size": 1.0}
FAST = FastPlan(
    preset="fast",
    **_ONE_STEP,
    learning_rate=0.01,
    bound=0.5,
    prior="pixels",
    start_rounds=0,
    start_share=0.0,
    start_sample_rate=1.0,
    textures=False,
    augmented=1,
    life=0,
    trained=0.0,
    jitter=0.0,
    blur=0.0,
    pooled=0.0,
    whitening=0.0,
    smoothing=0.0,
    colour=1.0,
    ridge=0.1,
    temperature=8.0,
    mean_weight=40.0,
    head_weight=8.0,
    mlp_weight=0.0,
    class_weights=(1.0, 0.5, 0.25),
    class_shares=(0.2, 0.3, 0.5),
)
PAPER = ImagePaperPlan(
    preset="paper",
    **_ONE_STEP,
    learning_rate=0.1,
    bound=0.1,
    prior="pixels",
    outer=1,
    batches=1,
    inner=0,
    distance="rows",
    shared_augment=False,
)
PROBE = ProbePlan(
    preset="fast",
    **_ONE_STEP,
    learning_rate=0.1,
    bound=0.5,
    prior="tokens",
    tokens=4,
    temperature=3.0,
    mean_weight=1.0,
    class_shares=(0.2, 0.3, 0.5),
)


def planned_fast(options, size, shape, classes, eps, device="cpu"):
    """The plan of the fast preset for these public values, at δ = 1e-5."""
    schema = Schema(Modality.IMAGE, tuple(map(str, range(classes))), shape)
    return fast_plan(options, Setup(schema, Budget(eps, 1e-5), torch.device(device)), size, eps, 1e-5)


PEOPLE = torch.tensor([0, 1, 2, 0, 0, 3, 1, 4, 0, 2, 0, 0])


def with_unit(records, pixel, copies):
    """One more unit, placed first so that every other record moves within its batch."""
    x = pixel * torch.rand(copies, *SHAPE)
    owner = None if records.owner is None else torch.cat([torch.zeros(copies, dtype=torch.int64), records.owner + 1])
    return Records(torch.cat([x, records.x]), torch.cat([torch.arange(copies) % 3, records.y]), records.classes, owner)


def slow_sum(vectors, owner, bound):
    units = [sum(v for v, o in zip(vectors, owner, strict=True) if o == unit) for unit in set(owner)]
    return sum(vector * min(1, bound / vector.norm()) for vector in units)


def assert_close(fast, slow):
    assert (fast.flatten() - slow.flatten()).norm() <= 1e-3 * slow.norm()


def owners(records):
    return list(range(len(records.y))) if records.owner is None else records.owner.tolist()


by_record_and_person = pytest.mark.parametrize(
    ("owner", "micro_batch_size"), [(None, 5), (PEOPLE, 64), (PEOPLE, 4)], ids=["records", "people", "people in pieces"]
)
