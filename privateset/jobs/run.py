"""The one skeleton of every command that spends: its checks, the ledger, the unfinished run and the release."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import torch

from privateset.datasets.copies import without_copies
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any
from privateset.datasets.result import ReadRecords, refuse_questions
from privateset.jobs.admission import Census, check_min_units, check_signal, questions, tell_of_names
from privateset.jobs.checkpoint import RunFolder, check_unchanged
from privateset.jobs.encoding import encoded
from privateset.jobs.failures import explained
from privateset.jobs.metadata import release_of
from privateset.jobs.progress import Progress
from privateset.methods.matching.recipes import cautions
from privateset.methods.method import Method, Result, Setup, example
from privateset.methods.state import State, prefixed, under
from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Ledger
from privateset.privacy.private_data import PrivateData
from privateset.privacy.records import Encoder, Records
from privateset.privacy.size import PublicSize, measure_size
from privateset.privacy.stages import Budget, Stages, epsilon_to_json
from privateset.privacy.statement import NOT_PRIVATE
from privateset.releases.model import open_release
from privateset.releases.release import READ_BY, check_outside_releases, fingerprint_of, write_release
from privateset.system import processes
from privateset.system.bar import announce
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, StoppedError
from privateset.system.files import StrPath, resolve
from privateset.system.locations import location_of
from privateset.system.memory import in_bytes, needing_memory
from privateset.system.options import flag_of
from privateset.system.people import RECORD
from privateset.system.run_options import PROVENANCE, RunOptions
from privateset.system.version import VERSION, is_before

log = logging.getLogger("privateset")

_SMALLER = "Ask for fewer or smaller samples or a smaller network, or use a machine with more memory."


def spend(run: "Run", held: Records, method: Method[Any]) -> Any:
    """Take a method from the records to its `Coreset` or `Model`."""
    run.call_it(method.name)
    run.check_size(method)
    if method.screen:
        tell_of_names(held, method.screen)
    encoder = None if type(method).encode is Method.encode else method.encode
    with run.begin(held, method.flags(), method.values, method.rehearse, encoder) as private_data:
        if release := run.written():
            return release
        size = run.plan(method)
        state = run.drive(method.run, private_data, method.titles)
        result = method.finish(state, size)
        if method.screen and (dropped := method.screen.summary()):
            holder_log.warning(dropped)
        return run.deliver(method.name, result)


def _record(account: Ledger, run: str, fingerprint: str) -> None:
    try:
        account.record(run, fingerprint)
    except InputError as error:  # The release is whole and paid for.
        log.warning(f"The release is written, but the ledger did not get its fingerprint {fingerprint}. {error}")


class Run:
    """Making one checks the options and spends nothing. `budget` is the release's, and is spent `times` over.

    From `begin` on there is only the door: all that is logged, saved or returned is covered by the guarantee.
    """

    def __init__(self, command: str, eps: float, options: RunOptions, times: int = 1, pure: bool = False) -> None:
        self.team, self.command, self.budget = processes.current(), command, Budget(eps, options.delta)
        if not self.team.leads:
            options = replace(
                options,
                out=None,
                ledger=None,
                total_eps=None,
                resume=False,
                data_moved=False,
                overwrite=False,
                progress=False,
            )
        self.provenance = {name: value for name, value in options.pick(*PROVENANCE).items() if value}
        self.options, self.reading = options, replace(ReadOptions.from_flags(options), team=self.team)
        self.device = choose_device(options.device)
        if options.out is None and (options.resume or options.overwrite):
            raise InputError("resume and overwrite need out, the folder of the release.")
        if options.data_moved and not options.resume:
            raise InputError("--data-moved is for --resume. Add that, or leave it out.")
        self.folder = (
            None if options.out is None else RunFolder(resolve(options.out), options.resume, options.overwrite)
        )
        self._stopped = self.folder.check() if self.folder else None
        self._whole = Budget(eps, options.delta, pure=True) if pure else self.budgets(times)
        # The facts of the leader's stopped run. The other processes have no folder.
        self._resumed: Mapping[str, Any] = self.team.gather(self._stopped.facts if self._stopped else {})[0]
        if self.resumed_setting("--unit") == RECORD and not self.reading.unit:
            self.reading = replace(self.reading, by_record=True)
        self._location: Path | None = None
        self._account = self._open_account(RECORD if self.reading.by_record else self.reading.unit)
        self._warnings: list[str] = []
        self._units_needed = 0.0

    def resumed_setting(self, flag: str) -> Any:
        """What a stopped run had for a flag, or None. Where a default follows from the data, this one goes first."""
        return self._resumed.get("settings", {}).get(flag)

    def read(self, data: Data, reader: Callable[[Data, ReadOptions], ReadRecords] = read_any) -> ReadRecords:
        """The records, each copy once, or a refusal with all that must be settled before anything is spent."""
        self._location = location_of(data)
        if self.folder and self._stopped and not self.options.data_moved:
            self.folder.check_same_data(self._stopped, self._location)
        held = without_copies(self._as_spelt_before(reader(data, self.reading)))
        self.reading = held.options
        self._account = self._open_account(self.reading.unit or RECORD)
        self._census = Census.of(held, self.team)
        # An earlier version's run has spent already, with settings that cannot change. `verify` tells of its faults.
        if not is_before(self._resumed.get("version", VERSION), "0.3.0"):
            refuse_questions(questions(held, self._census, self._whole, self.options.records))
        return held

    def _as_spelt_before(self, held: ReadRecords) -> ReadRecords:
        """A stopped run keeps its classes' spelling and order."""
        before = self.resumed_setting("classes")
        if not isinstance(before, list) or len(held.labelling.columns) > 1:
            return held
        return held.with_classes(tuple(map(str, before)))

    def check_size(self, method: Method[Any]) -> None:
        """Tell the holder of classes that are too small for this method and budget."""
        self._units_needed = method.units_needed()
        if not self._resumed:
            check_min_units(self._census, self.options.records, method.min_units(), self.budget)
            check_signal(self._census, self._units_needed, self.budget, self.team)

    def call_it(self, method: str) -> None:
        """Name the method in the ledger, in place of the command."""
        if self._account:
            self._account = replace(self._account, notes={**self._account.notes, "method": method})

    def budgets(self, times: int) -> Budget:
        """So many budgets together. ε is multiplied as it was typed, so that three of 0.1 fit in 0.3."""
        return Budget(float(times * Decimal(repr(self.budget.epsilon))), math.fsum([self.budget.delta] * times))

    def setup(self, held: Records) -> Setup:
        """All that a method may know before it asks."""
        options, stopped = self.options, self._stopped.facts["settings"] if self._stopped else None
        given = options.seed, options.records, self.reading.unit is not None, options.progress
        return Setup(held.schema, self.budget, self.device, *given, stopped)

    def check_apart(self, path: StrPath, flag: str) -> None:
        """Refuse a file that would be sent with a release, or deleted with the unfinished run."""
        found, folder = resolve(path), self.folder
        check_outside_releases(found, flag)
        if folder and (found.is_relative_to(folder.out) or found.is_relative_to(folder.path)):
            raise InputError(f"{flag} {path} is inside the release or its checkpoints. Keep it with the data.")

    def _open_account(self, unit: str | None) -> Ledger | None:
        ledger, total = self.options.ledger, self.options.total_eps
        if ledger is None:
            if total is not None:
                raise InputError("--total-eps needs --ledger FILE, where the releases are added up.")
            return None
        self.check_apart(ledger, "--ledger")
        notes = {"method": self.command, **self.provenance}
        account = Ledger(resolve(ledger), total, self._whole, unit, notes, self._location)
        account.check(self._stopped or Journal())
        return account

    def _settings(self, held: Records, layout: tuple[int, ...], own: Mapping[str, Any]) -> dict[str, Any]:
        """All that a resumed run must leave as it was. A ledger that holds the run is its own, wherever it is now."""
        account, stopped = self._account, self._stopped
        moved = (
            stopped.facts["settings"].get("--ledger") if account and stopped and account.holds(stopped.run) else None
        )
        flags = {
            **own,
            **self.reading.journal_settings(),
            **self.options.pick("records", "seed"),
            **self.provenance,
            "eps": epsilon_to_json(self.budget.epsilon),
            "delta": self.budget.delta,
            "ledger": account and (moved or str(account.path)),
        }
        by_flag = {flag_of(name): value for name, value in flags.items()}
        return {"command": self.command} | by_flag | {"shape": layout, "classes": held.classes}

    def _rehearse(self, values: int, rehearsal: Callable[[], tuple[float, str]]) -> None:
        # A checkpoint holds two moments beside each value, and is replaced through a copy. The release comes on top.
        room = 32 * values + 2**18
        if self.folder:
            self.folder.check_room(room)
        what = f"This run, with its {in_bytes(room)} of disk space for checkpoints," if self.folder else "This run"
        # Each value has a gradient and two moments. The ballast stands for those moments and a checkpoint's copies.
        with needing_memory(what, _SMALLER, (16 if self.device.type == "cpu" else 12) * values):
            _ballast = torch.ones(5 * values, device=self.device)
            announce(*rehearsal())

    def _in_step(self, journal: Journal | None, settings: Mapping[str, Any]) -> Journal | None:
        """The leader's journal, of which the other processes keep a copy in memory."""
        journals, everyones = zip(*self.team.gather((journal, {**settings, "--ledger": None})), strict=True)
        if changed := [name for theirs in everyones for name in theirs if theirs[name] != everyones[0].get(name)]:
            raise InputError(f"The processes differ in {changed[0]}. Start each with the same command and files.")
        if self.team.leads or journals[0] is None:
            return journal
        journals[0].path = None
        return journals[0]

    def _open_door(self, held: Records, journal: Journal | None) -> PrivateData:
        return PrivateData(held, self._whole, self.device, journal, team=self.team)

    def _reserve(self, journal: Journal) -> None:
        if self._account is None:
            return
        journal.note(reserved=True)  # First, so that no reservation is ever left without a run to resume.
        try:
            spent = self._account.reserve(journal)
        except InputError:
            journal.facts["reserved"] = False
            raise
        log.info("With this release, the ledger stands at ε = %g, δ = %g.", *spent)

    @contextmanager
    def begin(
        self,
        held: Records,
        flags: Mapping[str, Any],
        values: int,
        rehearsal: Callable[[], tuple[float, str]] | None,
        encoder: Encoder | None = None,
    ) -> Iterator[PrivateData]:
        """Rehearse, encode, reserve the budget and open the door. The other arguments are as in `Method`."""
        layout = tuple((encoder(example(held.schema)) if encoder else held.x).shape[1:])
        folder, settings = self.folder, self._settings(held, layout, flags)
        self._setup = self.setup(held)
        if self._stopped:
            check_unchanged(self._stopped, settings)
        if not self.budget.private:
            log.warning(NOT_PRIVATE)
        if rehearsal:
            self._rehearse(values, rehearsal)
        if encoder:
            asked = self.team.gather(bool(self._stopped and self._stopped.exhausted))[0]
            held = encoded(held, encoder, self.options.progress, needed=not asked)
        with folder.open(settings, self._location) if folder else nullcontext() as opened:
            with needing_memory(f"Holding the records on {self.device}", "Use --device cpu."):
                self.private_data = self._open_door(held, self._in_step(opened, settings))
            journal, charges = self.private_data.journal, self.private_data.journal.charges
            try:
                self._reserve(journal)
                self._state: State = self.team.gather(folder.load() if folder else {})[0]
                yield self.private_data
            except KeyboardInterrupt as interrupt:
                if folder and journal.begun:
                    interrupt.add_note(
                        f"What was spent stays spent. To finish the run, add --resume --out {folder.out}"
                    )
                raise
            except Exception as error:
                spent = journal.charges > charges or (journal.begun and not self._stopped)
                if (
                    failure := explained(error, folder, bool(self._stopped), spent, self.device.type != "cpu")
                ) is error:
                    raise
                raise failure from error

    def written(self) -> Any:
        """The release, if the run was stopped while it cleared up after itself."""
        folder = self.folder
        found = (
            folder.out if folder and not self._state and folder.holds_release_of(self.private_data.journal) else None
        )
        if found and self._account:
            _record(self._account, self.private_data.journal.run, fingerprint_of(found))
        return open_release(path) if (path := self.team.gather(found)[0]) else None

    def measure(self, by_class: bool) -> PublicSize:
        """The noisy size, from which the release gets any warning of its own."""
        size = measure_size(self.private_data, self.budget.epsilon, self.options.records, by_class)
        self._warnings = cautions(size, len(self.private_data.classes), self._units_needed, self.budget)
        return size

    def plan(self, method: Method[Any]) -> PublicSize:
        """Measure the size, and give the rest of the budget to the method. A stopped run's journal may have both."""
        private_data, size = self.private_data, self.measure(method.by_class)
        journal, left = private_data.journal, private_data.left_of(self.budget.epsilon)
        if method.fact:
            if method.fact not in journal.facts:
                journal.note(**{method.fact: method.choose(size, left)})
            method.adopt(journal.facts[method.fact])
        if not journal.planned and (events := method.plan(size, left, self.budget.delta)):
            private_data.plan(left, self.budget.delta, events, method.adaptive)
        if journal.planned:
            classes = f" in {len(private_data.classes)} classes" * (len(private_data.classes) > 1)
            log.info(f"Plan for about {size.units:,.0f} units{classes}: {method.describe(private_data, size)}.")
        return size

    def drive(
        self,
        steps: Callable[[PrivateData, State], Iterator[str]],
        private_data: PrivateData,
        titles: Mapping[str, str],
        prefix: str = "",
    ) -> State:
        """Take a method's `run` to its end, with a bar for each phase. Its checkpoint's names get `prefix`."""
        state = under(prefix, self._state)
        with (
            closing(Progress(private_data, titles, self.options.progress)) as progress,
            closing(steps(private_data, state)) as phases,  # type: ignore[type-var]
        ):
            for phase in phases:
                if self.folder and not private_data.prepaid(phase):
                    self._state = {name: value for name, value in self._state.items() if not name.startswith(prefix)}
                    self._state |= prefixed(prefix, {name: value.detach().clone() for name, value in state.items()})
                    self.folder.save(self._state)
                progress.update(phase)
        return state

    def _shut_out_copies(self, journal: Journal) -> None:
        """Only one copy of an unfinished run may write a release."""
        try:
            if self._account:
                self._account.reserve(journal)
        except InputError as error:
            raise StoppedError(f"{error} The release was not written. Its work is kept for --resume.") from None

    def deliver(self, method: str, result: Result, stages: Stages | None = None) -> Any:
        """Make the release, whose statement by default lists all the run's stages. Write it, if there is a folder."""
        journal = self.private_data.journal
        stages = journal.ledger() if stages is None else stages
        release = release_of(method, result, self._setup, self.reading, stages, self._warnings)
        release.recipe["units"] = round(journal.facts["size"]["units"])
        if self.provenance:
            release.recipe["trail"] = self.provenance
        if journal.facts["version"] != VERSION:
            release.recipe[READ_BY] = journal.facts["version"]
        for warning in result.warnings:
            log.warning(warning)
        release.on_written = partial(_record, self._account, journal.run) if self._account else None
        if folder := self.folder:
            folder.check_again(journal)
            self._shut_out_copies(journal)
            journal.note(writing=True)
            write_release(release, folder.out, scratch=folder.path)
        return release
