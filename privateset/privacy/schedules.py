"""Noise that falls from epoch to epoch (Yu, Liu, Pu, Gursoy and Truex, 2019), and what it costs."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from privateset.privacy import accounting
from privateset.privacy.stages import Event, Stage
from privateset.system.options import MAX_EPOCHS

# The `validation` schedule looks at the accuracy on public data once in this many epochs.
PERIOD = 10
# If that accuracy has stalled, it multiplies the noise by this.
DECAY = 0.8
# The noise falls no lower than this share of its start, or a long run would spend everything on its last epochs.
MIN_NOISE_SHARE = 0.02
# The paper's σ at each epoch, from 0. For `validation`, it is the least that σ can be.
PUBLISHED: dict[str, Callable[[int], float]] = {
    "uniform": lambda epoch: 8,
    "time": lambda epoch: 10 / (1 + 0.05 * epoch),
    "step": lambda epoch: 10 * 0.6 ** (epoch // 10),
    "exponential": lambda epoch: 10 * math.exp(-0.01 * epoch),
    "polynomial": lambda epoch: 8 * max(0, 1 - epoch / 100) ** 3 + 2,
    "validation": lambda epoch: 10 * DECAY ** (epoch // PERIOD),
}


def largest_that_fits(fits: Callable[[int], bool], limit: int) -> int:
    """The largest number from 1 to `limit` that fits, or 0. Any number below one that fits must fit too.

    Large numbers are slow to try, so the search doubles upwards, and tries none much above twice the answer.
    """
    low = 0
    while low < limit:
        high = min(limit, 2 * low + 1)
        if not fits(high):
            return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))
        low = high
    return low


@dataclass(frozen=True)
class Schedule:
    """The noise of each epoch of DP-SGD.

    Attributes:
        name: The shape, which is a key of `PUBLISHED`.
        sigma: The noise multiplier of the first epoch.
        rate: The sampling rate of each step. It is 1 for shuffled batches, which get no credit for sampling.
        each: The number of events in an epoch. It is 1 for shuffled batches.
    """

    name: str
    sigma: float
    rate: float = 1.0
    each: int = 1

    @property
    def adaptive(self) -> bool:
        """Whether the noise depends on earlier answers, so that only a filter can account for it."""
        return self.name == "validation"

    def at(self, epoch: int) -> float:
        """The noise multiplier of an epoch, counted from 0."""
        shape = PUBLISHED[self.name]
        return self.sigma * max(MIN_NOISE_SHARE, shape(epoch) / shape(0))

    def events(self, epochs: int) -> list[Event]:
        """The events of so many epochs: one for each level of noise, in order."""
        if self.name == "uniform":  # It can have too many epochs to list.
            return [Event("gaussian", self.sigma, self.rate, self.each * epochs)]
        events = []
        for sigma, epochs_at_level in groupby(range(epochs), key=self.at):
            events.append(Event("gaussian", sigma, self.rate, self.each * len(list(epochs_at_level))))
        return events

    def _stage(self, events: list[Event], eps: float, delta: float) -> Stage:
        stage = Stage(eps, delta, "pld", (tuple(events),))
        return accounting.as_filter(stage) if self.adaptive else stage

    def epsilon(self, epochs: int, delta: float, near: float | None = None) -> float:
        """An upper bound on the ε of so many epochs. `near` is the budget, if there is one."""
        events = self.events(epochs)
        if not self.adaptive:
            return accounting.epsilon(events, delta, near)
        # A filter's order follows from its budget. Without a budget, the cost of a fixed plan stands in for it.
        budget = near or accounting.epsilon(events, delta)
        return accounting.stage_epsilon(self._stage(events, budget, delta))

    def epochs_within(self, eps: float, delta: float, limit: int = MAX_EPOCHS) -> int:
        """The most epochs, up to `limit`, that (eps, delta) pays for."""

        def fits(epochs: int) -> bool:
            return accounting.within_budget(self._stage(self.events(epochs), eps, delta))

        return largest_that_fits(fits, limit)

    def calibrated(self, epochs: int, eps: float, delta: float) -> "Schedule":
        """The same shape, scaled so that so many epochs spend (eps, delta)."""
        levels = replace(self, sigma=1.0).events(epochs)
        is_constant = len(levels) == 1 and not self.adaptive
        if math.isinf(eps) or is_constant:
            event = accounting.calibrate(eps, delta, self.rate, levels[0].count)
            return replace(self, sigma=event.noise_multiplier)

        def stage_at(sigma: float) -> Stage:
            return self._stage(replace(self, sigma=sigma).events(epochs), eps, delta)

        return replace(self, sigma=accounting.least_scale(stage_at))

    def menu(self, eps: float, delta: float) -> list[Event]:
        """The events for `validation`'s filter: each level of noise, as often as the budget would pay for it alone."""

        def fits(level: Event, count: int) -> bool:
            return accounting.within_budget(self._stage([replace(level, count=count)], eps, delta))

        events = []
        for level in self.events(MAX_EPOCHS):
            count = largest_that_fits(partial(fits, level), MAX_EPOCHS * self.each)
            if count:
                events.append(replace(level, count=count))
        return events
