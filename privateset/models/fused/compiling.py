"""Compiling with Numba, which needs no compiler on the machine, and keeping the result on disk."""

import functools
import hashlib
import logging
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numba
import torch
from numba.core import event

_Function = TypeVar("_Function", bound=Callable[..., object])

# One of Numba's thread pools aborts if two threads use it at once.
_LOCK = threading.Lock()
# How Numba's error starts when no folder for its cache can be written.
_NO_CACHE_FOLDER = "cannot cache function"


def inner(function: _Function) -> _Function:
    """Compile a function that only compiled code calls."""
    return _compile_inner(function, inline=False)


def inlined(function: _Function) -> _Function:
    """Compile a function that only compiled code calls, and copy it into each caller."""
    return _compile_inner(function, inline=True)


def _compile_inner(function: _Function, inline: bool) -> _Function:
    # NumPy's error model leaves out the check before each division. The wrappers for Python would only take time.
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=inline)


def entry(function: _Function) -> _Function:
    """Compile a function that Python calls, through `call`."""
    return _compile_entry(function, parallel=False)


def parallel_entry(function: _Function) -> _Function:
    """Compile a function that Python calls, through `call`, and whose `numba.prange` loops run on several threads."""
    return _compile_entry(function, parallel=True)


def _compile_entry(function: _Function, parallel: bool) -> _Function:
    """Compile at first use. The result is kept on disk, if there is a folder that can be written."""
    # Numba notices a change only in a cached function's own file, so the cache's name is made to depend on them all.
    function.__qualname__ += f"_{_hash_of_sources()}"
    jit = functools.partial(numba.njit, function, error_model="numpy", nogil=True, parallel=parallel)
    try:
        return jit(cache=True)
    except RuntimeError as error:
        # Numba has no way to ask beforehand, and no error type of its own for this.
        if not str(error).startswith(_NO_CACHE_FOLDER):
            raise
        return jit(cache=False)


@functools.cache
def _hash_of_sources() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def call(run_entry: Callable[[], int], threads: int) -> int:
    """Run a call of an entry with so many threads, and tell the user if it must be compiled first."""
    with _LOCK, event.install_listener("numba:compile", _CompilationListener()):
        if threads > 1:
            _set_threads(threads)
        return run_entry()


def _set_threads(threads: int) -> None:
    """Size Numba's thread pool. Where Numba finds torch's OpenMP, its threads are torch's own."""
    # On macOS, Numba's OpenMP is known to crash beside torch's.
    if sys.platform != "linux" and numba.config.THREADING_LAYER == "default":
        numba.config.THREADING_LAYER = "workqueue"
    torch_threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # Starting Numba's pool resets torch's number of threads.
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)


class _CompilationListener(event.Listener):  # type: ignore[misc]
    def on_start(self, _: event.Event) -> None:
        _announce_once()

    def on_end(self, _: event.Event) -> None:
        """Numba requires this method, and there is nothing more to say."""


@functools.cache
def _announce_once() -> None:
    logging.getLogger("privateset").info("Compiling the ConvNet for this processor, which takes half a minute, once.")
