"""How much a budget can tell about a class, and what to say when that is too little.

A class's *signal* is its number of units over the noise of the one Gaussian query that would spend the whole budget.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from privateset.privacy.accounting import gaussian_signal
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget
from privateset.system.errors import listed

# Under these signals, noise dominates what is learnt of a class. A pretrained model's features need less than pixels.
WEAK_PIXEL_SIGNAL = 100
WEAK_PRETRAINED_SIGNAL = 70
WEAK_TEXT_SIGNAL = 25
MAX_IMBALANCE = 50  # A class that is this many times smaller than the largest is weighted as if it were no smaller.
SUGGESTED_EPSILONS = (1, 2, 4, 8, 10)


@dataclass(frozen=True)
class UnitsNeeded:
    """With fewer units than `per_class`, a class gets a warning. With fewer than `in_all`, a run is refused."""

    per_class: float
    in_all: float = 0


@dataclass(frozen=True)
class ClassBalance:
    """Each class's weight, which is at most 1, and its noisy number of units after weighting."""

    weights: tuple[float, ...]
    weighted_units: tuple[float, ...]

    @property
    def shares(self) -> tuple[float, ...]:
        """Each class's share of the weighted units."""
        total = sum(self.weighted_units)
        return tuple(units / total for units in self.weighted_units)


def units_for_signal(signal: float, budget: Budget) -> float:
    """How many units a class needs to have this signal."""
    return signal / gaussian_signal(budget.epsilon, budget.delta)


def balance_classes(size: PublicSize, classes: int, firmly: bool = False) -> ClassBalance:
    """Weight each class by the inverse square root of its noisy count.

    The full inverse would balance the classes, and throw away most of the common ones' signal. `firmly` uses it for
    ratios up to 4 to 1. A count that is lost in its noise is taken to be as large as that noise.
    """
    noisy_counts = size.by_class or [size.units / classes] * classes
    floor = max(size.noise, max(noisy_counts) / MAX_IMBALANCE)
    counts = [max(count, floor) for count in noisy_counts]
    smallest = min(counts)
    weights = [math.sqrt(smallest / count) for count in counts]
    if firmly:
        weights = [weight * max(weight, 0.5) for weight in weights]
    weighted_units = [weight * count for weight, count in zip(weights, counts, strict=True)]
    return ClassBalance(tuple(weights), tuple(weighted_units))


def shrunk_to_mean(counts: Tensor, laplace_scale: float) -> Tensor | None:
    """The counts, shrunk towards their mean as James and Stein would, or None if they are shrunk all the way."""
    if len(counts) < 2:
        return None
    variance = float(counts.var())
    noise_variance = 2 * laplace_scale**2
    if variance <= noise_variance:
        return None
    return torch.lerp(counts, counts.mean(), noise_variance / variance)


def likely_shares(size: PublicSize) -> tuple[float, ...]:
    """Each class's share of the units, without the differences that noise explains. No count is under its noise."""
    counts = shrunk_to_mean(torch.tensor(size.by_class, dtype=torch.float64), size.noise)
    if counts is None:
        return (1 / len(size.by_class),) * len(size.by_class)
    counts = counts.clamp(min=max(size.noise, float(counts.max()) / MAX_IMBALANCE))
    return tuple((counts / counts.sum()).tolist())


def typical_class_units(size: PublicSize, classes: int) -> float:
    """The geometric mean of the classes' weighted units."""
    weighted_units = balance_classes(size, classes).weighted_units
    return min(statistics.geometric_mean(weighted_units), size.units / classes)


def typical_signal(size: PublicSize, eps: float, delta: float, classes: int) -> float:
    """The signal of a typical class, which is what a run has to work with."""
    return gaussian_signal(eps, delta) * typical_class_units(size, classes)


def _what_would_help(units: float, needed: float, budget: Budget) -> str:
    shortfall = needed / max(1, units)
    wanted_signal = shortfall * gaussian_signal(budget.epsilon, budget.delta)
    enough = [eps for eps in SUGGESTED_EPSILONS if gaussian_signal(eps, budget.delta) >= wanted_signal]
    example = f", such as {enough[0]}" if enough else ""
    return (
        f"What would help: about {math.ceil(shortfall):,} times as many units; fewer classes; or a larger "
        f"--eps{example}."
    )


def small_classes(units: Mapping[str, float], needed: float, budget: Budget) -> str | None:
    """A warning that names the classes with fewer `units` than are `needed`, if there are any.

    It shows the counts, so if those are exact it is for the holder alone.
    """
    small = sorted((count, name) for name, count in units.items() if count < needed)
    if not small:
        return None
    names = listed([f"{name} ({count:,.0f})" for count, name in small])
    smallest_count, _ = small[0]
    return (
        f"There is too little signal: at ε = {budget.epsilon:g} a class needs about {math.ceil(needed):,} units, and "
        f"noise will dominate these: {names}. {_what_would_help(smallest_count, needed, budget)}"
    )


def release_warnings(size: PublicSize, classes: int, needed: float, budget: Budget) -> list[str]:
    """The release's own warning, if a typical class has fewer units than are `needed`. It uses only the noisy size."""
    typical = typical_class_units(size, classes)
    if typical >= needed:
        return []
    return [
        f"There is too little signal: with about {size.units:,.0f} units in {classes} classes, noise dominates the "
        f"release. {_what_would_help(typical, needed, budget)}"
    ]
