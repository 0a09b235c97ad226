"""Records from arrays, a few at a time, so that a large one is never copied whole."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch

from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.grids import as_text
from privateset.datasets.labels import Label
from privateset.datasets.limits import MAX_ARRAY_BYTES
from privateset.datasets.marks import from_marks
from privateset.datasets.options import FOR_FILES, ReadOptions
from privateset.datasets.pixels import Array, channels_last, check_sides, conform, to_bytes
from privateset.datasets.units import Origin
from privateset.system.errors import InputError

_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Stream:
    """An array that `take(start, stop)` serves in order."""

    shape: tuple[int, ...]
    take: Callable[[int, int], Array]

    @classmethod
    def of(cls, array: Any) -> "Stream":
        if not isinstance(array, torch.Tensor):
            array = np.asarray(array)
        return cls(tuple(array.shape), lambda start, stop: as_array(array[start:stop]))

    @classmethod
    def of_values(cls, values: Any) -> "Stream":
        """Labels or ids. Those in a list stay apart, as one array would convert them all to suit the oddest."""
        if not isinstance(values, Sequence) or isinstance(values, str | bytes):
            return cls.of(values)
        apart = np.fromiter(values, object, len(values))
        return cls(apart.shape, lambda start, stop: apart[start:stop])

    @classmethod
    def from_file(cls, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Stream":
        """Raises `ValueError`, now or later, if the file does not hold such an array."""
        row = math.prod(shape[1:]) * dtype.itemsize
        if dtype.hasobject:
            raise ValueError("it holds an object array, which needs pickle; store numbers or fixed-width strings")
        if not shape or min(shape) < 0 or max(1, shape[0]) * row > MAX_ARRAY_BYTES or row > 2**31:
            raise ValueError(f"an array of shape {shape} is not a list of records within {MAX_ARRAY_BYTES >> 30} GiB")

        def take(start: int, stop: int) -> Array:
            content = file.read((stop - start) * row)
            if len(content) < (stop - start) * row:
                raise ValueError("it ends too early")
            if stop == shape[0] and file.read(1):  # Reading to the end also makes gzip and zip test their checksums.
                raise ValueError("it is longer than its header says")
            return np.frombuffer(content, dtype).reshape(stop - start, *shape[1:])

        return cls(shape, take)


def as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return np.asarray(value)


def _alone(value: Any) -> Array:
    """One record's label or id, as an array of one row."""
    try:
        return as_array(value)[None]
    except ValueError:
        return np.array([None])


def _text(value: object, what: str) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, str | int):
        return str(value)
    raise BadRecordError(f"The {what} is missing, or is neither a whole number nor text. Correct it.")


def label_names(y: Array | list[Any]) -> list[str]:
    """Names for labels (N), (N, 1) or one-hot (N, K), whose columns are named from 0."""
    if isinstance(y, list) or y.dtype == object:
        return [_label_names(_alone(label))[0] for label in y]
    return _label_names(y)


def labels_of(y: Array | list[Any], options: ReadOptions) -> Sequence[Label]:
    """As `label_names`, or by the names that `--labels` gives the columns."""
    return [from_marks(_alone(row), options) for row in y] if options.multi_hot_columns else label_names(y)


def _label_names(y: Array) -> list[str]:
    if y.ndim == 2 and y.shape[1] > 1:
        if y.dtype.kind not in "buif" or not (((y == 1).sum(1) == 1) & ((y == 0).sum(1) == y.shape[1] - 1)).all():
            raise BadRecordError(
                "The row of labels is not one-hot. Give each record exactly one class or, if it may have several, "
                "name the columns with --labels a,b,c."
            )
        y = y.argmax(1)
    if y.size != len(y):
        raise BadRecordError(f"A label has the shape {y.shape[1:]}. Give each record one class.", skippable=False)
    return [_text(value, "label") for value in y.ravel().tolist()]


def unit_names(ids: Array) -> list[str]:
    return [_unit_names(_alone(unit))[0] for unit in ids] if ids.dtype == object else _unit_names(ids)


def _unit_names(ids: Array) -> list[str]:
    if ids.size != len(ids):
        raise BadRecordError(f"A unit id has the shape {ids.shape[1:]}. Give each record one.", skippable=False)
    return [_text(value, "unit id") for value in ids.ravel().tolist()]


def convert(x: Array, options: ReadOptions, findings: Findings) -> Array:
    """Images (N, ...) in any layout, as the collector takes them."""
    x = channels_last(x)
    check_sides(x.shape[1], x.shape[2], options)
    return conform(to_bytes(x, options, findings), options, findings)


def check_counts(source: str, images: int, **others: Stream | None) -> None:
    for name, other in others.items():
        if other and other.shape[:1] != (images,):
            found = other.shape[0] if other.shape else 1
            raise InputError(f"{source} has {images:,} images and {found:,} {name}. There must be one for each image.")


def _chunks(streams: list[Stream], resized: int) -> Iterator[tuple[int, list[Array]]]:
    count = streams[0].shape[0]
    size = max(1, _CHUNK_VALUES // max(resized, *(math.prod(stream.shape[1:]) for stream in streams)))
    for start in range(0, count, size):
        yield start, [stream.take(start, min(start + size, count)) for stream in streams]


def _origins(columns: Mapping[str, Array], start: int, count: int) -> list[Origin]:
    if not columns:
        return []
    rows = range(start, start + count)
    return [Origin({name: as_text(values[row]) for name, values in columns.items()}) for row in rows]


def read_arrays(
    collector: Collector, x: Stream, y: Stream, units: Stream | None = None, others: Mapping[str, Array] | None = None
) -> None:
    """Add images, labels and unit ids that are in the same order. Records are numbered from 0.

    `others` are arrays (N) that may name people.
    """
    options, findings = collector.options, collector.findings
    options.refuse("arrays", *FOR_FILES)
    check_counts(findings.source, x.shape[0] if x.shape else 0, labels=y, units=units)

    def add(start: int, parts: list[Array]) -> None:
        try:
            labels, ids = labels_of(parts[1], options), unit_names(parts[2]) if units else None
            images = convert(parts[0], options, findings)
            origins = _origins(others or {}, start, len(images))
            collector.add(images, labels, ids, lambda index: f"record {start + index}", origins)
        except BadRecordError as error:
            if len(parts[0]) == 1:
                findings.bad_record(error, f"record {start}")
            elif not error.skippable:
                findings.bad_record(error, f"among records {start} to {start + len(parts[0]) - 1}")
            else:
                for index in range(len(parts[0])):
                    add(start + index, [part[index : index + 1] for part in parts])

    collector.expect(x.shape[0])
    for start, parts in _chunks([x, y, *([units] if units else [])], math.prod(collector.options.size or ())):
        add(start, parts)
