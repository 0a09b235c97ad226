"""Tables of cells to measure beside published values, and their Markdown."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# For each cell's key, its measurements: one for each release.
Results = Mapping[str, Sequence[Mapping[str, Any]]]

TEXTS = {"sst2": "SST-2", "banking77": "Banking77", "imdb": "IMDb", "yelp": "Yelp"}
NAMES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"} | TEXTS
GREY = ("mnist", "fashion-mnist")
NOT_RUN = "not run"
_DIGITS = {"seconds": 0, "epochs": 0, "bound": 2, "distance": 3, "real distance": 3}


@dataclass(frozen=True)
class Release:
    """A call of `privateset.distill`, `generate`, `publish` or `continual`, with the keywords that are not defaults.

    For text, `real` and `varied` are the baselines in `text.py`. For `audit`, `data` is the method.
    """

    call: str
    data: str
    eps: float
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return "_".join([self.call, self.data, f"eps={self.eps:g}", *(f"{key}={value}" for key, value in self.options)])


def distilled(data: str, eps: float = 10, **options: Any) -> Release:
    """Defaults are left out of the options, so that tables share their releases."""
    return Release("distill", data, eps, tuple(sorted(options.items() - {("spc", 10), ("prior", "pixels")})))


@dataclass(frozen=True)
class Cell:
    """The test accuracy of one network on each of so many `releases`. A `heavy` cell is work for a GPU.

    For continual learning, `learner` and `task` pick a point of the curves. For text, `figure` picks a figure.
    """

    release: Release
    protocol: str = "quick"
    arch: str = "convnet"
    releases: int = 1
    heavy: bool = False
    learner: str | None = None
    task: int = -1
    figure: str | None = None

    @property
    def key(self) -> str:
        return f"{self.release.name} {self.arch} {self.protocol}"

    def in_full(self) -> "Cell":
        return replace(self, protocol="paper") if self.protocol == "quick" else self

    def values(self, results: Results) -> list[float]:
        rows = results.get(self.key, ())
        if self.figure:
            return [(row["figures"] | {"seconds": row.get("release_seconds")})[self.figure] for row in rows]
        return [row["accuracy"] if self.learner is None else row["curves"][self.learner][self.task] for row in rows]


def figure(release: Release, name: str, arch: str = "probe", releases: int = 1, heavy: bool = False) -> Cell:
    return Cell(release, "text", arch, releases, heavy, figure=name)


def published(release: Release, name: str = "accuracy", releases: int = 1, heavy: bool = False) -> Cell:
    return Cell(release, "published", "model", releases, heavy, figure=name)


Entry = Cell | float | str | None


@dataclass(frozen=True)
class Table:
    """A number in a row is a published value. With `prefer_full`, a `paper` figure stands in for a `quick` one."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    prefer_full: bool = True
    plot: Callable[[Results, Path], None] | None = None

    def cells(self) -> list[Cell]:
        return [entry for row in self.rows for entry in row if isinstance(entry, Cell)]

    def _text(self, entry: Entry, results: Results) -> str:
        if not isinstance(entry, Cell):
            return "" if entry is None else entry if isinstance(entry, str) else f"{entry:.1f}"
        if self.prefer_full and entry.in_full().values(results):
            entry = entry.in_full()
        values = entry.values(results)
        if not values:
            return NOT_RUN
        digits = _DIGITS.get(entry.figure or "", 1)
        several = max(len(values), entry.releases) > 1 and entry.figure not in ("names accuracy", "seconds", "epochs")
        each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" * several
        if entry.figure:
            return f"{statistics.fmean(values):,.{digits}f}{each}"
        return f"**{statistics.fmean(values):.1f}**{each} `{entry.protocol}`"

    def markdown(self, results: Results) -> str:
        rows = [self.header, *([self._text(entry, results) for entry in row] for row in self.rows)]
        lines = ["|" + "|".join(f" {text} " if text else " " for text in row) + "|" for row in rows]
        return "\n".join([lines[0], "|" + "---|" * len(self.header), *lines[1:]])
