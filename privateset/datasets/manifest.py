"""A table that lists images: `path`, `label` and perhaps a unit column. Paths are relative to the CSV."""

import contextlib
import os
from pathlib import Path

from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError
from privateset.datasets.folders import SPLITS
from privateset.datasets.images import read_image
from privateset.datasets.labels import unit_key
from privateset.datasets.options import ReadOptions
from privateset.datasets.tables import Table
from privateset.system.errors import InputError
from privateset.system.labelling import folded


def _locate(folder: Path, cell: str) -> Path:
    """The file as typed or, failing that, without outer spaces and with Windows separators turned."""
    if not cell.strip() or "\0" in cell:
        raise BadRecordError("The path is empty or is not text. Give each row its image.")
    for file in (folder / cell, folder / cell.strip().replace("\\", "/")):
        with contextlib.suppress(OSError, UnicodeError):  # A cell may be too long to be a path.
            if file.is_file():
                return file
    raise BadRecordError("The file does not exist. Correct its path, which is relative to the CSV.")


def columns_of(options: ReadOptions) -> list[str]:
    # These two units need no column, but one of that name comes first.
    needs_column = folded(options.unit or "") not in ("", "folder", "patientid")
    return ["path", *(options.label_columns or ["label"]), *[options.unit or ""] * needs_column]


class _Listed:
    """The files that the rows have named so far."""

    def __init__(self) -> None:
        self._claims: dict[tuple[int, int], tuple[str, str]] = {}
        self._above: dict[str, tuple[list[str], str]] = {}

    def check_new(self, file: Path, label: str, owner: str | None) -> None:
        """A repeat can be left out only if it agrees with the first row. Otherwise their order would choose."""
        status, claim = file.stat(), (folded(label), unit_key(owner or ""))
        identity = status.st_dev, status.st_ino
        if status.st_ino and identity in self._claims:
            same = self._claims[identity] == claim
            how = "and would be protected less" if same else "with another label or unit"
            raise BadRecordError(f"The image is listed twice, {how}. Keep one row for it.", skippable=same)
        self._claims[identity] = claim

    def check_folder_is_a_person(self, file: Path, label: str, place: str) -> None:
        """Above a person's folder there may be a class and a split. Anything else that varies may be the person."""
        above = [name for name in Path(os.path.normpath(file)).parts[:-2] if folded(name) not in SPLITS]
        first, where = self._above.setdefault(folded(label), (above, place))
        if above != first:
            raise InputError(
                f"--unit folder cannot tell which folder is the person: compare {where} with {place}. In paths such "
                "as patient/study/image, it is not the last one. Add a column of people's ids, and name it with --unit."
            )


def read_manifest(collector: Collector, table: Table) -> None:
    options, path = collector.options, table.path
    label_column, unit = folded(columns_of(options)[1]), folded(options.unit or "")
    from_column = (unit in ("folder", "patientid") and table.has(unit)) or len(columns_of(options)) > 2
    tag = options.unit if unit == "patientid" and not from_column else None
    used, listed = ["path", label_column, *[unit] * from_column], _Listed()
    table.note_unused(used, options)
    rows = list(table.rows(used, [label_column], options))
    collector.expect(len(rows))
    for number, cells in rows:
        place, label = f"row {number}: {cells['path'][:200]}", cells[label_column]
        with collector.record(place):
            file = _locate(path.parent, cells["path"])
            owner = (cells[unit] if from_column else file.parent.name) if unit and not tag else None
            listed.check_new(file, label, owner)
            if unit == "folder" and not from_column:
                listed.check_folder_is_a_person(file, label, place)
            if tag:
                x, owner = read_image(file, collector, tag)
                collector.add_one(x, label, owner, place)
            elif collector.shard.takes(owner, cells["path"]):
                collector.keep_one(read_image(file, collector)[0], label, owner, place)
