"""Trying a method on invented records, so that a fault shows, and the time is known, before anything is spent."""

import math
import time
from collections.abc import Sequence
from itertools import islice, pairwise

import torch

from privateset.methods import merf
from privateset.methods.dpsgd.descent import Descent, DpSgd
from privateset.methods.matching.loop import Matching, for_images
from privateset.methods.matching.recipes import Recipe
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.classifiers import Shape
from privateset.privacy.door import PrivateData, stand_in
from privateset.privacy.isolation import check_isolated
from privateset.system.devices import seeded

# A query takes its records a tile at a time, so a larger batch needs more time and no more memory.
MOST_RECORDS = 1024


def probe_network(arch: Architecture, shape: Shape, classes: int) -> None:
    """Refuse a user's network that cannot be shown records."""
    if arch.factory is not None:
        arch.check(shape, classes)
        check_isolated(lambda: arch.build(shape, classes), shape, arch.name)


def _stage(
    arch: Architecture, shape: Shape, classes: tuple[str, ...], device: torch.device, records: int, **phases: int
) -> PrivateData:
    """Probe a user's network, and plan noiseless queries on invented records."""
    probe_network(arch, shape, len(classes))
    pattern = torch.arange(math.prod(shape)).mul(37).remainder(256).view(shape) / 255
    return stand_in(pattern, classes, records, device, phases)


def rehearse_merf(shape: Shape, classes: tuple[str, ...], device: torch.device, samples: int) -> float:
    """Embed, fit a little and draw all the samples. Returns the seconds that the whole fit would take."""
    fitted, counts = merf.Merf(_stage(CONVNET, shape, classes, device, 2, embedding=1), 0, {}), [1.0] * len(classes)
    next(fitted.run())
    times: list[float] = []
    fitted.sample(merf.apportion(samples, counts), counts, lambda: times.append(time.perf_counter()), updates=3)
    return merf.UPDATES * min(b - a for a, b in pairwise(times))


def rehearse_descent(arch: Architecture, shape: Shape, classes: tuple[str, ...], device: torch.device) -> None:
    """Take one step of DP-SGD."""
    with arch.blamed(), seeded(device, "rehearsal"):
        data, network = _stage(arch, shape, classes, device, 2, steps=1), arch.build(shape, len(classes)).to(device)
        next(DpSgd(data, Descent(2), network, arch.factory is None, range(len(classes)), {}).run())


def seconds_a_step(matching: Matching) -> float:
    times = [time.perf_counter()]
    for _ in matching.run():
        matching.samples().sum().item()  # Waits for a GPU to finish.
        times.append(time.perf_counter())
    return min(b - a for a, b in pairwise(times)) + matching.objective.upkeep(matching.samples())


def rehearse(
    recipe: Recipe,
    archs: Sequence[Architecture],
    shape: Shape,
    classes: tuple[str, ...],
    device: torch.device,
    steps: int,
    records_a_unit: float = 1.0,
) -> float:
    """Take `steps` steps with each architecture. Returns the seconds that the recipe's would take."""
    seconds, batch = [], math.ceil(recipe.expected_batch_size * records_a_unit)
    if recipe.start_rounds:
        data = _stage(CONVNET, shape, classes, device, len(classes), start=2)
        list(islice(Matching(data, recipe, for_images(data, recipe, archs), seed=0).run(), 2))
    for arch in archs:
        with arch.blamed(), seeded(device, "rehearsal"):
            data = _stage(arch, shape, classes, device, min(batch, MOST_RECORDS), steps=steps)
            seconds.append(seconds_a_step(Matching(data, recipe, for_images(data, recipe, [arch]), seed=0)))
    return recipe.steps * max(1, batch / MOST_RECORDS) * sum(seconds) / len(seconds)
