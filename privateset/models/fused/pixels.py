"""The first convolution, from planes (N, C, H + 2, W + 2) with few channels, and its gradients.

Its kernel is (3, 3, C, C′). Sides and borders are as in `convolutions`.
"""

from privateset.models.fused.compiling import inner
from privateset.models.fused.simd import LANES, Array, load, repeated, scalar, store, total


@inner
def convolve(planes: Array, n: int, kernel: Array, out: Array) -> None:
    for target in range(0, out.shape[3], LANES):
        for i in range(out.shape[1]):
            for j in range(0, out.shape[2], 4):
                a = b = c = d = repeated(0)
                for channel in range(planes.shape[1]):
                    for u in range(3):
                        for v in range(3):
                            w = load(kernel, (u, v, channel, target))
                            a = a + w * scalar(planes, (n, channel, i + u, j + v))
                            b = b + w * scalar(planes, (n, channel, i + u, j + v + 1))
                            c = c + w * scalar(planes, (n, channel, i + u, j + v + 2))
                            d = d + w * scalar(planes, (n, channel, i + u, j + v + 3))
                for offset, value in enumerate((a, b, c, d)):
                    store(out, (n, i, j + offset, target), value)


@inner
def add_kernel_gradient(planes: Array, n: int, slope: Array, out: Array) -> None:
    for target in range(0, out.shape[3], LANES):
        for channel in range(planes.shape[1]):
            for u in range(3):
                a = b = c = repeated(0)
                for i in range(slope.shape[1] - 2):
                    for j in range(slope.shape[2] - 2):
                        w = load(slope, (n, i + 1, j + 1, target))
                        a = a + w * scalar(planes, (n, channel, i + u, j))
                        b = b + w * scalar(planes, (n, channel, i + u, j + 1))
                        c = c + w * scalar(planes, (n, channel, i + u, j + 2))
                for v, value in enumerate((a, b, c)):
                    store(out, (u, v, channel, target), load(out, (u, v, channel, target)) + value)


@inner
def add_image_gradient(slope: Array, n: int, kernel: Array, top: int, left: int, out: Array) -> None:
    """`out` is (C, H, W), and lies at `top` and `left` of the planes' inside."""
    for channel in range(out.shape[0]):
        for source in range(0, kernel.shape[3], LANES):
            for i in range(out.shape[1]):
                for j in range(out.shape[2]):
                    value = repeated(0)
                    for u in range(3):
                        for v in range(3):
                            w = load(kernel, (2 - u, 2 - v, channel, source))
                            value = value + w * load(slope, (n, top + i + u, left + j + v, source))
                    out[channel, i, j] += total(value)
