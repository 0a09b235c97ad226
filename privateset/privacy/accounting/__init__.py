"""From events to ε, and from ε to noise, for adding or removing one unit. The mathematics is dp-accounting's.

Nothing here sees a record. `stage_epsilon` has the last word: `PrivateData` asks it before a plan is accepted, and
`verify` asks it again. Every ε that it can return is an upper bound. The constants that choose a grid or a shortcut
therefore decide how tight and how quick the answer is, and never whether it is safe.

Read the modules in this order: `closed_forms`, `distributions`, `thresholds` and `stage_costs`. `calibration` only
proposes noise, which those then check.
"""

from privateset.privacy.accounting.calibration import calibrate, least_scale
from privateset.privacy.accounting.closed_forms import from_rho, gaussian_signal, rho, share_of, unsampled_epsilon
from privateset.privacy.accounting.distributions import epsilon, loss_range, rough_epsilon
from privateset.privacy.accounting.stage_costs import as_filter, stage_epsilon, within_budget
from privateset.privacy.accounting.thresholds import threshold_delta, thresholded

__all__ = [
    "as_filter",
    "calibrate",
    "epsilon",
    "from_rho",
    "gaussian_signal",
    "least_scale",
    "loss_range",
    "rho",
    "rough_epsilon",
    "share_of",
    "stage_epsilon",
    "threshold_delta",
    "thresholded",
    "unsampled_epsilon",
    "within_budget",
]
