"""The matching loop, which serves every preset and prior."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from privateset.devices import keep_freed_memory, seeded
from privateset.methods import kmeans, paper
from privateset.methods.bodies import Bodies
from privateset.methods.fast import LastLayerMatching
from privateset.methods.objective import Objective
from privateset.methods.recipes import START, STEPS, Recipe
from privateset.models.architecture import Architecture
from privateset.priors import Pixels, Prior
from privateset.privacy.door import PrivateData

# Compiling takes about half a minute the first time, which a run with fewer pixels to process would not win back.
WORTH_COMPILING = 3e8

_log = logging.getLogger("privateset")


class Matching:
    """Fits samples to noised gradients over freshly initialised networks (Chen, Kerkouche and Fritz, 2022).

    `data` must have the recipe's phases planned. Records are read only by `data.release`, and all other randomness is
    seeded by `seed` and the step's number. `state` is a checkpoint to go on from.
    """

    def __init__(
        self,
        data: PrivateData,
        recipe: Recipe,
        archs: Sequence[Architecture],
        seed: int,
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._data, self._recipe, self._seed = data, recipe, seed
        self._state = {name: value.to(data.device) for name, value in (state or {}).items()}
        classes = len(data.classes)
        self._prior: Prior | None = None
        self._bodies = Bodies(archs, data.shape, classes, data.device, recipe.life)
        self.objective: Objective = (
            LastLayerMatching(recipe, self._bodies, self._bodies.tile)
            if recipe.preset == "fast"
            else paper.WholeGradientMatching(recipe, archs, classes, data.device)
        )

    @property
    def _centres(self) -> Tensor:
        data = self._data
        return self._state.get("centres", kmeans.first_centres(len(data.classes), data.shape, data.device))

    def compile_if_worthwhile(self) -> None:
        recipe, data = self._recipe, self._data
        images = recipe.expected_batch_size + 2 * (recipe.spc + recipe.augmented) * len(data.classes)
        pixels = data.remaining(STEPS) * images * math.prod(data.shape[1:])
        if recipe.preset == "fast" and data.device.type == "cpu" and pixels >= WORTH_COMPILING:
            _log.info("Compiling the networks, which takes about half a minute the first time.")
            with seeded(data.device, self._seed, "compile"):
                self._bodies.compile()

    def run(self) -> Iterator[str]:
        """Take the plan's remaining queries, yielding each one's phase once it is done."""
        data = self._data
        keep_freed_memory()
        while START in data.journal and data.remaining(START):
            with seeded(data.device, self._seed, START, data.used(START)):
                self._cluster()
            yield START
        with seeded(data.device, self._seed, "prior"):
            self._prior, self._optimiser = self._begin()
        while data.remaining(STEPS):
            with seeded(data.device, self._seed, STEPS, data.used(STEPS)), torch.enable_grad():
                self._step(self._prior, data.used(STEPS))
            yield STEPS

    def _cluster(self) -> None:
        data, spc, centres = self._data, self._recipe.spc, self._centres
        first, splitting = "centres" not in self._state, data.used(START) % 2 == 0
        query = kmeans.cluster_query(centres, data.shape, first)
        sums, counts = data.release(query, START)
        deviation = data.journal.event(START).noise_multiplier * query.parts[0].bound / math.sqrt(kmeans.SUM_SHARE)
        centres = kmeans.move(centres, sums, counts, deviation, first)
        # Every other round splits, or every round if that would leave no time to settle.
        splits_left = math.ceil(math.log2(spc / centres.shape[1]))
        if splits_left and (splitting or splits_left >= data.remaining(START) - 1):
            centres = kmeans.split(centres, counts, spc)
        self._state["centres"] = centres

    def _begin(self) -> tuple[Prior, torch.optim.Optimizer]:
        data, recipe = self._data, self._recipe
        optimiser: torch.optim.Optimizer
        if recipe.preset == "fast":
            prior = Pixels(kmeans.as_samples(self._centres, recipe.spc, data.shape), colour=recipe.colour)
            optimiser = torch.optim.Adam(prior.parameters(), recipe.learning_rate)
        else:
            noise = torch.randn(len(data.classes) * recipe.spc, *data.shape).to(data.device)
            prior = Pixels(paper.MEAN + paper.STD * noise, paper.MEAN, paper.STD, bounded=False)
            optimiser = torch.optim.SGD(prior.parameters(), recipe.learning_rate, momentum=0.5)
        if saved := _under("prior/", self._state):
            prior.load_state_dict(saved)
            moments = {index: _under(f"optimiser/{index}/", self._state) for index, _ in enumerate(prior.parameters())}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        return prior, optimiser

    def _step(self, prior: Prior, step: int) -> None:
        recipe, optimiser = self._recipe, self._optimiser
        query, loss = self.objective.pose(prior(), step)
        sums = self._data.release(query, STEPS)
        parameters = list(prior.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss(sums), parameters), strict=True):
            parameter.grad = gradient.nan_to_num(0, 0, 0)  # One diverged network must not ruin what was paid for.
        if recipe.preset == "fast":
            optimiser.param_groups[0]["lr"] = recipe.learning_rate * (1 + math.cos(math.pi * step / recipe.steps)) / 2
        optimiser.step()
        prior.project()

    def state(self) -> dict[str, Tensor]:
        """A checkpoint: functions of noised values, and no random state."""
        if self._prior is None:
            return dict(self._state)
        state = {f"prior/{name}": value for name, value in self._prior.state_dict().items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            state |= {f"optimiser/{index}/{name}": value for name, value in moments.items()}
        return state

    def samples(self) -> Tensor:
        """(N, C, H, W), class by class, on the run's device."""
        assert self._prior is not None
        return self._prior().detach().contiguous()


def _under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
