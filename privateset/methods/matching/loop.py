"""The matching loop, which serves every preset and prior, for images and for text."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from privateset.methods.matching.objective import Objective
from privateset.methods.matching.plans import START, STEPS, MatchingPlan
from privateset.methods.matching.priors import Prior
from privateset.methods.matching.start import Start
from privateset.methods.method import Estimate, Setup
from privateset.methods.state import Tensors, restore, snapshot
from privateset.privacy.private_data import PrivateData
from privateset.system.devices import seconds_of, seeded

SAMPLES = "samples"  # The name in the state of the samples, once the last step is taken.
# A query takes its records a micro-batch at a time, so a rehearsal on more than this would need no more memory.
MAX_REHEARSAL_RECORDS = 1024
# The start measures textures far better than the steps' noisy sums can correct them, so the steps move them slowly.
TEXTURE_RATE_SCALE = 0.2


class MatchingLoop:
    """Fits samples to noised gradients over freshly initialised networks (Chen, Kerkouche and Fritz, 2022).

    `private_data` must have the plan's phases planned, and only its `release` reads records. All other randomness
    follows from `seed` and the step's number. `checkpoint` is an earlier loop's `state()`, to go on from.
    """

    def __init__(
        self,
        private_data: PrivateData,
        objective: Objective,
        seed: int,
        start: Start | None = None,
        checkpoint: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._private_data = private_data
        self._objective = objective
        self._seed = seed
        self._start = start
        self._checkpoint = {name: value.to(private_data.device) for name, value in (checkpoint or {}).items()}
        # These two exist once the start is over, since they begin from what it found.
        self._prior: Prior | None = None
        self._optimiser: torch.optim.Optimizer | None = None
        if start is not None:
            start.restore(self._checkpoint)

    def run(self) -> Iterator[str]:
        private_data = self._private_data
        device = private_data.device
        while self._start is not None and private_data.planned(START) and private_data.remaining(START):
            with seeded(device, self._seed, START, private_data.used(START)):
                self._start.take_round(private_data)
            yield START

        with seeded(device, self._seed, "prior"):
            prior, optimiser = self._objective.begin(self._start.samples() if self._start else None)
        restore("prior", prior, optimiser, self._checkpoint)
        self._prior = prior
        self._optimiser = optimiser

        while private_data.remaining(STEPS):
            step = private_data.used(STEPS)
            with seeded(device, self._seed, STEPS, step), torch.enable_grad():
                self._step(prior, optimiser, step)
            yield STEPS

    def _step(self, prior: Prior, optimiser: torch.optim.Optimizer, step: int) -> None:
        query, loss = self._objective.query_and_loss(prior(), step)
        sums = self._private_data.release(query, STEPS)

        parameters = list(prior.parameters())
        gradients = torch.autograd.grad(loss(sums), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.nan_to_num(0, 0, 0)  # One diverged network must not ruin what was paid for.

        learning_rate = self._objective.learning_rate(step)
        if self._start is not None and self._start.textures is not None:
            learning_rate *= TEXTURE_RATE_SCALE
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.step()
        prior.project()
        self._private_data.agree(parameters)

    def state(self) -> Tensors:
        start = self._start.state() if self._start else {}
        if self._prior is None or self._optimiser is None:
            return self._checkpoint | start
        state = snapshot("prior", self._prior, self._optimiser)
        if self._start is not None and self._start.textures is not None:
            state |= start  # A resumed run must know that the samples began as textures.
        return state

    def samples(self) -> Tensor:
        """The samples as they are now, class by class, on the run's device. The start must be over."""
        assert self._prior is not None
        return self._prior().detach().contiguous()

    def seconds_per_step(self) -> float:
        """Take and time two steps, which must be planned."""
        steps = self.run()

        def take_step() -> Tensor:
            next(steps)
            return self.samples()

        seconds = seconds_of(take_step)
        return seconds + self._objective.occasional_seconds(self.samples())


def estimate_for(plan: MatchingPlan, setup: Setup, seconds: float) -> Estimate:
    """The estimate of a run that takes so many `seconds` under this plan."""
    work = f"{plan.steps:,} steps on {setup.device}"
    if not setup.declared_units:
        work += ", or less with few records"
    return Estimate(seconds, f"{work}; --steps shortens the run")
