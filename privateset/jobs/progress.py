"""The progress bar of a private run. It sees only the plan and the ledger."""

import math
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from privateset.methods.method import spent
from privateset.privacy.private_data import PrivateData
from privateset.system.bar import bar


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
