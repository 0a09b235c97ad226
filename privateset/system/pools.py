"""Pools of workers on this machine's cores."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _begin_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processes_or_threads(workers: int) -> Executor:
    """Processes where they can be forked safely, which is on Linux. A spawned one would run the user's script again."""
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin_worker)
    return ThreadPoolExecutor(workers)
