"""How reading time, a step's time and peak memory grow with the records. Each measurement is a process of its own."""

import argparse
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from privateset.jobs import distill as distillation
from privateset.privacy.door import PrivateData

STEPS = 60


def peak_megabytes() -> float:
    """Linux only. Unlike `getrusage`, this does not inherit the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(path: str) -> dict[str, float]:
    """A whole `distill`, with clocks on its reader and its door."""
    imported, marks, times = peak_megabytes(), list[float](), dict[str, float]()
    release = PrivateData.release

    def timed_read(*arguments: object) -> object:
        began = time.perf_counter()
        records = read(*arguments)  # type: ignore[arg-type]
        times.update(read_seconds=time.perf_counter() - began, data_mb=records.x.numel() / 1e6)
        return records

    def timed_release(*arguments: object) -> object:
        marks.append(time.perf_counter())
        return release(*arguments)  # type: ignore[arg-type]

    with patch.object(distillation, "read_any", timed_read), patch.object(PrivateData, "release", timed_release):
        privateset.distill(path, 10, steps=STEPS, progress=False)
    step = 1000 * statistics.median(np.diff(marks[-STEPS:]))
    beyond = peak_megabytes() - imported - times["data_mb"]
    found = times | {"step_ms": step, "peak_mb_beyond_imports_and_data": beyond}
    return {name: round(float(value), 1) for name, value in found.items()}


def write(container: str, copies: int, folder: Path) -> Path:
    """MNIST's training set, `copies` times over."""
    mnist = read("mnist", ReadOptions())
    x, y = mnist.x[:, 0].numpy(), mnist.y.numpy()
    if container == "npz":
        np.savez(folder / "data.npz", x=np.tile(x, (copies, 1, 1)), y=np.tile(y, copies))
        return folder / "data.npz"
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        (folder / str(label)).mkdir(exist_ok=True)
        for copy in range(copies):
            (folder / str(label) / f"{index}-{copy}.png").write_bytes(png.getvalue())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containers", nargs="+", choices=("npz", "png"), default=["npz", "png"])
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10], help="multiples of 60,000 records")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    for container in args.containers:
        for copies in args.copies:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, "--measure", str(write(container, copies, Path(folder)))]
                found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            print(json.dumps({"container": container, "records": 60_000 * copies} | found), flush=True)


if __name__ == "__main__":
    main()
