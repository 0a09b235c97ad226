"""The `dpsgd` baseline of `continual`: one network that goes on training on each new task's records."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from privateset.methods.dpsgd.trainer import STEPS, Steps, Trainee, Trainer
from privateset.methods.method import Setup
from privateset.methods.plan import Amount, Plan
from privateset.methods.state import State, run_loop
from privateset.models.architecture import Architecture
from privateset.models.training import FIXED
from privateset.privacy.accounting import calibrate
from privateset.privacy.gradients import gradient_query
from privateset.privacy.isolation import check_network
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Query
from privateset.privacy.stages import Event
from privateset.system.devices import seeded

EPOCHS = 5
BATCH_SIZE = 256
BOUND = 0.1
LEARNING_RATE = 0.25
MOMENTUM = 0.9


@dataclass(frozen=True)
class BaselinePlan(Plan):
    """Poisson batches of one task, whose noisy or declared size is `units`."""

    units: Amount

    @property
    def expected_batch_size(self) -> float:
        return min(BATCH_SIZE, self.units)

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        sample_rate = self.expected_batch_size / self.units
        return {STEPS: calibrate(eps, delta, sample_rate, math.ceil(EPOCHS / sample_rate))}


@dataclass(frozen=True)
class Baseline:
    """A network with an output for every class of every task. It takes images that are normalised by `FIXED`."""

    network: nn.Module
    is_built_in: bool

    def query(self, private_data: PrivateData, outputs: Sequence[int]) -> Query:
        """Each unit's gradient at the network as it is now. `outputs` has the output for each class of the task."""
        output_of_label = torch.tensor(list(outputs), device=private_data.device)
        query = gradient_query(self.network.eval(), private_data.shape, BOUND, FIXED, self.is_built_in)
        return replace(query, vectors=lambda batch: query.vectors(replace(batch, y=output_of_label[batch.y])))

    def train(
        self, plan: BaselinePlan, outputs: Sequence[int], private_data: PrivateData, state: State
    ) -> Iterator[str]:
        """Train the network in place on one task, as a method's `run` would."""
        trainee = Trainee(
            name="network",
            module=self.network,
            optimiser=torch.optim.SGD(self.network.parameters(), LEARNING_RATE, MOMENTUM),
            query=lambda: self.query(private_data, outputs),
            divisor=plan.expected_batch_size,
        )
        yield from run_loop(Trainer(private_data, trainee, Steps(private_data), state), state)


def rehearse_baseline(setup: Setup, arch: Architecture) -> None:
    """Check a user's network for leaks, and take one step on invented records."""
    shape = setup.schema.shape
    classes = len(setup.schema.classes)
    with arch.wrapping_errors(), seeded(setup.device, "rehearsal"):
        check_network(arch, shape, classes)
        baseline = Baseline(arch.build(shape, classes).to(setup.device), is_built_in=arch.factory is None)
        next(baseline.train(BaselinePlan(units=2), range(classes), setup.stand_in(2, {STEPS: 1}), State()))
