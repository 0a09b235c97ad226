"""A release's images as PNG files in class folders, which `ImageFolder` and `datasets` open as they are."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from privateset.models.label_tasks import is_multi_label
from privateset.releases.release import README
from privateset.releases.schema import LABELS_TABLE, MAX_PICTURES
from privateset.system.files import is_clutter
from privateset.system.spreadsheets import as_cell, unused_name, write_rows

CLASSES_FILE = "classes.json"  # An export lists its folders' classes in this file.
NO_LABEL_FOLDER = "%%none"  # For the images that have none of several labels. No class's folder starts with "%%".

# Each match is one character of a class's name that is escaped in the name of its folder.
_UNSAFE_CHARACTER = re.compile(
    r"""
    [\x00-\x1f<>:"/\\|?*]                               # Some file system forbids it.
    | %                                                 # It starts an escape, and two classes must not share a folder.
    | ^[. ] | [. ]$                                     # Some file system hides or trims it.
    | ^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).     # It starts the name of a device on Windows.
    """,
    re.IGNORECASE | re.VERBOSE,
)
_MAX_NAME_BYTES = 255
# The room that a shortened name leaves for "%%" and its class's number.
_NAME_SUFFIX_BYTES = 8


def folder_name(class_name: str, label: int) -> str:
    """A class's name, as far as every file system allows it.

    A name that is too long or is reserved ends in "%%" and its label. No escaped name has "%%", so none is like it.
    """
    escaped = _UNSAFE_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", class_name)
    is_reserved = escaped.lower() in (README.lower(), CLASSES_FILE, LABELS_TABLE) or is_clutter(escaped)
    if len(escaped.encode()) <= _MAX_NAME_BYTES and not is_reserved:
        return escaped
    shortened = escaped.encode()[: _MAX_NAME_BYTES - _NAME_SUFFIX_BYTES].decode(errors="ignore")
    return f"{shortened}%%{label}"


def image_name(index: int) -> str:
    return f"{index:05}.png"


def as_bytes(x: Tensor) -> NDArray[np.uint8]:
    """Images (N, C, H, W) in 8 bits, as (N, H, W) for grey or (N, H, W, 3) for colour. Pixels are cut to 0..1."""
    pixels = (x.clamp(0, 1) * 255).round().byte()
    return pixels.permute(0, 2, 3, 1).squeeze(3).numpy()


def picture_stride(samples: int) -> int:
    """Every so-manieth sample gets a file. It is 1 unless there are more samples than a manifest can list."""
    return math.ceil(samples / MAX_PICTURES)


def _folder_names(y: Tensor, classes: Sequence[str]) -> list[str]:
    """Each image's folder. An image with several labels goes into that of its rarest one."""
    names = [folder_name(name, label) for label, name in enumerate(classes)]
    if not is_multi_label(y):
        return [names[label] for label in y.tolist()]
    rarest = (y / y.sum(0).clamp(min=1)).argmax(1).tolist()
    has_label = y.any(1).tolist()
    return [names[label] if labelled else NO_LABEL_FOLDER for label, labelled in zip(rarest, has_label, strict=True)]


def _write_labels_table(folder: Path, paths: Sequence[str], y: Tensor, classes: Sequence[str]) -> None:
    """Write every label of each image, in the table that `datasets` looks for."""
    header = ["file_name"]
    for name in classes:
        header.append(unused_name(as_cell(name), header))
    rows = [[path, *map(str, labels)] for path, labels in zip(paths, y.tolist(), strict=True)]
    write_rows(folder / LABELS_TABLE, [header, *rows])


def write_sample_files(folder: Path, x: Tensor, y: Tensor, classes: Sequence[str], warning: Mapping[str, str]) -> None:
    """Write the images `x` into `folder`. A file's number is its row in `coreset.npz`, and it holds any `warning`."""
    notes = PngInfo()
    for key, text in warning.items():
        notes.add_text(key, text)

    stride = picture_stride(len(y))
    folder_names = _folder_names(y, classes)
    paths = []
    for index, pixels in zip(range(0, len(y), stride), as_bytes(x[::stride]), strict=True):
        (folder / folder_names[index]).mkdir(parents=True, exist_ok=True)
        path = f"{folder_names[index]}/{image_name(index)}"
        Image.fromarray(pixels).save(folder / path, pnginfo=notes)
        paths.append(path)
    if is_multi_label(y):
        _write_labels_table(folder, paths, y[::stride], classes)
