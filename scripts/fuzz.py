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
# What is put into a file's bytes, and what takes the place of a JSON value.
PIECES = [b'"', b'""', b",", b"\t", b";", b"\n", b"\r", b"\0", b"\xff", b"\xef\xbb\xbf", b"sep=,\n", b"[" * 5000]
NUMBERS = [-1, 0, 1, 1e-300, 1e300, 10**7, 10**9, 10**400, float("nan")]
VALUES: list[Any] = [None, True, *NUMBERS, "", "x", "\ud800", [], {}]
SLOW = 20.0  # In seconds. A case that takes longer has failed.

# From an empty folder, to the file to damage and the command that reads it.
Target = Callable[[Path], tuple[Path, list[object]]]


def _images(folder: Path) -> Path:
    x = np.random.default_rng(0).integers(0, 255, (60, 16, 16), np.uint8)
    np.savez(folder / "data.npz", x=x, y=np.arange(len(x)) % 3)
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


def _statement(folder: Path) -> tuple[Path, list[object]]:
    release = shutil.copytree(FIXTURES / "release-1", folder / "out")
    return release / "privacy.json", ["verify", release]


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
    "privacy.json": _statement,
    "ledger": _ledger,
    "journal": _stopped("journal.json"),
    "checkpoint": _stopped("checkpoint.npz"),
}


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key or index of everything inside a JSON value."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = list(range(len(value)))
    else:
        return
    for key in keys:
        yield value, key
        yield from places(value[key])


def _change_json(content: bytes, chance: random.Random) -> bytes:
    """Replace, repeat, rename or delete one value."""
    document = json.loads(content)
    container, key = chance.choice(list(places(document)))
    old = container.pop(key)
    draw = chance.random()
    if isinstance(container, list):
        if draw < 0.5:
            container.insert(key, chance.choice(VALUES))
        elif draw < 0.8:
            container[key:key] = [old, old]
    elif draw < 0.7:
        container[key] = chance.choice(VALUES)
    elif draw < 0.85:
        container[f"{key}x"] = old
    return json.dumps(document).encode()


def _change_arrays(content: bytes, chance: random.Random) -> bytes:
    """Delete or rename one array of an `.npz` file, or give it another shape or type."""
    arrays = dict(np.load(io.BytesIO(content)))
    name = chance.choice(sorted(arrays))
    old = arrays.pop(name)
    replacements = [{}, {f"{name}x": old}, {name: old[None]}, {name: old.astype(str)}, {name: old.ravel()[:0]}]
    arrays |= chance.choice(replacements)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def change_bytes(content: bytes, chance: random.Random) -> bytes:
    """Insert, replace or delete bytes in up to three places."""
    for _ in range(chance.randint(1, 3)):
        position = int(len(content) * chance.random() ** 2)  # The square favours the start, where the headers are.
        insertion = (chance.choice(PIECES), 0)
        replacement = (chance.randbytes(1), 1)
        deletion = (b"", chance.choice([1, 9999]))
        added, removed_count = chance.choice([insertion, replacement, deletion])
        content = content[:position] + added + content[position + removed_count :]
    return content


def _damage(path: Path, chance: random.Random) -> None:
    """Change a file, usually in a way that leaves its format readable."""
    change = change_bytes
    if chance.random() < 0.75:
        change = {".json": _change_json, ".npz": _change_arrays}.get(path.suffix, change_bytes)
    path.write_bytes(change(path.read_bytes(), chance))


def _is_answer(command: object, status: int, printed: str) -> bool:
    """Whether a command ended in a result or a refusal. Failing a release is a result of `verify`."""
    if status == 1:
        return command == "verify"
    if status == 2:
        return "Error: " in printed
    return status == 0


def failure(name: str, case: int, slow: float = SLOW) -> str | None:
    """What went wrong with one damaged file, if anything. The same `case` always gives the same file."""
    output = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        path, command = TARGETS[name](Path(folder))
        _damage(path, random.Random(f"{name} {case}"))
        began = time.perf_counter()
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                status = privateset([str(argument) for argument in command])
        except Exception:
            return traceback.format_exc()
    seconds = time.perf_counter() - began
    if seconds > slow:
        return f"It took {seconds:.0f} seconds."
    if not _is_answer(command[0], status, output.getvalue()):
        return f"Exit status {status}: {output.getvalue()[-600:]}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--cases", type=int, default=1000, help="for each target (default: 1000)")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    args = parser.parse_args()

    failures = 0
    for name in args.targets or TARGETS:
        for case in range(args.seed, args.seed + args.cases):
            description = failure(name, case)
            if description:
                failures += 1
                print(f"{name}, case {case}: {description}", flush=True)
        print(f"{name}: {args.cases:,} cases done; {failures} failures so far", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
