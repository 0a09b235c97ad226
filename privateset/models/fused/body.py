"""The fused passes as a torch function of images and weights, which can be differentiated once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from privateset.models import winograd
from privateset.models.classifiers import first_padding
from privateset.models.fused.compiling import call
from privateset.models.fused.passes import Job, Three, run_share, run_shares
from privateset.models.fused.simd import LANES, Array

# Small images go through so many pixels at a time, which shares the cost of fetching the kernels.
_GROUP_PIXELS = 4096
# The first convolution's outputs that all threads may hold at once. Each needs about 16 bytes.
_MAX_VALUES = 2**26
_NOTHING = torch.zeros(0, 0, 0, 0, dtype=torch.float32, device="cpu")


def _at_points(kernel: Tensor) -> Tensor:
    return winograd.transformed(kernel).unflatten(2, (-1, LANES)).transpose(1, 2)


def _array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def _three(*tensors: Tensor) -> Three:
    first, second, third = map(_array, tensors)
    return first, second, third


class Body:
    """Three `kernels` whose widths are multiples of 16 and never fall, and each one's gains and shifts as (2, C).

    Make a new one when they change.
    """

    def __init__(self, kernels: Sequence[Tensor], norms: Sequence[Tensor]) -> None:
        self._weights = *kernels, *norms
        with torch.no_grad():
            self._kernels = _three(kernels[0].permute(2, 3, 1, 0), *map(_at_points, kernels[1:]))
        self._norms = _three(*(norm[None, None] for norm in norms))

    def __call__(self, x: Tensor) -> Tensor:
        """Features (N, H, W, C) of images (N, C, H, W). No activation is kept: the backward pass makes them again."""
        return _Fused.apply(self, x, *self._weights)

    def _run(self, x: Tensor, slopes: Tensor, of_images: bool, of_weights: bool, apart: bool) -> list[Tensor]:
        """The features, or with `slopes` the gradients for `x` and the weights. What was not asked for is empty."""
        kernels, norms, padding = self._weights[:3], self._weights[3:], first_padding(x.shape[1:])
        if x.dtype != torch.float32 or x.shape[1] != kernels[0].shape[1]:  # The compiled code checks no bound.
            raise ValueError(f"kernels of shape {tuple(kernels[0].shape)} cannot take {x.dtype} {tuple(x.shape)}")
        height, width = (side + 2 * extra for side, extra in zip(x.shape[2:], padding, strict=True))
        threads = max(1, min(torch.get_num_threads(), len(x), _MAX_VALUES // (height * width * len(kernels[0]))))
        slots, back = len(x) if apart else threads, len(slopes) > 0
        features = torch.empty(0 if back else len(x), height // 8, width // 8, len(kernels[2]))
        of_x = torch.zeros(len(x) * of_images, *x.shape[1:])
        of_kernels = [torch.zeros(slots * of_weights, 3, 3, kernel.shape[1], len(kernel)) for kernel in kernels]
        of_norms = [torch.zeros(slots, 1, 1, *norm.shape) for norm in norms]
        mirrored = [_at_points(kernel.flip(2, 3).transpose(0, 1)) if back else _NOTHING for kernel in kernels[1:]]
        job = Job(
            images=_array(x),
            padding=padding,
            group=1 if apart else max(1, _GROUP_PIXELS // (height * width)),
            kernels=self._kernels,
            mirrored=_three(_NOTHING, *mirrored),
            norms=self._norms,
            features=_array(features),
            slopes=_array(slopes),
            image_gradients=_array(of_x),
            kernel_gradients=_three(*of_kernels),
            norm_gradients=_three(*of_norms),
            apart=apart,
        )
        if (call(run_share, 1, job, 0, 1) if threads == 1 else call(run_shares, threads, job, threads)) != threads:
            raise MemoryError(f"no room for a ConvNet on images of {height} × {width}")
        return [features, of_x, *(k.permute(0, 4, 3, 1, 2) for k in of_kernels), *(n[:, 0, 0] for n in of_norms)]

    @torch.no_grad()
    def gradients_apart(self, x: Tensor, slopes: Tensor) -> list[Tensor]:
        """Each image's gradient for the kernels and then the norms, from the gradient at its features."""
        return self._run(x, slopes, False, True, True)[2:]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, body: Body, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.body = body
        ctx.save_for_backward(x, *weights)
        return body._run(x, _NOTHING, False, False, False)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        _, of_images, *of_weights = ctx.needs_input_grad
        _, images, *weights = ctx.body._run(ctx.saved_tensors[0], slopes, of_images, any(of_weights), False)
        sums = (each.sum(0) if wanted else None for each, wanted in zip(weights, of_weights, strict=True))
        return None, images if of_images else None, *sums
