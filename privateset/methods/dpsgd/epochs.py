"""The steps of `publish`: epochs of Poisson or shuffled batches, under a schedule of noise."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import AfterValidator, Field, ValidationInfo
from torch import Tensor

from privateset.methods.dpsgd.trainer import Steps
from privateset.methods.plan import Amount, Count, Plan
from privateset.methods.state import Tensors
from privateset.privacy.private_data import PrivateData, block_of
from privateset.privacy.schedules import PERIOD, Schedule
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event

# Accuracy has stalled when its mean over the last `WINDOW` epochs has gained less than `MIN_GAIN` since the last look.
WINDOW = 5
MIN_GAIN = 0.01
STEPS_TAKEN = "steps taken"  # The name in the state of the steps so far, with those that a crash lost.
MAX_OFFSET = 100  # No logit's offset comes near this, so a larger one is a sign of a damaged journal.


def _check_offsets(offsets: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if offsets and len(offsets) != info.context:
        raise ValueError("it is for other classes")
    return offsets


# One offset for each class, or none.
Offsets = Annotated[tuple[Annotated[float, Field(ge=-MAX_OFFSET, le=MAX_OFFSET)], ...], AfterValidator(_check_offsets)]


def level_phase(level: int) -> str:
    """Each level of noise is a phase of its own. The first level is 0."""
    return f"noise {level}"


def planned_levels(private_data: PrivateData) -> list[str]:
    """The phases of the levels of noise, in order."""
    phases: list[str] = []
    while private_data.planned(level_phase(len(phases))):
        phases.append(level_phase(len(phases)))
    return phases


@dataclass(frozen=True)
class EpochPlan(Plan):
    """The fields are keys of `recipe.json`.

    Attributes:
        schedule: How the noise falls from epoch to epoch.
        batching: "poisson" or "shuffle".
        batches: The steps in an epoch.
        epochs: How many there are. Under the `validation` schedule there may be more.
        sigma: The first epoch's noise multiplier.
        class_offsets: What is added to the logits in the loss, so that the model treats the classes alike.
        label_events: With several labels per record, how many of the first events find those offsets instead.
    """

    schedule: str
    batching: str
    batches: Count
    epochs: Count
    sigma: Amount
    learning_rate: Amount
    class_offsets: Offsets = ()
    label_events: Count = 0

    @property
    def shuffled(self) -> bool:
        return self.batching == "shuffle"

    @property
    def noise(self) -> Schedule:
        """The accounting follows the batching: a shuffled epoch is one event over all the units."""
        if self.shuffled:
            return Schedule(self.schedule, self.sigma)
        return Schedule(self.schedule, self.sigma, rate=1 / self.batches, each=self.batches)

    @property
    def event_count(self) -> int:
        """The events of all the `epochs`."""
        return self.epochs * self.noise.each

    @property
    def adaptive(self) -> bool:
        return self.noise.adaptive and self.sigma > 0

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        levels = self.noise.menu(eps, delta) if self.adaptive else self.noise.events(self.epochs)
        return {level_phase(level): event for level, event in enumerate(levels)}

    def describe(self, events: Mapping[str, Event], size: PublicSize) -> str:
        epochs = f"{self.epochs:,} epochs"
        noise = f"a noise multiplier of {self.sigma:.3g}"
        last_sigma = self.noise.at(self.epochs - 1)
        if self.adaptive:
            epochs = f"at least {epochs}"
            noise += " or less"
        elif last_sigma < self.sigma:
            noise += f", falling to {last_sigma:.3g}"
        batching = "shuffled" if self.shuffled else "Poisson"
        return f"{epochs} of {batching} batches of {size.units / self.batches:,.0f}, with {noise}"


def has_stalled(accuracies: list[float]) -> bool:
    """Whether the noise should fall after these epochs. It looks after every `PERIOD` epochs.

    The first look compares with the first `WINDOW` epochs.
    """
    if len(accuracies) % PERIOD:
        return False
    at_last_look = accuracies[: max(WINDOW, len(accuracies) - PERIOD)]
    return statistics.fmean(accuracies[-WINDOW:]) - statistics.fmean(at_last_look[-WINDOW:]) < MIN_GAIN


class Epochs(Steps):
    """Pays for the steps epoch by epoch. `private_data` must have the plan's events planned.

    `validate()` gives the network's accuracy on public data, on 0..1, and steers an adaptive plan. `checkpoint` holds
    an earlier `state()`, or is empty.
    """

    def __init__(
        self,
        private_data: PrivateData,
        plan: EpochPlan,
        validate: Callable[[], float] | None,
        checkpoint: Mapping[str, Tensor],
    ) -> None:
        super().__init__(private_data)
        self._plan = plan
        self._validate = validate if plan.adaptive else None
        self._accuracies: list[float] = checkpoint["accuracies"].tolist() if checkpoint else []
        self._phases = planned_levels(private_data)
        self._paid_phase: str | None = None

        steps_per_event = plan.batches if plan.shuffled else 1
        steps_by_phase = {phase: steps_per_event * private_data.used(phase) for phase in self._phases}
        self.steps_taken = sum(steps_by_phase.values())
        self._share_per_step = {phase: 1 / self._events_in_run(phase) / steps_per_event for phase in self._phases}
        self._share_done = math.fsum(steps * self._share_per_step[phase] for phase, steps in steps_by_phase.items())

    def _events_in_run(self, phase: str) -> int:
        """How many events like this phase's make a whole run. An adaptive run goes by its budget."""
        if self._plan.adaptive:
            return self._private_data.event(phase).count
        return sum(self._private_data.event(level).count for level in self._phases)

    def next_phase(self) -> str | None:
        if self._paid_phase is None or not self._private_data.prepaid(self._paid_phase):
            self._paid_phase = self._pay()
        return self._paid_phase

    def learning_rate_factor(self) -> float:
        """It is 1 for the first half of the run, and then falls to 0."""
        return min(1, max(0, 2 * (1 - self._share_done)))

    def note_step(self, phase: str) -> None:
        self.steps_taken += 1
        self._share_done += self._share_per_step[phase]
        if self._validate is not None and self.steps_taken % self._plan.batches == 0:
            self._accuracies.append(self._validate())

    def state(self) -> Tensors:
        return {
            "accuracies": torch.tensor(self._accuracies, dtype=torch.float64),
            STEPS_TAKEN: torch.tensor(self.steps_taken),
        }

    def _level(self) -> int:
        if self._plan.adaptive:
            looks = range(PERIOD, len(self._accuracies) + 1, PERIOD)
            return sum(has_stalled(self._accuracies[:epochs]) for epochs in looks)
        return sum(not self._private_data.remaining(phase) for phase in self._phases)

    def _pay(self) -> str | None:
        """Pay for the next steps, none past the epoch's end. Returns their phase, or None once the budget is spent."""
        private_data = self._private_data
        plan = self._plan
        phase = self._phases[min(self._level(), len(self._phases) - 1)]
        steps_left_in_epoch = plan.batches - self.steps_taken % plan.batches
        events_left_in_epoch = 1 if plan.shuffled else steps_left_in_epoch
        if not private_data.affords(phase, events_left_in_epoch):
            return None
        if plan.shuffled:
            private_data.shuffle(phase, plan.batches)
        else:
            private_data.prepay(phase, min(steps_left_in_epoch, block_of(plan.epochs * plan.batches)))
        return phase
