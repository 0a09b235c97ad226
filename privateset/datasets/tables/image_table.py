"""Reading a table of images: a column of paths, ids or the images themselves, their labels, and perhaps their units."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from privateset.datasets.checks.origins import PersonFolders
from privateset.datasets.convert.labels import Label
from privateset.datasets.files import SeenFiles, matched
from privateset.datasets.findings import Findings
from privateset.datasets.images.locating import Locator
from privateset.datasets.images.workers import PendingImage, add_entries
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import Collector, ImageCollector
from privateset.datasets.records.units import Origin
from privateset.datasets.spec import ImageTable
from privateset.datasets.tables.table import Row, placed_rows


class _Entries:
    """Turns a table's rows into entries to decode."""

    def __init__(self, table: ImageTable, options: ReadOptions, findings: Findings) -> None:
        self._table = table
        self._options = options
        self._findings = findings
        self._locator = Locator(table.image_folder)
        self._seen = SeenFiles(options, findings)
        self._folders = PersonFolders(options)

    def _entry(self, row: Row, place: str) -> PendingImage | None:
        """The row's entry, or None if it belongs to another split or repeats a file."""
        options = self._options
        typed = row.image_path.strip().replace("\\", "/").removeprefix("./")
        if typed.partition("/")[0] in self._table.other_splits:
            return None
        image = self._locator.find(row.image_path) if row.image_content is None else row.image_content
        file = image if isinstance(image, str) else None
        path = typed if file is None else self._locator.relative(file)
        if options.label_pattern:
            label: Label = matched("--label-pattern", options.label_pattern, (typed, path))
        else:
            [label] = row.labels_for(options)
        unit = row.unit
        if options.unit_pattern:
            unit = matched("--unit-pattern", options.unit_pattern, (typed, path))
        elif options.by_folder and self._table.roles.unit is None:
            self._folders.check(file, typed, label, place)
            unit = Path(os.path.abspath(str(file))).parts[-2]
        if file is not None and not self._seen.is_new(file, label, unit, place):
            return None
        return PendingImage(image, place, label, unit, Origin(dict(row.others), path))

    def __iter__(self) -> Iterator[PendingImage]:
        for row_place, row in placed_rows(self._table.files, self._table.roles, self._options, self._findings):
            place = f"{row_place}: {row.image_path[:200]}"
            with self._findings.record(place):
                series = self._locator.series(row.image_path) if self._options.slices else ()
                rows = [replace(row, image_path=self._locator.relative(file)) for file in series] or [row]
                yield from filter(None, [self._entry(row_of_file, place) for row_of_file in rows])


def read_image_table(table: ImageTable, options: ReadOptions, findings: Findings) -> Collector:
    collector = ImageCollector(options, findings)
    add_entries(collector, iter(_Entries(table, options, findings)), table.unit_tag)
    return collector
