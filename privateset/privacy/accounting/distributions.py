"""The ε of any events, from their privacy loss distribution on a grid that suits the answer."""

import functools
import math
from collections.abc import Sequence

import dp_accounting as dpa
import numpy as np

from privateset.privacy.accounting.closed_forms import are_unsampled, gaussian_signal, pure_epsilon, unsampled_epsilon
from privateset.privacy.stages import Event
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


def as_library_event(events: Sequence[Event]) -> dpa.DpEvent:
    """The events, composed, as dp-accounting describes them."""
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


@functools.lru_cache(maxsize=1024)
def epsilon_on_grid(events: tuple[Event, ...], delta: float, grid: float) -> float:
    """The ε from the privacy loss distribution, with losses `grid` apart. It is an upper bound on any grid."""
    accountant = dpa.pld.PLDAccountant(value_discretization_interval=grid)
    with np.errstate(all="ignore"):
        return float(accountant.compose(as_library_event(events)).get_epsilon(delta))


def _fine_grid(scale: float) -> float:
    """The grid for an ε near `scale`. Past ε = 100 it widens, to save memory."""
    usual = min(max(scale * 1e-4, 1e-5), 1e-3)
    widened = min(scale * 1e-5, 10)
    return max(usual, widened)


def coarse_grid(eps: float, delta: float, count: int) -> float:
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
    estimate = epsilon_on_grid(events, delta, max(_fine_grid(guess), 0.1 / math.sqrt(steps), finest_affordable))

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
    return epsilon_on_grid(events, delta, max(grid, finest_affordable))


def renyi_epsilon(events: Sequence[Event], delta: float, orders: Sequence[float]) -> float:
    """The ε from the Rényi divergence at the best of `orders`, or infinity for events that the library cannot bound."""
    accountant = dpa.rdp.RdpAccountant(orders)
    composed = as_library_event(events)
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
        return pure_epsilon(events)

    closed_form = unsampled_epsilon(gaussian, delta) + pure_epsilon(laplace)
    is_too_wide_for_a_grid = any(event.noise_multiplier < MIN_MULTIPLIER for event in events)
    if are_unsampled(events) or is_too_wide_for_a_grid:
        return closed_form

    steps = sum(event.count for event in events)
    if steps > MANY_STEPS:
        if laplace:
            return closed_form
        renyi = renyi_epsilon(events, delta, _RENYI_ORDERS)
        if steps > MAX_STEPS or (scale is not None and _is_far_above(renyi, scale)):
            return min(closed_form, renyi)
    return min(closed_form, _distribution_epsilon(tuple(events), delta, scale, closed_form))


def rough_epsilon(events: Sequence[Event], delta: float, limit: float) -> float:
    """A quick upper bound on the ε of part of a plan that costs at most `limit` in all. It is for progress bars."""
    if math.isinf(limit):
        return limit
    events = [event for event in events if event.count]
    if are_unsampled(events):
        return min(limit, unsampled_epsilon(events, delta))
    grid = coarse_grid(limit, delta, sum(event.count for event in events))
    return min(limit, epsilon_on_grid(tuple(events), delta, grid))
