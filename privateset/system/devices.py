"""Where tensors live, the precision of work on them, and the seeded randomness that is public."""

import functools
import hashlib
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from privateset.system.errors import InputError, reason

_USUAL_GPU_BYTES = 16 * 2**30
_MAX_DOUBLINGS = 2  # The last micro-batch of images is filled with blanks, so a larger one would mostly be waste.


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve `--device`, or refuse it. `auto` takes a CUDA GPU when there is one."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")

    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= gpu_count:
        raise InputError(f"--device {name} is not available: PyTorch finds {gpu_count} CUDA GPUs. Use --device cpu.")
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    _check_runs(device)
    return device


def _check_runs(device: torch.device) -> None:
    """Refuse a GPU for which this build of PyTorch has no kernels. PyTorch itself only warns of one."""
    try:
        torch.ones(2, 2, dtype=torch.float64, device=device).matrix_power(2).sum().item()
    except RuntimeError as error:
        raise InputError(
            f"PyTorch cannot run on {device}: {reason(error)}. Install a build that supports it, or use --device cpu."
        ) from None


def scaled_to_memory(size: int, device: torch.device) -> int:
    """A micro-batch's `size`, which suits a GPU of 16 GiB, for this device's memory. Only a GPU changes it.

    It follows from the whole memory and not from what is free, which could depend on the records.
    """
    if device.type != "cuda":
        return size
    doublings = round(math.log2(torch.cuda.get_device_properties(device).total_memory / _USUAL_GPU_BYTES))
    return max(1, int(size * 2.0 ** min(doublings, _MAX_DOUBLINGS)))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. A copy to a GPU does not wait for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type != "cpu")


@functools.lru_cache(maxsize=64)
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """A float32 tensor that is copied to the device only once. All callers share it, so none may change it."""
    return send(torch.tensor(values, dtype=torch.float32), device)


def seconds_of(work: Callable[[], Tensor]) -> float:
    """The time that `work` takes. It is the quicker of two calls, as the first may have to compile."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work().sum().item()  # Reading a value waits for a GPU to finish.
        times.append(time.perf_counter() - start)
    return min(times)


# Precision


def _set_until_exit(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute in float32 with all its bits, as all work on records must.

    The round-off of TF32 and autocast varies with the batch, by more than clipping leaves room for.
    """
    backends: Any = torch.backends  # Its attributes differ between versions of torch.
    with ExitStack() as stack:
        if hasattr(backends, "fp32_precision"):  # From 2.9, torch refuses a mixture of these and the older switches.
            on_gpu = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
            on_cpu = (backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul)
            for operation in (*on_gpu, *on_cpu):
                _set_until_exit(stack, operation, "fp32_precision", "ieee")
        else:
            _set_until_exit(stack, backends.cudnn, "allow_tf32", False)
            _set_until_exit(stack, backends.cuda.matmul, "allow_tf32", False)
        if device.type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device has instructions for bfloat16. Older GPUs only emulate it, which is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu":
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))
    return torch.cpu._is_avx512_bf16_supported()  # Older versions of torch have no public way to ask.


@contextmanager
def quick_precision(device: torch.device) -> Iterator[None]:
    """Compute in bfloat16 where there are instructions for it, and it is twice as fast. Never use it on records."""
    with ExitStack() as stack:
        if has_bfloat16(device):
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
            if device.type == "cpu":  # There the fused kernel's backward pass is slow in bfloat16.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


# Seeded randomness. None of it is fit for privacy noise or sampling, which come from `privacy.noise`.


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Seed torch from `key` within the block, and then give the caller's generators back as they were."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    seed = int.from_bytes(digest[:7])
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def generators_kept() -> Iterator[None]:
    """Give the global generators of torch, NumPy and Python back as they were before the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    # To ask for a GPU's generator would start CUDA.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    try:
        with torch.random.fork_rng(devices=range(gpu_count)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_all(seed: int) -> None:
    """Seed every global generator that a user's code may draw from. `seed` must fit in 32 bits."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
