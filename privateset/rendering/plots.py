"""Plots about the guarantee: ε against epochs, membership inference and distances. They need no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from privateset.system.files import staged, writing


def save(figure: Figure, path: Path) -> None:
    with writing(path), staged(path) as draft:
        figure.savefig(draft, format="png", dpi=100, metadata={"Software": None})


def draw_costs(epochs: Sequence[float], lines: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    """One line for each way of accounting."""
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
    """False and true positive rates from `least` up, on logarithmic axes, where a few confident hits show."""
    figure = Figure(figsize=(5.6, 5.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.05))
    axes.set(xlabel="Non-members taken for members (false positives)", ylabel="Members found (true positives)")
    for name, points in curves.items():
        axes.plot(*points, label=name)
    for name, points in limits.items():
        axes.plot(*points, "k--", label=name)
    axes.plot([least, 1], [least, 1], ":", color="grey", label="Guessing")
    axes.set_title("Membership inference. From real data: not private.", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=9)
    return figure


def limits_figure(rates: Sequence[float], limits: Mapping[str, Sequence[float]], marked: float) -> Figure:
    """The most members that any test can find against its false alarms, in percent, with one rate `marked`."""
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(rates[0], 100), ylim=(0, 102))
    axes.set(xlabel="Outsiders wrongly flagged", ylabel="Members found, at most")
    for name, found in limits.items():
        axes.plot(rates, found, label=name)
    axes.plot(rates, rates, ":", color="grey", label="Guessing")
    axes.axvline(marked, color="black", linewidth=0.6)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}%")
    axes.grid(alpha=0.3)
    axes.legend(loc="best", fontsize=9)
    return figure


def distances_figure(sets: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Distance to the nearest training record", ylabel="Share (%)")
    edges = np.linspace(0, 1.02 * max(1e-6, *map(max, sets.values())), 41)
    for name, values in sets.items():
        axes.stairs(100 * np.histogram(values, edges)[0] / len(values), edges, fill=True, alpha=0.6, label=name)
    axes.legend(fontsize=9)
    return figure
