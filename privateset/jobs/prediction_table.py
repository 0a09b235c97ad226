"""The table that `predict` writes: the data's own columns, and then the labels and the probabilities."""

import re
from collections.abc import Sequence
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.jobs.split import label_separator_for
from privateset.models.label_tasks import LabelTask, MultiLabel, SingleLabel
from privateset.releases.model import Model
from privateset.system.grades import bin_middles
from privateset.system.labelling import Labelling, folded
from privateset.system.spreadsheets import as_cell, unused_name

# A label, a probability, or None for a record that could not be read.
Value = str | float | None

_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?([eE][-+]?\d+)?")


class PredictionTable:
    """Names the columns of a model's predictions, and fills them. No name is that of one of the data's own columns.

    Attributes:
        label_column: The name of the column with each record's class, or with its several labels.
        columns: The names of all the columns of predictions.
        counts: How many records have been given each class so far.
    """

    def __init__(self, model: Model, own_columns: Sequence[str]) -> None:
        self._classes = model.classes
        self._task: LabelTask = MultiLabel() if model.multi_label else SingleLabel()
        self._separator = label_separator_for(self._classes) if model.multi_label else ""
        self._labelling = Labelling(model.spec.labels if len(model.spec.labels) > 1 else {})
        self._taken = list(own_columns)
        self.counts = dict.fromkeys(self._classes, 0)

        has_own_label = "label" in map(folded, own_columns)
        by_column = [self._new_column(f"predicted_{name}") for name in self._labelling.columns]
        self.label_column = self._new_column("predicted_label" if has_own_label else "label")
        self._bin_middles = torch.tensor(bin_middles(model.spec.bins) if model.spec.bins else [], dtype=torch.float64)
        if model.spec.bins:
            by_column.append(self._new_column("predicted_value" if "value" in map(folded, own_columns) else "value"))
        self.columns = [self.label_column, *by_column, *(self._new_column(f"p_{name}") for name in self._classes)]

    def _new_column(self, name: str) -> str:
        self._taken.append(unused_name(name, self._taken))
        return self._taken[-1]

    def _likeliest_values(self, column: str, probabilities: Tensor) -> list[str]:
        """Each record's value in one label column. A value's probability is the sum over the classes that have it."""
        membership = F.one_hot(torch.tensor(self._labelling.codes(column))).to(probabilities.dtype)
        values = self._labelling.columns[column]
        return [values[place] for place in (probabilities @ membership).argmax(1).tolist()]

    def rows(self, logits: Tensor) -> list[list[Value]]:
        """The values of `columns` for each record, from its logits (N, classes)."""
        probabilities = self._task.probabilities(logits.double())
        chosen = self._task.multi_hot(self._task.predictions(logits), len(self._classes))
        for name, count in zip(self._classes, chosen.sum(0).tolist(), strict=True):
            self.counts[name] += count

        labels = [self._separator.join(compress(self._classes, row)) for row in chosen.tolist()]
        by_column: list[Sequence[Value]] = [
            self._likeliest_values(name, probabilities) for name in self._labelling.columns
        ]
        if len(self._bin_middles):
            by_column.append((probabilities @ self._bin_middles).tolist())
        names_by_record = zip(labels, *by_column, strict=True)
        return [[*names, *row] for names, row in zip(names_by_record, probabilities.tolist(), strict=True)]


def as_written(value: Value) -> str:
    """A value as a CSV cell. Only text that a spreadsheet could run as a formula is changed, by an apostrophe."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    if _NEGATIVE_NUMBER.fullmatch(value):
        return value
    if value.startswith("'"):  # This table is not read back as our own, so nothing would take a second one off.
        return as_cell(value).removeprefix("'")
    return as_cell(value)
