"""The flags that say how records are read. Each is declared here, with its help and its check.

The command line, the Python calls, settings files and a stopped run's journal all take them from `ReadingFlags`.
This module imports no torch, for `--help`.
"""

import argparse
import codecs
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict

from privateset.system.errors import InputError, check_choice, check_whole
from privateset.system.files import StrPath
from privateset.system.grades import as_number
from privateset.system.labelling import folded
from privateset.system.options import (
    MAX_CLASSES,
    MAX_SIDE,
    MAX_SLICES,
    MIN_SIDE,
    Options,
    flag_of,
    option,
    switch,
    whole,
)
from privateset.system.patterns import compiled

ImageSize = int | Sequence[int]
Classes = str | Sequence[object] | Mapping[str, str | Sequence[object]]
Columns = str | Sequence[str]

# Of each group, at most one flag may be given.
_RIVALS = (
    ("unit", "unit_pattern"),
    ("range", "window"),
    ("text_column", "image_column"),
    ("labels", "label_pattern", "label_column"),
    ("labels", "label_separator", "no_labels"),
    ("bins", "classes"),
    ("bins", "labels"),
)


def numbers(text: str) -> tuple[float, ...]:
    """Parse a typed list of numbers, such as `-1,1`."""
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers between commas") from None


def sides(text: str) -> tuple[int, int]:
    """Parse a typed size, such as `64` or `48x64`, into a height and a width."""
    match = re.fullmatch(r"(\d+)(?:[x×,](\d+))?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither one side, as in 64, nor HEIGHTxWIDTH")
    return int(match[1]), int(match[2] or match[1])


def _check_size(flag: str, size: ImageSize) -> tuple[int, int]:
    given = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(given) != 2:
        raise InputError(f"{flag} must be one side, or a height and a width, not {size!r}.")
    height, width = (check_whole(flag, side, MIN_SIDE, MAX_SIDE) for side in given)
    return height, width


def _check_channels(flag: str, channels: int) -> int:
    return int(check_choice(flag, channels, (1, 3)))


def _is_finite_pair(value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    return all(isinstance(item, Real) and not isinstance(item, bool) and math.isfinite(item) for item in value)


def _check_range(flag: str, bounds: Sequence[float]) -> tuple[float, float]:
    if not (_is_finite_pair(bounds) and bounds[0] < bounds[1]):
        raise InputError(f"{flag} must be two finite numbers LOW,HIGH with LOW below HIGH, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


def _check_window(flag: str, window: Sequence[float]) -> tuple[float, float]:
    if not (_is_finite_pair(window) and window[1] > 0):
        raise InputError(f"{flag} must be CENTRE,WIDTH with a width above 0, as in 40,400, not {window!r}.")
    return float(window[0]), float(window[1])


def _check_bands(flag: str, given: str | int | Sequence[int]) -> tuple[int, ...]:
    if isinstance(given, list | tuple):
        typed = [str(band) for band in given]
    else:
        typed = [band.strip() for band in str(given).split(",")]
    if len(typed) not in (1, 3) or not all(re.fullmatch(r"[1-9][0-9]{0,3}", band) for band in typed):
        raise InputError(f"{flag} must be one band or three, counted from 1, as in {flag} 4,3,2, not {given!r}.")
    return tuple(map(int, typed))


def _check_encoding(flag: str, name: str) -> str:
    try:
        "a".encode(name)  # Unlike a lookup, this refuses codecs that are not for text, such as base64.
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{flag} {name} is not a text encoding. Name one such as utf-8, cp1252 or gbk.") from None
    return codecs.lookup(name).name


def _check_unit(flag: str, unit: Any) -> Any:
    """In Python the unit may also be a list of ids, which the reader checks."""
    if not isinstance(unit, str):
        return unit
    if not unit.strip():
        raise InputError(f"{flag} must be folder, a column's name, or record to protect single records.")
    return unit.strip()


def _check_pattern(flag: str, pattern: str) -> str:
    compiled(flag, pattern)
    return pattern


def _check_filled(flag: str, text: str) -> str:
    if not (isinstance(text, str) and text):
        raise InputError(f"{flag} must be text that is not empty, not {text!r}.")
    return text


def _check_folder(flag: str, folder: StrPath) -> Path:
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise InputError(f"{flag} {folder} is not a folder. Give the folder that the files are in, unpacked.")
    return path


def _check_repeated_columns(flag: str, given: Columns) -> tuple[str, ...]:
    """Check a flag that is given once for each column, so that a name may hold a comma."""
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{flag} takes columns' names, not {given!r}.")
    return tuple(map(str, names))


def _check_listed_columns(flag: str, given: Columns) -> tuple[str, ...]:
    """Check a flag that lists its columns between commas."""
    listed = given.split(",") if isinstance(given, str) else given
    names = tuple(str(name).strip() for name in listed)
    if not all(names) or len(set(map(folded, names))) < len(names):
        raise InputError(f"{flag} must be columns' names between commas, each once, not {given!r}.")
    return names


def _check_bins(flag: str, given: str | float | Sequence[float]) -> tuple[float, ...]:
    listed = given.split(",") if isinstance(given, str) else given
    items = list(listed) if isinstance(listed, Iterable) else [listed]
    edges = [edge for item in items if (edge := as_number(str(item))) is not None]
    if not 0 < len(edges) == len(items) < MAX_CLASSES or edges != sorted(set(edges)):
        raise InputError(f"{flag} must be rising numbers between commas, as in {flag} 10,20,40, not {given!r}.")
    return tuple(edges)


def _check_axis(flag: str, axis: int) -> int:
    return int(check_choice(flag, axis, (0, 1, 2)))


def _check_uncertain(flag: str, value: int) -> int:
    return int(check_choice(flag, value, (0, 1)))


@dataclass(frozen=True)
class ReadingFlags(Options):
    """The reading flags, each in its checked form. A new one is a field here, and a line of `ReadingKeywords`."""

    unit: Any = option(
        "whose each record is, or record to protect single records (default: PatientID for DICOM; one record for "
        "data that names no people)",
        check=_check_unit,
        metavar="folder|COLUMN|record",
    )
    unit_pattern: str | None = option(
        "the person, as the first group of this in a file's path", check=_check_pattern, metavar="REGEX"
    )
    classes: Any = option("declare the class names as public, or COLUMN=a,b for each", metavar="a,b,c")
    size: tuple[int, int] | None = option(
        "resize every image to N × N, or to HxW", check=_check_size, type=sides, metavar="N"
    )
    channels: int | None = option(
        "convert every image to grey or to colour", check=_check_channels, type=int, choices=(1, 3)
    )
    bands: tuple[int, ...] = option(
        "the bands that are red, green and blue, or the one that is grey, from 1", (), _check_bands, metavar="4,3,2"
    )
    range: tuple[float, float] | None = option(
        "the values that are black and white", check=_check_range, type=numbers, metavar="LOW,HIGH"
    )
    window: tuple[float, float] | None = option(
        "the same for CT, in Hounsfield units", check=_check_window, type=numbers, metavar="CENTRE,WIDTH"
    )
    slices: int | None = whole("read volumes, and take this many evenly spaced slices of each", most=MAX_SLICES)
    axis: int | None = option(
        "the axis that is sliced: 0 sagittal, 1 coronal, 2 axial, or an array's own (default: axial, or an array's 0)",
        check=_check_axis,
        type=int,
        choices=(0, 1, 2),
    )
    encoding: str | None = option(
        "of text files, and of a zip's names (default: detected)", check=_check_encoding, metavar="NAME"
    )
    text_column: tuple[str, ...] = option(
        "a table's column of texts (default: text); several are joined in order",
        (),
        _check_repeated_columns,
        action="append",
        metavar="NAME",
    )
    label_column: tuple[str, ...] = option(
        "its labels (default: label); for text it may repeat",
        (),
        _check_repeated_columns,
        action="append",
        metavar="NAME",
    )
    image_column: str | None = option(
        "its file names, ids or image bytes (default: path, file_name, filename or image)",
        check=_check_filled,
        metavar="NAME",
    )
    images: Path | None = option(
        "where its files are, at any depth (default: the table's folder)", check=_check_folder, metavar="DIR"
    )
    columns: tuple[str, ...] = option("names for a table without a header", (), _check_listed_columns, metavar="a,b")
    label_pattern: str | None = option(
        "the label, as the first group of this in a file's path", check=_check_pattern, metavar="REGEX"
    )
    labels: tuple[str, ...] = option(
        "one 0/1 column for each label; a record may have several", (), _check_listed_columns, metavar="a,b,c"
    )
    one_hot: bool = switch("with --labels: each record has exactly one, which is its class")
    uncertain: int | None = option(
        "with --labels: what -1 stands for", check=_check_uncertain, type=int, choices=(0, 1)
    )
    label_separator: str | None = option(
        "what stands between several labels in one cell", check=_check_filled, metavar="'|'"
    )
    ordered: bool = switch("the classes are grades, in the order of --classes or of their numbers")
    bins: tuple[float, ...] = option(
        "cut a numeric label at these edges, which are published, into ordered classes",
        (),
        _check_bins,
        metavar="10,20,40",
    )
    no_labels: bool = switch("read a table's texts without any labels")
    skip_bad: bool = switch("leave out bad records, and list them")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_rivals()
        self._check_label_flags()
        if self.axis is not None and self.slices is None:
            raise InputError("--axis is for volumes. Add --slices N, or leave it out.")

    def _check_rivals(self) -> None:
        for rivals in _RIVALS:
            given = [flag_of(name) for name in rivals if self.is_given(name)]
            if len(given) > 1:
                raise InputError(f"{given[0]} and {given[1]} do not go together. Leave out one.")
        if self.label_separator and len(self.label_column) > 1:
            raise InputError("--label-separator and a second --label-column do not go together. Leave out one.")

    def _check_label_flags(self) -> None:
        columns = [folded(name) for name in (*self.label_column, *self.text_column)]
        if len(set(columns)) < len(columns):
            raise InputError("--text-column and --label-column name a column twice. Name each once.")
        if self.no_labels and (self.label_column or self.classes is not None):
            raise InputError("--no-labels contradicts --label-column and --classes. Leave out one or the other.")
        if not self.labels and (self.one_hot or self.uncertain is not None):
            raise InputError("--one-hot and --uncertain are about the columns of --labels a,b,c. Name those too.")
        has_one_label = not (self.no_labels or self.label_separator or len(self.label_column) > 1)
        if (self.ordered or self.bins) and not (has_one_label and (self.one_hot or not self.labels)):
            raise InputError("--ordered and --bins need exactly one label for each record. Leave them out.")
        if len(self.labels) == 1:
            raise InputError(f"--labels needs two columns or more. For one, use --label-column {self.labels[0]}.")


class ReadingKeywords(TypedDict, total=False):
    """For type checkers: what every call that reads records takes. A test holds it to `ReadingFlags`."""

    unit: Any
    unit_pattern: str | None
    size: ImageSize | None
    channels: int | None
    bands: str | int | Sequence[int] | None
    range: Sequence[float] | None
    window: Sequence[float] | None
    slices: int | None
    axis: int | None
    encoding: str | None
    text_column: Columns | None
    label_column: Columns | None
    image_column: str | None
    images: StrPath | None
    columns: Columns | None
    label_pattern: str | None
    labels: Columns | None
    one_hot: bool
    uncertain: int | None
    label_separator: str | None
    ordered: bool
    bins: str | Sequence[float] | None
    skip_bad: bool


# The flags that find and convert records for a model, which settles their size and needs no labels.
UNLABELLED_READING = (
    "bands",
    "range",
    "window",
    "slices",
    "axis",
    "encoding",
    "text_column",
    "image_column",
    "images",
    "columns",
)
PEOPLE = ("unit", "unit_pattern")
UNITS = (*PEOPLE, "classes")
# The flags of every command that reads records. A release settles the classes for the commands that score it.
READING = tuple(name for name in ReadingFlags.names() if name not in (*UNITS, "no_labels"))
