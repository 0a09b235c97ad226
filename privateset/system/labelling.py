"""What is public about a dataset: its modality, its classes, and the label columns whose combinations they are."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import product

# The name of the one class of text that has no labels.
UNLABELLED = "all"
# A longer name is not sorted as a number. Python refuses to convert a very long one.
_MAX_NUMBER_LENGTH = 99


class Modality(StrEnum):
    """What a dataset's records are."""

    IMAGE = "image"
    TEXT = "text"


@dataclass(frozen=True)
class Labelling:
    """The label columns of a table, each with its values.

    The classes are every combination of the values, with the last column changing fastest. They are never just the
    combinations that occur, since those would tell of the records.
    """

    columns: Mapping[str, Sequence[str]]

    @cached_property
    def rows(self) -> list[tuple[str, ...]]:
        """For each class, its value in each column."""
        return list(product(*self.columns.values()))

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The name of each class."""
        return tuple(" | ".join(row) or UNLABELLED for row in self.rows)

    def codes(self, column: str) -> list[int]:
        """For each class, the position of its value among the values of `column`."""
        sizes = [len(values) for values in self.columns.values()]
        index = list(self.columns).index(column)
        classes_per_value = math.prod(sizes[index + 1 :])
        return [label // classes_per_value % sizes[index] for label in range(math.prod(sizes))]


NO_COLUMNS = Labelling({})


@dataclass(frozen=True)
class Schema:
    """What is assumed public about a dataset.

    Attributes:
        modality: Whether the records are images or texts.
        classes: The names of the classes.
        shape: For images, their channels, height and width.
        labelling: For texts, their label columns.
        multi_label: Whether a record has any number of the classes as its labels, and not exactly one.
        ordered: Whether the classes are grades, in their order.
    """

    modality: Modality
    classes: tuple[str, ...]
    shape: tuple[int, int, int] = (0, 0, 0)
    labelling: Labelling = NO_COLUMNS
    multi_label: bool = False
    ordered: bool = False


def class_count(columns: Mapping[str, Sequence[str]]) -> int:
    """How many classes these label columns make. It does not list them, as there may be too many."""
    return math.prod(len(values) for values in columns.values())


def folded(text: str) -> str:
    """The form that is common to spellings which differ only in case, outer spaces or Unicode composition."""
    return unicodedata.normalize("NFC", text.strip().casefold())


def as_words(name: str) -> str:
    """A label as a language model should read it: `card_arrival` is two words."""
    words = name.replace("_", " ").split()
    return " ".join(words) or name


def _sort_key(name: str) -> tuple[float, str]:
    if name.removeprefix("-").isdecimal() and len(name) <= _MAX_NUMBER_LENGTH:
        return int(name), name
    return math.inf, name


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Names of classes in sorted order: whole numbers first, by their value, and then the other names."""
    return tuple(sorted(names, key=_sort_key))
