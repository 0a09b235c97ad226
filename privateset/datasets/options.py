"""The declared settings by which records are read, and the limits on what is read."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from privateset.errors import InputError, check_choice, check_whole
from privateset.privacy.ledger import is_number

MIN_SIDE, MAX_SIDE = 8, 256
MAX_IMAGE_PIXELS = 80_000_000
MAX_CLASSES = 1000
MAX_CELL = 100_000
MAX_ARRAY_BYTES = 2**37

Size = int | Sequence[int]


def folded(text: str) -> str:
    """What spellings that differ only in case, outer spaces or Unicode composition have in common."""
    return unicodedata.normalize("NFC", text.strip().casefold())


def name_fault(name: str) -> str | None:
    """Why this text cannot name a class, if it cannot."""
    if not name.strip():
        return "is empty"
    if any(unicodedata.category(letter) == "Cs" or letter == "\0" for letter in name):
        return "is not valid Unicode text"
    return None


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Whole numbers first, in numeric order, then the other names."""

    def key(name: str) -> tuple[float, str]:
        return (int(name) if name.removeprefix("-").isdecimal() and len(name) < 100 else math.inf), name

    return tuple(sorted(names, key=key))


@dataclass(frozen=True)
class ReadOptions:
    """`unit` is `folder`, or the name of a column, a DICOM tag or an array; `unit_ids` are ids given in Python.

    With `test`, the test split is read. With `scoring`, the records will score a release that has these `classes`.
    """

    size: tuple[int, int] | None = None
    channels: int | None = None
    value_range: tuple[float, float] | None = None
    classes: tuple[str, ...] | None = None
    unit: str | None = None
    unit_ids: Any = None
    label_column: str | None = None
    skip_bad: bool = False
    test: bool = False
    scoring: bool = False

    @classmethod
    def checked(
        cls,
        size: Size | None = None,
        channels: int | None = None,
        value_range: Sequence[float] | None = None,
        classes: str | Sequence[object] | None = None,
        unit: Any = None,
        label_column: str | None = None,
        skip_bad: bool = False,
    ) -> "ReadOptions":
        """From a user's arguments."""
        if channels is not None:
            check_choice("--channels", channels, (1, 3))
        named = isinstance(unit, str)
        if named and folded(unit) in ("", "record"):
            raise InputError("--unit must be folder or a column's name. To protect single records, leave it out.")
        return cls(
            None if size is None else _size(size),
            None if channels is None else int(channels),
            None if value_range is None else _range(value_range),
            None if classes is None else _classes(classes),
            unit.strip() if named else None if unit is None else "person",
            None if named else unit,
            label_column,
            skip_bad,
        )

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
