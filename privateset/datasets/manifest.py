"""A table that lists images: `path`, `label` and perhaps a unit column. Paths are relative to the CSV."""

import contextlib
from pathlib import Path

from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError
from privateset.datasets.images import read_image
from privateset.datasets.options import ReadOptions
from privateset.datasets.tables import Table
from privateset.labelling import folded


def _locate(folder: Path, cell: str) -> Path:
    """The file as typed or, failing that, without outer spaces and with Windows separators turned."""
    if not cell.strip() or "\0" in cell:
        raise BadRecordError("The path is empty or is not text. Give each row its image.")
    for file in (folder / cell, folder / cell.strip().replace("\\", "/")):
        with contextlib.suppress(OSError):  # A cell may be too long to be a path.
            if file.is_file():
                return file
    raise BadRecordError("The file does not exist. Correct its path, which is relative to the CSV.")


def columns_of(options: ReadOptions) -> list[str]:
    # These two units need no column, but one of that name comes first.
    needs_column = folded(options.unit or "") not in ("", "folder", "patientid")
    return ["path", *(options.label_columns or ["label"]), *[options.unit or ""] * needs_column]


def read_manifest(collector: Collector, table: Table) -> None:
    options, path = collector.options, table.path
    label_column, unit = folded(columns_of(options)[1]), folded(options.unit or "")
    from_column = bool(unit) and unit in table.header
    used = ["path", label_column, *[unit] * from_column]
    table.note_unused(used, options)
    seen: set[tuple[int, int]] = set()
    for number, cells in table.rows(used):
        place = f"row {number}: {cells['path'][:200]}"
        with collector.record(place):
            file = _locate(path.parent, cells["path"])
            tag = options.unit if unit == "patientid" and not from_column else None
            status = file.stat()
            if status.st_ino and (status.st_dev, status.st_ino) in seen:
                raise BadRecordError("The image is listed twice, and would be protected less. Keep one row for it.")
            seen.add((status.st_dev, status.st_ino))
            owner = (cells[unit] if from_column else file.parent.name) if unit and not tag else None
            if tag or collector.wants(owner, place):
                x, tagged = read_image(file, collector, tag)
                collector.add_one(x, cells[label_column], tagged if tag else owner, place)
