"""From events to ε, and from ε to noise, for adding or removing one unit. The mathematics is dp-accounting's."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dp_accounting as dpa
import numpy as np
from scipy.special import ndtr, ndtri

from privateset.privacy.stages import Event, Stage
from privateset.system.errors import InputError
from privateset.system.options import MIN_MULTIPLIER

# The privacy loss distribution of many steps is slow to find. Past the second number it is never tried.
MANY_STEPS, MAX_STEPS = 10**5, 10**7
# In deviations, the most that rounding to the grid can raise a noised value.
_ROUNDING = 2**-11
# The most points in the privacy loss distribution of one event, and in those of a branch. Past them the grid widens.
MAX_POINTS_AN_EVENT = 10**6
MAX_POINTS = 2 * 10**7
# The library keeps the losses within about this many deviations of the noise.
_DEVIATIONS_KEPT = 10
_ORDERS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


def _as_library_event(events: Sequence[Event]) -> dpa.DpEvent:
    composed = []
    for event in events:
        kind = dpa.GaussianDpEvent if event.mechanism == "gaussian" else dpa.LaplaceDpEvent
        once = kind(event.noise_multiplier)
        if event.sample_rate < 1:
            once = dpa.PoissonSampledDpEvent(event.sample_rate, once)
        composed.append(dpa.SelfComposedDpEvent(once, event.count))
    return dpa.ComposedDpEvent(composed)


def _grid(scale: float) -> float:
    """The grid of privacy losses for an ε near `scale`. Past ε = 100 it widens, to save memory."""
    return max(min(max(scale * 1e-4, 1e-5), 1e-3), min(scale * 1e-5, 10))


def _coarse_grid(eps: float, delta: float, count: int) -> float:
    """A tenth of a typical step's loss: far quicker than `_grid`, and about 0.1% more pessimistic."""
    return max(_grid(eps), min(eps / 200, 1, gaussian_signal(eps, delta) / math.sqrt(count) / 10))


def loss_range(event: Event) -> float:
    """About how far apart an event's least and greatest privacy loss are. Accounting takes time in proportion."""
    signal = 1 / event.noise_multiplier
    if event.mechanism == "laplace":
        return 2 * signal
    greatest = signal * (signal / 2 + _DEVIATIONS_KEPT)
    if event.sample_rate == 1:
        return 2 * greatest
    with_unit = np.logaddexp(math.log1p(-event.sample_rate), math.log(event.sample_rate) + np.array([-1, 1]) * greatest)
    return float(with_unit[1] - with_unit[0])


def _affordable_grid(events: Sequence[Event]) -> float:
    ranges = [loss_range(event) for event in events]
    return max(max(ranges) / MAX_POINTS_AN_EVENT, sum(ranges) / MAX_POINTS)


@functools.lru_cache(maxsize=256)
def _on_grid(events: tuple[Event, ...], delta: float, grid: float) -> float:
    """ε from the privacy loss distribution, which is an upper bound on any grid."""
    accountant = dpa.pld.PLDAccountant(value_discretization_interval=grid)
    with np.errstate(all="ignore"):
        return float(accountant.compose(_as_library_event(events)).get_epsilon(delta))


def rho(events: Sequence[Event]) -> float:
    """The zCDP ρ of Gaussian events, taking no credit for sampling."""
    return math.fsum(event.count / event.noise_multiplier / event.noise_multiplier / 2 for event in events)


def from_rho(spent: float, delta: float) -> float:
    """zCDP's usual conversion to ε, which is looser than the exact value."""
    return spent + 2 * math.sqrt(spent * math.log(1 / delta))


def _unsampled_epsilon(events: Sequence[Event], delta: float) -> float:
    """Gaussian events compose into one, whose ε is known exactly."""
    spent = rho(events)
    if not 1e-18 < spent < 1e8:  # The root finder fails out here, where the zCDP bound is as good.
        return from_rho(spent, delta)
    with np.errstate(all="ignore"):
        return float(dpa.get_epsilon_gaussian(1 / math.sqrt(2 * spent), delta))


def _pure_epsilon(events: Sequence[Event]) -> float:
    return math.fsum(e.count / e.noise_multiplier if e.mechanism == "laplace" else math.inf for e in events)


def epsilon(events: Sequence[Event], delta: float, scale: float | None = None) -> float:
    """An upper bound on the events' ε at `delta`. `scale` is the ε expected, which chooses the grid."""
    events = [event for event in events if event.count and event.sample_rate]
    if any(event.noise_multiplier == 0 for event in events):
        return math.inf
    gaussian = [event for event in events if event.mechanism == "gaussian"]
    if not gaussian or delta == 0:
        return _pure_epsilon(events)
    loose = _unsampled_epsilon(gaussian, delta) + _pure_epsilon([e for e in events if e.mechanism == "laplace"])
    unsampled = len(gaussian) == len(events) and all(event.sample_rate == 1 for event in events)
    if unsampled or min(event.noise_multiplier for event in events) < MIN_MULTIPLIER:
        return loose
    steps = sum(event.count for event in events)
    if steps > MANY_STEPS and len(gaussian) == len(events):
        renyi = float(dpa.rdp.RdpAccountant(_ORDERS).compose(_as_library_event(events)).get_epsilon(delta))
        if steps > MAX_STEPS or (scale is not None and renyi > 100 * max(1, scale)):
            return min(loose, renyi)
    elif steps > MANY_STEPS:
        return loose
    # A grid far finer than the true ε would exhaust memory, so a first estimate overrules a wrong `scale`.
    sampled = math.fsum(e.count * e.sample_rate / e.noise_multiplier**2 for e in events)
    rough = _on_grid(tuple(events), delta, max(_grid(sampled), 0.1 / math.sqrt(steps), _affordable_grid(events)))
    if scale is not None and steps <= 10**4 and rough > 2 * scale + 1:  # No finer grid would bring it near.
        return min(loose, rough)
    grid = _grid(min(rough, loose) if scale is None or rough > 100 * max(1, scale) else scale)
    if scale is None and rough < 100:  # With no stage's grid to agree with, long plans get a finer one.
        grid = min(grid, max(1e-4, 0.03 / math.sqrt(steps)))
    return min(loose, _on_grid(tuple(events), delta, max(grid, _affordable_grid(events))))


def rough_epsilon(events: Sequence[Event], delta: float, limit: float) -> float:
    """A quick upper bound on the ε of part of a plan that costs at most `limit` in all. For progress bars."""
    events = [event for event in events if event.count]
    if math.isinf(limit):
        return limit
    return min(limit, _on_grid(tuple(events), delta, _coarse_grid(limit, delta, sum(e.count for e in events))))


def _novel(most_keys: int) -> tuple[Any, Any]:
    """Each number of keys that a unit may have, and the weight of each key then."""
    counts = np.arange(1, most_keys + 1)
    return counts, counts**-0.5


def threshold_delta(events: Sequence[Event]) -> float:
    """The chance that any key of one unit alone passes its threshold (Gopi and others, 2020, by a union bound)."""

    def of(event: Event) -> float:
        counts, weights = _novel(event.most_keys)
        if not event.noise_multiplier:
            return float(event.threshold < 1)
        return float((counts * ndtr((weights - event.threshold) / event.noise_multiplier + _ROUNDING)).max())

    return math.fsum(event.count * of(event) for event in events if event.most_keys and event.count)


def thresholded(multiplier: float, most_keys: int, delta: float) -> Event:
    """One histogram over all the units, with the least threshold that costs no more than `delta`."""
    counts, weights = _novel(most_keys)
    threshold = (weights + multiplier * (2 * _ROUNDING - ndtri(delta / counts))).max()
    return Event("gaussian", multiplier, 1.0, 1, most_keys, float(threshold))


def stage_epsilon(stage: Stage) -> float:
    """The ε that the stage's costliest branch reaches, at what its thresholds leave of the stage's δ."""

    def of(branch: Sequence[Event]) -> float:
        events = [event for event in branch if event.count]
        if not events or any(event.noise_multiplier == 0 for event in events):
            return math.inf if events else 0.0
        delta = stage.delta - threshold_delta(events)
        if any(event.most_keys for event in events) and (delta <= 0 or stage.accountant != "pld"):
            return math.inf
        if stage.accountant == "pure":
            return _pure_epsilon(events)
        if stage.accountant == "renyi_filter":
            renyi = dpa.rdp.RdpAccountant([stage.order])
            composed = _as_library_event(events)
            return float(renyi.compose(composed).get_epsilon(stage.delta)) if renyi.supports(composed) else math.inf
        if stage.accountant == "gaussian_filter":  # A filter earns nothing from sampling.
            events = [replace(event, sample_rate=1) for event in events]
        return epsilon(events, delta, stage.epsilon if math.isfinite(stage.epsilon) else None)

    return max(map(of, stage.branches), default=0.0)


def as_filter(stage: Stage) -> Stage:
    """The stage under an accountant that stays valid when the noise depends on earlier answers.

    Unsampled Gaussian events keep their exact ε (Smith and Thakurta, 2022). Sampled ones need a Rényi filter (Feldman
    and Zrnic, 2021), whose order follows from the budget alone.
    """
    if all(event.sample_rate == 1 for branch in stage.branches for event in branch):
        return replace(stage, accountant="gaussian_filter")
    return replace(stage, accountant="renyi_filter", order=_order(stage.epsilon, stage.delta))


def _order(eps: float, delta: float) -> float:
    """The whole Rényi order at which (eps, delta) allows a Gaussian query the least noise."""
    orders = np.arange(2, 257)
    room = min(eps, 1e6) - np.log1p(-1 / orders) + np.log(delta * orders) / (orders - 1)
    return float(orders[np.argmax(room / orders)])


def within_budget(stage: Stage) -> bool:
    # The allowance is for floating-point differences between machines.
    return stage_epsilon(stage) <= stage.epsilon * (1 + 1e-9)


def gaussian_signal(eps: float, delta: float) -> float:
    """μ: the sensitivity over the deviation of the one Gaussian query that would spend (eps, delta)."""
    if math.isinf(eps):
        return math.inf
    with np.errstate(all="ignore"):
        return 1 / float(dpa.get_sigma_gaussian(min(eps, 1e6), delta))


def share_of(eps: float, delta: float, parts: int) -> float:
    """The ε of each of so many equal Gaussian queries that together spend (eps, delta)."""
    if math.isinf(eps) or parts == 1:
        return eps
    return _unsampled_epsilon([Event("gaussian", math.sqrt(parts) / gaussian_signal(eps, delta), 1.0, 1)], delta)


@functools.lru_cache(maxsize=64)
def calibrate(eps: float, delta: float, sample_rate: float, count: int, beside: tuple[Event, ...] = ()) -> Event:
    """The Gaussian event with about the least noise that fits in (eps, delta) together with those `beside` it."""

    def event(multiplier: float) -> Event:
        return Event("gaussian", multiplier, sample_rate, count)

    if math.isinf(eps):
        return event(0.0)

    eps = min(eps, 1e6)
    grid = _coarse_grid(eps, delta, count)

    def fits(multiplier: float) -> bool:
        return _on_grid((*beside, event(multiplier)), delta, grid) <= eps

    # The central limit theorem gives a guess, which may be too low and so only starts the search.
    variance = (gaussian_signal(eps, delta) / sample_rate) ** 2 / count
    high = max(MIN_MULTIPLIER, 1 / math.sqrt(math.log1p(variance) if sample_rate < 1 else variance))
    while not fits(high):
        high *= 1.25
        if high > 1e9:
            raise InputError(f"No amount of noise fits {count:,} steps in ε = {eps:g}. Raise --eps or lower --steps.")
    low = high
    while low > MIN_MULTIPLIER and fits(low := max(MIN_MULTIPLIER, low / 1.25)):
        high = low
    if low < high:
        high = dpa.calibrate_dp_mechanism(
            lambda: dpa.pld.PLDAccountant(value_discretization_interval=grid),
            lambda multiplier: _as_library_event([*beside, event(multiplier)]),
            eps,
            delta,
            dpa.ExplicitBracketInterval(low, high),
            tol=low * 2e-4,
        )
    while epsilon([*beside, event(high)], delta, eps) > eps:  # The grid that `verify` uses has the last word.
        high *= 1.001
    return event(float(high))


def least_scale(stage_at: Callable[[float], Stage]) -> float:
    """About the least scale at which a stage of one branch fits its budget, if the scale multiplies all its noise."""
    from scipy.optimize import brentq

    unit = stage_at(1.0)
    [events], eps = unit.branches, min(unit.epsilon, 1e6)
    grid = _coarse_grid(eps, unit.delta, sum(event.count for event in events))
    floor = math.log(MIN_MULTIPLIER / min(event.noise_multiplier for event in events))

    @functools.cache
    def excess(power: float) -> float:
        stage = stage_at(math.exp(power))
        quick = stage.is_filter or events[0].sample_rate == 1
        return math.log(max(1e-9, stage_epsilon(stage) if quick else _on_grid(*stage.branches, unit.delta, grid)) / eps)

    def over_limit(power: float) -> float:
        """By the central limit theorem, which is quick and may be too low."""
        spread = (math.expm1(min(200, (math.exp(power) * e.noise_multiplier) ** -2)) * e.count for e in events)
        return events[0].sample_rate * math.sqrt(math.fsum(spread)) - gaussian_signal(eps, unit.delta)

    low = high = brentq(over_limit, floor, 30) if over_limit(floor) > 0 else floor
    while excess(high) > 0:
        low, high = high, high + min(1, max(0.01, excess(high)))
        if high > 30:
            raise InputError(f"No amount of noise fits this schedule in ε = {eps:g}. Raise --eps or --delta.")
    while low > floor and excess(low) < 0:
        low, high = max(floor, low + max(-1, min(-0.01, excess(low)))), low
    scale = math.exp(brentq(excess, low, high, xtol=1e-3) + 1e-3 if excess(low) > 0 else low)
    while stage_epsilon(stage_at(scale)) > eps:  # The grid that `verify` uses has the last word.
        scale *= 1.002
    return scale
