"""Images as sums of cosines: the orthonormal discrete cosine transform, over channels, rows and columns."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor


@functools.lru_cache(maxsize=16)
def _cosines(side: int, device: torch.device) -> Tensor:
    """The basis, a frequency a row. It must not be changed."""
    index = torch.arange(side, device=device)
    return F.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / side), dim=1)


def spectrum_of(x: Tensor) -> Tensor:
    """Of images (..., C, H, W). The first channel becomes the brightness, and the others the colour."""
    tones, rows, columns = (_cosines(side, x.device).to(x.dtype) for side in x.shape[-3:])
    return torch.einsum("tc,...chw->...thw", tones, rows @ x @ columns.T)


def image_of(spectrum: Tensor) -> Tensor:
    tones, rows, columns = (_cosines(side, spectrum.device).to(spectrum.dtype) for side in spectrum.shape[-3:])
    return torch.einsum("tc,...thw->...chw", tones, rows.T @ spectrum @ columns)


def frequencies(height: int, width: int, device: torch.device, by_pixel: bool = False) -> Tensor:
    """(height, width): each coefficient's half waves across the image, or `by_pixel` across one pixel."""
    down, across = (torch.arange(side, device=device) / (side if by_pixel else 1) for side in (height, width))
    return torch.hypot(down[:, None], across)
