"""Folders of IDX files, as MNIST is published."""

import gzip
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from privateset.datasets.arrays import Stream, read_arrays
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Array
from privateset.datasets.result import ReadRecords
from privateset.system.errors import InputError, reason
from privateset.system.files import is_clutter

_NAME = re.compile(r"(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_]\w+(?:\.gz)?", re.I)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def _files(folder: Path) -> list[tuple[bool, str, Path]]:
    """(is test, `images` or `labels`, path) of the IDX files in a folder, or else where torchvision puts them."""
    for place in (folder, folder / "raw"):
        paths = sorted(place.iterdir()) if place.is_dir() else []
        named = [(_NAME.fullmatch(path.name), path) for path in paths if not is_clutter(path.name)]
        if found := [(m[1].lower() != "train", m[2].lower(), path) for m, path in named if m and path.is_file()]:
            return found
    return []


@contextmanager
def _blame(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is damaged or unreadable: {reason(error)}. Copy or download it again.") from None


def _open(path: Path, stack: ExitStack) -> Stream:
    with _blame(path):
        raw = stack.enter_context(path.open("rb"))
        file = stack.enter_context(gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        zero, kind, rank = struct.unpack(">HBB", file.read(4))
        if zero or kind not in _TYPES:
            raise ValueError("it does not start as an IDX file does")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        stream = Stream.from_file(file, shape, np.dtype(_TYPES[kind]))  # type: ignore[arg-type]

    def take(start: int, stop: int) -> Array:
        with _blame(path):
            return stream.take(start, stop)

    return Stream(shape, take)


def suits(path: Path, options: ReadOptions) -> bool:
    return bool(_files(path))


def read(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    options.refuse_unit(findings.source)
    collector, test, files = Collector(options, findings), options.test, _files(path)
    with ExitStack() as stack:
        streams = []
        for kind, rank in (("images", 3), ("labels", 1)):
            paths = [file for *role, file in files if role == [test, kind]]
            if len({path.name.removesuffix(".gz") for path in paths}) != 1:
                example = f"{'t10k' if test else 'train'}-{kind}-idx{rank}-ubyte"
                found = ", ".join(path.name for path in paths) or "none"
                raise InputError(f"{path} must hold one file like {example}, gzipped or not. It has {found}.")
            streams.append(_open(paths[0], stack))
        read_arrays(collector, streams[0], streams[1])
    return collector.finish()
