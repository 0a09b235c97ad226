"""Plots of a table's cells."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.tables import Cell, Results

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A line's points. Each is a place on the x-axis, and a cell or a published value.
Points = Sequence[tuple[float, Cell | float]]
Lines = Mapping[str, Points]


def _draw_line(axes: "Axes", name: str, points: Points, marker: str, results: Results) -> None:
    means = {}
    for x, entry in points:
        values = entry.values(results) if isinstance(entry, Cell) else [entry]
        if values:
            means[x] = statistics.fmean(values)
    is_ours = any(isinstance(entry, Cell) for _, entry in points)
    style = f"{marker}-" if is_ours else marker
    label = name if means else f"{name}: not measured"
    axes.plot(list(means), list(means.values()), style, label=label)


def panels(by_title: Mapping[str, Lines], x_label: str, y_label: str) -> Callable[[Results, Path], None]:
    """A table's `plot`, with one panel for each title. Published values are marks with no line."""

    def draw(results: Results, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.4 * len(by_title), 3.4), layout="constrained")
        for index, (title, lines) in enumerate(by_title.items(), 1):
            axes = figure.add_subplot(1, len(by_title), index, title=title, xlabel=x_label, ylabel=y_label)
            for (name, points), marker in zip(lines.items(), "os^D", strict=False):
                _draw_line(axes, name, points, marker, results)
            axes.set_xticks(sorted({x for points in lines.values() for x, _ in points}))
            axes.grid(alpha=0.3)
            axes.legend(fontsize=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100, metadata={"Software": None})

    return draw
