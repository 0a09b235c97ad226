"""The matching loop, which serves every preset and prior."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import torch
from torch import Tensor

from privateset.methods.matching.fast import LastLayerMatching
from privateset.methods.matching.objective import Objective
from privateset.methods.matching.paper import WholeGradientMatching
from privateset.methods.matching.priors import Prior
from privateset.methods.matching.recipes import START, STEPS, Recipe
from privateset.methods.matching.start import Start
from privateset.methods.method import Method, Setup, sample_labels
from privateset.methods.state import State, restore, snapshot, stepping
from privateset.models.architecture import Architecture
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.devices import seconds_of, seeded
from privateset.system.method_options import MatchingOptions

# A query takes its records a tile at a time, so a rehearsal on more than this would need no more memory.
MAX_RECORDS = 1024
# Textures are measured far better than the steps' noisy sums can correct them, so these move them more slowly.
TEXTURE_PACE = 0.2
_Options = TypeVar("_Options", bound=MatchingOptions)


def for_images(data: PrivateData, recipe: Recipe, archs: Sequence[Architecture]) -> Objective:
    given = recipe, archs, data.shape, len(data.classes), data.device
    return LastLayerMatching(*given, data.team) if recipe.preset == "fast" else WholeGradientMatching(*given)


class Matching:
    """Fits samples to noised gradients over freshly initialised networks (Chen, Kerkouche and Fritz, 2022).

    `data` must have the recipe's phases planned. Records are read only by `data.release`, and all other randomness is
    seeded by `seed` and the step's number. `state` is a checkpoint to go on from.
    """

    def __init__(
        self, data: PrivateData, recipe: Recipe, objective: Objective, seed: int, state: State | None = None
    ) -> None:
        self._data, self._recipe, self._seed = data, recipe, seed
        self._state = {name: value.to(data.device) for name, value in (state or {}).items()}
        self.start = Start(data, recipe, self._state)
        self._prior: Prior | None = None
        self.objective = objective

    def run(self) -> Iterator[str]:
        data = self._data
        while data.planned(START) and data.remaining(START):
            with seeded(data.device, self._seed, START, data.used(START)):
                self.start.take_round()
            yield START
        with seeded(data.device, self._seed, "prior"):
            self._prior, self._optimiser = self.objective.begin(self.start.samples())
        restore("prior", self._prior, self._optimiser, self._state)
        while data.remaining(STEPS):
            with seeded(data.device, self._seed, STEPS, data.used(STEPS)), torch.enable_grad():
                self._step(self._prior, data.used(STEPS))
            yield STEPS

    def _step(self, prior: Prior, step: int) -> None:
        query, loss = self.objective.pose(prior(), step)
        sums = self._data.release(query, STEPS)
        parameters = list(prior.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss(sums), parameters), strict=True):
            parameter.grad = gradient.nan_to_num(0, 0, 0)  # One diverged network must not ruin what was paid for.
        pace = TEXTURE_PACE if self.start.textures else 1
        self._optimiser.param_groups[0]["lr"] = pace * self.objective.learning_rate(step)
        self._optimiser.step()
        prior.project()
        self._data.agree(parameters)

    def state(self) -> State:
        if self._prior is None:
            return self._state | self.start.state()
        return snapshot("prior", self._prior, self._optimiser) | (self.start.state() if self.start.textures else {})

    def samples(self) -> Tensor:
        """Class by class, on the run's device."""
        assert self._prior is not None
        return self._prior().detach().contiguous()


def seconds_a_step(matching: Matching) -> float:
    steps = matching.run()
    step = seconds_of(lambda: matching.samples() if next(steps) else torch.zeros(()))
    return step + matching.objective.upkeep(matching.samples())


class Distillation(Method[_Options]):
    """What the methods on this loop share. `labels` are those of the samples, class by class."""

    name, fact = "distill", "recipe"

    def __init__(self, setup: Setup, options: _Options) -> None:
        super().__init__(setup, options)
        self.labels, self.by_class = sample_labels(len(setup.schema.classes), options.spc), options.preset == "fast"

    @abstractmethod
    def recipe_for(self, size: PublicSize, eps: float) -> Recipe: ...

    @abstractmethod
    def objective(self, private_data: PrivateData, recipe: Recipe) -> Objective: ...

    @abstractmethod
    def seconds(self, recipe: Recipe, records_a_unit: float = 1) -> float:
        """How long the recipe would take, from a few steps on invented records."""

    def duration(self, records_a_unit: float = 1) -> float:
        """Of the recipe that was adopted."""
        return self.seconds(self.recipe, records_a_unit)

    def rehearse(self) -> tuple[float, str]:
        setup, recipe = self.setup, self.recipe_for(self.setup.assumed_size, self.setup.budget.epsilon)
        fewer = ", or less with few records" * (not setup.records)
        return self.seconds(recipe), f"{recipe.steps:,} steps on {setup.device}{fewer}; --steps shortens the run"

    def choose(self, size: PublicSize, eps: float) -> Mapping[str, Any]:
        return asdict(self.recipe_for(size, eps))

    def adopt(self, chosen: Mapping[str, Any]) -> None:
        self.recipe = Recipe.recalled(chosen, len(self.setup.schema.classes))

    def plan(self, size: PublicSize, eps: float, delta: float) -> Mapping[str, Event]:
        return self.recipe.events(eps, delta)

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        self.matching = Matching(
            private_data, self.recipe, self.objective(private_data, self.recipe), self.setup.seed, state
        )
        return stepping(self.matching, state)
