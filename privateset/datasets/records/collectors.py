"""The collectors, to which every reader adds its converted records, and which make `ReadRecords` of them."""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from privateset.datasets.checks.people import Sign
from privateset.datasets.convert.labels import Label
from privateset.datasets.convert.pixels import Bytes
from privateset.datasets.convert.texts import checked_text
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.labels import Classified, LabelGatherer
from privateset.datasets.records.units import Origin, Ownership, grouped, unit_key
from privateset.datasets.result import ReadRecords
from privateset.system.labelling import Labelling, Modality, folded
from privateset.system.people import PATIENT_ID, VOLUME
from privateset.system.scratch import Store

_VOLUME_KEY_DIGITS = 32


class Collector(ABC):
    """Holds each record's labels, unit and origin, in the order in which the records are added."""

    def __init__(self, options: ReadOptions, findings: Findings, columns: Sequence[LabelGatherer]) -> None:
        self.options = options
        self.findings = findings
        self.columns = columns
        self.count = 0
        self.origins: list[Origin] = []
        self._unit_keys: list[str] = []

    def _add(self, labels: Sequence[Label], unit: str | None, place: str, origin: Origin | None) -> None:
        """Add a record, or nothing and raise a `BadRecordError`. Every record has an origin, or none has."""
        for column, label in zip(self.columns, labels, strict=True):
            column.check(label)
        if self.options.unit:
            key = unit_key(unit or "")
            if not key:
                raise BadRecordError(f"The {self.options.unit} is empty. Say whose record each one is.")
            self._unit_keys.append(sys.intern(key))
        self.count += 1
        for column, label in zip(self.columns, labels, strict=True):
            column.add(label, place)
        if origin is not None:
            self.origins.append(origin)

    def ownership(self, sign: Sign | None) -> Ownership:
        """The unit is `--unit`, or else DICOM's PatientID. Any other `sign` of people has a question for the run."""
        if self.options.unit:
            return grouped(self.options.unit, self._unit_keys)
        if sign is None or self.options.by_record:
            return self._single_records()
        if self.options.scoring:  # Nothing is spent on these records, and the people only widen the intervals.
            return grouped(sign.name, sign.ids) if sign.certain and sign.ids else self._single_records()
        if sign.question:
            self.findings.ask(sign.question)
            return self._single_records()
        return grouped(PATIENT_ID, [unit_key(origin.patient or "") for origin in self.origins])

    def _single_records(self) -> Ownership:
        """The units of data that is not grouped by people."""
        return Ownership()

    def _y(self, classified: Sequence[Classified]) -> Tensor:
        """Multi-hot rows, or else each record's combination of its columns' values, with the last changing fastest."""
        if self.options.multi_label and classified:
            y = torch.zeros(self.count, len(classified[0].classes), dtype=torch.int64)
            y[classified[0].rows, classified[0].labels] = 1
            return y
        y = torch.zeros(self.count, dtype=torch.int64)
        for column in classified:
            y = y * len(column.classes) + column.labels
        return y

    @abstractmethod
    def _with_contents(self, y: Tensor, classified: Sequence[Classified]) -> ReadRecords:
        """The images or the texts, with their labels."""

    def records(self, ownership: Ownership, classified: Sequence[Classified], sign: Sign | None) -> ReadRecords:
        """The records, once no problem stands. Their `questions` are the findings' own list."""
        return replace(
            self._with_contents(self._y(classified), classified),
            owner=ownership.owner,
            unit_ids=ownership.ids,
            options=replace(self.options, unit=ownership.unit),
            questions=self.findings.questions,
            sign=sign,
            ordered=self.options.ordered,
            slices=self.options.slices or 1,
            cells=[origin.cells for origin in self.origins] if self.options.keep_cells else (),
        )


class ImageCollector(Collector):
    """Holds the pixels once, as bytes. With the `expected` number of records, a lack of room is found at the first."""

    def __init__(self, options: ReadOptions, findings: Findings, expected: int = 0) -> None:
        super().__init__(options, findings, [LabelGatherer(options.classes, options)])
        self.shapes: Counter[tuple[int, ...]] = Counter()
        self.shape_examples: dict[tuple[int, ...], str] = {}
        # The files of a series are many more than its volumes.
        self._expected = 0 if options.slices else expected
        self._volume_keys: list[str] = []
        self._pixels = Store()
        self._files: list[str] = []

    def add(
        self, x: Bytes, label: Label, unit: str | None, place: str, origin: Origin | None, file: str | None = None
    ) -> None:
        """Add one converted image (C, H, W) or one volume's slices, or nothing and raise a `BadRecordError`."""
        if not self.options.slices:
            self._add_image(x, label, unit, place, origin)
            if file is not None:
                self._files.append(file)
            return
        if x.ndim != 4:
            raise BadRecordError("--slices is for files and arrays of volumes. Leave it out.", skippable=False)
        for image in x:  # What would refuse one slice refuses the first.
            self._add_image(image, label, unit, place, origin)
        self._volume_keys += [hashlib.sha256(x.tobytes()).hexdigest()[:_VOLUME_KEY_DIGITS]] * len(x)

    def _single_records(self) -> Ownership:
        """A volume is known by its own content, so copies of it are one unit."""
        return grouped(VOLUME, self._volume_keys) if self.options.slices else Ownership()

    def _add_image(self, x: Bytes, label: Label, unit: str | None, place: str, origin: Origin | None) -> None:
        self._add([label], unit, place, origin)
        self.shapes[x.shape] += 1
        self.shape_examples.setdefault(x.shape, place)
        if len(self.shapes) == 1:
            self._pixels.add(x.tobytes(), self._expected * x.nbytes)

    def _with_contents(self, y: Tensor, classified: Sequence[Classified]) -> ReadRecords:
        [shape] = self.shapes
        x = self._pixels.finish().view(self.count, *shape)
        return ReadRecords(x, y, classified[0].classes, files=self._files if len(self._files) == self.count else ())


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
        self._add(labels, unit, place, origin)
        self._texts.append(text)

    def labelling(self, classified: Sequence[Classified]) -> Labelling:
        return Labelling({name: column.classes for name, column in zip(self._label_names, classified, strict=True)})

    def _with_contents(self, y: Tensor, classified: Sequence[Classified]) -> ReadRecords:
        labelling = self.labelling(classified)
        x = torch.empty(self.count, 0)
        return ReadRecords(x, y, labelling.classes, modality=Modality.TEXT, texts=self._texts, labelling=labelling)
