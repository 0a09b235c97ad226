"""How sure a score is when the test records come in units, whose records tend to be right or wrong together."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# With so many, each end of a 95% interval rests on 25 resamples.
RESAMPLES = 1000
# The most units times resamples that are drawn at once, which bounds the memory.
MAX_DRAWS_AT_ONCE = 2**22
# A variance up to this is round-off: every resample gave the same share.
MIN_VARIANCE = 1e-12

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Resampled:
    """What a bootstrap says about the shares of right answers in some groups of records.

    Attributes:
        interval: The 95% interval of the shares' mean, on 0..1.
        effective_records: For each group, how many independent records would leave its share as uncertain.
    """

    interval: tuple[float, float]
    effective_records: Floats


def resample_units(right: Floats, totals: Floats) -> Resampled:
    """Bootstrap over units. `right` and `totals` are (units, groups): each unit's right answers, and all of them."""
    shares = _resampled_shares(right, totals)
    low, high = np.percentile(shares.mean(1).compressed(), (2.5, 97.5))
    variances = shares.var(0).filled(0)
    return Resampled((float(low), float(high)), _effective_records(right, totals, variances))


def _resampled_shares(right: Floats, totals: Floats) -> np.ma.MaskedArray:
    """Each group's share of right answers (resamples, groups), masked where a resample has no record of the group."""
    units = len(totals)
    generator = np.random.default_rng(0)
    resamples_at_once = max(1, MAX_DRAWS_AT_ONCE // units)
    parts = []
    for start in range(0, RESAMPLES, resamples_at_once):
        resamples = min(resamples_at_once, RESAMPLES - start)
        times_drawn = generator.multinomial(units, np.full(units, 1 / units), resamples).astype(float)
        shares = np.ma.divide(times_drawn @ right, times_drawn @ totals)
        parts.append(np.ma.masked_invalid(shares))
    return np.ma.concatenate(parts)


def _effective_records(right: Floats, totals: Floats, variances: Floats) -> Floats:
    """For each group, the size of the binomial sample whose share has its variance, from 1 up to the group's size."""
    group_sizes = totals.sum(0)
    shares = right.sum(0) / group_sizes
    binomial_sizes = np.minimum(shares * (1 - shares) / variances.clip(MIN_VARIANCE), group_sizes)
    # Where every resample agrees, as with a perfect score, each unit counts as one record.
    units_in_group = (totals > 0).sum(0)
    return np.where(variances > MIN_VARIANCE, binomial_sizes, units_in_group).clip(1)
