"""Whether a delimited file's quotation marks can be trusted.

Two stray ones would turn all the rows between them into one cell, and so let one record swallow others. Tab-separated
text is often written with no quoting at all, and is then read a line at a time. Any other doubt is a refusal.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from privateset.datasets.findings import Findings
from privateset.datasets.records.units import unit_key
from privateset.datasets.tables.delimited import bare_cells, cells_of_line, rfc_4180
from privateset.datasets.tables.raw import is_blank
from privateset.system.errors import InputError
from privateset.system.labelling import folded

# In a table of one column any line could be a row. A cell there is suspect if it has this many times the usual lines.
_OUTLIER = 20


@dataclass(frozen=True)
class RowShape:
    """What a sound row looks like: its number of cells, its labels' and unit's places, and the declared classes."""

    width: int
    labels: tuple[int, ...] = ()
    classes: frozenset[str] = frozenset()
    unit: int | None = None

    def fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self.width and is_blank(cells[self.width :])


@dataclass(frozen=True)
class Span:
    """One row by the rules of quoting, from line `start` to before `stop`. `fault` says how it breaks those rules."""

    start: int
    stop: int
    cells: list[str]
    fault: str = ""

    @property
    def joins_lines(self) -> bool:
        return self.stop - self.start > 1


def spans_of(lines: Sequence[str], delimiter: str) -> Iterator[Span]:
    """By RFC 4180. A line that breaks its rules is taken on its own, and reading goes on from the next."""
    start = 0
    while start < len(lines):
        offset = start
        reader = rfc_4180((lines[line] for line in range(offset, len(lines))), delimiter)
        try:
            for cells in reader:
                yield Span(start, offset + reader.line_num, cells)
                start = offset + reader.line_num
        except csv.Error as error:
            yield Span(start, start + 1, bare_cells(lines[start], delimiter), str(error))
            start += 1


def _form_of(unit: str) -> str:
    """An id with each run of digits as 9, so that p17 and p2048 are alike."""
    return re.sub(r"\d+", "9", folded(unit))


def _is_prose(cells: Sequence[str]) -> bool:
    """Prose has a space after a comma, or nothing."""
    return not all(cell[:1].strip() for cell in cells[1:])


class _Quotes:
    """A file's rows by the rules of quoting, with the labels and the forms of id that its sound rows have."""

    def __init__(self, lines: Sequence[str], delimiter: str, shape: RowShape) -> None:
        self._lines = lines
        self._delimiter = delimiter
        self._shape = shape
        self.spans = list(spans_of(lines, delimiter))
        sound = [span.cells for span in self.spans if shape.fits(span.cells)]
        self._labels = {place: {folded(row[place]) for row in sound} | shape.classes for place in shape.labels}
        forms = set() if shape.unit is None else {_form_of(row[shape.unit]) for row in sound}
        self._unit_forms = {form for form in forms if "9" in form}
        first = next((line for line in lines if delimiter in line and "sep=" not in line[:5]), "")
        self._is_spaced = first.count(delimiter) == first.count(f"{delimiter} ")

    def _lines_of(self, span: Span) -> list[str]:
        return [line for line in self._lines[span.start : span.stop] if line.strip()]

    def _has_known_labels(self, row: Sequence[str]) -> bool:
        return all(folded(row[place]) in known for place, known in self._labels.items())

    def holds_rows(self, span: Span) -> bool:
        """Whether the lines of one quoted cell look like rows, so that its quotes may be two stray ones.

        A sound cell of several lines has one line with its row's label and unit. A second such line is another row's,
        however many other lines stand around it.
        """
        shape = self._shape
        lines = self._lines_of(span)
        if shape.width == 1:
            return len(lines) > _OUTLIER * (len(self._lines) - len(lines)) / len(self.spans)
        rows = [row for row in (cells_of_line(line, self._delimiter) for line in lines) if shape.fits(row)]
        if self._labels:
            return sum(map(self._has_known_labels, rows)) > 1
        if shape.unit is not None and sum(_form_of(row[shape.unit]) in self._unit_forms for row in rows) > 1:
            return True
        if not self._is_spaced:
            bare = (bare_cells(line, self._delimiter) for line in lines)
            rows = [row for row in bare if shape.fits(row) and not _is_prose(row[: shape.width])]
        return len(rows) > 1 and (2 * len(rows) > len(lines) or len(rows) > _OUTLIER)

    def every_line_is_a_row(self, span: Span) -> bool:
        return all(self._shape.fits(bare_cells(line, self._delimiter)) for line in self._lines_of(span))

    def are_all_stray(self) -> bool:
        """Whether all the joined lines are rows. They must be of several units, so that no one unit can decide this."""
        shape = self._shape
        joined = [span for span in self.spans if span.joins_lines and shape.fits(span.cells)]
        units = {span.start if shape.unit is None else unit_key(span.cells[shape.unit]) for span in joined}
        return len(units) > 1 and shape.width > 1 and all(map(self.every_line_is_a_row, joined))


def is_quoted(path: Path, lines: Sequence[str], delimiter: str, shape: RowShape, findings: Findings) -> bool:
    """Whether the file is read by the rules of quoting, and not a line at a time. Raises if neither is safe."""
    if not any('"' in line for line in lines):
        return True
    quotes = _Quotes(lines, delimiter, shape)
    faults = sum(bool(span.fault) for span in quotes.spans)
    quoted = delimiter != "\t" or not (faults or quotes.are_all_stray())
    for number, span in enumerate(quotes.spans, 1):
        if span.fault and quoted:
            raise InputError(f"Cannot read {path} near row {number}: {span.fault}. Look for an unclosed quote.")
        if not span.joins_lines:
            continue
        if quoted:
            is_doubtful = quotes.holds_rows(span)
        else:  # Its lines will be read as rows, so they must be rows.
            is_doubtful = shape.width == 1 or not (quotes.holds_rows(span) or quotes.every_line_is_a_row(span))
        if is_doubtful:
            raise InputError(
                f"Cannot read {path} near row {number}: a quote on line {span.start + 1} is closed on line "
                f"{span.stop}, and the lines from one to the other may look like rows. If they are, remove the first "
                "quote. If they are one record, save the table as JSON Lines, Parquet or xlsx."
            )
    findings.notice("{count} rows have quotation marks that enclose no cell, and were read as text.", faults)
    return quoted
