"""The `--ledger` file: what all releases from one dataset have spent together."""

import datetime
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from filelock import FileLock

from privateset.privacy.journal import Journal
from privateset.privacy.stages import Budget, is_number
from privateset.system.errors import InputError
from privateset.system.files import to_json, versioned_json, write_json, writing
from privateset.system.locations import location_hashes

FORMAT = 2
NOTES = ("run", "time", "method", "fingerprint", "owner", "recipient", "purpose")


def _add(values: Iterable[float]) -> Decimal:
    """Add numbers as they were typed, so that 0.1 and 0.2 fit in 0.3."""
    return sum((Decimal(repr(value)) for value in values), Decimal(0))


def _read(path: Path) -> tuple[str, float | None, list[dict[str, Any]]]:
    with versioned_json(path, FORMAT, "Restore it from a backup: a new one would forget the past.") as value:
        unit, limit, releases = value["unit"], value["total_epsilon"], value["releases"]
        if not (isinstance(unit, str) and isinstance(releases, list)):
            raise ValueError("its unit is not text, or its releases are not a list")
        to_json(value).encode()  # What could not be written back is refused now.
        amounts = [release[key] for release in releases for key in ("epsilon", "delta")]
        if not all(is_number(a) and 0 <= float(a) < float("inf") for a in [*amounts, 0 if limit is None else limit]):
            raise ValueError("an amount is not a number of at least 0")
        return unit, limit, releases


def summary(path: Path) -> dict[str, Any]:
    """The account, with what is spent and what is left. Entries that lack a note have None for it."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the one that --ledger wrote.")
    unit, limit, releases = _read(path)
    epsilon, delta = (_add(entry[key] for entry in releases) for key in ("epsilon", "delta"))
    left = None if limit is None else max(0.0, float(_add([limit]) - epsilon))
    notes = [{name: None if entry.get(name) is None else str(entry[name]) for name in NOTES} for entry in releases]
    entries = [own | {"epsilon": e["epsilon"], "delta": e["delta"]} for own, e in zip(notes, releases, strict=True)]
    found = {"unit": unit, "total_epsilon": limit, "epsilon": float(epsilon), "delta": float(delta), "left": left}
    return found | {"releases": entries}


def is_made_from(path: Path, fingerprint: str, location: Path) -> bool | None:
    """Whether the release with this fingerprint was made from the data at `location`, if the ledger knows."""
    for entry in _read(path)[2]:
        if entry.get("fingerprint") == fingerprint and isinstance(entry.get("data"), list):
            return any(known in entry["data"] for known in location_hashes(location, path.parent, str(entry["run"])))
    return None


@dataclass(frozen=True)
class Ledger:
    """A request to spend `budget` for `unit` from the ledger at `path`. The file remembers its total and `notes`.

    The `unit` is None until the data has been read, if the data decides it. `location` is where that data is.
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
        if limit is not None and not (is_number(limit) and 0 < limit < float("inf")):
            raise InputError(f"--total-eps must be a finite number above 0, not {limit!r}.")

    def _read(self) -> tuple[str, float | None, list[dict[str, Any]]]:
        return _read(self.path) if self.path.exists() else (self.unit or "", None, [])

    def holds(self, run: str) -> bool:
        return any(release.get("run") == run for release in self._read()[2])

    def with_run(self, run: str) -> dict[str, Any]:
        """The file as it would be with `run` in it, or a refusal. A run that is there already is not added again."""
        unit, limit, releases = self._read()
        if self.unit is not None and unit.casefold() != self.unit.casefold():
            raise InputError(
                f"The ledger {self.path} protects the unit {unit!r}, and this run {self.unit!r}. "
                "Their budgets do not add up: use the same --unit."
            )
        if self.total_epsilon is not None:
            if limit is not None and self.total_epsilon > limit:
                raise InputError(
                    f"The ledger {self.path} has a total of ε = {limit:g}, which --total-eps cannot raise. "
                    'Leave the flag out or, if a larger total has been agreed, edit "total_epsilon" in that file.'
                )
            limit = float(self.total_epsilon)
        if not any(release.get("run") == run for release in releases):
            spent = _add(release["epsilon"] for release in releases)
            if limit is not None and spent + _add([self.budget.epsilon]) > _add([limit]):
                left = float(_add([limit]) - spent)
                fix = f"Use --eps {left:g} or less." if left >= 0.01 else "No further release fits in --total-eps."
                raise InputError(
                    f"The ledger {self.path} has spent ε = {float(spent):g} of its total of {limit:g}, "
                    f"so it cannot pay {self.budget.epsilon:g} more. {fix}"
                )
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            entry = {"run": run, "time": now, "epsilon": self.budget.epsilon, "delta": self.budget.delta, **self.notes}
            if self.location:
                entry["data"] = location_hashes(self.location, self.path.parent, run)
            releases.append(entry)
        return {"format": FORMAT, "unit": unit, "total_epsilon": limit, "releases": releases}

    def check(self, journal: Journal) -> dict[str, Any]:
        """As `with_run`, and refuses a copy of a stopped run that has since gone on from another copy."""
        content = self.with_run(journal.run)
        entry = next(entry for entry in content["releases"] if entry.get("run") == journal.run)
        if "token" in entry:
            is_stale = entry["token"] not in journal.facts.get("tokens", ())
        else:
            is_stale = "fingerprint" in entry and not journal.facts.get("writing")
        if is_stale:
            raise InputError(
                f"The ledger {self.path} has seen this run go on, or finish, from another copy of its folder. This "
                "copy would spend the same budget again. Delete it, and use the other copy or its release."
            )
        return content

    def reserve(self, journal: Journal) -> tuple[float, float]:
        """Take the run's whole budget under a lock, for good. Returns the ledger's (ε, δ) with it.

        A run on disk also gets a new token, in its journal first, so that no other copy of that journal can go on.
        """
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"):
                content = self.check(journal)
                if journal.path:
                    entry = next(entry for entry in content["releases"] if entry.get("run") == journal.run)
                    entry["token"] = secrets.token_hex(8)
                    journal.note(tokens=[*journal.facts.get("tokens", ()), entry["token"]])
                write_json(self.path, content)
        epsilon, delta = (float(_add(entry[key] for entry in content["releases"])) for key in ("epsilon", "delta"))
        return epsilon, delta

    def record(self, run: str, fingerprint: str) -> None:
        """Tie the run's entry to the release that it wrote."""
        with writing(self.path), FileLock(f"{self.path}.lock"):
            unit, limit, releases = _read(self.path)
            releases = [
                entry | {"fingerprint": fingerprint} if entry.get("run") == run else entry for entry in releases
            ]
            write_json(self.path, {"format": FORMAT, "unit": unit, "total_epsilon": limit, "releases": releases})
