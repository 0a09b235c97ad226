"""From a user's choices and the noisy size to a timetable."""

import math
from dataclasses import dataclass, replace

from privateset.methods.dpsgd.epochs import EpochPlan
from privateset.models.predictors import Defaults
from privateset.privacy.accounting import MIN_MULTIPLIER
from privateset.privacy.ledger import Budget
from privateset.privacy.size import size_share
from privateset.system.errors import InputError, check_choice, check_number, check_whole
from privateset.system.options import BATCHINGS, MOST_EPOCHS, SCHEDULES

# Shuffled batches earn nothing from being small, so by default they are this many times larger.
SHUFFLED_BATCH = 8
# With fewer steps than this, the default batch is cut, down to a quarter of the units.
FEW_STEPS = 80


@dataclass(frozen=True)
class PublishOptions:
    """The user's choices. `None` leaves one to the learner's defaults."""

    schedule: str = "uniform"
    batching: str = "poisson"
    epochs: int | None = None
    batch_size: int | None = None
    sigma: float | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_choice("--schedule", self.schedule, SCHEDULES)
        check_choice("--batching", self.batching, BATCHINGS)
        checks = {
            "epochs": lambda value: check_whole("--epochs", value, most=MOST_EPOCHS),
            "batch_size": lambda value: check_whole("--batch-size", value),
            "sigma": lambda value: check_number("--sigma", value, MIN_MULTIPLIER, 1e6),
            "learning_rate": lambda value: check_number("--learning-rate", value, 1e-8, 10),
        }
        for name, check in checks.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check(getattr(self, name)))
        if self.schedule == "validation" and None not in (self.sigma, self.epochs):
            raise InputError("With --sigma, --schedule validation runs until the budget is spent. Leave out --epochs.")

    def check_budget(self, defaults: Defaults, budget: Budget, records: int | None) -> None:
        """Refuse, from public values alone, a schedule that could not finish an epoch."""
        if self.sigma is not None and not budget.private:
            raise InputError("--eps inf has no noise. Leave out --sigma.")
        if self.sigma is not None and self.batching == "poisson" and records is None:
            raise InputError(
                "What an epoch of Poisson batches costs depends on the number of units, so --sigma needs --records. "
                "Declare it, use --batching shuffle, or leave out --sigma to have the noise fitted to --eps."
            )
        if self.sigma is not None or self.schedule == "validation":
            left = budget.epsilon * (1 - size_share(records, by_class=False))
            one = replace(self, epochs=None if self.schedule == "validation" else 1)
            one.timetable(defaults, records or 10**6, left * (1 - 1e-9), budget.delta)

    def _batches(self, defaults: Defaults, units: float) -> int:
        if self.batch_size is not None:
            return max(1, round(units / self.batch_size))
        if self.batching == "shuffle":
            return max(1, round(units / (SHUFFLED_BATCH * defaults.batch_size)))
        return max(round(units / defaults.batch_size), min(4, math.ceil(FEW_STEPS / defaults.epochs)))

    def timetable(self, defaults: Defaults, units: float, eps: float, delta: float) -> EpochPlan:
        """`units` is noised or declared, and (eps, delta) is what is left for the plan."""
        batches, epochs = self._batches(defaults, units), self.epochs or defaults.epochs
        draft = EpochPlan(self.schedule, self.batching, batches, epochs, self.sigma or 1.0)
        if self.sigma is None:
            draft = replace(draft, sigma=draft.noise.calibrated(epochs, eps, delta).sigma)
        elif epochs := draft.noise.epochs_within(eps, delta, self.epochs or MOST_EPOCHS):
            draft = replace(draft, epochs=epochs)
        else:
            raise InputError(
                f"At --sigma {self.sigma:g}, one epoch costs ε = {draft.noise.epsilon(1, delta):.3g}, and there is "
                f"{eps:.3g} to spend. Raise --sigma to {1.01 * draft.noise.calibrated(1, eps, delta).sigma:.3g} or "
                "more, or leave it out to have the noise fitted to --eps."
            )
        return replace(draft, learning_rate=self.learning_rate or defaults.travel / math.sqrt(epochs * batches))
