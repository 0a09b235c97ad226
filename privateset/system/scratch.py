"""Room for records that are too many for memory: a file that only its owner can open, mapped into memory.

The file is in the system's folder for temporary files. It has no name there, and so is gone however the process ends.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import claim_room
from privateset.system.memory import memory_limit

# Records of more bytes than this go to a file.
MAX_IN_MEMORY = 2**29
# So do records that would take more than this share of the process's memory.
_MAX_SHARE_OF_MEMORY = 1 / 8


@contextmanager
def in_scratch() -> Iterator[None]:
    """Report a failed write to the folder for temporary files as bad input. It is only for work before spending."""
    try:
        yield
    except OSError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot keep the records in {tempfile.gettempdir()}: {reason(error)}. Set TMPDIR to a private folder "
            "with more room, or use a smaller --size."
        ) from None


def _max_bytes_in_memory() -> float:
    return min(MAX_IN_MEMORY, memory_limit() * _MAX_SHARE_OF_MEMORY)


def _new_file(size: int) -> IO[bytes]:
    """Open a nameless file with room for `size` bytes."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (`_map_and_close` closes it)
    try:
        claim_room(file, Path(tempfile.gettempdir()), size)
    except OSError:
        file.close()
        raise
    return file


def _map_and_close(file: IO[bytes], size: int) -> Tensor:
    """A file's first `size` bytes, as a tensor that keeps them alive."""
    with file:
        file.truncate(size)
        return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=(size,)))


def room_for(count: int, like: Tensor) -> Tensor:
    """A tensor of `count` unset rows, with the shape, type and device of the rows of `like`."""
    shape = (count, *like.shape[1:])
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size <= _max_bytes_in_memory():
        return like.new_empty(shape)
    with in_scratch():
        return _map_and_close(_new_file(size), size).view(like.dtype).view(shape)


class Store:
    """Collects bytes that come a few at a time. They stay in memory until they are too many, and then go to a file."""

    def __init__(self) -> None:
        self._max_buffered = _max_bytes_in_memory()
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def add(self, content: bytes, expected: int) -> None:
        """Append some bytes. `expected` is the size expected in the end, with which a lack of room is found at once."""
        final_size = max(expected, len(self._buffer) + len(content))
        if self._file is None and final_size <= self._max_buffered:
            self._buffer += content
            return
        with in_scratch():
            if self._file is None:
                self._file = _new_file(max(1, expected))
                self._file.write(self._buffer)
                self._buffer = bytearray()
            self._file.write(content)

    def finish(self) -> Tensor:
        """All the bytes, as a flat tensor. Nothing can be added afterwards."""
        if self._file is None:
            return torch.from_numpy(np.frombuffer(self._buffer, np.uint8))
        with in_scratch():
            return _map_and_close(self._file, self._file.tell())
