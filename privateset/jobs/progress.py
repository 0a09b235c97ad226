"""The progress bars of a private run. They show only the plan and what has been charged."""

import math
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from privateset.methods.method import describe_spending
from privateset.privacy.private_data import PrivateData
from privateset.system.bar import bar

SPENDING_UPDATES = 10  # Accounting is slow, so a bar's ε is worked out this many times, and runs ahead in between.


class Progress:
    """One bar for each phase that has a title, with the time left and an upper bound on the ε spent."""

    def __init__(self, private_data: PrivateData, titles: Mapping[str, str], is_shown: bool) -> None:
        self._private_data = private_data
        self._titles = titles if is_shown else {}
        self._bar: tqdm[Any] | None = None
        self._accounted_until = 0
        for phase in self._titles:
            if private_data.planned(phase) and private_data.remaining(phase):
                self._open(phase, private_data.used(phase))  # This bar shows at once, as a first step may take minutes.
                break

    def _open(self, phase: str, queries_done: int) -> "tqdm[Any]":
        self._bar = bar(self._titles[phase], self._private_data.event(phase).count, True, queries_done)
        self._accounted_until = 0
        return self._bar

    def update(self, phase: str) -> None:
        """Show that one more query of the phase is done."""
        if phase not in self._titles:
            return
        used = self._private_data.used(phase)
        total = self._private_data.event(phase).count
        current_bar = self._open(phase, used - 1) if self._bar is None else self._bar
        if used > self._accounted_until:
            self._accounted_until = min(total, used - 1 + math.ceil(total / SPENDING_UPDATES))
            spending = describe_spending(self._private_data, phase, self._accounted_until)
            current_bar.set_postfix_str(spending, refresh=False)
        current_bar.update()
        if used == total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
