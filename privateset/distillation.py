"""The main job: plan from the noisy size, and match."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from privateset.coreset import Coreset
from privateset.datasets.reading import Data, read
from privateset.files import StrPath
from privateset.methods.matching import Matching
from privateset.methods.recipes import START, STEPS, Recipe, Request, choose_recipe
from privateset.methods.rehearsal import in_words, rehearse
from privateset.models import generator
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.classifiers import Shape
from privateset.privacy.door import PrivateData
from privateset.privacy.size import Size
from privateset.spending import Job, Run

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class Distiller:
    """A user's choices for gradient matching, on a whole dataset or on each of its tasks."""

    request: Request
    archs: Sequence[Architecture]

    def flags(self) -> dict[str, Any]:
        """What a resumed run must leave as it was."""
        flags = asdict(self.request) | {"arch": [arch.label for arch in self.archs]}
        del flags["people"]  # It follows from the unit.
        return flags

    def values(self, shape: Shape, classes: int) -> int:
        """At most how many numbers are learnt."""
        weights = generator.most_weights(classes) if self.request.prior == "generator" else 0
        return self.request.spc * classes * math.prod(shape) + weights

    def rehearse(self, job: Job, shape: Shape, classes: tuple[str, ...], tasks: int = 1) -> None:
        """Try a user's network, and time the paper preset, on invented records: the number of real ones is private."""
        request = self.request
        if request.preset == "paper" or any(arch.factory for arch in self.archs):
            units = request.records or 10**6
            size = Size(units, (units / len(classes),) * len(classes))
            recipe = choose_recipe(request, size, shape, len(classes), job.budget.epsilon, job.budget.delta)
            seconds = rehearse(recipe, self.archs, shape, classes, job.device, steps=2)
            if request.preset == "paper":
                _log.warning(
                    "Estimated time: %s for %s steps on %s. Nothing is spent yet; --steps shortens the run.",
                    *(in_words(tasks * seconds), f"{tasks * recipe.steps:,}", job.device),
                )

    def match(self, run: Run, door: PrivateData, recipe: Recipe, title: str = "", prefix: str = "") -> Tensor:
        """The samples for the records behind `door`, class by class."""
        matching = Matching(door, recipe, self.archs, self.request.seed, run.saved(prefix))
        matching.compile_if_worthwhile()
        run.drive(matching, door, {START: f"{title}Clustering", STEPS: f"{title}Matching"}, prefix)
        return matching.samples().cpu()

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """For `recipe.json`."""
        return recipe.in_use() | {"arch": [arch.name for arch in self.archs]}


def distill(
    data: Data,
    eps: float,
    *,
    delta: float = 1e-5,
    spc: int = 10,
    steps: int | None = None,
    batch_size: int | None = None,
    preset: str = "fast",
    prior: str = "pixels",
    arch: Arch = "convnet",
    distance: str | None = None,
    shared_augment: bool = False,
    unit: Any = None,
    classes: str | Sequence[object] | None = None,
    records: int | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    range: Sequence[float] | None = None,
    label_column: str | None = None,
    skip_bad: bool = False,
    ledger: StrPath | None = None,
    total_eps: float | None = None,
    out: StrPath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Coreset:
    """Optimise `spc` synthetic images a class, (eps, delta)-differentially private for adding or removing one unit.

    `data` is a path, a benchmark's name, (x, y) arrays or a torch Dataset. The keywords are the flags of
    `privateset distill`; `arch` may also be a function `build(shape, classes)`, and with arrays or a Dataset `unit` is
    a list with one id a record. Class names, the images' shape and the settings are assumed public.

    With `out`, the release is written there and a stopped run can be resumed. Without it, only `ledger` is written.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: A write failed after spending began. `resume=True` goes on from there.
    """
    job = Job(
        "distill",
        eps,
        delta=delta,
        unit=unit,
        classes=classes,
        records=records,
        size=size,
        channels=channels,
        range=range,
        label_column=label_column,
        skip_bad=skip_bad,
        ledger=ledger,
        total_eps=total_eps,
        out=out,
        resume=resume,
        overwrite=overwrite,
        device=device,
        seed=seed,
        progress=progress,
    )
    request = Request(preset, spc, steps, batch_size, prior, distance, shared_augment, records, seed, job.people)
    distiller = Distiller(request, architectures(arch))
    held = read(data, job.options)
    request.check_size(len(held.classes))
    distiller.rehearse(job, held.shape, held.classes)

    with job.begin(held, distiller.flags(), distiller.values(held.shape, len(held.classes))) as run:
        if coreset := run.written():
            return coreset
        recipe = _plan(run, request)
        x = distiller.match(run, run.data, recipe)
        labels = torch.arange(len(held.classes)).repeat_interleave(recipe.spc)
        return run.release(x, labels, "distill", distiller.settings(recipe), run.data.journal.ledger())


def _plan(run: Run, request: Request) -> Recipe:
    """Measure the size and fix the plan, or take both from a stopped run's journal."""
    data, budget, classes = run.data, run.job.budget, len(run.data.classes)
    size = run.measure(by_class=request.preset == "fast")
    left = data.left_of(budget.epsilon)
    if "recipe" not in data.journal.facts:
        data.journal.note(recipe=asdict(choose_recipe(request, size, data.shape, classes, left, budget.delta)))
    recipe = Recipe(**data.journal.facts["recipe"])
    if not data.planned(STEPS):
        data.plan(left, budget.delta, recipe.events(left, budget.delta))
    _log.info(
        f"Plan for about {size.units:,.0f} units in {classes} classes: {recipe.steps:,} steps on batches of "
        f"{recipe.expected_batch_size:,.0f}, with a noise multiplier of {data.event(STEPS).noise_multiplier:.3g}."
    )
    return recipe
