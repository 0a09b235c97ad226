"""A Dataset's random transforms: no record may shift the draws of the others."""

import random
from itertools import count

import numpy as np
import pytest
import torch

from privateset import InputError
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from tests.support.expected import GREY, NAMES, assert_holds

GLOBAL = {"torch": lambda: float(torch.rand(())), "numpy": np.random.rand, "random": random.random}


class Flat(torch.utils.data.Dataset):
    """Each image is one grey, which is drawn at random."""

    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return np.full((8, 8), self.draw(), np.float32), index % 2


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def streamed(draw):
    return Stream(lambda: map(Flat(draw).__getitem__, range(200)))


def seed():
    for function in (torch.manual_seed, np.random.seed, random.seed):
        function(0)


@pytest.mark.parametrize("kind", [Flat, streamed])
@pytest.mark.parametrize("name", GLOBAL)
def test_the_draws_are_fresh_for_each_record_and_the_callers_generators_stay_put(kind, name):
    seed()
    expected, greys = GLOBAL[name](), []
    for _ in range(2):
        seed()
        greys.append(read(kind(GLOBAL[name]), ReadOptions()).x[:, 0, 0, 0])
        assert GLOBAL[name]() == expected
    assert (greys[0] == greys[1]).sum() < 20  # By chance, one in 255 agree.
    assert len(greys[0].unique()) > 100


@pytest.mark.parametrize("kind", [Flat, streamed])
@pytest.mark.parametrize("state", ["generator", "rare change"])
def test_a_dataset_with_a_generator_or_a_state_of_its_own_is_refused(kind, state):
    calls = count()
    draw = random.Random(0).random if state == "generator" else lambda: float(next(calls) == 301)
    with pytest.raises(InputError, match="state of its own"):
        read(kind(draw), ReadOptions())
    assert len(read(kind(draw), ReadOptions(classes=("0", "1"), scoring=True)).y) == 200


def test_a_stream_may_shuffle_or_be_readable_only_once():
    pairs, shuffler = list(zip(GREY, NAMES, strict=True)), random.Random(0)
    once = iter(pairs)
    for items in (lambda: shuffler.sample(pairs, len(pairs)), lambda: once):
        assert_holds(read(Stream(items), ReadOptions()), GREY, NAMES)
