"""The preset's teacher: the mean of its private heads, as one linear layer. This is post-processing."""

import torch
from torch import Tensor

from privateset.methods.pretrained.queries import BIAS
from privateset.methods.pretrained.statistics import Statistics


def teacher_weights(statistics: Statistics, encoders: int) -> dict[str, Tensor]:
    """The weights of an `ImageHead`, whose input is the features of so many `encoders`, joined and of length 1.

    The heads were trained with the classes' noisy shares in their loss. Without those, they treat the classes alike.
    """
    widths = statistics.widths.tolist()[:encoders]
    heads = statistics.heads.split([width + 1 for width in widths], dim=1)
    centres = statistics.centre[: sum(widths)].split(widths)

    weights = []
    bias = torch.zeros(len(statistics.heads))
    for head, centre, radius in zip(heads, centres, statistics.radii[:encoders], strict=True):
        weight = head[:, :-1] / radius / encoders
        weights.append(weight * encoders**0.5)
        bias += BIAS * head[:, -1] / encoders - weight @ centre
    weight = torch.cat(weights, dim=1)

    if statistics.rates is None:
        # What all the classes' logits have in common changes no probability, and a student need not learn it.
        weight = weight - weight.mean(0)
        bias = bias - bias.mean()
    return {"head.weight": weight.contiguous(), "head.bias": bias}
