"""Settling the records' classes and units, as a reader meets their labels and ids."""

import re
import shlex
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions, name_fault
from privateset.system.labelling import folded, in_order
from privateset.system.options import MAX_CLASSES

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


def _trimmed(spelling: str) -> str:
    return unicodedata.normalize("NFC", spelling.strip())


def _published_spelling(spellings: set[str], units: Counter[str]) -> str:
    """The only spelling of a class, or one that leads by `MIN_UNITS`, or else the case-folded one."""
    usual, *others = sorted(spellings, key=units.__getitem__, reverse=True)
    if not others or units[usual] >= units[others[0]] + MIN_UNITS:
        return usual
    return folded(usual)


def rare_class_cause(noun: str, column: str = "") -> str:
    where, flag = (f" in {column}", f"{column}=") if column else ("", "")
    return (
        f"A class{where} has fewer than {MIN_UNITS} {noun}. Class names are published, and a rare one may be a typo "
        f"or a person's name. Correct it, or declare all the classes with --classes {flag}a,b,c."
    )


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

    def _units_by_spelling(self, owner: Tensor) -> Counter[str]:
        """How many units use each spelling, without its outer spaces. `owner` has an entry for each label."""
        trimmed = [_trimmed(spelling) for spelling in self._spellings]
        uses = {(unit, trimmed[code]) for unit, code in zip(owner.tolist(), self._labels, strict=True)}
        return sum(self._findings.team.gather(Counter(spelling for _, spelling in uses)), Counter[str]())

    def _names(self, owner: Tensor) -> dict[str, str]:
        """The published name of each class, by its folded spelling."""
        variants: dict[str, set[str]] = defaultdict(set)
        for spelling in self._spellings:
            variants[folded(spelling)].add(spelling)
        units = self._units_by_spelling(owner) if len(variants) < len(self._spellings) else Counter[str]()
        names = dict(self._declared)
        for key, spellings in variants.items():
            name = names.setdefault(key, _published_spelling(set(map(_trimmed, spellings)), units))
            if len(spellings) > 1:
                self._findings.notice(f"The labels {sorted(spellings)} were read as one class, {name!r}.")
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
        where = f" in {self._column}" if self._column else ""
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
            if count < MIN_UNITS and folded(name) not in self._options.vetted_classes
        ]
        if rare and noun == "people" and not self._options.unit:  # The user has yet to hear of this unit.
            self._findings.ask(f"{rare_class_cause('patients', self._column)} {rare[0]}.")
        elif rare:
            self._findings.refuse(rare_class_cause(noun, self._column), *rare)

    def finish(self, owner: Tensor | None) -> tuple[tuple[str, ...], Tensor]:
        """The classes, and the `y` of `Records`. Problems go to the findings."""
        for theirs in self._findings.team.gather(list(zip(self._spellings, self._first_of_spelling, strict=True))):
            for spelling, place in theirs:
                self._meet(spelling, place)
        rows = torch.from_numpy(np.arange(len(self._counts)).repeat(self._counts))
        label_owner = rows if owner is None else owner[rows]
        names = self._names(label_owner)
        classes = self._order or in_order(list(names.values()))
        index = {name: label for label, name in enumerate(classes)}
        recode = np.array([index[names[folded(spelling)]] for spelling in self._spellings], np.int64)
        y = torch.from_numpy(recode[np.array(self._labels, np.int64)])
        if not self._declared and (self._spellings or self._options.multi_label):
            self._check_classes(classes, y, label_owner, "records" if owner is None else "people")
        if not self._options.multi_label or len(classes) > MAX_CLASSES:
            return classes, y
        self._findings.notice("{count} records have no label, and count as having none.", self._counts.count(0))
        marks = torch.zeros(len(self._counts), len(classes), dtype=torch.int64)
        return classes, marks.index_put_((rows, y), torch.tensor(1))
