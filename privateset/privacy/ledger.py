"""The `--ledger` file: what all the releases from one dataset have spent together.

A run reserves its whole (ε, δ) before its first query, and nothing ever refunds it.
"""

import datetime
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from privateset.migrations.ledgers import is_stale_without_token
from privateset.privacy.journal import Journal
from privateset.privacy.ledger_file import Entry, LedgerFile, as_typed
from privateset.privacy.stages import MIN_EPSILON, Budget, is_number
from privateset.system.errors import InputError
from privateset.system.files import write_json, writing
from privateset.system.locations import location_hashes

# The keys of an entry that `summary` gives as text.
_SUMMARY_TEXT_KEYS = ("run", "time", "method", "fingerprint", "owner", "recipient", "purpose")


@dataclass(frozen=True)
class Ledger:
    """A request to spend a budget from a ledger file.

    Attributes:
        path: The file, which the first reservation makes.
        total_epsilon: The limit that `--total-eps` asks for. The file remembers it, and it can only be lowered.
        budget: All that the run may spend.
        unit: The unit that the run protects. If the data decides it, it is None until the data has been read.
        notes: The texts to keep in the run's entry.
        location: Where the data is, if it is in files.
    """

    path: Path
    total_epsilon: float | None
    budget: Budget
    unit: str | None
    notes: Mapping[str, str] = field(default_factory=dict)
    location: Path | None = None

    def __post_init__(self) -> None:
        if not self.budget.private:
            raise InputError("--eps inf has no guarantee to add up. Give a finite --eps, or leave out --ledger.")
        limit = self.total_epsilon
        if limit is not None and not (is_number(limit) and 0 < limit < math.inf):
            raise InputError(f"--total-eps must be a finite number above 0, not {limit!r}.")

    def holds(self, run: str) -> bool:
        """Whether the run with this id has reserved its budget here."""
        return self._read().entry_of(run) is not None

    def check(self, journal: Journal) -> None:
        """Refuse now what `reserve` would refuse. This takes no lock and writes nothing."""
        self._admit(journal, self._read())

    def reserve(self, journal: Journal) -> tuple[float, float]:
        """Take the run's whole budget under a lock, for good, and return the (ε, δ) of the ledger with it.

        A run that has reserved before is not charged again. A run on disk gets a new token each time, so that no other
        copy of its journal can go on and spend the same budget twice. The token goes into the journal first, so a
        crash between the two writes does not shut out this copy.
        """
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock():
                content = self._read()
                entry = self._admit(journal, content)
                if journal.path is not None:
                    entry.token = secrets.token_hex(8)
                    journal.add_token(entry.token)
                write_json(self.path, content.to_json())
        return float(content.spent_epsilon), float(content.spent_delta)

    def record(self, run: str, fingerprint: str) -> None:
        """Tie the run's entry to the release that it wrote."""
        with writing(self.path), self._lock():
            content = LedgerFile.read(self.path)
            for entry in content.entries:
                if entry.run == run:
                    entry.fingerprint = fingerprint
            write_json(self.path, content.to_json())

    def _lock(self) -> BaseFileLock:
        return FileLock(f"{self.path}.lock")

    def _read(self) -> LedgerFile:
        if self.path.exists():
            return LedgerFile.read(self.path)
        return LedgerFile(unit=self.unit or "")

    def _admit(self, journal: Journal, content: LedgerFile) -> Entry:
        """Put this run and its total in `content`, in memory, and return the run's entry. Or refuse the run."""
        self._check_unit(content)
        self._apply_total(content)
        entry = content.entry_of(journal.run)
        if entry is None:
            self._check_affordable(content)
            entry = self._new_entry(journal.run)
            content.entries.append(entry)
        else:
            self._check_not_stale(entry, journal)
        return entry

    def _check_unit(self, content: LedgerFile) -> None:
        if self.unit is not None and content.unit.casefold() != self.unit.casefold():
            raise InputError(
                f"The ledger {self.path} protects the unit {content.unit!r}, and this run {self.unit!r}. "
                "Their budgets do not add up: use the same --unit."
            )

    def _apply_total(self, content: LedgerFile) -> None:
        if self.total_epsilon is None:
            return
        limit = content.total_epsilon
        if limit is not None and self.total_epsilon > limit:
            raise InputError(
                f"The ledger {self.path} has a total of ε = {limit:g}, which --total-eps cannot raise. "
                'Leave the flag out or, if a larger total has been agreed, edit "total_epsilon" in that file.'
            )
        content.total_epsilon = float(self.total_epsilon)

    def _check_affordable(self, content: LedgerFile) -> None:
        limit = content.total_epsilon
        spent = content.spent_epsilon
        if limit is None or spent + as_typed(self.budget.epsilon) <= as_typed(limit):
            return
        left = float(as_typed(limit) - spent)
        fix = f"Use --eps {left:g} or less." if left >= MIN_EPSILON else "No further release fits in --total-eps."
        raise InputError(
            f"The ledger {self.path} has spent ε = {float(spent):g} of its total of {limit:g}, "
            f"so it cannot pay {self.budget.epsilon:g} more. {fix}"
        )

    def _new_entry(self, run: str) -> Entry:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entry = Entry(self.budget.epsilon, self.budget.delta, run=run, time=now, notes=dict(self.notes))
        if self.location is not None:
            entry.data = location_hashes(self.location, self.path.parent, salt=run)
        return entry

    def _check_not_stale(self, entry: Entry, journal: Journal) -> None:
        """Refuse a copy of a stopped run, if the run has since gone on from another copy."""
        if entry.token is None:
            is_stale = is_stale_without_token(entry.to_json(), journal.facts)
        else:
            is_stale = entry.token not in journal.tokens
        if is_stale:
            raise InputError(
                f"The ledger {self.path} has seen this run go on, or finish, from another copy of its folder. This "
                "copy would spend the same budget again. Delete it, and use the other copy or its release."
            )


def _entry_summary(entry: Entry) -> dict[str, object]:
    stored = entry.to_json()  # A note that was edited by hand into a number is shown too.
    texts = {key: None if stored.get(key) is None else str(stored[key]) for key in _SUMMARY_TEXT_KEYS}
    return {**texts, "epsilon": entry.epsilon, "delta": entry.delta}


def summary(path: Path) -> dict[str, Any]:
    """What is spent and what is left, as the JSON that `privateset ledger` prints. A missing note is None."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the one that --ledger wrote.")
    content = LedgerFile.read(path)
    left = None
    if content.total_epsilon is not None:
        left = max(0.0, float(as_typed(content.total_epsilon) - content.spent_epsilon))
    return {
        "unit": content.unit,
        "total_epsilon": content.total_epsilon,
        "epsilon": float(content.spent_epsilon),
        "delta": float(content.spent_delta),
        "left": left,
        "releases": [_entry_summary(entry) for entry in content.entries],
    }


def is_made_from(path: Path, fingerprint: str, location: Path) -> bool | None:
    """Whether the release with this fingerprint was made from the data at `location`. None if the ledger cannot say."""
    for entry in LedgerFile.read(path).entries:
        if entry.fingerprint == fingerprint and entry.data is not None and entry.run is not None:
            hashes = location_hashes(location, path.parent, salt=entry.run)
            return any(location_hash in entry.data for location_hash in hashes)
    return None
