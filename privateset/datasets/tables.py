"""A table in any format: finding its header, and its rows as cells by column. Every cell stays text."""

import gzip
import io
import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from privateset.datasets import frames, grids
from privateset.datasets.delimited import decode, delimited, our_own
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.grids import Columns, Grid, NotText, Row, as_plain_text
from privateset.datasets.limits import MAX_CELL, MAX_TABLE_BYTES
from privateset.datasets.options import ReadOptions
from privateset.datasets.splits import SPLIT_NOTE
from privateset.releases.release import is_release
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.labelling import folded
from privateset.system.people import kind_of_name
from privateset.system.spreadsheets import unused_name

_TITLE_ROWS, _SAMPLE = 30, 2000
_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xlsm", *_JSON)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return _suffix(path) in _SUFFIXES and path.is_file()


def is_written_by_us(path: Path) -> bool:
    """Whether a table's cells were escaped for spreadsheets, as in a release or by `split`."""
    return path.suffix == ".csv" and (is_release(path.parent) or (path.parent / SPLIT_NOTE).is_file())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """The formats' libraries raise errors of many types for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"Cannot read {path}: {reason(error)}. Check the file, or save it as a UTF-8 CSV.") from None


def _grids(path: Path, findings: Findings) -> list[Grid]:
    if path.suffix.lower() == ".parquet":
        return [frames.parquet(str(path))]
    grids.check_unpacked(path.stat().st_size)
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        with gzip.open(io.BytesIO(content)) as file:
            grids.check_unpacked(file.seek(MAX_TABLE_BYTES + 1))
        content = gzip.decompress(content)
    if _suffix(path) == ".parquet":
        return [frames.parquet(io.BytesIO(content))]
    if _suffix(path) in (".xlsx", ".xlsm") or content.startswith(b"PK\x03\x04"):
        return grids.workbook(content)
    if _suffix(path) in _JSON:
        return grids.json_lines(decode(content, path.name, findings))
    if is_written_by_us(path):
        return [our_own(content)]
    return delimited(path, content, findings)


def _under(names: Sequence[str], path: Path, found: Sequence[Grid]) -> Grid:
    """A table without a header, under `names`."""
    if any(grid.named for grid in found):
        raise InputError(f"{path} names its own columns. Leave out --columns.")

    def fitting(grid: Grid) -> int:
        rows = islice(_filled(grid, None), _TITLE_ROWS)
        return sum(isinstance(row, list) and Columns(len(names), (), frozenset()).fit(row) for _, row in rows)

    if not fitting(best := max(found, key=fitting)):
        raise InputError(f"The rows of {path} do not have {len(names)} cells. Give --columns a name for each.")
    return replace(best, rows=lambda columns: chain([(0, list(names))], best.rows(columns)), named=True)


def grids_of(path: Path, findings: Findings, names: Sequence[str] = ()) -> list[Grid]:
    """Each way to read a file. `names` are those of `--columns`."""
    with _reading(path):
        found = _grids(path, findings)
        return [_under(names, path, found)] if names else found


def _filled(grid: Grid, columns: Columns | None) -> Iterator[Row]:
    return ((n, row) for n, row in grid.rows(columns) if not isinstance(row, list) or any(map(str.strip, row)))


def first_rows(path: Path, found: Sequence[Grid]) -> list[list[str]]:
    """The header and some rows, by the likeliest way to read them. They are only for suggesting flags."""

    def of(grid: Grid) -> list[list[str]]:
        rows = [row for _, row in islice(_filled(grid, None), 200 if grid.images else _SAMPLE) if isinstance(row, list)]
        width = statistics.mode(map(len, rows)) if rows else 0
        return [row for row in rows if len(row) == width]

    with _reading(path):
        return max(map(of, found), key=lambda rows: (bool(rows) and len(rows[0]) > 1, len(rows)), default=[])


class TableRow(NamedTuple):
    """`cells` are by folded name. `extras` are by the header's own names, and no check applies to them."""

    number: int
    cells: dict[str, str]
    extras: dict[str, str]


@dataclass(frozen=True)
class Table:
    """`names` are the header's cells, and `layout` is the position of the wanted list of columns that it has."""

    path: Path
    names: list[str]
    layout: int
    _grid: Grid
    _above: int
    _findings: Findings

    @property
    def header(self) -> list[str]:
        return [folded(name) for name in self.names]

    def is_patchy(self, name: str) -> bool:
        """Whether only some JSON records have this key."""
        return name in self._grid.patchy

    def silent(self) -> "Table":
        """For a first look at the rows, whose problems are reported when they are read."""
        return replace(self, _findings=Findings.silent())

    def has(self, name: str) -> bool:
        """Whether there is a column that changes how the table is read. In JSON, all the records must agree on it."""
        if self.is_patchy(name):
            raise InputError(
                f"Only some records of {self.path} have the key {name!r}, which decides how all are read. Give it to "
                "all or to none." + " If they are texts, add --text-column text." * (name == "path")
            )
        return name in self.header

    def unused(self, used: Sequence[str]) -> list[str]:
        return [name for name in self.header if name and name not in used]

    def note_unused(self, used: Sequence[str]) -> None:
        if unused := self.unused(used):
            self._findings.notice(f"These columns were not used: {', '.join(unused)[:300]}.")

    def columns_for_people(self, content: Collection[str], options: ReadOptions) -> list[str]:
        """The columns that may name people, other than those of the records' `content` and labels."""
        expected = folded(options.expected_unit or "")
        others = [name for name in self.names if name and folded(name) not in content]
        return [name for name in others if kind_of_name(name) or folded(name) == expected]

    def _extra_places(self, extra: Collection[str], options: ReadOptions) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, name in enumerate(self.names):
            if name and (options.keep_cells or name in extra):
                places[unused_name(name, places) if self.header.count(folded(name)) > 1 else name] = place
        return places

    def rows(
        self,
        used: Sequence[str],
        labels: Sequence[str],
        options: ReadOptions,
        rich: Collection[str] = (),
        extra: Collection[str] = (),
    ) -> Iterator[TableRow]:
        """Each sound row, with its cells in the `used` columns, `labels` among them. Other rows are findings.

        Only the labels and the `rich` columns may hold a `NotText`.
        """
        header, findings = self.header, self._findings
        if twice := [name for name in used if header.count(name) > 1]:
            raise InputError(f"{self.path} has two columns named {twice[0]!r}. Rename one.")
        findings.notice("Skipped {count} rows above the header.", self._above)
        places = {name: header.index(name) for name in used}
        width = max(index for index, name in enumerate(header) if name) + 1
        declared = frozenset(map(folded, chain(options.classes or (), *options.values.values())))
        columns = Columns(
            width, tuple(places[name] for name in labels), declared, places.get(folded(options.unit or ""))
        )
        rich = {*labels, *rich}
        extra_places = self._extra_places(extra, options)
        with _reading(self.path):
            for number, row in islice(_filled(self._grid, columns), self._above + 1, None):
                try:
                    if isinstance(row, BadRecordError):
                        raise row
                    if self._grid.sheet:  # A sheet's cells keep their columns, however many are filled.
                        row = [*row, *[""] * len(header)][: len(header)]
                    if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
                        raise BadRecordError(
                            f"The row does not have the header's {width} cells. Quote any that hold a comma."
                        )
                    cells = {name: row[place] for name, place in places.items()}
                    _check_cells(cells, rich)
                except BadRecordError as error:
                    findings.bad_record(error, f"row {number}: {_glimpse(row)}")
                    continue
                if all(len(cell) < 1000 and folded(cell) == name for cell, name in zip(row, header, strict=False)):
                    findings.notice("Skipped {count} repeats of the header.")
                else:
                    extras = {name: as_plain_text(row[place]) for name, place in extra_places.items()}
                    yield TableRow(number, cells, extras)


def _glimpse(row: list[str] | BadRecordError) -> str:
    return ",".join(cell[:60] for cell in row)[:60] if isinstance(row, list) else "unreadable"


def _check_cells(cells: dict[str, str], rich: Collection[str]) -> None:
    for name, cell in cells.items():
        if isinstance(cell, NotText) and name not in rich:
            raise BadRecordError(f"The {name} is {cell}. Give it one plain value.")
        if len(cell) > MAX_CELL:
            raise BadRecordError(f"The {name} has more than {MAX_CELL:,} characters. Shorten it.")


def find_header(path: Path, ways: Sequence[Grid], layouts: Sequence[Sequence[str]], findings: Findings) -> Table | None:
    """The first row that has all the columns of a layout, preferring the earlier `layouts`."""
    with _reading(path):
        heads = [
            (grid, above, [name.strip() for name in row], {folded(name) for name in row if len(name) < 1000})
            for grid in ways
            for above, (_, row) in enumerate(islice(_filled(grid, None), 1 if grid.named else _TITLE_ROWS))
            if isinstance(row, list)
        ]
    found = [
        Table(path, row, layout, grid, above, findings)
        for layout, columns in enumerate(layouts)
        for grid, above, row, names in heads
        if set(map(folded, columns)) <= names
    ]
    # A record further down cannot replace the header. Only a title of one word, just above it, gives way.
    found.sort(key=lambda table: (table._above + (len(layouts[table.layout]) == 1), table.layout))
    if by_sheet := {table._grid.sheet: table for table in reversed(found)}:
        best = min(by_sheet.values(), key=lambda table: table.layout)
        if len(sheets := sorted(name for name, table in by_sheet.items() if table.layout == best.layout)) > 1:
            raise InputError(f"{path} has records on the sheets {', '.join(sheets)}. Keep them on one sheet.")
        return best
    return None
