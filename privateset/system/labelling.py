"""Kinds of data, classes, and the label columns whose combinations are a table's classes."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import product

# The one class of text that has no labels.
UNLABELLED = "all"


class Modality(StrEnum):
    """What a dataset's records are."""

    IMAGE = "image"
    TEXT = "text"


def folded(text: str) -> str:
    """What spellings that differ only in case, outer spaces or Unicode composition have in common."""
    return unicodedata.normalize("NFC", text.strip().casefold())


@dataclass(frozen=True)
class Labelling:
    """Each column's values. The classes are every combination of them, with the last column changing fastest."""

    columns: Mapping[str, Sequence[str]]

    @cached_property
    def rows(self) -> list[tuple[str, ...]]:
        """Each class's value in each column."""
        return list(product(*self.columns.values()))

    @cached_property
    def classes(self) -> tuple[str, ...]:
        return tuple(" | ".join(row) or UNLABELLED for row in self.rows)

    def codes(self, column: str) -> list[int]:
        """For each class, the position of its value among those of `column`."""
        sizes, place = [len(values) for values in self.columns.values()], list(self.columns).index(column)
        return [label // math.prod(sizes[place + 1 :]) % sizes[place] for label in range(math.prod(sizes))]


NO_COLUMNS = Labelling({})


def class_count(columns: Mapping[str, Sequence[str]]) -> int:
    """How many classes these label columns make, without spelling them out."""
    return math.prod(map(len, columns.values()))


def as_words(name: str) -> str:
    """A label as a model should read it: `card_arrival` is two words."""
    return " ".join(name.replace("_", " ").split()) or name


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Whole numbers first, in numeric order, then the other names."""

    def key(name: str) -> tuple[float, str]:
        return (int(name) if name.removeprefix("-").isdecimal() and len(name) < 100 else math.inf), name

    return tuple(sorted(names, key=key))


@dataclass(frozen=True)
class Schema:
    """What is public about a dataset. Images have a `shape` (C, H, W), and texts a `labelling`.

    With `multi_label`, a record has any number of the classes as its labels.
    """

    modality: Modality
    classes: tuple[str, ...]
    shape: tuple[int, int, int] = (0, 0, 0)
    labelling: Labelling = NO_COLUMNS
    multi_label: bool = False
