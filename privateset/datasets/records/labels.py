"""From the labels as they are written to the classes and the tensor `y`."""

from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privateset.datasets.convert.labels import Label, check_spelling, class_key, parts_of, trimmed_label
from privateset.datasets.options import ReadOptions
from privateset.system.grades import in_numeric_order
from privateset.system.labelling import folded, in_order

# A spelling that leads by this many units names its class. A rarer class is not published unless it is declared.
MIN_UNITS = 20


@dataclass(frozen=True)
class Classified:
    """One column's classes, and an entry for each label of each record.

    Attributes:
        rows: Each entry's record.
        labels: Each entry's place in `classes`.
        spellings: The class of each spelling that occurs.
        first_places: Where each of those was first met.
    """

    classes: tuple[str, ...]
    rows: Tensor
    labels: Tensor
    spellings: dict[str, str]
    first_places: list[str]


class LabelGatherer:
    """Gathers one column's labels, in four bytes each. In scoring, the `declared` classes are a release's.

    `name` is the column's, for messages, if there are several.
    """

    def __init__(self, declared: tuple[str, ...] | None, options: ReadOptions, name: str = "") -> None:
        self.declared = declared
        self.name = name
        self._options = options
        self._declared_by_key = {class_key(known): known for known in declared or ()}
        self._declared_as_written = {folded(known): known for known in declared or ()}
        self._codes: dict[str, int] = {}
        self._first_places: list[str] = []
        self._entries = array("i")
        self._entries_per_record = array("i")

    def _declared_name(self, spelling: str) -> str | None:
        """If both 1 and 1.0 are declared, each is a class of its own."""
        return self._declared_as_written.get(folded(spelling)) or self._declared_by_key.get(class_key(spelling))

    def check(self, label: Label) -> None:
        """Raise a `BadRecordError` for a label that cannot be added."""
        for spelling in parts_of(label, self._options):
            if spelling not in self._codes:
                is_declared = self._declared_name(spelling) is not None
                check_spelling(spelling, self.name, self.declared, is_declared, self._options)

    def add(self, label: Label, place: str) -> None:
        """Add a record's label, which has passed `check`."""
        spellings = parts_of(label, self._options)
        for spelling in spellings:
            if spelling not in self._codes:
                self._codes[spelling] = len(self._codes)
                self._first_places.append(place)
            self._entries.append(self._codes[spelling])
        self._entries_per_record.append(len(spellings))

    def as_written(self) -> list[str]:
        """Every label that was added, in its own spelling."""
        spellings = list(self._codes)
        return [spellings[code] for code in self._entries]

    def _published_names(self, entry_units: Tensor) -> dict[str, str]:
        """Each class's name by its key: its only spelling, one that leads by `MIN_UNITS`, or else the folded one."""
        trimmed = [trimmed_label(spelling) for spelling in self._codes]
        spellings = defaultdict(set)
        for spelling in trimmed:
            spellings[folded(spelling)].add(spelling)
        units: Counter[str] = Counter()
        if len(spellings) < len(set(trimmed)):
            uses = {(unit, trimmed[code]) for unit, code in zip(entry_units.tolist(), self._entries, strict=True)}
            units.update(spelling for _, spelling in uses)
        names = {}
        for key, variants in spellings.items():
            usual, *others = sorted(variants, key=units.__getitem__, reverse=True)
            leads = not others or units[usual] >= units[others[0]] + MIN_UNITS
            names[key] = usual if leads else key
        return names

    def finish(self, owner: Tensor | None) -> Classified:
        """Settle the classes. `owner` has each record's unit, if the unit is not the record."""
        rows = torch.from_numpy(np.arange(len(self._entries_per_record)).repeat(self._entries_per_record))
        published = {} if self.declared else self._published_names(rows if owner is None else owner[rows])
        names = [self._declared_name(spelling) or published[class_key(spelling)] for spelling in self._codes]
        classes = self.declared or in_order(list(published.values()))
        if self._options.ordered and not self.declared:
            classes = in_numeric_order(classes) or classes
        places = {name: place for place, name in enumerate(classes)}
        place_of_code = np.array([places[name] for name in names], np.int64)
        labels = torch.from_numpy(place_of_code[np.array(self._entries, np.int64)])
        return Classified(classes, rows, labels, dict(zip(self._codes, names, strict=True)), self._first_places)
