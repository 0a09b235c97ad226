"""Gathering texts with their labels and units, from a table or from Python."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.grids import NotText, as_text
from privateset.datasets.items import origin_of
from privateset.datasets.labels import Label, Labels
from privateset.datasets.limits import MAX_CELL
from privateset.datasets.marks import from_marks, label_columns, labels_in
from privateset.datasets.options import ReadOptions
from privateset.datasets.result import ReadRecords
from privateset.datasets.shards import Shard
from privateset.datasets.tables import Table
from privateset.datasets.units import Origin, Units
from privateset.system.errors import InputError
from privateset.system.labelling import Labelling, Modality, class_count, folded
from privateset.system.options import MAX_CLASSES


def _normalised(text: str) -> str:
    plain = re.sub(r"\r\n?", "\n", text.strip()).replace("\xa0", " ")
    return unicodedata.normalize("NFC", plain)


def joined_text(cells: Mapping[str, str], columns: Sequence[str]) -> str:
    """The texts of these columns in order, one a line."""
    return "\n".join(filter(None, (cells[name].strip() for name in columns)))


class TextCollector:
    """`columns` are the label columns, as the release will name them."""

    def __init__(self, options: ReadOptions, findings: Findings, columns: Sequence[str]) -> None:
        options.refuse_image_flags()
        self._options = options
        self._findings = findings
        self._texts: list[str] = []
        self.units = Units(options, findings)
        self._shard = Shard(findings)
        self._labels = {
            name: Labels(
                options.values.get(folded(name), options.classes), findings, options, name * (len(columns) > 1)
            )
            for name in columns
        }

    def add(self, text: str, labels: Sequence[Label], unit: str | None, place: str, origin: Origin) -> None:
        text = _normalised(text)
        if not self._shard.takes(unit, text):
            return
        with self._findings.record(place):
            if not text:
                raise BadRecordError("The text is empty. Give each record its text.")
            if len(text) > MAX_CELL:
                raise BadRecordError(f"The text has more than {MAX_CELL:,} characters. Shorten it.")
            if "\0" in text:
                raise BadRecordError("The text holds a NUL character (code 0). Remove it.")
            if re.search("[\ud800-\udfff]", text):
                raise BadRecordError("The text is not valid Unicode: it holds half of a surrogate pair. Correct it.")
            for column, label in zip(self._labels.values(), labels, strict=True):
                column.check([label])
            self.units.add(None if unit is None else [unit], 1)
            for column, label in zip(self._labels.values(), labels, strict=True):
                column.add([label], lambda _: place)
            self.units.add_origin(origin, labels[0] if labels else "")
            self._texts.append(text)

    def finish(self) -> ReadRecords:
        """The texts, or an `InputError` that lists every problem."""
        self._shard.check()
        ownership = self.units.finish()
        y = torch.zeros(len(self._texts), dtype=torch.int64)
        values = {}
        for name, column in self._labels.items():
            values[name], codes = column.finish(ownership.owner)
            y = codes if codes.ndim == 2 or len(values) == 1 else y * len(values[name]) + codes
        if len(values) > 1 and (classes := class_count(values)) > MAX_CLASSES:
            self._findings.refuse(
                f"The label columns have {classes:,} combinations, and the limit is {MAX_CLASSES:,}. Use fewer columns."
            )
        if not any(self._findings.team.gather(bool(self._texts))) and not self._findings.refused:
            self._findings.refuse("It holds no usable text. Check the path; docs/inputs.md lists what can be read.")
        self._findings.conclude()
        labelling = Labelling(values)
        if len(set(labelling.classes)) < len(labelling.classes):
            raise InputError("Two combinations of labels have one name, since a label holds ' | '. Rename that label.")
        return ReadRecords(
            torch.empty(len(y), 0),
            y,
            labelling.classes,
            ownership.owner,
            Modality.TEXT,
            self._texts,
            labelling,
            ownership.ids,
            options=replace(self._options, unit=ownership.unit),
            questions=self._findings.questions(),
            sign=ownership.sign,
            cells=[origin.cells for origin in self.units.origins] if self._options.keep_cells else (),
        )


def _label_columns(options: ReadOptions, labelled: bool) -> tuple[str, ...]:
    return (options.label_column or ("label",)) if labelled and not options.no_labels else ()


def columns_of(options: ReadOptions, labelled: bool = True) -> list[str]:
    """What a table of texts needs: the text's columns, those of the labels, and the unit's."""
    labels = label_columns(options) if labelled and not options.no_labels else []
    return [*(options.text_column or ["text"]), *labels, *filter(None, [options.unit])]


def read_texts(tables: Sequence[Table], wanted: Sequence[str], options: ReadOptions, findings: Findings) -> ReadRecords:
    """`wanted` is from `columns_of`."""
    used = [folded(name) for name in wanted]
    text_count = len(options.text_column) or 1
    text_columns, labels = used[:text_count], used[text_count:]
    unit = labels.pop() if options.unit else None
    if len(set(used)) < len(used):
        raise InputError("The text, the labels and the unit need a column each. Name another with its flag.")
    first = tables[0]
    first.note_unused(used)
    columns = ["label"] if options.multi_hot_columns else [first.names[first.header.index(name)] for name in labels]
    collector = TextCollector(options, findings, columns)
    for table in tables:
        for_people = table.columns_for_people([*text_columns, *labels], options)
        collector.units.watch_columns(for_people)
        for number, cells, extras in table.rows(used, labels, options, extra=for_people):
            place = f"{table.path.name}, row {number}" if len(tables) > 1 else f"row {number}"
            with findings.record(place):
                text = joined_text(cells, text_columns)
                collector.add(text, labels_in(cells, labels, options), unit and cells[unit], place, Origin(extras))
    return collector.finish()


def _typed(value: Any) -> str:
    text = as_text(value.tolist() if hasattr(value, "tolist") else value)
    if isinstance(text, NotText):
        raise BadRecordError(f"A value is {text}. Give one plain value.")
    return text


def read_items(items: Iterable[Any], labelled: bool, options: ReadOptions, findings: Findings) -> ReadRecords:
    """`items` are (text, label). With several label columns, a label is a sequence with one value for each."""
    columns = _label_columns(options, labelled)
    collector, items = TextCollector(options, findings, columns), list(items)
    collector.units.watch_columns({key: None for item in items for key in origin_of(item).cells}, "key")
    units = [None] * len(items) if options.unit_ids is None else list(options.unit_ids)
    if len(units) != len(items):
        raise InputError(f"There are {len(items):,} texts and {len(units):,} unit ids. Give one id for each text.")
    for index, (item, unit) in enumerate(zip(items, units, strict=True)):
        with findings.record(f"record {index}"):
            if isinstance(item, BadRecordError):
                raise item
            if not (isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)):
                raise BadRecordError("The record is not a text with its label. Give each a str.")
            multi_label = len(columns) > 1 and not isinstance(item[1], str) and isinstance(item[1], Iterable)
            labels: list[Label]
            if options.multi_hot_columns and columns:
                labels = [from_marks(item[1], options)]
            else:
                labels = [_typed(value) for value in (item[1] if multi_label else [item[1]] if columns else [])]
            if len(labels) != len(columns):
                raise BadRecordError(f"The label does not have a value for each of {', '.join(columns)}. Give it them.")
            collector.add(item[0], labels, options.unit and _typed(unit), f"record {index}", origin_of(item))
    return collector.finish()
