"""Finding a table's header, and settling with it how that one file is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from privateset.datasets.checks.damage import naming_damage
from privateset.datasets.checks.people import columns_that_may_name_people
from privateset.datasets.detect.previews import TITLE_ROWS, Preview
from privateset.datasets.detect.quoting import RowShape, is_quoted
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import ColumnRoles, Delimited, Json, Sheet, TableFile
from privateset.datasets.tables.delimited import lines_of
from privateset.datasets.tables.table import declared_labels
from privateset.system.errors import InputError
from privateset.system.labelling import folded


@dataclass(frozen=True)
class Header:
    """A row that has all the columns of one of the wanted lists.

    Attributes:
        number: The row's number, as an editor shows it.
        rows_above: How many rows that are not blank stand above it.
        choice: The position of that list among the wanted ones.
    """

    preview: Preview
    names: list[str]
    number: int
    rows_above: int
    choice: int

    @property
    def keys(self) -> list[str]:
        return [folded(name) for name in self.names]

    def has(self, key: str) -> bool:
        """Whether there is a column that changes how the table is read. In JSON, all the records must agree on it."""
        if key in self.preview.patchy:
            hint = " If they are texts, add --text-column text." if key == "path" else ""
            raise InputError(
                f"Only some records of {self.preview.path} have the key {key!r}, which decides how all are read. "
                f"Give it to all or to none.{hint}"
            )
        return key in self.keys

    def cells(self, key: str) -> Iterator[str]:
        """One column's cells, from the rows that have them."""
        place = self.keys.index(key)
        with naming_damage(self.preview.path):
            for _, cells in islice(self.preview.rows(), self.rows_above + 1, None):
                if place < len(cells) and cells[place].strip() != self.names[place]:
                    yield cells[place]


def _candidates(preview: Preview, wanted: Sequence[Sequence[str]]) -> Iterator[Header]:
    searched = 1 if preview.starts_with_header or preview.is_aligned else TITLE_ROWS
    for rows_above, (number, cells) in enumerate(preview.first_rows(searched)):
        keys = {folded(cell) for cell in cells if len(cell) < 1000}
        for choice, columns in enumerate(wanted):
            is_title = preview.is_aligned and len(columns) == 1 and not preview.starts_with_header
            if set(map(folded, columns)) <= keys and not is_title:
                yield Header(preview, [cell.strip() for cell in cells], number, rows_above, choice)


def find_header(previews: Sequence[Preview], wanted: Sequence[Sequence[str]]) -> Header | None:
    """The first row that has all the columns of one of the `wanted` lists, of which the earlier are preferred."""

    def rank(header: Header) -> tuple[int, int]:
        """A record further down cannot replace the header. Only a title of one word, just above it, gives way."""
        is_one_word = len(wanted[header.choice]) == 1
        return header.rows_above + is_one_word, header.choice

    headers = sorted((header for preview in previews for header in _candidates(preview, wanted)), key=rank)
    by_sheet: dict[str, Header] = {}
    for header in headers:
        layout = header.preview.format
        by_sheet.setdefault(layout.name if isinstance(layout, Sheet) else "", header)
    if not by_sheet:
        return None
    best = min(by_sheet.values(), key=lambda header: header.choice)
    sheets = sorted(name for name, header in by_sheet.items() if header.choice == best.choice)
    if len(sheets) > 1:
        raise InputError(f"{best.preview.path} has records on the sheets {', '.join(sheets)}. Keep them on one sheet.")
    return best


def _survey_rows(header: Header) -> tuple[int, ...]:
    """Under its header, Qualtrics writes a row of questions and, in CSV, a row of ids for importing."""
    below = header.preview.first_rows(header.rows_above + 3)[header.rows_above + 1 :]
    if len(below) == 2 and all(cell.startswith('{"ImportId"') for cell in below[1][1] if cell):
        return below[0][0], below[1][0]
    if below and ("responseid", "Response ID") in zip(header.keys, below[0][1], strict=False):
        return (below[0][0],)
    return ()


def _with_quoting(
    header: Header, layout: Delimited, roles: ColumnRoles, options: ReadOptions, findings: Findings
) -> Delimited:
    keys = header.keys
    shape = RowShape(
        width=max(place for place, key in enumerate(keys, 1) if key),
        labels=tuple(keys.index(key) for key in roles.labels),
        classes=declared_labels(options),
        unit=None if roles.unit is None else keys.index(roles.unit),
    )
    path = header.preview.path
    return replace(layout, quoted=is_quoted(path, lines_of(path, layout.encoding), layout.delimiter, shape, findings))


def table_file(header: Header, roles: ColumnRoles, options: ReadOptions, findings: Findings) -> TableFile:
    """All that reading this file needs."""
    preview = header.preview
    for key in roles.used:
        if header.keys.count(key) > 1:
            raise InputError(f"{preview.path} has two columns named {key!r}. Rename one.")
    findings.notice("Skipped {count} rows above the header.", header.rows_above)
    if options.keep_cells:
        others = [name for name in header.names if name]
    else:
        others = columns_that_may_name_people(header.names, roles, options)
    names = header.names
    layout = preview.format
    if isinstance(layout, Json):
        names = [name for name in names if folded(name) in roles.used or name in others]
    if isinstance(layout, Delimited) and not (layout.escaped or preview.is_aligned):
        layout = _with_quoting(header, layout, roles, options, findings)
    return TableFile(preview.path, layout, tuple(names), header.number + 1, tuple(others), _survey_rows(header))
