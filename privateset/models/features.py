"""The features that the `fast` preset matches: those of narrow ConvNets with random kernels.

A network's output is a grid of cells (N, H / 8, W / 8, C), each of which describes one region of an image.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models import fused
from privateset.models.classifiers import first_padding
from privateset.system.devices import send

# The channels of the three blocks. They are multiples of 16, as the fused kernels need.
WIDTHS = (16, 32, 64)


def random_kernels(channels: int, device: torch.device) -> list[Tensor]:
    """Draw the three blocks' 3 × 3 kernels as `torch.nn.Conv2d` would, for images of so many channels.

    There are no biases, because the norm that follows each convolution would cancel them.
    """
    kernels = []
    for in_channels, out_channels in pairwise((channels, *WIDTHS)):
        uniform = 2 * torch.rand(out_channels, in_channels, 3, 3) - 1
        fan_in = 9 * in_channels
        kernels.append(send(uniform / math.sqrt(fan_in), device))
    return kernels


def convnet_cells(kernels: Sequence[Tensor], may_fuse: bool = True) -> Callable[[Tensor], Tensor]:
    """Return the function from images (N, C, H, W) to cells, in its fastest form for these kernels.

    Each kernel makes one block of convolution, instance norm, ReLU and average pooling.
    """
    if not may_fuse or not fused.suits(kernels[0]):
        return partial(unfused_cells, kernels=kernels)
    neutral_norms = [torch.stack([torch.ones(width), torch.zeros(width)]) for width in WIDTHS]
    return fused.build_backbone(kernels, neutral_norms)


def unfused_cells(x: Tensor, kernels: Sequence[Tensor]) -> Tensor:
    """Compute the cells in ordinary torch operations, which run on any device and in any type."""
    rows, columns = first_padding(x.shape[1:])
    x = F.pad(x, (columns, columns, rows, rows))
    for kernel in kernels:
        x = F.conv2d(x, kernel, padding=1)
        x = F.group_norm(x, num_groups=len(kernel))
        x = F.avg_pool2d(x.relu(), 2)
    return x.permute(0, 2, 3, 1)


def blurred(cells: Tensor, near: float, pooled: float = 0) -> Tensor:
    """Add to each cell `near` times the mean of the 3 × 3 cells around it, and `pooled` times its image's mean cell."""
    result = cells
    if pooled:
        result = result.add(cells.mean((1, 2), keepdim=True), alpha=pooled)
    if near:
        local_means = F.avg_pool2d(cells.permute(0, 3, 1, 2), 3, stride=1, padding=1, count_include_pad=False)
        result = result.add(local_means.permute(0, 2, 3, 1), alpha=near)
    return result
