"""DP-SGD (Abadi and others, 2016). This one loop serves `publish`, `finetune` and the baseline of `continual`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privateset.methods.state import Tensors, restore, snapshot
from privateset.privacy.gradients import like_weights, trainable
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Query

STEPS = "steps"  # The phase of a training that has one level of noise.


class Steps:
    """Says which step comes next. This base takes all the steps of the phase `STEPS`, at a constant learning rate."""

    def __init__(self, private_data: PrivateData) -> None:
        self._private_data = private_data

    def next_phase(self) -> str | None:
        """The phase that pays for the next step, or None if the training is over."""
        if self._private_data.planned(STEPS) and self._private_data.remaining(STEPS):
            return STEPS
        return None

    def learning_rate_factor(self) -> float:
        """What the optimiser's learning rates are multiplied by in the next step."""
        return 1.0

    def note_step(self, phase: str) -> None:
        """Called once a step's update is made."""

    def state(self) -> Tensors:
        return {}


@dataclass(frozen=True)
class Trainee:
    """What is trained.

    Attributes:
        name: The prefix of its weights in a checkpoint.
        module: Its trainable weights are updated in place.
        query: Gives the query for each unit's gradient at the weights as they are. The query's parts, end to end, must
            be one row over those weights.
        divisor: What the noised sum is divided by. For SGD it is the expected batch size, never the drawn one. Adam
            ignores the gradient's scale, and needs none.
    """

    name: str
    module: nn.Module
    optimiser: torch.optim.Optimizer
    query: Callable[[], Query]
    divisor: float = 1.0


class Trainer:
    """Each step follows a clipped and noised sum from `private_data.release`, which alone reads the records.

    `checkpoint` is an earlier trainer's `state()`, to go on from.
    """

    def __init__(
        self, private_data: PrivateData, trainee: Trainee, steps: Steps, checkpoint: Mapping[str, Tensor]
    ) -> None:
        self._private_data = private_data
        self._trainee = trainee
        self._steps = steps
        self._weights = list(trainable(trainee.module).values())
        self._learning_rates = [group["lr"] for group in trainee.optimiser.param_groups]
        restore(trainee.name, trainee.module, trainee.optimiser, checkpoint)

    def run(self) -> Iterator[str]:
        while phase := self._steps.next_phase():
            sums = self._private_data.release(self._trainee.query(), phase)
            self._update(torch.cat(sums, dim=1).div_(self._trainee.divisor))
            self._steps.note_step(phase)
            yield phase

    def _update(self, gradient: Tensor) -> None:
        optimiser = self._trainee.optimiser
        for group, learning_rate in zip(optimiser.param_groups, self._learning_rates, strict=True):
            group["lr"] = learning_rate * self._steps.learning_rate_factor()
        for weight, part in zip(self._weights, like_weights(gradient, self._weights), strict=True):
            weight.grad = part
        optimiser.step()
        optimiser.zero_grad()
        self._private_data.agree(self._weights)

    def state(self) -> Tensors:
        trainee = self._trainee
        return snapshot(trainee.name, trainee.module, trainee.optimiser) | self._steps.state()
