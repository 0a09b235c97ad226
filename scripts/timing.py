"""What the benchmarks share: timing steps in turn, timing whole processes, and the machine's matrix rate."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from baselines import Step
from torch import nn

from privateset.models.encoders.onednn import on_onednn

# Each result is a JSON object.
Results = Iterator[dict[str, Any]]

# A product of square matrices of this side shows about the most operations per second that the device can do.
PRODUCT_SIDE = 1536
PRODUCT_FLOPS = 2 * PRODUCT_SIDE**3
PRODUCTS_TIMED = 10

# A process starts with its parent's peak memory as its own, so a small one starts the command and measures it.
_LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[1:])
sys.stderr.write(f"\\n{time.perf_counter() - began}\\n{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}")
sys.exit(status)
"""


def significant(value: SupportsFloat, digits: int) -> float:
    return float(f"{float(value):.{digits}g}")


def _mean_seconds(step: Step, length: int) -> float:
    began = time.perf_counter()
    for _ in range(length):
        step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / length


def seconds(work: Mapping[str, Step], rounds: int, length: int = 1, warm: bool = True) -> dict[str, float]:
    """Each step's time, as the median over `rounds` of its mean over `length` calls.

    The steps take turns, so that all meet the same load. With `warm`, a round that is not counted goes first.
    """
    if warm:
        for step in work.values():
            _mean_seconds(step, length)
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, step in work.items():
            times[name].append(_mean_seconds(step, length))
    return {name: significant(statistics.median(values), 3) for name, values in times.items()}


def matrix_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """The operations per second of the quickest large product, by torch's usual library or by oneDNN."""
    layer = nn.Linear(PRODUCT_SIDE, PRODUCT_SIDE, device=device, dtype=dtype)
    square = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, device=device, dtype=dtype)
    with torch.no_grad():
        times = [_mean_seconds(lambda: layer(square), 1) for _ in range(PRODUCTS_TIMED)]
        with on_onednn(device):
            times += [_mean_seconds(lambda: layer(square), 1) for _ in range(PRODUCTS_TIMED)]
    return PRODUCT_FLOPS / min(times)


@dataclass(frozen=True)
class Process:
    """A process that has ended, with its time, its peak memory and what it wrote."""

    seconds: float
    megabytes: int
    stdout: str
    stderr: str


def run_python(
    arguments: Sequence[object], cwd: str | Path | None = None, env: Mapping[str, str] | None = None
) -> Process:
    """Run a new interpreter with `env` added to its environment. The unit of its memory is Linux's."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"python {' '.join(map(str, arguments))} failed:\n{done.stderr}")
    stderr, taken, kilobytes = done.stderr.rsplit("\n", 2)
    return Process(significant(float(taken), 3), int(kilobytes) * 1024 // 10**6, done.stdout, stderr)
