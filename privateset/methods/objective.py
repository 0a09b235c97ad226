"""What a preset gives the matching loop."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from privateset.privacy.query import Query

Loss = Callable[[Sequence[Tensor]], Tensor]


class Objective(Protocol):
    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        """This step's query, and the function from its noised sums to a loss that is differentiable in `samples`."""

    def upkeep(self, samples: Tensor) -> float:
        """Measure the seconds that a step costs on average for work that only some steps do."""
