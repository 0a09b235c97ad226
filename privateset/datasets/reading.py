"""From `DATA`, in whatever container, to records."""

import os
import tempfile
from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from torch.utils.data import Dataset

from privateset.datasets import archives, benchmarks, folders, idx, npz, objects, tabular
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.result import ReadRecords
from privateset.datasets.splits import is_split, with_split_settings
from privateset.privacy.records import Records
from privateset.system.errors import InputError, multi_label_refusal, reason
from privateset.system.files import StrPath
from privateset.system.labelling import Modality, folded
from privateset.system.memory import needing_memory
from privateset.system.processes import Team
from privateset.system.workspaces import clear_abandoned

Data = (
    StrPath | tuple[Any, Any] | Dataset[Any] | Records | Sized
)  # Such as a DataLoader, a DataFrame or a Hugging Face Dataset.

_KINDS = (
    "a table of text and label (CSV, TSV, JSON Lines, Parquet or xlsx), a folder with one subfolder a class, "
    "a folder of IDX files, an .npz file, a table of images and labels, or a zip or tar archive of one of those"
)


class Reader(Protocol):
    """A module that reads one kind of path. A benchmark's name is a path that does not exist."""

    def suits(self, path: Path, options: ReadOptions) -> bool: ...

    def read(self, path: Path, options: ReadOptions, findings: Findings) -> ReadRecords: ...


# The first that suits a path reads it.
READERS: list[Reader] = [npz, idx, benchmarks, tabular, folders]


def _read_path(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    text = findings.source
    try:
        options = with_split_settings(path, options, findings)
        if text and (reader := next((reader for reader in READERS if reader.suits(path, options)), None)):
            return reader.read(path, options, findings)
        if text and path.exists():
            raise InputError(f"Cannot read {text}. Give {_KINDS}.")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or text}: {reason(error)}. Check the path.") from None
    raise InputError(f"{text!r} does not exist. Give {_KINDS}; or one of {', '.join(benchmarks.BENCHMARKS)}.")


def _read(data: Data, options: ReadOptions, findings: Findings) -> ReadRecords:
    if isinstance(data, ReadRecords):  # A job that reads once for several others.
        return data
    if not isinstance(data, str | os.PathLike):
        return objects.read(data, options, findings)
    if options.unit_ids is not None:
        raise InputError("With a path, unit must be 'folder' or a column's name, and not a list of ids.")
    path = Path(data).expanduser()
    clear_abandoned(Path(tempfile.gettempdir()))  # A killed run may have left an unpacked archive there.
    if not (archive := archives.archive_of(path)):
        return _read_path(path, options, findings)
    with archives.unpacked(archive, path) as (scratch, inner):
        try:
            return replace(_read_path(inner, options, findings), files=())
        except InputError as error:
            raise InputError(str(error).replace(str(scratch), str(archive))) from None


def read_any(data: Data, options: ReadOptions, list_all: bool = False) -> ReadRecords:
    """Read every record, or raise one `InputError` with all the problems. `list_all` is as in `Findings`."""
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
    with needing_memory(f"Reading {source}", "Use a machine with more memory or, for images, a smaller --size."):
        return _read(data, options, Findings(source, options.skip_bad, list_all, options.team))


def read(data: Data, options: ReadOptions) -> ReadRecords:
    """As `read_any`, where only images will do."""
    found = read_any(data, options)
    if found.modality == Modality.TEXT:
        raise InputError("The data is text, and images are needed here. For text, see docs/text.md.")
    return found


def read_like(shape: Sequence[int], data: Data, options: ReadOptions, flag: str) -> ReadRecords:
    """Real records, which must have the shape of a release or of other records."""
    records = read(data, options)
    if records.shape != tuple(shape):
        channels, height, width = shape
        raise InputError(
            f"The images of {flag} are {' × '.join(map(str, records.shape))}, where {channels} × "
            f"{height} × {width} are needed. Convert them with --size {height}x{width} --channels {channels}."
        )
    return records


def read_labels(data: Data, options: ReadOptions, needed: bool) -> ReadRecords:
    """Records for counting. A table or a list may have labels and nothing else."""
    found: ReadRecords | None = None
    if isinstance(data, str | os.PathLike) and options.unit_ids is None:
        path = Path(data).expanduser()
        if tabular.suits(path, options) and not is_split(path):
            found = tabular.read_labels(path, options, needed)
    elif objects.are_labels(data):
        distinct_texts = [str(row) for row in range(len(data))]  # type: ignore[arg-type]
        data = distinct_texts, data if needed else None
    found = found or read_any(data, options)
    if needed and len(found.classes) == 1:
        raise InputError("A histogram needs labels. Give them, or ask for a count.")
    if needed and found.schema.multi_label:
        raise multi_label_refusal("A histogram")
    return found


def read_text(data: Data, options: ReadOptions) -> ReadRecords:
    return read_any(data, replace(options, text_only=True))


def read_beside(held: Records, data: Data, options: ReadOptions, flag: str) -> ReadRecords:
    """The test split of `data`, read as `held` was and with its classes."""
    options = replace(options, test=True, scoring=True, converted=False, team=Team())
    if held.modality != Modality.TEXT:
        return read_like(held.shape, data, replace(options, classes=held.classes), flag)
    values = {folded(name): tuple(names) for name, names in held.labelling.columns.items()}
    columns = () if options.labels or options.label_pattern else tuple(held.labelling.columns)
    return read_text(data, replace(options, label_column=columns, values=values, no_labels=not values))
