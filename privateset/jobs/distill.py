"""The main job: plan from the noisy size, and match."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from privateset.datasets.options import Classes, Columns, refuse_text_flags
from privateset.datasets.reading import Data, read_any
from privateset.jobs.progress import announce
from privateset.jobs.run import Job, Run
from privateset.methods.matching.loop import Matching, for_images
from privateset.methods.matching.recipes import START, STEPS, MatchingOptions, Recipe, choose_recipe
from privateset.methods.rehearsal import rehearse
from privateset.methods.text.embeddings import TextDistiller, distill_text
from privateset.models import generator
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.classifiers import Shape
from privateset.privacy.door import PrivateData
from privateset.privacy.records import Texts
from privateset.privacy.size import Size
from privateset.releases.coreset import Coreset
from privateset.system.files import StrPath


@dataclass(frozen=True)
class Distiller:
    """A user's choices for gradient matching, on a whole dataset or on each of its tasks."""

    request: MatchingOptions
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
        """Try the method and time it, on invented records. The number of real ones is private, so it assumes many."""
        units = self.request.records or 10**6
        size = Size(units, (units / len(classes),) * len(classes))
        recipe = choose_recipe(self.request, size, shape, len(classes), job.budget.epsilon, job.budget.delta)
        seconds = rehearse(recipe, self.archs, shape, classes, job.device, steps=2)
        fewer = ", or less with few records" * (not self.request.records)
        announce(tasks * seconds, f"{tasks * recipe.steps:,} steps on {job.device}{fewer}; --steps shortens the run")

    def match(self, run: Run, door: PrivateData, recipe: Recipe, title: str = "", prefix: str = "") -> Tensor:
        """The samples for the records behind `door`, class by class."""
        matching = Matching(door, recipe, for_images(door, recipe, self.archs), self.request.seed, run.saved(prefix))
        run.drive(matching, door, {START: f"{title}Clustering", STEPS: f"{title}Matching"}, prefix)
        return matching.samples().cpu()

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """For `recipe.json`."""
        names = [arch.name for arch in self.archs]
        return recipe.in_use(names) | {"arch": names}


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
    classes: Classes | None = None,
    records: int | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    range: Sequence[float] | None = None,
    label_column: Columns | None = None,
    text_column: str | None = None,
    model: StrPath | None = None,
    tokens: int | None = None,
    max_tokens: int | None = None,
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
    """Optimise `spc` synthetic samples a class, (eps, delta)-differentially private for adding or removing one unit.

    `data` is a path, a benchmark's name, (x, y) arrays or a torch Dataset, of images or of texts. The keywords are the
    flags of `privateset distill`; `arch` may also be a function `build(shape, classes)`, and with arrays or a Dataset
    `unit` is a list with one id a record. Class names, shapes, models and settings are assumed public.

    With `out`, the release is written there and a stopped run can be resumed. Without it, only `ledger` is written.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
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
        text_column=text_column,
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
    request = MatchingOptions(
        preset, spc, steps, batch_size, prior, distance, shared_augment, records, seed, job.people
    )
    return distill_job(job, data, request, arch, model, tokens, max_tokens)


def distill_job(
    job: Job,
    data: Data,
    request: MatchingOptions,
    arch: Arch,
    model: StrPath | None = None,
    tokens: int | None = None,
    max_tokens: int | None = None,
) -> Coreset:
    archs, held = architectures(arch), read_any(data, job.options)
    if isinstance(held, Texts):
        return distill_text(
            job,
            held,
            TextDistiller(request, held.labelling, arch, model, tokens, max_tokens, job.device, job.pooling()),
        )
    refuse_text_flags(model=model, tokens=tokens, max_tokens=max_tokens)
    distiller = Distiller(request, archs)
    request.check_size(len(held.classes))
    values = distiller.values(held.shape, len(held.classes))

    with job.begin(held, distiller.flags(), values, lambda: distiller.rehearse(job, held.shape, held.classes)) as run:
        if coreset := run.written():
            return coreset
        recipe = run.plan_matching(
            request.preset == "fast",
            lambda size, left: choose_recipe(request, size, held.shape, len(held.classes), left, job.budget.delta),
        )
        x = distiller.match(run, run.data, recipe)
        labels = torch.arange(len(held.classes)).repeat_interleave(recipe.spc)
        return run.release(x, labels, "distill", distiller.settings(recipe))
