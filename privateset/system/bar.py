"""Progress bars, and estimates of time."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

_LONG, _PAUSE = 1800, 10
_log = logging.getLogger("privateset")


def bar(description: str, total: int, shown: bool, initial: int = 0) -> "tqdm[Any]":
    """On standard error, and seldom redrawn when that is a log file."""
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        disable=not shown,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]",
        dynamic_ncols=True,
    )


def announce(seconds: float, work: str) -> None:
    """Give a run's estimate before it spends. Someone at a terminal gets a moment to stop a long one."""
    _log.warning(f"Estimated time: {in_words(seconds)} for {work}. Nothing is spent yet.")
    if seconds > _LONG and sys.stderr.isatty():
        _log.warning(f"Starting in {_PAUSE} seconds. Until then, Ctrl-C costs nothing.")
        time.sleep(_PAUSE)


def in_words(seconds: float) -> str:
    for name, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"about {seconds / length:,.0f} {name}"
    return f"about {max(10, round(seconds, -1)):.0f} seconds"
