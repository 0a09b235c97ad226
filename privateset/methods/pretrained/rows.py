"""What is kept of an image: one row of blocks, each from that image alone."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.classifiers import Shape
from privateset.models.encoders.images import ImageEncoder
from privateset.system.devices import seeded

# Wider stages would add more noise than they tell.
MAX_CHANNELS = 256
# By the number of channels.
THUMBNAIL_SIDES = {1: 14, 3: 5}


class _Moments(torch.autograd.Function):
    """The mean and variance of maps (N, channels, places). `torch.var` is four times slower with channels last."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        mean = maps.mean(2)
        context.save_for_backward(centred := maps.mT - mean[:, None])
        return mean, centred.square().mean(1)

    @staticmethod
    def backward(context: Any, of_mean: Tensor, of_variance: Tensor) -> Tensor:
        [centred] = context.saved_tensors
        places = centred.shape[1]
        return torch.addcmul(of_mean[:, None] / places, centred, of_variance[:, None], value=2 / places).mT


def texture(stages: Sequence[Tensor]) -> list[Tensor]:
    """Each channel's mean and deviation, for the narrow stages before the last size. A plain transformer has none."""
    early = [maps.float() for maps in stages if maps.shape[1] <= MAX_CHANNELS and maps.shape[2] > stages[-1].shape[2]]
    return [torch.cat([mean, (variance + 1e-6).sqrt()], dim=1) for mean, variance in map(_Moments.apply, early)]


def _clouds(shape: Shape, count: int = 8) -> Tensor:
    """Invented images with detail at every scale, as photographs have, of varied brightness and contrast."""
    levels = (F.interpolate(torch.randn(count, 1, 2**i, 2**i), shape[1:], mode="bilinear") for i in range(1, 7))
    brightness, contrast = torch.rand(2, count, 1, 1, 1)
    return (0.2 + 0.5 * brightness + 0.1 * contrast * sum(levels)).clamp(0, 1).expand(-1, *shape)


class Describer:
    """A row is each encoder's features, the first encoder's `texture`, and a thumbnail. `widths` are their lengths.

    `centre` and `radii`, one for each block, are a first guess at where rows lie. It comes from invented images.
    """

    def __init__(self, encoders: Sequence[ImageEncoder], shape: Shape) -> None:
        (channels, height, width), side = shape, THUMBNAIL_SIDES[shape[0]]
        self.encoders, self.thumbnail = encoders, (channels, min(height, side), min(width, side))
        with seeded(torch.device("cpu"), "clouds"), torch.no_grad():
            blocks = self._blocks(_clouds(shape).to(encoders[0].device))
        self.widths, count = [block.shape[1] for block in blocks], len(encoders)
        textures = [block.mean(0) for block in blocks[count:-1]]
        features, grey = blocks[0].new_zeros(sum(self.widths[:count])), torch.full_like(blocks[-1][0], 0.4)
        self.centre = torch.cat([features, *textures, grey])
        reach = [blocks[0].new_ones(())] * count + [0.5 * usual.norm() for usual in textures]
        self.radii = torch.stack([*reach, blocks[0].new_full((), 0.3 * math.sqrt(self.widths[-1]))])

    def _blocks(self, x: Tensor) -> list[Tensor]:
        (features, stages), others = self.encoders[0].with_stages(x), [encoder(x) for encoder in self.encoders[1:]]
        return [features, *others, *texture(stages), F.adaptive_avg_pool2d(x, self.thumbnail[1:]).flatten(1)]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat(self._blocks(x), dim=1)
