"""3 × 3 convolutions with a quarter of the multiplications: F(4 × 4, 3 × 3) of Lavin and Gray (2016).

Images are laid out as (H, W, N, C), in which every transform is a matrix product and nothing is copied.
"""

import functools
from typing import Any

import torch
from torch import Tensor

# The interpolation points are 0, ±1, ±2 and infinity.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # In 24ths.
_OUTPUT = ((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1))


@functools.cache
def _transform(block: tuple[tuple[int, ...], ...], side: int, dtype: torch.dtype) -> Tensor:
    """`block` applied every four pixels along one axis, as a (6 × tiles, side) matrix. Pixels outside count as zero."""
    tiles, width = -(-side // 4), len(block[0])
    matrix = torch.zeros(6, tiles, 4 * tiles + 2, dtype=dtype)
    for tile in range(tiles):
        matrix[:, tile, 4 * tile : 4 * tile + width] = torch.tensor(block)
    border = (width - 4) // 2
    return matrix[..., border : border + side].reshape(6 * tiles, side).contiguous()


def _spread(x: Tensor, block: tuple[tuple[int, ...], ...]) -> Tensor:
    """From (H, W, N, C) to (36, tiles × N, C)."""
    down, across = (_transform(block, side, x.dtype) for side in x.shape[:2])
    half = torch.bmm(across.expand(len(x), -1, -1), x.flatten(2)).view(len(x), 6, -1)
    return torch.bmm(down.expand(6, -1, -1), half.transpose(0, 1)).view(36, -1, x.shape[3])


def _gather(points: Tensor, block: tuple[tuple[int, ...], ...], height: int, width: int) -> Tensor:
    """The adjoint of `_spread`."""
    down, across = (_transform(block, side, points.dtype).T for side in (height, width))
    columns = points.view(6, down.shape[1], -1)
    half = points.new_empty(height, 6, columns.shape[2])
    for index, column in enumerate(columns):
        torch.mm(down, column, out=half[:, index])
    whole = torch.bmm(across.expand(height, -1, -1), half.view(height, across.shape[1], -1))
    return whole.view(height, width, -1, points.shape[2])


class _Transform(torch.autograd.Function):
    """`_spread`, or with `sides` `_gather`. Each is the other's gradient, so they can be differentiated at will."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: tuple[tuple[int, ...], ...], sides: tuple[int, int] | None) -> Tensor:
        ctx.adjoint = block, None if sides else x.shape[:2]
        return _gather(x.contiguous(), block, *sides) if sides else _spread(x.contiguous(), block)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Transform.apply(gradient, *ctx.adjoint), None, None


def transformed(weight: Tensor) -> Tensor:
    """A convolution's weight as `convolve` takes it."""
    one_axis = torch.tensor(_KERNEL, dtype=weight.dtype) / 24
    kernel = torch.kron(one_axis, one_axis) @ weight.permute(3, 2, 1, 0).reshape(9, -1)
    return kernel.view(36, weight.shape[1], -1)


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """`F.conv2d` with a padding of 1 and no bias, from (H, W, N, C) to (H, W, N, C′), on the CPU."""
    return _Transform.apply(torch.bmm(_Transform.apply(x, _INPUT, None), kernel), _OUTPUT, x.shape[:2])
