"""Guessing the flags that would read a user's files, for the message that refuses them."""

import re
import shlex
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from privateset.datasets.convert.image_files import EXTENSIONS
from privateset.datasets.detect.previews import Preview
from privateset.datasets.images.locating import Locator
from privateset.system.labelling import folded
from privateset.system.people import NameKind, kind_of_name

_MAX_NAMES = 5000
_SAMPLE_ROWS = 2000
_SAMPLE_ROWS_WITH_IMAGES = 200
_LABEL_PATTERNS = (r"^([A-Za-z]+)[-_. \d]", r"^(.+)[-_. ]\d+\.\w+$", r"[-_]([A-Za-z]+)\.\w+$")
_LABEL_WORDS = re.compile(r"label|class|categor|target|diagnos|finding|intent|topic|sentiment|^dx$")
_MARKS = {"", "0", "1", "-1", "0.0", "1.0", "-1.0"}

Columns = Mapping[str, Sequence[str]]


def flag(name: str, value: str) -> str:
    return f"{name} {shlex.quote(value)}"


def sample_rows(previews: Sequence[Preview]) -> list[list[str]]:
    """The header and some rows of equal width, by the likeliest way to read a table."""
    samples = []
    for preview in previews:
        count = _SAMPLE_ROWS_WITH_IMAGES if preview.image_columns else _SAMPLE_ROWS
        rows = [cells for _, cells in preview.first_rows(count)]
        width = statistics.mode(map(len, rows)) if rows else 0
        even = [row for row in rows if len(row) == width]
        if not preview.is_aligned or len(even) >= 0.8 * len(rows):  # Sentences are not columns.
            samples.append(even)
    return max(samples, key=lambda rows: (bool(rows) and len(rows[0]) > 1, len(rows)), default=[])


def label_pattern(names: Sequence[str]) -> str:
    """A `--label-pattern` that sorts these files' names into a few classes."""
    some = names[:: len(names) // _MAX_NAMES + 1]
    for pattern in _LABEL_PATTERNS:
        matches = (re.search(pattern, name) for name in some)
        groups = Counter(match[1] for match in matches if match)
        if groups.total() >= 0.9 * len(some) and 2 <= len(groups) <= len(some) / 5:
            return flag("--label-pattern", pattern)
    return "--label-pattern REGEX"


def are_files(cells: Sequence[str], locator: Locator) -> bool:
    """Whether most cells are images, their files' names, or ids of such files."""
    file_names = [cell for cell in cells if cell.lower().endswith(EXTENSIONS) and cell.count(" ") < 3]
    if 2 * len(file_names) > len(cells):
        return True
    # Only what looks like ids is worth a search of the folders.
    ids = [cell for cell in cells[:50] if re.fullmatch(r"[\w./-]+", cell) and re.search(r"\d", cell)]
    is_root = locator.base == locator.base.parent
    if 2 * len(ids) <= len(cells[:50]) or is_root or 4 * len(set(cells)) <= len(cells):
        return False
    of_images = [cell for cell in ids if any(file.lower().endswith(EXTENSIONS) for file in locator.candidates(cell))]
    return 2 * len(of_images) > len(ids)


def _multi_hot_flags(columns: Columns) -> list[str]:
    rows = list(zip(*columns.values(), strict=True))
    flags = [flag("--labels", ",".join(columns))]
    if all(sum(cell.startswith("1") for cell in row) == 1 for row in rows):
        flags.append("--one-hot")
    if any(cell.startswith("-") for row in rows for cell in row):
        flags.append("--uncertain 0")
    return flags


def _label_flags(columns: Columns) -> list[str]:
    few_valued = {name: cells for name, cells in columns.items() if 2 <= len(set(cells)) <= len(cells) / 3}
    multi_hot = {name: cells for name, cells in columns.items() if set(cells) <= _MARKS and any(cells)}
    named_as_labels = [name for name in few_valued if _LABEL_WORDS.search(folded(name))]
    if len(multi_hot) > 1 and not named_as_labels:
        return _multi_hot_flags(multi_hot)
    if not few_valued:
        return []
    name = named_as_labels[0] if named_as_labels else min(few_valued, key=lambda name: len(set(few_valued[name])))
    flags = []
    if folded(name) != "label":
        flags.append(flag("--label-column", name))
    if any("|" in cell for cell in few_valued[name]):
        flags.append(flag("--label-separator", "|"))
    return flags


def _longest_column(columns: Columns) -> tuple[str, float]:
    """The name of the column with the longest cells, and their mean number of spaces."""
    longest = max(columns, key=lambda name: statistics.fmean(map(len, columns[name])))
    return longest, statistics.fmean(cell.count(" ") for cell in columns[longest])


def _image_column(columns: Columns, has_prose: bool, locator: Locator) -> str | None:
    for name, cells in columns.items():
        # Beside texts, a column of numbers is far likelier to count the rows than to name images.
        counts_rows = has_prose and all(map(str.isdecimal, cells))
        if not counts_rows and are_files(cells, locator):
            return name
    return None


def content_flag(rows: Sequence[Sequence[str]], locator: Locator) -> str:
    """The flag that names a table's likeliest column of images or of texts, or nothing."""
    if len(rows) < 2:
        return ""
    columns = dict(zip((name.strip() for name in rows[0]), zip(*rows[1:], strict=True), strict=True))
    longest, spaces = _longest_column(columns)
    image = _image_column(columns, spaces >= 2, locator)
    if image is not None:
        return flag("--image-column", image)
    return flag("--text-column", longest) if spaces >= 1 else ""


def for_table(rows: Sequence[Sequence[str]], locator: Locator, has_header: bool) -> str:
    """Flags from a table's first rows. Unless it is known that it `has_header`, the first may be a record."""
    if len(rows) < 3:
        return ""
    header = [name.strip() for name in rows[0]]
    columns = dict(zip(header, zip(*rows[1:], strict=True), strict=True))
    longest, spaces = _longest_column(columns)
    image = _image_column(columns, spaces >= 2, locator)
    content = image or longest
    recurring = [name for name, cells in columns.items() if name and cells.count(name) > 1]
    if recurring and not has_header:
        roles = {recurring[0]: "label", content: "path" if image else "text"}
        return flag("--columns", ",".join(roles.get(name, f"column{n}") for n, name in enumerate(header, 1)))
    if image is None and spaces < 1:
        return ""
    units = [name for name in columns if kind_of_name(name) not in (None, NameKind.VAGUE) and name != image]
    flags = [flag("--image-column" if image else "--text-column", content)]
    flags += _label_flags({name: cells for name, cells in columns.items() if name not in (content, *units)})
    if units:
        flags.append(flag("--unit", min(units, key=lambda name: kind_of_name(name) or 0)))
    return " ".join(flags)
