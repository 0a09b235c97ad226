"""Rows of delimited text. `detect/quoting.py` has refused the files in which a stray quote would join two rows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from privateset.datasets.encodings import decoded
from privateset.datasets.spec import ALIGNED, Delimited
from privateset.datasets.tables.raw import content_of
from privateset.system.spreadsheets import from_cell

_ENCLOSED = re.compile(r' *"((?:[^"]|"")*+)"')


def lines_of(path: Path, encoding: str) -> list[str]:
    return list(io.StringIO(decoded(content_of(path), encoding), newline=""))


def rfc_4180(lines: Iterable[str], delimiter: str, skip_spaces: bool = True) -> "csv.Reader":  # type: ignore[name-defined]
    """A parser that raises `csv.Error` where the rules of quoting are broken."""
    csv.field_size_limit(2**31 - 1)  # The limit on a cell is checked a row at a time, so that it can be skipped.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)


def bare_cells(line: str, delimiter: str) -> list[str]:
    """A line's cells, where only quotation marks around a whole cell are not text."""
    cells = []
    for cell in line.rstrip("\r\n").split(delimiter):
        enclosed = _ENCLOSED.fullmatch(cell)
        cells.append(enclosed[1].replace('""', '"') if enclosed else cell)
    return cells


def cells_of_line(line: str, delimiter: str) -> list[str]:
    """One line on its own: by the rules of quoting if it keeps them, and otherwise bare."""
    try:
        return next(rfc_4180([line], delimiter))
    except csv.Error:
        return bare_cells(line, delimiter)


def aligned_cells(line: str, width: int, text_place: int | None) -> list[str]:
    """A line whose columns are aligned with spaces. A single space is inside a cell only where it has to be."""
    line = line.strip()
    cells = re.split(r"\s{2,}|\t", line)
    if len(cells) == width:
        return cells
    if text_place is None:
        return line.split()
    *before, rest = line.split(None, text_place) or [""]
    return before + rest.rsplit(None, width - text_place - 1)


def delimited_rows(path: Path, layout: Delimited, width: int, text_place: int | None) -> Iterator[list[str]]:
    lines = lines_of(path, layout.encoding)
    if layout.escaped:
        return ([from_cell(cell) for cell in cells] for cells in rfc_4180(lines, layout.delimiter, skip_spaces=False))
    if layout.delimiter == ALIGNED:
        return (aligned_cells(line, width, text_place) for line in lines)
    if layout.quoted:
        return rfc_4180(lines, layout.delimiter, layout.skip_spaces)
    return (cells_of_line(line, layout.delimiter) for line in lines)
