"""Instance norm, ReLU and a 2 × 2 average in one, on the first `sides` of image n of a map, and their gradient.

`norm` is (1, 1, 2, C): the gains and the shifts. `moments` is (N, 1, 2, C): the means and the inverse deviations.
"""

from privateset.models.fused.compiling import inlined, inner
from privateset.models.fused.simd import LANES, Array, Vector, if_positive, load, repeated, root, store

_EPS = 1e-5  # That of torch.nn.GroupNorm.


@inlined
def _moments(x: Array, n: int, height: int, width: int, c: int) -> tuple[Vector, Vector]:
    """Measured from one of the values and added up row by row, which keeps round-off small."""
    origin = load(x, (n, height // 2, width // 2, c))
    sums = squares = repeated(0)
    for i in range(height):
        row = row_squares = repeated(0)
        for j in range(width):
            value = load(x, (n, i, j, c)) - origin
            row, row_squares = row + value, row_squares + value * value
        sums, squares = sums + row, squares + row_squares
    mean = sums / (height * width)
    variance = squares / (height * width) - mean * mean
    return origin + mean, 1 / root(if_positive(variance, variance) + _EPS)


@inner
def pool(x: Array, n: int, sides: tuple[int, int], norm: Array, moments: Array, out: Array) -> None:
    """`out` has a border."""
    height, width = sides
    for c in range(0, x.shape[3], LANES):
        mean, scale = _moments(x, n, height, width, c)
        store(moments, (n, 0, 0, c), mean)
        store(moments, (n, 0, 1, c), scale)
        gain = load(norm, (0, 0, 0, c)) * scale * 0.25
        shift = load(norm, (0, 0, 1, c)) * 0.25 - mean * gain
        for i in range(height // 2):
            for j in range(width // 2):
                pooled = repeated(0)
                for cell in range(4):
                    value = load(x, (n, 2 * i + cell // 2, 2 * j + cell % 2, c)) * gain + shift
                    pooled = pooled + if_positive(value, value)
                store(out, (n, i + 1, j + 1, c), pooled)


@inner
def unpool(
    x: Array, n: int, sides: tuple[int, int], norm: Array, moments: Array, above: Array, slope: Array, sums: Array
) -> None:
    """From the gradient `above` the pool to the `slope` at `x`, which has a border. The norm's is added to `sums`."""
    height, width = sides
    for c in range(0, x.shape[3], LANES):
        mean, scale = load(moments, (n, 0, 0, c)), load(moments, (n, 0, 1, c))
        gain = load(norm, (0, 0, 0, c)) * scale * 0.25
        shift = load(norm, (0, 0, 1, c)) * 0.25 - mean * gain
        of_gain = of_shift = repeated(0)
        for i in range(height // 2 * 2):
            for j in range(width // 2 * 2):
                value = load(x, (n, i, j, c))
                passed = if_positive(value * gain + shift, load(above, (n, i // 2, j // 2, c)))
                of_gain, of_shift = of_gain + passed * (value - mean), of_shift + passed
        store(sums, (0, 0, 0, c), load(sums, (0, 0, 0, c)) + of_gain * scale * 0.25)
        store(sums, (0, 0, 1, c), load(sums, (0, 0, 1, c)) + of_shift * 0.25)
        tilt, level = of_gain * scale * scale / (height * width), of_shift / (height * width)
        for i in range(height):
            for j in range(width):
                value, passed = load(x, (n, i, j, c)), repeated(0)
                if i < height // 2 * 2 and j < width // 2 * 2:
                    passed = if_positive(value * gain + shift, load(above, (n, i // 2, j // 2, c)))
                store(slope, (n, i + 1, j + 1, c), (passed - level - (value - mean) * tilt) * gain)
