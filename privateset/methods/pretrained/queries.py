"""The preset's two queries. Each covers all the classes, since a person may be in several."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.label_tasks import is_multi_label, task_of
from privateset.privacy.query import Batch, Layers, Part, Query, Vectors

# A last column of this share of the bound counts the records, each as far as clipping leaves it. A sum over that count
# is therefore a weighted mean.
COUNT_WEIGHT = 0.2
HEAD_BOUND = 0.2
BIAS = 0.1  # A constant feature, which gives a head its bias.
MICRO_BATCH_SIZE = 1024
NO_GROUP = -1


def _record_weights(batch: Batch) -> Tensor:
    """1/√n for a person's n records. Nearly every person is then clipped, and so uses the whole bound."""
    return batch.unit_size[:, None] ** -0.5


def one_group(batch: Batch) -> Tensor:
    """The groups that put every record in group 0."""
    return batch.y.new_zeros(len(batch.y))


def main_class(y: Tensor, shares: Tensor) -> Tensor:
    """Each record's class. Of several labels it is the rarest by the noisy `shares`, and of none it is `NO_GROUP`."""
    if not is_multi_label(y):
        return y
    return (y / shares).argmax(1).where(y.any(1), NO_GROUP)


def sums_query(groups: int, width: int, bound: float, place: Callable[[Batch], tuple[Tensor, Tensor]]) -> Query:
    """Sums (groups, width + 1), whose last column counts the records.

    `place` gives each record's group and its `width` values. A record whose group is negative adds nothing.
    """

    def vectors(batch: Batch) -> list[Vectors]:
        group, values = place(batch)
        weights = _record_weights(batch) * (group >= 0)[:, None]
        with_count = F.pad(values, (0, 1), value=COUNT_WEIGHT * bound)
        return [Vectors(group.clamp(min=0), with_count * weights)]

    return Query((Part((groups, width + 1), bound),), vectors, micro_batch_size=MICRO_BATCH_SIZE)


def nearest_cluster(offsets: Tensor, y: Tensor, guides: Tensor) -> Tensor:
    """Each record's nearest among its class's `guides` (classes, clusters, width), numbered over all the classes.

    Each distance is worked out from its own record alone, so that round-off cannot move one record because of another.
    """
    clusters = guides.shape[1]
    distances = [(offsets - guides[y, cluster]).double().square().sum(1) for cluster in range(clusters)]
    return y * clusters + torch.stack(distances).argmin(0)


def head_query(
    heads: Sequence[Tensor],
    prior: Tensor,
    features: Callable[[Tensor], Sequence[Tensor]],
    smoother: Tensor | None = None,
) -> Query:
    """The gradients of the encoders' linear heads, each (classes, width + 1), end to end and clipped together.

    `features` cuts rows into each head's input. `prior` is the classes' log shares or, with several labels per record,
    their log odds. With it in the loss, the heads themselves treat the classes alike. For ordered classes, the
    `smoother` spreads each error over the neighbouring grades, so that the bound goes to what rises or falls with them.
    """

    def vectors(batch: Batch) -> list[Layers]:
        task = task_of(batch.y)
        truth = task.multi_hot(batch.y, len(prior)).float()
        weights = _record_weights(batch)
        layers = []
        for head, head_features in zip(heads, features(batch.x), strict=True):
            inputs = F.pad(head_features, (0, 1), value=BIAS) / len(heads) ** 0.5
            logits = len(heads) * inputs @ head.T + prior
            errors = task.probabilities(logits) - truth
            if smoother is not None:
                errors = errors @ smoother
            layers.append(Vectors(errors * weights, inputs))
        return [layers]

    size = sum(head.numel() for head in heads)
    return Query((Part((1, size), HEAD_BOUND),), vectors, micro_batch_size=MICRO_BATCH_SIZE)
