"""What a guarantee says about any test of whether a unit is in the data."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from privateset.privacy.stages import Stages

# The false positive rate at which statements and reports give the limit.
FALSE_ALARMS = 0.01
# `math.exp` overflows a little above this.
_MAX_EXPONENT = 700


def most_found(false_positives: ArrayLike, eps: float, delta: float) -> NDArray[np.float64]:
    """The highest true positive rate that (eps, delta) leaves any test of membership, at these false positive rates."""
    rates = np.asarray(false_positives, dtype=float)
    factor = math.exp(min(eps, _MAX_EXPONENT))
    # The guarantee bounds the chance that the test says "member", and the chance that it says "not a member".
    by_positives = factor * rates + delta
    by_negatives = 1 - (1 - delta - rates) / factor
    return np.minimum(1, np.minimum(by_positives, by_negatives))


def most_found_if_gaussian(false_positives: ArrayLike, stages: Stages) -> NDArray[np.float64]:
    """A lower limit than `most_found`, for Laplace stages that are followed by one of unsampled Gaussian events.

    The last stage has the Gaussian trade-off curve of Dong, Roth and Su (2022). The limit holds only for a method that
    never samples, whatever the noisy size.
    """
    # Both are slow to import, and loading a release needs only `most_found`.
    from scipy.special import ndtr, ndtri

    from privateset.privacy.accounting import gaussian_signal, threshold_delta

    *laplace_stages, gaussian_stage = stages
    laplace_epsilon = sum(stage.epsilon for stage in laplace_stages)
    factor = math.exp(min(_MAX_EXPONENT, laplace_epsilon))
    rates = np.minimum(1, np.asarray(false_positives, dtype=float) * factor)

    # With this probability a threshold lets through a key of one unit alone, and the test is then certain.
    given_away = threshold_delta(gaussian_stage.branches[0])
    signal = gaussian_signal(gaussian_stage.epsilon, gaussian_stage.delta - given_away)
    rates = np.minimum(1, rates / (1 - given_away))
    return np.minimum(1, ndtr(ndtri(rates) + signal) + given_away)


def in_percent(share: float) -> str:
    """A share as a percentage that is rounded up, so that a limit is never understated."""
    if share > 0.99:
        return "nearly all"
    return f"{math.ceil(1000 * share) / 10:g}%"
