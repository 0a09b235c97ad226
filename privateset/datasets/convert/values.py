"""Typed values, such as a table's cell or an array's label, as the text that a person would have typed."""

import datetime
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from PIL import Image

from privateset.datasets.convert.labels import HOW_TO_BIN, Label, from_multi_hot
from privateset.datasets.convert.pillow import from_pillow
from privateset.datasets.convert.pixels import Array, Stored, from_array
from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions


def as_array(value: object) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:  # NumPy has no such type.
        value = value.float()
    return value.detach().cpu().numpy()


def as_text(value: object) -> str | None:
    """A plain value as text, which is empty if it is missing. A list, an object or an image gives None."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, list | tuple | set | dict | np.ndarray | torch.Tensor | Image.Image):
        return None
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def _as_row(value: object) -> Array:
    """One record's label or id as a flat array, converted alone. A ragged one counts as missing."""
    try:
        return as_array(value).ravel()
    except ValueError:
        return np.array([None])


def _name(value: object, noun: str) -> str:
    if isinstance(value, str | bytes | int) or (isinstance(value, float) and value.is_integer()):
        return plain_text(value)
    raise BadRecordError(f"The {noun} is missing, or is neither a whole number nor text. Correct it.")


def label_name(value: object) -> str:
    """The class of an image whose label is one value, or a one-hot row whose columns are named from 0."""
    if isinstance(value, str | int):
        return str(value)
    row = _as_row(value)
    if len(row) == 1:
        return _name(row.tolist()[0], "label")
    if row.dtype.kind not in "buif" or np.count_nonzero(row) != 1 or row.max() != 1:
        raise BadRecordError(
            "The row of labels is not one-hot. Give each record exactly one class or, if it may have several, "
            "name the columns with --labels a,b,c."
        )
    return str(row.argmax())


def multi_hot_label(value: object, options: ReadOptions) -> Label:
    """The label of a record that has a row of marks, whose columns `--labels` names."""
    return from_multi_hot([as_text(mark) or "" for mark in _as_row(value)], options)


def image_label(value: object, options: ReadOptions) -> Label:
    if options.multi_hot_columns:
        return multi_hot_label(value, options)
    row = _as_row(value)
    if len(row) == 1 and row.dtype.kind == "f" and np.isfinite(row[0]) and not row[0].is_integer():
        if options.bins or options.ordered:
            return str(row[0])
        raise BadRecordError(f"The label is neither a whole number nor text. Correct it. {HOW_TO_BIN}")
    return label_name(value)


def unit_name(value: object) -> str:
    row = _as_row(value)
    if len(row) != 1:
        raise BadRecordError(f"A unit id has the shape {row.shape}. Give each record one.", skippable=False)
    return _name(row.tolist()[0], "unit id")


def stored_image(content: object, options: ReadOptions) -> Stored:
    """One image that is given as Pillow's, or as an array."""
    if isinstance(content, Image.Image):
        return from_pillow(content)
    return from_array(as_array(content)[None], options)


def plain_text(value: object) -> str:
    text = as_text(value)
    if text is None:
        raise BadRecordError("A value is a list or an object. Give one plain value.")
    return text


def text_labels(value: object, columns: Sequence[str], options: ReadOptions) -> list[Label]:
    """A text's label for each column. With several columns, `value` is a sequence with one for each."""
    if not columns:
        return []
    if options.multi_hot_columns:
        return [multi_hot_label(value, options)]
    if options.multi_label and isinstance(value, list | tuple | set):
        return [tuple(map(plain_text, value))]
    values = [value]
    if len(columns) > 1 and isinstance(value, Iterable) and not isinstance(value, str):
        values = list(value)
    if len(values) != len(columns):
        raise BadRecordError(f"The label does not have a value for each of {', '.join(columns)}. Give it them.")
    return [plain_text(value) for value in values]
