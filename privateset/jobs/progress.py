"""The progress bar of a private run. It sees only the plan and the ledger."""

import logging
import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from privateset.privacy.door import PrivateData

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


def spent(data: PrivateData, phase: str, count: int) -> str:
    """For a bar: the ε that is spent once `phase` has made `count` draws."""
    budget = data.budget
    return f"ε spent {data.spent_by(phase, count):.3g} of {budget.epsilon:g}" if budget.private else "NOT PRIVATE"


class Progress:
    """One bar for each phase that has a title, with the time left and an upper bound on the ε spent."""

    def __init__(self, data: PrivateData, titles: Mapping[str, str], shown: bool) -> None:
        self._data, self._titles, self._shown = data, titles, shown
        self._bar: tqdm[Any] | None = None
        self._covered = 0
        ahead = (phase for phase in titles if data.planned(phase) and data.remaining(phase))
        if shown and (phase := next(ahead, None)):  # Its first step may take minutes.
            self._bar = bar(titles[phase], data.event(phase).count, True, data.used(phase))

    def update(self, phase: str) -> None:
        if not self._shown or phase not in self._titles:
            return
        used, total = self._data.used(phase), self._data.event(phase).count
        if self._bar is None:
            self._bar, self._covered = bar(self._titles[phase], total, True, used - 1), 0
        if used > self._covered:  # Accounting is slow, so the figure runs up to a tenth ahead.
            self._covered = min(total, used - 1 + math.ceil(total / 10))
            self._bar.set_postfix_str(spent(self._data, phase, self._covered), refresh=False)
        self._bar.update()
        if used == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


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
