"""Files of arrays: NumPy's `.npz` without pickle, and MNIST's IDX."""

import gzip
import math
import struct
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from privateset.datasets.checks.damage import naming_array_damage, naming_idx_damage
from privateset.datasets.convert.pixels import Array
from privateset.datasets.findings import Findings
from privateset.datasets.images.arrays import Stream, Streams, read_streams
from privateset.datasets.limits import MAX_ARRAY_BYTES
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import Collector
from privateset.datasets.spec import Idx, Npz

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _stream_of(file: IO[bytes] | gzip.GzipFile, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Stream:
    """Raises `ValueError`, now or later, if the file does not hold such an array."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if dtype.hasobject:
        raise ValueError("it holds an object array, which needs pickle; store numbers or fixed-width strings")
    if not shape or min(shape) < 0 or max(1, shape[0]) * row_bytes > MAX_ARRAY_BYTES or row_bytes > 2**31:
        raise ValueError(f"an array of shape {shape} is not a list of records within {MAX_ARRAY_BYTES >> 30} GiB")

    def take(start: int, stop: int) -> Array:
        content = file.read((stop - start) * row_bytes)
        if len(content) < (stop - start) * row_bytes:
            raise ValueError("it ends too early")
        if stop == shape[0] and file.read(1):  # Reading to the end also makes gzip and zip test their checksums.
            raise ValueError("it is longer than its header says")
        return np.frombuffer(content, dtype).reshape(stop - start, *shape[1:])

    return Stream(shape, take)


def npy_stream(file: IO[bytes]) -> Stream:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, is_column_major, dtype = np.lib.format.read_array_header_2_0(file)
    if is_column_major:  # Its records are interleaved in the file, so it has to be read whole.
        return Stream.of(_stream_of(file, shape[::-1], dtype).take(0, shape[-1]).T)
    return _stream_of(file, shape, dtype)


def _npy_stream(archive: zipfile.ZipFile, key: str, stack: ExitStack) -> Stream:
    return npy_stream(stack.enter_context(archive.open(f"{key}.npy")))


def read_npz(npz: Npz, options: ReadOptions, findings: Findings) -> Collector:
    with naming_array_damage(npz.path), zipfile.ZipFile(npz.path) as archive, ExitStack() as stack:
        images = _npy_stream(archive, npz.images, stack)
        labels = _npy_stream(archive, npz.labels, stack)
        units = None if npz.units is None else _npy_stream(archive, npz.units, stack)
        return read_streams(Streams(images, labels, units, npz.people), options, findings)


def idx_stream(path: Path, stack: ExitStack) -> Stream:
    with naming_idx_damage(path):
        raw = stack.enter_context(path.open("rb"))
        file = stack.enter_context(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        zero, type_code, rank = struct.unpack(">HBB", file.read(4))
        if zero or type_code not in _IDX_TYPES:
            raise ValueError("it does not start as an IDX file does")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        stream = _stream_of(file, shape, np.dtype(_IDX_TYPES[type_code]))

    def take(start: int, stop: int) -> Array:
        with naming_idx_damage(path):
            return stream.take(start, stop)

    return Stream(shape, take)


def read_idx(idx: Idx, options: ReadOptions, findings: Findings) -> Collector:
    with ExitStack() as stack:
        return read_streams(Streams(idx_stream(idx.images, stack), idx_stream(idx.labels, stack)), options, findings)
