"""Tables of cells to measure beside published values, and their Markdown."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# For each cell's key, its measurements: one for each release.
Results = Mapping[str, Sequence[Mapping[str, Any]]]

TEXTS = {"sst2": "SST-2", "banking77": "Banking77", "imdb": "IMDb", "yelp": "Yelp"}
# These benchmarks are not downloaded, and need `--data`.
LOCAL = {"brain": "Brain MRI", "eurosat": "EuroSAT"} | TEXTS
NAMES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"} | LOCAL
GREY = ("mnist", "fashion-mnist")
# The decimal places of those figures that do not have one, by the last word of their names.
_DIGITS = {"seconds": 0, "epochs": 0, "bound": 2, "distance": 3, "kappa": 3, "error": 3}
# Of a figure whose name ends so, only the mean is shown, and not each release's value.
_MEAN_ALONE = ("names accuracy", "seconds", "epochs", "bound", " hard", " as many", " all", " kappa", " error")


@dataclass(frozen=True)
class Release:
    """A call of `privateset.distill`, `generate`, `publish` or `continual`, with the keywords that are not defaults.

    For text, `real` and `varied` are the baselines in `text.py`. For `audit`, `data` is the method.
    `routes` makes the usual release with a teacher, as `routes.py` says, and `studies.py` has the other calls.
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
        """The same cell, under the `paper` protocol in place of `quick`."""
        return replace(self, protocol="paper") if self.protocol == "quick" else self

    def values(self, results: Results) -> list[float]:
        """The cell's value for each release that has been measured."""
        return [self._value_in(measurement) for measurement in results.get(self.key, ())]

    def _value_in(self, measurement: Mapping[str, Any]) -> Any:
        if self.figure == "seconds":
            return measurement.get("release_seconds")
        if self.figure:
            return measurement["figures"][self.figure]
        if self.learner:
            return measurement["curves"][self.learner][self.task]
        return measurement["accuracy"]


def figure(release: Release, name: str, arch: str = "probe", releases: int = 1, heavy: bool = False) -> Cell:
    """A figure of a release of texts."""
    return Cell(release, "text", arch, releases, heavy, figure=name)


def published(release: Release, name: str = "accuracy", releases: int = 1, heavy: bool = False) -> Cell:
    """A figure of a published model."""
    return Cell(release, "published", "model", releases, heavy, figure=name)


Entry = Cell | float | str | None


def _cells(entries: Iterable[Entry]) -> list[Cell]:
    return [entry for entry in entries if isinstance(entry, Cell)]


def _cell_text(cell: Cell, results: Results, with_protocol: bool) -> str:
    """The mean, and then each release's value if there are to be several. An accuracy on images is bold."""
    values = cell.values(results)
    if not values:
        return ""
    name = cell.figure or ""
    digits = _DIGITS.get(name.rpartition(" ")[2], 1)
    text = f"{statistics.fmean(values):,.{digits}f}"
    if not cell.figure:
        text = f"**{text}**"
    if max(len(values), cell.releases) > 1 and not name.endswith(_MEAN_ALONE):
        text += f" ({', '.join(f'{value:.{digits}f}' for value in values)})"
    if with_protocol and not cell.figure:
        text += f", `{cell.protocol}` protocol"
    return text


def _text(entry: Entry, results: Results, with_protocol: bool) -> str:
    if entry is None:
        return ""
    if isinstance(entry, str):
        return entry
    if isinstance(entry, Cell):
        return _cell_text(entry, results, with_protocol)
    return f"{entry:.1f}"


def _label(row: Sequence[Entry]) -> str:
    """A row's name, which is the last of its texts."""
    return [entry for entry in row if isinstance(entry, str)][-1]


def _markdown_row(texts: Iterable[str]) -> str:
    padded = [f" {text} " if text else " " for text in texts]
    return f"|{'|'.join(padded)}|"


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The table without its empty columns, or nothing if it has no row."""
    if not rows:
        return ""
    columns = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [_markdown_row(row[column] for column in columns) for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(columns))
    return "\n".join(lines)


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

    @property
    def script(self) -> str:
        """The name by which `scripts/reproduce` knows the table and those that go with it."""
        return self.name.split(":")[0]

    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in _cells(row)]

    def _in_one_protocol(self, row: Sequence[Entry], results: Results) -> Sequence[Entry]:
        full = [entry.in_full() if isinstance(entry, Cell) else entry for entry in row]
        if self.prefer_full and all(cell.values(results) for cell in _cells(full)):
            return full
        return row

    def _command_for(self, cells: Sequence[Cell]) -> str:
        command = f"scripts/reproduce {self.script}"
        if any(cell.heavy for cell in cells):
            command += " --full"
        for name in LOCAL:
            if any(cell.release.data == name for cell in cells):
                command += f" --data {name}=FOLDER"
        return command

    def _not_measured(self, rows: Sequence[Sequence[Entry]], results: Results) -> str:
        """One sentence for all the cells with no result, which names their rows and the command that fills them."""
        missing = [(row, cell) for row in rows for cell in _cells(row) if not cell.values(results)]
        if not missing:
            return ""
        labels = dict.fromkeys(f"“{_label(row)}”" for row, _ in missing)
        command = self._command_for([cell for _, cell in missing])
        count = "1 figure" if len(missing) == 1 else f"{len(missing)} figures"
        return f"Not measured: {count} for {' and '.join(labels)}, which `{command}` would add."

    def _shown_rows(self, rows: Sequence[Sequence[Entry]], results: Results, with_protocol: bool) -> list[list[str]]:
        """The texts of the rows that have a result or need none. The heading of any other passes to the next row."""
        shown = []
        heading = ""
        for row in rows:
            texts = [_text(entry, results, with_protocol) for entry in row]
            texts += [""] * (len(self.header) - len(texts))
            heading = texts[0] or heading
            cells = _cells(row)
            if not cells or any(cell.values(results) for cell in cells):
                shown.append([heading, *texts[1:]])
                heading = ""
        return shown

    def markdown(self, results: Results, for_manual: bool = False) -> str:
        """The table, without the rows and columns that have no result. A protocol that all share is named once.

        The manual says once that the usual protocol is `quick`, and does not list what has not been measured.
        """
        rows = [self._in_one_protocol(row, results) for row in self.rows]
        protocols = {cell.protocol for row in rows for cell in _cells(row) if not cell.figure and cell.values(results)}
        table = _markdown_table(self.header, self._shown_rows(rows, results, with_protocol=len(protocols) > 1))

        notes = []
        if len(protocols) == 1:
            [protocol] = protocols
            if protocol != "quick" or not for_manual:
                notes.append(f"Bold figures use the `{protocol}` protocol.")
        if not for_manual:
            notes.append(self._not_measured(rows, results))
        return "\n\n".join(part for part in (table, " ".join(notes).strip()) if part)
