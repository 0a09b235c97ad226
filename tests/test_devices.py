"""Another device: on any machine with torch's `meta` one, which holds no values, and on a GPU if there is one."""

import math
from dataclasses import replace

import pytest
import torch

import privateset
from privateset.methods.dpsgd.epochs import EpochPlan, Epochs
from privateset.methods.dpsgd.queries import predictor_query
from privateset.methods.matching.loop import Matching, for_images
from privateset.methods.matching.recipes import STEPS
from privateset.models.architecture import Architecture
from privateset.models.predictors import Network, ScatteringHead
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Part
from privateset.privacy.stages import Budget, Event
from tests.support.data import CPU, SeededSource, random_records
from tests.support.devices import GPU, META, Strict, needs_gpu, on_each
from tests.support.oracles import FAST, PAPER, PEOPLE, SHAPE, with_unit
from tests.support.queries import zeros_query

MATCHING = {
    "fast": (FAST, "convnet"),
    "fast, pupils": (replace(FAST, life=5, mlp_weight=1, blur=2), "convnet"),
    "fast, many": (replace(FAST, trained=1, whitening=170, pooled=1, jitter=2, smoothing=0.1), "convnet"),
    "paper": (replace(PAPER, outer=2, batches=2, inner=1, shared_augment=True), "convnet-8"),
    "paper, generator": (replace(PAPER, prior="generator"), "lenet"),
}
METHODS = [*MATCHING, "publish", "publish, shuffled network"]


def method(name, records, device, multiplier=1.0, rate=0.7):
    """A door, and the steps of a method behind it."""
    torch.manual_seed(0)
    learner = None if name in MATCHING else ScatteringHead(SHAPE, 3, CPU)
    if name == "publish":
        records, learner = replace(records, x=learner.convert(records.x)), ScatteringHead(SHAPE, 3, device)
    data = PrivateData(records, Budget(math.inf, 1e-5), device, source=SeededSource())
    if name in MATCHING:
        recipe, arch = MATCHING[name]
        data.plan(math.inf, 1e-5, {STEPS: Event("gaussian", multiplier, rate, 9)})
        return data, Matching(data, recipe, for_images(data, recipe, [Architecture(arch)]), seed=0).run()
    learner = learner if name == "publish" else Network(Architecture("convnet-8"), SHAPE, 3, device)
    timetable = EpochPlan("uniform", "poisson" if name == "publish" else "shuffle", 1 + (rate < 1), 9, multiplier, 0.01)
    data.plan(math.inf, 1e-5, timetable.events(math.inf, 1e-5))
    return data, Epochs(data, timetable, learner.network, lambda: predictor_query(learner), None, {}).run()


@pytest.mark.parametrize("owner", [None, PEOPLE], ids=["records", "people"])
@pytest.mark.parametrize("name", METHODS)
def test_a_step_keeps_every_tensor_on_the_device_and_never_waits_for_it(name, owner):
    data, steps = method(name, random_records(12, owner), META)
    next(steps)  # The start is moved to the device here.
    with Strict():
        next(steps), next(steps)
    assert data._records.x.device == META


@pytest.mark.parametrize(
    "fault", [lambda x: x * torch.ones(3), lambda x: x + torch.ones(3).to(META), torch.Tensor.tolist]
)
def test_the_check_of_devices_can_fail(fault):
    with Strict(), pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        fault(torch.ones(3, device=META))


def first_sums(name, records, device):
    data, steps = method(name, records, device, multiplier=0.0, rate=1.0)
    found, release = [], data.release
    data.release = lambda query, phase: found.append((query, release(query, phase))) or found[0][1]
    next(steps)
    return found[0][0].parts, [value.cpu() for value in found[0][1]]


@on_each
@pytest.mark.parametrize("name", METHODS)
def test_the_sums_agree_with_the_cpus_and_a_neighbour_moves_them_by_at_most_the_bound(name, device):
    records = random_records(12, PEOPLE)
    (parts, ours), (_, theirs) = (first_sums(name, records, place) for place in (device, CPU))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= 0.03 * b.norm()  # Convolutions on a GPU keep only 10 bits.
    for pixel, copies in ((1e3, 1), (math.nan, 5), (1, 300)):
        for part, a, b in zip(parts, ours, first_sums(name, with_unit(records, pixel, copies), device)[1], strict=True):
            assert (a - b).norm() <= part.bound


@needs_gpu
def test_noise_on_a_gpu_has_the_right_deviation_and_is_fresh():
    data = PrivateData(random_records(1), Budget(math.inf, 1e-5), GPU)
    data.plan(math.inf, 1e-5, {"query": Event("gaussian", 2.0, 1.0, 2)})
    query = zeros_query((Part((1, 2_000_000), 3.0),), "gaussian")
    [first], [second] = data.release(query, "query"), data.release(query, "query")
    assert (first.device, first.dtype, first.std().item()) == (GPU, torch.float64, pytest.approx(6, rel=0.005))
    assert abs((first * second).mean()) < 0.2


@needs_gpu
@pytest.mark.parametrize("preset", ["fast", "paper", None])
def test_a_gpu_gives_a_release_that_works(data, preset):
    options = {"spc": 2, "steps": 200, "preset": preset} if preset else {}
    released = (privateset.distill if preset else privateset.publish)(data, 8, device="cuda", **options)
    assert privateset.evaluate(released, data, device="cuda")[0].accuracy > 60
