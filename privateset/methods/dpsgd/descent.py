"""DP-SGD (Abadi and others, 2016) with Poisson batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from privateset.methods.matching.recipes import STEPS
from privateset.methods.method import Setup
from privateset.methods.state import State, restore, snapshot
from privateset.models.architecture import Architecture
from privateset.models.training import FIXED
from privateset.privacy.accounting import calibrate
from privateset.privacy.gradients import gradient_query, like_weights, trainable
from privateset.privacy.isolation import check_network
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Query
from privateset.privacy.stages import Event
from privateset.system.devices import seeded


def follow(gradient: Tensor, weights: Sequence[Tensor], optimiser: torch.optim.Optimizer) -> None:
    """Take a step, from one noised row over `weights`."""
    for weight, part in zip(weights, like_weights(gradient, weights), strict=True):
        weight.grad = part
    optimiser.step()
    optimiser.zero_grad()


@dataclass(frozen=True)
class Descent:
    """The settings of one training. `units` is a noised or declared number."""

    units: float
    epochs: float = 5
    batch_size: int = 256
    bound: float = 0.1
    learning_rate: float = 0.25
    momentum: float = 0.9

    @property
    def expected_batch_size(self) -> float:
        return min(self.batch_size, self.units)

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        rate = self.expected_batch_size / self.units
        return {STEPS: calibrate(eps, delta, rate, math.ceil(self.epochs / rate))}


class DpSgd:
    """Trains `network` in place on images normalised by `FIXED`. Records are read only by `data.release`.

    `data` must have the descent's events planned. `outputs` gives the network's output for each of the data's classes.
    """

    def __init__(
        self,
        data: PrivateData,
        descent: Descent,
        network: nn.Module,
        built_in: bool,
        outputs: Sequence[int],
        state: State,
    ) -> None:
        self._data, self._descent, self._network, self._built_in = data, descent, network, built_in
        self._outputs = torch.tensor(list(outputs), device=data.device)
        self._optimiser = torch.optim.SGD(network.parameters(), descent.learning_rate, descent.momentum)
        restore("network", network, self._optimiser, state)

    def query(self) -> Query:
        """Each unit's gradient at the network as it is now."""
        query = gradient_query(self._network.eval(), self._data.shape, self._descent.bound, FIXED, self._built_in)
        return replace(query, vectors=lambda batch: query.vectors(replace(batch, y=self._outputs[batch.y])))

    def run(self) -> Iterator[str]:
        weights = list(trainable(self._network).values())
        while self._data.remaining(STEPS):
            [total] = self._data.release(self.query(), STEPS)
            follow(total / self._descent.expected_batch_size, weights, self._optimiser)
            yield STEPS

    def state(self) -> State:
        return snapshot("network", self._network, self._optimiser)


def rehearse_descent(setup: Setup, arch: Architecture) -> None:
    """Take one step on invented records."""
    shape, classes = setup.schema.shape, len(setup.schema.classes)
    with arch.wrapping_errors(), seeded(setup.device, "rehearsal"):
        check_network(arch, shape, classes)
        network = arch.build(shape, classes).to(setup.device)
        next(DpSgd(setup.stand_in(2, steps=1), Descent(2), network, arch.factory is None, range(classes), {}).run())
