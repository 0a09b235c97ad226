"""Running a frozen network's float32 layers on oneDNN, the library of CPU kernels that comes with torch.

By default torch gives linear layers to MKL, which reaches half the rate on AMD processors with AVX-512. It also lays
out a convolution's weights afresh in every call. The arithmetic here is the same, and mixes no rows of a batch.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The arguments with which oneDNN's layers apply no activation.
_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")
# The argument counts with which `nn.Linear` and `nn.Conv2d` call their functions. Other calls are left to torch.
_LINEAR_ARGUMENTS = 3
_CONVOLUTION_ARGUMENTS = 7


def on_onednn(device: torch.device) -> AbstractContextManager[object]:
    """A block in which layers that need no gradient run on oneDNN, if `device` is an x86 CPU.

    The block may be entered again. No weight may change from its first use on, since each is laid out only once.
    """
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available():
        return _OneDnnLayers()
    return nullcontext()


class _OneDnnLayers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._laid_out: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is F.linear and len(args) == _LINEAR_ARGUMENTS and _suits(args[0], args[1]):
            return self._linear(*args)
        if function is F.conv2d and len(args) == _CONVOLUTION_ARGUMENTS and _suits(args[0], args[1]):
            has_named_padding = isinstance(args[4], str)
            if args[0].ndim == 4 and not has_named_padding:
                return self._convolution(*args)
        return function(*args, **(kwargs or {}))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight not in self._laid_out:
            self._laid_out[weight] = torch.ops.mkldnn._reorder_linear_weight(weight)
        return torch.ops.mkldnn._linear_pointwise(x, self._laid_out[weight], bias, *_NO_ACTIVATION)

    def _convolution(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> Tensor:
        geometry = (padding, stride, dilation, groups)
        if weight not in self._laid_out:
            self._laid_out[weight] = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
        return torch.ops.mkldnn._convolution_pointwise(x, self._laid_out[weight], bias, *geometry, *_NO_ACTIVATION)


def _suits(x: Tensor, weight: Tensor) -> bool:
    """Whether a layer's call is plain float32 inference. A weight that is computed for each call does not suit."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not isinstance(weight, nn.Parameter):
        return False
    return x.dtype == weight.dtype == torch.float32 and x.is_cpu and x.numel() > 0
