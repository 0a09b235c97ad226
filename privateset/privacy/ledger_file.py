"""The content of a `--ledger` file. docs/reference.md gives its keys.

People edit this file by hand, so whatever it holds that has no field here is kept, and is written back as it was.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from privateset.migrations.ledgers import FORMAT, upgrade_ledger
from privateset.privacy.stages import is_amount
from privateset.system.files import check_can_be_written, versioned_json

# The keys of an entry whose values are free text.
_NOTE_KEYS = ("method", "owner", "recipient", "purpose")
# The keys of the file that have fields in `LedgerFile`.
_FILE_KEYS = ("format", "unit", "total_epsilon", "releases")


def as_typed(amount: float) -> Decimal:
    """An amount as its user typed it. Sums of these are exact, so 0.1 and 0.2 fit in 0.3."""
    return Decimal(repr(amount))


def _exact_sum(amounts: Iterable[float]) -> Decimal:
    return sum(map(as_typed, amounts), Decimal(0))


def _checked_amount(value: float) -> float:
    if not is_amount(value):
        raise ValueError("an amount is not a number of at least 0")
    return value


def _take_text(stored: dict[str, Any], key: str) -> str | None:
    """Remove and return a value that is text. A value of any other type is left where it is."""
    if isinstance(stored.get(key), str):
        return stored.pop(key)
    return None


@dataclass
class Entry:
    """One run that has reserved its budget. Only the amounts are required.

    Attributes:
        epsilon: The ε that the run reserved.
        delta: The δ that the run reserved.
        run: The id of the run's journal.
        time: When the budget was reserved, in ISO 8601.
        notes: The method, and the release's owner, recipient and purpose, as far as they are known.
        data: Hashes of the path of the data. They say nothing of its content.
        token: The token of the one copy of the run that may go on. A run that is not on disk has none.
        fingerprint: The fingerprint of the release, once it is written.
        other_keys: Whatever else the stored entry holds.
    """

    epsilon: float
    delta: float
    run: str | None = None
    time: str | None = None
    notes: dict[str, str] = field(default_factory=dict)
    data: list[str] | None = None
    token: str | None = None
    fingerprint: str | None = None
    other_keys: dict[str, object] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Entry":
        unread = {**stored}
        entry = cls(
            epsilon=_checked_amount(unread.pop("epsilon")),
            delta=_checked_amount(unread.pop("delta")),
            run=_take_text(unread, "run"),
            time=_take_text(unread, "time"),
            token=_take_text(unread, "token"),
            fingerprint=_take_text(unread, "fingerprint"),
        )
        if "token" in unread:  # To overlook it would let a second copy of the run go on.
            raise ValueError("a token is not text")
        for key in _NOTE_KEYS:
            text = _take_text(unread, key)
            if text is not None:
                entry.notes[key] = text
        if isinstance(unread.get("data"), list):
            entry.data = unread.pop("data")
        entry.other_keys = unread
        return entry

    def to_json(self) -> dict[str, object]:
        fields = {
            "run": self.run,
            "time": self.time,
            "epsilon": self.epsilon,
            "delta": self.delta,
            **self.notes,
            "data": self.data,
            "token": self.token,
            "fingerprint": self.fingerprint,
        }
        stored: dict[str, object] = {key: value for key, value in fields.items() if value is not None}
        for key, value in self.other_keys.items():
            stored.setdefault(key, value)
        return stored


@dataclass
class LedgerFile:
    """All that has been reserved from one dataset.

    Attributes:
        unit: The unit that every entry protects. The budgets of different units do not add up.
        total_epsilon: The most that the entries' ε may add up to, or None for no limit.
        entries: The runs, oldest first. The file calls them `releases`.
        other_keys: Whatever else the file holds.
    """

    unit: str
    total_epsilon: float | None = None
    entries: list[Entry] = field(default_factory=list)
    other_keys: dict[str, object] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "LedgerFile":
        """Read a ledger. One that is damaged is refused, and is never taken for empty."""
        fix = "Restore it from a backup: a new one would forget the past."
        with versioned_json(path, FORMAT, fix) as stored:
            check_can_be_written(stored)
            return cls._from_json(upgrade_ledger(stored))

    @classmethod
    def _from_json(cls, stored: Mapping[str, Any]) -> "LedgerFile":
        unit = stored["unit"]
        total_epsilon = stored["total_epsilon"]
        releases = stored["releases"]
        if not (isinstance(unit, str) and isinstance(releases, list)):
            raise ValueError("its unit is not text, or its releases are not a list")
        return cls(
            unit=unit,
            total_epsilon=None if total_epsilon is None else _checked_amount(total_epsilon),
            entries=[Entry.from_json(release) for release in releases],
            other_keys={key: value for key, value in stored.items() if key not in _FILE_KEYS},
        )

    def to_json(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "unit": self.unit,
            "total_epsilon": self.total_epsilon,
            "releases": [entry.to_json() for entry in self.entries],
            **self.other_keys,
        }

    @property
    def spent_epsilon(self) -> Decimal:
        return _exact_sum(entry.epsilon for entry in self.entries)

    @property
    def spent_delta(self) -> Decimal:
        return _exact_sum(entry.delta for entry in self.entries)

    def entry_of(self, run: str) -> Entry | None:
        """The entry of the run with this id, if it has reserved its budget."""
        return next((entry for entry in self.entries if entry.run == run), None)
