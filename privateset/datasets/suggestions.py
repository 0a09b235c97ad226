"""Guesses from the user's files. They suggest flags and may lead to a refusal, and never change a record."""

import re
import shlex
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from privateset.datasets.findings import Findings
from privateset.datasets.grids import NotText
from privateset.datasets.images import EXTENSIONS
from privateset.datasets.locating import Locator
from privateset.datasets.paths import listing
from privateset.datasets.people import MIN_GROUPS, Sign, sign_in_columns, sign_in_paths
from privateset.datasets.tables import first_rows, grids_of, is_table
from privateset.system.errors import InputError
from privateset.system.labelling import folded
from privateset.system.people import PERSON, NameKind, kind_of_name

_MAX_NAMES = 5000
_LABELS = (r"^([A-Za-z]+)[-_. \d]", r"^(.+)[-_. ]\d+\.\w+$", r"[-_]([A-Za-z]+)\.\w+$")
_LABEL_WORDS = re.compile(r"label|class|categor|target|diagnos|finding|intent|topic|sentiment|^dx$")
_MARKS = {"", "0", "1", "-1", "0.0", "1.0", "-1.0"}


def flag(name: str, value: str) -> str:
    return f"{name} {shlex.quote(value)}"


def _groups(pattern: str, names: Sequence[str]) -> Counter[str]:
    return Counter(match[1] for name in names if (match := re.search(pattern, name)))


def label_pattern(names: Sequence[str]) -> str:
    some = names[:: len(names) // _MAX_NAMES + 1]
    for pattern in _LABELS:
        groups = _groups(pattern, some)
        if groups.total() >= 0.9 * len(some) and 2 <= len(groups) <= len(some) / 5:
            return flag("--label-pattern", pattern)
    return "--label-pattern REGEX"


def unit_pattern(paths: Sequence[str]) -> str:
    """For paths that `--unit folder` does not fit."""
    sign = sign_in_paths(paths[:_MAX_NAMES], [""] * len(paths[:_MAX_NAMES]))
    if sign and sign.name == PERSON:
        return sign.flag
    return r"--unit-pattern '(patient\d+)'"


def are_files(cells: Sequence[str], locate: Locator) -> bool:
    """Whether most cells are images, their files' names, or ids of such files."""

    def is_file(cell: str) -> bool:
        if isinstance(cell, NotText):
            return isinstance(cell.value, bytes) or (isinstance(cell.value, dict) and "bytes" in cell.value)
        return cell.lower().endswith(EXTENSIONS) and cell.count(" ") < 3

    if 2 * sum(map(is_file, cells)) > len(cells):
        return True
    # Only what looks like ids is worth a search of the folders.
    ids = [cell for cell in cells[:50] if re.fullmatch(r"[\w./-]*\d[\w./-]*", cell)]
    if 2 * len(ids) <= len(cells[:50]) or locate.base == locate.base.parent or 4 * len(set(cells)) <= len(cells):
        return False
    return 2 * sum(any(file.lower().endswith(EXTENSIONS) for file in locate.candidates(c)) for c in ids) > len(ids)


def _label_flags(columns: dict[str, Sequence[str]]) -> list[str]:
    few = {name: cells for name, cells in columns.items() if 2 <= len(set(cells)) <= len(cells) / 3}
    marks = [name for name, cells in columns.items() if set(cells) <= _MARKS and any(cells)]
    named = [name for name in few if _LABEL_WORDS.search(folded(name))]
    if len(marks) > 1 and not named:
        rows = list(zip(*(columns[name] for name in marks), strict=True))
        one_hot = all(sum(cell.startswith("1") for cell in row) == 1 for row in rows)
        unsure = any(cell.startswith("-") for row in rows for cell in row)
        return [flag("--labels", ",".join(marks)), *["--one-hot"] * one_hot, *["--uncertain 0"] * unsure]
    if not few:
        return []
    name = named[0] if named else min(few, key=lambda name: len(set(few[name])))
    multi_label = any("|" in cell for cell in few[name])
    return [flag("--label-column", name)] * (folded(name) != "label") + [flag("--label-separator", "|")] * multi_label


def _longest(columns: dict[str, Sequence[str]]) -> str:
    return max(columns, key=lambda name: statistics.fmean(map(len, columns[name])))


def for_table(rows: Sequence[Sequence[str]], locate: Locator, has_header: bool) -> str:
    """From a table's first rows. Unless it is known that it `has_header`, the first may be a record."""
    if len(rows) < 3:
        return ""
    header, cells = [name.strip() for name in rows[0]], list(zip(*rows[1:], strict=True))
    columns: dict[str, Sequence[str]] = dict(zip(header, cells, strict=True))
    prose = statistics.fmean(cell.count(" ") for cell in columns[_longest(columns)]) >= 2
    # Beside texts, a column of numbers is far likelier to count the rows than to name images.
    plain = [name for name, values in columns.items() if prose and all(map(str.isdecimal, values))]
    image = next((name for name, values in columns.items() if name not in plain and are_files(values, locate)), None)
    recurring = [name for name, values in columns.items() if name and values.count(name) > 1]
    if recurring and not has_header:
        roles = {recurring[0]: "label", image or _longest(columns): "path" if image else "text"}
        return flag("--columns", ",".join(roles.get(name, f"column{n}") for n, name in enumerate(header, 1)))
    units = [name for name in columns if kind_of_name(name) not in (None, NameKind.VAGUE) and name != image]
    units.sort(key=lambda name: kind_of_name(name) or 0)
    if image is None and statistics.fmean(cell.count(" ") for cell in columns[_longest(columns)]) < 1:
        return ""
    first = flag("--image-column", image) if image else flag("--text-column", _longest(columns))
    rest = {name: values for name, values in columns.items() if name not in (image or _longest(columns), *units)}
    return " ".join([first, *_label_flags(rest), *(flag("--unit", name) for name in units[:1])])


def _follows(folders: Sequence[str], cells: Iterable[str]) -> bool:
    """Whether a column says no more and no less than the folder does, as a class's name or number would."""
    pairs = Counter(zip(folders, map(folded, cells), strict=True))
    best = {folder: (cell, count) for (folder, cell), count in reversed(pairs.most_common())}
    apart = len({cell for cell, _ in best.values()}) == len(best)
    return apart and sum(count for _, count in best.values()) >= 0.95 * len(folders)


def _tables_in(places: Collection[Path]) -> Iterator[tuple[Path, list[list[str]]]]:
    """The first few tables in these folders that can be read, with their first rows."""
    tables = [place / name for place in sorted(places) for name in listing(place)[1] if is_table(place / name)]
    for table in tables[:10]:
        try:
            yield table, first_rows(table, grids_of(table, Findings.silent()))
        except InputError:
            continue


def table_of_people(places: Collection[Path]) -> tuple[Path, Sign] | None:
    """A table in `places` that names people, and so may say whose the files beside it are."""
    for table, rows in _tables_in(places):
        columns = {column[0].strip(): column[1:] for column in zip(*rows, strict=True)}
        sign = sign_in_columns(columns, "column") if len(columns) > 1 and table.suffix.lower() != ".txt" else None
        if sign and sign.certain and len(rows) > MIN_GROUPS:
            return table, sign
    return None


def for_listing_table(places: Collection[Path], root: Path, names: Sequence[str]) -> str | None:
    """A table in `places`, with its flags, that labels the images under `root` otherwise than their folders do."""
    known = set(names)
    for table, rows in _tables_in(places):
        locate, inside = Locator(table.parent), Locator(root)
        for image, cells in enumerate(zip(*rows[1:], strict=True)):
            if not are_files(cells, locate):
                continue
            found = ((row, locate.candidates(row[image])) for row in rows[1:])
            listed = [(row, name) for row, files in found if files and (name := inside.relative(files[0])) in known]
            folders = [name.partition("/")[0] if "/" in name else "" for _, name in listed]
            columns = zip(*(row for row, _ in listed), strict=True)
            classes = len({name.partition("/")[0] for name in names}) > 1 and all(folders)
            flags = for_table(rows, locate, True)
            labelled = "--label" in flags or "label" in map(folded, rows[0])
            if listed and labelled and not (classes and any(_follows(folders, column) for column in columns)):
                return f"{shlex.quote(str(table))} {flags}"
    return None
