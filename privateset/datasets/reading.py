"""From `DATA`, in whatever container, to records."""

import os
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from privateset.datasets import benchmarks, folders, idx, manifest, npz, objects
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.errors import InputError, reason
from privateset.files import StrPath
from privateset.privacy.records import Records

Data = StrPath | tuple[Any, Any] | Dataset[Any]

_KINDS = "a folder with one subfolder a class, a folder of IDX files, an .npz file, or a CSV of path and label"


def _refuse_unit(options: ReadOptions, source: str) -> None:
    if options.unit:
        raise InputError(
            f"{source} does not say whose each record is, so --unit {options.unit} cannot apply. "
            "Use class/person/image folders, a CSV with a unit column, or an .npz file with an array of ids."
        )


def _read_path(collector: Collector, text: str) -> None:
    path, options = Path(text).expanduser(), collector.options
    if options.unit_ids is not None:
        raise InputError("With a path, unit must be 'folder' or a column's name, and not a list of ids.")
    if not text or not path.exists():
        if text.lower() not in benchmarks.BENCHMARKS:
            raise InputError(f"{text!r} does not exist. Give {_KINDS}; or one of {', '.join(benchmarks.BENCHMARKS)}.")
        _refuse_unit(options, text)
        benchmarks.read_benchmark(collector, text.lower())
    elif path.is_file() and path.suffix.lower() == ".npz":
        npz.read_npz(collector, path)
    elif path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        manifest.read_manifest(collector, path)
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


def read(data: Data, options: ReadOptions, most_places: int | None = 25) -> Records:
    """Convert every record, or raise one `InputError` that lists every problem, with `most_places` places for each."""
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    collector = Collector(options, Findings("the data" if path is None else path, options.skip_bad, most_places))
    if path is not None:
        try:
            _read_path(collector, path)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {reason(error)}. Check the path.") from None
    elif options.unit and options.unit_ids is None:
        raise InputError("With arrays or a Dataset, unit must be a list with one id for each record.")
    elif isinstance(data, Dataset):
        objects.read_dataset(collector, data)
    elif isinstance(data, tuple | list) and len(data) == 2:
        objects.read_pair(collector, *data)
    else:
        raise InputError(f"The data must be a path, (x, y) arrays or a torch Dataset, not a {type(data).__name__}.")
    return collector.finish()
