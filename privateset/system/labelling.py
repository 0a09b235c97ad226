"""The label columns of a table of texts, whose combinations are the classes."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

# The one class of text that has no labels.
UNLABELLED = "all"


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


def as_words(name: str) -> str:
    """A label as a model should read it: `card_arrival` is two words."""
    return " ".join(name.replace("_", " ").split()) or name
