"""PNG pictures of results: a coreset's preview, confusion matrices, accuracy after each task, and texts' lengths."""

import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

# Class names are the user's text: "$5 and $10" must not be typeset as mathematics. The values are `Any` because
# Matplotlib's types accept nothing else as unpacked keywords.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_DPI = 100
_MAX_NAME_LENGTH = 32

_PREVIEW_SAMPLES_PER_CLASS = 20
# Small images are enlarged by a whole factor, to about this side.
_PREVIEW_IMAGE_SIDE = 58
# The preview of many classes is shrunk to this many pixels.
_MAX_PREVIEW_HEIGHT = 16_000
# Pillow's own font has no Greek or Cyrillic letters.
_PREVIEW_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
# These two are in pixels.
_PREVIEW_FONT_SIZE = 14
_PREVIEW_MARGIN = 8

# With more classes than this, the cells of a confusion matrix have no room for their numbers.
_MAX_CLASSES_WITH_NUMBERS = 30
# With more tasks than this, the axis has no room for their class names.
_MAX_NAMED_TASKS = 12
_MAX_TASK_NAME_LENGTH = 14
# The histogram of lengths ends at this percentile, and has about this many bars at most.
_LENGTH_PERCENTILE = 98
_MAX_LENGTH_BARS = 50


def _shortened(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    line = " ".join(name.split())
    if len(line) > max_length:
        return f"{line[: max_length - 1]}…"
    return line


def _save(figure: Figure, title: str, path: Path) -> None:
    with warnings.catch_warnings():
        # A class's name may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, format="png", dpi=_DPI, bbox_inches="tight", metadata={"Software": None, "Title": title})


def draw_preview(x: Tensor, multi_hot: Tensor, classes: Sequence[str], title: str, path: Path | IO[bytes]) -> None:
    """Draw a row of the first images of each class, from images (N, C, H, W) and their boolean labels (N, classes).

    Every release has a preview, so Pillow draws it, in a small fraction of the time that Matplotlib would take.
    """
    grid = _grid_by_class(x, multi_hot)
    zoom = max(1, round(_PREVIEW_IMAGE_SIDE / max(x.shape[2:])))
    scale = min(zoom, _MAX_PREVIEW_HEIGHT / grid.height)
    size = (max(1, round(grid.width * scale)), round(grid.height * scale))
    grid = grid.resize(size, Image.Resampling.NEAREST)

    font = ImageFont.truetype(_PREVIEW_FONT, _PREVIEW_FONT_SIZE)
    names = [_shortened(name) for name in classes]
    names_end = _PREVIEW_MARGIN + math.ceil(max(font.getlength(name) for name in names))
    left = names_end + _PREVIEW_MARGIN
    top = _PREVIEW_FONT_SIZE + 2 * _PREVIEW_MARGIN
    width = max(grid.width, math.ceil(font.getlength(title)))

    page = Image.new("RGB", (left + width + _PREVIEW_MARGIN, top + grid.height + _PREVIEW_MARGIN), "white")
    page.paste(grid, (left, top))
    pen = ImageDraw.Draw(page)
    pen.text((left + width / 2, top / 2), title, "black", font, anchor="mm")
    for row, name in enumerate(names):
        pen.text((names_end, top + grid.height * (row + 0.5) / len(names)), name, "black", font, anchor="rm")
    metadata = PngInfo()
    metadata.add_text("Title", title)
    page.save(path, "PNG", pnginfo=metadata)


def draw_pairs(first: Tensor, second: Tensor, path: Path) -> None:
    """Draw two rows of images (N, C, H, W) of bytes, with each pair in one column."""
    is_first = np.arange(2 * len(first)) < len(first)
    multi_hot = first.new_tensor(np.stack([is_first, ~is_first], axis=1)).bool()
    images = first.new_tensor(np.concatenate([first, second])) / 255
    draw_preview(images, multi_hot, ["A record", "Its near copy"], "Real records: keep this with the data.", path)


def _grid_by_class(x: Tensor, multi_hot: Tensor) -> Image.Image:
    """One picture with a row for each class, and a white line around each image. Short rows are filled with white."""
    rows = [x[has_label][:_PREVIEW_SAMPLES_PER_CLASS] for has_label in multi_hot.T]
    height, width = x.shape[2:]
    columns = max(len(row) for row in rows)
    grid = np.full((len(rows) * (height + 1) + 1, columns * (width + 1) + 1, 3), 255, np.uint8)
    for row, images in enumerate(rows):
        top = 1 + row * (height + 1)
        pixels = (255 * images.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).numpy()
        for column, image in enumerate(pixels):
            left = 1 + column * (width + 1)
            grid[top : top + height, left : left + width] = image
    return Image.fromarray(grid)


def draw_confusion(matrices: Sequence[tuple[str, Sequence[Sequence[int]], Sequence[str]]], path: Path) -> None:
    """Draw a panel for each (title, counts, class names), with the true classes as rows, in percent of each row."""
    columns = min(len(matrices), 2)
    rows = math.ceil(len(matrices) / columns)
    max_classes = max(len(classes) for _, _, classes in matrices)
    panel_inches = min(max(4.2, 2.2 + 0.36 * max_classes), 16)

    figure = Figure(figsize=(panel_inches * columns, panel_inches * rows + 0.3), layout="constrained")
    figure.suptitle("Percent of each true class. From real test data: not private.", fontsize=10)
    for number, (title, counts, classes) in enumerate(matrices, 1):
        axes = figure.add_subplot(rows, columns, number, xlabel="Predicted", ylabel="True")
        _draw_matrix(axes, title, counts, classes)
    _save(figure, "Confusion matrices: not private", path)


def _draw_matrix(axes: Axes, title: str, counts: Sequence[Sequence[int]], classes: Sequence[str]) -> None:
    matrix = np.array(counts, dtype=float)
    percent = 100 * matrix / matrix.sum(1, keepdims=True).clip(min=1)
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100, interpolation="nearest")

    names = [_shortened(name) for name in classes]
    font_size = min(9, 900 / len(names))
    rotation = 90 if any(len(name) > 3 for name in names) else 0
    axes.set_xticks(range(len(names)), names, rotation=rotation, fontsize=font_size, **_PLAIN_TEXT)
    axes.set_yticks(range(len(names)), names, fontsize=font_size, **_PLAIN_TEXT)
    axes.set_title(title, fontsize=10, **_PLAIN_TEXT)

    if len(names) <= _MAX_CLASSES_WITH_NUMBERS:
        for row, column in np.argwhere(percent >= 0.5):
            value = percent[row, column]
            colour = "white" if value > 55 else "black"
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=8, color=colour)


def draw_course(curves: Mapping[str, Sequence[float]], tasks: Sequence[Sequence[str]], title: str, path: Path) -> None:
    """Draw each learner's accuracy after each task. `tasks` has each task's class names."""
    width_inches = min(max(6, 1.1 * len(tasks)), 14)
    figure = Figure(figsize=(width_inches, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="After the task", ylabel="Mean accuracy over the tasks so far (%)", ylim=(0, 102))
    numbers = range(1, len(tasks) + 1)
    for (name, curve), marker in zip(curves.items(), ("o", "s", "^"), strict=False):
        axes.plot(numbers, curve, marker=marker, label=f"{name}: {curve[-1]:.1f}")
    if len(tasks) <= _MAX_NAMED_TASKS:
        names = [_shortened(", ".join(classes), _MAX_TASK_NAME_LENGTH) for classes in tasks]
        axes.set_xticks(numbers, [f"{number}\n{name}" for number, name in enumerate(names, 1)], **_PLAIN_TEXT)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    axes.set_title(title, fontsize=10, **_PLAIN_TEXT)
    _save(figure, title, path)


def draw_lengths(sets: Mapping[str, Sequence[str]], path: Path) -> None:
    """Draw a histogram of the words per text for each named set of texts, in percent of that set."""
    lengths_by_set = {name: np.array([len(text.split()) for text in texts]) for name, texts in sets.items()}
    percentiles = [int(np.percentile(lengths, _LENGTH_PERCENTILE)) for lengths in lengths_by_set.values()]
    max_length = max(10, max(percentiles) + 1)
    bar_width = math.ceil(max_length / _MAX_LENGTH_BARS)
    edges = np.arange(0, max_length + 1 + bar_width, bar_width)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Words in a text (the last bar has all longer texts)", ylabel="Texts (%)")
    for name, lengths in lengths_by_set.items():
        counts, _ = np.histogram(lengths.clip(max=max_length), edges)
        label = f"{name}: median {np.median(lengths):g}"
        axes.stairs(100 * counts / len(lengths), edges, fill=True, alpha=0.6, label=label)
    axes.legend()
    axes.set_title("Lengths. From real test data: not private.", fontsize=10)
    _save(figure, "Lengths: not private", path)
