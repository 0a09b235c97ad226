"""A CSV that lists images: `path`, `label` and perhaps a unit column. Paths are relative to the CSV."""

import contextlib
from pathlib import Path

from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError
from privateset.datasets.images import read_image
from privateset.datasets.options import folded
from privateset.datasets.tables import read_table


def _locate(folder: Path, cell: str) -> Path:
    """The file as typed or, failing that, without outer spaces and with Windows separators turned."""
    if not cell.strip() or "\0" in cell:
        raise BadRecordError("The path is empty or is not text. Give each row its image.")
    for file in (folder / cell, folder / cell.strip().replace("\\", "/")):
        with contextlib.suppress(OSError):  # A cell may be too long to be a path.
            if file.is_file():
                return file
    raise BadRecordError("The file does not exist. Correct its path, which is relative to the CSV.")


def read_manifest(collector: Collector, path: Path) -> None:
    options, findings = collector.options, collector.findings
    label_column, unit = folded(options.label_column or "label"), folded(options.unit or "")
    # These two units need no column, but one of that name comes first.
    needs_column = unit not in ("", "folder", "patientid")
    table = read_table(path, ["path", label_column, *[unit] * needs_column], findings)
    from_column = bool(unit) and unit in table.header
    if unused := [name for name in table.header if name not in ("", "path", label_column, unit)]:
        hint = "" if unit or options.scoring else " If one says whose record it is, name it with --unit."
        findings.notice(f"These columns were not used: {', '.join(unused)}.{hint}")
    width = max(index for index, name in enumerate(table.header) if name) + 1
    seen: set[tuple[int, int]] = set()
    for number, row in table.rows:
        cells = dict(zip(table.header, row, strict=False))
        if list(map(folded, row)) == table.header:
            findings.notice("Skipped {count} repeats of the header.")
            continue
        place = f"row {number}: {cells.get('path', '')[:200]}"
        with collector.record(place):
            if len(row) < width or any(cell.strip() for cell in row[len(table.header) :]):
                raise BadRecordError(f"The row does not have the header's {width} cells. Quote any that hold a comma.")
            file = _locate(path.parent, cells["path"])
            tag = options.unit if unit == "patientid" and not from_column else None
            x, owner = read_image(file, collector, tag)
            status = file.stat()
            if status.st_ino and (status.st_dev, status.st_ino) in seen:
                raise BadRecordError("The image is listed twice, and would be protected less. Keep one row for it.")
            seen.add((status.st_dev, status.st_ino))
            if unit and not tag:
                owner = cells[unit] if from_column else file.parent.name
            collector.add_one(x, cells[label_column], owner, place)
