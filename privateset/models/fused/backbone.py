"""The fused passes as a torch function of images and weights, which can be differentiated once.

The compiled code checks no bounds, so this module must give every array of a `Job` exactly the documented shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from privateset.models import winograd
from privateset.models.classifiers import first_padding
from privateset.models.fused import LANES
from privateset.models.fused.compiling import call
from privateset.models.fused.passes import Job, PerBlock, run_in_parallel, run_thread
from privateset.models.fused.simd import Array

# Small images go through in groups of this many pixels, which shares the cost of fetching the kernels.
_GROUP_PIXELS = 4096
# The outputs of the first convolution that all threads together may hold. Each needs about 16 bytes.
_MAX_VALUES = 2**26
# The three poolings divide each side by this.
_DOWNSAMPLING = 8
# Stands for an array that a pass does not use.
_UNUSED = torch.zeros(0, 0, 0, 0, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class Gradients:
    """The results of a backward pass. A gradient that was not asked for has a first axis of length 0.

    Attributes:
        images: The gradient for the images (N, C, H, W).
        kernels: For each block, partial sums (sums, C′, C, 3, 3) of the gradient for its kernel.
        norms: For each block, partial sums (sums, 2, C′) of the gradient for its gains and shifts.

    There is a partial sum for each thread, or for each image if per-image gradients were asked for.
    """

    images: Tensor
    kernels: list[Tensor]
    norms: list[Tensor]


class FusedBackbone:
    """A ConvNet's three blocks. It keeps a transformed copy of the kernels, so make a new one when they change."""

    def __init__(self, kernels: Sequence[Tensor], norms: Sequence[Tensor]) -> None:
        """Take each block's kernel (C′, C, 3, 3), and its norm's gains and shifts (2, C′).

        The widths C′ must be multiples of 16, and must not fall from one block to the next.
        """
        self._kernels = list(kernels)
        self._norms = list(norms)
        with torch.no_grad():
            first_kernel = kernels[0].permute(2, 3, 1, 0)
            later_kernels = [_at_points(kernel) for kernel in kernels[1:]]
        self._kernel_arrays = _per_block([first_kernel, *later_kernels])
        self._norm_arrays = _per_block([norm[None, None] for norm in norms])

    def __call__(self, x: Tensor) -> Tensor:
        """Map images (N, C, H, W) to features (N, H′, W′, C′), differentiably.

        No activation is kept. The backward pass computes them again.
        """
        return _FusedFunction.apply(self, x, *self._kernels, *self._norms)

    @torch.no_grad()
    def per_image_gradients(self, x: Tensor, grad_output: Tensor) -> Gradients:
        """Return each image's own gradient for the kernels and the norms, from the gradient at its features."""
        return self.backward(x, grad_output, for_images=False, for_kernels=True, per_image=True)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the features, outside autograd."""
        features = self._empty_features(x, len(x))
        self._run(self._forward_job(x, features), self._threads(x))
        return features

    def backward(
        self, x: Tensor, grad_output: Tensor, for_images: bool, for_kernels: bool, per_image: bool
    ) -> Gradients:
        """Compute the gradients, outside autograd. Those for the norms cost nothing more, and are always computed."""
        threads = self._threads(x)
        sums = len(x) if per_image else threads
        kernel_sums = sums if for_kernels else 0
        grad_images = torch.zeros(len(x) if for_images else 0, *x.shape[1:])
        grad_kernels = [torch.zeros(kernel_sums, 3, 3, kernel.shape[1], len(kernel)) for kernel in self._kernels]
        grad_norms = [torch.zeros(sums, 1, 1, *norm.shape) for norm in self._norms]
        # A convolution's gradient for its input is a convolution with its kernel flipped and transposed.
        adjoint_kernels = [_at_points(kernel.flip(2, 3).transpose(0, 1)) for kernel in self._kernels[1:]]

        job = self._forward_job(x, self._empty_features(x, count=0))._replace(
            adjoint_kernels=_per_block([_UNUSED, *adjoint_kernels]),
            grad_features=_as_array(grad_output),
            grad_images=_as_array(grad_images),
            grad_kernels=_per_block(grad_kernels),
            grad_norms=_per_block(grad_norms),
        )
        if per_image:
            job = job._replace(per_image=True, group_size=1)
        self._run(job, threads)
        return Gradients(
            images=grad_images,
            kernels=[gradient.permute(0, 4, 3, 1, 2) for gradient in grad_kernels],
            norms=[gradient[:, 0, 0] for gradient in grad_norms],
        )

    def _forward_job(self, x: Tensor, features: Tensor) -> Job:
        first_kernel = self._kernels[0]
        if x.dtype != torch.float32 or x.shape[1] != first_kernel.shape[1]:
            raise ValueError(f"kernels of shape {tuple(first_kernel.shape)} cannot take {x.dtype} {tuple(x.shape)}")
        height, width = _padded_sides(x.shape)
        unused = _as_array(_UNUSED)
        unused_sums = _as_array(_UNUSED[None])
        return Job(
            images=_as_array(x),
            padding=first_padding(x.shape[1:]),
            group_size=max(1, _GROUP_PIXELS // (height * width)),
            kernels=self._kernel_arrays,
            norms=self._norm_arrays,
            features=_as_array(features),
            adjoint_kernels=(unused, unused, unused),
            grad_features=unused,
            grad_images=unused,
            grad_kernels=(unused_sums, unused_sums, unused_sums),
            grad_norms=(unused_sums, unused_sums, unused_sums),
            per_image=False,
        )

    def _empty_features(self, x: Tensor, count: int) -> Tensor:
        height, width = _padded_sides(x.shape)
        return torch.empty(count, height // _DOWNSAMPLING, width // _DOWNSAMPLING, len(self._kernels[-1]))

    def _threads(self, x: Tensor) -> int:
        height, width = _padded_sides(x.shape)
        values_per_image = height * width * len(self._kernels[0])
        return max(1, min(torch.get_num_threads(), len(x), _MAX_VALUES // values_per_image))

    def _run(self, job: Job, threads: int) -> None:
        if threads == 1:
            finished = call(lambda: run_thread(job, 0, 1), threads)
        else:
            finished = call(lambda: run_in_parallel(job, threads), threads)
        if finished != threads:
            height, width = _padded_sides(job.images.shape)
            raise MemoryError(f"no room for a ConvNet on images of {height} × {width}")


class _FusedFunction(torch.autograd.Function):
    """Joins a backbone to autograd, which must be shown its weights. Torch gives `ctx` no usable type."""

    @staticmethod
    def forward(ctx: Any, backbone: FusedBackbone, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.backbone = backbone
        # The weights are saved so that autograd notices if one is changed before the backward pass.
        ctx.save_for_backward(x, *weights)
        return backbone.forward(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        _, images_need_grad, *weights_need_grad = ctx.needs_input_grad
        x = ctx.saved_tensors[0]
        gradients = ctx.backbone.backward(
            x, grad_output, for_images=images_need_grad, for_kernels=any(weights_need_grad), per_image=False
        )

        grad_images = gradients.images if images_need_grad else None
        grad_weights = []
        for partial_sums, needs_grad in zip(gradients.kernels + gradients.norms, weights_need_grad, strict=True):
            grad_weights.append(partial_sums.sum(0) if needs_grad else None)
        return None, grad_images, *grad_weights


def _padded_sides(batch_shape: Sequence[int]) -> tuple[int, int]:
    """Return the height and width of the first convolution's output, for images of the shape (N, C, H, W)."""
    rows, columns = first_padding(batch_shape[1:])
    return batch_shape[2] + 2 * rows, batch_shape[3] + 2 * columns


def _at_points(kernel: Tensor) -> Tensor:
    """Turn a kernel (C′, C, 3, 3) into the form (36, C′ / 16, C, 16) that `convolutions.convolve` takes."""
    return winograd.transformed(kernel).unflatten(2, (-1, LANES)).transpose(1, 2)


def _as_array(tensor: Tensor) -> Array:
    """Return a contiguous array. It shares the memory of a contiguous tensor, which is how results come back."""
    return tensor.detach().contiguous().numpy()


def _per_block(tensors: Sequence[Tensor]) -> PerBlock:
    first, second, third = tensors
    return _as_array(first), _as_array(second), _as_array(third)
