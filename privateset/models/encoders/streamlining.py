"""A copy of a frozen encoder that gives the same features and gradients, but for round-off, sooner on a CPU.

It is for public images. Records go through the network as its makers wrote it.
"""

import copy
from contextlib import ExitStack
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from privateset.models import winograd
from privateset.models.encoders.backbones import Backbone

# With fewer channels, or on larger maps, Winograd's transforms cost more than they save.
MIN_CHANNELS, MAX_WORKING_SIDE = 128, 28
TOLERANCE = 1e-3


class _Stem(nn.Conv2d):
    """The gradient of a strided convolution on three channels is slow, so each stride's pixels become channels."""

    @cached_property
    def _kernel(self) -> Tensor:
        spare = -self.kernel_size[0] % self.stride[0]
        return F.pixel_unshuffle(F.pad(self.weight, (0, spare, 0, spare)), self.stride[0])

    def forward(self, x: Tensor) -> Tensor:
        stride, before = self.stride[0], int(self.padding[0])
        places = (x.shape[2] + 2 * before - self.kernel_size[0]) // stride
        after = (places + self._kernel.shape[2]) * stride - x.shape[2] - before
        return F.conv2d(F.pixel_unshuffle(F.pad(x, (before, after) * 2), stride), self._kernel, self.bias)


class _Winograd(nn.Conv2d):
    @cached_property
    def _kernel(self) -> Tensor:
        return winograd.transformed(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if (
            torch.is_autocast_enabled("cpu") or x.shape[2] > MAX_WORKING_SIDE
        ):  # Its transforms need float32's precision.
            return super().forward(x)
        found = winograd.convolve(x.permute(2, 3, 0, 1), self._kernel).permute(2, 3, 0, 1)
        found = found.clone(memory_format=torch.channels_last)
        return found if self.bias is None else found.add_(self.bias[:, None, None])


def _fold_norms(network: Backbone, x: Tensor) -> None:
    """A batch norm that reads a convolution's output goes into that one's weights."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(lambda m, given, out: calls.append((m, *given, out))))
        network(x)
    makers = {id(output): layer for layer, _, output in calls if isinstance(layer, nn.Conv2d)}
    for norm, given, _ in calls:
        if isinstance(norm, nn.BatchNorm2d) and (maker := makers.get(id(given))):
            assert norm.running_mean is not None and norm.running_var is not None
            folded = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            maker.weight, maker.bias = fuse_conv_bn_weights(maker.weight, maker.bias, *folded)
            norm.__class__ = nn.Identity  # type: ignore[assignment]


def _swap_convolutions(network: Backbone, x: Tensor) -> None:
    for layer in network.modules():
        if type(layer) is nn.Conv2d and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros"):
            plain = (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
            if plain and layer.in_channels >= MIN_CHANNELS:
                layer.__class__ = _Winograd
            elif layer.in_channels == x.shape[1] and layer.stride[0] > 1:
                layer.__class__ = _Stem


def _skip_patches(network: Backbone, x: Tensor) -> None:
    """Of a transformer's last MLP, only the class token's output is read."""
    for last in [layer for name, layer in network.named_modules() if name.endswith(".mlp")][-1:]:
        last.register_forward_pre_hook(lambda _, given: (given[0][:, :1],))


def _outputs(network: Backbone, x: Tensor) -> list[Tensor]:
    features, stages = network(x)
    return [features, *stages[:-1]]


@torch.no_grad()
def streamlined(network: Backbone, x: Tensor) -> Backbone:
    """Of its last stage, only the shape is right. The weights that stay as they are, are shared.

    Each change supposes how the layers are wired, so it is kept only if the outputs for the images `x` stay the same.
    """
    expected = _outputs(network, x)
    for change in (_fold_norms, _swap_convolutions, _skip_patches):
        changed = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
        try:
            change(changed, x)
            pairs = zip(_outputs(changed, x), expected, strict=True)
            if all((found - right).norm() <= TOLERANCE * right.norm() for found, right in pairs):
                network = changed
        except (RuntimeError, ValueError, IndexError):
            continue
    return network
