"""The progress bar of a private run. It sees only the plan and the ledger."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from privateset.privacy.door import PrivateData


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


class Progress:
    """One bar a phase, with the time left and an upper bound on the ε spent."""

    def __init__(self, data: PrivateData, titles: Mapping[str, str], shown: bool) -> None:
        self._data, self._titles, self._shown = data, titles, shown
        self._bar: tqdm[Any] | None = None
        self._covered = 0

    def update(self, phase: str) -> None:
        if not self._shown:
            return
        used, total = self._data.used(phase), self._data.event(phase).count
        if self._bar is None:
            self._bar, self._covered = bar(self._titles[phase], total, True, used - 1), 0
        if used > self._covered:  # Accounting is slow, so the figure runs up to a tenth ahead.
            self._covered = min(total, used - 1 + math.ceil(total / 10))
            spent, budget = self._data.spent_by(phase, self._covered), self._data.budget
            text = f"ε spent {spent:.3g} of {budget.epsilon:g}" if budget.private else "NOT PRIVATE"
            self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()
        if used == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
