"""Per-record gradients of a network of stock layers, from one backward pass over a batch.

A linear layer's gradient is an outer product, which is never formed ("ghost clipping").
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from privateset.models.label_tasks import task_of
from privateset.privacy.query import Vectors

# The layers with weights whose per-record gradients can be worked out here. All but the first use Opacus's rules.
_LAYERS_WITH_WEIGHTS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm2d)
# Layers that have no weights and, in evaluation mode, treat each record alone.
_LAYERS_WITHOUT_WEIGHTS = (
    nn.Sequential,
    nn.Identity,
    nn.Flatten,
    nn.Dropout,
    nn.MaxPool2d,
    nn.AvgPool2d,
    nn.AdaptiveAvgPool2d,
    nn.ReLU,
    nn.LeakyReLU,
    nn.ELU,
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
)


def _is_stock(layer: nn.Module) -> bool:
    """Whether a layer is exactly one of the known classes, with no weights but that class's own."""
    names = {name for name, _ in layer.named_parameters(recurse=False)}
    if type(layer) in _LAYERS_WITH_WEIGHTS:
        return names <= {"weight", "bias"}
    return type(layer) in _LAYERS_WITHOUT_WEIGHTS and not names


def _is_customised(layer: nn.Module) -> bool:
    """Whether a layer has hooks or a `forward` of its own, either of which could do anything."""
    return any(value for name, value in vars(layer).items() if name == "forward" or name.endswith("_hooks"))


def _has_supported_options(layer: nn.Module) -> bool:
    """Whether a stock layer's options leave the records apart, and the rule for its gradient right."""
    if getattr(layer, "inplace", False):  # It would overwrite the output at which a gradient is taken.
        return False
    if getattr(layer, "track_running_stats", False):
        return False
    if isinstance(layer, nn.Conv2d):
        return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    if isinstance(layer, nn.LayerNorm):
        return layer.weight is None or layer.bias is not None
    if isinstance(layer, nn.Flatten):
        return layer.start_dim == 1 and layer.end_dim == -1
    return True


def is_plain(network: nn.Module) -> bool:
    """Whether a user's network is stock layers in a row, with each weight used once, so `layer_gradients` is right."""
    weights = [weight for _, weight in network.named_parameters(remove_duplicate=False)]
    if len(set(weights)) != len(weights):
        return False
    return all(
        _is_stock(layer) and not _is_customised(layer) and _has_supported_options(layer) for layer in network.modules()
    )


def _linear_gradients(layer: nn.Linear, x: Tensor, grad_output: Tensor) -> list[Vectors]:
    """The gradients of a linear layer's trainable weights. Opacus's rule would form each record's outer product."""
    if x.ndim == 2:
        weight_gradients = Vectors(grad_output, x)
        bias_gradients = Vectors(None, grad_output)
    else:
        # The layer is applied to several rows of each record. Their outer products add up, and so must be formed.
        x = x.flatten(1, -2)
        grad_output = grad_output.flatten(1, -2)
        weight_gradients = Vectors(None, (grad_output.mT @ x).flatten(1))
        bias_gradients = Vectors(None, grad_output.sum(1))

    gradients = []
    if layer.weight.requires_grad:
        gradients.append(weight_gradients)
    if layer.bias is not None and layer.bias.requires_grad:
        gradients.append(bias_gradients)
    return gradients


def _opacus_gradients(layer: nn.Module, x: Tensor, grad_output: Tensor) -> list[Vectors]:
    """The gradients of the trainable weights of a convolution or a norm, from Opacus's rule for its class."""
    from opacus import GradSampleModule  # Slow to import.

    rule = GradSampleModule.GRAD_SAMPLERS[type(layer)]
    # Opacus's rules read the input's strides, and are silently wrong unless it is contiguous.
    by_weight = rule(layer, [x.contiguous()], grad_output)
    weights = [weight for weight in (layer.weight, layer.bias) if isinstance(weight, Tensor) and weight.requires_grad]
    return [Vectors(None, by_weight[weight].flatten(1)) for weight in weights]


def _inputs_and_grad_outputs(
    network: nn.Module, layers: Sequence[nn.Module], x: Tensor, y: Tensor
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """Each layer's input, and the gradient of the batch's summed loss at each layer's output."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs[layer] = arguments[0].detach()
        outputs[layer] = output

    hooks = [layer.register_forward_hook(keep) for layer in layers]
    try:
        with torch.enable_grad():
            loss = task_of(y).loss(network(x), y)
            grad_outputs = torch.autograd.grad(loss, [outputs[layer] for layer in layers])
    finally:
        for hook in hooks:
            hook.remove()
    return [inputs[layer] for layer in layers], grad_outputs


def layer_gradients(network: nn.Module, x: Tensor, y: Tensor) -> list[Vectors]:
    """Each record's cross-entropy gradient, as one `Vectors` for each trainable weight, in the weights' order.

    The network must keep records apart, and call each layer that has a trainable weight exactly once. The loss is a
    sum over the records, so a record's row of each gradient then depends on that record alone. Nothing is left on the
    network afterwards.
    """
    layers = [
        layer for layer in network.modules() if any(weight.requires_grad for weight in layer.parameters(recurse=False))
    ]
    inputs, grad_outputs = _inputs_and_grad_outputs(network, layers, x, y)
    gradients = []
    for layer, layer_input, grad_output in zip(layers, inputs, grad_outputs, strict=True):
        if type(layer) not in _LAYERS_WITH_WEIGHTS:
            raise ValueError(f"there is no rule for the per-record gradients of a {type(layer).__name__}")
        if isinstance(layer, nn.Linear):
            gradients += _linear_gradients(layer, layer_input, grad_output)
        else:
            gradients += _opacus_gradients(layer, layer_input, grad_output)
    return gradients
