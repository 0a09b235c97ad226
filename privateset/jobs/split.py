"""Writing a training and a test table, with each unit on one side. They are as private as the data."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import tifffile
from PIL import Image

from privateset.datasets.copies import label_entries, sets_of_copies
from privateset.datasets.detect.splits import SPLIT_NOTE, write_settings
from privateset.datasets.detect.tables import IMAGE_COLUMNS
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any
from privateset.datasets.records.identity import names_of, owners, without_copies
from privateset.datasets.records.labels import MIN_UNITS
from privateset.datasets.result import ReadRecords, refuse_questions
from privateset.jobs.admission import Census
from privateset.jobs.sides import Sides, choose_sides
from privateset.releases.release import check_outside_releases
from privateset.system.errors import InputError, check_number, check_whole, listed
from privateset.system.files import StrPath, check_writable, resolve, writing
from privateset.system.labelling import Modality, folded
from privateset.system.options import flag_of, refuse_unknown
from privateset.system.people import RECORD
from privateset.system.processes import Team
from privateset.system.reading_flags import Classes, ReadingFlags, ReadingKeywords
from privateset.system.spreadsheets import as_cell, unused_name, write_rows
from privateset.system.workspaces import recover, staged_output

_NOTE = """\
# Private: do not send

`train.csv` and `test.csv` are real records, from `privateset split`. No unit and no copy is in both.

A cell that a spreadsheet would run as a formula has an apostrophe in front, which privateset takes off while this file
is beside the tables. `PRIVATE-split.settings` says how they are read, so keep the folder whole.
"""
_LABEL_SEPARATORS = "|;^~\t\x1f"


@dataclass
class _Table:
    """Every record's cells by column, and the keywords that read them."""

    columns: dict[str, Sequence[str]] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, cells: Sequence[str]) -> str:
        """Returns the column's name, which gets a number if another column has it."""
        name = unused_name(name, self.columns)
        self.columns[name] = cells
        return name

    def rows(self, rows: Sequence[int]) -> Iterator[list[str]]:
        yield [as_cell(name) for name in self.columns]
        for row in rows:
            yield [as_cell(cells[row]) for cells in self.columns.values()]


def _path_from(out: Path, file: str) -> str:
    whole = Path(os.path.abspath(file))  # noqa: PTH100 (a link keeps its own name)
    path = Path(os.path.relpath(whole, out) if whole.anchor == out.anchor else whole).as_posix()
    try:
        path.encode()
    except UnicodeEncodeError:
        raise InputError(f"The name of {file!a} is not UTF-8, so a table cannot hold it. Rename the file.") from None
    return path


def _add_content(table: _Table, records: ReadRecords, out: Path) -> None:
    """Texts, or the files where they are. Images that have no file will be written as they were converted."""
    options = records.options
    if records.modality == Modality.TEXT:
        label_columns = records.labelling.columns if len(records.labelling.columns) > 1 else ()
        table.add(unused_name("text", label_columns), records.texts)
        return
    if records.files:
        table.add("path", [_path_from(out, file) for file in records.files])
    else:
        table.add("path", [f"images/{_file_name(records, row)}" for row in range(len(records.y))])
    table.keywords |= {"size": options.size, "channels": options.channels, "range": options.range}
    table.keywords |= {"bands": options.bands or None, "slices": options.slices, "axis": options.axis}


def label_separator_for(classes: Sequence[str]) -> str:
    """What to write between several labels in one cell: a mark that is in none of their names."""
    return next(mark for mark in _LABEL_SEPARATORS if not any(mark in name for name in classes))


def _add_multi_labels(table: _Table, records: ReadRecords) -> None:
    classes = records.classes
    given = records.options.label_separator
    if not given and not any("," in name or folded(name) in ("text", *IMAGE_COLUMNS) for name in classes):
        for name, column in zip(classes, records.y.T.tolist(), strict=True):
            table.add(name, list(map(str, column)))
        table.keywords["labels"] = ",".join(classes)
        return
    separator = given or label_separator_for(classes)
    table.add("label", [separator.join(names) for names in names_of(records)])
    table.keywords["label_separator"] = separator


def _add_labels(table: _Table, records: ReadRecords) -> None:
    columns = records.labelling.columns
    if records.schema.multi_label:
        _add_multi_labels(table, records)
    elif records.modality != Modality.TEXT or len(columns) == 1:
        table.add("label", [records.classes[label] for label in records.y.tolist()])
    elif not columns:
        table.keywords["no_labels"] = True
    else:
        rows = [records.labelling.rows[label] for label in records.y.tolist()]
        table.keywords["label_column"] = [table.add(name, [row[i] for row in rows]) for i, name in enumerate(columns)]
    options = records.options
    table.keywords["ordered"] = options.ordered or None
    if options.bins:
        table.keywords["bins"] = list(options.bins)
    elif options.values:
        table.keywords["classes"] = {name: list(values) for name, values in options.values.items()}
    elif options.classes and "labels" not in table.keywords:
        table.keywords["classes"] = list(options.classes)


def _add_other_columns(table: _Table, records: ReadRecords) -> dict[str, str]:
    """The data's own columns, but for those that are there already. Returns their new names by their folded ones."""
    options = records.options
    if records.modality == Modality.TEXT:
        content = {"text"} & {folded(name) for name in options.text_column or ["text"]}
    else:
        content = {"path"} if folded(options.image_column or "path") == "path" else set()
    labels = {folded(name) for name in options.labels or options.label_column or ["label"]}
    written = (content | labels) & {folded(name) for name in table.columns}
    new_names = {}
    for name in dict.fromkeys(name for row in records.cells for name in row):
        cells = [row.get(name, "") for row in records.cells]
        if folded(name) not in written:
            new_names[folded(name)] = table.add(name, cells)
    return new_names


def _add_unit(table: _Table, records: ReadRecords, kept_columns: Mapping[str, str]) -> None:
    options = records.options
    if options.unit:
        name = None if options.unit_pattern else kept_columns.get(folded(options.unit))
        ids = [records.unit_ids[unit] for unit in owners(records).tolist()]
        table.keywords["unit"] = name or table.add(options.unit, ids)
    elif options.by_record:
        table.keywords["unit"] = RECORD
    sign = records.sign
    # The holder's report can then still tell how many records a person has.
    if sign and sign.certain and sign.ids and folded(sign.name) not in map(folded, table.columns):
        table.add(sign.name, sign.ids)


def _table_of(records: ReadRecords, out: Path) -> _Table:
    table = _Table()
    _add_content(table, records, out)
    _add_labels(table, records)
    _add_unit(table, records, _add_other_columns(table, records))
    content, *others = table.columns
    if records.modality == Modality.TEXT and (
        content != "text" or any(folded(name) in IMAGE_COLUMNS for name in others)
    ):
        table.keywords["text_column"] = content
    table.keywords = {name: value for name, value in table.keywords.items() if value is not None}
    return table


def _flags(keywords: Mapping[str, Any]) -> str:
    """The keywords as they would be typed."""
    words = []
    for name, value in keywords.items():
        flag = flag_of(name)
        if value is True:
            words.append(flag)
        elif isinstance(value, dict):
            words += [word for column, names in value.items() for word in (flag, f"{column}={','.join(names)}")]
        elif name == "label_column":
            words += [word for column in value for word in (flag, column)]
        else:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(words)


def _file_name(records: ReadRecords, row: int) -> str:
    return f"{row}.tif" if records.options.slices else f"{row}.png"


def _write_images(records: ReadRecords, rows: Sequence[int], folder: Path) -> None:
    """A volume's slices, of which `rows` has the first, are the pages of one file."""
    folder.mkdir()
    for row in rows:
        images = records.x[row : row + records.slices].permute(0, 2, 3, 1).squeeze(3).numpy()
        if records.options.slices:
            photometric = "rgb" if images.ndim == 4 else "minisblack"
            tifffile.imwrite(folder / _file_name(records, row), images, photometric=photometric, metadata=None)
        else:
            Image.fromarray(images[0]).save(folder / _file_name(records, row))


def _summary(records: ReadRecords, rows: list[int]) -> dict[str, Any]:
    _, labels = label_entries(records.y[rows])
    classes = dict(zip(records.classes, labels.bincount(minlength=len(records.classes)).tolist(), strict=True))
    return {"records": len(rows), "units": len(owners(records)[rows].unique()), "classes": classes}


def _refuse_copies_across_units(records: ReadRecords) -> None:
    """Dropping one unit's record for another's would let that unit change what the release has of the first."""
    if records.owner is None:
        return
    for rows in sets_of_copies(records):
        if len(units := records.owner[rows].unique().tolist()) > 1:
            first, second = (records.unit_ids[unit] for unit in units[:2])
            raise InputError(
                f"--drop-copies cannot drop a record that several units have, as {first} and {second} do: one unit "
                "would then remove another's record, which voids the guarantee. If they are one person, give them one "
                "id. Otherwise leave out --drop-copies."
            )


class SplitKeywords(ReadingKeywords, total=False):
    classes: Classes | None
    no_labels: bool


def split(
    data: Data,
    out: StrPath,
    *,
    test_fraction: float = 0.2,
    drop_copies: bool = False,
    seed: int = 0,
    **options: Unpack[SplitKeywords],
) -> dict[str, Any]:
    """Write `train.csv` and `test.csv` into the new folder `out`, and return what `privateset split --json` prints.

    The keywords are the flags of `privateset split`. It spends nothing, and its output is as private as the data.

    Raises:
        InputError: Bad input. Nothing was written.
    """
    refuse_unknown("split", options, ReadingFlags)
    fraction = check_number("--test-fraction", test_fraction, 0.001, 0.999)
    seed = check_whole("--seed", seed, 0, 2**64)
    reading = replace(ReadOptions.of(options), keep_cells=True)
    folder = resolve(out)
    recover(folder)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{out} already exists. Remove it or choose another --out.")
    check_outside_releases(folder, "--out")
    check_writable(folder)

    records = read_any(data, reading)
    refuse_questions(records.questions)
    if drop_copies:
        _refuse_copies_across_units(records)
    sides = choose_sides(records, fraction, seed, drop_copies)
    if not (sides.train and sides.test):
        raise InputError(
            f"The {records.units:,} units are too few to hold out {fraction:g} of them. Check --unit, or choose "
            "another --test-fraction or --seed."
        )

    if records.slices > 1:  # A volume has one row.
        sides = Sides(
            sides.train[:: records.slices], sides.test[:: records.slices], sides.overlapping // records.slices
        )
    table = _table_of(records, folder)
    writes_images = records.modality != Modality.TEXT and not records.files
    with writing(folder), staged_output(folder) as draft:
        draft.mkdir(0o700)
        (draft / SPLIT_NOTE).write_text(_NOTE, encoding="utf-8")
        converted = writes_images or records.options.converted
        write_settings(draft, table.keywords, records, _vetted_classes(records), converted)
        if writes_images:
            _write_images(records, [*sides.train, *sides.test], draft / "images")
        write_rows(draft / "train.csv", table.rows(sides.train))
        write_rows(draft / "test.csv", table.rows(sides.test))

    summaries = {"train": _summary(records, sides.train), "test": _summary(records, sides.test)}
    for side, summary in summaries.items():
        if lacking := [name for name, count in summary["classes"].items() if not count]:
            holder_log.warning(f"{side}.csv has no record of {listed(lacking, 10)}, which have too few units.")
    if sides.overlapping:
        holder_log.warning(f"{sides.overlapping:,} held-out records are copies of training ones, and were left out.")
    dropped = len(records.y) // records.slices - len(sides.train) - len(sides.test)
    return {"out": str(out), "dropped": dropped, "private": False, **summaries, "flags": _flags(table.keywords)}


def _vetted_classes(records: ReadRecords) -> list[str]:
    """The label values that had enough units in the whole data, of which the training table has only a part."""
    if len(records.labelling.columns) > 1:
        return [value for values in records.labelling.columns.values() for value in values]
    census = Census.of(without_copies(records), Team())
    return [name for name, units in census.by_class.items() if units >= MIN_UNITS]
