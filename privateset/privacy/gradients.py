"""The query for whole per-record gradients."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from privateset.models.fused.classifier import FusedConvNet
from privateset.models.label_tasks import task_of
from privateset.privacy.isolation import each_record
from privateset.privacy.layerwise import is_plain, layer_gradients
from privateset.privacy.query import Batch, Layers, Part, Query, Vectors


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad}


def like_weights(row: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """One row over `weights`, cut back into their shapes and type."""
    parts = row.flatten().split([weight.numel() for weight in weights])
    return [part.view(weight.shape).to(weight.dtype) for part, weight in zip(parts, weights, strict=True)]


def _with_torch_func(network: nn.Module) -> Callable[[Tensor, Tensor], Layers]:
    weights = {name: weight.detach() for name, weight in trainable(network.eval()).items()}

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return task_of(y[None]).loss(torch.func.functional_call(network, weights, x[None].clone()), y[None])

    def gradient(x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([value.flatten() for value in torch.func.grad(loss)(weights, x, y).values()])

    return lambda x, y: [Vectors(None, each_record(gradient, x, y))]


def gradient_query(
    network: nn.Module, shape: Sequence[int], bound: float, prepare: Callable[[Tensor], Tensor], built_in: bool
) -> Query:
    """Each record's cross-entropy gradient at `network`: one row over its `trainable` weights, in their order.

    Unless a user's network is plain, a copy of it goes through `torch.func`, one record at a time. It could otherwise
    mix records, keep one, or use a weight where no hook sees it.
    """
    weights = trainable(network).values()
    size, on_cpu = sum(weight.numel() for weight in weights), all(weight.is_cpu for weight in weights)
    micro_batch_size = min(100, 2**22 // size) if on_cpu else min(256, 2**27 // size)
    gradients: Callable[[Tensor, Tensor], Layers]
    if built_in and FusedConvNet.suits(network):
        fused = FusedConvNet(network)

        def gradients(x: Tensor, y: Tensor) -> Layers:
            if y.ndim == 2:  # The fused loss is for one label a record.
                return layer_gradients(network.eval(), x, y)
            below, error, features = fused.record_gradients(x, y)
            return [*(Vectors(None, rows) for rows in below), Vectors(error, features), Vectors(None, error)]

    elif built_in or is_plain(network):
        gradients = partial(layer_gradients, network.eval())
        # A linear layer's gradient is never formed, so it takes no room.
        formed = sum(layer.weight.numel() for layer in network.modules() if isinstance(layer, nn.Conv2d))
        if not formed:
            micro_batch_size = min(2048, 2**20 // math.prod(shape)) if on_cpu else 2**26 // math.prod(shape)
        elif on_cpu:
            micro_batch_size = max(micro_batch_size, min(2**22 // formed, 2**18 // math.prod(shape), 320))
    else:
        gradients = _with_torch_func(copy.deepcopy(network))

    def vectors(batch: Batch) -> list[Layers]:
        return [gradients(prepare(batch.x), batch.y)]

    return Query((Part((1, size), bound),), vectors, micro_batch_size=max(1, micro_batch_size))
