"""Records from arrays, a few at a time, so that a large one is never copied whole."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from privateset.datasets.convert.pixels import Array, convert, from_array
from privateset.datasets.convert.slicing import convert_array
from privateset.datasets.convert.values import as_array, as_text, image_label, unit_name
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_VOXELS
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import Collector, ImageCollector
from privateset.datasets.records.units import Origin
from privateset.datasets.spec import Arrays
from privateset.system.errors import InputError

_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Stream:
    """An array whose rows `take(start, stop)` serves, in order."""

    shape: tuple[int, ...]
    take: Callable[[int, int], Array]

    @classmethod
    def of(cls, given: Any) -> "Stream":
        array = given if isinstance(given, torch.Tensor) else np.asarray(given)
        return cls(tuple(array.shape), lambda start, stop: as_array(array[start:stop]))

    @classmethod
    def of_values(cls, values: Any) -> "Stream":
        """Labels or ids. Those in a list stay apart, as one array would convert them all to suit the oddest."""
        if isinstance(values, Sequence) and not isinstance(values, str | bytes):
            return cls.of(np.fromiter(values, object, len(values)))
        return cls.of(values)

    @property
    def count(self) -> int:
        return self.shape[0] if self.shape else 1


@dataclass(frozen=True)
class Streams:
    """Images with their labels and unit ids, in one order. `people` are whole arrays (N) that may name people."""

    images: Stream
    labels: Stream
    units: Stream | None = None
    people: Mapping[str, Array] = field(default_factory=dict)


def check_count(source: str, images: int, stream: Stream | None, noun: str) -> None:
    if stream is not None and stream.shape[:1] != (images,):
        raise InputError(
            f"{source} has {images:,} images and {stream.count:,} {noun}. There must be one for each image."
        )


def _converted(x: Array, start: int, options: ReadOptions, findings: Findings) -> list[Array | None]:
    """Each image, or None for a bad one. Converting a chunk gives what converting each image alone would."""
    try:
        return list(convert(from_array(x, options), options, findings))
    except BadRecordError as error:
        if len(x) == 1:
            findings.bad_record(error, f"record {start}")
        elif not error.skippable:
            findings.bad_record(error, f"among records {start} to {start + len(x) - 1}")
        else:
            return [_converted(x[row : row + 1], start + row, options, findings)[0] for row in range(len(x))]
    return [None] * len(x)


def _sliced(volume: Array, number: int, options: ReadOptions, findings: Findings) -> Array | None:
    with findings.record(f"record {number}"):
        return convert_array(volume, options, findings)
    return None


def _holds_volumes(images: Stream, options: ReadOptions) -> bool:
    if not options.slices:
        return False
    is_flat = len(images.shape) == 3 or (len(images.shape) == 4 and images.shape[1] == 1)
    return not (is_flat and options.allows_flat)


def converted_chunks(
    images: Stream, options: ReadOptions, findings: Findings
) -> Iterator[tuple[int, list[Array | None]]]:
    """A few images at a time, with the number of the first. None stands for a bad one."""
    if _holds_volumes(images, options):
        if math.prod(images.shape[1:]) > MAX_VOXELS:
            raise InputError(f"A volume of {findings.source} has more than {MAX_VOXELS:,} values. Save them smaller.")
        for number in range(images.count):
            yield number, [_sliced(images.take(number, number + 1)[0], number, options, findings)]
        return
    values_per_record = max(math.prod(shape) for shape in (images.shape[1:], options.size or ()))
    chunk = max(1, _VALUES_AT_ONCE // max(1, values_per_record))
    count = images.shape[0] if images.shape else 0
    for start in range(0, count, chunk):
        yield start, _converted(images.take(start, min(start + chunk, count)), start, options, findings)


def _add_chunk(collector: ImageCollector, streams: Streams, start: int, images: Sequence[Array | None]) -> None:
    labels = streams.labels.take(start, start + len(images)).tolist()
    units = streams.units.take(start, start + len(images)).tolist() if streams.units else None
    for row, image in enumerate(images):
        if image is None:
            continue
        place = f"record {start + row}"
        origin = None
        if streams.people:
            origin = Origin({name: as_text(ids[start + row]) or "" for name, ids in streams.people.items()})
        try:
            unit = None if units is None else unit_name(units[row])
            collector.add(image, image_label(labels[row], collector.options), unit, place, origin)
        except BadRecordError as error:
            collector.findings.bad_record(error, place)


def read_streams(streams: Streams, options: ReadOptions, findings: Findings) -> Collector:
    """Records are numbered from 0."""
    count = streams.images.shape[0] if streams.images.shape else 0
    check_count(findings.source, count, streams.labels, "labels")
    check_count(findings.source, count, streams.units, "units")
    if len(streams.labels.shape) > 2 and math.prod(streams.labels.shape[1:]) > 1 and not options.multi_hot_columns:
        raise InputError(f"A label of {findings.source} has the shape {streams.labels.shape[1:]}. Give each one class.")
    collector = ImageCollector(options, findings, expected=count)
    for start, images in converted_chunks(streams.images, options, findings):
        _add_chunk(collector, streams, start, images)
    return collector


def read_given_arrays(arrays: Arrays, options: ReadOptions, findings: Findings) -> Collector:
    units = None if options.unit_ids is None else Stream.of_values(options.unit_ids)
    return read_streams(Streams(Stream.of(arrays.images), Stream.of_values(arrays.labels), units), options, findings)
