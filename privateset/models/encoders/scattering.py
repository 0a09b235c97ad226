"""Fixed wavelet features of an image: a scattering transform of two scales (Bruna and Mallat, 2013)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.classifiers import Shape

# The directions of the wavelets at each scale.
ANGLES = 8
# Larger images are first shrunk to this side.
MAX_WORKING_SIDE = 64
# Each map is averaged into at most this many cells along a side.
MAX_CELLS = 8
# A channel of the image gives one map of order 0, two scales of order 1, and each pair of angles of order 2.
MAPS_PER_CHANNEL = 1 + 2 * ANGLES + ANGLES**2

# The standard deviation of a wavelet's Gaussian envelope along its wave, in units of its scale.
_ENVELOPE_STD = 0.8
# A wavelet's frequency, in radians per unit of its scale.
_FREQUENCY = 0.75 * math.pi
# The standard deviation of the Gaussian average around a cell, in cells.
_CELL_STD = 0.4
# How many maps are normalised together.
_MAPS_PER_GROUP = 3


class Scattering(nn.Module):
    """Maps images (N, C, H, W) on 0..1 to features (N, width) of length at most 1, each from one image alone.

    A release holds the buffers under these names, and the code in its README repeats `forward`.

    Attributes:
        fine: The wavelets of the first scale.
        coarse: The wavelets of the second scale.
        rows: The matrix that averages a map's rows into cells.
        columns: The matrix that does so for its columns.
    """

    fine: Tensor
    coarse: Tensor
    rows: Tensor
    columns: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        height, width = (min(side, MAX_WORKING_SIDE) for side in shape[1:])
        self.register_buffer("fine", _morlet_wavelets(scale=1, radius=3))
        self.register_buffer("coarse", _morlet_wavelets(scale=2, radius=5))
        self.register_buffer("rows", _cell_averages(math.ceil(height / 2)))
        self.register_buffer("columns", _cell_averages(math.ceil(width / 2)))
        self.width = shape[0] * MAPS_PER_CHANNEL * len(self.rows) * len(self.columns)

    def forward(self, x: Tensor) -> Tensor:
        x = F.adaptive_avg_pool2d(x, (min(x.shape[2], MAX_WORKING_SIDE), min(x.shape[3], MAX_WORKING_SIDE)))
        fine_maps = torch.cat([x, _wavelet_moduli(x, self.fine, stride=1)], dim=1)
        halved_maps = F.avg_pool2d(fine_maps, 2, ceil_mode=True)
        maps = torch.cat([halved_maps, _wavelet_moduli(fine_maps, self.coarse, stride=2)], dim=1)
        cells = (self.rows @ maps @ self.columns.T).sqrt()
        # Each image is normalised by its own statistics, as the records' would leak (Tramèr and Boneh, 2021).
        normalised = F.group_norm(cells, cells.shape[1] // _MAPS_PER_GROUP, eps=1e-6)
        return F.normalize(normalised.flatten(1))


def _morlet_wavelets(scale: int, radius: int) -> Tensor:
    """Return one scale's kernels (2 × ANGLES, 1, k, k): the wavelets' real parts, and then their imaginary parts."""
    offsets = torch.arange(-radius, radius + 1.0) / scale
    down, across = torch.meshgrid(offsets, offsets, indexing="ij")
    angles = (math.pi * torch.arange(ANGLES) / ANGLES).view(-1, 1, 1)
    along_wave = angles.cos() * down + angles.sin() * across
    along_crest = angles.cos() * across - angles.sin() * down

    envelopes = torch.exp(-(along_wave**2 + (along_crest / 2) ** 2) / (2 * _ENVELOPE_STD**2))
    envelopes /= envelopes.sum((1, 2), keepdim=True)
    wavelets = envelopes * torch.exp(1j * _FREQUENCY * along_wave)
    # Each wavelet is made to add up to zero, so that a flat image gives no response.
    wavelets -= envelopes * wavelets.sum((1, 2), keepdim=True)
    return torch.cat([wavelets.real, wavelets.imag])[:, None]


def _cell_averages(pixels: int) -> Tensor:
    """Return the weights (cells, pixels) of Gaussian averages around evenly spaced cells, along one axis."""
    cells = min(MAX_CELLS, math.ceil(pixels / 2))
    pixel_centres = (torch.arange(pixels) + 0.5) * cells / pixels
    cell_centres = torch.arange(cells)[:, None] + 0.5
    distances = pixel_centres - cell_centres
    return (-(distances**2) / (2 * _CELL_STD**2)).softmax(1)


def _wavelet_moduli(maps: Tensor, wavelets: Tensor, stride: int) -> Tensor:
    """Convolve each of the maps (N, C, H, W) with each wavelet, and return the moduli (N, C × ANGLES, H′, W′)."""
    radius = wavelets.shape[2] // 2
    padded = F.pad(maps, (radius, radius, radius, radius), "replicate")
    single_maps = padded.flatten(0, 1)[:, None]
    real, imaginary = F.conv2d(single_maps, wavelets, stride=stride).chunk(2, dim=1)
    moduli = (real**2 + imaginary**2).sqrt()
    return moduli.unflatten(0, (len(maps), -1)).flatten(1, 2)
