"""Images as sums of cosines: the orthonormal discrete cosine transform over channels, rows and columns."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor


@functools.lru_cache(maxsize=16)
def _cosine_basis(side: int, device: torch.device) -> Tensor:
    """Return the basis (side, side), with one frequency in each row. It is cached, and must not be changed."""
    index = torch.arange(side, device=device)
    return F.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / side), dim=1)


def _bases_for(x: Tensor) -> list[Tensor]:
    """Return the bases for the channels, the rows and the columns of `x`."""
    return [_cosine_basis(side, x.device).to(x.dtype) for side in x.shape[-3:]]


def spectrum_of(x: Tensor) -> Tensor:
    """Transform images (..., C, H, W) into coefficients of the same shape.

    The first channel of the result holds the brightness, and the others hold the colour.
    """
    channel_basis, row_basis, column_basis = _bases_for(x)
    return torch.einsum("tc,...chw->...thw", channel_basis, row_basis @ x @ column_basis.T)


def image_of(spectrum: Tensor) -> Tensor:
    """Invert `spectrum_of`."""
    channel_basis, row_basis, column_basis = _bases_for(spectrum)
    return torch.einsum("tc,...thw->...chw", channel_basis, row_basis.T @ spectrum @ column_basis)


def frequencies(height: int, width: int, device: torch.device, by_pixel: bool = False) -> Tensor:
    """Return each coefficient's frequency (height, width), in half waves per image, or with `by_pixel` per pixel."""
    down = torch.arange(height, device=device).to(torch.get_default_dtype())
    across = torch.arange(width, device=device).to(torch.get_default_dtype())
    if by_pixel:
        down = down / height
        across = across / width
    return torch.hypot(down[:, None], across)
