"""Edit real releases as a sender could, with their hashes brought up to date, and open them with every command.

Each must give a result or a refusal, with no traceback, within a cap on time and memory. It runs on Linux.

Usage: python scripts/fuzz_releases.py [--cases 1000] [--seed 0] [--with-models]
"""

import argparse
import contextlib
import hashlib
import importlib
import io
import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fuzz import FIXTURES, VALUES, change_bytes, places
from safetensors import numpy as safetensors

from privateset.cli.main import main as privateset
from privateset.privacy.statement import Statement

RELEASES = sorted(path.parent for path in FIXTURES.glob("*/privacy.json"))
CPU_SECONDS = 30
MEMORY_BYTES = 2**31
# The exit statuses of a case's process.
OPENED, REFUSED, FAILED = 0, 2, 3
# Values that are of a plausible type, and so get past more of the checks.
PLAUSIBLE: list[Any] = [
    *(2, 3, 0.1, 0.5, 1e-9, 4000, 10**5, False, "0", "0.0.1", "../x", "/etc", "a/b", "publish", "keywords", "combine"),
    *("continual", "distill", "pretrained", "paper", "probe", "mlp", "convnet-99999", "laplace", "renyi_filter"),
    *([1], [3, 1000, 1000], [[]], [{}], ["x"], {"x": ["a", "b"]}),
]
_SLOW_IMPORTS = (
    *("privateset.review.page", "privateset.jobs.synthesise", "privateset.releases.export", "dp_accounting"),
    *("privateset.releases.combination", "privateset.rendering.pictures", "pyarrow.parquet"),
)


def _change_json(path: Path, chance: random.Random) -> None:
    value = json.loads(path.read_bytes())
    for _ in range(chance.choice([1, 1, 2, 3])):
        owner, key = chance.choice(list(places(value)))
        old = owner[key]
        way = chance.random()
        if way < 0.2:
            del owner[key]
        elif way < 0.35 and isinstance(old, list | str):
            owner[key] = old * chance.choice([2, 50, 1000])
        elif way < 0.5 and type(old) in (int, float) and abs(old) < 1e100:
            owner[key] = type(old)(old * chance.choice([1e-6, 0.1, 0.5, 2, 10, 1e4]))
        else:
            owner[key] = json.loads(json.dumps(chance.choice([*VALUES, *PLAUSIBLE])))
    path.write_text(json.dumps(value))


def _changed_array(old: Any, chance: random.Random) -> Any:
    axis = chance.randrange(max(1, old.ndim))
    with np.errstate(all="ignore"):
        ways = [
            lambda: old[None],
            lambda: old.ravel(),
            lambda: old.astype(chance.choice(["U9", "f2", "f8", ">f4", "i8", "u1", "?", "c8"])),
            lambda: old.take(range(chance.choice([0, 1])), axis),
            lambda: old.repeat(chance.choice([2, 30]), axis),
            lambda: old * chance.choice([0, -1, 1000, 1e30, np.nan]),
            lambda: np.broadcast_to(old.ravel()[0], (*old.shape[:1], 3000, 3000)[:3]),
        ]
        try:
            return np.array(chance.choice(ways)(), order="C")
        except (TypeError, ValueError, IndexError):  # Not every change suits every array.
            return np.zeros(())


def _change_arrays(path: Path, chance: random.Random) -> None:
    is_npz = path.suffix == ".npz"
    arrays = dict(np.load(path)) if is_npz else safetensors.load_file(path)
    name = chance.choice(sorted(arrays))
    old = arrays.pop(name)
    if chance.random() < 0.9:
        arrays[chance.choice([name] * 9 + [f"{name}x"])] = _changed_array(old, chance)
    if is_npz:
        np.savez_compressed(path, **arrays)
    else:
        safetensors.save_file({key: value for key, value in arrays.items() if value.dtype.str[:2] in "<f<i"}, path)


def _change(release: Path, chance: random.Random) -> None:
    files = sorted(release.iterdir())
    path = chance.choices(files, [6 if file.suffix == ".json" else 1 + (file.suffix == ".npz") for file in files])[0]
    way = chance.random()
    if way < 0.03:
        path.unlink()
        chance.choice([os.mkfifo, os.mkdir, lambda link: link.symlink_to(link.name)])(path)
    elif way < 0.1 or path.suffix not in (".json", ".npz", ".safetensors"):
        path.write_bytes(change_bytes(path.read_bytes(), chance))
    elif path.suffix == ".json":
        _change_json(path, chance)
    else:
        _change_arrays(path, chance)


def _reseal(release: Path) -> None:
    """Make the README and the hashes agree with the changes, as far as the manifest still allows."""
    manifest, readme = release / "privacy.json", release / "README.md"
    if not manifest.is_file():
        return
    with contextlib.suppress(Exception):
        if readme.is_file():
            guarantee = "\n\n".join(Statement.from_json(json.loads(manifest.read_bytes())).in_words())
            readme.write_text(f"# A release\n\n## The guarantee\n\n{guarantee}\n", encoding="utf-8")
    with contextlib.suppress(Exception):
        value = json.loads(manifest.read_bytes())
        for name in value["files"]:
            if (release / name).is_file() and "/" not in name:
                value["files"][name] = hashlib.sha256((release / name).read_bytes()).hexdigest()
        manifest.write_text(json.dumps(value))


def _test_data(original: Path, folder: Path) -> Path:
    """A few invented records that the unchanged release could be scored on."""
    public = json.loads((original / "privacy.json").read_bytes())["public"]
    if "labels" in public:
        rows = [
            {"text": f"note {row}"} | {name: values[row % len(values)] for name, values in public["labels"].items()}
            for row in range(12)
        ]
        (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / "test.jsonl"
    classes = np.array(public["classes"])
    y = np.arange(12) % len(classes)
    multi_label = json.loads((original / "recipe.json").read_bytes()).get("multi_label")
    x = np.random.default_rng(0).integers(0, 255, (12, *public["shape"]), np.uint8)
    np.savez(folder / "test.npz", x=x, y=np.eye(len(classes))[y] if multi_label else classes[y])
    return folder / "test.npz"


def _commands(release: Path, original: Path, with_models: bool) -> Iterator[list[object]]:
    folder = release.parent
    yield ["export", release, "--to", "csv", "--out", folder / "samples.csv"]
    yield ["export", release, "--to", "parquet", "--out", folder / "parquet"]
    yield ["combine", release, FIXTURES / "pretrained-release-1", "--out", folder / "both"]
    yield ["report", release, "--out", folder / "page.html"]
    public = json.loads((original / "privacy.json").read_bytes())["public"]
    is_model = (original / "model.safetensors").exists()
    if with_models or (is_model and "models" not in public):
        arch = [] if is_model else ["--arch", "tfidf,probe"] if "labels" in public else []
        encoder = [] if is_model or "labels" in public else ["--encoder", "timm/resnet18.a1_in1k", "--encoder-size", 16]
        yield ["evaluate", release, "--test", _test_data(original, folder), *arch, *encoder]
    if with_models and "shape" in public:
        yield ["synthesise", release, "--spc", 1, "--steps", 1, "--out", folder / "more"]


def _status(command: list[object], allowed: tuple[int, ...]) -> int:
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = privateset(list(map(str, command)))
    if status not in allowed or "This command needs more memory" in output.getvalue():
        raise AssertionError(f"{command[0]} gave status {status}: {output.getvalue()[-600:]}")
    return status


def _limit_resources() -> None:
    size = int(re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY_BYTES, size + MEMORY_BYTES))

    signal.alarm(10 * CPU_SECONDS)  # Waiting on a pipe takes no processor time.


def _open(release: Path, original: Path, with_models: bool) -> int:
    _limit_resources()
    if _status(["verify", release], (0, 1, 2)):
        _status(["export", release, "--to", "csv", "--out", release.parent / "samples.csv"], (0, 2))
        return REFUSED
    for command in _commands(release, original, with_models):
        _status(command, (0, 1, 2))
    return OPENED


def run_case(case: int, with_models: bool) -> int:
    """The exit status of a process that opens one edited release. The same `case` always gives the same edits."""
    chance = random.Random(f"release {case}")
    original = chance.choice(RELEASES)
    with tempfile.TemporaryDirectory() as folder:
        release = Path(shutil.copytree(original, Path(folder) / "release"))
        _change(release, chance)
        _reseal(release)
        if not (child := os.fork()):
            status = FAILED
            try:
                status = _open(release, original, with_models)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="default: 1000")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    parser.add_argument("--with-models", action="store_true", help="also run the commands that load public models")
    args = parser.parse_args()
    torch.set_num_threads(1)
    slow_imports = [*_SLOW_IMPORTS, *(("timm", "transformers.models.bert.modeling_bert") if args.with_models else ())]
    for name in slow_imports:
        importlib.import_module(name)
    _status(["verify", RELEASES[0]], (0,))
    outcomes: Counter[str] = Counter()
    for case in range(args.seed, args.seed + args.cases):
        status = run_case(case, args.with_models)
        outcome = {OPENED: "opened", REFUSED: "refused"}.get(status, "failed")
        outcomes[outcome] += 1
        if outcome == "failed":
            print(f"Case {case} failed with status {status}.", flush=True)
    print(json.dumps(outcomes))
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
