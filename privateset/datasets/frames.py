"""Rows of cells from tables held by column: Parquet, a Hugging Face Dataset and a DataFrame."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

from privateset.datasets.grids import Columns, Grid, Row, as_text, check_unpacked
from privateset.system.errors import InputError
from privateset.system.labelling import folded
from privateset.system.people import PERSON

_AT_ONCE = 256


def _class_names(feature: Any) -> Sequence[str] | None:
    """Of Hugging Face's ClassLabel, or of a list of them."""
    feature = feature[0] if isinstance(feature, list) and feature else feature
    return feature.get("names") or _class_names(feature.get("feature")) if isinstance(feature, dict) else None


def _named(value: Any, names: Sequence[str]) -> Any:
    """Hugging Face writes -1 for a missing label."""
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return (names[value] if 0 <= value < len(names) else None) if isinstance(value, int) else value


def _is_image(field: Any, feature: Any) -> bool:
    declared = isinstance(feature, dict) and feature.get("_type") == "Image"
    return declared or str(field.type).startswith("struct<bytes: binary")


def _arrow(schema: Any, features: Mapping[str, Any], batches: Callable[[], Iterable[Any]]) -> Grid:
    def rows(columns: Columns | None) -> Iterator[Row]:
        yield 0, schema.names
        declared, number = columns.classes if columns else frozenset(), 0
        names = [_class_names(features.get(name)) or () for name in schema.names]
        # Classes that were declared by their numbers keep them.
        names = [() if declared and declared.isdisjoint(map(folded, known)) else known for known in names]
        for batch in batches():
            values = (column.to_pylist() for column in batch.columns)
            named = [_named(column, known) if known else column for column, known in zip(values, names, strict=True)]
            for row in zip(*named, strict=True):
                yield (number := number + 1), list(map(as_text, row))

    images = tuple(folded(field.name) for field in schema if _is_image(field, features.get(field.name)))
    return Grid(rows, images=images, named=True)


def parquet(source: IO[bytes] | str) -> Grid:
    """A batch at a time, so that a file of images is never held whole."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(source) as file:
        schema = file.schema_arrow
        if not any("binary" in str(field.type) for field in schema):
            check_unpacked(sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
    notes = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))

    def batches() -> Iterator[Any]:
        with ParquetFile(source, pre_buffer=False, buffer_size=2**20) as file:
            yield from file.iter_batches(_AT_ONCE, use_threads=False)

    return _arrow(schema, notes.get("info", {}).get("features") or {}, batches)


def of_dataset(dataset: Any) -> Grid:
    """A Hugging Face Dataset, as it is stored: its images are decoded as files are."""
    if dataset.format["type"] == "custom":
        raise InputError("The Dataset has a transform, which would not be applied. Use map, or with_format(None).")
    stored = dataset.with_format("arrow")
    return _arrow(dataset.features.arrow_schema, dataset.features.to_dict(), lambda: stored.iter(_AT_ONCE))


def of_frame(frame: Any) -> Grid:
    """Rows are numbered by their position, from 0."""

    def rows(_: object) -> Iterator[Row]:
        yield 0, list(map(str, frame.columns))
        both = zip(frame.astype(object).itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True)
        for number, (row, missing) in enumerate(both):
            yield number, ["" if gone else as_text(value) for value, gone in zip(row, missing, strict=True)]

    return Grid(rows, named=True)


def with_ids(grid: Grid, ids: Sequence[Any]) -> Grid:
    """With a last column of units, one for each row."""

    def rows(columns: Columns | None) -> Iterator[Row]:
        for (number, row), unit in zip(grid.rows(columns), [PERSON, *ids], strict=True):
            yield number, [*row, as_text(unit)] if isinstance(row, list) else row

    return replace(grid, rows=rows)
