"""The costs that are known without a grid: those of events that get no credit for sampling."""

import functools
import math
from collections.abc import Sequence

import dp_accounting as dpa
import numpy as np

from privateset.privacy.stages import Event

# Noise is calibrated as if a larger finite ε were this one, which keeps the searches in range.
MAX_CALIBRATED_EPSILON = 1e6


def are_unsampled(events: Sequence[Event]) -> bool:
    """Whether all the events are Gaussian and take every unit, so that `unsampled_epsilon` is exact."""
    return all(event.mechanism == "gaussian" and event.sample_rate == 1 for event in events)


def rho(events: Sequence[Event]) -> float:
    """The zCDP ρ of Gaussian events, with no credit for sampling."""
    return math.fsum(event.count / event.noise_multiplier / event.noise_multiplier / 2 for event in events)


def from_rho(spent: float, delta: float) -> float:
    """zCDP's usual conversion of ρ to ε, which is looser than the exact value."""
    return spent + 2 * math.sqrt(spent * math.log(1 / delta))


def unsampled_epsilon(events: Sequence[Event], delta: float) -> float:
    """The ε of Gaussian events, with no credit for sampling. They compose into one event, whose ε is known exactly."""
    spent = rho(events)
    if not 1e-18 < spent < 1e8:  # The root finder fails out here, where the zCDP bound is as good.
        return from_rho(spent, delta)
    return _gaussian_epsilon(1 / math.sqrt(2 * spent), delta)


@functools.lru_cache(maxsize=1024)
def _gaussian_epsilon(multiplier: float, delta: float) -> float:
    with np.errstate(all="ignore"):
        return float(dpa.get_epsilon_gaussian(multiplier, delta))


def pure_epsilon(events: Sequence[Event]) -> float:
    """The ε at δ = 0, with no credit for sampling. Only Laplace events have a finite one."""
    if any(event.mechanism != "laplace" for event in events):
        return math.inf
    return math.fsum(event.count / event.noise_multiplier for event in events)


@functools.lru_cache(maxsize=1024)
def gaussian_signal(eps: float, delta: float) -> float:
    """μ, which is the sensitivity over the deviation of the one Gaussian query that would spend (eps, delta)."""
    if math.isinf(eps):
        return math.inf
    with np.errstate(all="ignore"):
        return 1 / float(dpa.get_sigma_gaussian(min(eps, MAX_CALIBRATED_EPSILON), delta))


def share_of(eps: float, delta: float, parts: int) -> float:
    """The ε of each of `parts` equal Gaussian queries that together spend (eps, delta)."""
    if math.isinf(eps) or parts == 1:
        return eps
    multiplier = math.sqrt(parts) / gaussian_signal(eps, delta)
    return unsampled_epsilon([Event("gaussian", multiplier, 1.0, 1)], delta)
