"""How fast images are read, and how time and memory grow with their number. Each run is a process of its own.

With `--beside FOLDER`, a checkout of another version reads the same files in turn. It needs Linux.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

STEPS = 20
DISTINCT = 500  # So many images are drawn. That takes long, so the others are shifted repeats of them.
CLASSES = 4
ROOT = Path(__file__).parents[1]
# The command line is the same in every version. Importing is left out of the time.
_INSPECT = """
import contextlib, io, sys, time
from privateset.cli.main import main
with contextlib.redirect_stdout(io.StringIO()):
    main(["inspect", sys.argv[1] + "/missing"])
    began = time.perf_counter()
    assert main(["inspect", *sys.argv[1:], "--json"]) == 0
print(time.perf_counter() - began)
"""


@dataclass(frozen=True)
class ReadingCase:
    """Square images to write and to read. `kind` is their files' ending, and `mode` is Pillow's."""

    kind: str
    mode: str
    side: int
    count: int
    flags: tuple[str, ...] = ()


READING_CASES = (
    ReadingCase("jpeg", "RGB", 224, 4000),
    ReadingCase("png", "RGB", 224, 4000),
    ReadingCase("png", "L", 28, 30_000),
    ReadingCase("jpeg", "RGB", 224, 4000, ("--size", "112", "--channels", "1")),
)


def _invented_image(side: int, random: np.random.Generator) -> NDArray[np.uint8]:
    """Colour noise with detail at every scale."""
    levels = []
    for level in range(1, 8):
        noise = random.integers(0, 256, (2**level, 2**level, 3), np.uint8)
        levels.append(np.asarray(Image.fromarray(noise).resize((side, side))))
    return np.average(levels, axis=0, weights=0.6 ** np.arange(len(levels))).astype(np.uint8)


def write(folder: Path, count: int, side: int, kind: str, mode: str) -> None:
    """Write invented images, with a folder for each class."""
    random = np.random.default_rng(0)
    images = [_invented_image(side, random) for _ in range(DISTINCT)]
    for index in range(count):
        class_folder = folder / str(index % CLASSES)
        class_folder.mkdir(exist_ok=True)
        shift = divmod(index // DISTINCT, side)
        shifted = np.roll(images[index % DISTINCT], shift, axis=(0, 1))
        Image.fromarray(shifted).convert(mode).save(class_folder / f"{index}.{kind}")


def _seconds_to_inspect(checkout: Path, folder: Path, flags: tuple[str, ...]) -> float:
    command = [sys.executable, "-c", _INSPECT, str(folder), *flags]
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, check=True, capture_output=True, cwd=checkout, env=environment)
    return float(done.stdout)


def reading(beside: Path | None, runs: int) -> None:
    """Print the median time of `inspect` for each case."""
    checkouts = {"seconds": ROOT}
    if beside is not None:
        checkouts["seconds_beside"] = beside
    for case in READING_CASES:
        times: dict[str, list[float]] = {name: [] for name in checkouts}
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), case.count, case.side, case.kind, case.mode)
            for _ in range(runs):
                for name, checkout in checkouts.items():
                    times[name].append(_seconds_to_inspect(checkout, Path(folder), case.flags))
        medians = {name: round(statistics.median(seconds), 2) for name, seconds in times.items()}
        files = f"{case.count} {case.kind} {case.mode} {case.side}"
        print(json.dumps({"files": files, "flags": " ".join(case.flags), **medians}), flush=True)


def _anonymous_kilobytes() -> int:
    """The memory that this process holds, apart from files that are mapped into it."""
    [kilobytes] = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes)


def measure(path: str) -> dict[str, float]:
    """Time `inspect` and then a `distill` of a few steps, and find their peak memory."""
    import privateset

    kilobytes = [0]
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(0.02):
            kilobytes.append(_anonymous_kilobytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    privateset.inspect(path)
    inspected = time.perf_counter()
    privateset.distill(path, 10, delta=1e-7, spc=1, steps=STEPS, batch_size=32, progress=False)
    distilled = time.perf_counter()
    is_done.set()
    return {
        "inspect_seconds": round(inspected - began, 1),
        "distill_seconds": round(distilled - inspected, 1),
        "anonymous_mb": round(max(kilobytes) * 1024 / 1e6),
    }


def growth(counts: list[int]) -> None:
    """Print the figures of `measure` for each number of records."""
    command = [sys.executable, str(Path(__file__).resolve()), "measure"]
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), count, 224, "jpeg", "L")
            done = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=folder)
        print(json.dumps({"records": count, **json.loads(done.stdout)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("reading", "growth", "measure"))
    parser.add_argument("--beside", type=Path, metavar="FOLDER")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--records", type=int, nargs="+", default=[20_000, 200_000])
    args = parser.parse_args()
    if args.what == "reading":
        reading(args.beside, args.runs)
    elif args.what == "growth":
        growth(args.records)
    else:
        print(json.dumps(measure(".")))


if __name__ == "__main__":
    main()
