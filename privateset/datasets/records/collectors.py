"""The collectors, to which every reader adds its converted records, and which make `ReadRecords` of them."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from privateset.datasets.checks.classes import check_classes, check_classes_are_not_patients, check_combinations
from privateset.datasets.checks.contrast import check_contrast
from privateset.datasets.checks.people import Sign, find_people
from privateset.datasets.checks.shapes import check_shapes
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.pixels import Bytes
from privateset.datasets.limits import MAX_CELL
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.labels import Classified, Label, LabelGatherer
from privateset.datasets.records.units import Origin, Ownership, grouped, unit_key
from privateset.datasets.result import ReadRecords
from privateset.system.errors import InputError
from privateset.system.labelling import Labelling, Modality, folded
from privateset.system.scratch import Store


class Collector:
    """Holds each record's labels, unit and origin, in the order in which the records are added."""

    def __init__(self, options: ReadOptions, findings: Findings, columns: Sequence[LabelGatherer]) -> None:
        self.options = options
        self.findings = findings
        self._columns = columns
        self._count = 0
        self._unit_keys: list[str] = []
        self._origins: list[Origin] = []
        self._origin_labels: list[str] = []
        self._watched: dict[str, str] = {}

    def watch_columns(self, names: Collection[str], noun: str = "column") -> None:
        """Say which columns, arrays or keys may name people. The origins hold their cells."""
        self._watched |= dict.fromkeys(names, noun)

    def _check(self, labels: Sequence[Label], unit: str | None) -> None:
        for column, label in zip(self._columns, labels, strict=True):
            column.check(label)
        if self.options.unit and not unit_key(unit or ""):
            raise BadRecordError(f"The {self.options.unit} is empty. Say whose record each one is.")

    def _add(self, labels: Sequence[Label], unit: str | None, place: str, origin: Origin | None) -> None:
        """Add a record that has passed `_check`. A reader gives an origin for every record, or for none."""
        self._count += 1
        for column, label in zip(self._columns, labels, strict=True):
            column.add(label, place)
        if self.options.unit:
            self._unit_keys.append(sys.intern(unit_key(unit or "")))
        if origin is not None:
            self._origins.append(origin)
            has_one_label = bool(labels) and not self.options.multi_label
            self._origin_labels.append(folded(str(labels[0])) if has_one_label else "")

    def _ownership(self) -> tuple[Ownership, Sign | None]:
        """The unit is `--unit`, or else DICOM's PatientID. Other data that names its people gets a question."""
        options = self.options
        sign = find_people(self._origins, self._origin_labels, self._watched, options.expected_unit)
        if options.unit:
            return grouped(options.unit, self._unit_keys), sign
        if sign is None or options.by_record:
            return Ownership(), sign
        if options.scoring:  # Nothing is spent on these records, and the people only widen the intervals.
            if sign.certain and sign.ids:
                return grouped(sign.name, sign.ids), sign
            return Ownership(), sign
        if sign.question:
            self.findings.ask(sign.question)
            return Ownership(), sign
        return grouped(sign.name, sign.ids), sign

    def _classified(self, ownership: Ownership) -> list[Classified]:
        settled = [column.finish(ownership.owner, self.findings) for column in self._columns]
        for column, classified in zip(self._columns, settled, strict=True):
            if not column.declared and (self._count or self.options.multi_label):
                check_classes(classified, column.name, ownership.owner, self.options, self.findings)
        if self.options.multi_label and settled:
            unlabelled = self._count - len(settled[0].rows.unique())
            self.findings.notice("{count} records have no label, and count as having none.", unlabelled)
        return settled

    def _conclude(self, noun: str) -> None:
        if not self._count and not self.findings.refused:
            self.findings.refuse(f"It holds no usable {noun}. Check the path; docs/inputs.md lists what can be read.")
        self.findings.conclude()

    def _y(self, settled: Sequence[Classified]) -> Tensor:
        """Multi-hot rows, or else each record's combination of its columns' values, with the last changing fastest."""
        if self.options.multi_label and settled:
            y = torch.zeros(self._count, len(settled[0].classes), dtype=torch.int64)
            y[settled[0].rows, settled[0].labels] = 1
            return y
        y = torch.zeros(self._count, dtype=torch.int64)
        for column in settled:
            y = y * len(column.classes) + column.labels
        return y

    def _records(
        self, x: Tensor, y: Tensor, classes: tuple[str, ...], ownership: Ownership, sign: Sign | None
    ) -> ReadRecords:
        return ReadRecords(
            x=x,
            y=y,
            classes=classes,
            owner=ownership.owner,
            unit_ids=ownership.ids,
            options=replace(self.options, unit=ownership.unit),
            questions=self.findings.questions,
            sign=sign,
            cells=[origin.cells for origin in self._origins] if self.options.keep_cells else (),
        )


class ImageCollector(Collector):
    """Holds the pixels once, as bytes. With the `expected` number of records, a lack of room is found at the first."""

    def __init__(self, options: ReadOptions, findings: Findings, expected: int = 0) -> None:
        super().__init__(options, findings, [LabelGatherer(options.classes, options)])
        self._expected = expected
        self._pixels = Store()
        self._files: list[str] = []
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._shape_examples: dict[tuple[int, ...], str] = {}

    def add(
        self, x: Bytes, label: Label, unit: str | None, place: str, origin: Origin | None, file: str | None = None
    ) -> None:
        """Add one converted image (C, H, W), or nothing and raise a `BadRecordError`."""
        self._check([label], unit)
        self._add([label], unit, place, origin)
        self._shapes[x.shape] += 1
        self._shape_examples.setdefault(x.shape, place)
        if len(self._shapes) == 1:
            self._pixels.add(x.tobytes(), self._expected * x.nbytes)
        if file is not None:
            self._files.append(file)

    def finish(self) -> ReadRecords:
        """The records, or an `InputError` that lists every problem."""
        check_shapes(self._shapes, self._shape_examples, self.findings)
        ownership, sign = self._ownership()
        [classified] = self._classified(ownership)
        check_classes_are_not_patients(classified, self._origins, self.options, self.findings)
        self._conclude("image")
        [shape] = self._shapes
        x = self._pixels.finish().view(self._count, *shape)
        check_contrast(x.numpy(), self.options, self.findings)
        records = self._records(x, self._y([classified]), classified.classes, ownership, sign)
        return replace(records, files=self._files if len(self._files) == self._count else ())


def checked_text(text: str) -> str:
    """A text as typed, but for outer spaces, line endings, no-break spaces and Unicode composition."""
    text = re.sub(r"\r\n?", "\n", text.strip()).replace("\N{NO-BREAK SPACE}", " ")
    text = unicodedata.normalize("NFC", text)
    if not text:
        raise BadRecordError("The text is empty. Give each record its text.")
    if len(text) > MAX_CELL:
        raise BadRecordError(f"The text has more than {MAX_CELL:,} characters. Shorten it.")
    if "\0" in text:
        raise BadRecordError("The text holds a NUL character (code 0). Remove it.")
    if re.search("[\ud800-\udfff]", text):
        raise BadRecordError("The text is not valid Unicode. Correct it, or name its file's encoding with --encoding.")
    return text


class TextCollector(Collector):
    """`label_names` are the label columns, as the release will name them."""

    def __init__(self, options: ReadOptions, findings: Findings, label_names: Sequence[str]) -> None:
        columns = []
        for name in label_names:
            declared = options.values.get(folded(name), options.classes)
            columns.append(LabelGatherer(declared, options, name if len(label_names) > 1 else ""))
        super().__init__(options, findings, columns)
        self._label_names = label_names
        self._texts: list[str] = []

    def add(self, text: str, labels: Sequence[Label], unit: str | None, place: str, origin: Origin) -> None:
        """Add one text with a label for each column, or nothing and raise a `BadRecordError`."""
        text = checked_text(text)
        self._check(labels, unit)
        self._add(labels, unit, place, origin)
        self._texts.append(text)

    def finish(self) -> ReadRecords:
        """The texts, or an `InputError` that lists every problem."""
        ownership, sign = self._ownership()
        settled = self._classified(ownership)
        labelling = Labelling({name: column.classes for name, column in zip(self._label_names, settled, strict=True)})
        check_combinations(labelling, self.findings)
        self._conclude("text")
        if len(set(labelling.classes)) < len(labelling.classes):
            raise InputError("Two combinations of labels have one name, since a label holds ' | '. Rename that label.")
        records = self._records(torch.empty(self._count, 0), self._y(settled), labelling.classes, ownership, sign)
        return replace(records, modality=Modality.TEXT, texts=self._texts, labelling=labelling)
