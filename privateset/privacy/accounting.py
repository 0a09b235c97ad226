"""From events to ε, and from ε to noise, for adding or removing one unit. The mathematics is dp-accounting's.

Nothing here sees a record. `stage_epsilon` has the last word: `PrivateData` asks it before a plan is accepted, and
`verify` asks it again. Every ε that it can return is an upper bound. The constants that choose a grid or a shortcut
therefore decide how tight and how quick the answer is, and never whether it is safe.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import dp_accounting as dpa
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from privateset.privacy.stages import Event, Stage
from privateset.system.errors import InputError
from privateset.system.options import MIN_MULTIPLIER

# The privacy loss distribution of more steps than this is slow to find, so a quicker bound is tried first.
MANY_STEPS = 10**5
# Past this many steps, the distribution is never tried.
MAX_STEPS = 10**7
# The grid widens so that the distribution of one event has no more points than this.
MAX_POINTS_PER_EVENT = 10**6
# The same limit for the distributions of a whole branch.
MAX_POINTS_PER_BRANCH = 2 * 10**7
# The library keeps the losses within about this many deviations of the noise.
_DEVIATIONS_KEPT = 10
# The orders of the quick Rényi bound for many steps.
_RENYI_ORDERS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
# A Rényi filter's order is a whole number from 2 to this.
_MAX_FILTER_ORDER = 256
# Noise is calibrated as if a larger finite ε were this one, which keeps the searches in range.
_MAX_CALIBRATED_EPSILON = 1e6
# A search for noise gives up past this multiplier.
_MAX_MULTIPLIER = 1e9
# A search for a schedule's scale gives up past this natural logarithm of the scale.
_MAX_LOG_SCALE = 30
# In deviations of the noise, the most that the rounding in `noise.add_noise` can raise a noised value.
_MAX_ROUNDING = 2**-11
# A stage may pass its budget by this fraction, which allows for floating-point differences between machines.
_TOLERANCE = 1e-9


# Closed forms


def rho(events: Sequence[Event]) -> float:
    """The zCDP ρ of Gaussian events, with no credit for sampling."""
    return math.fsum(event.count / event.noise_multiplier / event.noise_multiplier / 2 for event in events)


def from_rho(spent: float, delta: float) -> float:
    """zCDP's usual conversion of ρ to ε, which is looser than the exact value."""
    return spent + 2 * math.sqrt(spent * math.log(1 / delta))


def _unsampled_epsilon(events: Sequence[Event], delta: float) -> float:
    """The ε of Gaussian events, with no credit for sampling. They compose into one event, whose ε is known exactly."""
    spent = rho(events)
    if not 1e-18 < spent < 1e8:  # The root finder fails out here, where the zCDP bound is as good.
        return from_rho(spent, delta)
    with np.errstate(all="ignore"):
        return float(dpa.get_epsilon_gaussian(1 / math.sqrt(2 * spent), delta))


def _pure_epsilon(events: Sequence[Event]) -> float:
    """The ε at δ = 0, with no credit for sampling. Only Laplace events have a finite one."""
    if any(event.mechanism != "laplace" for event in events):
        return math.inf
    return math.fsum(event.count / event.noise_multiplier for event in events)


def gaussian_signal(eps: float, delta: float) -> float:
    """μ, which is the sensitivity over the deviation of the one Gaussian query that would spend (eps, delta)."""
    if math.isinf(eps):
        return math.inf
    with np.errstate(all="ignore"):
        return 1 / float(dpa.get_sigma_gaussian(min(eps, _MAX_CALIBRATED_EPSILON), delta))


def share_of(eps: float, delta: float, parts: int) -> float:
    """The ε of each of `parts` equal Gaussian queries that together spend (eps, delta)."""
    if math.isinf(eps) or parts == 1:
        return eps
    multiplier = math.sqrt(parts) / gaussian_signal(eps, delta)
    return _unsampled_epsilon([Event("gaussian", multiplier, 1.0, 1)], delta)


# The privacy loss distribution


def _as_library_event(events: Sequence[Event]) -> dpa.DpEvent:
    repeated = []
    for event in events:
        if event.mechanism == "gaussian":
            once = dpa.GaussianDpEvent(event.noise_multiplier)
        else:
            once = dpa.LaplaceDpEvent(event.noise_multiplier)
        if event.sample_rate < 1:
            once = dpa.PoissonSampledDpEvent(event.sample_rate, once)
        repeated.append(dpa.SelfComposedDpEvent(once, event.count))
    return dpa.ComposedDpEvent(repeated)


@functools.lru_cache(maxsize=256)
def _on_grid(events: tuple[Event, ...], delta: float, grid: float) -> float:
    """The ε from the privacy loss distribution, with losses `grid` apart. It is an upper bound on any grid."""
    accountant = dpa.pld.PLDAccountant(value_discretization_interval=grid)
    with np.errstate(all="ignore"):
        return float(accountant.compose(_as_library_event(events)).get_epsilon(delta))


def _fine_grid(scale: float) -> float:
    """The grid for an ε near `scale`. Past ε = 100 it widens, to save memory."""
    usual = min(max(scale * 1e-4, 1e-5), 1e-3)
    widened = min(scale * 1e-5, 10)
    return max(usual, widened)


def _coarse_grid(eps: float, delta: float, count: int) -> float:
    """A grid for `count` steps that spend (eps, delta): far quicker than the fine one, and about 0.1% looser."""
    typical_loss = gaussian_signal(eps, delta) / math.sqrt(count)
    return max(_fine_grid(eps), min(eps / 200, 1, typical_loss / 10))


def loss_range(event: Event) -> float:
    """About how far apart an event's least and greatest privacy loss are. Accounting takes time in proportion."""
    signal = 1 / event.noise_multiplier
    if event.mechanism == "laplace":
        return 2 * signal
    greatest = signal * (signal / 2 + _DEVIATIONS_KEPT)
    if event.sample_rate == 1:
        return 2 * greatest
    # Sampling at the rate q turns a loss L into log(1 - q + q exp(L)).
    unsampled_ends = np.array([-greatest, greatest])
    ends = np.logaddexp(math.log1p(-event.sample_rate), math.log(event.sample_rate) + unsampled_ends)
    return float(ends[1] - ends[0])


def _finest_affordable_grid(events: Sequence[Event]) -> float:
    ranges = [loss_range(event) for event in events]
    return max(max(ranges) / MAX_POINTS_PER_EVENT, sum(ranges) / MAX_POINTS_PER_BRANCH)


def _is_far_above(estimate: float, scale: float) -> bool:
    """Whether an estimate of ε shows that the `scale` expected is badly wrong."""
    return estimate > 100 * max(1, scale)


def _distribution_epsilon(events: tuple[Event, ...], delta: float, scale: float | None, closed_form: float) -> float:
    """The ε from the privacy loss distribution, on a grid that suits the answer.

    A grid far finer than the true ε would exhaust memory, and `scale` may be a stranger's false claim. A first
    estimate on a wide grid therefore overrules it. `closed_form` is an upper bound that is already known.
    """
    steps = sum(event.count for event in events)
    finest_affordable = _finest_affordable_grid(events)
    guess = math.fsum(event.count * event.sample_rate / event.noise_multiplier**2 for event in events)
    estimate = _on_grid(events, delta, max(_fine_grid(guess), 0.1 / math.sqrt(steps), finest_affordable))

    if scale is None:
        grid = _fine_grid(min(estimate, closed_form))
        if estimate < 100:  # With no stage's grid to agree with, long plans get a finer one.
            grid = min(grid, max(1e-4, 0.03 / math.sqrt(steps)))
    elif steps <= 10**4 and estimate > 2 * scale + 1:
        return estimate  # No finer grid would bring it near `scale`.
    elif _is_far_above(estimate, scale):
        grid = _fine_grid(min(estimate, closed_form))
    else:
        grid = _fine_grid(scale)
    return _on_grid(events, delta, max(grid, finest_affordable))


def _renyi_epsilon(events: Sequence[Event], delta: float, orders: Sequence[float]) -> float:
    """The ε from the Rényi divergence at the best of `orders`, or infinity for events that the library cannot bound."""
    accountant = dpa.rdp.RdpAccountant(orders)
    composed = _as_library_event(events)
    if not accountant.supports(composed):
        return math.inf
    return float(accountant.compose(composed).get_epsilon(delta))


def epsilon(events: Sequence[Event], delta: float, scale: float | None = None) -> float:
    """An upper bound on the ε, at `delta`, of events whose noise was fixed beforehand.

    `scale` is the ε expected, which chooses the grid. The δ that thresholds cost is not counted here.
    """
    events = [event for event in events if event.count and event.sample_rate]
    if any(event.noise_multiplier == 0 for event in events):
        return math.inf
    gaussian = [event for event in events if event.mechanism == "gaussian"]
    laplace = [event for event in events if event.mechanism == "laplace"]
    if not gaussian or delta == 0:
        return _pure_epsilon(events)

    closed_form = _unsampled_epsilon(gaussian, delta) + _pure_epsilon(laplace)
    is_exact = not laplace and all(event.sample_rate == 1 for event in events)
    is_too_wide_for_a_grid = any(event.noise_multiplier < MIN_MULTIPLIER for event in events)
    if is_exact or is_too_wide_for_a_grid:
        return closed_form

    steps = sum(event.count for event in events)
    if steps > MANY_STEPS:
        if laplace:
            return closed_form
        renyi = _renyi_epsilon(events, delta, _RENYI_ORDERS)
        if steps > MAX_STEPS or (scale is not None and _is_far_above(renyi, scale)):
            return min(closed_form, renyi)
    return min(closed_form, _distribution_epsilon(tuple(events), delta, scale, closed_form))


def rough_epsilon(events: Sequence[Event], delta: float, limit: float) -> float:
    """A quick upper bound on the ε of part of a plan that costs at most `limit` in all. It is for progress bars."""
    if math.isinf(limit):
        return limit
    events = [event for event in events if event.count]
    grid = _coarse_grid(limit, delta, sum(event.count for event in events))
    return min(limit, _on_grid(tuple(events), delta, grid))


# Histograms with a threshold


def _key_counts_and_weights(most_keys: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each number of keys that a unit may have, and the weight that each of its keys then gets."""
    counts = np.arange(1, most_keys + 1, dtype=np.float64)
    return counts, counts**-0.5


def _chance_of_a_lone_key(event: Event) -> float:
    """For one histogram, the chance that any key of one unit alone passes, at the worst number of such keys."""
    if event.noise_multiplier == 0:
        return 1.0 if event.threshold < 1 else 0.0
    counts, weights = _key_counts_and_weights(event.most_keys)
    chance_per_key = ndtr((weights - event.threshold) / event.noise_multiplier + _MAX_ROUNDING)
    return float((counts * chance_per_key).max())


def threshold_delta(events: Sequence[Event]) -> float:
    """The δ that the events' thresholds cost (Gopi and others, 2020, by a union bound).

    A key that one unit alone has would give that unit away if it were released. This is the chance that any is.
    """
    histograms = [event for event in events if event.most_keys and event.count]
    return math.fsum(event.count * _chance_of_a_lone_key(event) for event in histograms)


def thresholded(multiplier: float, most_keys: int, delta: float) -> Event:
    """One histogram over all the units, with the least threshold that costs no more than `delta`."""
    counts, weights = _key_counts_and_weights(most_keys)
    # The rounding is allowed for twice, so that `threshold_delta`, which allows for it once, stays under `delta`.
    thresholds = weights + multiplier * (2 * _MAX_ROUNDING - ndtri(delta / counts))
    return Event("gaussian", multiplier, 1.0, 1, most_keys, float(thresholds.max()))


# Stages


def _branch_epsilon(stage: Stage, branch: Sequence[Event]) -> float:
    """The ε of one branch under the stage's accountant, at what the branch's thresholds leave of the stage's δ."""
    events = [event for event in branch if event.count]
    if not events:
        return 0.0
    if any(event.noise_multiplier == 0 for event in events):
        return math.inf

    delta = stage.delta - threshold_delta(events)
    has_thresholds = any(event.most_keys for event in events)
    if has_thresholds and (delta <= 0 or stage.accountant != "pld"):
        return math.inf

    if stage.accountant == "pure":
        return _pure_epsilon(events)
    if stage.accountant == "renyi_filter":
        assert stage.order is not None  # `Stage` checks this.
        return _renyi_epsilon(events, stage.delta, [stage.order])
    if stage.accountant == "gaussian_filter":  # This filter earns nothing from sampling.
        events = [replace(event, sample_rate=1) for event in events]
    scale = stage.epsilon if math.isfinite(stage.epsilon) else None
    return epsilon(events, delta, scale)


def stage_epsilon(stage: Stage) -> float:
    """An upper bound on the ε that a stage's events cost. A unit is in one branch alone, so the costliest decides."""
    return max((_branch_epsilon(stage, branch) for branch in stage.branches), default=0.0)


def within_budget(stage: Stage) -> bool:
    """Whether a stage's events cost no more than the (ε, δ) that it claims."""
    return stage_epsilon(stage) <= stage.epsilon * (1 + _TOLERANCE)


def _best_renyi_order(eps: float, delta: float) -> float:
    """The whole Rényi order at which (eps, delta) allows a Gaussian query the least noise."""
    orders = np.arange(2, _MAX_FILTER_ORDER + 1)
    eps = min(eps, _MAX_CALIBRATED_EPSILON)
    # This inverts the library's conversion of a divergence to ε. A Gaussian's divergence is proportional to the order.
    allowed_divergence = eps - np.log1p(-1 / orders) + np.log(delta * orders) / (orders - 1)
    return float(orders[np.argmax(allowed_divergence / orders)])


def as_filter(stage: Stage) -> Stage:
    """The stage under an accountant that stays valid when the noise depends on earlier answers.

    Unsampled Gaussian events keep their exact ε (Smith and Thakurta, 2022). Sampled ones need a Rényi filter (Feldman
    and Zrnic, 2021), whose order follows from the budget alone.
    """
    if all(event.sample_rate == 1 for event in stage.events):
        return replace(stage, accountant="gaussian_filter")
    return replace(stage, accountant="renyi_filter", order=_best_renyi_order(stage.epsilon, stage.delta))


# Calibration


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


@functools.lru_cache(maxsize=64)
def calibrate(eps: float, delta: float, sample_rate: float, count: int, beside: tuple[Event, ...] = ()) -> Event:
    """The Gaussian event with about the least noise that fits in (eps, delta) together with the events `beside` it."""

    def event_at(multiplier: float) -> Event:
        return Event("gaussian", multiplier, sample_rate, count)

    if math.isinf(eps):
        return event_at(0.0)
    eps = min(eps, _MAX_CALIBRATED_EPSILON)
    grid = _coarse_grid(eps, delta, count)

    def fits(multiplier: float) -> bool:
        return _on_grid((*beside, event_at(multiplier)), delta, grid) <= eps

    bracket = _bracket_multiplier(fits, _guess_multiplier(eps, delta, sample_rate, count))
    if bracket is None:
        raise InputError(f"No amount of noise fits {count:,} steps in ε = {eps:g}. Raise --eps or lower --steps.")
    low, high = bracket
    multiplier = high
    if low < high:
        multiplier = dpa.calibrate_dp_mechanism(
            lambda: dpa.pld.PLDAccountant(value_discretization_interval=grid),
            lambda candidate: _as_library_event([*beside, event_at(candidate)]),
            eps,
            delta,
            dpa.ExplicitBracketInterval(low, high),
            tol=low * 2e-4,
        )
    # The search used the coarse grid. The one that `verify` uses has the last word.
    while epsilon([*beside, event_at(multiplier)], delta, eps) > eps:
        multiplier *= 1.001
    return event_at(float(multiplier))


def _guess_log_scale(events: Sequence[Event], eps: float, delta: float, floor: float) -> float:
    """The logarithm of the factor on all the events' noise, by the central limit theorem. It may be too low."""
    from scipy.optimize import brentq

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
    from scipy.optimize import brentq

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
    eps = min(unscaled.epsilon, _MAX_CALIBRATED_EPSILON)
    grid = _coarse_grid(eps, unscaled.delta, sum(event.count for event in events))
    floor = math.log(MIN_MULTIPLIER / min(event.noise_multiplier for event in events))

    @functools.cache
    def excess(log_scale: float) -> float:
        """The logarithm of the stage's cost over its budget."""
        stage = stage_at(math.exp(log_scale))
        if stage.is_filter or events[0].sample_rate == 1:  # These need no grid, and are quick.
            cost = stage_epsilon(stage)
        else:
            cost = _on_grid(stage.branches[0], unscaled.delta, grid)
        return math.log(max(1e-9, cost) / eps)

    log_scale = _search_log_scale(excess, _guess_log_scale(events, eps, unscaled.delta, floor), floor)
    if log_scale is None:
        raise InputError(f"No amount of noise fits this schedule in ε = {eps:g}. Raise --eps or --delta.")
    # The search used the coarse grid. The one that `verify` uses has the last word.
    scale = math.exp(log_scale)
    while stage_epsilon(stage_at(scale)) > eps:
        scale *= 1.002
    return scale
