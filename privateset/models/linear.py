"""Frozen linear layers through oneDNN, whose float32 product is twice as fast as MKL's on AMD's processors."""

import torch
from torch import Tensor, nn


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        plain = x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not plain or torch.is_grad_enabled() or not x.numel():
            return super().forward(x)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def quicken(network: nn.Module) -> None:
    """In place. It changes only passes without gradients, on an x86 CPU."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in network.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = _Linear
