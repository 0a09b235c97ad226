"""`budget`: between noise, length and ε. It reads no data, and never imports torch."""

import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from privateset.cli.console import Report, paragraphs
from privateset.privacy import accounting
from privateset.privacy.schedules import PUBLISHED, Schedule
from privateset.privacy.stages import Budget, Event, check_delta
from privateset.releases.release import new_picture
from privateset.system.errors import InputError, check_number, check_whole
from privateset.system.options import MAX_EPOCHS

# What a plot of shuffled batches compares with, unless --sample-rate is given.
USUAL_RATE = 0.01
_POINTS = 16


def _check(args: Namespace) -> None:
    check_delta(args.delta)
    shuffled, rate = args.batching == "shuffle", args.sample_rate
    if (args.steps is not None and (shuffled or args.epochs is not None)) or (rate is None and not shuffled):
        raise InputError(
            "Give --sample-rate with --steps or --epochs for Poisson batches, or --batching shuffle and --epochs."
        )
    if args.steps is not None and args.schedule not in (None, "uniform"):
        raise InputError("A schedule changes the noise by epoch. Give --epochs in place of --steps.")
    if rate is not None and not 0 < rate <= 1:
        raise InputError(
            f"--sample-rate must be above 0 and at most 1, not {rate}. It is the batch size over the units."
        )
    if args.sigma is not None and not 1e-6 <= args.sigma <= 1e9:
        raise InputError(f"--sigma must be from 1e-6 to 1e9, not {args.sigma}.")
    if args.eps is not None and not Budget(args.eps, args.delta).private:
        raise InputError("--eps inf needs no noise. Give a finite --eps.")
    if args.rho is not None and not shuffled:
        raise InputError("ρ takes no credit for sampling, so --rho is for --batching shuffle. Give --eps.")


def _goal(args: Namespace) -> float | None:
    if args.rho is None:
        return args.eps
    return accounting.epsilon(
        [Event("gaussian", (2 * check_number("--rho", args.rho, 1e-6, 1e6)) ** -0.5, 1, 1)], args.delta
    )


def _solve(args: Namespace) -> tuple[Schedule, int, float]:
    """The schedule, its epochs and their ε, from any two of the noise, the budget and the length."""
    name, goal, rate = args.schedule or "uniform", _goal(args), 1.0 if args.batching == "shuffle" else args.sample_rate
    each, epochs = max(1, round(1 / rate)), args.epochs
    # Each level of noise is accounted apart, so only an even schedule can be very long.
    limit = 10**9 if name == "uniform" and rate == 1 else MAX_EPOCHS
    if args.steps is not None:
        each, epochs = check_whole("--steps", args.steps, most=10**7), 1
    elif epochs is not None and each * check_whole("--epochs", epochs, most=limit) > 10**7 and rate < 1:
        raise InputError("That is more than 10,000,000 steps. Lower --epochs, or raise --sample-rate.")
    sigma = args.sigma or (PUBLISHED[name](0) if args.schedule and None in (goal, epochs) else None)
    if [sigma, goal, epochs].count(None) != 1:
        raise InputError("Give two of --sigma, --eps (or --rho), and --steps or --epochs. The third is worked out.")
    schedule = Schedule(name, sigma or 1.0, rate, each)
    if goal is not None and sigma is None:
        schedule = schedule.calibrated(epochs, goal, args.delta)
    elif goal is not None and not (epochs := schedule.epochs_within(goal, args.delta, min(limit, 10**7 // each))):
        raise InputError(
            f"At a noise multiplier of {sigma:g}, one epoch costs ε = {schedule.epsilon(1, args.delta):.3g}. "
            "Raise --sigma or the budget."
        )
    return schedule, epochs, schedule.epsilon(epochs, args.delta, goal)


def _sampled(schedule: Schedule, rate: float) -> Schedule:
    return replace(schedule, rate=rate, each=max(1, round(1 / rate)))


def _plot(schedule: Schedule, epochs: int, rate: float, delta: float, path: Path) -> None:
    from privateset.rendering.plots import draw_costs

    marks = sorted({math.ceil(epochs * (point / _POINTS) ** 2) for point in range(1, _POINTS + 1)})
    shuffled, sampled = _sampled(schedule, 1), _sampled(schedule, rate)
    last = accounting.epsilon(sampled.events(epochs), delta)
    lines = {
        "Shuffled batches": [accounting.epsilon(shuffled.events(mark), delta) for mark in marks],
        "The same, converted from zCDP's ρ": [
            accounting.from_rho(accounting.rho(shuffled.events(m)), delta) for m in marks
        ],
        f"Poisson batches at a rate of {rate:.3g}": [
            accounting.rough_epsilon(sampled.events(m), delta, last) for m in marks
        ],
    }
    title = (
        f"The {schedule.name} schedule from σ = {schedule.sigma:.3g}, at δ = {delta:g}.\nAccounting a shuffled run as "
        f"sampled understates its ε {lines['Shuffled batches'][-1] / max(last, 1e-9):.3g} times."
    )
    draw_costs(marks, lines, title, path)


def report(args: Namespace) -> Report:
    _check(args)
    picture, shuffled = new_picture(args.plot, "--plot"), args.batching == "shuffle"
    schedule, epochs, epsilon = _solve(args)
    data: dict[str, Any] = {"epsilon": epsilon, "delta": args.delta, "sigma": schedule.sigma}
    noise = f"A noise multiplier of {schedule.sigma:.5g}"
    if args.steps is None:
        data |= {"epochs": epochs, "last_sigma": schedule.at(epochs - 1)}
        noise += f", falling to {data['last_sigma']:.5g}" * (data["last_sigma"] < schedule.sigma)
        noise += f" over {epochs:,} epoch{'s' * (epochs > 1)}"
    text = f"{noise} gives ε = {epsilon:.4f} at δ = {args.delta:g}."
    if shuffled:
        data["rho"] = accounting.rho(schedule.events(epochs))
        data["epsilon_from_rho"] = accounting.from_rho(data["rho"], args.delta)
        text += f" In zCDP, ρ = {data['rho']:.4f}, whose usual conversion gives {data['epsilon_from_rho']:.4f}."
    if shuffled and args.sample_rate:
        data["epsilon_if_sampled"] = accounting.epsilon(_sampled(schedule, args.sample_rate).events(epochs), args.delta)
        text += f" Poisson batches would cost {data['epsilon_if_sampled']:.4f}, which a shuffled run cannot claim."
    if schedule.adaptive:
        text += " That is if accuracy stalls at every look. Otherwise the same budget buys more epochs."
    if picture:
        length = epochs if args.steps is None else max(1, round(args.steps * args.sample_rate))
        _plot(schedule, length, args.sample_rate or USUAL_RATE, args.delta, picture)
        data["plot"], text = str(picture), f"{text}\n\nThe plot is {picture}."
    return Report(data, paragraphs(text))
