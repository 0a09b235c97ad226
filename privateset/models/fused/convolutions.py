"""3 × 3 convolutions between maps (N, H, W, C), and their gradients, by F(4 × 4, 3 × 3) of Lavin and Gray (2016).

`privateset.models.winograd` explains the method and has its matrices, which are written out here as sums.

A map's sides are rounded up to whole tiles of 4 × 4 pixels, and a map that is convolved also has a border of one. The
extra pixels hold zeros. Tiles are numbered through all the images, and go through in chunks. Channels go in bundles of
16, one for each lane of a vector. Running sums are separate variables so that they stay in registers.
"""

from typing import NamedTuple

from privateset.models.fused import LANES
from privateset.models.fused.compiling import inlined, inner
from privateset.models.fused.simd import Array, Vector, load, repeated, scalar, store

# The output pixels of a tile, along one axis.
TILE_SIDE = 4
# The interpolation points along one axis, which are 0, ±1, ±2 and infinity.
POINTS = 6
# How many tiles are transformed at a time.
CHUNK_TILES = 16

Vectors = tuple[Vector, ...]


class Scratch(NamedTuple):
    """One thread's working memory.

    Attributes:
        inputs: A chunk of the input's tiles at the 36 points (bundles, 36, tiles, 16).
        outputs: The same for the output, or for the gradient at the output.
        halfway: One tile (6, 6, 1, 16) that has been transformed along its first axis only.
        products: The gradient at the 36 points for the part of a kernel that joins two bundles (1, 36, channels, 16).
    """

    inputs: Array
    outputs: Array
    halfway: Array
    products: Array


# The four transforms below work along one axis. The values at a point and at its negative share their even and their
# odd terms, so `even_1` and `odd_1` serve the points ±1, and `even_2` and `odd_2` serve ±2.


@inlined
def _input_to_points(x0: Vector, x1: Vector, x2: Vector, x3: Vector, x4: Vector, x5: Vector) -> Vectors:
    """Transform six pixels of the input into their values at the six points."""
    even_1 = x4 - 4 * x2
    odd_1 = x3 - 4 * x1
    even_2 = x4 - x2
    odd_2 = x3 - x1
    return (
        4 * (x0 - x2) + even_2,
        even_1 + odd_1,
        even_1 - odd_1,
        even_2 + 2 * odd_2,
        even_2 - 2 * odd_2,
        x5 - x3 - 4 * odd_2,
    )


@inlined
def _output_from_points(p0: Vector, p1: Vector, p2: Vector, p3: Vector, p4: Vector, p5: Vector) -> Vectors:
    """Transform the values at the six points into four pixels of the output."""
    even_1 = p1 + p2
    odd_1 = p1 - p2
    even_2 = p3 + p4
    odd_2 = p3 - p4
    return (
        p0 + even_1 + even_2,
        odd_1 + 2 * odd_2,
        even_1 + 4 * even_2,
        odd_1 + 8 * odd_2 + p5,
    )


@inlined
def _grad_output_to_points(_before: Vector, g0: Vector, g1: Vector, g2: Vector, g3: Vector, _after: Vector) -> Vectors:
    """Apply the adjoint of `_output_from_points` to a tile's four pixels, leaving out the two of its border."""
    even_1 = g0 + g2
    odd_1 = g1 + g3
    even_2 = g0 + 4 * g2
    odd_2 = g1 + 4 * g3
    return (
        g0,
        even_1 + odd_1,
        even_1 - odd_1,
        even_2 + 2 * odd_2,
        even_2 - 2 * odd_2,
        g3,
    )


@inlined
def _grad_kernel_from_points(p0: Vector, p1: Vector, p2: Vector, p3: Vector, p4: Vector, p5: Vector) -> Vectors:
    """Apply the adjoint of `winograd.transformed`, which gives the gradient for three taps."""
    even_1 = (p1 + p2) * (1 / 6)
    even_2 = p3 + p4
    return (
        p0 * 0.25 + even_2 * (1 / 24) - even_1,
        (p3 - p4) * (1 / 12) + (p2 - p1) * (1 / 6),
        even_2 * (1 / 6) - even_1 + p5,
    )


@inlined
def _load_six(array: Array, first: int, second: int, third: int, fourth: int) -> Vectors:
    """Load six vectors, from this index onwards along the array's second axis."""
    return (
        load(array, (first, second, third, fourth)),
        load(array, (first, second + 1, third, fourth)),
        load(array, (first, second + 2, third, fourth)),
        load(array, (first, second + 3, third, fourth)),
        load(array, (first, second + 4, third, fourth)),
        load(array, (first, second + 5, third, fourth)),
    )


@inlined
def _locate_tile(tile: int, height: int, width: int) -> tuple[int, int, int]:
    """Return a tile's image, top row and left column, in maps of this height and width."""
    row_of_tiles, column_of_tiles = divmod(tile, width // TILE_SIDE)
    rows_per_image = height // TILE_SIDE
    return row_of_tiles // rows_per_image, TILE_SIDE * (row_of_tiles % rows_per_image), TILE_SIDE * column_of_tiles


@inner
def _tiles_to_points(maps: Array, start: int, count: int, is_grad_output: bool, points: Array, halfway: Array) -> None:
    """Transform `count` tiles of `maps`, from tile number `start` on, into `points`. The maps have a border."""
    for tile in range(count):
        n, top, left = _locate_tile(start + tile, maps.shape[1] - 2, maps.shape[2] - 2)
        for bundle in range(maps.shape[3] // LANES):
            for j in range(POINTS):
                values = _load_six(maps, n, top, left + j, bundle * LANES)
                column = _grad_output_to_points(*values) if is_grad_output else _input_to_points(*values)
                for i in range(POINTS):
                    store(halfway, (i, j, 0, 0), column[i])
            for i in range(POINTS):
                values = _load_six(halfway, i, 0, 0, 0)
                row = _grad_output_to_points(*values) if is_grad_output else _input_to_points(*values)
                for j in range(POINTS):
                    store(points, (bundle, POINTS * j + i, tile, 0), row[j])


@inner
def _tiles_from_points(points: Array, start: int, count: int, maps: Array, halfway: Array) -> None:
    """Transform `points` into `count` tiles of `maps`, from tile number `start` on. The maps have no border."""
    for tile in range(count):
        n, top, left = _locate_tile(start + tile, maps.shape[1], maps.shape[2])
        for bundle in range(maps.shape[3] // LANES):
            for j in range(POINTS):
                column = _output_from_points(*_load_six(points, bundle, POINTS * j, tile, 0))
                for i in range(TILE_SIDE):
                    store(halfway, (i, j, 0, 0), column[i])
            for i in range(TILE_SIDE):
                row = _output_from_points(*_load_six(halfway, i, 0, 0, 0))
                for j in range(TILE_SIDE):
                    store(maps, (n, top + i, left + j, bundle * LANES), row[j])


@inner
def convolve(x: Array, images: int, kernel: Array, output: Array, scratch: Scratch) -> None:
    """Convolve the first `images` maps of `x` into `output`. `kernel` is at the points, as (36, C′ / 16, C, 16)."""
    tiles = images * output.shape[1] * output.shape[2] // (TILE_SIDE * TILE_SIDE)
    for start in range(0, tiles, CHUNK_TILES):
        count = min(CHUNK_TILES, tiles - start)
        _tiles_to_points(x, start, count, False, scratch.inputs, scratch.halfway)
        _multiply_at_points(scratch.inputs, count, kernel, scratch.outputs)
        _tiles_from_points(scratch.outputs, start, count, output, scratch.halfway)


@inlined
def _multiply_at_points(inputs: Array, count: int, kernel: Array, outputs: Array) -> None:
    """At each point, multiply the channels of `count` tiles by the kernel's matrix.

    Four tiles go together, as their sums fill most of the registers. The last index runs on into the following tiles.
    """
    for point in range(POINTS * POINTS):
        for out_bundle in range(kernel.shape[1]):
            for tile in range(0, count, 4):
                sum_0 = sum_1 = sum_2 = sum_3 = repeated(0)
                for bundle in range(kernel.shape[2] // LANES):
                    for lane in range(LANES):
                        weight = load(kernel, (point, out_bundle, bundle * LANES + lane, 0))
                        sum_0 = sum_0 + weight * scalar(inputs, (bundle, point, tile, lane))
                        sum_1 = sum_1 + weight * scalar(inputs, (bundle, point, tile, lane + LANES))
                        sum_2 = sum_2 + weight * scalar(inputs, (bundle, point, tile, lane + 2 * LANES))
                        sum_3 = sum_3 + weight * scalar(inputs, (bundle, point, tile, lane + 3 * LANES))
                for offset, value in enumerate((sum_0, sum_1, sum_2, sum_3)):
                    store(outputs, (out_bundle, point, tile, offset * LANES), value)


@inner
def add_kernel_gradient(x: Array, images: int, grad_output: Array, grad_kernel: Array, scratch: Scratch) -> None:
    """Add the gradient of the first `images` maps to `grad_kernel` (3, 3, C, C′). `grad_output` has a border."""
    inputs, grad_outputs, halfway, products = scratch
    tiles = images * (x.shape[1] - 2) * (x.shape[2] - 2) // (TILE_SIDE * TILE_SIDE)
    for start in range(0, tiles, CHUNK_TILES):
        count = min(CHUNK_TILES, tiles - start)
        _tiles_to_points(x, start, count, False, inputs, halfway)
        _tiles_to_points(grad_output, start, count, True, grad_outputs, halfway)
        for out_bundle in range(grad_kernel.shape[3] // LANES):
            for bundle in range(grad_kernel.shape[2] // LANES):
                _sum_outer_products(inputs, bundle, grad_outputs, out_bundle, count, products)
                _add_taps(products, bundle, out_bundle, grad_kernel, halfway)


@inlined
def _sum_outer_products(
    inputs: Array, bundle: int, grad_outputs: Array, out_bundle: int, count: int, products: Array
) -> None:
    """At each point, add up over `count` tiles the outer product of a bundle of inputs and a bundle of gradients."""
    for point in range(POINTS * POINTS):
        for lane in range(0, LANES, 4):
            sum_0 = sum_1 = sum_2 = sum_3 = repeated(0)
            for tile in range(count):
                gradient = load(grad_outputs, (out_bundle, point, tile, 0))
                sum_0 = sum_0 + gradient * scalar(inputs, (bundle, point, tile, lane))
                sum_1 = sum_1 + gradient * scalar(inputs, (bundle, point, tile, lane + 1))
                sum_2 = sum_2 + gradient * scalar(inputs, (bundle, point, tile, lane + 2))
                sum_3 = sum_3 + gradient * scalar(inputs, (bundle, point, tile, lane + 3))
            for offset, value in enumerate((sum_0, sum_1, sum_2, sum_3)):
                store(products, (0, point, lane + offset, 0), value)


@inlined
def _add_taps(products: Array, bundle: int, out_bundle: int, grad_kernel: Array, halfway: Array) -> None:
    """Transform `products` from the points into 3 × 3 taps, and add those to the two bundles' part of `grad_kernel`."""
    for lane in range(LANES):
        for j in range(POINTS):
            column = _grad_kernel_from_points(*_load_six(products, 0, POINTS * j, lane, 0))
            for i in range(3):
                store(halfway, (i, j, 0, 0), column[i])
        for i in range(3):
            row = _grad_kernel_from_points(*_load_six(halfway, i, 0, 0, 0))
            for j in range(3):
                tap = (i, j, bundle * LANES + lane, out_bundle * LANES)
                store(grad_kernel, tap, load(grad_kernel, tap) + row[j])
