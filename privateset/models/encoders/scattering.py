"""Fixed wavelet features of an image: a scattering transform of two scales (Bruna and Mallat, 2013)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.classifiers import Shape

ANGLES = 8
# Larger images are shrunk to this side, and the features have at most so many cells along one.
MAX_WORKING_SIDE, MAX_CELLS = 64, 8
# A channel of the image gives one map of order 0, two scales of order 1, and each pair of angles of order 2.
MAPS = 1 + 2 * ANGLES + ANGLES**2


def _morlets(scale: int, radius: int) -> Tensor:
    """Kernels (2 × ANGLES, 1, k, k): the real parts of one scale's wavelets, then the imaginary parts."""
    steps = torch.arange(-radius, radius + 1.0) / scale
    down, across = torch.meshgrid(steps, steps, indexing="ij")
    angles = (math.pi * torch.arange(ANGLES) / ANGLES).view(-1, 1, 1)
    along, aside = angles.cos() * down + angles.sin() * across, angles.cos() * across - angles.sin() * down
    window = torch.exp(-(along**2 + (aside / 2) ** 2) / (2 * 0.8**2))
    window /= window.sum((1, 2), keepdim=True)
    waves = window * torch.exp(0.75j * math.pi * along)
    waves -= window * waves.sum((1, 2), keepdim=True)  # A flat image gives nothing.
    return torch.cat([waves.real, waves.imag])[:, None]


def _blur(points: int) -> Tensor:
    """(cells, points): Gaussian averages around evenly spaced cells."""
    cells = min(MAX_CELLS, math.ceil(points / 2))
    distance = (torch.arange(points) + 0.5) * cells / points - (torch.arange(cells)[:, None] + 0.5)
    return (-(distance**2) / (2 * 0.4**2)).softmax(1)


class Scattering(nn.Module):
    """From images (N, C, H, W) on 0..1 to features of length at most 1, each row from one image alone.

    The model card repeats `forward`, and a release holds the buffers.
    """

    fine: Tensor
    coarse: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        height, width = (min(side, MAX_WORKING_SIDE) for side in shape[1:])
        self.register_buffer("fine", _morlets(1, 3))
        self.register_buffer("coarse", _morlets(2, 5))
        self.register_buffer("rows", _blur(math.ceil(height / 2)))
        self.register_buffer("columns", _blur(math.ceil(width / 2)))
        self.width = shape[0] * MAPS * len(self.rows) * len(self.columns)

    def forward(self, x: Tensor) -> Tensor:
        def waves(maps: Tensor, kernels: Tensor, stride: int) -> Tensor:
            padded = F.pad(maps, [kernels.shape[2] // 2] * 4, "replicate").flatten(0, 1)[:, None]
            real, imaginary = F.conv2d(padded, kernels, stride=stride).chunk(2, dim=1)
            return (real**2 + imaginary**2).sqrt().unflatten(0, (len(x), -1)).flatten(1, 2)

        x = F.adaptive_avg_pool2d(x, (min(x.shape[2], MAX_WORKING_SIDE), min(x.shape[3], MAX_WORKING_SIDE)))
        first = torch.cat([x, waves(x, self.fine, 1)], dim=1)
        maps = torch.cat([F.avg_pool2d(first, 2, ceil_mode=True), waves(first, self.coarse, 2)], dim=1)
        cells = (self.rows @ maps @ self.columns.T).sqrt()
        # Each image is normalised by its own statistics, as the records' would leak (Tramèr and Boneh, 2021).
        return F.normalize(F.group_norm(cells, cells.shape[1] // 3, eps=1e-6).flatten(1))
