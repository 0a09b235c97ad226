"""Settling the records' classes and units, as a reader meets their labels and ids."""

import re
import shlex
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import MAX_CLASSES, ReadOptions, name_fault
from privateset.system.labelling import folded, in_order

# A rarer label may be a typo or a person's name, so it is not published unless it is declared.
MIN_UNITS = 20
# What programs write where a value is missing. NA and None may be names.
_MISSING = {"nan", "null", "<na>", "#n/a", "\\n", "unsup"}
_WHOLE = re.compile(r"(-?\d+)\.0+")

# One name or, if a record may have several, their names or one cell with them all.
Label = str | tuple[str, ...]


def unit_key(unit: str) -> str:
    """Ids that look alike are one person. Merging two people is safe, and splitting one is not."""
    if not unit.isascii():
        unit = "".join(c for c in unicodedata.normalize("NFKC", unit) if unicodedata.category(c) != "Cf")
    key = " ".join(folded(unit).split())
    return "" if key in _MISSING else whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def parts_of(label: Label, options: ReadOptions) -> tuple[str, ...]:
    if not isinstance(label, str):
        return label
    return tuple(filter(str.strip, label.split(options.label_separator))) if options.label_separator else (label,)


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

    @property
    def ids(self) -> list[str]:
        return list(self._codes)

    def finish(self) -> Tensor | None:
        return torch.from_numpy(np.array(self._owners, np.int64)) if self._name else None


class Labels:
    """The records' labels, in four bytes each. In scoring, the `declared` names are a release's.

    `column` names the labels' column, if there are several.
    """

    def __init__(
        self, declared: tuple[str, ...] | None, findings: Findings, options: ReadOptions, column: str = ""
    ) -> None:
        self._order, self._findings, self._options, self._column = declared, findings, options, column
        self._declared = {folded(name): name for name in declared or ()}
        self._spellings: dict[str, int] = {}
        self._first_of_spelling: list[str] = []
        self._labels, self._counts = array("i"), array("i")

    def check(self, labels: Iterable[Label]) -> None:
        noun = f"label in {self._column}" if self._column else "label"
        for label in {part for whole in labels for part in parts_of(whole, self._options)} - self._spellings.keys():
            if fault := name_fault(label):
                raise BadRecordError(f"The {noun} {fault}. Give each record a label.")
            if not self._declared and folded(label) in _MISSING:
                raise BadRecordError(
                    f"The {noun} {label!r} stands for a missing one. Give each record a label or, if that is a class, "
                    "declare all the classes with --classes a,b,c."
                )
            if self._declared and folded(label) not in self._declared:
                if self._options.scoring:
                    known = ", ".join(list(self._declared.values())[:12]) + ", …" * (len(self._declared) > 12)
                    raise BadRecordError(
                        f"The {noun} {label!r} is not a class of the release ({known}). Use its names."
                    )
                raise BadRecordError(f"The {noun} {label!r} is not in --classes. Add it there, or correct it.")

    def add(self, labels: Sequence[Label], place: Callable[[int], str]) -> None:
        """Add labels that have passed `check`."""
        for index, label in enumerate(labels):
            parts = set(parts_of(label, self._options))
            for part in sorted(parts - self._spellings.keys()):
                self._meet(part, place(index))
            self._labels.extend(map(self._spellings.__getitem__, parts))
            self._counts.append(len(parts))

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

    def _misread(self, classes: Sequence[str]) -> str | None:
        """Signs that the labels are not plain classes."""
        known, declare = set(map(folded, classes)), "declare all the classes with --classes a,b,c"
        for name in classes:
            for mark, rule in (("|", any), (";", any), (",", all), ("+", all)):
                parts = [folded(part) for part in name.split(mark) if part.strip()]
                if len(parts) > 1 and rule(part in known for part in parts):
                    return (
                        f"The label {name!r} looks like several labels in one. If it is, add --label-separator "
                        f"{shlex.quote(mark)}. If it is one class, {declare}."
                    )
            if (whole := _WHOLE.fullmatch(name)) and whole[1] in known:
                return f"The labels {whole[1]} and {name} may be one class. Write them alike or, if not, {declare}."
        return None

    def _check_classes(self, classes: Sequence[str], y: Tensor, owner: Tensor, noun: str) -> None:
        """`y` and `owner` have an entry for each label of each record."""
        where, flag = (f" in {self._column}", f"{self._column}=") if self._column else ("", "")
        if cause := self._misread(classes):
            self._findings.refuse(cause)
            return
        if not 2 <= len(classes) <= MAX_CLASSES:
            self._findings.refuse(
                f"The number of classes{where} is {len(classes):,}, and must be 2 to {MAX_CLASSES:,}. "
                "Check that the labels, or the folders directly under the path, are the classes."
            )
            return
        pairs = (owner * len(classes) + y).unique() % len(classes)
        first = {folded(spelling): self._first_of_spelling[code] for spelling, code in self._spellings.items()}
        counts = np.sum(self._findings.team.gather(pairs.bincount(minlength=len(classes)).tolist()), axis=0)
        rare = [
            f"{name!r} has {count}, such as {first[folded(name)]}"
            for name, count in zip(classes, counts.tolist(), strict=True)
            if count < MIN_UNITS
        ]
        if rare:
            self._findings.refuse(
                f"A class{where} has fewer than {MIN_UNITS} {noun}. Class names "
                "are published, and a rare one may be a typo or a person's name. Correct it, or declare all the "
                f"classes with --classes {flag}a,b,c.",
                *rare,
            )

    def finish(self, owner: Tensor | None) -> tuple[tuple[str, ...], Tensor]:
        """The classes, and the `y` of `Records`. Problems go to the findings."""
        for theirs in self._findings.team.gather(list(zip(self._spellings, self._first_of_spelling, strict=True))):
            for spelling, place in theirs:
                self._meet(spelling, place)
        names = self._names()
        classes = self._order or in_order(list(names.values()))
        index = {name: label for label, name in enumerate(classes)}
        recode = np.array([index[names[folded(spelling)]] for spelling in self._spellings], np.int64)
        y = torch.from_numpy(recode[np.array(self._labels, np.int64)])
        rows = torch.from_numpy(np.arange(len(self._counts)).repeat(self._counts))
        if not self._declared and (self._spellings or self._options.several):
            self._check_classes(classes, y, *((rows, "records") if owner is None else (owner[rows], "people")))
        if not self._options.several or len(classes) > MAX_CLASSES:
            return classes, y
        self._findings.notice("{count} records have no label, and count as having none.", self._counts.count(0))
        marks = torch.zeros(len(self._counts), len(classes), dtype=torch.int64)
        return classes, marks.index_put_((rows, y), torch.tensor(1))
