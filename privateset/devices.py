"""Where tensors live, and the seeded randomness that is public."""

import ctypes
import functools
import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from privateset.errors import InputError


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
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU without waiting for the work that it has queued."""
    return tensor.to(device, non_blocking=device.type != "cpu")


@functools.lru_cache(maxsize=64)
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Float32 that is copied to the device once, and must not be changed."""
    return send(torch.tensor(values, dtype=torch.float32), device)


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the system, only to fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD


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
