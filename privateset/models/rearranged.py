"""The `convnet` classifier in torch operations that are quick on a CPU, for the gradient of its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models import winograd
from privateset.models.classifiers import ConvNet, first_padding

# Winograd's transforms are dense here, so their cost a pixel grows with the side.
MAX_WORKING_SIDE = 64
# Pixels times channels that go through at once.
TILE = 2**21


def _first_block(x: Tensor, weight: Tensor, norm: nn.GroupNorm) -> Tensor:
    """The norm's statistics follow from the covariance of an image's patches, so the norm folds into its kernels."""
    rows, columns = (extra + 1 for extra in first_padding(x.shape[1:]))
    windows = F.pad(x, (columns, columns, rows, rows)).unfold(2, 3, 1).unfold(3, 3, 1)
    count, _, height, width = windows.shape[:4]
    windows = windows.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 6, 7, 3, 5, 2, 4)
    patches = windows.reshape(count, -1, height * width)
    patches, kernels = patches - patches.mean(2, keepdim=True), weight.flatten(1).T
    variance = (patches @ patches.mT @ kernels * kernels).sum(1).clamp(min=0) / (height * width)
    gains = norm.weight * (variance + norm.eps).rsqrt()
    kernels = torch.cat([kernels * gains[:, None], norm.bias.expand(count, 1, -1)], dim=1)
    patches = F.pad(patches, (0, 0, 0, 1), value=1).mT
    pooled = torch.bmm(patches, kernels / 4).relu_().unflatten(1, (4, -1)).sum(1).transpose(0, 1)
    return pooled.unflatten(0, (height // 2, width // 2))


def _normalise_and_pool(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    """With every image's channels side by side, a batch norm over the pixels is the instance norm."""
    height, width, count = x.shape[:3]
    gain, shift = norm.weight.repeat(count), norm.bias.repeat(count)
    pixels = F.batch_norm(x.view(height * width, -1), None, None, gain, shift, True, eps=norm.eps)
    pooled = F.avg_pool2d(pixels.relu_().view(1, height, width, -1).permute(0, 3, 1, 2), 2)
    return pooled[0].permute(1, 2, 0).unflatten(2, (count, -1))


def logits(network: nn.Module, x: Tensor) -> Tensor:
    """`network(x)`. A ConvNet's images go through in tiles that stay in the cache, as (H, W, N, C) between blocks.

    Its convolutions' biases get no gradient, as the norms cancel them.
    """
    if type(network) is not ConvNet or not x.is_cpu or any(side % 2 or side > MAX_WORKING_SIDE for side in x.shape[2:]):
        return network(x)
    layers: list[Any] = list(network)
    kernels, features = [winograd.transformed(layer.weight) for layer in layers[4:12:4]], []
    for tile in x.tensor_split(min(len(x), -(-x[:, 0].numel() * layers[0].out_channels // TILE))):
        cells = _first_block(tile, layers[0].weight, layers[1])
        for kernel, norm in zip(kernels, layers[5:12:4], strict=True):
            cells = _normalise_and_pool(winograd.convolve(cells, kernel), norm)
        features.append(cells.permute(2, 3, 0, 1).flatten(1))
    return layers[-1](torch.cat(features))
