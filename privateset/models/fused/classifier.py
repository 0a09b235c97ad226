"""The `convnet` classifier, with the fused backbone in place of its three blocks."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models import fused
from privateset.models.classifiers import ConvNet

if TYPE_CHECKING:
    from privateset.models.fused.backbone import FusedBackbone


def quickest(network: nn.Module) -> nn.Module:
    """Return the fastest form of `network`, which shares its weights. That form may be differentiated only once."""
    if FusedConvNet.suits(network):
        return FusedConvNet(network)
    return network


class FusedConvNet(nn.Module):
    """Computes the same function as the ConvNet `layers`, from the same weights.

    The norms cancel the convolutions' biases, so those are not used and get no gradient.
    """

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        assert isinstance(layers, ConvNet)
        self.layers = layers

    @staticmethod
    def suits(layers: nn.Module) -> bool:
        """Whether a network is a ConvNet that can be fused on its device."""
        return type(layers) is ConvNet and fused.suits(next(layers.parameters()))

    def backbone(self) -> "FusedBackbone":
        """Return the fused blocks, with the weights as they are now."""
        kernels = [convolution.weight for convolution in self.layers.convolutions()]
        norms = [torch.stack([norm.weight, norm.bias]) for norm in self.layers.norms()]
        return fused.build_backbone(kernels, norms)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.backbone()(x).permute(0, 3, 1, 2)
        return self.layers.linear_head()(maps.flatten(1))

    @torch.no_grad()
    def record_gradients(self, x: Tensor, y: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return each image's cross-entropy gradient, for class numbers `y`, in three parts.

        The first is a list with the gradients (N, size) for each of the weights below the head, in their order. The
        second is the gradient at the logits (N, classes), and the third is the head's input (N, features). The outer
        product of those two is the gradient for the head's weight, which is never formed.
        """
        backbone = self.backbone()
        head = self.layers.linear_head()
        maps = backbone(x).permute(0, 3, 1, 2)
        features = maps.flatten(1)
        grad_logits = head(features).softmax(1) - F.one_hot(y, head.out_features)
        grad_maps = (grad_logits @ head.weight).view(maps.shape)
        gradients = backbone.per_image_gradients(x, grad_maps.permute(0, 2, 3, 1))

        below_head = []
        for grad_kernel, grad_norm in zip(gradients.kernels, gradients.norms, strict=True):
            grad_gain, grad_shift = grad_norm.unbind(1)
            grad_convolution_bias = torch.zeros_like(grad_gain)
            below_head += [grad_kernel.flatten(1), grad_convolution_bias, grad_gain, grad_shift]
        return below_head, grad_logits, features
