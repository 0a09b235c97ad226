"""Tables of cells to measure beside published values, and their Markdown."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# For each cell's key, its measurements: one for each release.
Results = Mapping[str, Sequence[Mapping[str, Any]]]

TEXTS = {"sst2": "SST-2", "banking77": "Banking77", "imdb": "IMDb", "yelp": "Yelp"}
NAMES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"} | TEXTS
GREY = ("mnist", "fashion-mnist")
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


def _cells(entries: Iterable[Entry]) -> list[Cell]:
    return [entry for entry in entries if isinstance(entry, Cell)]


def _text(entry: Entry, results: Results, with_protocol: bool) -> str:
    if not isinstance(entry, Cell):
        return "" if entry is None else entry if isinstance(entry, str) else f"{entry:.1f}"
    if not (values := entry.values(results)):
        return ""
    digits = _DIGITS.get(entry.figure or "", 1)
    multi_label = max(len(values), entry.releases) > 1 and entry.figure not in ("names accuracy", "seconds", "epochs")
    each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" * multi_label
    if entry.figure:
        return f"{statistics.fmean(values):,.{digits}f}{each}"
    return f"**{statistics.fmean(values):.1f}**{each}" + f", `{entry.protocol}` protocol" * with_protocol


@dataclass(frozen=True)
class Table:
    """A number in a row is a value from elsewhere, usually a published one.

    With `prefer_full`, a row is shown under the `paper` protocol in place of `quick` once all of it is measured so.
    """

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Entry]]
    prefer_full: bool = True
    plot: Callable[[Results, Path], None] | None = None

    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in _cells(row)]

    def _in_one_protocol(self, row: Sequence[Entry], results: Results) -> Sequence[Entry]:
        full = [entry.in_full() if isinstance(entry, Cell) else entry for entry in row]
        return full if self.prefer_full and all(cell.values(results) for cell in _cells(full)) else row

    def _not_measured(self, rows: Sequence[Sequence[Entry]], results: Results) -> str:
        """One sentence for all the cells with no result, which names their rows and the command that fills them."""
        missing = [(row, cell) for row in rows for cell in _cells(row) if not cell.values(results)]
        if not missing:
            return ""
        labels = dict.fromkeys(f"“{[entry for entry in row if isinstance(entry, str)][-1]}”" for row, _ in missing)
        command = f"scripts/reproduce {self.name.split(':')[0]}" + " --full" * any(cell.heavy for _, cell in missing)
        command += "".join(
            f" --data {name}=FOLDER" for name in TEXTS if any(c.release.data == name for _, c in missing)
        )
        count = f"{len(missing)} figure" + "s" * (len(missing) > 1)
        return f"Not measured: {count} for {' and '.join(labels)}, which `{command}` would add."

    def markdown(self, results: Results, for_manual: bool = False) -> str:
        """Rows and columns with no result are left out. A protocol that all the figures share is named once.

        The manual says once that the usual protocol is `quick`, and does not list what has not been measured.
        """
        rows = [self._in_one_protocol(row, results) for row in self.rows]
        protocols = {cell.protocol for row in rows for cell in _cells(row) if not cell.figure and cell.values(results)}
        shown, heading = list[list[str]](), ""
        for row in rows:
            texts = [_text(entry, results, len(protocols) > 1) for entry in row]
            heading = texts[0] or heading  # That of a row which is left out goes to the next one under it.
            if not _cells(row) or any(cell.values(results) for cell in _cells(row)):
                shown.append([heading, *texts[1:], *[""] * (len(self.header) - len(texts))])
                heading = ""
        kept = [column for column in range(len(self.header)) if any(row[column] for row in shown)]
        lines = ["|" + "|".join(f" {row[i]} " if row[i] else " " for i in kept) + "|" for row in (self.header, *shown)]
        table = "\n".join([lines[0], "|" + "---|" * len(kept), *lines[1:]]) if shown else ""
        notes = [f"Bold figures use the `{protocol}` protocol." for protocol in protocols if len(protocols) == 1]
        if not for_manual:
            notes.append(self._not_measured(rows, results))
        elif protocols == {"quick"}:
            notes = []
        return "\n\n".join(filter(None, [table, " ".join(notes).strip()]))
