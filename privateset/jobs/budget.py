"""`budget`: from two of a run's noise, length and ε, work out the third. It reads no data, and never imports torch."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from privateset.privacy import accounting
from privateset.privacy.schedules import PUBLISHED, Schedule
from privateset.privacy.stages import Budget, Event, check_delta
from privateset.system.command_options import BudgetOptions
from privateset.system.errors import InputError, check_number, check_whole
from privateset.system.files import StrPath
from privateset.system.options import MAX_EPOCHS, refuse_unknown

# Accounting for sampled steps slows with their number.
MAX_STEPS = 10**7
# Unsampled epochs at one level of noise compose in closed form, so there can be very many.
MAX_UNSAMPLED_EPOCHS = 10**9
# A plot of shuffled batches compares them with Poisson batches at this rate, unless --sample-rate is given.
DEFAULT_PLOTTED_RATE = 0.01
# Each point of the plot is accounted on its own, which takes time.
PLOTTED_POINTS = 16


class BudgetKeywords(TypedDict, total=False):
    """For type checkers: the keywords of `budget`. A test holds them to `BudgetOptions`."""

    sigma: float | None
    eps: float | None
    rho: float | None
    delta: float
    batching: str
    schedule: str | None
    sample_rate: float | None
    steps: int | None
    epochs: int | None
    plot: StrPath | None


@dataclass(frozen=True)
class _Solution:
    """A run's noise, its length and its cost. A length that was given in steps is one epoch of that many."""

    schedule: Schedule
    epochs: int
    epsilon: float


def budget(**keywords: Unpack[BudgetKeywords]) -> dict[str, Any]:
    """From two of the noise (`sigma`), the budget (`eps` or `rho`) and the length (`epochs` or `steps`), get the third.

    The keywords are the flags of `privateset budget`, and the result is what its `--json` prints: `epsilon`, `delta`
    and `sigma`, and where they apply `epochs`, `last_sigma`, `rho`, `epsilon_from_rho`, `epsilon_if_sampled` and
    `plot`. Poisson batches, which are the default, need a `sample_rate`. Nothing is spent.

    Raises:
        InputError: The keywords describe no run, or not even one epoch fits in the budget.
    """
    refuse_unknown("budget", keywords, BudgetOptions)
    options = BudgetOptions.of(keywords)
    _check_options(options)
    picture = _checked_picture(options.plot)

    solution = _solve(options)
    result: dict[str, Any] = {"epsilon": solution.epsilon, "delta": options.delta, "sigma": solution.schedule.sigma}
    if options.steps is None:
        result["epochs"] = solution.epochs
        result["last_sigma"] = solution.schedule.at(solution.epochs - 1)
    if options.shuffled:
        result |= _costs_of_shuffling(solution, options)
    if picture is not None:
        _draw_costs(solution, options, picture)
        result["plot"] = str(picture)
    return result


def _checked_picture(plot: StrPath | None) -> Path | None:
    if plot is None:
        return None
    from privateset.releases.pictures import new_picture  # It imports a release's schema, which is slow.

    return new_picture(plot, "--plot")


def _check_options(options: BudgetOptions) -> None:
    if options.eps is not None and options.rho is not None:
        raise InputError("--eps and --rho do not go together. Leave out one.")
    check_delta(options.delta)

    has_stray_steps = options.steps is not None and (options.shuffled or options.epochs is not None)
    lacks_rate = options.sample_rate is None and not options.shuffled
    if has_stray_steps or lacks_rate:
        raise InputError(
            "Give --sample-rate with --steps or --epochs for Poisson batches, or --batching shuffle and --epochs."
        )
    if options.steps is not None and options.schedule not in (None, "uniform"):
        raise InputError("A schedule changes the noise by epoch. Give --epochs in place of --steps.")
    if options.sample_rate is not None and not 0 < options.sample_rate <= 1:
        raise InputError(
            f"--sample-rate must be above 0 and at most 1, not {options.sample_rate}. "
            "It is the batch size over the units."
        )
    if options.sigma is not None and not 1e-6 <= options.sigma <= 1e9:
        raise InputError(f"--sigma must be from 1e-6 to 1e9, not {options.sigma}.")
    if options.eps is not None and not Budget(options.eps, options.delta).private:
        raise InputError("--eps inf needs no noise. Give a finite --eps.")
    if options.rho is not None and not options.shuffled:
        raise InputError("ρ takes no credit for sampling, so --rho is for --batching shuffle. Give --eps.")


def _solve(options: BudgetOptions) -> _Solution:
    """Work out whichever one of the noise, the budget and the length the options leave open."""
    target_epsilon = _target_epsilon(options)
    schedule = _schedule_at_unit_noise(options)
    epochs = _given_epochs(options, schedule)

    sigma = options.sigma
    if sigma is None and options.schedule is not None and (target_epsilon is None or epochs is None):
        sigma = PUBLISHED[schedule.name](0)

    if sigma is not None and epochs is not None and target_epsilon is None:
        schedule = replace(schedule, sigma=sigma)
    elif sigma is None and epochs is not None and target_epsilon is not None:
        schedule = schedule.calibrated(epochs, target_epsilon, options.delta)
    elif sigma is not None and epochs is None and target_epsilon is not None:
        schedule = replace(schedule, sigma=sigma)
        epochs = _affordable_epochs(schedule, target_epsilon, options.delta)
    else:
        raise InputError("Give two of --sigma, --eps (or --rho), and --steps or --epochs. The third is worked out.")
    return _Solution(schedule, epochs, schedule.epsilon(epochs, options.delta, target_epsilon))


def _target_epsilon(options: BudgetOptions) -> float | None:
    """The ε to reach, if any. For `--rho` it is the exact ε of the one Gaussian query that has that ρ."""
    if options.rho is None:
        return options.eps
    rho = check_number("--rho", options.rho, 1e-6, 1e6)
    noise_multiplier = (2 * rho) ** -0.5
    return accounting.epsilon([Event("gaussian", noise_multiplier, 1, 1)], options.delta)


def _schedule_at_unit_noise(options: BudgetOptions) -> Schedule:
    """The run's schedule, starting from a noise multiplier of 1 until the real one is known."""
    schedule = Schedule(options.schedule or "uniform", 1.0)
    if options.shuffled or options.sample_rate is None:
        # Shuffled batches get no amplification, so an epoch is one unsampled event.
        return schedule
    schedule = _at_rate(schedule, options.sample_rate)
    if options.steps is not None:
        return replace(schedule, each=check_whole("--steps", options.steps, most=MAX_STEPS))
    return schedule


def _at_rate(schedule: Schedule, sample_rate: float) -> Schedule:
    """The same noise on Poisson batches, with as many steps in an epoch as visit each unit once on average."""
    return replace(schedule, rate=sample_rate, each=max(1, round(1 / sample_rate)))


def _max_epochs(schedule: Schedule) -> int:
    """Each level of noise is accounted on its own, so only a uniform schedule can be very long."""
    if schedule.name == "uniform" and schedule.rate == 1:
        return MAX_UNSAMPLED_EPOCHS
    return MAX_EPOCHS


def _given_epochs(options: BudgetOptions, schedule: Schedule) -> int | None:
    """The length of the run in epochs of `schedule`, or None if it is to be worked out."""
    if options.steps is not None:
        return 1
    if options.epochs is None:
        return None
    epochs = check_whole("--epochs", options.epochs, most=_max_epochs(schedule))
    if schedule.rate < 1 and epochs * schedule.each > MAX_STEPS:
        raise InputError(f"That is more than {MAX_STEPS:,} steps. Lower --epochs, or raise --sample-rate.")
    return epochs


def _affordable_epochs(schedule: Schedule, epsilon: float, delta: float) -> int:
    limit = min(_max_epochs(schedule), MAX_STEPS // schedule.each)
    epochs = schedule.epochs_within(epsilon, delta, limit)
    if epochs == 0:
        raise InputError(
            f"At a noise multiplier of {schedule.sigma:g}, one epoch costs ε = {schedule.epsilon(1, delta):.3g}. "
            "Raise --sigma or the budget."
        )
    return epochs


def _costs_of_shuffling(solution: _Solution, options: BudgetOptions) -> dict[str, float]:
    """A shuffled run's cost in zCDP and, given a sample rate, what Poisson batches would have cost."""
    rho = accounting.rho(solution.schedule.events(solution.epochs))
    costs = {"rho": rho, "epsilon_from_rho": accounting.from_rho(rho, options.delta)}
    if options.sample_rate is not None:
        sampled = _at_rate(solution.schedule, options.sample_rate)
        costs["epsilon_if_sampled"] = accounting.epsilon(sampled.events(solution.epochs), options.delta)
    return costs


def _draw_costs(solution: _Solution, options: BudgetOptions, path: Path) -> None:
    """Plot ε against epochs: for shuffled batches, for those by way of zCDP, and for Poisson batches."""
    from privateset.rendering.plots import draw_costs  # matplotlib is slow to import.

    delta = options.delta
    sample_rate = options.sample_rate or DEFAULT_PLOTTED_RATE
    total_epochs = solution.epochs
    if options.steps is not None:
        total_epochs = max(1, round(options.steps * sample_rate))

    # The points are closer together early on, where the curves bend most.
    shares = [(point / PLOTTED_POINTS) ** 2 for point in range(1, PLOTTED_POINTS + 1)]
    lengths = sorted({math.ceil(total_epochs * share) for share in shares})

    shuffled = _at_rate(solution.schedule, 1)
    shuffled_costs = [accounting.epsilon(shuffled.events(epochs), delta) for epochs in lengths]
    zcdp_costs = [accounting.from_rho(accounting.rho(shuffled.events(epochs)), delta) for epochs in lengths]

    sampled = _at_rate(solution.schedule, sample_rate)
    sampled_total = accounting.epsilon(sampled.events(total_epochs), delta)
    sampled_costs = [accounting.rough_epsilon(sampled.events(epochs), delta, sampled_total) for epochs in lengths]

    lines = {
        "Shuffled batches": shuffled_costs,
        "The same, converted from zCDP's ρ": zcdp_costs,
        f"Poisson batches at a rate of {sample_rate:.3g}": sampled_costs,
    }
    understatement = shuffled_costs[-1] / max(sampled_total, 1e-9)
    title = (
        f"The {shuffled.name} schedule from σ = {shuffled.sigma:.3g}, at δ = {delta:g}.\n"
        f"Accounting a shuffled run as sampled understates its ε {understatement:.3g} times."
    )
    draw_costs(lengths, lines, title, path)
