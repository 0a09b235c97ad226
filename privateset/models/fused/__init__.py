"""3 × (convolution, instance norm, ReLU, average pool) as one compiled function, for a CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# A kernel's width must be a multiple of this.
LANES = 16


def suits(kernel: Tensor) -> bool:
    plain = kernel.dtype == torch.get_default_dtype() == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (plain and kernel.is_cpu and len(kernel) % LANES == 0):
        return False
    import numba  # Slow to import, so only once a network can be fused.

    return not numba.config.DISABLE_JIT


def body_of(kernels: Sequence[Tensor], norms: Sequence[Tensor]) -> Any:
    from privateset.models.fused.body import Body

    return Body(kernels, norms)
