"""DP-SGD in epochs: Poisson or shuffled batches, under a schedule of noise."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from privateset.methods.dpsgd.descent import follow
from privateset.methods.state import State, restore, snapshot
from privateset.privacy.gradients import trainable
from privateset.privacy.private_data import PrivateData, block_of
from privateset.privacy.query import Query
from privateset.privacy.schedules import PERIOD, Schedule
from privateset.privacy.stages import Event

# Accuracy has stalled when its mean over the last so many epochs has gained less than this since the last look.
WINDOW, MIN_GAIN = 5, 0.01


@dataclass(frozen=True)
class EpochPlan:
    """`batches` steps make an epoch. `sigma` is the first one's noise. With `validation`, `epochs` is the least."""

    schedule: str
    batching: str
    batches: int
    epochs: int
    sigma: float
    learning_rate: float = 0.0

    @property
    def shuffled(self) -> bool:
        return self.batching == "shuffle"

    @property
    def noise(self) -> Schedule:
        """The accounting follows the batching: a shuffled epoch is one event over everyone."""
        whole = Schedule(self.schedule, self.sigma)
        return whole if self.shuffled else replace(whole, rate=1 / self.batches, each=self.batches)

    @property
    def adaptive(self) -> bool:
        return self.noise.adaptive and self.sigma > 0

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        levels = self.noise.menu(eps, delta) if self.adaptive else self.noise.events(self.epochs)
        return {level_name(level): event for level, event in enumerate(levels)}


def level_name(level: int) -> str:
    return f"noise {level}"


def stalled(accuracies: list[float]) -> bool:
    """After every `PERIOD` epochs. The first look compares with the first `WINDOW` epochs."""
    if len(accuracies) % PERIOD:
        return False
    before = accuracies[: max(WINDOW, len(accuracies) - PERIOD)]
    return statistics.fmean(accuracies[-WINDOW:]) - statistics.fmean(before[-WINDOW:]) < MIN_GAIN


class Epochs:
    """Trains `network` in place. `data` must have the plan's events planned, and only its `release` reads records.

    `query()` asks for the gradient at the network as it is. `validate()` gives its accuracy on public data, on 0..1.
    """

    def __init__(
        self,
        data: PrivateData,
        plan: EpochPlan,
        network: nn.Module,
        query: Callable[[], Query],
        validate: Callable[[], float] | None,
        state: State,
    ) -> None:
        self._data, self._plan, self._network = data, plan, network
        self._query, self._validate = query, validate if plan.adaptive else None
        self._phases = [phase for phase in map(level_name, range(len(list(data.journal)))) if data.planned(phase)]
        self._weights = nn.ParameterList(trainable(network).values())
        self._optimiser = torch.optim.Adam(self._weights, betas=(0.8, 0.99), fused=data.device.type != "meta")
        restore("weights", self._weights, self._optimiser, state)
        self._accuracies: list[float] = state["accuracies"].tolist() if state else []
        self._each = plan.batches if plan.shuffled else 1
        self.steps = sum(self._each * data.used(phase) for phase in self._phases)

    def _level(self) -> int:
        if self._plan.adaptive:
            return sum(stalled(self._accuracies[:end]) for end in range(PERIOD, len(self._accuracies) + 1, PERIOD))
        return sum(not self._data.remaining(phase) for phase in self._phases)

    def _share_done(self) -> tuple[float, dict[str, float]]:
        """The share of the run behind it, and what a step of each phase adds. An adaptive run goes by its budget."""
        data, counts = self._data, {phase: self._data.event(phase).count for phase in self._phases}
        whole = sum(counts.values())
        pace = {phase: 1 / (count if self._plan.adaptive else whole) / self._each for phase, count in counts.items()}
        return math.fsum(self._each * data.used(phase) * pace[phase] for phase in counts), pace

    def _pay(self) -> str | None:
        """Pay for the next steps, none past the epoch's end. Returns their phase, or None once the budget is spent."""
        data, plan = self._data, self._plan
        phase = self._phases[min(self._level(), len(self._phases) - 1)]
        rest = plan.batches - self.steps % plan.batches
        if not data.affords(phase, 1 if plan.shuffled else rest):
            return None
        if plan.shuffled:
            data.shuffle(phase, plan.batches)
        else:
            data.prepay(phase, min(rest, block_of(plan.epochs * plan.batches)))
        return phase

    def run(self) -> Iterator[str]:
        data, plan, weights = self._data, self._plan, list(self._weights)
        done, pace = self._share_done()
        while phase := self._pay():
            while data.prepaid(phase):
                self._optimiser.param_groups[0]["lr"] = plan.learning_rate * min(1, max(0, 2 * (1 - done)))
                # Adam ignores the gradient's scale, so the sum needs no dividing.
                follow(data.release(self._query(), phase)[0], weights, self._optimiser)
                data.agree(weights)
                self.steps, done = self.steps + 1, done + pace[phase]
                if self._validate and self.steps % plan.batches == 0:
                    self._accuracies.append(self._validate())
                yield phase

    def state(self) -> State:
        accuracies = torch.tensor(self._accuracies, dtype=torch.float64)
        return snapshot("weights", self._weights, self._optimiser) | {"accuracies": accuracies}
