"""Feed damaged files to the parsers that this project wrote. Each must give a result or a refusal, and quickly.

Usage: python scripts/fuzz.py [--cases 1000] [--seed 0] [TARGET ...]
"""

import argparse
import contextlib
import gzip
import io
import json
import random
import shutil
import struct
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from privateset.cli.main import main as privateset

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
PIECES = [b'"', b'""', b",", b"\t", b";", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"sep=,\n", b"[" * 5000]
VALUES: list[Any] = [
    None,
    True,
    -1,
    0,
    1,
    1e-300,
    1e300,
    10**7,
    10**9,
    10**400,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    {},
]
SLOW = 20.0

# From an empty folder, to the file to damage and the command that reads it.
Target = Callable[[Path], tuple[Path, list[object]]]


def _images(folder: Path) -> Path:
    np.savez(folder / "data.npz", x=np.random.default_rng(0).integers(0, 255, (60, 16, 16), "u1"), y=np.arange(60) % 3)
    return folder / "data.npz"


def _delimited(name: str, delimiter: str) -> Target:
    def target(folder: Path) -> tuple[Path, list[object]]:
        texts = ["plain", '"café, ""late"""', '"two\nlines"']
        rows = [["text", "label"], *([texts[n % 3], "ab"[n % 2]] for n in range(12))]
        (folder / name).write_text("".join(delimiter.join(row) + "\n" for row in rows), encoding="utf-8")
        return folder / name, ["inspect", folder / name, "--classes", "a,b"]

    return target


def _idx(kind: str, pack: Callable[[bytes], bytes]) -> Target:
    def target(folder: Path) -> tuple[Path, list[object]]:
        files = {
            "images": struct.pack(">4I", 0x803, 2, 8, 8) + bytes(range(128)),
            "labels": struct.pack(">2I", 0x801, 2) + b"\0\1",
        }
        for name, content in files.items():
            (folder / f"train-{name}-idx1-ubyte").write_bytes(pack(content))
        return folder / f"train-{kind}-idx1-ubyte", ["inspect", folder, "--classes", "0,1"]

    return target


def statement(folder: Path) -> tuple[Path, list[object]]:
    return shutil.copytree(FIXTURES / "release-1", folder / "out") / "privacy.json", ["verify", folder / "out"]


def _ledger(folder: Path) -> tuple[Path, list[object]]:
    ledger = Path(shutil.copy(FIXTURES / "ledger-1.json", folder))
    return ledger, ["count", _images(folder), "--eps", 0.1, "--ledger", ledger]


def _stopped(name: str) -> Target:
    def target(folder: Path) -> tuple[Path, list[object]]:
        path = shutil.copytree(FIXTURES / "stopped-1.unfinished", folder / "out.unfinished") / name
        flags = ["--eps", 2, "--spc", 2, "--steps", 10, "--out", folder / "out", "--resume"]
        return path, ["distill", _images(folder), *flags]

    return target


TARGETS: dict[str, Target] = {
    "csv": _delimited("data.csv", ","),
    "tsv": _delimited("data.tsv", "\t"),
    "idx-images": _idx("images", bytes),
    "idx-labels": _idx("labels", bytes),
    "idx-gzip": _idx("images", gzip.compress),
    "privacy.json": statement,
    "ledger": _ledger,
    "journal": _stopped("journal.json"),
    "checkpoint": _stopped("checkpoint.npz"),
}


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def _change_json(content: bytes, chance: random.Random) -> bytes:
    owner, key = chance.choice(list(places(value := json.loads(content))))
    old, way = owner.pop(key), chance.random()
    if isinstance(owner, list):
        owner[key:key] = [chance.choice(VALUES)] if way < 0.5 else [old, old] if way < 0.8 else []
    elif way < 0.85:
        owner |= {key: chance.choice(VALUES)} if way < 0.7 else {f"{key}x": old}
    return json.dumps(value).encode()


def _change_arrays(content: bytes, chance: random.Random) -> bytes:
    arrays = dict(np.load(io.BytesIO(content)))
    old = arrays.pop(name := chance.choice(sorted(arrays)))
    arrays |= chance.choice(
        [{}, {f"{name}x": old}, {name: old[None]}, {name: old.astype(str)}, {name: old.ravel()[:0]}]
    )
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def change_bytes(content: bytes, chance: random.Random) -> bytes:
    for _ in range(chance.randint(1, 3)):
        at = int(len(content) * chance.random() ** 2)  # Headers come first.
        new, skip = chance.choice(
            [(chance.choice(PIECES), 0), (chance.randbytes(1), 1), (b"", chance.choice([1, 9999]))]
        )
        content = content[:at] + new + content[at + skip :]
    return content


def failure(name: str, case: int, slow: float = SLOW) -> str | None:
    """What went wrong with one damaged file, if anything. The same `case` always gives the same file."""
    chance, output = random.Random(f"{name} {case}"), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        path, command = TARGETS[name](Path(folder))
        change = {".json": _change_json, ".npz": _change_arrays}.get(path.suffix, change_bytes)
        path.write_bytes((change if chance.random() < 0.75 else change_bytes)(path.read_bytes(), chance))
        began = time.perf_counter()
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                status = privateset(list(map(str, command)))
        except Exception:
            return traceback.format_exc()
    if (seconds := time.perf_counter() - began) > slow:
        return f"It took {seconds:.0f} seconds."
    answered = status == 0 or (status, name) == (1, "privacy.json") or (status == 2 and "Error: " in output.getvalue())
    return None if answered else f"Exit status {status}: {output.getvalue()[-600:]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--cases", type=int, default=1000, help="for each target (default: 1000)")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    args, failed = parser.parse_args(), 0
    for name in args.targets or TARGETS:
        for case in range(args.seed, args.seed + args.cases):
            if found := failure(name, case):
                failed += 1
                print(f"{name}, case {case}: {found}", flush=True)
        print(f"{name}: {args.cases:,} cases done; {failed} failures so far", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
