"""How sure a score is when the test records come in units, whose records tend to be right or wrong together."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
# Units times resamples that are drawn at once.
_DRAWS_AT_ONCE = 2**22

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Resampled:
    """For shares of right answers, one for each group of records.

    Attributes:
        interval: The 95% interval of their mean, on 0..1.
        effective_records: For each, how many independent records would leave it as uncertain.
    """

    interval: tuple[float, float]
    effective_records: Floats


def resample_units(right: Floats, totals: Floats) -> Resampled:
    """A bootstrap over units. `right` and `totals` are (units, groups): each unit's right answers, and all of them."""
    units = len(totals)
    chance = np.random.default_rng(0)
    at_once = max(1, _DRAWS_AT_ONCE // units)
    drawn = []
    for start in range(0, RESAMPLES, at_once):
        weights = chance.multinomial(units, np.full(units, 1 / units), min(at_once, RESAMPLES - start)).astype(float)
        drawn.append(np.ma.masked_invalid(np.ma.divide(weights @ right, weights @ totals)))
    shares = np.ma.concatenate(drawn)  # A resample may have no record of a group.
    low, high = np.percentile(shares.mean(1).compressed(), (2.5, 97.5))

    share = right.sum(0) / totals.sum(0)
    variance = shares.var(0).filled(0)
    # Where every resample agrees, as with a perfect score, each unit counts as one record.
    effective = (totals > 0).sum(0).astype(float)
    varies = variance > 1e-12
    effective[varies] = np.minimum(share * (1 - share) / variance.clip(1e-12), totals.sum(0))[varies]
    return Resampled((float(low), float(high)), effective.clip(1))
