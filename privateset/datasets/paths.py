"""A dataset's files: its splits, walking its folders, what a path says, and reading no file twice."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.labels import Label, parts_of, unit_key
from privateset.datasets.options import ReadOptions
from privateset.releases.release import UNFINISHED, is_release
from privateset.system.errors import InputError, reason
from privateset.system.files import is_clutter
from privateset.system.labelling import folded
from privateset.system.patterns import first_group

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
# The name of a folder that only divides a download.
PART_FOLDER = re.compile(r"(?i)(.*[-_ ])?(part|batch|chunk|shard|fold|images)[-_ ]?\d+")


def _is_our_output(folder: Path) -> bool:
    """A release, or an unfinished one, that was written among the class folders."""
    return folder.name.endswith(UNFINISHED) or is_release(folder)


def listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the files."""
    folders, files = list[str](), list[str]()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_clutter(entry.name) and not (entry.is_dir() and _is_our_output(Path(entry.path))):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def choose_split(root: Path, options: ReadOptions, findings: Findings) -> Path:
    names = listing(root)[0]
    splits = {name: SPLITS[folded(name)] for name in names if folded(name) in SPLITS}
    others = [name for name in names if name not in splits]
    if not splits:
        return root
    if others and not options.label_pattern and not any(listing(root / name)[0] for name in splits):
        findings.notice(f"{', '.join(splits)} holds no class folders, so it was read as a class and not as a split.")
        return root
    wanted = "test" if options.test else "train"
    found = [name for name, split in splits.items() if split == wanted]
    if others and len(splits) == 1:
        raise InputError(
            f"{root} has {next(iter(splits))}/ beside {', '.join(others[:5])}, so it may be a split or a class. "
            "Give the folder whose subfolders are all classes, or list the images in a CSV of path and label."
        )
    if len(found) != 1:
        raise InputError(
            f"{root} has the splits {', '.join(splits)}, and needs exactly one named {wanted}. "
            "Give the path of the split that you mean."
        )
    rest = [name for name in names if name != found[0]]
    findings.notice(f"Only {found[0]}/ was read, and not {', '.join(rest[:10])}.", len(rest))
    return root / found[0]


def walk(root: Path, findings: Findings, below: str = "", seen: set[Path] | None = None) -> Iterator[str]:
    """Every file under `root`, as its path from there with / between the names."""
    folder, seen = root / below, set() if seen is None else seen
    try:
        if folder.resolve() in seen:
            # Of two ways to one folder, the order of their names must not choose the class and the person.
            loop = any(folder.resolve() == (root / above).resolve() for above in Path(below).parents)
            raise BadRecordError("A link leads to a folder that is read another way too. Remove the link.", loop)
        seen.add(folder.resolve())
        folders, files = listing(folder)
    except (OSError, BadRecordError) as error:
        cause = f"The folder cannot be listed: {reason(error)}. Allow reading it."
        findings.bad_record(error if isinstance(error, BadRecordError) else BadRecordError(cause), below[:-1])
        return
    findings.notice("{count} folders are empty.", not folders and not files)
    yield from (below + name for name in files)
    for name in folders:
        yield from walk(root, findings, f"{below}{name}/", seen)


def matched(pattern: str, flag: str, paths: Sequence[str]) -> str:
    """The first group, in the first of a file's `paths` that has it."""
    for path in paths:
        if found := first_group(flag, pattern, path):
            return found
    raise BadRecordError(f"{flag} finds nothing in the path. Widen the pattern, or rename the file.")


class Listed:
    """The files that have been met so far, under any name."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        self._options, self._findings = options, findings
        self._claims: dict[int, tuple[frozenset[str], str, str]] = {}
        self._names: dict[Label, frozenset[str]] = {}

    def is_new(self, file: str, label: Label, unit: str | None, place: str) -> bool:
        """A repeat is the same record if it agrees with the first. Otherwise their order would choose."""
        try:
            status = os.stat(file)
        except OSError:
            status = None
        if status is None or not stat.S_ISREG(status.st_mode):
            raise BadRecordError("It is a broken link or not a regular file. Replace it.")
        if label not in self._names:
            self._names[label] = frozenset(map(folded, parts_of(label, self._options)))
        claim = self._names[label], unit_key(unit) if unit else "", place
        first = self._claims.setdefault(status.st_dev << 128 | status.st_ino, claim) if status.st_ino else claim
        if first[:2] != claim[:2]:
            cause = "A file is listed or linked twice, with another label or unit. Keep one of the two."
            self._findings.refuse(cause, f"{first[2]} and {place}")
        elif first is not claim:
            self._findings.notice("{count} rows or links repeat a file with its label and unit. It was read once.")
        return first is claim
