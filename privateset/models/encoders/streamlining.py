"""A copy of a frozen encoder that is faster, and gives the same features and gradients but for round-off.

Each change acts on every image alone, as the layer that it replaces does, so records may go through the copy.
"""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from privateset.models import winograd
from privateset.models.encoders.backbones import Backbone

# With fewer channels, Winograd's transforms cost more than they save.
MIN_WINOGRAD_CHANNELS = 128
# So they do on larger maps.
MAX_WINOGRAD_SIDE = 28
# A change is kept if it moves no output by more than this share of the output's norm.
TOLERANCE = 1e-3


@torch.no_grad()
def streamlined(network: Backbone, x: Tensor, for_gradients: bool = True) -> Backbone:
    """Return a faster form of `network` for images of the size of `x`. It shares the weights that stay as they are.

    Of its last stage's maps, only the shape is right.

    Every change keeps the shape of each layer's output, so the changed network always runs. But a change also supposes
    how the layers are wired, so it is kept only if the outputs for the images `x` stay the same.
    """
    expected = _outputs(network, x)
    changes = [_fold_batch_norms, _swap_convolutions, _skip_last_patches]
    # cuDNN chooses its own way to convolve, and oneDNN's is as fast where no gradient is needed.
    if x.device.type != "cpu" or not for_gradients:
        changes.remove(_swap_convolutions)
    for change in changes:
        candidate = _sharing_weights(network)
        change(candidate, x)
        pairs = zip(_outputs(candidate, x), expected, strict=True)
        if all((output - original).norm() <= TOLERANCE * original.norm() for output, original in pairs):
            network = candidate
    return network


def with_bfloat16_weights(network: Backbone) -> Backbone:
    """Return a form of `network` that runs only under autocast, which would otherwise convert its weights each pass."""
    network = _sharing_weights(network)
    for layer in network.modules():
        if type(layer) in (nn.Linear, nn.Conv2d, _WinogradConvolution):
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, nn.Parameter(weight.bfloat16(), requires_grad=False))
    return network


def _sharing_weights(network: Backbone) -> Backbone:
    return copy.deepcopy(network, memo={id(weight): weight for weight in network.parameters()})


def _outputs(network: Backbone, x: Tensor) -> list[Tensor]:
    """Return all that must stay the same: the features, and every stage but the last."""
    features, stages = network(x)
    return [features, *stages[:-1]]


@dataclass(frozen=True)
class _Call:
    """One use of a layer in a forward pass, with its positional arguments."""

    layer: nn.Module
    inputs: tuple[object, ...]
    output: object


def _trace(network: Backbone, x: Tensor, layers: Iterable[nn.Module]) -> list[_Call]:
    """Run `network` on `x`, and return each call of one of `layers`, in order."""
    calls = []

    def record_call(layer: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        calls.append(_Call(layer, inputs, output))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_call))
        network(x)
    return calls


def _fold_batch_norms(network: Backbone, x: Tensor) -> None:
    """Move each batch norm that reads a convolution's output into that convolution's weights."""
    layers = [layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    calls = _trace(network, x, layers)
    convolutions_by_output = {id(call.output): call.layer for call in calls if isinstance(call.layer, nn.Conv2d)}
    for call in calls:
        if isinstance(call.layer, nn.BatchNorm2d) and call.inputs:
            convolution = convolutions_by_output.get(id(call.inputs[0]))
            if convolution is not None:
                _fold(call.layer, convolution)


def _fold(norm: nn.BatchNorm2d, convolution: nn.Conv2d) -> None:
    if norm.running_mean is None or norm.running_var is None:
        return
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    _change_class(norm, nn.Identity)


def _change_class(layer: nn.Module, new_class: type[nn.Module]) -> None:
    """Give a layer another `forward` in place. It keeps its weights, and its parent need not be found."""
    layer.__class__ = new_class


def _swap_convolutions(network: Backbone, x: Tensor) -> None:
    """Compute wide 3 × 3 convolutions by Winograd's method, and a strided first convolution without its stride."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d:
            continue
        if layer.groups != 1 or layer.dilation != (1, 1) or layer.padding_mode != "zeros":
            continue
        if _WinogradConvolution.suits(layer):
            _change_class(layer, _WinogradConvolution)
        elif layer.in_channels == x.shape[1] and _UnstridedConvolution.suits(layer):
            _change_class(layer, _UnstridedConvolution)


class _WinogradConvolution(nn.Conv2d):
    """A frozen 3 × 3 convolution that uses Winograd's method where that is faster."""

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        keeps_size = layer.kernel_size == (3, 3) and layer.stride == (1, 1) and layer.padding == (1, 1)
        return keeps_size and layer.in_channels >= MIN_WINOGRAD_CHANNELS

    @cached_property
    def _kernel(self) -> Tensor:
        return winograd.transformed(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        # Winograd's transforms need the precision of float32.
        if torch.is_autocast_enabled("cpu") or x.shape[2] > MAX_WINOGRAD_SIDE:
            return super().forward(x)
        output = winograd.convolve(x.permute(2, 3, 0, 1), self._kernel).permute(2, 3, 0, 1)
        output = output.clone(memory_format=torch.channels_last)
        if self.bias is not None:
            output.add_(self.bias[:, None, None])
        return output


class _UnstridedConvolution(nn.Conv2d):
    """A frozen strided convolution, computed with a stride of 1 after each stride's pixels have become channels.

    The gradient of a strided convolution on three channels is slow in torch.
    """

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        if isinstance(layer.padding, str):
            return False
        is_square = all(down == across for down, across in (layer.kernel_size, layer.stride, layer.padding))
        return is_square and layer.stride[0] > 1

    @cached_property
    def _kernel(self) -> Tensor:
        """The weight, padded with zeros to a whole number of strides, and rearranged as the pixels are."""
        missing = -self.kernel_size[0] % self.stride[0]
        return F.pixel_unshuffle(F.pad(self.weight, (0, missing, 0, missing)), self.stride[0])

    def _padding_for(self, side: int) -> tuple[int, int]:
        """Return the padding before and after one axis that gives as many outputs as the strided layer has."""
        stride = self.stride[0]
        before = int(self.padding[0])
        outputs = (side + 2 * before - self.kernel_size[0]) // stride + 1
        padded_side = (outputs - 1 + self._kernel.shape[2]) * stride
        return before, padded_side - side - before

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (*self._padding_for(x.shape[3]), *self._padding_for(x.shape[2])))
        return F.conv2d(F.pixel_unshuffle(padded, self.stride[0]), self._kernel, self.bias)


def _skip_last_patches(network: Backbone, x: Tensor) -> None:
    """Run a transformer's last MLP on the class token alone, as nothing reads its output for the patches."""
    mlps = [layer for name, layer in network.named_modules() if name.endswith(".mlp")]
    if not mlps or not _has_only_token_wise_weights(mlps[-1]):
        return
    calls = _trace(network, x, mlps[-1:])
    if len(calls) != 1 or len(calls[0].inputs) != 1:
        return
    [tokens] = calls[0].inputs
    if not _are_tokens(tokens) or not _are_tokens(calls[0].output):
        return
    patches = tokens.shape[1] - 1

    def keep_class_token(_layer: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (inputs[0][:, :1],)

    def append_zero_patches(_layer: nn.Module, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return F.pad(output, (0, 0, 0, patches))

    mlps[-1].register_forward_pre_hook(keep_class_token)
    mlps[-1].register_forward_hook(append_zero_patches)


def _has_only_token_wise_weights(mlp: nn.Module) -> bool:
    """Whether every layer with weights acts on each token alone, so that the MLP takes any number of tokens."""
    with_weights = [layer for layer in mlp.modules() if list(layer.parameters(recurse=False))]
    return all(isinstance(layer, nn.Linear | nn.LayerNorm) for layer in with_weights)


def _are_tokens(value: object) -> TypeGuard[Tensor]:
    """Whether a value has the form (N, tokens, D)."""
    return isinstance(value, Tensor) and value.ndim == 3
