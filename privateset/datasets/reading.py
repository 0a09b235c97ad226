"""From `DATA`, in whatever container, to records."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from privateset.datasets import benchmarks, folders, idx, manifest, npz, objects, texts
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.tables import is_table, read_table
from privateset.privacy.records import Records, Texts
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath, is_clutter
from privateset.system.labelling import folded
from privateset.system.memory import needing_memory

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


def _read_table(path: Path, options: ReadOptions, findings: Findings) -> Records | Texts:
    """A table with a `path` column lists images, unless it is known to be text."""
    of_text, of_images = texts.columns_of(options), manifest.columns_of(options)
    text_only = options.wants_text
    unlabelled = not options.label_columns and options.classes is None
    layouts = [of_images] * (not text_only) + [of_text] + [texts.columns_of(options, labelled=False)] * unlabelled
    needs = ", ".join(of_text) + f" (or for images {', '.join(of_images)})" * (not text_only)
    table = read_table(path, layouts, findings, needs)
    if layouts[table.layout] is of_images and ("text" not in table.header or table.has("path")):
        manifest.read_manifest(collector := Collector(options, findings), table)
        return collector.finish()
    if layouts[table.layout] != of_text and sum(map(bool, table.names)) > len(layouts[table.layout]):
        raise InputError(
            f"{path} has no column named label, and has {', '.join(table.names)[:500]}. Name the labels with "
            "--label-column, or pass --no-labels to generate text without any."
        )
    return texts.read_texts(table, layouts[table.layout], options, findings)


def _read(data: Data, options: ReadOptions, findings: Findings) -> Records | Texts:
    if isinstance(data, str | os.PathLike):
        if options.unit_ids is not None:
            raise InputError("With a path, unit must be 'folder' or a column's name, and not a list of ids.")
        try:
            if table := _table_at(findings.source, options.test):
                return _read_table(table, options, findings)
            _read_path(collector := Collector(options, findings), findings.source)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or data}: {reason(error)}. Check the path.") from None
        return collector.finish()
    if options.unit and options.unit_ids is None:
        raise InputError("With arrays or a Dataset, unit must be a list with one id for each record.")
    if isinstance(data, Dataset):
        return objects.read_dataset(data, options, findings)
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise InputError(f"The data must be a path, (x, y) arrays or a torch Dataset, not a {type(data).__name__}.")
    return objects.read_pair(*data, options, findings)


def read_any(data: Data, options: ReadOptions, most_places: int | None = 25) -> Records | Texts:
    """Read every record, or raise one `InputError` that lists every problem, with `most_places` places for each."""
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
    with needing_memory(f"Reading {source}", "Use a machine with more memory or, for images, a smaller --size."):
        return _read(data, options, Findings(source, options.skip_bad, most_places, options.team))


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
    for number, cells in table.rows(used, used[: len(wanted) - bool(options.unit)], options):
        collector.add("-", [cells[name] for name in labels], options.unit and cells[used[-1]], f"row {number}")
    return collector.finish()


def read_labels(data: Data, options: ReadOptions, needed: bool) -> tuple[Tensor, tuple[str, ...], Tensor | None]:
    """For counting: the labels, the classes and the units. A table or a list may have labels and nothing else."""
    found: Records | Texts | None = None
    if isinstance(data, str | os.PathLike) and options.unit_ids is None:
        table = _table_at(os.fspath(data), test=False)
        found = _table_of_labels(table, options, needed) if table else None
    elif objects.are_labels(data):
        data = ["-"] * len(data), data if needed else None  # type: ignore[arg-type]
    found = found or read_any(data, options)
    if needed and len(found.classes) == 1:
        raise InputError("A histogram needs labels. Give them, or ask for a count.")
    return found.y, found.classes, found.owner


def read_text(data: Data, options: ReadOptions) -> Texts:
    found = read_any(data, replace(options, text_only=True))
    assert isinstance(found, Texts)
    return found
