"""Compiling with Numba, which needs no compiler on the machine, and keeping the result."""

import functools
import hashlib
import logging
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import torch
from numba.core import event

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Numba notices a change only in a cached function's own file, so the cache's name depends on all of them.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:12]
# One of Numba's thread pools aborts if two threads use it at once.
_LOCK = threading.Lock()


def inner(function: _Function, inline: bool = False) -> _Function:
    """For a function that only compiled code calls."""
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=inline)


def inlined(function: _Function) -> _Function:
    return inner(function, inline=True)


def entry(function: _Function, parallel: bool = False) -> _Function:
    """For a function that Python calls. It is kept on disk, if there is a folder that can be written."""
    function.__qualname__ += f"_{_SOURCES}"
    jit = functools.partial(numba.njit, function, error_model="numpy", nogil=True, parallel=parallel)
    try:
        return jit(cache=True)
    except RuntimeError:
        return jit()


def parallel_entry(function: _Function) -> _Function:
    return entry(function, parallel=True)


@functools.cache
def _announce() -> None:
    logging.getLogger("privateset").info("Compiling the ConvNet for this processor, which takes half a minute, once.")


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, _: event.Event) -> None:
        _announce()

    def on_end(self, _: event.Event) -> None:
        """Nothing more is said."""


def call(function: Callable[..., int], threads: int, *arguments: object) -> int:
    """Call an entry on so many threads. Where Numba finds torch's OpenMP, they are torch's own."""
    with _LOCK, event.install_listener("numba:compile", _Announcer()):
        if threads > 1:
            # On macOS, Numba's OpenMP is known to crash beside torch's.
            if sys.platform != "linux" and numba.config.THREADING_LAYER == "default":
                numba.config.THREADING_LAYER = "workqueue"
            before = torch.get_num_threads()
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            if torch.get_num_threads() != before:  # Starting Numba's pool resets it.
                torch.set_num_threads(before)
        return function(*arguments)
