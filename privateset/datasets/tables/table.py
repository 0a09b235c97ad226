"""A table in any format, as Arrow tables of one schema. Each row is converted alone, and no type is inferred."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import pyarrow as pa

from privateset.datasets.checks.damage import glimpse, naming_damage
from privateset.datasets.convert.cells import image_cell, label_cell, other_cell, plain_cell
from privateset.datasets.convert.labels import Label, from_multi_hot
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import ColumnRoles, Delimited, InMemory, Json, Sheet, TableFile
from privateset.datasets.tables.arrow import arrow_rows, arrow_source, frame_rows
from privateset.datasets.tables.delimited import delimited_rows
from privateset.datasets.tables.json_records import json_rows
from privateset.datasets.tables.raw import RawRow, is_blank
from privateset.system.labelling import folded
from privateset.system.spreadsheets import unused_name

_ROWS_AT_ONCE = 256
# The columns are the fields of `Row`.
SCHEMA = pa.schema(
    {
        "number": pa.int64(),
        "text": pa.large_string(),
        "image_path": pa.string(),
        "image_content": pa.large_binary(),
        "labels": pa.list_(pa.large_string()),
        "unit": pa.large_string(),
        "others": pa.map_(pa.string(), pa.large_string()),
    }
)
SURVEY_ROW = BadRecordError("The row is Qualtrics's description of the columns, and not an answer. Delete it.")


@dataclass(frozen=True)
class Row:
    """One sound row. `labels` has a cell for each label column, and `others` are the file's `other_columns`."""

    number: int
    text: str
    image_path: str
    image_content: bytes | None
    labels: list[str]
    unit: str | None
    others: list[tuple[str, str]]

    def labels_for(self, options: ReadOptions) -> list[Label]:
        """One label for each label column, or one for all the columns of 0 and 1."""
        if options.multi_hot_columns and self.labels:
            return [from_multi_hot(self.labels, options)]
        return list(self.labels)


def declared_labels(options: ReadOptions) -> frozenset[str]:
    return frozenset(map(folded, chain(options.classes or (), *options.values.values())))


def raw_rows(
    file: TableFile, text_place: int | None, options: ReadOptions, keep_blank: bool = False
) -> Iterator[RawRow]:
    """The rows below the header, without blank ones unless it is to `keep_blank`."""
    layout = file.format
    width = len(file.header)
    if isinstance(layout, Json):
        return json_rows(file.path, layout, file.header, keep_blank)
    if isinstance(layout, Sheet):
        from privateset.datasets.tables.workbook import Workbook

        return Workbook(file.path).records(layout.name, width, file.first_row)
    rows: Iterator[Sequence[object]]
    if isinstance(layout, Delimited):
        rows = islice(delimited_rows(file.path, layout, width, text_place), file.first_row - 1, None)
    elif isinstance(layout, InMemory) and layout.is_frame:
        rows = frame_rows(layout.table)
    else:
        rows = arrow_rows(arrow_source(file.path, layout), declared_labels(options))
    if options.unit_ids is not None:
        rows = ([*values, unit] for values, unit in zip(rows, options.unit_ids, strict=True))
    return (
        (number, values) for number, values in enumerate(rows, file.first_row) if keep_blank or not is_blank(values)
    )


class RowConverter:
    """Knows the place of each role's column in one file."""

    def __init__(self, file: TableFile, roles: ColumnRoles, options: ReadOptions) -> None:
        self._roles = roles
        self._multi_label = options.multi_label
        self._header = [folded(name) for name in file.header]
        self._width = max(place for place, name in enumerate(self._header) if name) + 1
        self.places = {name: self._header.index(name) for name in roles.used}
        self._other_places: dict[str, int] = {}
        for place, name in enumerate(file.header):
            if name in file.other_columns:
                self._other_places[unused_name(other_cell(name), self._other_places)] = place

    def repeats_header(self, values: Sequence[object]) -> bool:
        pairs = zip(values, self._header, strict=False)
        return all(folded(other_cell(value)[:1000]) == name for value, name in pairs)

    def _text(self, values: Sequence[object]) -> str:
        """The cells of the text's columns in order, one on each line."""
        if self._roles.text_is_optional:
            cells = [other_cell(values[self.places[name]]) for name in self._roles.text]
        else:
            cells = [plain_cell(values[self.places[name]], name) for name in self._roles.text]
        return "\n".join(cell.strip() for cell in cells if cell.strip())

    def convert(self, number: int, values: Sequence[object]) -> Row:
        roles = self._roles
        if len(values) < self._width or not is_blank(values[len(self._header) :]):
            raise BadRecordError(
                f"The row does not have the header's {self._width} cells. Quote any that hold a comma."
            )
        image_path = ""
        image_content = None
        if roles.image is not None:
            image_path, image_content = image_cell(values[self.places[roles.image]], roles.image)
        labels = [label_cell(values[self.places[name]], name, self._multi_label) for name in roles.labels]
        unit = None if roles.unit is None else plain_cell(values[self.places[roles.unit]], roles.unit)
        others = [(name, other_cell(values[place])) for name, place in self._other_places.items()]
        return Row(number, self._text(values), image_path, image_content, labels, unit, others)


def _sound_rows(file: TableFile, roles: ColumnRoles, options: ReadOptions, findings: Findings) -> Iterator[Row]:
    converter = RowConverter(file, roles, options)
    text_place = converter.places[roles.text[-1]] if roles.text else None
    for number, values in raw_rows(file, text_place, options):
        try:
            if isinstance(values, BadRecordError):
                raise values
            if number in file.survey_rows:
                findings.bad_record(SURVEY_ROW, f"row {number}: {glimpse(values)}")
                continue
            row = converter.convert(number, values)
        except BadRecordError as error:
            findings.bad_record(error, f"row {number}: {glimpse(values)}")
            continue
        if converter.repeats_header(values):
            findings.notice("Skipped {count} repeats of the header.")
        else:
            yield row


def read_table(file: TableFile, roles: ColumnRoles, options: ReadOptions, findings: Findings) -> Iterator[pa.Table]:
    """The file's sound rows, a few at a time. The others go to the findings."""
    with naming_damage(file.path):
        rows = _sound_rows(file, roles, options, findings)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            yield pa.Table.from_pylist([vars(row) for row in batch], SCHEMA)


def placed_rows(
    files: Sequence[TableFile], roles: ColumnRoles, options: ReadOptions, findings: Findings
) -> Iterator[tuple[str, Row]]:
    """Every sound row of a table's shards, with its place for messages."""
    for file in files:
        shard = f"{file.path.name}, " if len(files) > 1 else ""
        for table in read_table(file, roles, options, findings):
            for cells in table.to_pylist():
                yield f"{shard}row {cells['number']}", Row(**cells)
