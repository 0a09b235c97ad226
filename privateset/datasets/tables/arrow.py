"""Rows of the tables that are stored by column: Parquet, Hugging Face's Arrow files and Datasets, and DataFrames."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from privateset.datasets.spec import ArrowFile, InMemory
from privateset.datasets.tables.raw import content_of
from privateset.system.labelling import folded

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ArrowSource:
    """`features` is Hugging Face's description of the columns. `batches` never holds a file of images whole."""

    schema: pa.Schema
    features: Mapping[str, Any]
    batches: Callable[[], Iterable[pa.RecordBatch | pa.Table]]


def open_parquet(path: Path, dictionary_columns: Sequence[str] = ()) -> ParquetFile:
    source = io.BytesIO(content_of(path)) if path.suffix.lower() == ".gz" else str(path)
    return ParquetFile(source, pre_buffer=False, buffer_size=2**20, read_dictionary=dictionary_columns)


def _file_batches(path: Path, layout: ArrowFile) -> Iterator[pa.RecordBatch]:
    if layout.is_parquet:
        with open_parquet(path) as file:
            yield from file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    else:
        with pa.OSFile(str(path)) as file:
            yield from pa.ipc.open_stream(file)


def arrow_source(path: Path, layout: ArrowFile | InMemory) -> ArrowSource:
    if isinstance(layout, InMemory):  # The Dataset is read as it is stored, so its images are decoded as files are.
        stored = layout.table.with_format("arrow")
        features = layout.table.features
        return ArrowSource(features.arrow_schema, features.to_dict(), lambda: stored.iter(_ROWS_AT_ONCE))
    if layout.is_parquet:
        with open_parquet(path) as file:
            schema = file.schema_arrow
    else:
        with pa.OSFile(str(path)) as file:
            schema = pa.ipc.open_stream(file).schema
    notes = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    return ArrowSource(schema, notes.get("info", {}).get("features") or {}, lambda: _file_batches(path, layout))


def _class_names(feature: Any) -> Sequence[str]:
    """The names of Hugging Face's ClassLabel, or of a list of them."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict):
        return ()
    return feature.get("names") or _class_names(feature.get("feature"))


def _named(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int):
        return value
    return names[value] if 0 <= value < len(names) else None  # Hugging Face writes -1 for a missing label.


def arrow_rows(source: ArrowSource, declared: frozenset[str]) -> Iterator[Sequence[object]]:
    """Each row, with classes by name. If the folded classes were `declared` by their numbers, they keep those."""
    for batch in source.batches():
        columns = []
        for name, column in zip(source.schema.names, batch.columns, strict=True):
            names = _class_names(source.features.get(name))
            by_number = bool(declared) and declared.isdisjoint(map(folded, names))
            columns.append(_named(column.to_pylist(), names) if names and not by_number else column.to_pylist())
        yield from zip(*columns, strict=True)


def frame_rows(frame: Any) -> Iterator[Sequence[object]]:
    """A DataFrame's rows. Arrow would give each column one type, which one odd cell could choose for all."""
    rows = frame.astype(object).itertuples(index=False, name=None)
    for values, are_missing in zip(rows, frame.isna().to_numpy(), strict=True):
        yield [None if is_missing else value for value, is_missing in zip(values, are_missing, strict=True)]
