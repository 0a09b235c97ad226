"""The mean of an image encoder's features, from a run's first few queries.

Features share most of their length. If that part were left in, it would use up the bound on every gradient.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from privateset.methods.dpsgd.epochs import EpochPlan, planned_levels
from privateset.methods.pretrained.queries import COUNT_WEIGHT, one_group, sums_query
from privateset.methods.state import Tensors, prefixed, under
from privateset.privacy.private_data import PrivateData

PREFIX = "centring/"
SMALL_ERROR = 0.05  # Centring stops once the mean's error is under this, for features of length 1,
MAX_SHARE = 0.2  # or once it has had this share of the plan's events.


@dataclass
class Centring:
    """`sums` are the noised sums of the features, with their count last. `variance` is that of their noise."""

    sums: Tensor
    variance: Tensor

    @classmethod
    def initial(cls, width: int) -> "Centring":
        return cls(torch.zeros(width + 1, dtype=torch.float64), torch.ones((), dtype=torch.float64))

    @classmethod
    def saved_in(cls, state: Mapping[str, Tensor]) -> "Centring":
        return cls(**under(PREFIX, state))

    def state(self) -> Tensors:
        return prefixed(PREFIX, vars(self))

    def _mean_and_squared_error(self) -> tuple[Tensor, Tensor]:
        feature_sums = self.sums[:-1]
        count = (self.sums[-1] / COUNT_WEIGHT).clamp(min=1)
        return feature_sums / count, len(feature_sums) * self.variance / count.square()

    def centre(self) -> Tensor:
        """The mean, shrunk as James and Stein would. It is zero while it is all noise."""
        mean, squared_error = self._mean_and_squared_error()
        trust = (1 - squared_error / mean.square().sum().clamp(min=1e-12)).relu()
        return (mean * trust).float()

    def _is_precise(self) -> bool:
        _, squared_error = self._mean_and_squared_error()
        return bool(squared_error < SMALL_ERROR**2)

    def measure(self, private_data: PrivateData, plan: EpochPlan) -> Iterator[str]:
        """Spend the plan's first events on the mean. With shuffled batches, an event takes every unit at once."""
        phases = planned_levels(private_data)
        max_events = int(MAX_SHARE * plan.event_count)
        query = sums_query(1, len(self.sums) - 1, 1.0, lambda batch: (one_group(batch), batch.x))
        while sum(map(private_data.used, phases)) < max_events and not self._is_precise():
            phase = next(filter(private_data.remaining, phases))
            private_data.prepay(phase, 1)
            [sums] = private_data.release(query, phase)
            self.sums = self.sums + sums[0].cpu()
            self.variance = self.variance + private_data.event(phase).noise_multiplier ** 2
            yield phase
