"""Gathering converted records from any reader, and settling their classes and units."""

import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import MAX_CLASSES, ReadOptions, folded, in_order, name_fault
from privateset.datasets.pixels import Bytes
from privateset.privacy.records import Records

# A rarer label may be a typo or a person's name, so it is not published unless it is declared.
MIN_UNITS = 20


def _unit_key(unit: str) -> str:
    """Ids that look alike are one person. Merging two people is safe, and splitting one is not."""
    if not unit.isascii():
        unit = "".join(c for c in unicodedata.normalize("NFKC", unit) if unicodedata.category(c) != "Cf")
    return " ".join(folded(unit).split())


class Collector:
    """Holds the pixels once, as bytes, and four more bytes a record for each of its label and its unit."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        self.options, self.findings = options, findings
        self._declared = {folded(name): name for name in options.classes or ()}
        self._pixels = bytearray()
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._first_of_shape: dict[tuple[int, ...], str] = {}
        self._spellings: dict[str, int] = {}
        self._first_of_spelling: list[str] = []
        self._unit_codes: dict[str, int] = {}
        self._labels, self._units = array("i"), array("i")

    @contextmanager
    def record(self, place: str) -> Iterator[None]:
        """Note a `BadRecordError` in the block as a problem at `place`, and carry on."""
        try:
            yield
        except BadRecordError as error:
            self.findings.bad_record(error, place)

    def _check_label(self, label: str) -> None:
        if fault := name_fault(label):
            raise BadRecordError(f"The label {fault}. Give each record a label.")
        if self._declared and folded(label) not in self._declared:
            if self.options.scoring:
                known = ", ".join(list(self._declared.values())[:12]) + ", …" * (len(self._declared) > 12)
                raise BadRecordError(f"The label {label!r} is not a class of the release ({known}). Use its names.")
            raise BadRecordError(f"The label {label!r} is not in --classes. Add it there, or correct it.")

    def add(self, x: Bytes, labels: Sequence[str], units: Sequence[str] | None, place: Callable[[int], str]) -> None:
        """Add converted images (N, C, H, W): all of them, or none and a `BadRecordError`."""
        for label in set(labels) - self._spellings.keys():
            self._check_label(label)
        ids = [_unit_key(unit) for unit in units or ()]
        if "" in ids:
            raise BadRecordError(f"The {self.options.unit} is empty. Say whose record each one is.")
        if self.options.unit and len(ids) != len(x):
            raise AssertionError("a reader ignored --unit")
        for index, label in enumerate(labels):
            if label not in self._spellings:
                self._spellings[label] = len(self._spellings)
                self._first_of_spelling.append(place(index))
            self._labels.append(self._spellings[label])
        self._units.extend(self._unit_codes.setdefault(unit, len(self._unit_codes)) for unit in ids)
        if x.shape[1:] not in self._shapes:
            self._first_of_shape[x.shape[1:]] = place(0)
        self._shapes[x.shape[1:]] += len(x)
        if len(self._shapes) == 1:
            self._pixels += x.tobytes()

    def add_one(self, x: Bytes, label: str, unit: str | None, place: str) -> None:
        self.add(x, [label], [unit or ""] if self.options.unit else None, lambda _: place)

    def _check_shapes(self) -> None:
        for axes, cause in (
            (slice(1, 3), "The images differ in size. Give them one with --size, as in --size 64."),
            (slice(0, 1), "Some images are grey and some are colour. Choose with --channels 1 or --channels 3."),
        ):
            if len({shape[axes] for shape in self._shapes}) > 1:
                places = (
                    f"{count:,} of {' × '.join(map(str, shape))}, such as {self._first_of_shape[shape]}"
                    for shape, count in self._shapes.most_common()
                )
                self.findings.refuse(cause, *places)

    def _class_names(self) -> dict[str, str]:
        """The published name of each class, by its folded spelling."""
        variants: dict[str, set[str]] = defaultdict(set)
        for spelling in self._spellings:
            variants[folded(spelling)].add(spelling)
        names = dict(self._declared)
        for key, spellings in variants.items():
            trimmed = {unicodedata.normalize("NFC", spelling.strip()) for spelling in spellings}
            name = names.setdefault(key, trimmed.pop() if len(trimmed) == 1 else key)
            if len(spellings) > 1:
                self.findings.notice(f"The labels {sorted(spellings)} were read as one class, {name!r}.")
        if absent := [name for key, name in names.items() if key not in variants]:
            self.findings.notice(f"No record has the class {', '.join(map(repr, absent))}.")
        return names

    def _check_classes(self, classes: Sequence[str], y: torch.Tensor, owner: torch.Tensor | None) -> None:
        if not 2 <= len(classes) <= MAX_CLASSES:
            self.findings.refuse(
                f"The number of classes is {len(classes):,}, and must be 2 to {MAX_CLASSES:,}. "
                "Check that the labels, or the folders directly under the path, are the classes."
            )
            return
        pairs = y if owner is None else (owner * len(classes) + y).unique() % len(classes)
        first = {folded(spelling): self._first_of_spelling[code] for spelling, code in self._spellings.items()}
        rare = [
            f"{name!r} has {count}, such as {first[folded(name)]}"
            for name, count in zip(classes, pairs.bincount().tolist(), strict=True)
            if count < MIN_UNITS
        ]
        if rare:
            self.findings.refuse(
                f"A class has fewer than {MIN_UNITS} {'records' if owner is None else 'people'}. Class names are "
                "published, and a rare one may be a typo or a person's name. Correct it, or declare all the classes "
                "with --classes a,b,c.",
                *rare,
            )

    def finish(self) -> Records:
        """The records, or an `InputError` that lists every problem."""
        self._check_shapes()
        names = self._class_names()
        classes = self.options.classes or in_order(list(names.values()))
        index = {name: label for label, name in enumerate(classes)}
        recode = np.array([index[names[folded(spelling)]] for spelling in self._spellings], np.int64)
        y = torch.from_numpy(recode[np.array(self._labels, np.int64)])
        owner = torch.from_numpy(np.array(self._units, np.int64)) if self.options.unit else None
        if len(y) and not self._declared:
            self._check_classes(classes, y, owner)
        if not len(y) and not self.findings.refused:
            self.findings.refuse("It holds no usable image. Check the path; docs/inputs.md lists what can be read.")
        if self._pixels and np.ptp(np.frombuffer(self._pixels, np.uint8)) < 32:
            self.findings.notice(
                "The images use under an eighth of the range from black to white, so most detail is lost. "
                "Declare their true range, as in --range 0,4095 for 12-bit data."
            )
        self.findings.conclude()
        [shape] = self._shapes
        return Records(torch.frombuffer(self._pixels, dtype=torch.uint8).view(-1, *shape), y, classes, owner)
