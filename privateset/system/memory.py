"""How much memory there is, and refusing work that does not fit in it."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from privateset.system.errors import InputError, is_out_of_memory

# In a container, this file holds the limit in bytes, or the word "max".
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# The numbers of two of glibc's options, from its malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The allocator keeps up to this much freed memory.
_MAX_KEPT_BYTES = 2**28
# Blocks under this size come from the kept memory. It is the most that glibc allows.
_MAX_KEPT_BLOCK_BYTES = 2**25


def in_bytes(size: float) -> str:
    """A number of bytes, for a message: in GB, or rounded up to whole MB."""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{math.ceil(size / 1e6):,} MB"


def memory_limit() -> float:
    """The most bytes that this process could have, or infinity if that is not known.

    It is the least of the machine's memory, a container's limit and `ulimit -v`.
    """
    if os.name != "posix":
        return math.inf
    import resource  # Windows has no such module.

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    limits = [physical, address_space]
    with suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min((limit for limit in limits if limit > 0), default=math.inf)  # A limit that is not set is negative.


def peak_memory() -> int:
    """The most bytes that this process has held so far, or 0 if that is not known."""
    if os.name != "posix":
        return 0
    import resource  # Windows has no such module.

    bytes_per_count = 1 if platform.system() == "Darwin" else 1024
    return bytes_per_count * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def too_little_memory(what: str, size: float, fix: str) -> InputError:
    """The error for work that does not fit. `size` is the least number of bytes that it needs, or 0 if not known."""
    if size:
        message = f"{what} needs at least {in_bytes(size)} of memory, and this process cannot get that"
    else:
        message = f"{what} needs more memory than this process can get"
    limit = memory_limit()
    if math.isfinite(limit):
        message += f" (its limit in all is {in_bytes(limit)})"
    return InputError(f"{message}. {fix}")


@contextmanager
def needing_memory(what: str, fix: str, size: float = 0) -> Iterator[None]:
    """Report a lack of memory as bad input, at once if `size` bytes cannot fit. It is only for work before spending."""
    if size > memory_limit():
        raise too_little_memory(what, size, fix)
    try:
        yield
    except Exception as error:  # Each library has its own type for it. Any other error passes unchanged.
        if is_out_of_memory(error):
            raise too_little_memory(what, 0, fix) from None
        raise


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the system, only to fault them in again at the next step."""
    library, _ = platform.libc_ver()
    if library != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES)
    mallopt(_M_MMAP_THRESHOLD, _MAX_KEPT_BLOCK_BYTES)
