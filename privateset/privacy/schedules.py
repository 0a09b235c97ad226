"""Noise that falls from epoch to epoch (Yu, Liu, Pu, Gursoy and Truex, 2019), and what it costs."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from privateset.privacy import accounting
from privateset.privacy.stages import Event, Stage
from privateset.system.options import MAX_EPOCHS

# The `validation` schedule looks every so many epochs, and multiplies the noise by this if accuracy has stalled.
PERIOD, DECAY = 10, 0.8
# The paper's σ at epoch t, from 0. For `validation`, the least that it can be.
PUBLISHED: dict[str, Callable[[int], float]] = {
    "uniform": lambda t: 8,
    "time": lambda t: 10 / (1 + 0.05 * t),
    "step": lambda t: 10 * 0.6 ** (t // 10),
    "exponential": lambda t: 10 * math.exp(-0.01 * t),
    "polynomial": lambda t: 8 * max(0, 1 - t / 100) ** 3 + 2,
    "validation": lambda t: 10 * DECAY ** (t // PERIOD),
}
# The noise falls no lower than this share of its start, or a long run would spend everything on its last epochs.
FLOOR = 0.02


def most(fits: Callable[[int], bool], limit: int) -> int:
    """The largest number up to `limit` that fits, or 0. It tries none above twice the answer, as those are slow."""
    low = 0
    while low < limit and fits(high := min(limit, 2 * low + 1)):
        low = high
    return low if low == limit else low + bisect_left(range(low + 1, high), True, key=lambda n: not fits(n))


@dataclass(frozen=True)
class Schedule:
    """A published shape that starts at `sigma`. An epoch is `each` events at `rate`; a shuffled one is 1 at 1."""

    name: str
    sigma: float
    rate: float = 1.0
    each: int = 1

    @property
    def adaptive(self) -> bool:
        return self.name == "validation"

    def at(self, epoch: int) -> float:
        return self.sigma * max(FLOOR, PUBLISHED[self.name](epoch) / PUBLISHED[self.name](0))

    def events(self, epochs: int) -> list[Event]:
        """One for each level of noise, in order."""
        if self.name == "uniform":  # It can be too long to list.
            return [Event("gaussian", self.sigma, self.rate, self.each * epochs)]
        levels = groupby(map(self.at, range(epochs)))
        return [Event("gaussian", sigma, self.rate, self.each * len(list(run))) for sigma, run in levels]

    def _stage(self, events: list[Event], eps: float, delta: float) -> Stage:
        stage = Stage(eps, delta, "pld", (tuple(events),))
        return accounting.as_filter(stage) if self.adaptive else stage

    def epsilon(self, epochs: int, delta: float, near: float | None = None) -> float:
        """The cost of so many epochs. `near` is the budget, if there is one."""
        if not self.adaptive:
            return accounting.epsilon(self.events(epochs), delta, near)
        near = near or accounting.epsilon(self.events(epochs), delta)
        return accounting.stage_epsilon(self._stage(self.events(epochs), near, delta))

    def epochs_within(self, eps: float, delta: float, limit: int = MAX_EPOCHS) -> int:
        return most(lambda epochs: accounting.within_budget(self._stage(self.events(epochs), eps, delta)), limit)

    def calibrated(self, epochs: int, eps: float, delta: float) -> "Schedule":
        """The same shape, scaled so that so many epochs spend (eps, delta)."""
        shape = replace(self, sigma=1.0).events(epochs)
        if math.isinf(eps) or (len(shape) == 1 and not self.adaptive):
            return replace(self, sigma=accounting.calibrate(eps, delta, self.rate, shape[0].count).noise_multiplier)
        return replace(
            self,
            sigma=accounting.least_scale(
                lambda sigma: self._stage(replace(self, sigma=sigma).events(epochs), eps, delta)
            ),
        )

    def menu(self, eps: float, delta: float) -> list[Event]:
        """For `validation`: each level that the noise can fall to, as often as the budget would pay for it alone."""

        def affordable(level: Event) -> Event:
            def fits(count: int) -> bool:
                return accounting.within_budget(self._stage([replace(level, count=count)], eps, delta))

            return replace(level, count=most(fits, MAX_EPOCHS * self.each))

        return [event for event in map(affordable, self.events(MAX_EPOCHS)) if event.count]
