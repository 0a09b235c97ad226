"""Trying a method on invented records, so that a fault shows, and the time is known, before anything is spent."""

import math
import time
from collections.abc import Sequence
from itertools import pairwise

import torch

from privateset.devices import seeded
from privateset.methods.dpsgd import Descent, DpSgd
from privateset.methods.matching import Matching, for_images
from privateset.methods.recipes import STEPS, Recipe
from privateset.models.architecture import Architecture
from privateset.models.classifiers import Shape
from privateset.privacy.door import PrivateData, stand_in
from privateset.privacy.isolation import check_isolated


def probe_network(arch: Architecture, shape: Shape, classes: int) -> None:
    """Refuse a user's network that cannot be shown records."""
    if arch.factory is not None:
        arch.check(shape, classes)
        check_isolated(arch.build(shape, classes), shape, arch.name)


def _stage(
    arch: Architecture, shape: Shape, classes: tuple[str, ...], device: torch.device, records: int, steps: int
) -> PrivateData:
    """Probe a user's network, and plan noiseless steps on invented records."""
    probe_network(arch, shape, len(classes))
    pattern = torch.arange(math.prod(shape)).mul(37).remainder(256).view(shape) / 255
    return stand_in(pattern, classes, records, device, {STEPS: steps})


def rehearse_descent(arch: Architecture, shape: Shape, classes: tuple[str, ...], device: torch.device) -> None:
    """Take one step of DP-SGD with a user's network."""
    if arch.factory is not None:
        with arch.blamed(), seeded(device, "rehearsal"):
            data, network = _stage(arch, shape, classes, device, 2, 1), arch.build(shape, len(classes)).to(device)
            next(DpSgd(data, Descent(2), network, False, range(len(classes)), {}).run())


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
    seconds = []
    for arch in archs:
        with arch.blamed(), seeded(device, "rehearsal"):
            data = _stage(arch, shape, classes, device, math.ceil(recipe.expected_batch_size * records_a_unit), steps)
            seconds.append(seconds_a_step(Matching(data, recipe, for_images(data, recipe, [arch]), seed=0)))
    return recipe.steps * sum(seconds) / len(seconds)


def in_words(seconds: float) -> str:
    for name, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"about {seconds / length:,.0f} {name}"
    return f"about {max(10, round(seconds, -1)):.0f} seconds"
