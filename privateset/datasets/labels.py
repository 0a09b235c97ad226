"""Settling the records' classes and units, as a reader meets their labels and ids."""

import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import MAX_CLASSES, name_fault
from privateset.system.labelling import folded, in_order

# A rarer label may be a typo or a person's name, so it is not published unless it is declared.
MIN_UNITS = 20


def unit_key(unit: str) -> str:
    """Ids that look alike are one person. Merging two people is safe, and splitting one is not."""
    if not unit.isascii():
        unit = "".join(c for c in unicodedata.normalize("NFKC", unit) if unicodedata.category(c) != "Cf")
    return " ".join(folded(unit).split())


class Units:
    """Whose each record is, in four bytes a record. `name` is the `--unit`, if there is one."""

    def __init__(self, name: str | None) -> None:
        self._name, self._codes, self._owners = name, dict[str, int](), array("i")

    def add(self, units: Sequence[str] | None, records: int) -> None:
        """Add all the ids, or none and a `BadRecordError`."""
        ids = [unit_key(unit) for unit in units or ()]
        if "" in ids:
            raise BadRecordError(f"The {self._name} is empty. Say whose record each one is.")
        if self._name and len(ids) != records:
            raise AssertionError("a reader ignored --unit")
        self._owners.extend(self._codes.setdefault(unit, len(self._codes)) for unit in ids)

    def finish(self) -> Tensor | None:
        return torch.from_numpy(np.array(self._owners, np.int64)) if self._name else None


class Labels:
    """One label a record, in four bytes. With `scoring`, the `declared` names are a release's.

    `column` names the labels' column, if there are several.
    """

    def __init__(self, declared: tuple[str, ...] | None, findings: Findings, scoring: bool, column: str = "") -> None:
        self._order, self._findings, self._scoring, self._column = declared, findings, scoring, column
        self._declared = {folded(name): name for name in declared or ()}
        self._spellings: dict[str, int] = {}
        self._first_of_spelling: list[str] = []
        self._labels = array("i")

    def check(self, labels: Iterable[str]) -> None:
        noun = f"label in {self._column}" if self._column else "label"
        for label in {label for label in labels if label not in self._spellings}:
            if fault := name_fault(label):
                raise BadRecordError(f"The {noun} {fault}. Give each record a label.")
            if self._declared and folded(label) not in self._declared:
                if self._scoring:
                    known = ", ".join(list(self._declared.values())[:12]) + ", …" * (len(self._declared) > 12)
                    raise BadRecordError(
                        f"The {noun} {label!r} is not a class of the release ({known}). Use its names."
                    )
                raise BadRecordError(f"The {noun} {label!r} is not in --classes. Add it there, or correct it.")

    def add(self, labels: Sequence[str], place: Callable[[int], str]) -> None:
        """Add labels that have passed `check`."""
        for index, label in enumerate(labels):
            if label not in self._spellings:
                self._meet(label, place(index))
            self._labels.append(self._spellings[label])

    def _meet(self, spelling: str, place: str) -> None:
        if spelling not in self._spellings:
            self._spellings[spelling] = len(self._spellings)
            self._first_of_spelling.append(place)

    def _names(self) -> dict[str, str]:
        """The published name of each class, by its folded spelling."""
        variants: dict[str, set[str]] = defaultdict(set)
        for spelling in self._spellings:
            variants[folded(spelling)].add(spelling)
        names = dict(self._declared)
        for key, spellings in variants.items():
            trimmed = {unicodedata.normalize("NFC", spelling.strip()) for spelling in spellings}
            name = names.setdefault(key, trimmed.pop() if len(trimmed) == 1 else key)
            if len(spellings) > 1:
                hint = " That spelling is published, and one record can change it: --classes avoids this."
                hint *= not self._declared
                self._findings.notice(f"The labels {sorted(spellings)} were read as one class, {name!r}.{hint}")
        if absent := [name for key, name in names.items() if key not in variants]:
            self._findings.notice(f"No record has the class {', '.join(map(repr, absent))}.")
        return names

    def _check_classes(self, classes: Sequence[str], y: Tensor, owner: Tensor | None) -> None:
        where, flag = (f" in {self._column}", f"{self._column}=") if self._column else ("", "")
        if not 2 <= len(classes) <= MAX_CLASSES:
            self._findings.refuse(
                f"The number of classes{where} is {len(classes):,}, and must be 2 to {MAX_CLASSES:,}. "
                "Check that the labels, or the folders directly under the path, are the classes."
            )
            return
        pairs = y if owner is None else (owner * len(classes) + y).unique() % len(classes)
        first = {folded(spelling): self._first_of_spelling[code] for spelling, code in self._spellings.items()}
        counts = np.sum(self._findings.team.gather(pairs.bincount(minlength=len(classes)).tolist()), axis=0)
        rare = [
            f"{name!r} has {count}, such as {first[folded(name)]}"
            for name, count in zip(classes, counts.tolist(), strict=True)
            if count < MIN_UNITS
        ]
        if rare:
            self._findings.refuse(
                f"A class{where} has fewer than {MIN_UNITS} {'records' if owner is None else 'people'}. Class names "
                "are published, and a rare one may be a typo or a person's name. Correct it, or declare all the "
                f"classes with --classes {flag}a,b,c.",
                *rare,
            )

    def finish(self, owner: Tensor | None) -> tuple[tuple[str, ...], Tensor]:
        """The classes, and each record's position among them. Problems go to the findings."""
        for theirs in self._findings.team.gather(list(zip(self._spellings, self._first_of_spelling, strict=True))):
            for spelling, place in theirs:
                self._meet(spelling, place)
        names = self._names()
        classes = self._order or in_order(list(names.values()))
        index = {name: label for label, name in enumerate(classes)}
        recode = np.array([index[names[folded(spelling)]] for spelling in self._spellings], np.int64)
        y = torch.from_numpy(recode[np.array(self._labels, np.int64)])
        if self._spellings and not self._declared:
            self._check_classes(classes, y, owner)
        return classes, y
