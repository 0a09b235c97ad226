"""The main job: check everything, reserve the budget, plan, match, and write the release."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import torch

from privateset import training
from privateset.checkpoint import RunFolder
from privateset.coreset import Coreset, load, write_release
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read
from privateset.devices import choose_device
from privateset.errors import InputError, StoppedError, reason
from privateset.files import StrPath, resolve
from privateset.methods.matching import Matching
from privateset.methods.recipes import START, STEPS, Recipe, Request, cautions, choose_recipe
from privateset.methods.rehearsal import in_words, rehearse
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.classifiers import Shape
from privateset.privacy.account import Account
from privateset.privacy.door import PrivateData
from privateset.privacy.ledger import Budget, epsilon_to_json
from privateset.privacy.size import Size, measure_size
from privateset.privacy.statement import NOT_PRIVATE, RECORD, Statement
from privateset.progress import Progress
from privateset.release import Manifest, check_outside_releases, is_release
from privateset.version import VERSION

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class _Job:
    """A user's arguments, checked."""

    budget: Budget
    request: Request
    options: ReadOptions
    archs: Sequence[Architecture]
    device: torch.device
    progress: bool

    @property
    def unit(self) -> str:
        return self.options.unit or RECORD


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
    job = _Job(
        Budget(eps, delta),
        Request(preset, spc, steps, batch_size, prior, distance, shared_augment, records, seed, unit is not None),
        ReadOptions.checked(size, channels, range, classes, unit, label_column, skip_bad),
        architectures(arch),
        choose_device(device),
        progress,
    )
    if out is None and (resume or overwrite):
        raise InputError("resume and overwrite need out, the folder of the release.")
    folder = None if out is None else RunFolder(resolve(out), resume, overwrite)
    stopped = folder.check() if folder else None
    account = _account(job, ledger, total_eps, folder)
    if account:
        account.with_run(stopped.run if stopped else "")

    held = read(data, job.options)
    _rehearse(job, held.shape, held.classes)
    if folder is None:
        door = PrivateData(held, job.budget, job.device)
        _reserve(account, door)
        return _spend(job, door, None)

    settings = _settings(job, held.shape, held.classes, account)
    # A checkpoint holds three values a pixel and is replaced through a copy. The release comes on top.
    room = 32 * spc * len(held.classes) * math.prod(held.shape) + 2**18
    with folder.open(settings, room) as journal:
        door = PrivateData(held, job.budget, job.device, journal)
        try:
            _reserve(account, door)
            return _spend(job, door, folder)
        except KeyboardInterrupt as interrupt:
            if journal.stages:
                interrupt.add_note(f"What was spent stays spent. To finish the run, add --resume --out {folder.out}")
            raise
        except OSError as error:
            raise StoppedError(
                f"The run stopped, because a write failed: {reason(error)}. What it has spent is on record in "
                f"{folder.path}. Free some space, then run the same command with --resume."
            ) from error


def _account(job: _Job, ledger: StrPath | None, total_eps: float | None, folder: RunFolder | None) -> Account | None:
    if ledger is None:
        if total_eps is not None:
            raise InputError("--total-eps needs --ledger FILE, where the releases are added up.")
        return None
    path = resolve(ledger)
    check_outside_releases(path, "--ledger")
    if folder and (path.is_relative_to(folder.out) or path.is_relative_to(folder.path)):
        raise InputError(f"--ledger {ledger} is inside the release or its checkpoints. Keep it with the data.")
    return Account(path, total_eps, job.budget, job.unit)


def _reserve(account: Account | None, data: PrivateData) -> None:
    if account is None:
        return
    data.journal.note(reserved=True)  # First, so that no reservation is ever left without a run to resume.
    try:
        _log.info("With this release, the ledger stands at ε = %g, δ = %g.", *account.reserve(data.journal.run))
    except InputError:
        data.journal.facts["reserved"] = False
        raise


def _rehearse(job: _Job, shape: Shape, classes: tuple[str, ...]) -> None:
    """Try a user's network, and time the paper preset, on invented records: the number of real ones is private."""
    request = job.request
    request.check_size(len(classes))
    if request.preset == "paper" or any(arch.factory for arch in job.archs):
        units = request.records or 10**6
        size = Size(units, (units / len(classes),) * len(classes))
        recipe = choose_recipe(request, size, shape, len(classes), job.budget.epsilon, job.budget.delta)
        seconds = rehearse(recipe, job.archs, shape, classes, job.device, steps=2)
        if request.preset == "paper":
            _log.warning(
                "Estimated time: %s for %s steps on %s. Nothing is spent yet; --steps shortens the run.",
                *(in_words(seconds), f"{recipe.steps:,}", job.device),
            )


def _settings(job: _Job, shape: Shape, classes: Sequence[str], account: Account | None) -> dict[str, Any]:
    """All that a resumed run must leave as it was."""
    flags = asdict(job.request) | job.options.preprocessing()
    del flags["people"]  # It follows from the unit.
    flags |= {
        "eps": epsilon_to_json(job.budget.epsilon),
        "delta": job.budget.delta,
        "unit": job.unit,
        "arch": [f"{arch.name} {arch.fingerprint[:12]}".strip() for arch in job.archs],
        "label_column": job.options.label_column,
        "skip_bad": job.options.skip_bad,
        "ledger": account and str(account.path),
    }
    by_flag = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    return by_flag | {"shape": shape, "classes": classes}


def _plan(job: _Job, data: PrivateData) -> Recipe:
    """Measure the size and fix the plan, or take both from a stopped run's journal."""
    budget, journal, classes = job.budget, data.journal, len(data.classes)
    declared = job.request.records
    early = cautions(Size(declared), classes, budget.epsilon, budget.delta) if declared else []
    for caution in early if budget.private else [NOT_PRIVATE]:
        _log.warning(caution)
    size = measure_size(data, declared, by_class=job.request.preset == "fast")
    for caution in () if early else cautions(size, classes, budget.epsilon, budget.delta):
        _log.warning(caution)
    if "recipe" not in journal.facts:
        chosen = choose_recipe(job.request, size, data.shape, classes, data.unplanned_epsilon, budget.delta)
        journal.note(recipe=asdict(chosen))
    recipe = Recipe(**journal.facts["recipe"])
    if STEPS not in journal:
        data.plan(data.unplanned_epsilon, budget.delta, recipe.events(data.unplanned_epsilon, budget.delta))
    _log.info(
        f"Plan for about {size.units:,.0f} units in {classes} classes: {recipe.steps:,} steps on batches of "
        f"{recipe.expected_batch_size:,.0f}, with a noise multiplier of {journal.event(STEPS).noise_multiplier:.3g}."
    )
    return recipe


def _spend(job: _Job, data: PrivateData, folder: RunFolder | None) -> Coreset:
    """From here on there is only the door: all that is logged, saved or returned is covered by the guarantee."""
    state = folder.load() if folder else {}
    cleared = folder and data.journal.facts.get("writing") and not state and is_release(folder.out)
    if folder and cleared and Manifest.read(folder.out).statement.stages == data.journal.ledger():
        return load(folder.out)  # The run was stopped while it cleared up after itself.
    recipe = _plan(job, data)
    matching = Matching(data, recipe, job.archs, job.request.seed, state)
    matching.compile_if_worthwhile()
    with closing(Progress(data, {START: "Clustering", STEPS: "Matching"}, job.progress)) as progress:
        for phase in matching.run():
            if folder and not data.prepaid(phase):
                folder.save(matching.state())
            progress.update(phase)

    labels = torch.arange(len(data.classes)).repeat_interleave(recipe.spc)
    coreset = Coreset(
        matching.samples().cpu(), labels, data.classes, _statement(job, data), _describe(job, data, recipe)
    )
    if folder:
        folder.check_again(data.journal)
        data.journal.note(writing=True)
        write_release(coreset, folder.out, scratch=folder.path)
    return coreset


def _statement(job: _Job, data: PrivateData) -> Statement:
    public = {
        "classes": list(data.classes),
        "shape": list(data.shape),
        "settings": "those in recipe.json, and the networks matched",
        "layout": "the input's container, layout and encoding, and that it passes the input checks",
        **({} if job.request.records is None else {"records": job.request.records}),
    }
    return Statement(job.budget.epsilon, job.budget.delta, job.unit, data.journal.ledger(), public)


def _describe(job: _Job, data: PrivateData, recipe: Recipe) -> dict[str, Any]:
    """The content of `recipe.json`."""
    chosen = {"prior": job.request.prior, "arch": [arch.name for arch in job.archs], "seed": job.request.seed}
    return {
        "version": VERSION,
        "method": "distill",
        "settings": recipe.in_use() | chosen,
        "preprocessing": job.options.preprocessing(),
        "training": training.advice(data.shape[0]),
    }
