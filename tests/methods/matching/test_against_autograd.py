"""Whole steps without noise, against the algorithms written out slowly with plain autograd."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from privateset.methods.dpsgd.baseline import Baseline, BaselinePlan
from privateset.methods.matching.images import image_loop
from privateset.methods.matching.planning import image_paper_plan
from privateset.methods.matching.plans import STEPS
from privateset.methods.state import State
from privateset.models.architecture import Architecture
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget, Event
from privateset.system.method_options import MatchingOptions
from tests.support.data import CPU, random_records

RECORDS = random_records(12, shape=(1, 16, 16))
CONVNET = Architecture("convnet-16")


# The mean and the deviation that the paper preset normalises by, which it holds in float32.
GREY = torch.tensor(0.3).item()


def records():
    return replace(RECORDS, x=RECORDS.x.to(torch.get_default_dtype()))


def without_noise(steps):
    data = PrivateData(records(), Budget(math.inf, 1e-5), CPU)
    data.plan(math.inf, 1e-5, {STEPS: Event("gaussian", 0, 1, steps)})
    return data


def gradient(network, x, y, **options):
    return torch.autograd.grad(F.cross_entropy(network(x), y), list(network.parameters()), **options)


def clipped_mean(network, labels, bound):
    total = [torch.zeros_like(weight) for weight in network.parameters()]
    for x, y in zip(records().x, labels, strict=True):
        own = gradient(network, (x[None] - GREY) / GREY, y[None])
        norm = math.sqrt(sum(part.square().sum() for part in own))
        for running, part in zip(total, own, strict=True):
            running += part * min(1, bound / norm) / len(labels)
    return total


def paper_error(monkeypatch, steps, seed):
    """How far the samples end from those of the published algorithm, as a share of how far they moved."""
    torch.manual_seed(seed)
    network = CONVNET.build(RECORDS.shape, 3)
    same = copy.deepcopy(network)
    monkeypatch.setattr(Architecture, "build", lambda *_: same)
    plan = image_paper_plan(MatchingOptions("paper", spc=2), PublicSize(12))
    untouched = image_loop(plan, without_noise(0), [CONVNET])
    matching = image_loop(plan, without_noise(steps), [CONVNET])
    assert list(untouched.run()) == []
    assert len(list(matching.run())) == steps

    start = (untouched.samples() - GREY) / GREY
    samples, labels, velocity = start.clone(), torch.tensor([0, 0, 1, 1, 2, 2]), 0
    for step in range(steps):
        for _ in range(50 if step == 10 else 0):
            for weight, slope in zip(network.parameters(), gradient(network, samples, labels), strict=True):
                weight.data -= 0.01 * slope
        leaf, distance = samples.clone().requires_grad_(), 0
        ours, theirs = gradient(network, leaf, labels, create_graph=True), clipped_mean(network, RECORDS.y, 0.1)
        for a, b in zip(ours, theirs, strict=True):
            for row, other in zip(a, b, strict=True) if a.ndim > 1 else ():
                distance += 1 - (row * other).sum() / (row.norm() * other.norm())
        velocity = 0.5 * velocity + torch.autograd.grad(distance, leaf)[0]
        samples = samples - 0.1 * velocity
    return ((matching.samples() - GREY) / GREY - samples).norm() / (samples - start).norm()


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_a_paper_step_on_the_fused_passes_equals_the_published_algorithm(monkeypatch):
    assert paper_error(monkeypatch, 1, seed=0) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_paper_steps_equal_the_published_algorithm(monkeypatch, float64, seed):
    """The eleventh step follows the network's first training on the samples, where float32's round-off flips ReLUs."""
    assert paper_error(monkeypatch, 12, seed) < 1e-5


def test_dp_sgd_equals_momentum_on_the_clipped_mean():
    torch.manual_seed(0)
    network = CONVNET.build(RECORDS.shape, 5)
    slow, start = copy.deepcopy(network), torch.nn.utils.parameters_to_vector(network.parameters())
    steps = Baseline(network, is_built_in=True).train(BaselinePlan(units=12), [4, 2, 3], without_noise(3), State())
    assert len(list(steps)) == 3
    velocities = [0] * len(list(slow.parameters()))
    for _ in range(3):
        mean = clipped_mean(slow, torch.tensor([4, 2, 3])[RECORDS.y], bound=0.1)
        velocities = [0.9 * velocity + slope for velocity, slope in zip(velocities, mean, strict=True)]
        for weight, velocity in zip(slow.parameters(), velocities, strict=True):
            weight.data -= 0.25 * velocity
    found, expected = (torch.nn.utils.parameters_to_vector(n.parameters()) for n in (network, slow))
    assert (found - expected).norm() < 2e-3 * (expected - start).norm()
