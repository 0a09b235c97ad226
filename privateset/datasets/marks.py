"""A record's label, from a table's cells or from one row of 0/1 marks."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from privateset.datasets.findings import BadRecordError
from privateset.datasets.grids import NotText, as_text
from privateset.datasets.labels import Label
from privateset.datasets.options import ReadOptions
from privateset.system.labelling import folded

_WORDS = {"": 0, "nan": 0, "false": 0, "no": 0, "true": 1, "yes": 1}


def _mark(value: Any, name: str, uncertain: int | None) -> int:
    text = folded(as_text(value))
    try:
        mark = _WORDS[text] if text in _WORDS else float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        mark = 2
    if mark == -1 and uncertain is None:
        raise BadRecordError(
            "A label is -1, for uncertain. Say what that is with --uncertain 0 or --uncertain 1.", False
        )
    if mark not in (-1, 0, 1):
        raise BadRecordError(f"The {name} is not 0, 1 or blank. Correct it.")
    return int(uncertain or 0) if mark == -1 else int(mark)


def from_marks(values: Any, options: ReadOptions) -> Label:
    """`values` are in the order of `options.multi_hot_columns`."""
    row = np.ravel(np.asarray(values, object))
    if len(row) != len(options.multi_hot_columns):
        raise BadRecordError(
            f"The record does not have a mark for each of the {len(options.multi_hot_columns)} --labels.", False
        )
    names = tuple(
        name
        for name, value in zip(options.multi_hot_columns, row, strict=True)
        if _mark(value, name, options.uncertain)
    )
    if not options.multi_label and len(names) != 1:
        raise BadRecordError("The row does not have exactly one of --labels. Correct it, or leave out --one-hot.")
    return names if options.multi_label else names[0]


def label_columns(options: ReadOptions) -> list[str]:
    """Those that a table needs."""
    return [] if options.label_pattern else [*(options.multi_hot_columns or options.label_column or ["label"])]


def _from_cell(cell: str, options: ReadOptions) -> Label:
    if not isinstance(cell, NotText):
        return cell
    if cell.value is None or isinstance(cell.value, bytes | dict) or not hasattr(cell.value, "__len__"):
        raise BadRecordError(f"The label is {cell}. Give it one plain value.")
    if not options.multi_label:
        raise BadRecordError(
            "The label is a list. Give it one plain value or, for several labels, add --label-separator ,"
        )
    names = tuple(map(as_text, cell.value))
    if any(isinstance(name, NotText) for name in names):
        raise BadRecordError("The list of labels holds a list or an object. Give it plain values.")
    return names


def labels_in(cells: Mapping[str, str], columns: Iterable[str], options: ReadOptions) -> list[Label]:
    """One for each label column, or one for all the marks."""
    values = [cells[folded(name)] for name in columns]
    return (
        [from_marks(values, options)]
        if options.multi_hot_columns and values
        else [_from_cell(v, options) for v in values]
    )
