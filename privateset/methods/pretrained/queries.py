"""The preset's two queries. Each covers all the classes, since a person may be in several."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.privacy.query import Batch, Layers, Part, Query, Vectors

# A last column of this value counts the records, each as far as clipping leaves it. Sums over it are weighted means.
COUNT = 0.2
HEAD_BOUND, BIAS = 0.2, 0.1
_TILE = 1024


def _weights(batch: Batch) -> Tensor:
    """With these nearly every person is clipped, and so uses the whole bound however their records are spread."""
    return batch.unit_size[:, None] ** -0.5


def sums_query(groups: int, width: int, bound: float, place: Callable[[Batch], tuple[Tensor, Tensor]]) -> Query:
    """Sums and counts by group. `place` gives each record's group and its `width` values."""

    def vectors(batch: Batch) -> list[Vectors]:
        group, values = place(batch)
        return [Vectors(group, F.pad(values, (0, 1), value=COUNT * bound) * _weights(batch))]

    return Query((Part((groups, width + 1), bound),), vectors, tile=_TILE)


def nearest(offsets: Tensor, y: Tensor, guides: Tensor) -> Tensor:
    """Each record's group: the nearest of its class's `guides` (classes, clusters, width), counted over all classes.

    Each distance is worked out from its own record alone, so that round-off cannot move one because of another.
    """
    gaps = [(offsets - guides[y, cluster]).double().square().sum(1) for cluster in range(guides.shape[1])]
    return y * guides.shape[1] + torch.stack(gaps).argmin(0)


def head_query(heads: Sequence[Tensor], prior: Tensor, features: Callable[[Tensor], Sequence[Tensor]]) -> Query:
    """The gradient of each encoder's linear head (classes, width + 1), clipped together.

    `prior` is the classes' log shares. With it in the loss, the heads themselves treat the classes alike.
    """

    def vectors(batch: Batch) -> list[Layers]:
        inputs = [F.pad(z, (0, 1), value=BIAS) / len(heads) ** 0.5 for z in features(batch.x)]
        errors = ((len(heads) * z @ head.T + prior).softmax(1) for z, head in zip(inputs, heads, strict=True))
        truth = batch.y[:, None] == torch.arange(len(prior), device=prior.device)
        return [
            [Vectors((error - truth.float()) * _weights(batch), z) for error, z in zip(errors, inputs, strict=True)]
        ]

    return Query((Part((1, sum(head.numel() for head in heads)), HEAD_BOUND),), vectors, tile=_TILE)
