"""A ConvNet's three blocks of convolution, instance norm, ReLU and average pooling, compiled as one function for a CPU.

From the top down, the modules are:

- `classifier`: the `convnet` classifier, with the fused backbone in place of its blocks.
- `backbone`: the torch function. It sizes every array that goes in or out, for the compiled code checks no bounds.
- `passes`: the forward and backward passes through the three blocks, shared among threads.
- `pixels`, `convolutions` and `pooling`: the first convolution, the two later ones, and the rest of a block.
- `simd` and `compiling`: the vector type that those are written in, and how Numba compiles them.

Numba is slow to import, so the modules below `classifier` are imported only once a network can be fused.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from privateset.models.fused.backbone import FusedBackbone

# The compiled code handles this many channels at once, so each block's width must be a multiple of it.
LANES = 16


def suits(kernel: Tensor) -> bool:
    """Whether a network whose first convolution has this weight can be fused."""
    is_float32 = kernel.dtype == torch.float32 and torch.get_default_dtype() == torch.float32
    if not is_float32 or torch.is_autocast_enabled("cpu"):
        return False
    if not kernel.is_cpu or len(kernel) % LANES != 0:
        return False

    import numba

    return not numba.config.DISABLE_JIT


def build_backbone(kernels: Sequence[Tensor], norms: Sequence[Tensor]) -> "FusedBackbone":
    """Return the fused blocks with these weights. `FusedBackbone` gives their shapes."""
    from privateset.models.fused.backbone import FusedBackbone

    return FusedBackbone(kernels, norms)
