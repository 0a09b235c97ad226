"""The label columns of a release of text. Its classes combine their values, and each column is scored on its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from privateset.datasets.options import ReadOptions
from privateset.models.label_tasks import is_multi_label
from privateset.models.targets import Targets
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.labelling import Labelling, folded


@dataclass(frozen=True)
class LabelColumn:
    """One of a release's label columns, matched with a column of the real records.

    A multi-label release has one column, whose values are its classes. Its labels stay multi-hot rows.

    Attributes:
        name: Its name in the release.
        values: Its values, which are the classes of its score.
        value_of_class: For each class of the release, the position of its value in `values`.
        position: Its position among the label columns that the real records are read with.
    """

    name: str
    values: Sequence[str]
    value_of_class: Tensor
    position: int

    def labels_of(self, records: Records) -> Tensor:
        """Each real record's value (N) in this column, as a position in `values`."""
        if is_multi_label(records.y):
            return records.y
        name_in_data = list(records.labelling.columns)[self.position]
        return torch.tensor(records.labelling.codes(name_in_data))[records.y]

    def of_labels(self, y: Tensor) -> Tensor:
        """The release's labels `y` as this column's values."""
        return y if is_multi_label(y) else self.value_of_class[y]

    def of_logits(self, logits: Tensor) -> Tensor:
        """Logits (N, classes) as logits (N, values). A value's probability is the sum over the classes that have it."""
        by_value = [logits[:, self.value_of_class == value].logsumexp(1) for value in range(len(self.values))]
        return torch.stack(by_value, dim=1)

    def of_targets(self, targets: Targets) -> Targets:
        """The targets for this column alone."""
        logits = None if targets.logits is None else self.of_logits(targets.logits)
        return replace(targets, y=self.of_labels(targets.y), logits=logits)


def scored_columns(labelling: Labelling, options: ReadOptions) -> tuple[list[LabelColumn], ReadOptions]:
    """Choose the columns of a release's `labelling` to score, and return them with the options that read them."""
    if options.multi_label:
        [(name, labels)] = labelling.columns.items()
        column = LabelColumn(name, labels, torch.arange(len(labels)), position=0)
        return [column], replace(options, classes=tuple(labels), scoring=True)

    names_in_data = options.label_column or tuple(labelling.columns)
    columns = [
        LabelColumn(name, labelling.columns[name], torch.tensor(labelling.codes(name)), position)
        for position, name in enumerate(_names_in_release(labelling, names_in_data))
    ]

    if options.labels or options.label_pattern:
        # These flags make one column, which has no name in the data.
        classes = tuple(columns[0].values) if columns else None
        return columns, replace(options, classes=classes, scoring=True)

    values = {folded(name): tuple(column.values) for name, column in zip(names_in_data, columns, strict=True)}
    return columns, replace(options, label_column=names_in_data, values=values, no_labels=not columns, scoring=True)


def _names_in_release(labelling: Labelling, names_in_data: Sequence[str]) -> list[str]:
    """Match columns by name. If any name is not the release's, they stand for all its columns, in its order."""
    by_folded_name = {folded(name): name for name in labelling.columns}
    if all(folded(name) in by_folded_name for name in names_in_data):
        return [by_folded_name[folded(name)] for name in names_in_data]
    if len(names_in_data) == len(labelling.columns):
        return list(labelling.columns)
    listed = ", ".join(labelling.columns) or "none"
    raise InputError(f"The release's label columns are {listed}. Give --label-column once for each, in that order.")
