"""Random narrow ConvNets as a function of their weights, which is what lets one compiled graph serve them all."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.devices import send
from privateset.errors import reason
from privateset.models.classifiers import Shape, first_padding

WIDTHS = (16, 32, 64)

_log = logging.getLogger("privateset")


def random_weights(channels: int, device: torch.device) -> list[Tensor]:
    """Kernels drawn as `torch.nn.Conv2d` draws them. A bias would be cancelled by the norm that follows."""
    kernels = []
    for fan_in, width in zip((channels, *WIDTHS), WIDTHS, strict=False):
        kernel = (2 * torch.rand(width, fan_in, 3, 3) - 1) / math.sqrt(9 * fan_in)
        kernels.append(send(kernel.contiguous(memory_format=torch.channels_last), device))
    return kernels


def _convolve(x: Tensor, kernel: Tensor) -> Tensor:
    """A padded 3 × 3 convolution, from (N, C, H, W) to (N, H, W, C)."""
    if x.shape[1] == 1 and torch.compiler.is_compiling():
        # With one channel the memory layout is ambiguous, and the compiler picks the slow one. Add a channel of zeros.
        x, kernel = (F.pad(value.permute(0, 2, 3, 1), (0, 1)).permute(0, 3, 1, 2) for value in (x, kernel))
    return F.conv2d(x, kernel, padding=1).permute(0, 2, 3, 1)


def _pool(x: Tensor) -> Tensor:
    """A 2 × 2 average of (N, H, W, C), in the form that is quickest for how it is being run."""
    compiling = torch.compiler.is_compiling()
    if x.requires_grad and not compiling:
        return F.avg_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    count, height, width, channels = len(x), x.shape[1] // 2, x.shape[2] // 2, x.shape[3]
    x = x[:, : 2 * height, : 2 * width].reshape(count, height, 2, width, 2, channels)
    if x.requires_grad:
        return x.mean((2, 4))
    return (x[:, :, 0, :, 0] + x[:, :, 0, :, 1] + x[:, :, 1, :, 0] + x[:, :, 1, :, 1]) / 4


def convnet_features(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """3 × (convolution, instance norm, ReLU, average pool), flattened.

    The norm's scale is positive, so it moves past the ReLU and the pool, to where there are a quarter as many values.
    """
    for kernel in weights:
        x = _convolve(x, kernel)
        x = x - x.mean((1, 2), keepdim=True)
        scale = (x.square().mean((1, 2), keepdim=True) + 1e-5).rsqrt()
        x = _pool(x.relu()).mul(scale).permute(0, 3, 1, 2)
    return x.permute(0, 2, 3, 1).flatten(1)


class RandomConvNets:
    """Runs random ConvNets on images of one shape, in tiles of a fixed size that stay in the processor's cache."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self.tile = max(2, (39_200 if device.type == "cpu" else 400_000) // (shape[1] * shape[2]))
        self._features: Callable[..., Tensor] = convnet_features

    def compile(self) -> bool:
        """Switch to `torch.compile` if it works here and agrees with plain torch. Uses invented images only."""
        x = torch.rand(self.tile, *self._shape).to(self._device)
        weights = random_weights(self._shape[0], self._device)

        def trial() -> list[Tensor]:
            with torch.no_grad():
                alone = self.run(x, weights)
            leaf = x.clone().requires_grad_()
            return [alone, *torch.autograd.grad(self.run(leaf, weights).square().sum(), leaf)]

        plain = trial()
        # Compiling asks torch.utils.cpp_extension for paths, and it warns of a missing GPU that we do not need.
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                self._features = torch.compile(convnet_features, dynamic=False, fullgraph=True)
                if any((a - b).norm() > 0.02 * a.norm() for a, b in zip(plain, trial(), strict=True)):
                    raise ArithmeticError("its results differ")
        except Exception as error:
            self._features = convnet_features
            _log.warning(
                "No working compiler (%s). Falling back to plain torch, which computes the same thing more slowly.",
                reason(error)[:160],
            )
        return self._features is not convnet_features

    def _bordered(self, x: Tensor, filler: int = 0) -> Tensor:
        """(N, H, W, C). The border is added here, as oneDNN has no fast kernel for padding by the kernel's width."""
        rows, columns = first_padding(self._shape)
        return F.pad(x.permute(0, 2, 3, 1), (0, 0, columns, columns, rows, rows, 0, filler))

    def plain(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """As `run`, never compiled or tiled, for a few images and for gradients in the weights."""
        return convnet_features(self._bordered(x).permute(0, 3, 1, 2), weights)

    def run(self, x: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Features (N, D) of images (N, C, H, W), each row from one image."""
        # With one size of tile, no batch's size can cause a recompilation.
        bordered = self._bordered(x, 0 if self._features is convnet_features else -len(x) % self.tile)
        # The copy keeps the compiled graph from depending on the whole batch.
        tiles = (part.flatten().clone().view(part.shape).permute(0, 3, 1, 2) for part in bordered.split(self.tile))
        return torch.cat([self._features(tile, weights) for tile in tiles])[: len(x)]

    def blurred(self, features: Tensor, weight: float) -> Tensor:
        """Add to each cell of the features `weight` times the mean of the 3 × 3 around it."""
        sides = (
            (side + 2 * extra) // 8 for side, extra in zip(self._shape[1:], first_padding(self._shape), strict=True)
        )
        cells = features.view(len(features), *sides, WIDTHS[-1]).permute(0, 3, 1, 2)
        around = F.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
        return cells.add(around, alpha=weight).permute(0, 2, 3, 1).flatten(1)
