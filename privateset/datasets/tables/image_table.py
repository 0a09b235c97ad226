"""Reading a table of images: a column of paths, ids or the images themselves, their labels, and perhaps their units."""

import os
from collections.abc import Iterator
from pathlib import Path

from privateset.datasets.checks.people import columns_that_may_name_people, suggested_unit_pattern
from privateset.datasets.files import SPLITS, SeenFiles, matched
from privateset.datasets.findings import Findings
from privateset.datasets.images.locating import Locator
from privateset.datasets.images.workers import PendingImage, add_entries
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import ImageCollector
from privateset.datasets.records.labels import Label
from privateset.datasets.records.units import Origin
from privateset.datasets.result import ReadRecords
from privateset.datasets.spec import ImageTable
from privateset.datasets.tables.table import Row, placed_rows
from privateset.system.errors import InputError
from privateset.system.labelling import folded


class _Entries:
    """Turns a table's rows into entries to decode."""

    def __init__(self, table: ImageTable, options: ReadOptions, findings: Findings) -> None:
        self._table = table
        self._options = options
        self._findings = findings
        self._locator = Locator(table.image_folder)
        self._seen = SeenFiles(options, findings)
        # For --unit folder: the paths so far, and the folders above each class's first person, with that row.
        self._paths: list[str] = []
        self._folders_above: dict[str | None, tuple[list[str], str]] = {}

    def _folder_of(self, file: str | None, label: Label, place: str) -> str:
        """The folder that holds the file. Above it may be a class and a split, and nothing else that varies."""
        if file is None:
            raise InputError("The table holds its images, so they have no folder. Give --unit a column of ids.")
        *above, person, _ = Path(os.path.abspath(file)).parts
        above = [name for name in above if folded(name) not in SPLITS]
        class_name = folded(label) if isinstance(label, str) and not self._options.multi_label else None
        first_above, first_place = self._folders_above.setdefault(class_name, (above, place))
        if above != first_above:
            raise InputError(
                f"--unit folder cannot tell which folder is the person: compare {first_place} with {place}. In paths "
                f"such as patient/study/image, it is not the last one. Use a pattern such as "
                f"{suggested_unit_pattern(self._paths)}, or a column of ids."
            )
        return person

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
            self._paths.append(typed)
            unit = self._folder_of(file, label, place)
        if file is not None and not self._seen.is_new(file, label, unit, place):
            return None
        return PendingImage(image, place, label, unit, Origin(dict(row.others), path))

    def __iter__(self) -> Iterator[PendingImage]:
        for row_place, row in placed_rows(self._table.files, self._table.roles, self._options, self._findings):
            place = f"{row_place}: {row.image_path[:200]}"
            with self._findings.record(place):
                entry = self._entry(row, place)
                if entry is not None:
                    yield entry


def read_image_table(table: ImageTable, options: ReadOptions, findings: Findings) -> ReadRecords:
    collector = ImageCollector(options, findings)
    for file in table.files:
        collector.watch_columns(columns_that_may_name_people(file.other_columns, table.roles, options))
    add_entries(collector, iter(_Entries(table, options, findings)), table.unit_tag)
    return collector.finish()
