"""What a stage's events cost under its accountant, and whether that is within its budget."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from privateset.privacy.accounting.closed_forms import MAX_CALIBRATED_EPSILON, pure_epsilon
from privateset.privacy.accounting.distributions import epsilon, renyi_epsilon
from privateset.privacy.accounting.thresholds import threshold_delta
from privateset.privacy.stages import Event, Stage

# A Rényi filter's order is a whole number from 2 to this.
_MAX_FILTER_ORDER = 256
# A stage may pass its budget by this fraction, which allows for floating-point differences between machines.
_TOLERANCE = 1e-9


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
        return pure_epsilon(events)
    if stage.accountant == "renyi_filter":
        assert stage.order is not None  # `Stage` checks this.
        return renyi_epsilon(events, stage.delta, [stage.order])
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
    eps = min(eps, MAX_CALIBRATED_EPSILON)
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
