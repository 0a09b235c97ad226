"""The declared settings by which records are read, and the limits on what is read."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

from privateset.privacy.ledger import is_number
from privateset.system.errors import InputError, check_choice, check_whole
from privateset.system.files import StrPath
from privateset.system.labelling import folded, in_order
from privateset.system.options import LAYOUT, MAX_CLASSES, MAX_SIDE, MIN_SIDE, RunOptions, flag_of
from privateset.system.people import PERSON, RECORD
from privateset.system.processes import Team

MAX_IMAGE_PIXELS = 80_000_000
MAX_CELL = 10_000_000
MAX_TABLE_BYTES = 2**31
MAX_ARRAY_BYTES = MAX_ARCHIVE_BYTES = 2**37
MAX_MEMBERS = 2_000_000
FOR_FILES = ("image_column", "images", "columns", "label_pattern", "unit_pattern")

Size = int | Sequence[int]
Classes = str | Sequence[object] | Mapping[str, str | Sequence[object]]
Columns = str | Sequence[str]


class LayoutKeywords(TypedDict, total=False):
    """For every call that reads records."""

    unit: Any
    unit_pattern: str | None
    window: Sequence[float] | None
    image_column: str | None
    images: StrPath | None
    columns: Columns | None
    label_pattern: str | None
    labels: Columns | None
    one_hot: bool
    uncertain: int | None
    label_separator: str | None


def name_fault(name: str) -> str | None:
    """Why this text cannot name a class, if it cannot."""
    if not name.strip():
        return "is empty"
    if "\0" in name:
        return "is not valid Unicode text: it holds a NUL character (code 0)"
    if any(unicodedata.category(letter) == "Cs" for letter in name):
        return "is not valid Unicode text"
    return None


@dataclass(frozen=True)
class ReadOptions:
    """`unit` is `folder`, or the name of a column, a DICOM tag or an array; `unit_ids` are ids given in Python.

    With `test`, the test split is read. With `scoring`, the records will score a release that has these `classes`.
    `values` are the declared values of label columns, by their folded names, if there are several columns.
    With `text_only`, images are refused. Only the units that `team` gives this process are kept.
    With `several`, a record has any number of labels. `by_record` is `--unit record`.
    In scoring, `expected_unit` is the release's unit, which groups the records if they have it.
    With `keep_cells`, a table's rows are kept whole. A split says which classes had enough units before it was made,
    in `vetted_classes`, and whether its images are `converted` already.
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    value_range: tuple[float, float] | None = None
    classes: tuple[str, ...] | None = None
    unit: str | None = None
    unit_ids: Any = None
    label_columns: tuple[str, ...] = ()
    skip_bad: bool = False
    text_columns: tuple[str, ...] = ()
    no_labels: bool = False
    values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    image_column: str | None = None
    images: Path | None = None
    columns: tuple[str, ...] = ()
    label_pattern: re.Pattern[str] | None = None
    unit_pattern: re.Pattern[str] | None = None
    labels: tuple[str, ...] = ()
    uncertain: int | None = None
    label_separator: str | None = None
    several: bool = False
    test: bool = False
    scoring: bool = False
    text_only: bool = False
    by_record: bool = False
    expected_unit: str | None = None
    keep_cells: bool = False
    vetted_classes: frozenset[str] = frozenset()
    converted: bool = False
    team: Team = field(default_factory=Team)

    @classmethod
    def checked(
        cls,
        size: Size | None = None,
        channels: int | None = None,
        value_range: Sequence[float] | None = None,
        classes: Classes | None = None,
        unit: Any = None,
        label_column: Columns | None = None,
        skip_bad: bool = False,
        text_column: Columns | None = None,
        no_labels: bool = False,
        **layout: Any,
    ) -> "ReadOptions":
        """From a user's arguments."""
        if channels is not None:
            check_choice("--channels", channels, (1, 3))
        if isinstance(unit, str) and not unit.strip():
            raise InputError("--unit must be folder, a column's name, or record to protect single records.")
        by_record = isinstance(unit, str) and folded(unit) == RECORD
        if by_record:
            unit = None
        named = isinstance(unit, str)
        columns = _as_tuple(label_column)
        text_columns = _as_tuple(text_column)
        _check_columns([*columns, *text_columns])
        if no_labels and (columns or classes is not None):
            raise InputError("--no-labels contradicts --label-column and --classes. Leave out one or the other.")
        values = _values(classes, columns or ("label",))
        plain = cls(
            None if size is None else _size(size),
            None if channels is None else int(channels),
            None if value_range is None else _range(value_range),
            values.popitem()[1] if values and len(columns) < 2 else None,
            unit.strip() if named else None if unit is None else PERSON,
            None if named else unit,
            columns,
            skip_bad,
            text_columns,
            no_labels,
            values,
            by_record=by_record,
        )
        return plain._laid_out(**layout)

    def _laid_out(
        self,
        unit_pattern: str | None = None,
        window: Sequence[float] | None = None,
        image_column: str | None = None,
        images: StrPath | None = None,
        columns: Columns | None = None,
        label_pattern: str | None = None,
        labels: Columns | None = None,
        one_hot: bool = False,
        uncertain: int | None = None,
        label_separator: str | None = None,
    ) -> "ReadOptions":
        marks = _names("--labels", labels)
        for rivals in (
            {"--unit": self.unit or self.by_record, "--unit-pattern": unit_pattern},
            {"--range": self.value_range, "--window": window},
            {"--text-column": self.text_columns, "--image-column": image_column},
            {"--labels": marks, "--label-pattern": label_pattern, "--label-column": self.label_columns},
            {"--labels": marks, "--label-separator": label_separator, "--no-labels": self.no_labels},
            {"--label-separator": label_separator, "a second --label-column": self.label_columns[1:]},
        ):
            if len(given := [flag for flag, value in rivals.items() if value is not None and value]) > 1:
                raise InputError(f"{given[0]} and {given[1]} do not go together. Leave out one.")
        if not marks and (one_hot or uncertain is not None):
            raise InputError("--one-hot and --uncertain are about the columns of --labels a,b,c. Name those too.")
        if len(marks) == 1:
            raise InputError(f"--labels needs two columns or more. For one, use --label-column {marks[0]}.")
        if marks and self.classes and set(map(folded, marks)) != set(map(folded, self.classes)):
            raise InputError("--labels names the classes, and --classes names others. Leave out --classes.")
        for flag, value in (("--label-separator", label_separator), ("--image-column", image_column)):
            if value is not None and not (isinstance(value, str) and value):
                raise InputError(f"{flag} must be text that is not empty, not {value!r}.")
        if images is not None and not Path(images).expanduser().is_dir():
            raise InputError(f"--images {images} is not a folder. Give the folder that the files are in, unpacked.")
        if uncertain is not None:
            check_choice("--uncertain", uncertain, (0, 1))
        return replace(
            self,
            value_range=self.value_range if window is None else _window(window),
            classes=self.classes or (_classes(marks) if marks else None),
            unit=self.unit if unit_pattern is None else PERSON,
            unit_pattern=_pattern("--unit-pattern", unit_pattern),
            image_column=image_column,
            images=None if images is None else Path(images).expanduser(),
            columns=_names("--columns", columns),
            label_pattern=_pattern("--label-pattern", label_pattern),
            labels=marks,
            uncertain=uncertain,
            label_separator=label_separator,
            several=bool(label_separator or (marks and not one_hot)),
        )

    @classmethod
    def of(cls, options: RunOptions) -> "ReadOptions":
        names = "size", "channels", "range", "classes", "unit", "label_column", "skip_bad", "text_column", "no_labels"
        return cls.checked(*options.pick(*names).values(), **options.pick("unit_pattern", *LAYOUT))

    @property
    def text_column(self) -> str | list[str] | None:
        """As a recipe and a journal keep it."""
        if len(self.text_columns) > 1:
            return list(self.text_columns)
        return self.text_columns[0] if self.text_columns else None

    @property
    def marks(self) -> tuple[str, ...]:
        """The 0/1 columns. For scoring a release with several labels, they are by default its classes."""
        implied = self.several and not (self.label_separator or self.label_columns or self.label_pattern)
        return self.labels or ((self.classes or ()) if implied else ())

    @property
    def wants_images(self) -> bool:
        return bool(self.image_column or self.images or any(self.preprocessing().values()))

    @property
    def wants_table(self) -> bool:
        return bool(self.image_column or self.images or self.columns or self.labels or self.label_columns)

    def without_units(self) -> "ReadOptions":
        return replace(self, unit=None, unit_ids=None, unit_pattern=None)

    def refuse(self, source: str, *names: str) -> None:
        """Those of these options that were given."""
        if given := [name for name in names if getattr(self, name)]:
            raise InputError(f"{flag_of(given[0])} does not apply to {source}. Leave it out.")

    @property
    def wants_text(self) -> bool:
        return self.text_only or self.no_labels or bool(self.text_columns)

    @property
    def declares_classes(self) -> bool:
        return self.classes is not None or 0 < len(self.label_columns) == len(self.values)

    def refuse_unit(self, source: str) -> None:
        if self.unit:
            flag = "--unit-pattern" if self.unit_pattern else f"--unit {self.unit}"
            raise InputError(
                f"{source} does not say whose each record is, so {flag} cannot apply. "
                "Use class/person/image folders, a CSV with a unit column, or an .npz file with an array of ids."
            )

    def refuse_image_flags(self) -> None:
        if given := [f"--{name}" for name, value in self.preprocessing().items() if value]:
            raise InputError(f"The data is text, and {given[0]} converts images. Leave it out.")
        self.refuse("text", "image_column", "images")

    def preprocessing(self) -> dict[str, Any]:
        """How each record was converted, for `recipe.json`."""
        return {
            "size": self.size and list(self.size),
            "channels": self.channels,
            "range": self.value_range and list(self.value_range),
        }


def _size(size: Size) -> tuple[int, int]:
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2:
        raise InputError(f"--size must be one side, or a height and a width, not {size!r}.")
    height, width = (check_whole("--size", side, MIN_SIDE, MAX_SIDE) for side in sides)
    return height, width


def _range(bounds: Sequence[float]) -> tuple[float, float]:
    pair = isinstance(bounds, list | tuple) and len(bounds) == 2 and all(map(is_number, bounds))
    if not (pair and -math.inf < bounds[0] < bounds[1] < math.inf):
        raise InputError(f"--range must be two finite numbers LOW,HIGH with LOW below HIGH, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


def _window(window: Sequence[float]) -> tuple[float, float]:
    pair = isinstance(window, list | tuple) and len(window) == 2 and all(map(is_number, window))
    if not (pair and math.isfinite(window[0]) and 0 < window[1] < math.inf):
        raise InputError(f"--window must be CENTRE,WIDTH with a width above 0, as in 40,400, not {window!r}.")
    return _range((window[0] - window[1] / 2, window[0] + window[1] / 2))


def _pattern(flag: str, pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(rf"{flag} is not a regular expression: {error}. Write one such as 'patient(\d+)'.") from None


def _names(flag: str, given: Columns | None) -> tuple[str, ...]:
    if given is None:
        return ()
    names = [str(name).strip() for name in (given.split(",") if isinstance(given, str) else given)]
    if not all(names) or len(set(map(folded, names))) < len(names):
        raise InputError(f"{flag} must be columns' names between commas, each once, not {given!r}.")
    return tuple(names)


def _classes(classes: str | Sequence[object]) -> tuple[str, ...]:
    names = [str(name).strip() for name in (classes.split(",") if isinstance(classes, str) else classes)]
    if fault := next(filter(None, map(name_fault, names)), None):
        raise InputError(f"A name in --classes {fault}. List the names between commas, as in --classes a,b,c.")
    if len(set(map(folded, names))) < len(names):
        raise InputError("--classes names a class twice (letter case does not count). List each class once.")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"--classes must list 2 to {MAX_CLASSES:,} classes, not {len(names):,}.")
    return in_order(names)


def _as_tuple(columns: Columns | None) -> tuple[str, ...]:
    if columns is None:
        return ()
    return tuple(columns) if isinstance(columns, list | tuple) else (columns,)  # type: ignore[return-value]


def _check_columns(names: Sequence[str]) -> None:
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"--text-column and --label-column take columns' names, not {names!r}.")
    if len(set(map(folded, names))) < len(names):
        raise InputError("--text-column and --label-column name a column twice. Name each once.")


def _values(classes: Classes | None, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The declared values by column, from names, a mapping, or one `COLUMN=a,b` for each column."""
    if classes is None:
        return {}
    known = [folded(column) for column in columns]
    if isinstance(classes, Mapping):
        given = [(str(column), names) for column, names in classes.items()]
    else:
        parts = [str(item).partition("=") for item in ([classes] if isinstance(classes, str) else classes)]
        given = [(column, names) for column, _, names in parts]
        # Classes may themselves be named as in label=0,label=1.
        plain = len(parts) != 1 or folded(parts[0][0]) not in known or f"{parts[0][0]}=" in parts[0][2]
        if len(known) == 1 and plain:
            given = [(known[0], classes)]
    keys = [folded(column) for column, _ in given]
    if not set(keys) <= set(known) or len(set(keys)) < len(keys):
        raise InputError(
            f"--classes must say whose values it lists, once for each of {', '.join(columns)}: "
            f"as in --classes {columns[0]}=a,b."
        )
    return {key: _classes(names) for key, (_, names) in zip(keys, given, strict=True)}
