"""The `convnet` classifier, rearranged into torch operations that are fast on a CPU.

The `paper` preset needs the gradient of a gradient, which the faster kernels of `fused` cannot give. Between blocks,
the maps are laid out as (H, W, N, C), which is what `winograd` takes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models import winograd
from privateset.models.classifiers import ConvNet, first_padding

# Winograd's transforms are dense matrices here, so their cost per pixel grows with the side.
MAX_SIDE = 64
# The pixels times channels of one micro-batch, chosen so that its activations stay in the cache.
MICRO_BATCH_VALUES = 2**21


def logits(network: nn.Module, x: Tensor) -> Tensor:
    """Return `network(x)`, by the faster route if it is a ConvNet on small images on a CPU.

    On that route the convolutions' biases get no gradient, as the norms cancel them.
    """
    sides_suit = all(side % 2 == 0 and side <= MAX_SIDE for side in x.shape[2:])
    if type(network) is not ConvNet or not x.is_cpu or not sides_suit:
        return network(x)

    first_convolution, *later_convolutions = network.convolutions()
    first_norm, *later_norms = network.norms()
    later_kernels = [winograd.transformed(convolution.weight) for convolution in later_convolutions]
    values = x[:, 0].numel() * first_convolution.out_channels
    micro_batches = min(len(x), math.ceil(values / MICRO_BATCH_VALUES))

    features = []
    for images in x.tensor_split(micro_batches):
        maps = _first_block(images, first_convolution.weight, first_norm)
        for kernel, norm in zip(later_kernels, later_norms, strict=True):
            maps = _normalise_and_pool(winograd.convolve(maps, kernel), norm)
        features.append(maps.permute(2, 3, 0, 1).flatten(1))
    return network.linear_head()(torch.cat(features))


def _first_block(x: Tensor, weight: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Apply the first convolution, norm, ReLU and pooling to images (N, C, H, W), in one product for each image.

    The norm's statistics follow from the covariance of an image's patches, so the norm folds into that image's kernels.
    """
    windows = _windows(x)
    count, _, height, width = windows.shape[:4]
    patches = _patches_by_pooling_corner(windows)
    patches = patches - patches.mean(2, keepdim=True)

    kernels = weight.flatten(1).T
    variances = (patches @ patches.mT @ kernels * kernels).sum(1).clamp(min=0) / (height * width)
    gains = norm.weight * (variances + norm.eps).rsqrt()
    # The norm's bias becomes one more row of the kernels, which meets a row of ones in the patches.
    kernels = torch.cat([kernels * gains[:, None], norm.bias.expand(count, 1, -1)], dim=1)
    patches = F.pad(patches, (0, 0, 0, 1), value=1).mT

    # Dividing the kernels by four makes the sum over a pooling window its mean.
    activations = torch.bmm(patches, kernels / 4).relu_()
    pooled = activations.unflatten(1, (4, -1)).sum(1)
    return pooled.transpose(0, 1).unflatten(0, (height // 2, width // 2))


def _windows(x: Tensor) -> Tensor:
    """Return the 3 × 3 window around each output pixel of the first convolution, as (N, C, H′, W′, 3, 3)."""
    rows, columns = (extra + 1 for extra in first_padding(x.shape[1:]))
    padded = F.pad(x, (columns, columns, rows, rows))
    return padded.unfold(2, 3, 1).unfold(3, 3, 1)


def _patches_by_pooling_corner(windows: Tensor) -> Tensor:
    """Flatten the windows to (N, 9 × C, H′ × W′).

    The pixels are sorted by their corner in the 2 × 2 pooling window, so pooling adds up four contiguous quarters.
    """
    count, _, height, width = windows.shape[:4]
    in_pairs = windows.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return in_pairs.permute(0, 1, 6, 7, 3, 5, 2, 4).reshape(count, -1, height * width)


def _normalise_and_pool(x: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Apply instance norm, ReLU and a 2 × 2 average to maps (H, W, N, C).

    With every image's channels side by side, a batch norm over the pixels is the instance norm. It mixes no images.
    """
    height, width, count = x.shape[:3]
    normalised = F.batch_norm(
        x.view(height * width, -1),
        running_mean=None,
        running_var=None,
        weight=norm.weight.repeat(count),
        bias=norm.bias.repeat(count),
        training=True,
        eps=norm.eps,
    )
    as_one_image = normalised.relu_().view(1, height, width, -1).permute(0, 3, 1, 2)
    pooled = F.avg_pool2d(as_one_image, 2)[0]
    return pooled.permute(1, 2, 0).unflatten(2, (count, -1))
