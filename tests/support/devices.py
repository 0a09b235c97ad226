"""Torch's `meta` device, and the marks of tests that need a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.data import CPU

META, GPU = torch.device("meta"), torch.device("cuda", 0)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Strict(TorchDispatchMode):
    """Fails an operation that mixes devices, or a copy that would wait. Reading a value fails on `meta` anyway."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        tensors = [value for value in tree_leaves((arguments, result)) if isinstance(value, torch.Tensor)]
        if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
            assert (options or {}).get("non_blocking"), operation
        return result


# The CPU runs these too, so that a machine without a GPU still shows that the tests work.
on_each = pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=needs_gpu)], ids=str)
