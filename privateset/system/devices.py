"""Where tensors live, and the seeded randomness that is public."""

import functools
import hashlib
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


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve `--device`. `auto` takes a CUDA GPU when there is one."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu":
        return torch.device("cpu")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= found:
        raise InputError(f"--device {name} is not available: PyTorch finds {found} CUDA GPUs. Use --device cpu.")
    device = torch.device("cuda", int(index) if index else torch.cuda.current_device())
    _check_runs(device)
    return device


def _check_runs(device: torch.device) -> None:
    """Of a GPU that it has no kernels for, PyTorch only warns."""
    try:
        torch.ones(2, 2, dtype=torch.float64, device=device).matrix_power(2).sum().item()
    except RuntimeError as error:
        raise InputError(
            f"PyTorch cannot run on {device}: {reason(error)}. Install a build that supports it, or use --device cpu."
        ) from None


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 with all its bits, for work on records.

    The round-off of TF32 and autocast varies with the batch, by more than clipping leaves room for.
    """
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):  # From torch 2.9, which refuses a mixture of these and the older switches.
        operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
        switches: list[tuple[Any, str, Any]] = [(operation, "fp32_precision", "ieee") for operation in operations]
    else:
        switches = [(backends.cudnn, "allow_tf32", False), (backends.cuda.matmul, "allow_tf32", False)]
    with ExitStack() as stack:
        for owner, name, value in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if device.type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Whether it is a CPU with instructions for it."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def quick_precision(device: torch.device) -> Iterator[None]:
    """Bfloat16 on a processor that has instructions for it, where it is twice as fast. Never for work on records."""
    with ExitStack() as stack:
        if has_bfloat16(device):
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused kernel's backward pass is slow in bfloat16.
        yield


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU without waiting for the work that it has queued."""
    return tensor.to(device, non_blocking=device.type != "cpu")


@functools.lru_cache(maxsize=64)
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Float32 that is copied to the device once, and must not be changed."""
    return send(torch.tensor(values, dtype=torch.float32), device)


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Seed torch from `key` within the block, then give the caller's generators back as they were."""
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def generators_kept() -> Iterator[None]:
    """Give the global generators of torch, NumPy and Python back as they were before the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_all(seed: int) -> None:
    """Seed every global generator that a user's code may draw from. `seed` has 32 bits."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def seconds_of(work: Callable[[], Tensor]) -> float:
    """The time of the quicker of two calls, as the first may compile."""
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work().sum().item()  # Waits for a GPU to finish.
        times.append(time.perf_counter() - began)
    return min(times)
