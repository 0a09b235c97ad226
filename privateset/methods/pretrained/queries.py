"""The preset's two queries. Each covers all the classes, since a person may be in several."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.label_tasks import multi_hot
from privateset.privacy.query import Batch, Layers, Part, Query, Vectors

# A last column of this value counts the records, each as far as clipping leaves it. Sums over it are weighted means.
COUNT = 0.2
HEAD_BOUND, BIAS = 0.2, 0.1
_TILE = 1024


def _weights(batch: Batch) -> Tensor:
    """With these nearly every person is clipped, and so uses the whole bound however their records are spread."""
    return batch.unit_size[:, None] ** -0.5


def one_group(batch: Batch) -> Tensor:
    return batch.y.new_zeros(len(batch.y))


def main_class(y: Tensor, shares: Tensor) -> Tensor:
    """With several labels a record, its rarest by the noisy `shares`, or -1 if it has none."""
    return y if y.ndim == 1 else (y / shares).argmax(1).where(y.any(1), -1)


def sums_query(groups: int, width: int, bound: float, place: Callable[[Batch], tuple[Tensor, Tensor]]) -> Query:
    """Sums and counts by group. `place` gives each record's group and its `width` values. Under 0 is no group."""

    def vectors(batch: Batch) -> list[Vectors]:
        group, values = place(batch)
        weights = _weights(batch) * (group >= 0)[:, None]
        return [Vectors(group.clamp(min=0), F.pad(values, (0, 1), value=COUNT * bound) * weights)]

    return Query((Part((groups, width + 1), bound),), vectors, micro_batch_size=_TILE)


def nearest(offsets: Tensor, y: Tensor, guides: Tensor) -> Tensor:
    """Each record's group: the nearest of its class's `guides` (classes, clusters, width), counted over all classes.

    Each distance is worked out from its own record alone, so that round-off cannot move one because of another.
    """
    gaps = [(offsets - guides[y, cluster]).double().square().sum(1) for cluster in range(guides.shape[1])]
    return y * guides.shape[1] + torch.stack(gaps).argmin(0)


def head_query(heads: Sequence[Tensor], prior: Tensor, features: Callable[[Tensor], Sequence[Tensor]]) -> Query:
    """The gradient of each encoder's linear head (classes, width + 1), clipped together.

    `prior` is the classes' log shares or, with several labels a record, their log odds. With it in the loss, the heads
    themselves treat the classes alike.
    """

    def vectors(batch: Batch) -> list[Layers]:
        inputs = [F.pad(z, (0, 1), value=BIAS) / len(heads) ** 0.5 for z in features(batch.x)]
        logits = (len(heads) * z @ head.T + prior for z, head in zip(inputs, heads, strict=True))
        errors = (found.sigmoid() if batch.y.ndim == 2 else found.softmax(1) for found in logits)
        truth = multi_hot(batch.y, len(prior))
        return [
            [Vectors((error - truth.float()) * _weights(batch), z) for error, z in zip(errors, inputs, strict=True)]
        ]

    return Query((Part((1, sum(head.numel() for head in heads)), HEAD_BOUND),), vectors, micro_batch_size=_TILE)
