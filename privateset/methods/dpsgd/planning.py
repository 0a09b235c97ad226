"""From the options of `publish` and the noisy size to a plan of epochs."""

import math
from dataclasses import replace

from privateset.methods.dpsgd.epochs import EpochPlan
from privateset.methods.method import ASSUMED_UNITS
from privateset.models.predictors import Defaults
from privateset.privacy.schedules import Schedule
from privateset.privacy.size import size_share
from privateset.privacy.stages import Budget
from privateset.system.errors import InputError
from privateset.system.method_options import PublishOptions
from privateset.system.options import MAX_EPOCHS

SHUFFLED_BATCH_SCALE = 8  # Shuffled batches earn nothing from being small, so by default they are this much larger.
FEW_STEPS = 80  # A run with fewer steps than this gets smaller batches by default,
MAX_BATCHES_FOR_FEW_STEPS = 4  # but none under a quarter of the units.


def check_budget(
    options: PublishOptions, defaults: Defaults, budget: Budget, declared_units: int | None, by_class: bool
) -> None:
    """Refuse, from public values alone, a schedule that could not finish an epoch.

    `by_class` is as in `measure_size`.
    """
    if options.sigma is not None and not budget.private:
        raise InputError("--eps inf has no noise. Leave out --sigma.")
    if options.sigma is not None and options.batching == "poisson" and declared_units is None:
        raise InputError(
            "What an epoch of Poisson batches costs depends on the number of units, so --sigma needs --records. "
            "Declare it, use --batching shuffle, or leave out --sigma to have the noise fitted to --eps."
        )
    if options.sigma is None and options.schedule != "validation":
        return
    eps_left = budget.epsilon * (1 - size_share(declared_units, by_class))
    trial = replace(options, epochs=None if options.schedule == "validation" else 1)
    # The margin is for round-off, by which the real run may have slightly less left.
    epoch_plan(trial, defaults, declared_units or ASSUMED_UNITS, eps_left * (1 - 1e-9), budget.delta)


def _batches_per_epoch(options: PublishOptions, defaults: Defaults, units: float) -> int:
    if options.batch_size is not None:
        return max(1, round(units / options.batch_size))
    if options.batching == "shuffle":
        return max(1, round(units / (SHUFFLED_BATCH_SCALE * defaults.batch_size)))
    min_batches = min(MAX_BATCHES_FOR_FEW_STEPS, math.ceil(FEW_STEPS / defaults.epochs))
    return max(round(units / defaults.batch_size), min_batches)


def _affordable_epochs(noise: Schedule, max_epochs: int, eps: float, delta: float) -> int:
    epochs = noise.epochs_within(eps, delta, max_epochs)
    if not epochs:
        enough_noise = 1.01 * noise.calibrated(1, eps, delta).sigma
        raise InputError(
            f"At --sigma {noise.sigma:g}, one epoch costs ε = {noise.epsilon(1, delta):.3g}, and there is "
            f"{eps:.3g} to spend. Raise --sigma to {enough_noise:.3g} or more, or leave it out to have the noise "
            "fitted to --eps."
        )
    return epochs


def epoch_plan(options: PublishOptions, defaults: Defaults, units: float, eps: float, delta: float) -> EpochPlan:
    """Fit the noise to the epochs or, with `--sigma`, the epochs to the noise.

    `units` is noised or declared, and (eps, delta) is what is left to spend.
    """
    plan = EpochPlan(
        schedule=options.schedule,
        batching=options.batching,
        batches=_batches_per_epoch(options, defaults, units),
        epochs=options.epochs or defaults.epochs,
        sigma=options.sigma or 1.0,
        learning_rate=0.0,
    )
    if options.sigma is None:
        plan = replace(plan, sigma=plan.noise.calibrated(plan.epochs, eps, delta).sigma)
    else:
        plan = replace(plan, epochs=_affordable_epochs(plan.noise, options.epochs or MAX_EPOCHS, eps, delta))
    default_learning_rate = defaults.learning_rate_scale / math.sqrt(plan.epochs * plan.batches)
    return replace(plan, learning_rate=options.learning_rate or default_learning_rate)
