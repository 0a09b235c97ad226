"""The pictures that we draw: a coreset's preview, confusion matrices, accuracy against task, and texts' lengths."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torchvision.utils import make_grid

# Class names are the user's text: "$5 and $10" must not be typeset as mathematics.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_DPI = 100
_MAX_COLUMNS = 20


def _short(names: Sequence[str], most: int = 32) -> list[str]:
    lines = (" ".join(name.split()) for name in names)
    return [line if len(line) <= most else f"{line[: most - 1]}…" for line in lines]


def _save(figure: Figure, title: str, path: Path | IO[bytes]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, format="png", dpi=_DPI, bbox_inches="tight", metadata={"Software": None, "Title": title})


def draw_preview(x: Tensor, marks: Tensor, classes: Sequence[str], title: str, path: Path | IO[bytes]) -> None:
    """One labelled row a class, of its first samples. `marks` (N, classes) says which samples have which labels."""
    rows = [x[has][:_MAX_COLUMNS].clamp(0, 1) for has in marks.T]
    columns = max(map(len, rows))
    cells = torch.cat([torch.cat([row, row.new_ones(columns - len(row), *x.shape[1:])]) for row in rows])
    grid = make_grid(cells, nrow=columns, padding=1, pad_value=1).permute(1, 2, 0).numpy()
    height = x.shape[2] + 1
    zoom = min(max(1, round(58 / max(x.shape[2:]))), 16_000 / len(grid))
    figure = Figure(figsize=(grid.shape[1] * zoom / _DPI, len(grid) * zoom / _DPI))
    axes = figure.add_axes((0, 0, 1, 1), frameon=False, xticks=[])
    axes.imshow(grid, interpolation="nearest")
    axes.set_yticks(height * (np.arange(len(classes)) + 0.5), _short(classes), **_PLAIN)
    axes.tick_params(length=0)
    axes.set_title(title, fontsize=11, **_PLAIN)
    _save(figure, title, path)


def draw_confusion(matrices: Sequence[tuple[str, Sequence[Sequence[int]], Sequence[str]]], path: Path) -> None:
    """One panel for each (title, counts, classes), with true classes as rows and each row as percentages."""
    columns = min(len(matrices), 2)
    side = min(max(4.2, 2.2 + 0.36 * max(len(classes) for *_, classes in matrices)), 16)
    rows = -(-len(matrices) // columns)
    figure = Figure(figsize=(side * columns, side * rows + 0.3), layout="constrained")
    figure.suptitle("Percent of each true class. From real test data: not private.", fontsize=10)
    for index, (title, counts, classes) in enumerate(matrices, 1):
        matrix, count = np.array(counts, dtype=float), len(classes)
        percent = 100 * matrix / matrix.sum(1, keepdims=True).clip(min=1)
        axes = figure.add_subplot(rows, columns, index, xlabel="Predicted", ylabel="True")
        axes.imshow(percent, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")
        names, size = _short(classes), min(9, 900 / count)
        axes.set_xticks(range(count), names, rotation=90 * (max(map(len, names)) > 3), fontsize=size, **_PLAIN)
        axes.set_yticks(range(count), names, fontsize=size, **_PLAIN)
        axes.set_title(title, fontsize=10, **_PLAIN)
        for row, column in np.argwhere(percent >= 0.5) if count <= 30 else ():
            value = percent[row, column]
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=8, c="w" if value > 55 else "k")
    _save(figure, "Confusion matrices: not private", path)


def draw_course(curves: Mapping[str, Sequence[float]], tasks: Sequence[Sequence[str]], title: str, path: Path) -> None:
    """One line for each learner's accuracy after each task."""
    figure = Figure(figsize=(min(max(6, 1.1 * len(tasks)), 14), 4), layout="constrained")
    axes = figure.add_subplot(xlabel="After the task", ylabel="Mean accuracy over the tasks so far (%)", ylim=(0, 102))
    numbers = range(1, len(tasks) + 1)
    for (name, curve), marker in zip(curves.items(), "os^", strict=False):
        axes.plot(numbers, curve, marker=marker, label=f"{name}: {curve[-1]:.1f}")
    if len(tasks) <= 12:
        names = [f"{number}\n{_short([', '.join(task)], 14)[0]}" for number, task in zip(numbers, tasks, strict=True)]
        axes.set_xticks(numbers, names, **_PLAIN)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    axes.set_title(title, fontsize=10, **_PLAIN)
    _save(figure, title, path)


def draw_lengths(sets: Mapping[str, Sequence[str]], path: Path) -> None:
    """One histogram of words a text for each set, as percentages of that set."""
    lengths = {name: np.array([len(text.split()) for text in texts]) for name, texts in sets.items()}
    most = max(10, *(int(np.percentile(words, 98)) + 1 for words in lengths.values()))
    edges = np.arange(0, most + 1 + (width := -(-most // 50)), width)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Words in a text (the last bar has all longer texts)", ylabel="Texts (%)")
    for name, words in lengths.items():
        shares = 100 * np.histogram(words.clip(max=most), edges)[0] / len(words)
        axes.stairs(shares, edges, fill=True, alpha=0.6, label=f"{name}: median {np.median(words):g}")
    axes.legend()
    axes.set_title("Lengths. From real test data: not private.", fontsize=10)
    _save(figure, "Lengths: not private", path)
