"""Progress bars, and estimates of time."""

import logging
import sys
import time
from typing import NoReturn

from tqdm import tqdm

# Before a run that is expected to take longer than this, someone at a terminal gets a moment to stop it.
_LONG_RUN_SECONDS = 1800
_PAUSE_SECONDS = 10
# A bar is seldom redrawn in a log file, where each drawing stays.
_REDRAW_SECONDS_AT_TERMINAL = 0.2
_REDRAW_SECONDS_IN_FILE = 10

_log = logging.getLogger("privateset")


def bar(description: str, total: int, shown: bool, initial: int = 0) -> "tqdm[NoReturn]":
    """A progress bar on standard error, which the caller advances with `update`."""
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        disable=not shown,
        mininterval=_REDRAW_SECONDS_AT_TERMINAL if sys.stderr.isatty() else _REDRAW_SECONDS_IN_FILE,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]",
        dynamic_ncols=True,
    )


def announce(seconds: float, work: str) -> None:
    """Tell the user how long a run will take, before it spends anything."""
    _log.warning(f"Estimated time: {in_words(seconds)} for {work}. Nothing is spent yet.")
    if seconds > _LONG_RUN_SECONDS and sys.stderr.isatty():
        _log.warning(f"Starting in {_PAUSE_SECONDS} seconds. Until then, Ctrl-C costs nothing.")
        time.sleep(_PAUSE_SECONDS)


def in_words(seconds: float) -> str:
    """A rough duration, such as "about 3 minutes". It is in the largest unit that gives a number of 2 or more."""
    for unit, seconds_per_unit in (("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * seconds_per_unit:
            return f"about {seconds / seconds_per_unit:,.0f} {unit}"
    nearest_ten = max(10, round(seconds, -1))
    return f"about {nearest_ten:.0f} seconds"
