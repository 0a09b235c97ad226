"""The `convnet` classifier on the fused passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models import fused
from privateset.models.classifiers import ConvNet


def quickest(network: nn.Module) -> nn.Module:
    """The same function of the same weights, which may be differentiated only once."""
    return FusedConvNet(network) if FusedConvNet.suits(network) else network


class FusedConvNet(nn.Module):
    """The same function of the same weights as `layers`. The norms cancel the convolutions' biases."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers: Any = layers

    @staticmethod
    def suits(layers: nn.Module) -> bool:
        return type(layers) is ConvNet and fused.suits(next(layers.parameters()))

    def _body(self) -> Any:
        layers = list(self.layers)
        norms = [torch.stack([norm.weight, norm.bias]) for norm in layers[1:12:4]]
        return fused.body_of([convolution.weight for convolution in layers[:12:4]], norms)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[-1](self._body()(x).permute(0, 3, 1, 2).flatten(1))

    @torch.no_grad()
    def record_gradients(self, x: Tensor, y: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each image's cross-entropy gradient, as a row for each weight below the last layer, in their order.

        Then the gradient at that layer's output, and its input.
        """
        body, head = self._body(), self.layers[-1]
        features = body(x).permute(0, 3, 1, 2)
        error = head(features.flatten(1)).softmax(1) - F.one_hot(y, head.out_features)
        found = body.gradients_apart(x, (error @ head.weight).view(features.shape).permute(0, 2, 3, 1))
        rows = []
        for kernels, norms in zip(found[:3], found[3:], strict=True):
            rows += [kernels.flatten(1), torch.zeros_like(norms[:, 0]), *norms.unbind(1)]
        return rows, error, features.flatten(1)
