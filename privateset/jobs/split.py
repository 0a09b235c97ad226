"""A training and a test table, with each unit and each set of copies on one side. They are as private as the data."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from privateset.datasets.copies import names_of, owners, sets_of_copies
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any
from privateset.datasets.tables import SPLIT_NOTE
from privateset.models.classifiers import as_marks
from privateset.privacy.records import Records
from privateset.releases.release import check_outside_releases
from privateset.system.errors import InputError, check_number
from privateset.system.files import StrPath, check_writable, resolve, staged, writing
from privateset.system.labelling import TEXT, folded
from privateset.system.options import RunOptions
from privateset.system.spreadsheets import as_cell, write_rows

_NOTE = """\
# Private: do not send

`train.csv` and `test.csv` are real records, from `privateset split`. No unit and no copy is in both.
A cell that a spreadsheet would run as a formula has an apostrophe in front, which privateset takes off while this file
is beside the tables.
"""


def _groups(records: Records, copies: Sequence[Sequence[int]]) -> NDArray[Any]:
    """Each record's group. Units that share a copy are one."""
    owner = owners(records).numpy()
    pairs = owner[np.array([(rows[0], row) for rows in copies for row in rows[1:]], int).reshape(-1, 2)]
    links = coo_array((np.ones(len(pairs)), pairs.T), shape=(records.units,) * 2)
    return connected_components(links, directed=False)[1][owner]


def _held_out(groups: NDArray[Any], marks: NDArray[Any], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Groups in a random order, each held out if that brings the classes nearer to their shares."""
    counts = np.zeros((groups.max() + 1, marks.shape[1] + 1), np.float32)
    np.add.at(counts, groups, np.c_[marks, ~marks.any(1)])
    totals, held = counts.sum(0, dtype=float), np.zeros(len(counts), bool)
    wanted = np.maximum(fraction * totals, totals > 1)
    left = wanted.copy()
    for group in np.random.default_rng(seed).permutation(len(counts)):
        own = counts[group]
        if (own * (2 * left - own) / totals.clip(1)).sum() > 0 and (wanted - left + own < totals)[own > 0].all():
            held[group], left = True, left - own
    return held[groups]


def _images(records: Records, kept: NDArray[Any], out: Path, draft: Path) -> Iterator[str]:
    """The files where they are. Images that have none are written, as they were converted."""
    for row in kept:
        if records.files:
            file = Path(os.path.abspath(records.files[row]))  # noqa: PTH100 (a link keeps its own name)
            yield Path(os.path.relpath(file, out) if file.anchor == out.anchor else file).as_posix()
        else:
            (draft / "images").mkdir(exist_ok=True)
            Image.fromarray(records.x[row].permute(1, 2, 0).squeeze(2).numpy()).save(draft / f"images/{row}.png")
            yield f"images/{row}.png"


def _label_cells(records: Records) -> tuple[list[str], list[Sequence[Any]], list[str]]:
    """The labels' columns, each record's cells in them, and the flags that read those."""
    y, columns = records.y.tolist(), list(records.labelling.columns)
    if records.schema.several:
        if any("," in name or as_cell(name) != name or folded(name) in ("path", "text") for name in records.classes):
            cells: list[Sequence[Any]] = [["\x1f".join(names)] for names in names_of(records)]
            mark = next(mark for mark in "|;^~\t\x1f" if not any(mark in name for name in records.classes))
            return ["label"], [[cell.replace("\x1f", mark)] for [cell] in cells], ["--label-separator", mark]
        return list(records.classes), y, ["--labels", ",".join(records.classes)]
    if records.kind != TEXT or len(columns) == 1:
        return ["label"], [[records.classes[label]] for label in y], []
    flags = [part for name in columns for part in ("--label-column", name)]
    return columns, [records.labelling.rows[label] for label in y], flags or ["--no-labels"]


def split(data: Data, out: StrPath, fraction: float, drop_copies: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the options for reading, and the seed."""
    options, folder = RunOptions.of(given), resolve(out)
    fraction, reading = check_number("--test-fraction", fraction, 0.001, 0.999), ReadOptions.of(options)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{out} already exists. Remove it or choose another --out.")
    check_outside_releases(folder, "--out")
    check_writable(folder)
    records = read_any(data, reading)
    copies, names, keep = sets_of_copies(records), list(names_of(records)), np.ones(len(records.y), bool)
    for same in copies * drop_copies:
        keep[same] = False
        keep[same[0]] = len({names[row] for row in same}) == 1  # Of copies that disagree, none can be trusted.
    kept, marks = keep.nonzero()[0], as_marks(records.y, len(records.classes)).numpy()
    held = _held_out(_groups(records, copies)[kept], marks[kept], fraction, options.seed) if len(kept) else keep[:0]
    if held.all() or not held.any():
        raise InputError(
            f"The {records.units:,} units, with those that share a copy taken together, are too few to hold out "
            f"{fraction:g} of each class. Check --unit, or choose another --test-fraction."
        )
    header, labels, flags = _label_cells(records)
    unit, owner = [reading.unit] if reading.unit else [], owners(records).numpy()
    found: dict[str, Any] = {"out": str(out), "dropped": len(keep) - len(kept), "private": False}
    with writing(folder), staged(folder) as draft:
        draft.mkdir(0o700)
        (draft / SPLIT_NOTE).write_text(_NOTE, encoding="utf-8")
        for side, rows in (("train", kept[~held]), ("test", kept[held])):
            text = records.kind == TEXT
            firsts = (records.texts[row] for row in rows) if text else _images(records, rows, folder, draft)
            table = [["text" if text else "path", *header, *unit]]
            for row, first in zip(rows, firsts, strict=True):
                table.append([first, *labels[row], *(records.unit_ids[owner[row]] for _ in unit)])
            write_rows(draft / f"{side}.csv", ([as_cell(str(cell)) for cell in row] for row in table))
            classes = dict(zip(records.classes, marks[rows].sum(0).tolist(), strict=True))
            found[side] = {"records": len(rows), "units": len(set(owner[rows])), "classes": classes}
    if lacking := [name for name, count in found["test"]["classes"].items() if not count]:
        holder_log.warning(f"The test table has no record of {', '.join(lacking[:10])}, which have too few units.")
    return found | {"flags": shlex.join([*flags, *(part for name in unit for part in ("--unit", name))])}
