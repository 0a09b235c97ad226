"""From one stored value to the cell that its column's role needs."""

import io
import json
import re
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from privateset.datasets.convert.pillow import in_plain_mode, is_deep
from privateset.datasets.convert.values import as_array, as_text
from privateset.datasets.findings import BadRecordError
from privateset.datasets.limits import MAX_CELL

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class FailedFormula:
    """A spreadsheet's cell that shows an error, such as #NAME?. It matters only if its column is used."""

    error: str


def plain_cell(value: object, column: str) -> str:
    """A text, a unit's id, a file's name or one label."""
    if isinstance(value, FailedFormula):
        raise BadRecordError(f"The {column} is the error {value.error}. Give it one plain value.")
    text = as_text(value)
    if text is None:
        raise BadRecordError(f"The {column} is a list or an object. Give it one plain value.")
    if len(text) > MAX_CELL:
        raise BadRecordError(f"The {column} has more than {MAX_CELL:,} characters. Shorten it.")
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRecordError(
            f"The {column} is not valid Unicode text. Correct it, or name the file's encoding with --encoding."
        )
    return text


def label_cell(value: object, column: str, multi_label: bool) -> str:
    """A label, or a list of them written as JSON."""
    if isinstance(value, dict) and list(value) == ["choices"]:  # Label Studio writes several labels so.
        value = value["choices"]
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.tolist()
    if not isinstance(value, list | tuple | set):
        return plain_cell(value, column)
    if not multi_label:
        raise BadRecordError(
            "The label is a list. Give it one plain value or, for several labels, add --label-separator ,"
        )
    return json.dumps([plain_cell(item, column) for item in value], ensure_ascii=False)


def _as_file(image: Image.Image | np.ndarray | torch.Tensor) -> bytes:
    """A DataFrame's image as the content of a file, without loss."""
    file = io.BytesIO()
    try:
        if isinstance(image, Image.Image) and not is_deep(image):
            in_plain_mode(image).save(file, "PNG", compress_level=0)
        else:
            np.save(file, as_array(image), allow_pickle=False)
    except (OSError, ValueError):
        raise BadRecordError("The image is damaged, or its pixels are not numbers. Replace it.") from None
    return file.getvalue()


def image_cell(value: object, column: str) -> tuple[str, bytes | None]:
    """The image's path and, if the cell holds the image, its content. Hugging Face keeps either or both."""
    if isinstance(value, dict):
        content = value.get("bytes")
        return plain_cell(value.get("path"), column), content if isinstance(content, bytes) else None
    if isinstance(value, Image.Image | np.ndarray | torch.Tensor):
        return "", _as_file(value)
    if isinstance(value, bytes) and (b"\0" in value or _SURROGATE.search(value.decode(errors="surrogateescape"))):
        return "", value
    return plain_cell(value, column), None


def other_cell(value: object) -> str:
    """A cell that no record is made from: a list or an object as JSON, and nothing for bytes or an image."""
    if isinstance(value, FailedFormula):
        return ""
    text = as_text(value)
    if text is None:
        try:
            text = json.dumps(
                value.tolist() if isinstance(value, np.ndarray) and value.ndim == 1 else value, ensure_ascii=False
            )
        except (TypeError, ValueError, RecursionError):
            return ""
    if isinstance(value, bytes) and _SURROGATE.search(text):
        return ""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)
