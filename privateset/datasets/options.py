"""The declared settings by which records are read, and the limits on what is read."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from privateset.privacy.ledger import is_number
from privateset.system.errors import InputError, check_choice, check_whole
from privateset.system.labelling import folded, in_order
from privateset.system.options import RunOptions
from privateset.system.processes import Team

MIN_SIDE, MAX_SIDE = 8, 256
MAX_IMAGE_PIXELS = 80_000_000
MAX_CLASSES = 1000
MAX_CELL = 10_000_000
MAX_TABLE_BYTES = 2**31
MAX_ARRAY_BYTES = 2**37

Size = int | Sequence[int]
Classes = str | Sequence[object] | Mapping[str, str | Sequence[object]]
Columns = str | Sequence[str]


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
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    value_range: tuple[float, float] | None = None
    classes: tuple[str, ...] | None = None
    unit: str | None = None
    unit_ids: Any = None
    label_columns: tuple[str, ...] = ()
    skip_bad: bool = False
    text_column: str | None = None
    no_labels: bool = False
    values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    test: bool = False
    scoring: bool = False
    text_only: bool = False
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
        text_column: str | None = None,
        no_labels: bool = False,
    ) -> "ReadOptions":
        """From a user's arguments."""
        if channels is not None:
            check_choice("--channels", channels, (1, 3))
        named = isinstance(unit, str)
        if named and folded(unit) in ("", "record"):
            raise InputError("--unit must be folder or a column's name. To protect single records, leave it out.")
        columns = _columns(label_column, text_column)
        if no_labels and (columns or classes is not None):
            raise InputError("--no-labels contradicts --label-column and --classes. Leave out one or the other.")
        values = _values(classes, columns or ("label",))
        return cls(
            None if size is None else _size(size),
            None if channels is None else int(channels),
            None if value_range is None else _range(value_range),
            values.popitem()[1] if values and len(columns) < 2 else None,
            unit.strip() if named else None if unit is None else "person",
            None if named else unit,
            columns,
            skip_bad,
            text_column,
            no_labels,
            values,
        )

    @classmethod
    def of(cls, options: RunOptions) -> "ReadOptions":
        names = "size", "channels", "range", "classes", "unit", "label_column", "skip_bad", "text_column", "no_labels"
        return cls.checked(*options.pick(*names).values())

    @property
    def wants_text(self) -> bool:
        return self.text_only or self.no_labels or self.text_column is not None

    @property
    def declares_classes(self) -> bool:
        return self.classes is not None or 0 < len(self.label_columns) == len(self.values)

    def refuse_unit(self, source: str) -> None:
        if self.unit:
            raise InputError(
                f"{source} does not say whose each record is, so --unit {self.unit} cannot apply. "
                "Use class/person/image folders, a CSV with a unit column, or an .npz file with an array of ids."
            )

    def refuse_image_flags(self) -> None:
        if given := [f"--{name}" for name, value in self.preprocessing().items() if value]:
            raise InputError(f"The data is text, and {given[0]} converts images. Leave it out.")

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


def _classes(classes: str | Sequence[object]) -> tuple[str, ...]:
    names = [str(name).strip() for name in (classes.split(",") if isinstance(classes, str) else classes)]
    if fault := next(filter(None, map(name_fault, names)), None):
        raise InputError(f"A name in --classes {fault}. List the names between commas, as in --classes a,b,c.")
    if len(set(map(folded, names))) < len(names):
        raise InputError("--classes names a class twice (letter case does not count). List each class once.")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"--classes must list 2 to {MAX_CLASSES:,} classes, not {len(names):,}.")
    return in_order(names)


def _columns(label_column: Columns | None, text_column: str | None) -> tuple[str, ...]:
    columns = (*label_column,) if isinstance(label_column, list | tuple) else (label_column,) if label_column else ()
    names = [*columns, *([] if text_column is None else [text_column])]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"--text-column and --label-column take columns' names, not {names!r}.")
    if len(set(map(folded, names))) < len(names):
        raise InputError("--text-column and --label-column name a column twice. Name each once.")
    return columns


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
