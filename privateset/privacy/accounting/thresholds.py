"""The δ that a histogram costs when it releases only the keys above a threshold."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from privateset.privacy.stages import Event

# In deviations of the noise, the most that the rounding in `noise.add_noise` can raise a noised value.
_MAX_ROUNDING = 2**-11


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
