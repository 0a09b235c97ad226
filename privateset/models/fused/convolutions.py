"""3 × 3 convolutions between maps (N, H, W, C), by F(4 × 4, 3 × 3) of Lavin and Gray (2016), and their gradients.

Sides are rounded up to whole tiles of 4 × 4, and a map that is convolved also has a border of one. Both hold zeros.
`work` has room for a chunk of tiles at the 36 points, as (C / 16, 36, tiles, 16).
"""

from privateset.models.fused.compiling import inlined, inner
from privateset.models.fused.simd import LANES, Array, Vector, load, repeated, scalar, store

CHUNK = 16
Work = tuple[Array, Array, Array, Array]
Vectors = tuple[Vector, ...]


@inlined
def _input_at_points(a: Vector, b: Vector, c: Vector, d: Vector, e: Vector, f: Vector) -> Vectors:
    p, q, r, s = e - 4 * c, d - 4 * b, e - c, d - b
    return 4 * (a - c) + r, p + q, p - q, r + 2 * s, r - 2 * s, f - d - 4 * s


@inlined
def _output_from_points(a: Vector, b: Vector, c: Vector, d: Vector, e: Vector, f: Vector) -> Vectors:
    p, q, r, s = b + c, b - c, d + e, d - e
    return a + p + r, q + 2 * s, p + 4 * r, q + 8 * s + f


@inlined
def _slope_at_points(_: Vector, a: Vector, b: Vector, c: Vector, d: Vector, __: Vector) -> Vectors:
    """The adjoint of `_output_from_points`. It skips the border."""
    p, q, r, s = a + c, b + d, a + 4 * c, b + 4 * d
    return a, p + q, p - q, r + 2 * s, r - 2 * s, d


@inlined
def _kernel_from_points(a: Vector, b: Vector, c: Vector, d: Vector, e: Vector, f: Vector) -> Vectors:
    """The adjoint of `winograd.transformed`, along one axis."""
    p, r = (b + c) * (1 / 6), d + e
    return a * 0.25 + r * (1 / 24) - p, (d - e) * (1 / 12) + (c - b) * (1 / 6), r * (1 / 6) - p + f


@inlined
def _six(x: Array, a: int, b: int, c: int, d: int) -> Vectors:
    """Six vectors, down the second axis."""
    return (
        load(x, (a, b, c, d)),
        load(x, (a, b + 1, c, d)),
        load(x, (a, b + 2, c, d)),
        load(x, (a, b + 3, c, d)),
        load(x, (a, b + 4, c, d)),
        load(x, (a, b + 5, c, d)),
    )


@inlined
def _corner(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """A tile's image, top and left."""
    row, column = divmod(tile, width // 4)
    return row // (height // 4), 4 * (row % (height // 4)), 4 * column


@inner
def _to_points(x: Array, first: int, count: int, is_slope: bool, points: Array, half: Array) -> None:
    for tile in range(count):
        n, top, left = _corner(first + tile, x.shape[1] - 2, x.shape[2] - 2)
        for block in range(x.shape[3] // LANES):
            for j in range(6):
                six = _six(x, n, top, left + j, block * LANES)
                column = _slope_at_points(*six) if is_slope else _input_at_points(*six)
                for i in range(6):
                    store(half, (i, j, 0, 0), column[i])
            for i in range(6):
                six = _six(half, i, 0, 0, 0)
                row = _slope_at_points(*six) if is_slope else _input_at_points(*six)
                for j in range(6):
                    store(points, (block, 6 * j + i, tile, 0), row[j])


@inner
def _from_points(points: Array, first: int, count: int, out: Array, half: Array) -> None:
    for tile in range(count):
        n, top, left = _corner(first + tile, out.shape[1], out.shape[2])
        for block in range(out.shape[3] // LANES):
            for j in range(6):
                column = _output_from_points(*_six(points, block, 6 * j, tile, 0))
                for i in range(4):
                    store(half, (i, j, 0, 0), column[i])
            for i in range(4):
                row = _output_from_points(*_six(half, i, 0, 0, 0))
                for j in range(4):
                    store(out, (n, top + i, left + j, block * LANES), row[j])


@inner
def convolve(x: Array, images: int, kernel: Array, out: Array, work: Work) -> None:
    """`kernel` is (36, C′ / 16, C, 16). Four tiles go together, as their sums fill most of the registers."""
    before, after, half, _ = work
    tiles = images * out.shape[1] * out.shape[2] // 16
    for first in range(0, tiles, CHUNK):
        count = min(CHUNK, tiles - first)
        _to_points(x, first, count, False, before, half)
        for point in range(36):
            for target in range(kernel.shape[1]):
                for t in range(0, count, 4):
                    a = b = c = d = repeated(0)
                    for block in range(kernel.shape[2] // LANES):
                        for k in range(LANES):
                            w = load(kernel, (point, target, block * LANES + k, 0))
                            a = a + w * scalar(before, (block, point, t, k))
                            b = b + w * scalar(before, (block, point, t, k + LANES))
                            c = c + w * scalar(before, (block, point, t, k + 2 * LANES))
                            d = d + w * scalar(before, (block, point, t, k + 3 * LANES))
                    for offset, value in enumerate((a, b, c, d)):
                        store(after, (target, point, t, offset * LANES), value)
        _from_points(after, first, count, out, half)


@inner
def add_kernel_gradient(x: Array, images: int, slope: Array, out: Array, work: Work) -> None:
    """`slope` is the gradient at the output of `x`, and `out` is (3, 3, C, C′)."""
    inputs, slopes, half, products = work
    tiles = images * (x.shape[1] - 2) * (x.shape[2] - 2) // 16
    for first in range(0, tiles, CHUNK):
        count = min(CHUNK, tiles - first)
        _to_points(x, first, count, False, inputs, half)
        _to_points(slope, first, count, True, slopes, half)
        for target in range(out.shape[3] // LANES):
            for block in range(out.shape[2] // LANES):
                for point in range(36):
                    for k in range(0, LANES, 4):
                        a = b = c = d = repeated(0)
                        for t in range(count):
                            w = load(slopes, (target, point, t, 0))
                            a = a + w * scalar(inputs, (block, point, t, k))
                            b = b + w * scalar(inputs, (block, point, t, k + 1))
                            c = c + w * scalar(inputs, (block, point, t, k + 2))
                            d = d + w * scalar(inputs, (block, point, t, k + 3))
                        for offset, value in enumerate((a, b, c, d)):
                            store(products, (0, point, k + offset, 0), value)
                for k in range(LANES):
                    for j in range(6):
                        column = _kernel_from_points(*_six(products, 0, 6 * j, k, 0))
                        for i in range(3):
                            store(half, (i, j, 0, 0), column[i])
                    for i in range(3):
                        row = _kernel_from_points(*_six(half, i, 0, 0, 0))
                        for j in range(3):
                            place = i, j, block * LANES + k, target * LANES
                            store(out, place, load(out, place) + row[j])
