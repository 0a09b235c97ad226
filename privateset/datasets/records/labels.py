"""From the labels as they are written to the classes and the tensor `y`."""

import ast
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions, name_fault
from privateset.datasets.records.units import MISSING
from privateset.system.errors import listed
from privateset.system.labelling import folded, in_order

# A spelling that leads by this many units names its class. A rarer class is not published unless it is declared.
MIN_UNITS = 20
# Beside the missing values: where IMDb, CVAT and Roboflow put what has no label.
_NO_LABEL = MISSING | {"unsup", "no_label", "unlabeled"}
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)\.0+")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A list as JSON, Python or NumPy writes one, perhaps inside Label Studio's object.
_LIST = re.compile(rf"""(?:\{{\s*["']choices["']:\s*)?\[((?:{_QUOTED}|[^\[\]'"])*+)\](?:\s*\}})?""")
_MARKS = {"": 0, "nan": 0, "false": 0, "no": 0, "true": 1, "yes": 1}

# One cell or, for a multi-label record, the names of its labels.
Label = str | tuple[str, ...]


def _trimmed(spelling: str) -> str:
    """A label without its outer spaces. One container writes 1.0 where another writes 1."""
    spelling = unicodedata.normalize("NFC", spelling.strip())
    whole = _WHOLE_FLOAT.fullmatch(spelling)
    return whole[1] if whole else spelling


def class_key(label: str) -> str:
    """What the spellings of one class have in common."""
    return folded(_trimmed(label))


def listed_labels(cell: str) -> tuple[str, ...] | None:
    """The labels of a cell that is written as a list, or None if it is not."""
    match = _LIST.fullmatch(cell.strip())
    if match is None:
        return None
    quoted = re.findall(_QUOTED, match[1])
    try:
        if quoted:
            return tuple(ast.literal_eval(item) for item in quoted)
    except (ValueError, SyntaxError):
        return None
    if re.fullmatch(r"[\d\s]*", match[1]):
        return tuple(match[1].split())
    return tuple(match[1].split(","))


def parts_of(label: Label, options: ReadOptions) -> tuple[str, ...]:
    """A record's labels, one by one."""
    if not isinstance(label, str):
        return label
    if not options.multi_label:
        return (label,)
    parts: Sequence[str] | None = listed_labels(label)
    if parts is None:
        parts = label.split(options.label_separator) if options.label_separator else [label]
    return tuple(part for part in parts if part.strip())


def _is_marked(cell: str, column: str, uncertain: int | None) -> bool:
    text = folded(cell)
    try:
        mark = _MARKS[text] if text in _MARKS else float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        mark = None
    if mark == -1 and uncertain is None:
        cause = "A label is -1, for uncertain. Say what that is with --uncertain 0 or --uncertain 1."
        raise BadRecordError(cause, skippable=False)
    if mark not in (-1, 0, 1):
        raise BadRecordError(f"The {column} is not 0, 1 or blank. Correct it.")
    return bool(uncertain if mark == -1 else mark)


def from_multi_hot(cells: Sequence[str], options: ReadOptions) -> Label:
    """The label of a record that has one cell for each of `options.multi_hot_columns`."""
    columns = options.multi_hot_columns
    if len(cells) != len(columns):
        raise BadRecordError(f"The record does not have a mark for each of the {len(columns)} --labels.", False)
    pairs = zip(columns, cells, strict=True)
    names = tuple(column for column, cell in pairs if _is_marked(cell, column, options.uncertain))
    if options.multi_label:
        return names
    if len(names) != 1:
        raise BadRecordError("The row does not have exactly one of --labels. Correct it, or leave out --one-hot.")
    return names[0]


@dataclass(frozen=True)
class Classified:
    """One column's classes, and an entry for each label of each record.

    Attributes:
        rows: Each entry's record.
        labels: Each entry's place in `classes`.
        examples: Where each class that occurs was first met.
    """

    classes: tuple[str, ...]
    rows: Tensor
    labels: Tensor
    examples: dict[str, str]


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

    def _check_spelling(self, spelling: str) -> None:
        noun = f"label in {self.name}" if self.name else "label"
        if fault := name_fault(spelling):
            raise BadRecordError(f"The {noun} {fault}. Give each record a label.")
        if not self.declared and folded(spelling) in _NO_LABEL:
            raise BadRecordError(
                f"The {noun} {spelling!r} stands for a missing one. Give each record a label or, if that is a class, "
                "declare all the classes with --classes a,b,c."
            )
        if self.declared and self._declared_name(spelling) is None:
            if self._options.scoring:
                known = listed(self.declared, 12)
                raise BadRecordError(f"The {noun} {spelling!r} is not a class of the release ({known}). Use its names.")
            raise BadRecordError(f"The {noun} {spelling!r} is not in --classes. Add it there, or correct it.")

    def check(self, label: Label) -> None:
        """Raise a `BadRecordError` for a label that cannot be added."""
        for spelling in parts_of(label, self._options):
            if spelling not in self._codes:
                self._check_spelling(spelling)

    def add(self, label: Label, place: str) -> None:
        """Add a record's label, which has passed `check`."""
        spellings = parts_of(label, self._options)
        for spelling in spellings:
            if spelling not in self._codes:
                self._codes[spelling] = len(self._codes)
                self._first_places.append(place)
            self._entries.append(self._codes[spelling])
        self._entries_per_record.append(len(spellings))

    def _published_names(self, entry_units: Tensor) -> dict[str, str]:
        """Each class's name by its key: its only spelling, one that leads by `MIN_UNITS`, or else the folded one."""
        trimmed = [_trimmed(spelling) for spelling in self._codes]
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

    def _tell_of_spellings(self, names: Sequence[str], findings: Findings) -> None:
        spellings = defaultdict(list)
        for spelling, name in zip(self._codes, names, strict=True):
            spellings[name].append(spelling)
        for name, variants in spellings.items():
            if len(variants) > 1:
                findings.notice(f"The labels {sorted(variants)} were read as one class, {name!r}.")
        absent = [repr(name) for name in self.declared or () if name not in spellings]
        if absent:
            findings.notice(f"No record has the class {', '.join(absent)}.")

    def finish(self, owner: Tensor | None, findings: Findings) -> Classified:
        """Settle the classes. `owner` has each record's unit, if the unit is not the record."""
        rows = torch.from_numpy(np.arange(len(self._entries_per_record)).repeat(self._entries_per_record))
        published = {} if self.declared else self._published_names(rows if owner is None else owner[rows])
        names = [self._declared_name(spelling) or published[class_key(spelling)] for spelling in self._codes]
        self._tell_of_spellings(names, findings)
        classes = self.declared or in_order(list(published.values()))
        places = {name: place for place, name in enumerate(classes)}
        place_of_code = np.array([places[name] for name in names], np.int64)
        labels = torch.from_numpy(place_of_code[np.array(self._entries, np.int64)])
        return Classified(classes, rows, labels, dict(zip(names, self._first_places, strict=True)))
