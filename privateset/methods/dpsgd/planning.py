"""From a user's choices and the noisy size to a plan of epochs."""

import math
from dataclasses import replace

from privateset.methods.dpsgd.epochs import EpochPlan
from privateset.models.predictors import Defaults
from privateset.privacy.size import size_share
from privateset.privacy.stages import Budget
from privateset.system.errors import InputError
from privateset.system.method_options import PublishOptions
from privateset.system.options import MAX_EPOCHS

# Shuffled batches earn nothing from being small, so by default they are this many times larger.
SHUFFLED_BATCH = 8
# With fewer steps than this, the default batch is cut, down to a quarter of the units.
FEW_STEPS = 80


def check_budget(options: PublishOptions, defaults: Defaults, budget: Budget, records: int | None) -> None:
    """Refuse, from public values alone, a schedule that could not finish an epoch."""
    if options.sigma is not None and not budget.private:
        raise InputError("--eps inf has no noise. Leave out --sigma.")
    if options.sigma is not None and options.batching == "poisson" and records is None:
        raise InputError(
            "What an epoch of Poisson batches costs depends on the number of units, so --sigma needs --records. "
            "Declare it, use --batching shuffle, or leave out --sigma to have the noise fitted to --eps."
        )
    if options.sigma is not None or options.schedule == "validation":
        left = budget.epsilon * (1 - size_share(records, by_class=False))
        one = replace(options, epochs=None if options.schedule == "validation" else 1)
        epoch_plan(one, defaults, records or 10**6, left * (1 - 1e-9), budget.delta)


def _batches(options: PublishOptions, defaults: Defaults, units: float) -> int:
    if options.batch_size is not None:
        return max(1, round(units / options.batch_size))
    if options.batching == "shuffle":
        return max(1, round(units / (SHUFFLED_BATCH * defaults.batch_size)))
    return max(round(units / defaults.batch_size), min(4, math.ceil(FEW_STEPS / defaults.epochs)))


def epoch_plan(options: PublishOptions, defaults: Defaults, units: float, eps: float, delta: float) -> EpochPlan:
    """`units` is noised or declared, and (eps, delta) is what is left for the plan."""
    batches, epochs = _batches(options, defaults, units), options.epochs or defaults.epochs
    draft = EpochPlan(options.schedule, options.batching, batches, epochs, options.sigma or 1.0)
    if options.sigma is None:
        draft = replace(draft, sigma=draft.noise.calibrated(epochs, eps, delta).sigma)
    elif epochs := draft.noise.epochs_within(eps, delta, options.epochs or MAX_EPOCHS):
        draft = replace(draft, epochs=epochs)
    else:
        raise InputError(
            f"At --sigma {options.sigma:g}, one epoch costs ε = {draft.noise.epsilon(1, delta):.3g}, and there is "
            f"{eps:.3g} to spend. Raise --sigma to {1.01 * draft.noise.calibrated(1, eps, delta).sigma:.3g} or "
            "more, or leave it out to have the noise fitted to --eps."
        )
    return replace(
        draft, learning_rate=options.learning_rate or defaults.learning_rate_scale / math.sqrt(epochs * batches)
    )
