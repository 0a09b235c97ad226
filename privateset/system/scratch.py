"""Room for records that are too many for memory: a file that only its owner can open, mapped into memory.

It is in the system's folder for temporary files. It has no name there, and so is gone however the process ends.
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

MAX_IN_MEMORY = 2**29


@contextmanager
def in_scratch() -> Iterator[None]:
    """Report a failed write there as bad input. Only for work before any spending."""
    try:
        yield
    except OSError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot keep the records in {tempfile.gettempdir()}: {reason(error)}. Set TMPDIR to a private folder "
            "with more room, or use a smaller --size."
        ) from None


def _new_file(size: int) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (its caller closes it)
    try:
        claim_room(file, Path(tempfile.gettempdir()), size)
    except OSError:
        file.close()
        raise
    return file


def _mapped(file: IO[bytes], size: int) -> Tensor:
    with file:
        file.truncate(size)
        return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=(size,)))


def _most_in_memory() -> float:
    return min(MAX_IN_MEMORY, memory_limit() / 8)


def room_for(count: int, like: Tensor) -> Tensor:
    """So many unset rows like those of `like`."""
    size = count * math.prod(like.shape[1:]) * like.itemsize
    if not like.is_cpu or size <= _most_in_memory():
        return like.new_empty(count, *like.shape[1:])
    with in_scratch():
        return _mapped(_new_file(size), size).view(like.dtype).view(count, *like.shape[1:])


class Store:
    """Bytes that come a few at a time."""

    def __init__(self) -> None:
        self._held, self._most = bytearray(), _most_in_memory()
        self._file: IO[bytes] | None = None

    def add(self, content: bytes, expected: int) -> None:
        """With the size `expected` in all, a lack of room is found at once."""
        if self._file is None and max(expected, len(self._held) + len(content)) <= self._most:
            self._held += content
            return
        with in_scratch():
            if self._file is None:
                self._file = _new_file(max(1, expected))
                self._file.write(self._held)
                self._held = bytearray()
            self._file.write(content)

    def finish(self) -> Tensor:
        if self._file is None:
            return torch.from_numpy(np.frombuffer(self._held, np.uint8))
        with in_scratch():
            return _mapped(self._file, self._file.tell())
