"""`distill` on images, under the `fast` and `paper` presets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from privateset.methods.matching.loop import MAX_RECORDS, Distillation, Matching, for_images, seconds_a_step
from privateset.methods.matching.objective import Objective
from privateset.methods.matching.recipes import START, STEPS, Recipe, choose_recipe
from privateset.methods.method import Result, Setup
from privateset.methods.state import State
from privateset.models import generator
from privateset.models.architecture import Architecture, architectures
from privateset.privacy.isolation import check_network
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.devices import seeded
from privateset.system.method_options import MatchingOptions


class ImageMatching(Distillation[MatchingOptions]):
    """With `one_task`, the samples must also tell their classes from others, which the run never sees."""

    titles = {START: "Clustering", STEPS: "Matching"}  # noqa: RUF012

    def __init__(self, setup: Setup, options: MatchingOptions, one_task: bool = False) -> None:
        super().__init__(setup, options)
        self._archs, self._one_task, classes = (
            architectures(options.arch or "convnet"),
            one_task,
            len(setup.schema.classes),
        )
        self.values = options.spc * classes * math.prod(setup.schema.shape)
        self.values += generator.most_weights(classes) * (options.prior == "generator")

    @classmethod
    def of_tasks(cls, setups: Sequence[Setup], options: MatchingOptions) -> list[Self]:
        """One for each task of `continual`."""
        return [cls(setup, options, one_task=True) for setup in setups]

    def flags(self) -> dict[str, Any]:
        return self.options.flags() | {"arch": [arch.label for arch in self._archs]}

    def recipe_for(self, size: PublicSize, eps: float) -> Recipe:
        setup, schema = self.setup, self.setup.schema
        given = size, schema.shape, len(schema.classes), eps, setup.budget.delta
        return choose_recipe(self.options, *given, self._one_task, setup.people, on_cpu=setup.device.type == "cpu")

    def objective(self, private_data: PrivateData, recipe: Recipe) -> Objective:
        return for_images(private_data, recipe, self._archs)

    def _trial(self, private_data: PrivateData, recipe: Recipe, archs: Sequence[Architecture]) -> Matching:
        return Matching(private_data, recipe, for_images(private_data, recipe, archs), seed=0)

    def _times(self, recipe: Recipe, records: int) -> Iterator[float]:
        setup = self.setup
        for arch in self._archs:
            with arch.wrapping_errors(), seeded(setup.device, "rehearsal"):
                check_network(arch, setup.schema.shape, len(setup.schema.classes))
                arch.check_varies(setup.schema.shape, len(setup.schema.classes))
                yield seconds_a_step(self._trial(setup.stand_in(records, steps=2), recipe, [arch]))

    def seconds(self, recipe: Recipe, records_a_unit: float = 1) -> float:
        if recipe.start_rounds:
            list(islice(self._trial(self.setup.stand_in(2, start=2), recipe, self._archs).run(), 2))
        batch = math.ceil(recipe.expected_batch_size * records_a_unit)
        step = sum(self._times(recipe, min(batch, MAX_RECORDS))) / len(self._archs)
        return recipe.steps * max(1, batch / MAX_RECORDS) * step

    def finish(self, state: State, size: PublicSize) -> Result:
        names = [arch.name for arch in self._archs]
        settings = replace(self.recipe, textures=self.matching.start.textures is not None).in_use(names)
        return Result(settings | {"arch": names}, self.matching.samples().cpu(), self.labels)
