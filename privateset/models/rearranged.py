"""The `convnet` classifier with its arithmetic rearranged, which makes it several times quicker on a CPU."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models import winograd
from privateset.models.classifiers import ConvNet, first_padding

# Winograd's transforms are dense here, so their cost a pixel grows with the side.
MOST_SIDE = 64
# Pixels times channels that go through at once.
TILE = 2**21
_EPS = 1e-5  # That of torch.nn.GroupNorm.


def _products(patches: Tensor, kernels: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The first convolution's output, for as few images at a time as stay in the processor's cache."""
    size = max(1, 2**17 // (patches.shape[1] * kernels.shape[2]))
    for start in range(0, len(patches), size):
        rows = slice(start, start + size)
        yield rows, patches[rows] @ kernels[rows]


class _PooledProducts(torch.autograd.Function):
    """From patches (N, 4 P, K) and each image's kernels (N, K, C) to (P, N, C): the ReLUs of each 4, added.

    The products are the network's largest tensor, so they are computed twice and never stored.
    """

    @staticmethod
    def forward(ctx: Any, patches: Tensor, kernels: Tensor) -> Tensor:
        ctx.save_for_backward(patches, kernels)
        pooled = patches.new_empty(patches.shape[1] // 4, len(patches), kernels.shape[2])
        for rows, products in _products(patches, kernels):
            upper, lower = products.relu_().chunk(2, dim=1)
            torch.add(*upper.add_(lower).chunk(2, dim=1), out=pooled[:, rows].transpose(0, 1))
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        patches, kernels = ctx.saved_tensors
        found = []
        for rows, products in _products(patches, kernels):
            products.unflatten(1, (4, -1)).gt_(0).mul_(gradient[:, rows].transpose(0, 1)[:, None].contiguous())
            found.append(patches[rows].mT @ products)
        return None, torch.cat(found)


def _first_block(x: Tensor, weight: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """The norm's statistics follow from the covariance of an image's patches, so the norm folds into its kernels."""
    rows, columns = (extra + 1 for extra in first_padding((x.shape[1], x.shape[2], x.shape[3])))
    windows = F.pad(x, (columns, columns, rows, rows)).unfold(2, 3, 1).unfold(3, 3, 1)
    count, _, height, width = windows.shape[:4]
    windows = windows.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 1, 6, 7, 3, 5, 2, 4)
    patches = windows.reshape(count, -1, height * width)
    patches, kernels = patches - patches.mean(2, keepdim=True), weight.flatten(2).mT
    variance = (patches @ patches.mT @ kernels * kernels).sum(1).clamp(min=0) / (height * width)
    kernels = torch.cat([kernels * (gain * (variance + _EPS).rsqrt())[:, None], shift[:, None]], dim=1)
    patches = F.pad(patches, (0, 0, 0, 1), value=1).mT
    if x.requires_grad:  # Matching differentiates the weights' gradient in turn.
        pooled = torch.bmm(patches, kernels / 4).relu_().unflatten(1, (4, -1)).sum(1).transpose(0, 1)
    else:
        pooled = _PooledProducts.apply(patches, kernels / 4)
    return pooled.unflatten(0, (height // 2, width // 2))


def _normalise_and_pool(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """With every image's channels side by side, a batch norm over the pixels is the instance norm."""
    height, width, count = x.shape[:3]
    pixels = F.batch_norm(x.view(height * width, -1), None, None, gain.flatten(), shift.flatten(), True, eps=_EPS)
    pooled = F.avg_pool2d(pixels.relu_().view(1, height, width, -1).permute(0, 3, 1, 2), 2)
    return pooled[0].permute(1, 2, 0).unflatten(2, (count, -1))


def _kernel_gradients(x: Tensor, gradient: Tensor) -> Tensor:
    """Each image's (C′, C, 3, 3), from a convolution's input and its output's gradient, both (H, W, N, C).

    With the padded rows laid end to end, each of the nine offsets is a slice.
    """
    stride = x.shape[1] + 1
    x = F.pad(x.permute(2, 0, 1, 3), (0, 0, 1, 0, 1, 2)).flatten(1, 2)
    gradient = F.pad(gradient.permute(2, 0, 1, 3), (0, 0, 0, 1)).flatten(1, 2).mT
    starts = [row * stride + column for row in range(3) for column in range(3)]
    return torch.stack([gradient @ x.narrow(1, start, gradient.shape[2]) for start in starts], dim=3)


def quickest(network: nn.Module, shape: Sequence[int]) -> nn.Module:
    """The same function of the same weights, for images of `shape`."""
    return RearrangedConvNet(network) if RearrangedConvNet.suits(network, shape) else network


class RearrangedConvNet(nn.Module):
    """The same function of the same weights as `layers`.

    The convolutions' biases get no gradient, as the norms cancel them. Between blocks, images are (H, W, N, C).
    """

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers: Any = layers

    @staticmethod
    def suits(layers: nn.Module, shape: Sequence[int]) -> bool:
        if type(layers) is not ConvNet or not next(layers.parameters()).is_cpu:
            return False
        sides = [side + 2 * extra for side, extra in zip(shape[1:], first_padding(shape), strict=True)]
        return all(side % 8 == 0 and side <= MOST_SIDE for side in sides)

    def _run(
        self, x: Tensor, each: Mapping[Tensor, Tensor], kernels: Sequence[Tensor]
    ) -> tuple[Tensor, dict[Tensor, tuple[Tensor, Tensor]]]:
        """The features, and each later convolution's input and output. `each` has a weight's copy for each image."""
        layers = list(self.layers)
        convolution, norm = layers[:2]
        x, ends = _first_block(x, each[convolution.weight], each[norm.weight], each[norm.bias]), {}
        for (convolution, norm), kernel in zip((layers[4:6], layers[8:10]), kernels, strict=True):
            convolved = winograd.convolve(x, kernel)
            ends[convolution.weight] = x, convolved
            x = _normalise_and_pool(convolved, each[norm.weight], each[norm.bias])
        return x.permute(2, 3, 0, 1).flatten(1), ends

    def _copies(self, count: int) -> dict[Tensor, Tensor]:
        small = [self.layers[0].weight, *(weight for norm in list(self.layers)[1:10:4] for weight in norm.parameters())]
        return {weight: weight.expand(count, *weight.shape) for weight in small}

    def _kernels(self) -> list[Tensor]:
        return [winograd.transformed(self.layers[place].weight) for place in (4, 8)]

    def forward(self, x: Tensor) -> Tensor:
        """The images go through in tiles whose activations stay in the processor's cache."""
        count = min(len(x), -(-x[:, 0].numel() * self.layers[0].out_channels // TILE))
        kernels, tiles = self._kernels(), x.tensor_split(count)
        return self.layers[-1](torch.cat([self._run(tile, self._copies(len(tile)), kernels)[0] for tile in tiles]))

    @torch.enable_grad()
    def record_gradients(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Each image's cross-entropy gradient, as one row an image for each of the weights in their order."""
        head, copies = self.layers[-1], self._copies(len(x))
        features, ends = self._run(x, copies, [kernel.detach() for kernel in self._kernels()])
        logits = head(features)
        wanted = copies | {weight: output for weight, (_, output) in ends.items()} | {head.bias: logits}
        loss = F.cross_entropy(logits, y, reduction="sum")
        found = dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values())), strict=True))
        found |= {weight: _kernel_gradients(before.detach(), found[weight]) for weight, (before, _) in ends.items()}
        found[head.weight] = found[head.bias][:, :, None] * features.detach()[:, None]
        rows = [found[w] if w in found else w.new_zeros(len(x), *w.shape) for w in self.layers.parameters()]
        return [row.flatten(1) for row in rows]
