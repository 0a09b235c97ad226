"""How fast images are read, and how time and memory grow with their number. Each run is a process of its own.

With `--beside FOLDER`, a checkout of another version reads the same files in turn. It needs Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

STEPS, DISTINCT = 20, 500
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


def write(folder: Path, count: int, side: int, kind: str, mode: str) -> None:
    """Invented images with detail at every scale, in four classes. Drawing takes long, so most are shifted repeats."""
    random, images = np.random.default_rng(0), []
    for _ in range(DISTINCT):
        levels = (Image.fromarray(random.integers(0, 256, (2**n, 2**n, 3), np.uint8)) for n in range(1, 8))
        x = np.average([level.resize((side, side)) for level in levels], 0, 0.6 ** np.arange(7))
        images.append(x.astype(np.uint8))
    for index in range(count):
        (folder / str(index % 4)).mkdir(exist_ok=True)
        shift = divmod(index // DISTINCT, side)
        shifted = np.roll(images[index % DISTINCT], shift, axis=(0, 1))
        Image.fromarray(shifted).convert(mode).save(folder / str(index % 4) / f"{index}.{kind}")


def seconds_to_inspect(checkout: Path, folder: Path, flags: list[str]) -> float:
    command, environment = [sys.executable, "-c", _INSPECT, str(folder), *flags], os.environ | {"PYTHONPATH": ""}
    return float(subprocess.run(command, check=True, capture_output=True, cwd=checkout, env=environment).stdout)


def reading(beside: Path | None, runs: int) -> None:
    cases: list[tuple[str, str, int, int, list[str]]]
    cases = [("jpeg", "RGB", 224, 4000, []), ("png", "RGB", 224, 4000, []), ("png", "L", 28, 30_000, [])]
    cases += [("jpeg", "RGB", 224, 4000, ["--size", "112", "--channels", "1"])]
    for kind, mode, side, count, flags in cases:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), count, side, kind, mode)
            checkouts = [ROOT, *filter(None, [beside])]
            times = [[seconds_to_inspect(checkout, Path(folder), flags) for checkout in checkouts] for _ in range(runs)]
        found = dict(zip(("seconds", "seconds_beside"), np.median(times, 0).round(2), strict=False))
        print(json.dumps({"files": f"{count} {kind} {mode} {side}", "flags": " ".join(flags)} | found), flush=True)


def measure(path: str) -> dict[str, float]:
    """`inspect`, and then a `distill` of a few steps."""
    import privateset

    anonymous, marks, done = [0], [time.perf_counter()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            anonymous.append(int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]))

    threading.Thread(target=watch, daemon=True).start()
    privateset.inspect(path)
    marks.append(time.perf_counter())
    privateset.distill(path, 10, delta=1e-7, spc=1, steps=STEPS, batch_size=32, progress=False)
    done.set()
    inspect, distill = np.diff([*marks, time.perf_counter()]).round(1)
    return {"inspect_seconds": inspect, "distill_seconds": distill, "anonymous_mb": round(max(anonymous) * 1024 / 1e6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("reading", "growth", "measure"))
    parser.add_argument("--beside", type=Path, metavar="FOLDER")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--records", type=int, nargs="+", default=[20_000, 200_000])
    args = parser.parse_args()
    if args.what == "reading":
        reading(args.beside, args.runs)
    elif args.what == "measure":
        print(json.dumps(measure(".")))
    for count in args.records * (args.what == "growth"):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), count, 224, "jpeg", "L")
            command = [sys.executable, str(Path(__file__).resolve()), "measure"]
            found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=folder).stdout)
        print(json.dumps({"records": count} | found), flush=True)


if __name__ == "__main__":
    main()
