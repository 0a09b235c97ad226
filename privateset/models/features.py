"""Random narrow ConvNets, as a function of their kernels."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models import fused
from privateset.models.classifiers import first_padding
from privateset.system.devices import send

WIDTHS = (16, 32, 64)


def random_kernels(channels: int, device: torch.device) -> list[Tensor]:
    """Drawn as `torch.nn.Conv2d` draws them. A bias would be cancelled by the norm that follows."""
    fans = zip((channels, *WIDTHS), WIDTHS, strict=False)
    return [send((2 * torch.rand(width, fan, 3, 3) - 1) / math.sqrt(9 * fan), device) for fan, width in fans]


def in_torch(x: Tensor, kernels: Sequence[Tensor]) -> Tensor:
    rows, columns = first_padding(x.shape[1:])
    x = F.pad(x, (columns, columns, rows, rows))
    for kernel in kernels:
        x = F.avg_pool2d(F.group_norm(F.conv2d(x, kernel, padding=1), len(kernel)).relu(), 2)
    return x.permute(0, 2, 3, 1)


def convnet_cells(kernels: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """3 × (convolution, instance norm, ReLU, average pool), from images (N, C, H, W) to cells (N, H, W, C)."""
    if not fused.suits(kernels[0]):
        return lambda x: in_torch(x, kernels)
    return fused.body_of(kernels, [torch.stack([torch.ones(width), torch.zeros(width)]) for width in WIDTHS])


def blurred(cells: Tensor, near: float, pooled: float = 0) -> Tensor:
    """Add to each cell `near` times the mean of the 3 × 3 around it, and `pooled` times the mean of all."""
    found = cells.add(cells.mean((1, 2), keepdim=True), alpha=pooled) if pooled else cells
    if not near:
        return found
    around = F.avg_pool2d(cells.permute(0, 3, 1, 2), 3, 1, 1, count_include_pad=False)
    return found.add(around.permute(0, 2, 3, 1), alpha=near)
