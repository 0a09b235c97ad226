"""A table of images: a column of paths, ids or the images themselves, their labels, and perhaps their units."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from privateset.datasets import suggestions
from privateset.datasets.collector import Collector
from privateset.datasets.decoding import Entry, read_entries
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.grids import NotText
from privateset.datasets.locating import Locator
from privateset.datasets.marks import label_columns, labels_in
from privateset.datasets.options import ReadOptions
from privateset.datasets.paths import SPLITS, Listed, matched
from privateset.datasets.result import ReadRecords
from privateset.datasets.tables import Table
from privateset.datasets.units import Origin
from privateset.system.errors import InputError
from privateset.system.labelling import folded


def columns_of(options: ReadOptions, image: str) -> list[str]:
    # These two units need no column, but one of that name comes first.
    needs_column = not options.unit_pattern and folded(options.unit or "") not in ("", "folder", "patientid")
    return [image, *label_columns(options), *[options.unit or ""] * needs_column]


def _content(cell: str) -> tuple[Any, str]:
    """The image, if the cell holds it, and its path. Hugging Face keeps either or both."""
    if not isinstance(cell, NotText):
        return None, cell
    if not isinstance(cell.value, dict):
        if cell.value is None or isinstance(cell.value, list | tuple):
            raise BadRecordError(f"The image is {cell}. Give a file's name or its bytes.")
        return cell.value, ""
    content, name = cell.value.get("bytes"), cell.value.get("path")
    return content if isinstance(content, bytes) else None, name if isinstance(name, str) else ""


class _Rows:
    """`image` is the images' column. `other_splits` are folders beside the table, whose files are not wanted."""

    def __init__(
        self, tables: Sequence[Table], image: str, options: ReadOptions, findings: Findings, other_splits: Sequence[str]
    ) -> None:
        self._tables, self._image, self._options, self._findings = tables, folded(image), options, findings
        self._labels, unit = [folded(name) for name in label_columns(options)], folded(options.unit or "")
        self._unit = "" if options.unit_pattern else unit
        self._by_column = bool(self._unit) and (unit not in ("folder", "patientid") or tables[0].has(unit))
        self.tag = options.unit if self._unit == "patientid" and not self._by_column else None
        self._locate, self._listed = Locator(options.images or tables[0].path.parent), Listed(options, findings)
        self._other_splits, self._above = other_splits, dict[Any, tuple[list[str], str]]()
        self.names: list[str] = []
        content = [self._image, *self._labels]
        self.for_people = [name for table in tables for name in table.columns_for_people(content, options)]

    def _folder(self, file: str, label: Any, place: str) -> str:
        """Above a person's folder there may be a class and a split. Anything else that varies may be the person."""
        *above, person, _ = Path(os.path.abspath(file)).parts
        above = [name for name in above if folded(name) not in SPLITS]
        first, where = self._above.setdefault(folded(label) if isinstance(label, str) else None, (above, place))
        if above != first:
            flag = suggestions.unit_pattern(self.names)
            raise InputError(
                f"--unit folder cannot tell which folder is the person: compare {where} with {place}. In paths such "
                f"as patient/study/image, it is not the last one. Use a pattern such as {flag}, or a column of ids."
            )
        return person

    def _entry(self, cells: dict[str, str], extras: dict[str, str], row: str) -> Entry | None:
        options, (content, name) = self._options, _content(cells[self._image])
        place, typed = f"{row}: {name[:200]}", name.strip().replace("\\", "/").removeprefix("./")
        if typed.partition("/")[0] in self._other_splits:
            return None
        file = self._locate(name) if content is None else None
        self.names.append(typed)
        patterned = file and (options.label_pattern or options.unit_pattern)
        paths = (typed, self._locate.relative(file)) if file and patterned else (typed,)
        if options.label_pattern:
            label: Any = matched(options.label_pattern, "--label-pattern", paths)
        else:
            [label] = labels_in(cells, self._labels, options)
        unit = cells[self._unit] if self._by_column else None
        if options.unit_pattern:
            unit = matched(options.unit_pattern, "--unit-pattern", paths)
        elif self._unit == "folder" and not self._by_column:
            if file is None:
                raise InputError("The table holds its images, so they have no folder. Give --unit a column of ids.")
            unit = self._folder(file, label, place)
        if file is None:
            return Entry(content, label, unit, place, Origin(extras, typed))
        if not self._listed.is_new(file, label, unit, place):
            return None
        return Entry(file, label, unit, place, Origin(extras, self._locate.relative(file)))

    def __iter__(self) -> Iterator[Entry]:
        used = [self._image, *self._labels, *[self._unit] * self._by_column]
        self._tables[0].note_unused(used)
        for table in self._tables:
            for number, cells, extras in table.rows(used, self._labels, self._options, [self._image], self.for_people):
                row = f"{table.path.name}, " * (len(self._tables) > 1) + f"row {number}"
                with self._findings.record(f"{row}: {cells[self._image][:200]}"):
                    if entry := self._entry(cells, extras, row):
                        yield entry


def read_manifest(
    tables: Sequence[Table], image: str, options: ReadOptions, findings: Findings, other_splits: Sequence[str]
) -> ReadRecords:
    collector, rows = Collector(options, findings), _Rows(tables, image, options, findings, other_splits)
    collector.units.watch_columns(rows.for_people)
    read_entries(collector, rows, rows.tag)
    return collector.finish()
