"""An image's texture: the means and deviations of a convolutional network's early channels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MAX_TEXTURE_CHANNELS = 256  # Wider stages would add more noise than they tell.


class _Moments(torch.autograd.Function):
    """The mean and variance of maps (N, channels, places). `torch.var` is four times slower with channels last."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        mean = maps.mean(2)
        centred = maps.mT - mean[:, None]
        context.save_for_backward(centred)
        return mean, centred.square().mean(1)

    @staticmethod
    def backward(context: Any, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        [centred] = context.saved_tensors
        places = centred.shape[1]
        return torch.addcmul(grad_mean[:, None] / places, centred, grad_variance[:, None], value=2 / places).mT


def texture(stages: Sequence[Tensor]) -> list[Tensor]:
    """Each channel's mean and deviation, for each narrow stage that is larger than the last one.

    A plain transformer has no such stage.
    """
    blocks = []
    for maps in stages:
        if maps.shape[1] <= MAX_TEXTURE_CHANNELS and maps.shape[2] > stages[-1].shape[2]:
            mean, variance = _Moments.apply(maps.float())
            blocks.append(torch.cat([mean, (variance + 1e-6).sqrt()], dim=1))
    return blocks
