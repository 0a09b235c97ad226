"""What a guarantee says about any test of whether a unit is in the data."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from privateset.privacy.stages import Stages

FALSE_ALARMS = 0.01


def most_found(false_positives: ArrayLike, eps: float, delta: float) -> NDArray[np.float64]:
    """The highest true positive rate that (eps, delta) leaves any test of membership, at these false positive rates."""
    rate, factor = np.asarray(false_positives, dtype=float), math.exp(min(eps, 700))
    return np.minimum(1, np.minimum(factor * rate + delta, 1 - (1 - delta - rate) / factor))


def most_found_if_gaussian(false_positives: ArrayLike, stages: Stages) -> NDArray[np.float64]:
    """The same for Laplace stages and then one of unsampled Gaussian events (Dong, Roth and Su, 2022), which is lower.

    It holds only for a method that never samples, whatever the noisy size.
    """
    from scipy.special import ndtr, ndtri

    from privateset.privacy.accounting import gaussian_signal, threshold_delta

    *pure, last = stages
    rate = np.minimum(1, np.asarray(false_positives, dtype=float) * math.exp(min(700, sum(s.epsilon for s in pure))))
    slack = threshold_delta(last.branches[0])
    signal = gaussian_signal(last.epsilon, last.delta - slack)
    return np.minimum(1, ndtr(ndtri(np.minimum(1, rate / (1 - slack))) + signal) + slack)


def in_percent(share: float) -> str:
    """Rounded up, so that a limit is never understated."""
    return "nearly all" if share > 0.99 else f"{math.ceil(1000 * share) / 10:g}%"
