"""The teacher's three queries. Each covers all the classes, since a person may be in several."""

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.teacher.balance import Balance
from privateset.methods.text.teacher.space import BIAS, Space
from privateset.privacy.query import Batch, Part, Query, Vectors

# A last column of this value counts the records, each as far as clipping leaves it. A sum over that count is therefore
# a weighted mean.
COUNT_WEIGHT = 0.3
DISTANCE_WEIGHT = 0.3  # The weight of a record's distance from the centre, beside its offset.
EVERY_RECORD_WEIGHT = 0.5  # With several labels per record, the weight of a last row that every record adds to.
SUM_BOUND = 1.0
MULTI_LABEL_SUM_BOUND = 1.4

MAX_ERROR = 0.3  # A record's error is cut to this length before it is weighted.
HEAD_BOUND = 0.3
MULTI_LABEL_HEAD_BOUND = 0.4
MICRO_BATCH_SIZE = 1024


def _record_weights(batch: Batch) -> Tensor:
    """1/√n for a person's n records. Nearly every person is then clipped, and so uses the whole bound."""
    return batch.unit_size[:, None] ** -0.5


def centre_query(space: Space) -> Query:
    """One row: the sum of the records' offsets, then that of their distances, and then their count."""

    def vectors(batch: Batch) -> list[Vectors]:
        offsets = space.offsets(batch.x)
        values = torch.cat([offsets, DISTANCE_WEIGHT * offsets.norm(dim=1, keepdim=True)], dim=1)
        return [Vectors(None, F.pad(values, (0, 1), value=COUNT_WEIGHT) * _record_weights(batch))]

    return Query((Part((1, len(space.centre) + 2), SUM_BOUND),), vectors, micro_batch_size=MICRO_BATCH_SIZE)


def means_query(space: Space, classes: int, multi_label: bool) -> Query:
    """Each class's sum of offsets, and then its count. With `multi_label`, a last row is for all the records."""

    def vectors(batch: Batch) -> list[Vectors]:
        rows = F.pad(batch.y.float(), (0, 1), value=EVERY_RECORD_WEIGHT) if multi_label else batch.y
        values = F.pad(space.offsets(batch.x), (0, 1), value=COUNT_WEIGHT)
        return [Vectors(rows, values * _record_weights(batch))]

    if multi_label:
        part = Part((classes + 1, len(space.centre) + 1), MULTI_LABEL_SUM_BOUND)
    else:
        part = Part((classes, len(space.centre) + 1), SUM_BOUND)
    return Query((part,), vectors, micro_batch_size=MICRO_BATCH_SIZE)


def _class_errors(logits: Tensor, y: Tensor, balance: Balance) -> Tensor:
    errors = logits.softmax(1) - F.one_hot(y, logits.shape[1])
    if balance.smoother is not None:
        errors = errors @ balance.smoother
    cut = MAX_ERROR / errors.norm(dim=1, keepdim=True).clamp(min=MAX_ERROR)
    return errors * cut * balance.weights[y, None]


def _label_errors(logits: Tensor, y: Tensor, balance: Balance) -> Tensor:
    errors = (logits.sigmoid() - y).clamp(-MAX_ERROR, MAX_ERROR)
    return errors * torch.where(y > 0, balance.weights, balance.absent_weights)


def head_query(space: Space, head: Tensor, balance: Balance, multi_label: bool) -> Query:
    """The gradient of the cross-entropy at `head`. The weighted vector is what `PrivateData` clips.

    A rare class has the large errors. Were they cut only by that clipping, it would take away their weight again.
    """
    weighted_errors = _label_errors if multi_label else _class_errors

    def vectors(batch: Batch) -> list[Vectors]:
        inputs = F.pad(space.offsets(batch.x), (0, 1), value=BIAS)
        errors = weighted_errors(inputs @ head.T + balance.offsets, batch.y, balance)
        return [Vectors(errors * _record_weights(batch), inputs)]

    classes, columns = head.shape
    part = Part((classes, columns), MULTI_LABEL_HEAD_BOUND if multi_label else HEAD_BOUND)
    return Query((part,), vectors, micro_batch_size=MICRO_BATCH_SIZE)
