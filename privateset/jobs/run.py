"""What every command that spends has in common: its checks, the ledger, the unfinished run and the release."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from privateset.datasets.options import Classes, Columns, ReadOptions
from privateset.jobs.checkpoint import RunFolder, check_unchanged
from privateset.jobs.progress import Progress
from privateset.methods.matching.recipes import STEPS, Recipe, cautions
from privateset.methods.method import Method, State, prefixed, under
from privateset.models import training
from privateset.models.encoders.pooling import MEAN
from privateset.privacy.account import Account
from privateset.privacy.door import PrivateData
from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Budget, Event, Ledger, epsilon_to_json
from privateset.privacy.records import Records
from privateset.privacy.size import Size, measure_size
from privateset.privacy.statement import NOT_PRIVATE, RECORD, SPELLING, Statement
from privateset.releases.coreset import Coreset, load
from privateset.releases.release import Release, check_outside_releases, write_release
from privateset.system import processes
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, StoppedError, check_whole, is_out_of_memory, reason
from privateset.system.files import StrPath, is_out_of_room, resolve
from privateset.system.memory import in_bytes, needing_memory
from privateset.system.version import VERSION

log = logging.getLogger("privateset")

_SPELLING = "how the labels are spelt in the data: one record in another letter case changes a class's published name"
_SMALLER = "Ask for fewer or smaller samples or a smaller network, or use a machine with more memory."


@dataclass(frozen=True)
class Contents:
    """What a release says of its kind of samples: among the facts assumed public, and in `recipe.json`."""

    public: Mapping[str, Any]
    recipe: Mapping[str, Any]


class Job:
    """A user's arguments, checked. `budget` is the release's, and is spent `times` over; without δ if `pure`."""

    def __init__(
        self,
        command: str,
        eps: float,
        times: int = 1,
        pure: bool = False,
        /,
        *,
        delta: float = 1e-5,
        unit: Any = None,
        classes: Classes | None = None,
        records: int | None = None,
        size: int | Sequence[int] | None = None,
        channels: int | None = None,
        range: Sequence[float] | None = None,
        label_column: Columns | None = None,
        text_column: str | None = None,
        no_labels: bool = False,
        skip_bad: bool = False,
        ledger: StrPath | None = None,
        total_eps: float | None = None,
        out: StrPath | None = None,
        resume: bool = False,
        overwrite: bool = False,
        device: str | torch.device = "auto",
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        self.team = processes.current()
        self.command, self.budget, self.progress = command, Budget(eps, delta), progress and self.team.leads
        self.records = None if records is None else check_whole("--records", records)
        self.seed = check_whole("--seed", seed, 0, 2**64)
        self.options = ReadOptions.checked(
            size, channels, range, classes, unit, label_column, skip_bad, text_column, no_labels
        )
        self.options = replace(self.options, team=self.team)
        if not self.team.leads:
            out, ledger, total_eps, resume, overwrite = None, None, None, False, False
        self.unit, self.people = self.options.unit or RECORD, unit is not None
        self.device = choose_device(device)
        if out is None and (resume or overwrite):
            raise InputError("resume and overwrite need out, the folder of the release.")
        self.folder = None if out is None else RunFolder(resolve(out), resume, overwrite)
        self.replaces = resume or overwrite
        self._stopped = stopped = self.folder.check() if self.folder else None
        self._whole = Budget(eps, delta, pure=True) if pure else self.budgets(times)
        self._account = self._open_account(ledger, total_eps)
        if self._account:
            self._account.with_run(stopped.run if stopped else "")

    def budgets(self, times: int) -> Budget:
        """So many budgets together. ε is multiplied as it was typed, so that three of 0.1 fit in 0.3."""
        return Budget(float(times * Decimal(repr(self.budget.epsilon))), math.fsum([self.budget.delta] * times))

    def cautions(self, size: Size, about: Records | PrivateData) -> list[str]:
        return cautions(size, len(about.classes), self.budget.epsilon, self.budget.delta, about.is_text)

    def pooling(self) -> str | None:
        """That of a stopped run's text encoder, which it keeps whatever the model declares."""
        return self._stopped.facts["settings"].get("--pooling", MEAN) if self._stopped else None

    def check_apart(self, path: StrPath, flag: str) -> None:
        """Refuse a file that would be sent with a release, or deleted with the unfinished run."""
        found, folder = resolve(path), self.folder
        check_outside_releases(found, flag)
        if folder and (found.is_relative_to(folder.out) or found.is_relative_to(folder.path)):
            raise InputError(f"{flag} {path} is inside the release or its checkpoints. Keep it with the data.")

    def _open_account(self, ledger: StrPath | None, total_eps: float | None) -> Account | None:
        if ledger is None:
            if total_eps is not None:
                raise InputError("--total-eps needs --ledger FILE, where the releases are added up.")
            return None
        self.check_apart(ledger, "--ledger")
        return Account(resolve(ledger), total_eps, self._whole, self.unit)

    def _settings(self, held: Records, own: Mapping[str, Any]) -> dict[str, Any]:
        """All that a resumed run must leave as it was."""
        flags = {
            **own,
            **self.options.preprocessing(),
            "eps": epsilon_to_json(self.budget.epsilon),
            "delta": self.budget.delta,
            "unit": self.unit,
            "records": self.records,
            "seed": self.seed,
            "label_column": ",".join(self.options.label_columns) or None,
            "text_column": self.options.text_column,
            "skip_bad": self.options.skip_bad,
            "ledger": self._ledger_setting(),
        }
        by_flag = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
        return {"command": self.command} | by_flag | {"shape": tuple(held.x.shape[1:]), "classes": held.classes}

    def _ledger_setting(self) -> str | None:
        """The ledger's path. One that holds the stopped run is that run's ledger, wherever it has been moved to."""
        account, stopped = self._account, self._stopped
        if account and stopped and account.holds(stopped.run):
            return stopped.facts["settings"].get("--ledger")
        return str(account.path) if account else None

    def _reserve(self, data: PrivateData) -> None:
        if self._account is None:
            return
        data.journal.note(reserved=True)  # First, so that no reservation is ever left without a run to resume.
        try:
            spent = self._account.reserve(data.journal.run)
        except InputError:
            data.journal.facts["reserved"] = False
            raise
        log.info("With this release, the ledger stands at ε = %g, δ = %g.", *spent)

    def _in_step(self, journal: Journal | None, settings: Mapping[str, Any]) -> Journal | None:
        """The leader's journal, of which the other processes keep a copy in memory."""
        journals, everyones = zip(*self.team.gather((journal, {**settings, "--ledger": None})), strict=True)
        if changed := [name for theirs in everyones for name in theirs if theirs[name] != everyones[0].get(name)]:
            raise InputError(f"The processes differ in {changed[0]}. Start each with the same command and files.")
        if self.team.leads or journals[0] is None:
            return journal
        journals[0].path = None
        return journals[0]

    def _door(self, held: Records, journal: Journal | None) -> PrivateData:
        return PrivateData(held, self._whole, self.device, journal, team=self.team)

    def _rehearse(self, values: int, rehearsal: Callable[[], object]) -> None:
        # A checkpoint holds two moments beside each value, and is replaced through a copy. The release comes on top.
        room = 32 * values + 2**18
        if self.folder:
            self.folder.check_room(room)
        what = f"This run, with its {in_bytes(room)} of disk space for checkpoints," if self.folder else "This run"
        # Each value has a gradient and two moments. The ballast stands for those moments and a checkpoint's copies.
        with needing_memory(what, _SMALLER, (16 if self.device.type == "cpu" else 12) * values):
            ballast = torch.ones(5 * values, device=self.device)
            rehearsal()
            del ballast

    def _failure(self, error: Exception, spent: bool) -> Exception:
        """What to raise for an error behind the door. `spent` says that this process has reserved or charged."""
        folder, short = self.folder, is_out_of_memory(error)
        if isinstance(error, StoppedError) or (isinstance(error, InputError) and not spent):
            return error
        if folder and self._stopped and not (spent or short or isinstance(error, OSError)):
            return folder.misfit(error)
        if short:
            cause = "it ran out of memory"
            fix = "Free some memory, or move to a machine with more" + ", or add --device cpu" * (
                self.device.type != "cpu"
            )
        elif isinstance(error, OSError):
            cause = f"a write failed: {reason(error)}"
            fix = "Free some space" if is_out_of_room(error) else f"Make {error.filename or 'its folder'} writable"
        else:
            cause, fix = f"of this {type(error).__name__}: {reason(error)}", "Remove the cause"
        if not (spent or self._stopped):
            return InputError(f"The run could not start, because {cause}. Nothing was spent. {fix}.")
        if folder is None:
            return StoppedError(
                f"The run stopped, because {cause}. What it spent stays spent. With out, it can resume."
            )
        return StoppedError(
            f"The run stopped, because {cause}. What it has spent is on record in {folder.path}. "
            f"{fix}, then run the same command with --resume."
        )

    @contextmanager
    def begin(
        self, held: Records, flags: Mapping[str, Any], values: int, rehearsal: Callable[[], object]
    ) -> Iterator["Run"]:
        """Rehearse, reserve the budget and open the door. The method has its own `flags`, and learns `values` numbers.

        `rehearsal` tries the method at full size on invented records, and says how long it will take.
        """
        folder, settings = self.folder, self._settings(held, flags)
        if self._stopped:
            check_unchanged(self._stopped, settings)
        for caution in self.cautions(Size(self.records), held) if self.records else ():
            log.warning(caution)
        self._rehearse(values, rehearsal)
        with folder.open(settings) if folder else nullcontext() as journal:
            with needing_memory(f"Holding the records on {self.device}", "Use --device cpu."):
                data = self._door(held, self._in_step(journal, settings))
            charges = data.journal.charges
            try:
                self._reserve(data)
                yield Run(self, data)
            except KeyboardInterrupt as interrupt:
                if folder and (data.journal.stages or data.journal.facts.get("reserved")):
                    interrupt.add_note(
                        f"What was spent stays spent. To finish the run, add --resume --out {folder.out}"
                    )
                raise
            except Exception as error:
                begun = not self._stopped and bool(data.journal.stages or data.journal.facts.get("reserved"))
                if (failure := self._failure(error, data.journal.charges > charges or begun)) is error:
                    raise
                raise failure from error


class Run:
    """From here on there is only the door: all that is logged, saved or returned is covered by the guarantee."""

    def __init__(self, job: Job, data: PrivateData) -> None:
        self.job, self.data, self._warnings = job, data, list[str]()
        self.state: dict[str, Tensor] = job.team.gather(job.folder.load() if job.folder else {})[0]

    def written(self) -> Coreset | None:
        folder = self.finished()
        return load(folder) if folder else None

    def finished(self) -> Path | None:
        """The release, if the run was stopped while it cleared up after itself."""
        folder = self.job.folder
        found = folder.out if folder and not self.state and folder.holds_release_of(self.data.journal) else None
        return self.job.team.gather(found)[0]

    def measure(self, by_class: bool) -> Size:
        """The size, with the warnings about it that were not given before spending."""
        job = self.job
        if not job.budget.private:
            log.warning(NOT_PRIVATE)
        size = measure_size(self.data, job.budget.epsilon, job.records, by_class)
        self._warnings = job.cautions(size, self.data)
        for caution in () if job.records and job.cautions(Size(job.records), self.data) else self._warnings:
            log.warning(caution)
        return size

    def plan(self, phase: str, events: Callable[[float, float], Mapping[str, Event]], size: Size) -> None:
        """Give the rest of the budget to `events(ε, δ)`, whose main phase is `phase`, unless a stopped run did."""
        data, budget = self.data, self.job.budget
        left = data.left_of(budget.epsilon)
        if not data.planned(phase) and (planned := events(left, budget.delta)):
            data.plan(left, budget.delta, planned)
        if data.planned(phase):
            event, classes = data.event(phase), f" in {len(data.classes)} classes" * (len(data.classes) > 1)
            steps = f"{event.count:,} steps on batches" if event.count > 1 else "1 step on a batch"
            log.info(
                f"Plan for about {size.units:,.0f} units{classes}: {steps} of "
                f"{event.sample_rate * size.units:,.0f}, with a noise multiplier of {event.noise_multiplier:.3g}."
            )

    def plan_matching(self, by_class: bool, choose: Callable[[Size, float], Recipe]) -> Recipe:
        """Measure the size and fix the recipe `choose(size, ε left)`, or take both from a stopped run's journal."""
        size, journal = self.measure(by_class), self.data.journal
        if "recipe" not in journal.facts:
            journal.note(recipe=asdict(choose(size, self.data.left_of(self.job.budget.epsilon))))
        recipe = Recipe.recalled(journal.facts["recipe"], len(self.data.classes))
        self.plan(STEPS, recipe.events, size)
        return recipe

    def save(self, method: Method, prefix: str = "") -> None:
        """Checkpoint a method, with `prefix` before its names."""
        if self.job.folder:
            self.state = {name: value for name, value in self.state.items() if not name.startswith(prefix)}
            self.state |= prefixed(prefix, {name: value.detach().clone() for name, value in method.state().items()})
            self.job.folder.save(self.state)

    def saved(self, prefix: str) -> State:
        return under(prefix, self.state)

    def drive(self, method: Method, door: PrivateData, titles: Mapping[str, str], prefix: str = "") -> None:
        """Take a method to its end, with a bar for each phase. Its checkpoint's names get `prefix`."""
        with closing(Progress(door, titles, self.job.progress)) as progress:
            for phase in method.run():
                if not door.prepaid(phase):
                    self.save(method, prefix)
                progress.update(phase)

    def papers(
        self, method: str, settings: Mapping[str, Any], about: Contents, stages: Ledger | None = None
    ) -> tuple[Statement, dict[str, Any]]:
        """A release's statement, which by default lists all the run's stages, and its recipe."""
        job, data = self.job, self.data
        public = {
            "classes": list(data.classes),
            **({} if job.options.declares_classes or len(data.classes) < 2 else {SPELLING: _SPELLING}),
            **about.public,
            "settings": "those in recipe.json, and the networks that it names",
            "layout": "the input's container, layout and encoding, and that it passes the input checks",
            **({} if job.records is None else {"records": job.records}),
        }
        recipe = {"version": VERSION, "method": method, "settings": {**settings, "seed": job.seed}, **about.recipe}
        recipe |= {"warnings": self._warnings} if self._warnings else {}
        stages = data.journal.ledger() if stages is None else stages
        return Statement(job.budget.epsilon, job.budget.delta, job.unit, stages, public), recipe

    def deliver(self, released: Release) -> None:
        """Write the release, if the job has a folder."""
        if folder := self.job.folder:
            folder.check_again(self.data.journal)
            self.data.journal.note(writing=True)
            write_release(released, folder.out, scratch=folder.path)

    def release(
        self,
        x: Tensor,
        y: Tensor,
        method: str,
        settings: Mapping[str, Any],
        stages: Ledger | None = None,
        about: Contents | None = None,
        texts: Sequence[str] | None = None,
    ) -> Coreset:
        """Deliver samples with their papers. By default they are about images."""
        job, data = self.job, self.data
        about = about or Contents(
            {"shape": list(data.shape)},
            {"preprocessing": job.options.preprocessing(), "training": training.advice(data.shape[0])},
        )
        coreset = Coreset(x.cpu(), y, data.classes, *self.papers(method, settings, about, stages), texts)
        self.deliver(coreset)
        return coreset
