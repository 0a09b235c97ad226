"""The one skeleton of every command that spends: its checks, the ledger, the unfinished run and the release."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import torch

from privateset.datasets.options import ReadOptions
from privateset.jobs.checkpoint import RunFolder, check_unchanged
from privateset.jobs.encoding import encoded
from privateset.jobs.failures import explained
from privateset.jobs.papers import release_of
from privateset.jobs.progress import Progress
from privateset.methods.matching.recipes import cautions
from privateset.methods.method import Method, Result, Setup, example
from privateset.methods.state import State, prefixed, under
from privateset.privacy.account import Account
from privateset.privacy.door import PrivateData
from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Budget, Ledger, epsilon_to_json
from privateset.privacy.records import Encoder, Records
from privateset.privacy.size import Size, measure_size
from privateset.privacy.statement import NOT_PRIVATE, RECORD
from privateset.releases.model import open_release
from privateset.releases.release import check_outside_releases, fingerprint_of, write_release
from privateset.system import processes
from privateset.system.bar import announce
from privateset.system.devices import choose_device
from privateset.system.errors import InputError
from privateset.system.files import StrPath, resolve
from privateset.system.labelling import TEXT
from privateset.system.memory import in_bytes, needing_memory
from privateset.system.options import TRAIL, RunOptions, flag_of

log = logging.getLogger("privateset")

_SMALLER = "Ask for fewer or smaller samples or a smaller network, or use a machine with more memory."


def spend(run: "Run", held: Records, method: Method[Any]) -> Any:
    """Take a method from the records to its `Coreset` or `Model`."""
    run.call_it(method.name)
    encoder, run.pretrained = None if type(method).encode is Method.encode else method.encode, method.pretrained
    with run.begin(held, method.flags(), method.values, method.rehearse, encoder) as door:
        if release := run.written():
            return release
        size = run.plan(method)
        state = run.drive(method.run, door, method.titles)
        return run.deliver(method.name, method.finish(state, size))


def _record(account: Account, run: str, fingerprint: str) -> None:
    try:
        account.record(run, fingerprint)
    except InputError as error:  # The release is whole and paid for.
        log.warning(f"The release is written, but the ledger did not get its fingerprint {fingerprint}. {error}")


class Run:
    """Making one checks the options and spends nothing. `budget` is the release's, and is spent `times` over.

    From `begin` on there is only the door: all that is logged, saved or returned is covered by the guarantee.
    """

    pretrained = False  # As in `Method`.

    def __init__(self, command: str, eps: float, options: RunOptions, times: int = 1, pure: bool = False) -> None:
        self.team, self.command, self.budget = processes.current(), command, Budget(eps, options.delta)
        if not self.team.leads:
            options = replace(
                options, out=None, ledger=None, total_eps=None, resume=False, overwrite=False, progress=False
            )
        self.trail = {name: value for name, value in options.pick(*TRAIL).items() if value}
        self.options, self.reading = options, replace(ReadOptions.of(options), team=self.team)
        self.device = choose_device(options.device)
        if options.out is None and (options.resume or options.overwrite):
            raise InputError("resume and overwrite need out, the folder of the release.")
        self.folder = (
            None if options.out is None else RunFolder(resolve(options.out), options.resume, options.overwrite)
        )
        self._stopped = self.folder.check() if self.folder else None
        self._whole = Budget(eps, options.delta, pure=True) if pure else self.budgets(times)
        self._account, self._warnings = self._open_account(), list[str]()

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

    def _open_account(self) -> Account | None:
        ledger, total = self.options.ledger, self.options.total_eps
        if ledger is None:
            if total is not None:
                raise InputError("--total-eps needs --ledger FILE, where the releases are added up.")
            return None
        self.check_apart(ledger, "--ledger")
        account = Account(
            resolve(ledger), total, self._whole, self.reading.unit or RECORD, {"method": self.command, **self.trail}
        )
        account.with_run(self._stopped.run if self._stopped else "")
        return account

    def _settings(self, held: Records, layout: tuple[int, ...], own: Mapping[str, Any]) -> dict[str, Any]:
        """All that a resumed run must leave as it was. A ledger that holds the run is its own, wherever it is now."""
        account, stopped = self._account, self._stopped
        moved = (
            stopped.facts["settings"].get("--ledger") if account and stopped and account.holds(stopped.run) else None
        )
        flags = {
            **own,
            **self.reading.preprocessing(),
            **self.options.pick("records", "seed", "text_column", "skip_bad", "unit_pattern", "label_pattern"),
            **self.options.pick("image_column", "uncertain", "label_separator"),
            "labels": "several" if held.schema.several else None,
            **self.trail,
            "eps": epsilon_to_json(self.budget.epsilon),
            "delta": self.budget.delta,
            "unit": self.reading.unit or RECORD,
            "label_column": ",".join(self.reading.label_columns) or None,
            "ledger": account and (moved or str(account.path)),
        }
        by_flag = {flag_of(name): value for name, value in flags.items()}
        return {"command": self.command} | by_flag | {"shape": layout, "classes": held.classes}

    def _cautions(self, size: Size) -> list[str]:
        schema = self._setup.schema
        return cautions(
            size, len(schema.classes), self.budget.epsilon, self.budget.delta, schema.kind == TEXT, self.pretrained
        )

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
            spent = self._account.reserve(journal.run)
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
        folder, settings, declared = self.folder, self._settings(held, layout, flags), self.options.records
        self._setup = self.setup(held)
        if self._stopped:
            check_unchanged(self._stopped, settings)
        self._warned = self._cautions(Size(declared)) if declared else []
        for caution in self._warned if self.budget.private else [NOT_PRIVATE]:
            log.warning(caution)
        if rehearsal:
            self._rehearse(values, rehearsal)
        if encoder:
            asked = self.team.gather(bool(self._stopped and self._stopped.exhausted))[0]
            held = encoded(held, encoder, self.options.progress, needed=not asked)
        with folder.open(settings) if folder else nullcontext() as opened:
            with needing_memory(f"Holding the records on {self.device}", "Use --device cpu."):
                self.door = self._open_door(held, self._in_step(opened, settings))
            journal, charges = self.door.journal, self.door.journal.charges
            try:
                self._reserve(journal)
                self._state: State = self.team.gather(folder.load() if folder else {})[0]
                yield self.door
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
        found = folder.out if folder and not self._state and folder.holds_release_of(self.door.journal) else None
        if found and self._account:
            _record(self._account, self.door.journal.run, fingerprint_of(found))
        return open_release(path) if (path := self.team.gather(found)[0]) else None

    def measure(self, by_class: bool) -> Size:
        """The noisy size, with the warnings about it, unless the declared size gave some."""
        size = measure_size(self.door, self.budget.epsilon, self.options.records, by_class)
        self._warnings = self._cautions(size)
        for caution in () if self._warned else self._warnings:
            log.warning(caution)
        return size

    def plan(self, method: Method[Any]) -> Size:
        """Measure the size, and give the rest of the budget to the method. A stopped run's journal may have both."""
        door, size = self.door, self.measure(method.by_class)
        journal, left = door.journal, door.left_of(self.budget.epsilon)
        if method.fact:
            if method.fact not in journal.facts:
                journal.note(**{method.fact: method.choose(size, left)})
            method.adopt(journal.facts[method.fact])
        if not journal.planned and (events := method.plan(size, left, self.budget.delta)):
            door.plan(left, self.budget.delta, events, method.adaptive)
        if journal.planned:
            classes = f" in {len(door.classes)} classes" * (len(door.classes) > 1)
            log.info(f"Plan for about {size.units:,.0f} units{classes}: {method.describe(door, size)}.")
        return size

    def drive(
        self,
        steps: Callable[[PrivateData, State], Iterator[str]],
        door: PrivateData,
        titles: Mapping[str, str],
        prefix: str = "",
    ) -> State:
        """Take a method's `run` to its end, with a bar for each phase. Its checkpoint's names get `prefix`."""
        state = under(prefix, self._state)
        with closing(Progress(door, titles, self.options.progress)) as progress, closing(steps(door, state)) as phases:  # type: ignore[type-var]
            for phase in phases:
                if self.folder and not door.prepaid(phase):
                    self._state = {name: value for name, value in self._state.items() if not name.startswith(prefix)}
                    self._state |= prefixed(prefix, {name: value.detach().clone() for name, value in state.items()})
                    self.folder.save(self._state)
                progress.update(phase)
        return state

    def deliver(self, method: str, result: Result, stages: Ledger | None = None) -> Any:
        """Make the release, whose statement by default lists all the run's stages. Write it, if there is a folder."""
        journal = self.door.journal
        stages = journal.ledger() if stages is None else stages
        release = release_of(method, result, self._setup, self.reading, stages, self._warnings)
        release.recipe |= {"trail": self.trail} if self.trail else {}
        release._on_written = partial(_record, self._account, journal.run) if self._account else None
        if folder := self.folder:
            folder.check_again(journal)
            journal.note(writing=True)
            write_release(release, folder.out, scratch=folder.path)
        return release
