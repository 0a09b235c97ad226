"""Plots about the guarantee: ε against epochs, and membership inference. They need no torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from privateset.system.files import staged, writing


def _save(figure: Figure, path: Path) -> None:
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
    _save(figure, path)


def draw_roc(
    curves: Mapping[str, tuple[ArrayLike, ArrayLike]],
    limits: Mapping[str, tuple[ArrayLike, ArrayLike]],
    least: float,
    path: Path,
) -> None:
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
    _save(figure, path)
