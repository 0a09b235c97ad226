"""A dataset's files: walking its folders, what a path says, and reading no file twice."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from privateset.datasets.convert.labels import Label, class_key, parts_of
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.units import unit_key
from privateset.releases.release import UNFINISHED, is_release
from privateset.system.errors import reason
from privateset.system.files import is_clutter
from privateset.system.patterns import first_group


@dataclass(frozen=True)
class Listing:
    """The sorted names in a folder."""

    folders: list[str]
    files: list[str]


def listing(folder: Path) -> Listing:
    """What is in a folder, without a system's own files and without the releases that were written there."""
    folders = []
    files = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if not entry.is_dir():
                files.append(entry.name)
            elif not (entry.name.endswith(UNFINISHED) or is_release(Path(entry.path))):
                folders.append(entry.name)
    return Listing(sorted(folders), sorted(files))


def _listing_once(root: Path, below: str, seen: set[Path]) -> Listing:
    try:
        folder = (root / below).resolve()
        if folder in seen:
            # Of two ways to one folder, the order of their names must not choose the class and the person.
            is_loop = any(folder == (root / above).resolve() for above in Path(below).parents)
            raise BadRecordError("A link leads to a folder that is read another way too. Remove the link.", is_loop)
        seen.add(folder)
        return listing(root / below)
    except OSError as error:
        raise BadRecordError(f"The folder cannot be listed: {reason(error)}. Allow reading it.") from None


def walk(root: Path, findings: Findings) -> Iterator[str]:
    """Every file under `root`, as its path from there with / between the names."""
    seen: set[Path] = set()
    waiting = [""]
    while waiting:
        below = waiting.pop()
        with findings.record(below.removesuffix("/")):
            names = _listing_once(root, below, seen)
            if not names.folders and not names.files:
                findings.notice("{count} folders are empty.")
            yield from (below + name for name in names.files)
            waiting += [f"{below}{name}/" for name in reversed(names.folders)]


def matched(flag: str, pattern: str, paths: Sequence[str]) -> str:
    """The pattern's first group, in the first of a file's `paths` that has it."""
    for path in paths:
        group = first_group(flag, pattern, path)
        if group:
            return group
    raise BadRecordError(f"{flag} finds nothing in the path. Widen the pattern, or rename the file.")


def status_of_regular(file: str) -> os.stat_result:
    """Anything but a regular file is a bad record. Opening a pipe would wait for ever."""
    with suppress(OSError):
        status = os.stat(file)
        if stat.S_ISREG(status.st_mode):
            return status
    raise BadRecordError("It is a broken link or not a regular file. Replace it.")


@dataclass(frozen=True)
class _Claim:
    """What one row or link says of a file."""

    classes: frozenset[str]
    unit: str
    place: str = field(compare=False)


class SeenFiles:
    """The files that have been met so far, under any name."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        self._options = options
        self._findings = findings
        self._claims: dict[tuple[int, int], _Claim] = {}
        self._classes: dict[Label, frozenset[str]] = {}

    def is_new(self, file: str, label: Label, unit: str | None, place: str) -> bool:
        """A repeat is the same record if it agrees with the first. Otherwise it is refused, as order would choose."""
        status = status_of_regular(file)
        if not status.st_ino:  # Some file systems do not number their files.
            return True
        if label not in self._classes:
            self._classes[label] = frozenset(map(class_key, parts_of(label, self._options)))
        claim = _Claim(self._classes[label], unit_key(unit) if unit else "", place)
        first = self._claims.setdefault((status.st_dev, status.st_ino), claim)
        if first != claim:
            cause = "A file is listed or linked twice, with another label or unit. Keep one of the two."
            self._findings.refuse(cause, f"{first.place} and {place}")
        elif first is not claim:
            self._findings.notice("{count} rows or links repeat a file with its label and unit. It was read once.")
        return first is claim
