"""What a preset gives the matching loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from privateset.methods.matching.priors import Prior
from privateset.privacy.query import Query

# From a query's noised sums to a loss that is differentiable in the samples.
Loss = Callable[[Sequence[Tensor]], Tensor]


def cosine_decay(learning_rate: float, step: int, steps: int) -> float:
    return learning_rate * (1 + math.cos(math.pi * step / steps)) / 2


class Objective(ABC):
    """Says what the samples start as, what each step asks about the records, and how the answer judges the samples."""

    @abstractmethod
    def begin(self, start: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        """The initial prior and its optimiser. `start` is what `Start.samples` gave, if the plan has a start."""

    @abstractmethod
    def learning_rate(self, step: int) -> float: ...

    @abstractmethod
    def query_and_loss(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        """This step's query, and the loss of `samples` under its answer. All randomness is drawn before the query."""

    def occasional_seconds(self, samples: Tensor) -> float:
        """Time the work that only some steps do, and return what it adds to the mean step."""
        return 0.0
