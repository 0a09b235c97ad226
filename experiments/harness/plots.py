"""Plots of a table's cells."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from harness.tables import Cell, Results

# For each line's name, its points: a place on the x-axis, and a cell or a published value.
Lines = Mapping[str, Sequence[tuple[float, Cell | float]]]


def panels(by_title: Mapping[str, Lines], x_label: str, y_label: str) -> Callable[[Results, Path], None]:
    """A table's `plot`, with one panel for each title. Published values are marks with no line."""

    def draw(results: Results, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.4 * len(by_title), 3.4), layout="constrained")
        for index, (title, lines) in enumerate(by_title.items(), 1):
            axes = figure.add_subplot(1, len(by_title), index, title=title, xlabel=x_label, ylabel=y_label)
            for (name, points), marker in zip(lines.items(), "os^D", strict=False):
                found = {x: entry.values(results) if isinstance(entry, Cell) else [entry] for x, entry in points}
                means = {x: statistics.fmean(values) for x, values in found.items() if values}
                line = "-" if isinstance(points[0][1], Cell) else ""
                axes.plot(
                    list(means), list(means.values()), marker + line, label=name if means else f"{name}: not measured"
                )
            axes.set_xticks(sorted({x for points in lines.values() for x, _ in points}))
            axes.grid(alpha=0.3)
            axes.legend(fontsize=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100, metadata={"Software": None})

    return draw
