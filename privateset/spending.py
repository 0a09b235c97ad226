"""What every command that spends has in common: its checks, the ledger, the unfinished run and the release."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from privateset import processes, training
from privateset.checkpoint import RunFolder
from privateset.coreset import Coreset, load
from privateset.datasets.options import Classes, Columns, ReadOptions
from privateset.devices import choose_device
from privateset.errors import InputError, StoppedError, check_whole, reason
from privateset.files import StrPath, resolve
from privateset.methods.recipes import STEPS, Recipe, cautions
from privateset.methods.state import Method, State, prefixed, under
from privateset.privacy.account import Account
from privateset.privacy.door import PrivateData
from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Budget, Event, Ledger, epsilon_to_json
from privateset.privacy.records import Records
from privateset.privacy.size import Size, measure_size
from privateset.privacy.statement import NOT_PRIVATE, RECORD, Statement
from privateset.progress import Progress
from privateset.release import Manifest, Released, check_outside_releases, is_release, write_release
from privateset.version import VERSION

log = logging.getLogger("privateset")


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
        stopped = self.folder.check() if self.folder else None
        self._whole = Budget(eps, delta, pure=True) if pure else self.budgets(times)
        self._account = self._open_account(ledger, total_eps)
        if self._account:
            self._account.with_run(stopped.run if stopped else "")

    def budgets(self, times: int) -> Budget:
        """So many budgets together. ε is multiplied as it was typed, so that three of 0.1 fit in 0.3."""
        return Budget(float(times * Decimal(repr(self.budget.epsilon))), math.fsum([self.budget.delta] * times))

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
            "ledger": self._account and str(self._account.path),
        }
        by_flag = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
        return {"command": self.command} | by_flag | {"shape": tuple(held.x.shape[1:]), "classes": held.classes}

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

    @contextmanager
    def begin(self, held: Records, flags: Mapping[str, Any], values: int) -> Iterator["Run"]:
        """Reserve the budget and open the door. The method has its own `flags`, and learns `values` numbers."""
        folder, settings = self.folder, self._settings(held, flags)
        # A checkpoint holds two moments beside each value, and is replaced through a copy. The release comes on top.
        with folder.open(settings, 32 * values + 2**18) if folder else nullcontext() as journal:
            data = self._door(held, self._in_step(journal, settings))
            try:
                self._reserve(data)
                yield Run(self, data)
            except KeyboardInterrupt as interrupt:
                if folder and data.journal.stages:
                    interrupt.add_note(
                        f"What was spent stays spent. To finish the run, add --resume --out {folder.out}"
                    )
                raise
            except OSError as error:
                if folder is None:
                    raise
                raise StoppedError(
                    f"The run stopped, because a write failed: {reason(error)}. What it has spent is on record in "
                    f"{folder.path}. Free some space, then run the same command with --resume."
                ) from error


class Run:
    """From here on there is only the door: all that is logged, saved or returned is covered by the guarantee."""

    def __init__(self, job: Job, data: PrivateData) -> None:
        self.job, self.data = job, data
        self.state: dict[str, Tensor] = job.team.gather(job.folder.load() if job.folder else {})[0]

    def written(self) -> Coreset | None:
        folder = self.finished()
        return load(folder) if folder else None

    def finished(self) -> Path | None:
        """The release, if the run was stopped while it cleared up after itself."""
        folder, journal = self.job.folder, self.data.journal
        found = None
        if folder and journal.facts.get("writing") and not self.state and is_release(folder.out):
            stages = Manifest.read(folder.out).statement.stages
            found = folder.out if stages == journal.ledger()[: len(stages)] else None
        return self.job.team.gather(found)[0]

    def measure(self, by_class: bool) -> Size:
        """The size, with warnings about it: before anything is spent, if it is declared."""
        budget, declared, classes = self.job.budget, self.job.records, len(self.data.classes)
        warnings = partial(cautions, classes=classes, eps=budget.epsilon, delta=budget.delta, text=self.data.is_text)
        early = warnings(Size(declared)) if declared else []
        for caution in early if budget.private else [NOT_PRIVATE]:
            log.warning(caution)
        size = measure_size(self.data, budget.epsilon, declared, by_class)
        for caution in () if early else warnings(size):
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
        recipe = Recipe(**journal.facts["recipe"])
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
            **about.public,
            "settings": "those in recipe.json, and the networks that it names",
            "layout": "the input's container, layout and encoding, and that it passes the input checks",
            **({} if job.records is None else {"records": job.records}),
        }
        recipe = {"version": VERSION, "method": method, "settings": {**settings, "seed": job.seed}, **about.recipe}
        stages = data.journal.ledger() if stages is None else stages
        return Statement(job.budget.epsilon, job.budget.delta, job.unit, stages, public), recipe

    def deliver(self, released: Released) -> None:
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
