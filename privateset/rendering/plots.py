"""Plots about the guarantee: ε against epochs, membership inference, and distances to records. They need no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from privateset.system.files import staged, writing

_DISTANCE_BARS = 40
# In inches, the room for the labels on the left and below, and the room on the other two sides.
_LEFT_MARGIN = 0.95
_BOTTOM_MARGIN = 0.55
_OTHER_MARGINS = 0.3


def _figure(width: float, height: float) -> Figure:
    """A figure of so many inches, for one plot. Its margins are fixed, as finding them takes longer than drawing."""
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(
        left=_LEFT_MARGIN / width,
        bottom=_BOTTOM_MARGIN / height,
        right=1 - _OTHER_MARGINS / width,
        top=1 - _OTHER_MARGINS / height,
    )
    return figure


def _label_in_percent(axes: Axes, whole: float = 1) -> None:
    """Label both axes in percent of `whole`. A logarithmic axis's powers of ten and minor ticks are slow to draw."""
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{100 * value / whole:g}%")


def save(figure: Figure, path: Path) -> None:
    """Write a figure as a PNG file, which appears complete or not at all."""
    with writing(path), staged(path) as draft:
        figure.savefig(draft, format="png", dpi=100, metadata={"Software": None})


def draw_costs(epochs: Sequence[float], lines: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    """Draw the ε that has been spent after each of `epochs`, with one of `lines` for each way of accounting."""
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Epochs", ylabel="ε")
    for (name, costs), style in zip(lines.items(), ("-", ":", "--"), strict=False):
        axes.plot([0, *epochs], [0, *costs], style, label=f"{name}: {costs[-1]:.3g}")
    axes.set(xlim=(0, epochs[-1]), ylim=(0, None))
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    save(figure, path)


def roc_figure(
    curves: Mapping[str, tuple[ArrayLike, ArrayLike]],
    limits: Mapping[str, tuple[ArrayLike, ArrayLike]],
    least: float,
) -> Figure:
    """Plot membership attacks on logarithmic axes, where a few confident hits show.

    Args:
        curves: The false and the true positive rates of each named attack, on 0..1.
        limits: The same for each named upper bound.
        least: The rate at which both axes start.
    """
    figure = _figure(5.6, 5.6)
    axes = figure.add_subplot(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.05))
    axes.set(xlabel="Non-members taken for members (false positives)", ylabel="Members found (true positives)")
    _label_in_percent(axes)
    for name, (false_positives, true_positives) in curves.items():
        axes.plot(false_positives, true_positives, label=name)
    for name, (false_positives, true_positives) in limits.items():
        axes.plot(false_positives, true_positives, "k--", label=name)
    axes.plot([least, 1], [least, 1], ":", color="grey", label="Guessing")
    axes.set_title("Membership inference. From real data: keep it with the data.", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=9, framealpha=1)
    return figure


def limits_figure(false_positives: Sequence[float], limits: Mapping[str, Sequence[float]], marked: float) -> Figure:
    """Plot the most members that any test can find, against the outsiders that it wrongly flags.

    Args:
        false_positives: The rates of false positives, in percent and in rising order.
        limits: Each named bound on the true positives at those rates, in percent.
        marked: The rate at which an upright line is drawn.
    """
    figure = _figure(6.4, 3.8)
    axes = figure.add_subplot(xscale="log", xlim=(false_positives[0], 100), ylim=(0, 102))
    axes.set(xlabel="Outsiders wrongly flagged", ylabel="Members found, at most")
    for name, true_positives in limits.items():
        axes.plot(false_positives, true_positives, label=name)
    axes.plot(false_positives, false_positives, ":", color="grey", label="Guessing")
    axes.axvline(marked, color="black", linewidth=0.6)
    _label_in_percent(axes, whole=100)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=9, frameon=False, borderaxespad=0)
    return figure


def distances_figure(sets: Mapping[str, Sequence[float]]) -> Figure:
    """Plot a histogram of each named set's distances to the nearest training record, in percent of that set."""
    figure = _figure(6.4, 3.2)
    axes = figure.add_subplot(xlabel="Distance to the nearest training record", ylabel="Share (%)")
    largest = max(max(distances) for distances in sets.values())
    # The bars need a width even if every distance is 0.
    edges = np.linspace(0, 1.02 * max(1e-6, largest), _DISTANCE_BARS + 1)
    for name, distances in sets.items():
        counts, _ = np.histogram(distances, edges)
        axes.stairs(100 * counts / len(distances), edges, fill=True, alpha=0.6, label=name)
    axes.legend(fontsize=9)
    return figure
