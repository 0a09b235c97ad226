"""`publish`: check, plan from the noisy size, and train."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from privateset.datasets.options import refuse_text_flags
from privateset.datasets.reading import Data, read_any
from privateset.jobs.papers import contents
from privateset.jobs.progress import announce, bar, spent
from privateset.jobs.run import Contents, Job, Run
from privateset.jobs.validation import check_other_path, read_validation
from privateset.methods.dpsgd.epochs import EpochPlan, Epochs, level_name
from privateset.methods.dpsgd.planning import PublishOptions
from privateset.methods.method import recalled
from privateset.methods.rehearsal import probe_network
from privateset.models import predictors as learners
from privateset.models.architecture import Arch
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.predictors import BOUND, LORA, PROBE, SCATTERING, Predictor
from privateset.privacy.door import stand_in
from privateset.privacy.records import Records, Texts
from privateset.releases.model import Model, load_model, one_architecture
from privateset.system.devices import seeded
from privateset.system.errors import InputError, check_whole
from privateset.system.files import StrPath
from privateset.system.memory import needing_memory

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class Design:
    """What is trained, as the user named it."""

    arch: Arch | None = None
    model: StrPath | None = None
    max_tokens: int | None = None

    def learner(self, job: Job, held: Records | Texts) -> Predictor:
        name, classes = self.arch.strip().lower() if isinstance(self.arch, str) else self.arch, len(held.classes)
        if isinstance(held, Texts):
            if not held.labelling.columns:
                raise InputError("publish needs labels. Name their column with --label-column.")
            if name not in (None, PROBE, LORA):
                raise InputError(f"The data is text, so --arch must be {PROBE} or {LORA}, not {self.arch!r}.")
            read = check_whole("--max-tokens", READ_TOKENS if self.max_tokens is None else self.max_tokens, most=8192)
            kind = learners.AdaptedEncoder if name == LORA else learners.EncoderHead
            return kind(TextEncoder(self.model, job.device, pooling=job.pooling()), read, classes)
        refuse_text_flags(model=self.model, max_tokens=self.max_tokens)
        if self.arch is None or name == SCATTERING:
            return learners.ScatteringHead(held.shape, classes, job.device)
        arch = one_architecture(self.arch)
        with arch.blamed():
            probe_network(arch, held.shape, classes)
            return learners.Network(arch, held.shape, classes, job.device)


def raw(records: Records | Texts) -> Any:
    """What a learner converts."""
    return records.texts if isinstance(records, Texts) else records.x


def _rehearse(job: Job, learner: Predictor, classes: tuple[str, ...], epochs: int | None) -> None:
    """Ask for gradients on invented records, so that a fault shows, and the time is known, before any spending."""
    times, count = [], 64 if learner.name == LORA else learner.query().tile
    door = stand_in(learner.example(), classes, count, job.device, {"steps": 2})
    with learner.arch.blamed() if isinstance(learner, learners.Network) else nullcontext():
        for _ in range(2):
            began = time.perf_counter()
            door.release(learner.query(), "steps")[0].sum().item()  # Waits for a GPU to finish.
            times.append(time.perf_counter() - began)
    epochs, records = epochs or learner.defaults.epochs, job.records or 10_000
    work = f"{epochs:,} epochs over {'' if job.records else 'each '}{records:,} records on {job.device}"
    announce(min(times) / count * records * epochs, work)


def _plan(run: Run, regimen: PublishOptions, learner: Predictor) -> EpochPlan:
    """Measure the size and fix the timetable, or take both from a stopped run's journal."""
    data, budget, units = run.data, run.job.budget, run.measure(by_class=False).units
    left = data.left_of(budget.epsilon)
    if "timetable" not in data.journal.facts:
        data.journal.note(timetable=asdict(regimen.timetable(learner.defaults, units, left, budget.delta)))
    timetable = recalled(EpochPlan, data.journal.facts["timetable"])
    if not data.planned(level_name(0)):
        data.plan(left, budget.delta, timetable.events(left, budget.delta), timetable.adaptive)
    last = timetable.noise.at(timetable.epochs - 1)
    falls = " or less" if timetable.adaptive else f", falling to {last:.3g}" * (last < timetable.sigma)
    _log.info(
        f"Plan for about {units:,.0f} units in {len(data.classes)} classes: {'at least ' * timetable.adaptive}"
        f"{timetable.epochs:,} epochs of {'shuffled' if timetable.shuffled else 'Poisson'} batches of "
        f"{units / timetable.batches:,.0f}, with a noise multiplier of {timetable.sigma:.3g}{falls}."
    )
    return timetable


def _train(run: Run, timetable: EpochPlan, learner: Predictor, validate: Callable[[], float] | None) -> int:
    """Returns the number of epochs that were paid for."""
    data, total = run.data, timetable.epochs * timetable.batches
    epochs, shown = Epochs(data, timetable, learner.network, learner.query, validate, run.state), 0.0
    with bar("Training", total, run.job.progress, min(total, epochs.steps)) as progress:
        for phase in epochs.run():
            if not data.prepaid(phase):
                run.save(epochs)
            if epochs.steps > total:  # An adaptive run goes on while its budget lasts.
                progress.total = total = total + timetable.batches
            if run.job.progress and (epochs.steps > shown or epochs.steps == total):  # Accounting is slow.
                shown = epochs.steps + total / 5
                progress.set_postfix_str(spent(data, phase, data.journal.charged(phase)), refresh=False)
            progress.update()
    return -(-epochs.steps // timetable.batches)


def _about(job: Job, held: Records | Texts, learner: Predictor, validated: bool) -> Contents:
    if isinstance(held, Texts) and isinstance(learner, learners.EncoderHead):
        about = contents(job, held.labelling, {"model": learner.encoder.name}, learner.read, "")
    else:
        shape = {"shape": list(raw(held).shape[1:])}
        about = Contents(shape, {**shape, "preprocessing": job.options.preprocessing()})
    public = {"validation": "the data of --public-validation, which gets no protection"} if validated else {}
    recipe = {name: value for name, value in about.recipe.items() if name != "training"}
    return Contents({**about.public, **public}, {"classes": list(held.classes), **recipe})


def train(job: Job, data: Data, design: Design, regimen: PublishOptions, validation: Data | None = None) -> Model:
    if (validation is None) == (regimen.schedule == "validation"):
        raise InputError("--schedule validation and --public-validation DATA go together. Give both or neither.")
    if validation is not None:
        check_other_path(validation, data)
    held = read_any(data, job.options)
    public = None if validation is None else read_validation(validation, held, job.options)
    with seeded(job.device, job.seed, "network"):
        learner = design.learner(job, held)
    regimen.check_budget(learner.defaults, job.budget, job.records)
    flags = asdict(regimen) | learner.settings() | {"max_tokens": design.max_tokens}
    if isinstance(learner, learners.Network):
        flags["arch"] = learner.arch.label
    else:
        _log.info("Computing the records' features." if learner.name != LORA else "Reading the texts.")
    with learner.arch.blamed() if isinstance(learner, learners.Network) else nullcontext():
        values = sum(weight.numel() for weight in learner.weights().values())
    with needing_memory("Holding the records' features", "Use a smaller --size, or a machine with more memory."):
        records = Records(learner.convert(raw(held)), held.y, held.classes, held.owner, isinstance(held, Texts))
        rows: Tensor | None = None if public is None else learner.convert(raw(public))

    def accuracy() -> float:
        assert public is not None and rows is not None
        # All go by the leader's figure, as round-off must not give two processes two schedules.
        return job.team.gather(float((learner.logits(rows).argmax(1) == public.y).float().mean()))[0]

    with job.begin(records, flags, values, lambda: _rehearse(job, learner, held.classes, regimen.epochs)) as run:
        if folder := run.finished():
            return load_model(folder)
        timetable = _plan(run, regimen, learner)
        epochs = _train(run, timetable, learner, None if public is None else accuracy)
        settings = learner.settings() | asdict(timetable) | {"epochs_run": epochs, "bound": BOUND}
        model = Model(learner.weights(), *run.papers("publish", settings, _about(job, held, learner, rows is not None)))
        model._kept = learner
        run.deliver(model)
        return model


def publish(
    data: Data,
    eps: float,
    *,
    arch: Arch | None = None,
    model: StrPath | None = None,
    max_tokens: int | None = None,
    schedule: str = "uniform",
    batching: str = "poisson",
    public_validation: Data | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    sigma: float | None = None,
    learning_rate: float | None = None,
    **options: Any,
) -> Model:
    """Train a classifier with DP-SGD, (eps, delta)-differentially private for adding or removing one unit.

    The keywords are the flags of `privateset publish`. By default `arch` is "scattering" for images and "probe" for
    text. `options` are the keywords of `distill` for the guarantee, reading, the release and the machine.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    regimen = PublishOptions(schedule, batching, epochs, batch_size, sigma, learning_rate)
    return train(Job("publish", eps, **options), data, Design(arch, model, max_tokens), regimen, public_validation)
