"""The first convolution and its gradients. An image has too few channels for Winograd's method, so it is direct.

These arrays recur, and each function works on their image number `n`. Sides are rounded up and borders hold zeros, as
in `convolutions`.

- `planes` (N, C, H + 2, W + 2) are the padded images, with a border of one.
- `kernel` (3, 3, C, C′) is the convolution's weight.
- `grad_output` (N, H + 2, W + 2, C′) is the gradient at the convolution's output, with a border of one.

In the loops, `i` and `j` are a pixel's row and column, and `u` and `v` are those of a tap of the kernel. The sums are
separate variables so that they stay in registers.
"""

from privateset.models.fused import LANES
from privateset.models.fused.compiling import inner
from privateset.models.fused.simd import Array, load, repeated, scalar, store, total


@inner
def convolve(planes: Array, n: int, kernel: Array, output: Array) -> None:
    """Write the convolution to `output` (N, H, W, C′). Four pixels of a row go together, to share the loads."""
    for out_channel in range(0, output.shape[3], LANES):
        for i in range(output.shape[1]):
            for j in range(0, output.shape[2], 4):
                sum_0 = sum_1 = sum_2 = sum_3 = repeated(0)
                for channel in range(planes.shape[1]):
                    for u in range(3):
                        for v in range(3):
                            weight = load(kernel, (u, v, channel, out_channel))
                            sum_0 = sum_0 + weight * scalar(planes, (n, channel, i + u, j + v))
                            sum_1 = sum_1 + weight * scalar(planes, (n, channel, i + u, j + v + 1))
                            sum_2 = sum_2 + weight * scalar(planes, (n, channel, i + u, j + v + 2))
                            sum_3 = sum_3 + weight * scalar(planes, (n, channel, i + u, j + v + 3))
                for offset, value in enumerate((sum_0, sum_1, sum_2, sum_3)):
                    store(output, (n, i, j + offset, out_channel), value)


@inner
def add_kernel_gradient(planes: Array, n: int, grad_output: Array, grad_kernel: Array) -> None:
    """Add the image's gradient for the kernel to `grad_kernel` (3, 3, C, C′). The three taps of a row go together."""
    for out_channel in range(0, grad_kernel.shape[3], LANES):
        for channel in range(planes.shape[1]):
            for u in range(3):
                sum_0 = sum_1 = sum_2 = repeated(0)
                for i in range(grad_output.shape[1] - 2):
                    for j in range(grad_output.shape[2] - 2):
                        gradient = load(grad_output, (n, i + 1, j + 1, out_channel))
                        sum_0 = sum_0 + gradient * scalar(planes, (n, channel, i + u, j))
                        sum_1 = sum_1 + gradient * scalar(planes, (n, channel, i + u, j + 1))
                        sum_2 = sum_2 + gradient * scalar(planes, (n, channel, i + u, j + 2))
                for v, value in enumerate((sum_0, sum_1, sum_2)):
                    tap = (u, v, channel, out_channel)
                    store(grad_kernel, tap, load(grad_kernel, tap) + value)


@inner
def add_image_gradient(grad_output: Array, n: int, kernel: Array, padding: tuple[int, int], grad_image: Array) -> None:
    """Add the gradient for the image to `grad_image`, which has the image's shape before `padding` was added."""
    top, left = padding
    for channel in range(grad_image.shape[0]):
        for out_channel in range(0, kernel.shape[3], LANES):
            for i in range(grad_image.shape[1]):
                for j in range(grad_image.shape[2]):
                    sums = repeated(0)
                    for u in range(3):
                        for v in range(3):
                            weight = load(kernel, (2 - u, 2 - v, channel, out_channel))
                            sums = sums + weight * load(grad_output, (n, top + i + u, left + j + v, out_channel))
                    grad_image[channel, i, j] += total(sums)
