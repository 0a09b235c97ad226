"""Clipped sums worked out slowly, one record at a time, and the neighbours that they are tried on."""

import pytest
import torch

from privateset.methods.matching.recipes import Recipe
from privateset.privacy.records import Records

SHAPE = (1, 8, 8)


FAST = Recipe(
    "fast", 2, 1, 1.0, 1.0, 0.01, bound=0.5, augmented=1, class_weights=(1.0, 0.5, 0.25), class_shares=(0.2, 0.3, 0.5)
)


PAPER = Recipe("paper", 2, 1, 1.0, 1.0, 0.1, bound=0.1)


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
