"""Instance norm, ReLU and 2 × 2 average pooling as one operation, and its gradient.

These arguments recur, and each function works on image number `n` alone.

- `x` (N, H, W, C) is a convolution's output. It is rounded up to whole tiles, and only its first `sides` count.
- `norm` (1, 1, 2, C) holds the norm's gains and then its shifts.
- `moments` (N, 1, 2, C) holds each channel's mean and then its inverse standard deviation.
"""

from privateset.models.fused import LANES
from privateset.models.fused.compiling import inlined, inner
from privateset.models.fused.simd import Array, Vector, if_positive, load, repeated, square_root, store

# What `torch.nn.GroupNorm` adds to the variance.
_EPS = 1e-5
# The weight of each of the four pixels in a pooling window.
_POOLING_WEIGHT = 0.25


@inlined
def _measure_moments(x: Array, n: int, height: int, width: int, channel: int) -> tuple[Vector, Vector]:
    """Return the mean and the inverse standard deviation of 16 channels.

    The values are measured from the central one, and added up row by row. Both keep the round-off small.
    """
    origin = load(x, (n, height // 2, width // 2, channel))
    sums = sums_of_squares = repeated(0)
    for i in range(height):
        row_sums = row_sums_of_squares = repeated(0)
        for j in range(width):
            offset = load(x, (n, i, j, channel)) - origin
            row_sums = row_sums + offset
            row_sums_of_squares = row_sums_of_squares + offset * offset
        sums = sums + row_sums
        sums_of_squares = sums_of_squares + row_sums_of_squares
    mean_offset = sums / (height * width)
    variance = sums_of_squares / (height * width) - mean_offset * mean_offset
    return origin + mean_offset, 1 / square_root(if_positive(variance, variance) + _EPS)


@inlined
def _gain_and_shift(norm: Array, channel: int, mean: Vector, inverse_std: Vector) -> tuple[Vector, Vector]:
    """Return the affine map that normalises 16 channels, and also applies the pooling's weight."""
    gain = load(norm, (0, 0, 0, channel)) * inverse_std * _POOLING_WEIGHT
    shift = load(norm, (0, 0, 1, channel)) * _POOLING_WEIGHT - mean * gain
    return gain, shift


@inner
def forward(x: Array, n: int, sides: tuple[int, int], norm: Array, moments: Array, pooled: Array) -> None:
    """Write the result to `pooled`, inside its border of one, and the `moments` that `backward` will need."""
    height, width = sides
    for channel in range(0, x.shape[3], LANES):
        mean, inverse_std = _measure_moments(x, n, height, width, channel)
        store(moments, (n, 0, 0, channel), mean)
        store(moments, (n, 0, 1, channel), inverse_std)
        gain, shift = _gain_and_shift(norm, channel, mean, inverse_std)
        for i in range(height // 2):
            for j in range(width // 2):
                window_sum = repeated(0)
                for corner in range(4):
                    value = load(x, (n, 2 * i + corner // 2, 2 * j + corner % 2, channel)) * gain + shift
                    window_sum = window_sum + if_positive(value, value)
                store(pooled, (n, i + 1, j + 1, channel), window_sum)


@inner
def backward(
    x: Array,
    n: int,
    sides: tuple[int, int],
    norm: Array,
    moments: Array,
    grad_pooled: Array,
    grad_x: Array,
    grad_norm: Array,
) -> None:
    """From `grad_pooled`, write the gradient for `x` to `grad_x`, inside its border of one, and add to `grad_norm`."""
    height, width = sides
    # The last row or column of an odd side is in no pooling window.
    pooled_height = height // 2 * 2
    pooled_width = width // 2 * 2
    for channel in range(0, x.shape[3], LANES):
        mean = load(moments, (n, 0, 0, channel))
        inverse_std = load(moments, (n, 0, 1, channel))
        gain, shift = _gain_and_shift(norm, channel, mean, inverse_std)

        # First come two sums of the gradient that the ReLU lets through. They give the gradient for the norm.
        centred_sum = plain_sum = repeated(0)
        for i in range(pooled_height):
            for j in range(pooled_width):
                value = load(x, (n, i, j, channel))
                gradient = if_positive(value * gain + shift, load(grad_pooled, (n, i // 2, j // 2, channel)))
                centred_sum = centred_sum + gradient * (value - mean)
                plain_sum = plain_sum + gradient
        gain_index = (0, 0, 0, channel)
        shift_index = (0, 0, 1, channel)
        store(grad_norm, gain_index, load(grad_norm, gain_index) + centred_sum * inverse_std * _POOLING_WEIGHT)
        store(grad_norm, shift_index, load(grad_norm, shift_index) + plain_sum * _POOLING_WEIGHT)

        # Every pixel also acts through the mean and the variance, and the same two sums give those terms.
        through_variance = centred_sum * inverse_std * inverse_std / (height * width)
        through_mean = plain_sum / (height * width)
        for i in range(height):
            for j in range(width):
                value = load(x, (n, i, j, channel))
                gradient = repeated(0)
                if i < pooled_height and j < pooled_width:
                    gradient = if_positive(value * gain + shift, load(grad_pooled, (n, i // 2, j // 2, channel)))
                gradient = gradient - through_mean - (value - mean) * through_variance
                store(grad_x, (n, i + 1, j + 1, channel), gradient * gain)
