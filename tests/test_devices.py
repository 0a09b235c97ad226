"""Another device: on any machine with torch's `meta` one, which holds no values, and on a GPU if there is one."""

import math
from dataclasses import replace

import pytest
import torch

import privateset
from privateset.methods.dpsgd.epochs import EpochPlan, Epochs
from privateset.methods.dpsgd.publication import classifier_trainee
from privateset.methods.dpsgd.trainer import Trainer
from privateset.methods.matching.images import image_loop
from privateset.methods.matching.plans import STEPS
from privateset.models.architecture import Architecture
from privateset.models.predictors import Network, ScatteringHead
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Part
from privateset.privacy.stages import Budget, Event
from tests.support.data import CPU, SeededSource, random_records
from tests.support.devices import GPU, META, Strict, needs_gpu, on_each
from tests.support.oracles import FAST, PAPER, PEOPLE, SHAPE, slow_sum, with_unit
from tests.support.queries import zeros_query

MATCHING = {
    "fast": (FAST, "convnet"),
    "fast, proxies": (replace(FAST, life=5, mlp_weight=1, blur=2), "convnet"),
    "fast, many": (replace(FAST, trained=1, whitening=170, pooled=1, jitter=2, smoothing=0.1), "convnet"),
    "paper": (replace(PAPER, outer=2, batches=2, inner=1, shared_augment=True), "convnet-8"),
    "paper, generator": (replace(PAPER, prior="generator"), "lenet"),
}
METHODS = [*MATCHING, "publish", "publish, shuffled network"]


def method(name, records, device, multiplier=1.0, rate=0.7):
    """A `PrivateData`, and the steps of a method that asks it."""
    torch.manual_seed(0)
    if name == "publish":
        records = replace(records, x=ScatteringHead(SHAPE, 3, CPU).convert(records.x))
    data = PrivateData(records, Budget(math.inf, 1e-5), device, source=SeededSource())
    if name in MATCHING:
        plan, arch = MATCHING[name]
        data.plan(math.inf, 1e-5, {STEPS: Event("gaussian", multiplier, rate, 9)})
        return data, image_loop(plan, data, [Architecture(arch)]).run()

    if name == "publish":
        predictor = ScatteringHead(SHAPE, 3, device)
        batching = "poisson"
    else:
        predictor = Network(Architecture("convnet-8"), SHAPE, 3, device)
        batching = "shuffle"
    plan = EpochPlan("uniform", batching, 2 if rate < 1 else 1, 9, multiplier, 0.01)
    data.plan(math.inf, 1e-5, plan.events(math.inf, 1e-5))
    return data, Trainer(data, classifier_trainee(predictor, plan, device), Epochs(data, plan, None, {}), {}).run()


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
    """The parts of a method's first query, and its noiseless sums."""
    data, steps = method(name, records, device, multiplier=0.0, rate=1.0)
    release = data.release
    asked = []

    def watched(query, phase):
        sums = release(query, phase)
        asked.append((query.parts, [total.cpu() for total in sums]))
        return sums

    data.release = watched
    next(steps)
    return asked[0]


@on_each
@pytest.mark.parametrize("name", METHODS)
def test_the_sums_agree_with_those_of_each_person_alone_on_the_cpu(name, device):
    """On a CPU this once compared a computation with itself. A batch of one person is another computation there too."""
    records = random_records(12, PEOPLE)
    parts, together = first_sums(name, records, device)
    alone = []
    for person in PEOPLE.unique():
        rows = person == PEOPLE
        own_records = replace(records, x=records.x[rows], y=records.y[rows], owner=PEOPLE[rows] - person)
        alone.append(first_sums(name, own_records, CPU)[1])
    for part, total, by_person in zip(parts, together, zip(*alone, strict=True), strict=True):
        expected = slow_sum(by_person, range(len(by_person)), part.bound)
        tolerance = 1e-3 if device == CPU else 0.03  # Convolutions on a GPU keep only 10 bits.
        assert (total - expected).norm() <= tolerance * expected.norm()


@on_each
@pytest.mark.parametrize("name", METHODS)
def test_a_neighbour_moves_the_sums_by_at_most_the_bound(name, device):
    records = random_records(12, PEOPLE)
    parts, before = first_sums(name, records, device)
    for pixel, copies in ((1e3, 1), (math.nan, 5), (1, 300)):
        _, after = first_sums(name, with_unit(records, pixel, copies), device)
        for part, old, new in zip(parts, before, after, strict=True):
            assert (new - old).norm() <= part.bound


@needs_gpu
def test_noise_on_a_gpu_has_the_right_deviation_and_is_fresh():
    data = PrivateData(random_records(1), Budget(math.inf, 1e-5), GPU)
    data.plan(math.inf, 1e-5, {"query": Event("gaussian", 2.0, 1.0, 2)})
    query = zeros_query((Part((1, 2_000_000), 3.0),), "gaussian")
    [first], [second] = data.release(query, "query"), data.release(query, "query")
    assert first.device == GPU
    assert first.dtype == torch.float64
    assert first.std().item() == pytest.approx(6, rel=0.005)
    assert abs((first * second).mean()) < 0.2


@needs_gpu
@pytest.mark.parametrize("preset", ["fast", "paper", None])
def test_a_gpu_gives_a_release_that_works(data, preset):
    options = {"spc": 2, "steps": 200, "preset": preset} if preset else {}
    released = (privateset.distill if preset else privateset.publish)(data, 8, device="cuda", **options)
    assert privateset.evaluate(released, data, device="cuda")[0].accuracy > 60
