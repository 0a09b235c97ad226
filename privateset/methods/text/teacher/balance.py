"""Treating the classes alike, from their noisy sizes.

Weights that evened the classes out fully would throw away most of the common ones' signal. Offsets in the logits alone
(Menon and others, 2021) would cost none, but clipping undoes them. So weights do most of it, and offsets the rest.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

WEIGHT_POWER = 0.75  # At 1, the weights would even the classes out.
MIN_RATE = 0.005  # A label is taken to be on, and to be off, at least this share of the records.


@dataclass(frozen=True)
class Balance:
    """The first four fields have one value for each class.

    Attributes:
        weights: What the error of a record of that class is multiplied by. None is over 1.
        absent_weights: With several labels per record, the same for a record without the label.
        offsets: What is added to the logits in training, and not in the teacher.
        sizes: The class's number of units, after weighting.
        smoother: For ordered classes, the matrix that spreads an error over the neighbouring grades.
    """

    weights: Tensor
    absent_weights: Tensor
    offsets: Tensor
    sizes: Tensor
    smoother: Tensor | None = None

    @classmethod
    def of_classes(cls, sizes: Tensor) -> "Balance":
        """For one class per record."""
        weights = (sizes.min() / sizes) ** WEIGHT_POWER
        return cls(weights, torch.ones_like(weights), (weights * sizes).log(), weights * sizes)

    @classmethod
    def of_labels(cls, sizes: Tensor, rates: Tensor) -> "Balance":
        """For several labels per record. `rates` are the shares of the records that have each label."""
        odds = rates.logit(MIN_RATE).exp()
        weights = (1 / odds).clamp(max=1) ** WEIGHT_POWER
        absent_weights = odds.clamp(max=1) ** WEIGHT_POWER
        return cls(weights, absent_weights, (odds * weights / absent_weights).log(), weights * sizes)
