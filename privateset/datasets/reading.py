"""The calls by which commands read `DATA`: detect how it is laid out, and then read it."""

import os
from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from privateset.datasets.detect.objects import are_labels, detect_object
from privateset.datasets.detect.paths import detect_path
from privateset.datasets.detect.places import on_disk
from privateset.datasets.detect.tables import detect_labels_table
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.read import read_by
from privateset.datasets.result import ReadRecords
from privateset.privacy.records import Records
from privateset.system.devices import generators_kept
from privateset.system.errors import InputError, multi_label_refusal
from privateset.system.files import StrPath
from privateset.system.labelling import Modality, folded
from privateset.system.memory import needing_memory
from privateset.system.processes import Team

# `Sized` stands for a DataLoader, a DataFrame and a Hugging Face Dataset.
Data = StrPath | tuple[Any, Any] | Dataset[Any] | Records | Sized


def _read_files(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    if options.unit_ids is not None:
        raise InputError("With a path, unit must be 'folder' or a column's name, and not a list of ids.")
    with on_disk(path, options, findings.source) as found:
        records = read_by(detect_path(found, options, findings), findings)
    return records if found == path else replace(records, files=())


def read_any(data: Data, options: ReadOptions, list_all: bool = False) -> ReadRecords:
    """Read every record, or raise one `InputError` with all the problems. `list_all` is as in `Findings`."""
    if isinstance(data, ReadRecords):  # A job may read once for several others.
        return data
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
    findings = Findings(source, options.skip_bad, list_all)
    options = options.with_volume_as_no_column()
    with needing_memory(f"Reading {source}", "Use a machine with more memory or, for images, a smaller --size."):
        if isinstance(data, str | os.PathLike):
            return _read_files(Path(data).expanduser(), options, findings)
        with generators_kept():  # Fetching a Dataset's items reseeds them.
            return read_by(detect_object(data, options, findings), findings)


def read(data: Data, options: ReadOptions) -> ReadRecords:
    """As `read_any`, where only images will do."""
    records = read_any(data, options)
    if records.modality == Modality.TEXT:
        raise InputError("The data is text, and images are needed here. For text, see docs/text.md.")
    return records


def read_text(data: Data, options: ReadOptions) -> ReadRecords:
    """As `read_any`, where only texts will do."""
    return read_any(data, replace(options, text_only=True))


def read_like(shape: Sequence[int], data: Data, options: ReadOptions, flag: str) -> ReadRecords:
    """Read images that must have the shape of a release or of other records. `flag` names them in a refusal."""
    records = read(data, options)
    if records.shape != tuple(shape):
        channels, height, width = shape
        raise InputError(
            f"The images of {flag} are {' × '.join(map(str, records.shape))}, where {channels} × "
            f"{height} × {width} are needed. Convert them with --size {height}x{width} --channels {channels}."
        )
    return records


def read_beside(training: Records, data: Data, options: ReadOptions, flag: str) -> ReadRecords:
    """Read the test split of `data` as the `training` records were read, and with their classes."""
    options = replace(options, test=True, scoring=True, converted=False, team=Team())
    if training.modality == Modality.IMAGE:
        return read_like(training.shape, data, replace(options, classes=training.classes), flag)
    columns = training.labelling.columns
    values = {folded(name): tuple(names) for name, names in columns.items()}
    label_column = () if options.labels or options.label_pattern else tuple(columns)
    return read_text(data, replace(options, label_column=label_column, values=values, no_labels=not values))


def _read_for_counting(data: Data, options: ReadOptions, needed: bool) -> ReadRecords:
    if isinstance(data, str | os.PathLike) and options.unit_ids is None:
        findings = Findings(os.fspath(data), options.skip_bad)
        spec = detect_labels_table(Path(data).expanduser(), options, findings, needed)
        if spec is not None:
            return read_by(spec, findings)
    elif isinstance(data, Sized) and are_labels(data):
        distinct_texts = [str(row) for row in range(len(data))]
        return read_any((distinct_texts, data if needed else None), options)
    return read_any(data, options)


def read_labels(data: Data, options: ReadOptions, needed: bool) -> ReadRecords:
    """Read records for a count. A table or a list may have labels and nothing else, and they may not be `needed`."""
    records = _read_for_counting(data, options, needed)
    if needed and len(records.classes) == 1:
        raise InputError("A histogram needs labels. Give them, or ask for a count.")
    if needed and records.schema.multi_label:
        raise multi_label_refusal("A histogram")
    return records
