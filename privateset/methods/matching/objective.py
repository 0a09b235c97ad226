"""What a preset gives the matching loop."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from privateset.methods.matching.priors import Prior
from privateset.privacy.query import Query

Loss = Callable[[Sequence[Tensor]], Tensor]


def cosine_decay(rate: float, step: int, steps: int) -> float:
    return rate * (1 + math.cos(math.pi * step / steps)) / 2


class Objective(Protocol):
    def begin(self, centres: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        """The prior at its start, and its optimiser. `centres` are what the start gave, if it has just been run."""

    def learning_rate(self, step: int) -> float: ...

    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        """This step's query, and the function from its noised sums to a loss that is differentiable in `samples`."""

    def upkeep(self, samples: Tensor) -> float:
        """Measure the seconds that a step costs on average for work that only some steps do."""
