"""3 × 3 convolutions with a quarter of the multiplications: Winograd's F(4 × 4, 3 × 3), of Lavin and Gray (2016).

An image is cut into tiles, each of which gives 4 × 4 pixels of the output. A tile and the kernel are both transformed
into their values at 6 × 6 interpolation points. There the convolution is one matrix product over the channels for each
point, and the products are then transformed back into pixels.

Images are laid out as (H, W, N, C), in which every transform is a matrix product and nothing is copied.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

# A transform of one tile along one axis. It has a row for each interpolation point, and a column for each pixel.
_Matrix = tuple[tuple[int, ...], ...]

# The output pixels of a tile, along one axis.
_TILE_SIDE = 4
# The interpolation points along one axis, which are 0, ±1, ±2 and infinity.
_POINTS = 6

# Lavin and Gray's Bᵀ.
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
# Their G, in 24ths.
_KERNEL_TRANSFORM = (
    (6, 0, 0),
    (-4, -4, -4),
    (-4, 4, -4),
    (1, 2, 4),
    (1, -2, 4),
    (0, 0, 24),
)
# Their A.
_OUTPUT_TRANSFORM = (
    (1, 0, 0, 0),
    (1, 1, 1, 1),
    (1, -1, 1, -1),
    (1, 2, 4, 8),
    (1, -2, 4, -8),
    (0, 0, 0, 1),
)


def transformed(weight: Tensor) -> Tensor:
    """Turn a convolution's weight (C′, C, 3, 3) into its values at the points (36, C, C′), which `convolve` takes."""
    one_axis = torch.tensor(_KERNEL_TRANSFORM, dtype=weight.dtype) / 24
    both_axes = torch.kron(one_axis, one_axis)
    at_points = both_axes @ weight.permute(3, 2, 1, 0).reshape(9, -1)
    return at_points.view(_POINTS**2, weight.shape[1], -1)


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """Compute `F.conv2d` with a padding of 1 and no bias, from (H, W, N, C) to (H, W, N, C′), on the CPU.

    `kernel` comes from `transformed`. The result can be differentiated any number of times.
    """
    height, width = x.shape[:2]
    at_points = _ToPoints.apply(x, _INPUT_TRANSFORM)
    return _FromPoints.apply(torch.bmm(at_points, kernel), _OUTPUT_TRANSFORM, height, width)


@functools.cache
def _along_axis(transform: _Matrix, side: int, dtype: torch.dtype) -> Tensor:
    """Return the matrix (6 × tiles, side) that applies `transform` to every tile along one axis.

    Pixels outside the image count as zero, so their columns are left out.
    """
    tiles = math.ceil(side / _TILE_SIDE)
    pixels_read = len(transform[0])
    matrix = torch.zeros(_POINTS, tiles, _TILE_SIDE * tiles + 2, dtype=dtype)
    for tile in range(tiles):
        start = _TILE_SIDE * tile
        matrix[:, tile, start : start + pixels_read] = torch.tensor(transform)
    border = (pixels_read - _TILE_SIDE) // 2
    return matrix[..., border : border + side].reshape(_POINTS * tiles, side).contiguous()


class _ToPoints(torch.autograd.Function):
    """Transforms maps (H, W, N, C) into their tiles' values at the points (36, tiles × N, C).

    This and `_FromPoints` are adjoint, so each is the other's gradient. Torch gives `ctx` no usable type.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, transform: _Matrix) -> Tensor:
        height, width, _, channels = x.shape
        ctx.transform = transform
        ctx.sides = (height, width)
        down = _along_axis(transform, height, x.dtype)
        across = _along_axis(transform, width, x.dtype)

        rows_done = torch.bmm(across.expand(height, -1, -1), x.contiguous().flatten(2))
        rows_done = rows_done.view(height, _POINTS, -1)
        points = torch.bmm(down.expand(_POINTS, -1, -1), rows_done.transpose(0, 1))
        return points.view(_POINTS**2, -1, channels)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        height, width = ctx.sides
        return _FromPoints.apply(grad_output, ctx.transform, height, width), None


class _FromPoints(torch.autograd.Function):
    """Transforms values at the points (36, tiles × N, C) into maps (H, W, N, C), by the transpose of `transform`."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, transform: _Matrix, height: int, width: int) -> Tensor:
        ctx.transform = transform
        down = _along_axis(transform, height, points.dtype).T
        across = _along_axis(transform, width, points.dtype).T

        columns = points.contiguous().view(_POINTS, down.shape[1], -1)
        columns_done = points.new_empty(height, _POINTS, columns.shape[2])
        for index, column in enumerate(columns):
            torch.mm(down, column, out=columns_done[:, index])
        maps = torch.bmm(across.expand(height, -1, -1), columns_done.view(height, across.shape[1], -1))
        return maps.view(height, width, -1, points.shape[2])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        return _ToPoints.apply(grad_output, ctx.transform), None, None, None
