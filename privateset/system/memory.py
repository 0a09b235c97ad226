"""How much memory there is, and refusing work that does not fit in it."""

import contextlib
import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from privateset.system.errors import InputError, is_out_of_memory


def in_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6):,} MB"


def memory_limit() -> float:
    """The most that this process could have: the machine's memory, a container's limit or `ulimit -v`."""
    limits: list[float] = [math.inf]
    if os.name == "posix":
        import resource

        limits += os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def too_little_memory(what: str, size: float, fix: str) -> InputError:
    """`size` is the least that is needed, or 0 if it is not known."""
    needs = f"at least {in_bytes(size)} of memory, and this process cannot get that" if size else "more memory than"
    limit = f" (its limit in all is {in_bytes(memory_limit())})" if math.isfinite(memory_limit()) else ""
    return InputError(f"{what} needs {needs}{'' if size else ' this process can get'}{limit}. {fix}")


@contextlib.contextmanager
def needing_memory(what: str, fix: str, size: float = 0) -> Iterator[None]:
    """Report a lack of memory as bad input, at once if `size` bytes cannot fit. Only for work before any spending."""
    if size > memory_limit():
        raise too_little_memory(what, size, fix)
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise too_little_memory(what, 0, fix) from None
        raise


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the system, only to fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
