"""Unlabelled tables: of texts, of images or their paths, or with a column for each pixel. Every column is kept."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from privateset.datasets.checks.damage import glimpse, naming_damage
from privateset.datasets.convert.cells import FailedFormula, other_cell
from privateset.datasets.convert.pixels import Bytes, Stored, convert
from privateset.datasets.convert.texts import checked_text
from privateset.datasets.detect import suggestions
from privateset.datasets.detect.headers import Header, find_header, table_file
from privateset.datasets.detect.previews import Preview
from privateset.datasets.detect.tables import IMAGE_COLUMNS, Shards, refuse_file_names
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.locating import Locator
from privateset.datasets.spec import ALIGNED, ColumnRoles, Delimited, Sheet, TableFile
from privateset.datasets.tables.delimited import delimited_rows, lines_of
from privateset.datasets.tables.raw import is_blank
from privateset.datasets.tables.table import SURVEY_ROW, Row, RowConverter, raw_rows
from privateset.datasets.unlabelled.source import (
    PendingRecord,
    Record,
    Source,
    Wanted,
    converted,
    decoded,
    other_modality,
)
from privateset.system.errors import InputError
from privateset.system.labelling import folded

# Kaggle's tables and those of `export` have a column for each pixel, and each has one of these.
_FIRST_PIXELS = ("pixel0", "pixel1")
_PIXEL = re.compile(r"pixel\d+")
# ASCII's unit separator, which nobody types.
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class _TableRow:
    """One record's row: its place for messages, all its cells, and those that make the record or why there are none."""

    place: str
    cells: list[str]
    row: Row | BadRecordError

    def sound(self) -> Row:
        if isinstance(self.row, BadRecordError):
            raise self.row
        return self.row


def _choices(previews: Sequence[Preview], wanted: Wanted) -> list[Sequence[str]]:
    """The sets of columns that could hold the records, in order of preference."""
    options = wanted.options
    if options.text_column:
        return [options.text_column]
    if options.text_only:
        return [columns for columns in (wanted.usual_text_column, ("text",)) if columns]
    if options.image_column:
        return [[options.image_column]]
    typed = [column for preview in previews for column in preview.image_columns]
    return [[column] for column in (*typed, *IMAGE_COLUMNS, *_FIRST_PIXELS)]


def has_header(previews: Sequence[Preview], wanted: Wanted) -> bool:
    """Whether the first line names the records' column. A word in a line of prose does not."""
    header = find_header([preview for preview in previews if not preview.is_aligned], _choices(previews, wanted))
    return header is not None and header.rows_above == 0


def _lacking_column(previews: Sequence[Preview], wanted: Wanted) -> InputError:
    options = wanted.options
    path = previews[0].path
    rows = suggestions.sample_rows(previews)
    suggested = suggestions.content_flag(rows, Locator(options.images or path.parent))
    flag = "--text-column" if options.text_only else "--image-column"
    usual_of_other = IMAGE_COLUMNS if options.text_only else ("text",)
    has_other = bool(rows) and any(folded(name) in usual_of_other for name in rows[0])
    seems_other = not suggested.startswith(flag) and (has_other or bool(suggested))
    if seems_other and not (options.image_column or options.text_column):
        return InputError(f"{other_modality(str(path), options)} If one of its columns fits, name that with {flag}.")
    needs = " and ".join(_choices(previews, wanted)[0])
    present = ", ".join(rows[0])[:400] if rows else "none"
    example = suggested if suggested.startswith(flag) else f"{flag} NAME"
    return InputError(
        f"{path} needs the column {needs}, and has {present}. Name the one with the "
        f"{'texts' if options.text_only else 'images'}, as in {example}. If the table has no header, name all its "
        "columns with --columns a,b."
    )


def _roles(columns: Sequence[str], wanted: Wanted) -> ColumnRoles:
    keys = tuple(map(folded, columns))
    if wanted.options.text_only:
        return ColumnRoles(text=keys)
    if keys[0] in _FIRST_PIXELS:
        return ColumnRoles()
    return ColumnRoles(image=keys[0])


def _keeping_spaces(file: TableFile) -> TableFile:
    """Spaces at the start of a cell are its own, unless the file pads its header or a quotation mark with them."""
    layout = file.format
    if not isinstance(layout, Delimited) or layout.delimiter == ALIGNED:
        return file
    delimiter = re.escape(layout.delimiter)
    padded_quote = re.compile(f'(?:^|{delimiter}) +"')
    padded_name = re.compile(f"{delimiter} ")
    lines = lines_of(file.path, layout.encoding)
    if any(map(padded_name.search, lines[: file.first_row - 1])) or any(map(padded_quote.search, lines)):
        return file
    return replace(file, format=replace(layout, skip_spaces=False))


def _undivided(file: TableFile, findings: Findings) -> TableFile:
    """A table of one column has nothing to divide, so a comma in it is text, whether or not it was quoted."""
    layout = file.format
    if not isinstance(layout, Delimited) or len(file.header) > 1 or layout.delimiter == ALIGNED:
        return file
    divided = sum(len(cells) > 1 for cells in delimited_rows(file.path, layout, 1, 0))
    if not divided:
        return file
    findings.notice(f"The header has one column, so {{count}} rows with {layout.delimiter!r} were read whole.", divided)
    return replace(file, format=replace(layout, delimiter=_NO_DELIMITER))


def _shown(value: object) -> str:
    """A cell as it is written out again. Of an image that is stored in the table, that is its file's name."""
    if isinstance(value, FailedFormula):
        return value.error
    if isinstance(value, dict) and "bytes" in value:
        return other_cell(value.get("path"))
    return other_cell(value)


class _Table:
    """A table's shards, of which every row that is a record can be gone through."""

    def __init__(self, files: Sequence[TableFile], roles: ColumnRoles, wanted: Wanted) -> None:
        self._files = files
        self._roles = roles
        self._options = wanted.options
        self._shape = wanted.shape
        self._locator = Locator(wanted.options.images or files[0].path.parent)
        self._header = files[0].header
        self._pixel_places = [place for place, name in enumerate(self._header) if _PIXEL.fullmatch(folded(name))]
        self._width = len(self._header)

    def _is_record(self, file: TableFile, converter: RowConverter, values: Sequence[object]) -> bool:
        """People leave empty rows and repeat the header. In a program's table, or in one column, those are records."""
        if not isinstance(file.format, Delimited | Sheet):
            return True
        if len(file.header) == 1:
            is_aligned = isinstance(file.format, Delimited) and file.format.delimiter == ALIGNED
            is_quoted_empty = list(values) == [""] and not is_aligned
            return is_quoted_empty or not is_blank(values)
        return not (is_blank(values) or converter.repeats_header(values))

    def _rows_of(self, file: TableFile) -> Iterator[_TableRow]:
        converter = RowConverter(file, self._roles, self._options)
        text_place = converter.places[self._roles.text[-1]] if self._roles.text else None
        shard = f"{file.path.name}, " if len(self._files) > 1 else ""
        for number, values in raw_rows(file, text_place, self._options, keep_blank=True):
            place = f"{shard}row {number}: {glimpse(values)}"
            if isinstance(values, BadRecordError):
                yield _TableRow(place, [""] * self._width, values)
            elif self._is_record(file, converter, values):
                cells = [_shown(value) for value in values[: self._width]]
                cells += [""] * (self._width - len(cells))
                try:
                    row = SURVEY_ROW if number in file.survey_rows else converter.convert(number, values)
                except BadRecordError as error:
                    row = error
                yield _TableRow(place, cells, row)

    def _rows(self) -> Iterator[_TableRow]:
        for file in self._files:
            with naming_damage(file.path):
                yield from self._rows_of(file)

    def _pending_image(self, entry: _TableRow) -> PendingRecord:
        try:
            row = entry.sound()
            if self._options.slices and (series := self._locator.series(row.image_path)):
                return PendingRecord(series, entry.place, entry.cells)
            image = self._locator.find(row.image_path) if row.image_content is None else row.image_content
        except BadRecordError as error:
            return PendingRecord(error, entry.place, entry.cells)
        return PendingRecord(image, entry.place, entry.cells)

    def _pixels(self, entry: _TableRow, findings: Findings) -> Bytes:
        """The row's pixels, in the order (C, H, W). As in an array, whole numbers are bytes and others are on 0..1."""
        entry.sound()
        cells = [entry.cells[place].strip() for place in self._pixel_places]
        try:
            values = np.array(cells, np.float64)
        except ValueError:
            raise BadRecordError("A pixel is not a number. Correct it.") from None
        scale = (0, 255) if all(map(str.isdecimal, cells)) else None
        stored = Stored(values.reshape(1, *self._shape).transpose(0, 2, 3, 1), scale=scale)
        return convert(stored, replace(self._options, bands=()), findings)[0]

    def _records(self, findings: Findings) -> Iterator[Record]:
        if self._roles.image is not None:
            yield from decoded(map(self._pending_image, self._rows()), self._options, findings)
            return
        for entry in self._rows():
            content = partial(_text_of, entry) if self._roles.text else partial(self._pixels, entry, findings)
            yield converted(entry.place, entry.cells, content, findings)

    def source(self) -> Source:
        """Count the records, and leave out any last columns that have neither a name nor a cell."""
        if not self._roles.used and len(self._pixel_places) != math.prod(self._shape):
            raise InputError(
                f"{self._files[0].path} has {len(self._pixel_places):,} columns of pixels, and the release's images "
                f"are {' × '.join(map(str, self._shape))}. Save the images as an array or as files, which are resized."
            )
        width = max(place for place, name in enumerate(self._header, 1) if name)
        count = 0
        for entry in self._rows():
            count += 1
            while not is_blank(entry.cells[width:]):
                width += 1
        self._width = width
        return Source(self._header[:width], count, self._records)


def _text_of(entry: _TableRow) -> str:
    return checked_text(entry.sound().text)


def _headers(shards: Shards, wanted: Wanted) -> list[Header]:
    headers = []
    for previews in shards:
        header = find_header(previews, _choices(shards[0], wanted))
        if header is None:
            raise _lacking_column(previews, wanted)
        headers.append(header)
        if header.keys != headers[0].keys:
            raise InputError(f"{header.preview.path} has other columns than the first shard. Give one at a time.")
    return headers


def table_source(shards: Shards, wanted: Wanted, findings: Findings) -> Source:
    """`shards` has the ways to read each of the table's files."""
    headers = _headers(shards, wanted)
    columns = _choices(shards[0], wanted)[headers[0].choice]
    roles = _roles(columns, wanted)
    if roles.text:
        refuse_file_names(headers[0], columns[0])
    files = [table_file(header, roles, wanted.options, findings) for header in headers]
    files = [_undivided(_keeping_spaces(replace(file, other_columns=())), findings) for file in files]
    return _Table(files, roles, wanted).source()
