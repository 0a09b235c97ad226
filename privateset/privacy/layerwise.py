"""Per-record gradients of a network of stock layers, from one backward pass over a batch.

A linear layer's gradient is an outer product, which is never formed ("ghost clipping").
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from privateset.models.label_tasks import task_of
from privateset.privacy.query import Vectors

# A layer's input and the gradient at its output give the gradients of its weight and of its bias.
_Rule = Callable[[Any, Tensor, Tensor], Iterator[Vectors]]


def _linear(layer: nn.Linear, x: Tensor, slope: Tensor) -> Iterator[Vectors]:
    if x.ndim == 2:
        yield Vectors(slope, x)
        yield Vectors(None, slope)
    else:
        yield Vectors(None, (slope.flatten(1, -2).mT @ x.flatten(1, -2)).flatten(1))
        yield Vectors(None, slope.flatten(1, -2).sum(1))


def _by_opacus(layer: Any, x: Tensor, slope: Tensor) -> Iterator[Vectors]:
    """Opacus's rules read the input's strides, and are silently wrong unless it is contiguous."""
    from opacus import GradSampleModule  # Slow to import.

    found = GradSampleModule.GRAD_SAMPLERS[type(layer)](layer, [x.contiguous()], slope)
    for weight in (layer.weight, layer.bias):
        yield Vectors(None, found[weight].flatten(1) if weight in found else slope)  # A frozen weight's is never used.


# Opacus's rule for a linear layer would form the gradient.
_RULES: dict[type, _Rule] = {nn.Linear: _linear}
_RULES |= dict.fromkeys((nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm2d), _by_opacus)
_WEIGHTLESS = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Dropout, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
)


def is_plain(network: nn.Module) -> bool:
    """Whether a user's network is stock layers in a row, each weight used once, so that `layer_gradients` is right."""
    weights = [weight for _, weight in network.named_parameters(remove_duplicate=False)]

    def plain(layer: nn.Module) -> bool:
        hooked = any(value for name, value in vars(layer).items() if name == "forward" or name.endswith("_hooks"))
        if isinstance(layer, nn.Conv2d) and (layer.padding_mode != "zeros" or isinstance(layer.padding, str)):
            return False
        if isinstance(layer, nn.LayerNorm) and layer.weight is not None and layer.bias is None:
            return False
        if getattr(layer, "track_running_stats", False):
            return False
        if isinstance(layer, nn.Flatten) and (layer.start_dim, layer.end_dim) != (1, -1):
            return False
        own = {name for name, _ in layer.named_parameters(recurse=False)}
        stock = own <= {"weight", "bias"} if type(layer) in _RULES else type(layer) in _WEIGHTLESS and not own
        return stock and not hooked and not getattr(layer, "inplace", False)

    return len(set(weights)) == len(weights) and all(map(plain, network.modules()))


def layer_gradients(network: nn.Module, x: Tensor, y: Tensor) -> list[Vectors]:
    """Each record's cross-entropy gradient for each trainable weight, in their order. It leaves nothing on `network`.

    The network must keep records apart, and call each layer that has a trainable weight once.
    """
    layers = [layer for layer in network.modules() if any(w.requires_grad for w in layer.parameters(recurse=False))]
    ends: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def keep(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        ends[layer] = given[0].detach(), output

    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        with torch.enable_grad():
            loss = task_of(y).loss(network(x), y)
            slopes = torch.autograd.grad(loss, [ends[layer][1] for layer in layers])
    finally:
        for hook in hooks:
            hook.remove()
    found = []
    for layer, slope in zip(layers, slopes, strict=True):
        pairs = zip((layer.weight, layer.bias), _RULES[type(layer)](layer, ends[layer][0], slope), strict=True)
        found += [vectors for weight, vectors in pairs if isinstance(weight, Tensor) and weight.requires_grad]
    return found
