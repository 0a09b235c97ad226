"""Searches for about the least noise that fits in a budget."""

import functools
import math
from collections.abc import Callable, Sequence

import dp_accounting as dpa
from scipy.optimize import brentq

from privateset.privacy.accounting.closed_forms import MAX_CALIBRATED_EPSILON, are_unsampled, gaussian_signal, rho
from privateset.privacy.accounting.distributions import as_library_event, coarse_grid, epsilon, epsilon_on_grid
from privateset.privacy.accounting.stage_costs import stage_epsilon
from privateset.privacy.stages import Event, Stage
from privateset.system.errors import InputError
from privateset.system.options import MIN_MULTIPLIER

# A search for noise gives up past this multiplier.
_MAX_MULTIPLIER = 1e9
# A search for a schedule's scale gives up past this natural logarithm of the scale.
_MAX_LOG_SCALE = 30
# Noise from a closed form is raised by this factor, so that an accountant with a grid also finds it enough.
_ROOM_FOR_A_GRID = 1.001


def _guess_multiplier(eps: float, delta: float, sample_rate: float, count: int) -> float:
    """The noise multiplier by the central limit theorem. It may be too low, so it only starts a search."""
    variance = (gaussian_signal(eps, delta) / sample_rate) ** 2 / count
    if sample_rate < 1:
        variance = math.log1p(variance)
    return max(MIN_MULTIPLIER, 1 / math.sqrt(variance))


def _bracket_multiplier(fits: Callable[[float], bool], guess: float) -> tuple[float, float] | None:
    """A multiplier that does not fit and a slightly higher one that does, or None if no multiplier fits.

    If the lowest multiplier allowed fits, both are that one.
    """
    step = 1.25
    high = guess
    while not fits(high):
        high *= step
        if high > _MAX_MULTIPLIER:
            return None
    low = high
    while low > MIN_MULTIPLIER:
        low = max(MIN_MULTIPLIER, low / step)
        if not fits(low):
            break
        high = low
    return low, high


def _unsampled_multiplier(eps: float, delta: float, count: int, beside: Sequence[Event]) -> float | None:
    """Unsampled Gaussian events add up in μ², so no search is needed. It is None if those `beside` leave nothing."""
    left = gaussian_signal(eps, delta) ** 2 - 2 * rho(beside)
    if left <= 0:
        return None
    return max(MIN_MULTIPLIER, _ROOM_FOR_A_GRID * math.sqrt(count / left))


def _searched_multiplier(
    eps: float, delta: float, sample_rate: float, count: int, beside: Sequence[Event]
) -> float | None:
    """About the least multiplier that fits on the coarse grid, or None if none does."""
    grid = coarse_grid(eps, delta, count)

    def events_at(multiplier: float) -> tuple[Event, ...]:
        return (*beside, Event("gaussian", multiplier, sample_rate, count))

    def fits(multiplier: float) -> bool:
        return epsilon_on_grid(events_at(multiplier), delta, grid) <= eps

    bracket = _bracket_multiplier(fits, _guess_multiplier(eps, delta, sample_rate, count))
    if bracket is None:
        return None
    low, high = bracket
    if low == high:
        return high
    return dpa.calibrate_dp_mechanism(
        lambda: dpa.pld.PLDAccountant(value_discretization_interval=grid),
        lambda candidate: as_library_event(events_at(candidate)),
        eps,
        delta,
        dpa.ExplicitBracketInterval(low, high),
        tol=low * 2e-4,
    )


@functools.lru_cache(maxsize=256)
def calibrate(eps: float, delta: float, sample_rate: float, count: int, beside: tuple[Event, ...] = ()) -> Event:
    """The Gaussian event with about the least noise that fits in (eps, delta) together with the events `beside` it."""

    def event_at(multiplier: float) -> Event:
        return Event("gaussian", multiplier, sample_rate, count)

    if math.isinf(eps):
        return event_at(0.0)
    eps = min(eps, MAX_CALIBRATED_EPSILON)
    if are_unsampled([*beside, event_at(1.0)]):
        multiplier = _unsampled_multiplier(eps, delta, count, beside)
    else:
        multiplier = _searched_multiplier(eps, delta, sample_rate, count, beside)
    if multiplier is None:
        raise InputError(f"No amount of noise fits {count:,} steps in ε = {eps:g}. Raise --eps or lower --steps.")
    # The accounting that `verify` uses has the last word.
    while epsilon([*beside, event_at(multiplier)], delta, eps) > eps:
        multiplier *= 1.001
    return event_at(float(multiplier))


def _guess_log_scale(events: Sequence[Event], eps: float, delta: float, floor: float) -> float:
    """The logarithm of the factor on all the events' noise, by the central limit theorem. It may be too low."""

    def excess_signal(log_scale: float) -> float:
        variances = []
        for event in events:
            multiplier = math.exp(log_scale) * event.noise_multiplier
            variances.append(math.expm1(min(200, multiplier**-2)) * event.count)  # The cap prevents an overflow.
        return events[0].sample_rate * math.sqrt(math.fsum(variances)) - gaussian_signal(eps, delta)

    if excess_signal(floor) > 0:
        return brentq(excess_signal, floor, _MAX_LOG_SCALE)
    return floor


def _search_log_scale(excess: Callable[[float], float], guess: float, floor: float) -> float | None:
    """About the least log scale from `floor` up at which `excess` is at most 0, or None if there is none.

    ε is roughly inverse to the scale, so the excess of log ε is also about the distance that is left to go.
    """
    min_step = 0.01
    max_step = 1
    tolerance = 1e-3
    low = high = guess
    while excess(high) > 0:
        low = high
        high = low + min(max_step, max(min_step, excess(low)))
        if high > _MAX_LOG_SCALE:
            return None
    while low > floor and excess(low) < 0:
        high = low
        low = max(floor, high - min(max_step, max(min_step, -excess(high))))
    if excess(low) > 0:
        return brentq(excess, low, high, xtol=tolerance) + tolerance
    return low


def least_scale(stage_at: Callable[[float], Stage]) -> float:
    """About the least scale at which a stage fits its budget.

    `stage_at(scale)` is a stage of one branch, in which the scale multiplies the noise of every event.
    """
    unscaled = stage_at(1.0)
    [events] = unscaled.branches
    eps = min(unscaled.epsilon, MAX_CALIBRATED_EPSILON)
    grid = coarse_grid(eps, unscaled.delta, sum(event.count for event in events))
    floor = math.log(MIN_MULTIPLIER / min(event.noise_multiplier for event in events))

    @functools.cache
    def excess(log_scale: float) -> float:
        """The logarithm of the stage's cost over its budget."""
        stage = stage_at(math.exp(log_scale))
        if stage.is_filter or events[0].sample_rate == 1:  # These need no grid, and are quick.
            cost = stage_epsilon(stage)
        else:
            cost = epsilon_on_grid(stage.branches[0], unscaled.delta, grid)
        return math.log(max(1e-9, cost) / eps)

    log_scale = _search_log_scale(excess, _guess_log_scale(events, eps, unscaled.delta, floor), floor)
    if log_scale is None:
        raise InputError(f"No amount of noise fits this schedule in ε = {eps:g}. Raise --eps or --delta.")
    # The search used the coarse grid. The one that `verify` uses has the last word.
    scale = math.exp(log_scale)
    while stage_epsilon(stage_at(scale)) > eps:
        scale *= 1.002
    return scale
