"""From `DATA`, in whatever container, to records."""

import os
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from privateset.datasets import benchmarks, folders, idx, manifest, npz, objects, texts
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.tables import is_table, read_table
from privateset.errors import InputError, reason
from privateset.files import StrPath, is_clutter
from privateset.labelling import folded
from privateset.privacy.records import Records, Texts

Data = StrPath | tuple[Any, Any] | Dataset[Any]

_KINDS = (
    "a table of text and label (CSV, TSV, JSON Lines, Parquet or xlsx), a folder with one subfolder a class, "
    "a folder of IDX files, an .npz file, or a CSV of path and label"
)


def _refuse_unit(options: ReadOptions, source: str) -> None:
    if options.unit:
        raise InputError(
            f"{source} does not say whose each record is, so --unit {options.unit} cannot apply. "
            "Use class/person/image folders, a CSV with a unit column, or an .npz file with an array of ids."
        )


def _read_path(collector: Collector, text: str) -> None:
    path, options = Path(text).expanduser(), collector.options
    if not text or not path.exists():
        if text.lower() not in benchmarks.BENCHMARKS:
            raise InputError(f"{text!r} does not exist. Give {_KINDS}; or one of {', '.join(benchmarks.BENCHMARKS)}.")
        _refuse_unit(options, text)
        benchmarks.read_benchmark(collector, text.lower())
    elif path.is_file() and path.suffix.lower() == ".npz":
        npz.read_npz(collector, path)
    elif not path.is_dir():
        raise InputError(f"Cannot read {text}. Give {_KINDS}. Unpack an archive first.")
    elif idx.idx_files(path):
        _refuse_unit(options, text)
        idx.read_idx(collector, path)
    elif folder := benchmarks.cifar_folder(path):
        _refuse_unit(options, text)
        benchmarks.read_cifar(collector, folder)
    else:
        folders.read_folder(collector, path)


def _table_at(text: str, test: bool) -> Path | None:
    """The table that the path is, or the one for this split in a folder of tables."""
    path = Path(text).expanduser()
    if not (text and path.is_dir()):
        return path if is_table(path) else None
    entries = [entry for entry in path.iterdir() if not is_clutter(entry.name)]
    tables = [entry for entry in entries if is_table(entry)]
    if not tables or any(entry.is_dir() for entry in entries) or idx.idx_files(path) or benchmarks.cifar_folder(path):
        return None
    split = "test" if test else "train"
    found = [table for table in tables if table.name.lower().partition(".")[0] == split]
    if len(found) != 1:
        raise InputError(f"{text} has {len(found)} tables named {split}, and no class folders. Give one table's path.")
    return found[0]


def _read_table(path: Path, options: ReadOptions, findings: Findings, text_only: bool) -> Records | Texts:
    """A table with a `path` column lists images, unless it is known to be text."""
    of_text, of_images = texts.columns_of(options), manifest.columns_of(options)
    text_only = text_only or options.no_labels or options.text_column is not None
    unlabelled = not options.label_columns and options.classes is None
    layouts = [of_images] * (not text_only) + [of_text] + [texts.columns_of(options, labelled=False)] * unlabelled
    needs = ", ".join(of_text) + f" (or for images {', '.join(of_images)})" * (not text_only)
    table = read_table(path, layouts, findings, needs)
    if layouts[table.layout] is of_images:
        manifest.read_manifest(collector := _image_collector(options, findings, text_only), table)
        return collector.finish()
    if layouts[table.layout] != of_text and sum(map(bool, table.names)) > len(layouts[table.layout]):
        raise InputError(
            f"{path} has no column named label, and has {', '.join(table.names)[:500]}. Name the labels with "
            "--label-column, or pass --no-labels to generate text without any."
        )
    return texts.read_texts(table, layouts[table.layout], options, findings)


def _read_texts_given(data: Any, options: ReadOptions, findings: Findings) -> Texts | None:
    """A pair or a Dataset, if its first record is a text."""
    if isinstance(data, Dataset):
        if isinstance(data, IterableDataset) or not (isinstance(data, Sized) and len(data)):
            return None
        first = objects.fetch(data, 0)
        if not (isinstance(first, list | tuple) and first and isinstance(first[0], str)):
            return None
        names, items = getattr(data, "classes", None), [objects.fetch(data, index) for index in range(len(data))]
        if names is not None and not isinstance(first[-1], str):
            items = [(item[0], names[int(item[-1])]) if isinstance(item, list | tuple) else item for item in items]
        return texts.read_items(items, True, options, findings)
    x, y = data
    if isinstance(x, str) or not (isinstance(x, Sized) and getattr(x, "ndim", 1) == 1 and len(x)):
        return None
    if not any(isinstance(text, str) for text in data[0]):
        return None
    if y is not None and not (isinstance(y, Sized) and len(y) == len(x)):
        raise InputError(f"There are {len(x):,} texts, but not as many labels. Give one label for each, or None.")
    labels = [None] * len(x) if y is None else getattr(y, "to_numpy", lambda: data[1])()
    return texts.read_items(zip(data[0], labels, strict=True), y is not None, options, findings)


def read_any(
    data: Data, options: ReadOptions, most_places: int | None = 25, text_only: bool = False
) -> Records | Texts:
    """Read every record, or raise one `InputError` that lists every problem, with `most_places` places for each."""
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    findings = Findings("the data" if path is None else path, options.skip_bad, most_places, options.team)
    if path is not None:
        if options.unit_ids is not None:
            raise InputError("With a path, unit must be 'folder' or a column's name, and not a list of ids.")
        try:
            if table := _table_at(path, options.test):
                return _read_table(table, options, findings, text_only)
            _read_path(collector := _image_collector(options, findings, text_only), path)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {reason(error)}. Check the path.") from None
    elif options.unit and options.unit_ids is None:
        raise InputError("With arrays or a Dataset, unit must be a list with one id for each record.")
    elif not (isinstance(data, Dataset) or (isinstance(data, tuple | list) and len(data) == 2)):
        raise InputError(f"The data must be a path, (x, y) arrays or a torch Dataset, not a {type(data).__name__}.")
    elif found := _read_texts_given(data, options, findings):
        return found
    elif isinstance(data, Dataset):
        objects.read_dataset(collector := _image_collector(options, findings, text_only), data)
    else:
        objects.read_pair(collector := _image_collector(options, findings, text_only), *data)
    return collector.finish()


def _image_collector(options: ReadOptions, findings: Findings, text_only: bool) -> Collector:
    if text_only or options.no_labels or options.text_column is not None:
        raise InputError(
            f"Text is needed here, and {findings.source} is not a table that exists (CSV, TSV, JSON Lines, Parquet or "
            "xlsx). Check the path. For images, leave out the flags for text."
        )
    if len(options.label_columns) > 1:
        raise InputError("--label-column can be given only once for images: an image has one label.")
    return Collector(options, findings)


def read(data: Data, options: ReadOptions) -> Records:
    """As `read_any`, where only images will do."""
    found = read_any(data, options)
    if isinstance(found, Texts):
        raise InputError("The data is text, and images are needed here. For text, see docs/text.md.")
    return found


def read_like(shape: Sequence[int], data: Data, options: ReadOptions, flag: str) -> Records:
    """Real records, which must have the shape of a release or of other records."""
    records = read(data, options)
    if records.shape != tuple(shape):
        channels, height, width = shape
        raise InputError(
            f"The images of {flag} are {' × '.join(map(str, records.shape))}, where {channels} × "
            f"{height} × {width} are needed. Convert them with --size {height}x{width} --channels {channels}."
        )
    return records


def _table_of_labels(path: Path, options: ReadOptions, needed: bool) -> Texts | None:
    """A table's label columns alone. If they are not `needed`, they only find its header."""
    _, *wanted = texts.columns_of(options)
    findings = Findings(os.fspath(path), options.skip_bad, 25, options.team)
    layouts = [wanted] if needed else [wanted, texts.columns_of(options, labelled=False)]
    table = read_table(path, layouts, findings, ", ".join(wanted))
    if table.layout:
        return None
    used = [folded(name) for name in wanted]
    labels = used[: len(used) - bool(options.unit)] * needed
    collector = texts.TextCollector(options, findings, labels)
    for number, cells in table.rows(used):
        collector.add("-", [cells[name] for name in labels], options.unit and cells[used[-1]], f"row {number}")
    return collector.finish()


def read_labels(data: Data, options: ReadOptions, needed: bool) -> tuple[Tensor, tuple[str, ...], Tensor | None]:
    """For counting: the labels, the classes and the units. A table or a list may have labels and nothing else."""
    found: Records | Texts | None = None
    if isinstance(data, str | os.PathLike) and options.unit_ids is None:
        table = _table_at(os.fspath(data), test=False)
        found = _table_of_labels(table, options, needed) if table else None
    elif isinstance(data, Sized) and not isinstance(data, Dataset) and len(data) and all(map(np.isscalar, data)):
        data = ["-"] * len(data), data if needed else None
    found = found or read_any(data, options)
    if needed and len(found.classes) == 1:
        raise InputError("A histogram needs labels. Give them, or ask for a count.")
    return found.y, found.classes, found.owner


def read_text(data: Data, options: ReadOptions) -> Texts:
    found = read_any(data, options, text_only=True)
    assert isinstance(found, Texts)
    return found
