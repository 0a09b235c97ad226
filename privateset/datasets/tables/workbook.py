"""Rows of an xlsx sheet, through openpyxl."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from privateset.datasets.convert.cells import FailedFormula
from privateset.datasets.limits import MAX_SHEET_ROWS
from privateset.datasets.tables.raw import check_unpacked, content_of, is_blank

_MERGED_RANGE = re.compile(rb"<(?:\w+:)?mergeCell\s[^>]*?ref=.([A-Z]+[0-9]+:[A-Z]+[0-9]+)")


def _shown(cell: Any) -> object:
    """A cell's value as the sheet shows it. A number that is formatted as 007 keeps its zeros."""
    if cell.data_type == "e":
        return FailedFormula(cell.value)
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


class Workbook:
    """A workbook that is read as a stream. Formulas give their saved values."""

    def __init__(self, path: Path) -> None:
        content = content_of(path)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_unpacked(sum(member.file_size for member in archive.infolist()))
        self._reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
        with warnings.catch_warnings(action="ignore"):  # They are about styles, which are not read.
            self._reader.read()
        self.sheet_names = [sheet.title for sheet in self._reader.wb.worksheets]

    def rows(self, name: str, width: int) -> Iterator[tuple[int, list[object]]]:
        """The first `width` cells of each row that has anything in them."""
        previous = None
        # With the limits given, a size that the file states cannot cut the sheet short or make it endless.
        stored_rows = self._reader.wb[name].iter_rows(max_row=MAX_SHEET_ROWS + 1, max_col=width)
        for number, cells in enumerate(stored_rows, 1):
            if number > MAX_SHEET_ROWS:
                raise ValueError(f"the sheet {name} goes past the limit of {MAX_SHEET_ROWS:,} rows")
            if cells is previous:  # openpyxl fills a gap with one empty row, over and over.
                continue
            previous = cells
            values = [None if cell.value is None else _shown(cell) for cell in cells]
            if not is_blank(values):
                yield number, values

    def _merged_ranges(self, name: str) -> dict[int, list[CellRange]]:
        """The ranges by their first row. openpyxl gives them only for a sheet that it loads whole."""
        [part] = [link.target for sheet, link in self._reader.parser.find_sheets() if sheet.name == name]
        ranges = defaultdict(list)
        for reference in _MERGED_RANGE.findall(self._reader.archive.read(part)):
            merged = CellRange(reference.decode())
            ranges[merged.min_row].append(merged)
        return ranges

    def records(self, name: str, width: int, first_row: int) -> Iterator[tuple[int, list[object]]]:
        """The rows from `first_row` on. A merged cell's value, which is stored once, is in every row that it spans."""
        merged_ranges = self._merged_ranges(name)
        spanning: dict[int, tuple[int, object]] = {}
        for number, values in self.rows(name, width):
            if number < first_row:
                continue
            for merged in merged_ranges.get(number, ()):
                for place in range(merged.min_col - 1, min(merged.max_col, width)):
                    spanning[place] = (merged.max_row, values[merged.min_col - 1])
            for place, (last_row, value) in spanning.items():
                if number <= last_row:
                    values[place] = value
            yield number, values
