"""The first phase of every command that spends: all that is checked before the budget is reserved.

`Run.begin` ends this phase, and gives the `Spending` that carries out the rest.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import torch

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any
from privateset.datasets.records.identity import without_copies
from privateset.datasets.result import ReadRecords, refuse_questions
from privateset.jobs.admission import Census, check_min_units, check_signal, questions
from privateset.jobs.checkpoint import Checkpoint, RunFolder, check_unchanged
from privateset.jobs.encoding import encoded, row_shape
from privateset.jobs.failures import explaining_failures
from privateset.jobs.spending import Spending
from privateset.methods.method import Estimate, Settings, Setup
from privateset.methods.signal import UnitsNeeded
from privateset.migrations.runs import predates_questions
from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Ledger
from privateset.privacy.private_data import PrivateData
from privateset.privacy.records import Encoder, Records
from privateset.privacy.stages import Budget, epsilon_to_json
from privateset.privacy.statement import NOT_PRIVATE
from privateset.releases.release import check_outside_releases
from privateset.system import processes
from privateset.system.bar import announce
from privateset.system.devices import choose_device
from privateset.system.errors import InputError
from privateset.system.files import StrPath, resolve
from privateset.system.locations import location_of
from privateset.system.memory import in_bytes, needing_memory
from privateset.system.options import flag_of
from privateset.system.people import RECORD
from privateset.system.run_options import PROVENANCE, RunOptions

# In bytes. A checkpoint holds two moments beside each value, and is replaced through a copy. The release comes on top.
DISK_PER_VALUE = 32
DISK_FOR_METADATA = 2**18
# In memory, each value has a gradient and two moments. On a GPU, the machine's own memory holds three copies of it.
CPU_MEMORY_PER_VALUE = 16
GPU_MEMORY_PER_VALUE = 12
BALLAST_PER_VALUE = 5  # In floats. During a rehearsal, they stand for the moments and for a checkpoint's copies.

Reader = Callable[[Data, ReadOptions], ReadRecords]

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class Work:
    """What a run is about to do with the records.

    Attributes:
        name: Names the work in the ledger.
        flags: Its own options that a resumed run must leave as they were.
        learnt_values: As in `Method`.
        rehearse: Tries the work on invented records, and times it.
        encoder: As in `Method`.
    """

    name: str
    flags: Settings = field(default_factory=dict)
    learnt_values: int = 0
    rehearse: Callable[[], Estimate] | None = None
    encoder: Encoder | None = None


def multiplied(budget: Budget, times: int) -> Budget:
    """So many budgets together. ε is multiplied as it was typed, so that three of 0.1 fit in 0.3."""
    return Budget(float(times * Decimal(repr(budget.epsilon))), math.fsum([budget.delta] * times))


def _as_follower(options: RunOptions) -> RunOptions:
    """The options of a process that is not the leader, and so writes and shows nothing."""
    return replace(
        options, out=None, ledger=None, total_eps=None, resume=False, data_moved=False, overwrite=False, progress=False
    )


def _folder_for(options: RunOptions) -> RunFolder | None:
    if options.out is None and (options.resume or options.overwrite):
        raise InputError("resume and overwrite need out, the folder of the release.")
    if options.data_moved and not options.resume:
        raise InputError("--data-moved is for --resume. Add that, or leave it out.")
    if options.out is None:
        return None
    return RunFolder(resolve(options.out), options.resume, options.overwrite)


class Run:
    """Building a run checks its options, its output folder and its ledger. Nothing is spent before `begin`.

    `budget` is the release's. The run spends it `times` over, and without its δ if it is `pure`.
    """

    def __init__(self, command: str, eps: float, options: RunOptions, times: int = 1, pure: bool = False) -> None:
        self.command = command
        self.team = processes.current()
        self.budget = Budget(eps, options.delta)
        self.whole_budget = Budget(eps, options.delta, pure=True) if pure else multiplied(self.budget, times)
        self.options = options if self.team.leads else _as_follower(options)
        self._provenance = {name: value for name, value in options.pick(*PROVENANCE).items() if value}
        reading = replace(ReadOptions.from_flags(options), team=self.team)
        self.device = choose_device(options.device)

        # Only the leader has a folder, and so a stopped run's journal. It tells the other processes the facts.
        self.folder = _folder_for(self.options)
        self._stopped = self.folder.check() if self.folder else None
        self._stopped_facts: Mapping[str, Any] = self.team.gather(self._stopped.facts if self._stopped else {})[0]
        if self.stopped_setting("--unit") == RECORD and not reading.unit:
            reading = replace(reading, by_record=True)
        self._reading = reading
        self._ledger = self._requested_ledger()
        self._check_ledger()

    def stopped_setting(self, flag: str) -> Any:
        """The JSON value that the stopped run had for a flag, or None. It overrules a default that the data decides."""
        return self._stopped_facts.get("settings", {}).get(flag)

    def check_apart(self, path: StrPath, flag: str) -> None:
        """Refuse a file that would be sent with a release, or deleted with the unfinished run."""
        resolved = resolve(path)
        check_outside_releases(resolved, flag)
        if self.folder and (resolved.is_relative_to(self.folder.out) or resolved.is_relative_to(self.folder.path)):
            raise InputError(f"{flag} {path} is inside the release or its checkpoints. Keep it with the data.")

    def read(self, data: Data, reader: Reader = read_any, keep_copies: bool = False) -> ReadRecords:
        """The records, with each copy once, or a refusal that lists all that must be settled before any spending."""
        location = location_of(data)
        if self.folder and self._stopped and not self.options.data_moved:
            self.folder.check_same_data(self._stopped, location)
        records = reader(data, self._reading)
        stopped_classes = self.stopped_setting("classes")
        if isinstance(stopped_classes, list) and len(records.labelling.columns) <= 1:
            records = records.with_classes(tuple(map(str, stopped_classes)))  # Their spelling and order stay.
        if not keep_copies:
            records = without_copies(records)

        if self._ledger:  # The data may have decided the unit.
            self._ledger = replace(self._ledger, unit=records.options.unit or RECORD, location=location)
            self._check_ledger()
        if not (self._stopped_facts and predates_questions(self._stopped_facts)):
            census = Census.of(records, self.team)
            refuse_questions(questions(records, census, self.whole_budget, self.options.records))
        return records

    def setup(self, records: ReadRecords, teacher_only: bool = False) -> Setup:
        """All that a method may know before it asks a query."""
        return Setup(
            schema=records.schema,
            budget=self.budget,
            device=self.device,
            seed=self.options.seed,
            declared_units=self.options.records,
            has_people=records.options.unit is not None,
            progress=self.options.progress,
            team=self.team,
            is_resumed=bool(self._stopped_facts),
            pooling=self.stopped_setting("--pooling"),
            hides_shares=self.options.hide_shares,
            teacher_only=teacher_only,
        )

    def check_size(self, records: Records, needed: UnitsNeeded) -> None:
        """Refuse too few units, and tell the holder of small classes. A resumed run has been through this already."""
        if self._stopped_facts:
            return
        census = Census.of(records, self.team)
        check_min_units(census, self.options.records, needed.in_all, self.budget)
        check_signal(census, needed.per_class, self.budget, self.team)

    @contextmanager
    def begin(self, work: Work, records: ReadRecords, data: Data) -> Iterator[Spending]:
        """Rehearse the work, encode the records, reserve the budget, and put the records in a `PrivateData`.

        `records` are what `read` gave for `data`. From here on they are seen only through queries, so all that is
        logged, saved or returned is covered by the guarantee.
        """
        location = location_of(data)
        ledger = self._ledger
        if ledger:
            ledger = replace(ledger, notes={"method": work.name, **self._provenance})
        settings = self._settings(work, records, ledger)
        if self._stopped:
            check_unchanged(self._stopped, settings)
        if not self.budget.private:
            _log.warning(NOT_PRIVATE)
        self.rehearse(work)
        rows = self._encoded(records, work.encoder)

        with self.folder.open(settings, location) if self.folder else nullcontext() as own_journal:
            with needing_memory(f"Holding the records on {self.device}", "Use --device cpu."):
                private_data = self.protect(rows, self._shared_journal(own_journal, settings))
            journal = private_data.journal
            with explaining_failures(journal, self.folder, self._stopped is not None, self.device):
                private_data.check_journal()
                self._reserve(ledger, journal)
                saved = self.team.gather(self.folder.load(journal) if self.folder else {})[0]
                yield Spending(
                    private_data=private_data,
                    budget=self.budget,
                    options=self.options,
                    reading=records.options,
                    provenance=self._provenance,
                    folder=self.folder,
                    ledger=ledger,
                    checkpoint=Checkpoint(self.folder, saved),
                )

    def rehearse(self, work: Work) -> None:
        """Refuse work that would not fit on the disk or in memory, and say how long it will take."""
        if work.rehearse is None:
            return
        what = "This run"
        if self.folder:
            disk = DISK_PER_VALUE * work.learnt_values + DISK_FOR_METADATA
            self.folder.check_room(disk)
            what = f"This run, with its {in_bytes(disk)} of disk space for checkpoints,"
        memory_per_value = CPU_MEMORY_PER_VALUE if self.device.type == "cpu" else GPU_MEMORY_PER_VALUE
        fix = "Ask for fewer or smaller samples or a smaller network, or use a machine with more memory."
        with needing_memory(what, fix, memory_per_value * work.learnt_values):
            ballast = torch.ones(BALLAST_PER_VALUE * work.learnt_values, device=self.device)
            estimate = work.rehearse()
            del ballast
        announce(estimate.seconds, estimate.work)

    def protect(self, records: Records, journal: Journal | None) -> PrivateData:
        """Put the encoded records where only queries can reach them."""
        return PrivateData(records, self.whole_budget, self.device, journal, team=self.team)

    def _requested_ledger(self) -> Ledger | None:
        """The ledger that the options name. Its unit is None if the data may yet decide that."""
        path = self.options.ledger
        if path is None:
            if self.options.total_eps is not None:
                raise InputError("--total-eps needs --ledger FILE, where the releases are added up.")
            return None
        self.check_apart(path, "--ledger")
        unit = self._reading.unit
        if self._reading.by_record:
            unit = None if self._reading.slices else RECORD
        return Ledger(resolve(path), self.options.total_eps, self.whole_budget, unit)

    def _check_ledger(self) -> None:
        """Refuse early what the ledger would refuse. `_reserve` has the last word, under the ledger's lock."""
        if self._ledger:
            self._ledger.check(self._stopped or Journal())

    def _ledger_setting(self, ledger: Ledger | None) -> str | None:
        """A ledger that holds the stopped run is that run's own, wherever it has been moved to."""
        if ledger is None:
            return None
        if self._stopped and ledger.holds(self._stopped.run):
            return self.stopped_setting("--ledger") or str(ledger.path)
        return str(ledger.path)

    def _settings(self, work: Work, records: ReadRecords, ledger: Ledger | None) -> dict[str, Any]:
        """All that a resumed run must leave as it was, as the journal keeps it."""
        options = {
            **work.flags,
            **records.options.journal_settings(),
            **self.options.pick("records", "seed", "hide_shares"),
            **self._provenance,
            "eps": epsilon_to_json(self.budget.epsilon),
            "delta": self.budget.delta,
            "ledger": self._ledger_setting(ledger),
        }
        return {
            "command": self.command,
            **{flag_of(name): value for name, value in options.items()},
            "shape": row_shape(records, work.encoder),
            "classes": records.classes,
        }

    def _encoded(self, records: Records, encoder: Encoder | None) -> Records:
        if encoder is None:
            return records
        has_asked_everything = self.team.gather(bool(self._stopped and self._stopped.exhausted))[0]
        return encoded(records, encoder, self.options.progress, rows_are_needed=not has_asked_everything)

    def _shared_journal(self, own_journal: Journal | None, settings: Settings) -> Journal | None:
        """The leader's journal, of which the other processes keep a copy in memory. All must have the same settings."""
        comparable = {**settings, "--ledger": None}  # Only the leader has a ledger.
        by_process = self.team.gather((own_journal, comparable))
        leaders_journal, leaders_settings = by_process[0]
        for _, their_settings in by_process:
            for name, value in their_settings.items():
                if value != leaders_settings.get(name):
                    raise InputError(f"The processes differ in {name}. Start each with the same command and files.")
        if self.team.leads or leaders_journal is None:
            return own_journal
        leaders_journal.path = None
        return leaders_journal

    def _reserve(self, ledger: Ledger | None, journal: Journal) -> None:
        """Take the run's whole budget from the ledger, for good."""
        if ledger is None:
            return
        journal.note(reserved=True)  # This comes first, so that no reservation is ever left without a run to resume.
        try:
            epsilon, delta = ledger.reserve(journal)
        except InputError:
            journal.facts["reserved"] = False
            raise
        _log.info(f"With this release, the ledger stands at ε = {epsilon:g}, δ = {delta:g}.")
