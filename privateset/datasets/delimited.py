"""Delimited text as people and spreadsheets save it. How a row is read never depends on another row."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import chardet

from privateset.datasets.findings import Findings
from privateset.datasets.grids import Columns, Grid, Row
from privateset.datasets.labels import unit_key
from privateset.system.errors import InputError
from privateset.system.labelling import folded
from privateset.system.spreadsheets import from_cell

_DELIMITERS = ",;\t|"
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ENCLOSED = re.compile(r' *"((?:[^"]|"")*+)"')
# In a table of one column any line could be a row. A cell there is suspect if it has this many times the usual lines.
_OUTLIER = 20


def as_unicode(content: bytes) -> tuple[str, bool]:
    """Also says whether it was Windows-1252."""
    encoding = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)["encoding"]
    return content.decode(encoding or "utf-8"), encoding == "Windows-1252"


def decode(content: bytes, name: str, findings: Findings) -> str:
    text, legacy = as_unicode(content)
    if legacy:
        _refuse_mixed_encodings(content, name)
        findings.notice(f"{name} is not UTF-8, and was read as Windows-1252.")
    return text


def _refuse_mixed_encodings(content: bytes, name: str) -> None:
    """One row that is not UTF-8 must not garble the accents of those that are."""
    first: dict[bool, int] = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.isascii():
            first.setdefault(line.decode(errors="ignore").encode() == line, number)
    if len(first) == 2:
        raise InputError(
            f"{name} mixes encodings: line {first[True]} is UTF-8, and line {first[False]} is not. "
            "Correct that line, or save the whole file as UTF-8."
        )


@dataclass(frozen=True)
class _Span:
    """The cells of the lines from `start` to before `stop`, or why the quotes on line `start` enclose no cell."""

    start: int
    stop: int
    cells: list[str]
    fault: str = ""


@dataclass(frozen=True)
class _KnownCells:
    """What the table's rows hold: the folded labels by their column's place, and the forms of its numbered ids."""

    labels: dict[int, set[str]]
    unit_forms: set[str]

    def has_labels(self, row: list[str]) -> bool:
        return all(folded(row[place]) in known for place, known in self.labels.items())


def _form_of(unit: str) -> str:
    """An id with each run of digits as 9, so that p17 and p2048 are alike."""
    return re.sub(r"\d+", "9", folded(unit))


def _is_prose(cells: Sequence[str]) -> bool:
    """Prose has a space after a comma, or nothing."""
    return not all(cell[:1].strip() for cell in cells[1:])


@dataclass(frozen=True)
class _Reading:
    """A file's lines under one delimiter. `declared` says that the first is Excel's `sep=`."""

    path: Path
    lines: Sequence[str]
    delimiter: str
    declared: bool
    findings: Findings

    def _reader(self, start: int, stop: int) -> "csv.Reader":  # type: ignore[name-defined]
        lines = map(self.lines.__getitem__, range(start, stop))
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def _bare(self, line: int) -> list[str]:
        """A line on its own, where only quotes round a whole cell are not text."""
        cells = self.lines[line].rstrip("\r\n").split(self.delimiter)
        return [found[1].replace('""', '"') if (found := _ENCLOSED.fullmatch(cell)) else cell for cell in cells]

    def _spans(self, start: int, stop: int) -> Iterator[_Span]:
        """By the rules of RFC 4180. A line that breaks them is taken on its own, and reading goes on from the next."""
        while start < stop:
            reader, first = self._reader(start, stop), start
            try:
                for cells in reader:
                    yield _Span(start, first + reader.line_num, cells)
                    start = first + reader.line_num
            except csv.Error as error:
                yield _Span(start, start + 1, self._bare(start), str(error))
                start += 1

    @cached_property
    def _all(self) -> list[_Span]:
        return list(self._spans(self.declared, len(self.lines)))

    def _alone(self, line: int) -> _Span:
        return next(self._spans(line, line + 1))

    @cached_property
    def _is_spaced(self) -> bool:
        """Whether the file's first row has a space after each delimiter, as prose has after a comma."""
        first = next((line for line in self.lines[self.declared :] if self.delimiter in line), "")
        return first.count(self.delimiter) == first.count(f"{self.delimiter} ")

    def _holds_rows(self, span: _Span, columns: Columns, known: _KnownCells) -> bool:
        """Whether the lines of one quoted cell look like rows, so that its quotes may be two stray ones.

        A sound cell of several lines has one line with its row's label and unit. A second such line is another row's,
        however many other lines stand around it.
        """
        lines = [line for line in range(span.start, span.stop) if self.lines[line].strip()]
        if columns.width == 1:
            return len(lines) > _OUTLIER * (len(self.lines) - len(lines)) / len(self._all)
        rows = [self._alone(line).cells for line in lines]
        fitting = [row for row in rows if columns.fit(row)]
        if known.labels:
            return sum(map(known.has_labels, fitting)) > 1
        if columns.unit is not None and sum(_form_of(row[columns.unit]) in known.unit_forms for row in fitting) > 1:
            return True
        if not self._is_spaced:
            fitting = [
                row for row in map(self._bare, lines) if columns.fit(row) and not _is_prose(row[: columns.width])
            ]
        return len(fitting) > 1 and (2 * len(fitting) > len(rows) or len(fitting) > _OUTLIER)

    def _only_stray_pairs(self, columns: Columns) -> bool:
        """Whether every line is a row, though quotes join some. One unit's records must not be able to make it so."""
        joined = [span for span in self._all if span.stop - span.start > 1 and columns.fit(span.cells)]
        lines = (line for span in joined for line in range(span.start, span.stop) if self.lines[line].strip())
        owners = {span.start if columns.unit is None else unit_key(span.cells[columns.unit]) for span in joined}
        return len(owners) > 1 and columns.width > 1 and all(columns.fit(self._bare(line)) for line in lines)

    def _settled(self, columns: Columns) -> Iterator[_Span]:
        """Tab-separated text is often written with no quoting, so there a stray quote is text. Elsewhere it is refused.

        A file that breaks the rules of quoting was not written by them, so its lines that look like rows are rows.
        """
        whole = [span.cells for span in self._all if columns.fit(span.cells)]
        labels = {place: {folded(row[place]) for row in whole} | columns.classes for place in columns.labels}
        unit_forms = set() if columns.unit is None else {_form_of(row[columns.unit]) for row in whole}
        known = _KnownCells(labels, {form for form in unit_forms if "9" in form})
        unquoted = self.delimiter == "\t" and (any(span.fault for span in self._all) or self._only_stray_pairs(columns))
        for span in self._all:
            if span.fault and not unquoted:
                raise self._refusal(span, f"{span.fault}. Look for an unclosed quote.")
            doubtful = unquoted and columns.width == 1
            if span.stop - span.start == 1 or not (doubtful or self._holds_rows(span, columns, known)):
                yield span
            elif unquoted and not doubtful:
                yield from map(self._alone, range(span.start, span.stop))
            else:
                raise self._refusal(
                    span,
                    f"a quote on line {span.start + 1} is closed on line {span.stop}, and the lines from one to the "
                    "other look like rows. If they are, remove the first quote. If they are one record, save the table "
                    "as JSON Lines, Parquet or xlsx.",
                )

    def _refusal(self, span: _Span, cause: str) -> InputError:
        return InputError(f"Cannot read {self.path} near row {self._all.index(span) + 1 + self.declared}: {cause}")

    def rows(self, columns: Columns | None) -> Iterator[Row]:
        csv.field_size_limit(2**31 - 1)  # The limit on a cell is checked a row at a time, so that it can be skipped.
        spans = self._settled(columns) if columns else self._spans(self.declared, len(self.lines))
        for number, span in enumerate(spans, 1 + self.declared):
            if columns and span.fault:
                self.findings.notice("{count} rows have quotation marks that enclose no cell, and were read as text.")
            yield number, span.cells


def delimited(path: Path, content: bytes, findings: Findings) -> list[Grid]:
    """The file under each usual delimiter."""
    text = decode(content, path.name, findings)
    lines, declared = list(io.StringIO(text, newline="")), re.match(r'"?sep=([^"\r\n])"?[\r\n]', text, re.I)
    usual = sorted(_DELIMITERS, key=lambda delimiter: delimiter != "\t" or ".tsv" not in path.name.lower())
    return [Grid(_Reading(path, lines, d, bool(declared), findings).rows) for d in (declared[1] if declared else usual)]


def our_own(content: bytes) -> Grid:
    """A table that `split` or a release wrote. It follows RFC 4180, so no quotation mark in it is stray."""

    def rows(_: Columns | None) -> Iterator[Row]:
        csv.field_size_limit(2**31 - 1)
        lines = io.StringIO(content.decode("utf-8-sig"), newline="")
        for number, cells in enumerate(csv.reader(lines, strict=True), 1):
            yield number, [from_cell(cell) for cell in cells]

    return Grid(rows, named=True)
