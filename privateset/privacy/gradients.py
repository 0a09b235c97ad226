"""The query for each record's whole gradient at a network."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from privateset.models.fused.classifier import FusedConvNet
from privateset.models.label_tasks import is_multi_label, task_of
from privateset.privacy.isolation import RecordByRecord
from privateset.privacy.layerwise import is_plain, layer_gradients
from privateset.privacy.query import Batch, Layers, Part, Query, Vectors

# A function from N records and their labels to each record's gradient.
_Gradients = Callable[[Tensor, Tensor], Layers]

# The limits on a micro-batch. They change only the speed and the memory, and never what a unit adds.
_MAX_GRADIENT_VALUES_ON_CPU = 2**22
_MAX_GRADIENT_VALUES_ON_GPU = 2**27
_MAX_RECORDS_ON_CPU = 100
_MAX_RECORDS_ON_GPU = 256
# The limits for a network that has no convolution. Its gradients are not formed, so the inputs take most of the room.
_MAX_LINEAR_INPUT_VALUES_ON_CPU = 2**20
_MAX_LINEAR_INPUT_VALUES_ON_GPU = 2**26
_MAX_LINEAR_RECORDS_ON_CPU = 2048
# The limits for a network whose convolutions' gradients alone are formed.
_MAX_CONV_INPUT_VALUES_ON_CPU = 2**18
_MAX_CONV_RECORDS_ON_CPU = 320


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that need gradients, by name, in the order in which a gradient's row holds them."""
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def like_weights(row: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Cut one row over all of `weights` into tensors of their shapes and types."""
    segments = row.flatten().split([weight.numel() for weight in weights])
    return [segment.view(weight.shape).to(weight.dtype) for segment, weight in zip(segments, weights, strict=True)]


def _fused_gradients(network: nn.Module) -> _Gradients:
    """The gradients of our own ConvNet on a CPU, from its fused kernels."""
    fused = FusedConvNet(network)

    def gradients(x: Tensor, y: Tensor) -> Layers:
        if is_multi_label(y):  # The fused loss is for one label per record.
            return layer_gradients(network.eval(), x, y)
        body_gradients, grad_logits, features = fused.record_gradients(x, y)
        body = [Vectors(None, rows) for rows in body_gradients]
        head_weight = Vectors(grad_logits, features)
        head_bias = Vectors(None, grad_logits)
        return [*body, head_weight, head_bias]

    return gradients


def _isolated_gradients(network: nn.Module) -> _Gradients:
    """The gradients of any network, from `torch.func`, which shows a copy of it one record at a time.

    A network that we did not write could otherwise mix records, keep one, or use a weight where no hook sees it.
    """
    network = copy.deepcopy(network).eval()
    detached_weights = {name: weight.detach() for name, weight in trainable(network).items()}

    def record_loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        logits = torch.func.functional_call(network, weights, x[None].clone())
        return task_of(y[None]).loss(logits, y[None])

    def record_gradient(x: Tensor, y: Tensor) -> Tensor:
        by_name = torch.func.grad(record_loss)(detached_weights, x, y)
        return torch.cat([gradient.flatten() for gradient in by_name.values()])

    each_gradient = RecordByRecord(record_gradient)

    def gradients(x: Tensor, y: Tensor) -> Layers:
        return [Vectors(None, each_gradient(x, y))]

    return gradients


def _whole_gradient_micro_batch_size(weight_count: int, on_cpu: bool) -> int:
    """How many records to take at once, if each one's whole gradient is formed."""
    if on_cpu:
        return min(_MAX_RECORDS_ON_CPU, _MAX_GRADIENT_VALUES_ON_CPU // weight_count)
    return min(_MAX_RECORDS_ON_GPU, _MAX_GRADIENT_VALUES_ON_GPU // weight_count)


def _layerwise_micro_batch_size(network: nn.Module, shape: Sequence[int], weight_count: int, on_cpu: bool) -> int:
    """How many records `layer_gradients` takes at once. It never forms a linear layer's gradient, so more fit."""
    input_values = math.prod(shape)
    conv_weight_count = sum(layer.weight.numel() for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if conv_weight_count == 0:
        if on_cpu:
            return min(_MAX_LINEAR_RECORDS_ON_CPU, _MAX_LINEAR_INPUT_VALUES_ON_CPU // input_values)
        return _MAX_LINEAR_INPUT_VALUES_ON_GPU // input_values

    size_if_whole = _whole_gradient_micro_batch_size(weight_count, on_cpu)
    if not on_cpu:
        return size_if_whole
    size_for_convolutions = min(
        _MAX_GRADIENT_VALUES_ON_CPU // conv_weight_count,
        _MAX_CONV_INPUT_VALUES_ON_CPU // input_values,
        _MAX_CONV_RECORDS_ON_CPU,
    )
    return max(size_if_whole, size_for_convolutions)


def gradient_query(
    network: nn.Module, shape: Sequence[int], bound: float, prepare: Callable[[Tensor], Tensor], built_in: bool
) -> Query:
    """The Gaussian query for the sum of the units' cross-entropy gradients, as one row over the `trainable` weights.

    Args:
        network: The network at which the gradients are taken. Its weights must be public.
        shape: The shape of one record.
        bound: The L2 norm to which each unit's gradient is clipped.
        prepare: Turns a batch of records into the network's input. It must treat each record alone.
        built_in: Whether the network is one of ours, which are known to keep records apart.
    """
    weights = trainable(network).values()
    weight_count = sum(weight.numel() for weight in weights)
    on_cpu = all(weight.is_cpu for weight in weights)

    gradients: _Gradients
    if built_in and FusedConvNet.suits(network):
        gradients = _fused_gradients(network)
        micro_batch_size = _whole_gradient_micro_batch_size(weight_count, on_cpu)
    elif built_in or is_plain(network):
        gradients = partial(layer_gradients, network.eval())
        micro_batch_size = _layerwise_micro_batch_size(network, shape, weight_count, on_cpu)
    else:
        gradients = _isolated_gradients(network)
        micro_batch_size = _whole_gradient_micro_batch_size(weight_count, on_cpu)

    def vectors(batch: Batch) -> list[Layers]:
        return [gradients(prepare(batch.x), batch.y)]

    return Query((Part((1, weight_count), bound),), vectors, micro_batch_size=max(1, micro_batch_size))
