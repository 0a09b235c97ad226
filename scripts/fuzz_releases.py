"""Edit real releases as a sender could, with their hashes brought up to date, and open them with every command.

Each command must give a result or a refusal, with no traceback, within a cap on time and memory. It runs on Linux.

Usage: python scripts/fuzz_releases.py [--cases 1000] [--seed 0] [--with-models]
"""

import argparse
import contextlib
import gc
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
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fuzz import FIXTURES, VALUES, change_bytes, places
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from privateset import InputError
from privateset.cli.main import main as privateset
from privateset.releases.release import MANIFEST, README, Manifest
from privateset.releases.verification import StoredRelease, read_verified

RELEASES = sorted(path.parent for path in FIXTURES.glob(f"*/{MANIFEST}"))
# What one case may take, for all its commands together.
CPU_SECONDS = 30
MEMORY_BYTES = 2**31
TEST_RECORDS = 12

# The exit statuses of a case's process.
OPENED = 0
REFUSED = 2
FAILED = 3

# Values of a plausible type get past more of the checks than those of `VALUES`.
PLAUSIBLE_NUMBERS = [2, 3, 0.1, 0.5, 1e-9, 4000, 10**5, False]
PLAUSIBLE_PATHS = ["0", "0.0.1", "../x", "/etc", "a/b"]
PLAUSIBLE_METHODS = ["publish", "keywords", "combine", "continual", "distill"]
PLAUSIBLE_SETTINGS = ["pretrained", "paper", "probe", "mlp", "convnet-99999", "laplace", "renyi_filter"]
PLAUSIBLE_CONTAINERS = [[1], [3, 1000, 1000], [[]], [{}], ["x"], {"x": ["a", "b"]}]
REPLACEMENTS = [
    *VALUES,
    *PLAUSIBLE_NUMBERS,
    *PLAUSIBLE_PATHS,
    *PLAUSIBLE_METHODS,
    *PLAUSIBLE_SETTINGS,
    *PLAUSIBLE_CONTAINERS,
]

# These are imported before the first fork, so that no case spends its time on them.
SLOW_IMPORTS = [
    "privateset.review.page",
    "privateset.jobs.synthesise",
    "privateset.releases.export",
    "privateset.releases.combination",
    "privateset.rendering.pictures",
    "dp_accounting",
    "pyarrow.parquet",
]
MODEL_IMPORTS = ["timm", "transformers.models.bert.modeling_bert"]

# An edited array may be of any type.
Array = NDArray[Any]


def _edit_release(release: Path, chance: random.Random) -> None:
    """Change one file of the release. The JSON files are the likeliest, since they have the most to get wrong."""
    files = sorted(release.iterdir())
    weight_by_suffix = {".json": 6, ".npz": 2}
    [path] = chance.choices(files, [weight_by_suffix.get(file.suffix, 1) for file in files])
    draw = chance.random()
    if draw < 0.03:
        path.unlink()
        make_special_file = chance.choice([os.mkfifo, os.mkdir, _link_to_itself])
        make_special_file(path)
    elif draw < 0.1 or path.suffix not in (".json", ".npz", ".safetensors"):
        path.write_bytes(change_bytes(path.read_bytes(), chance))
    elif path.suffix == ".json":
        _edit_json(path, chance)
    else:
        _edit_arrays(path, chance)


def _link_to_itself(path: Path) -> None:
    path.symlink_to(path.name)


def _edit_json(path: Path, chance: random.Random) -> None:
    """Delete, lengthen, scale or replace up to three values."""
    content = json.loads(path.read_bytes())
    for _ in range(chance.choice([1, 1, 2, 3])):
        container, key = chance.choice(list(places(content)))
        value = container[key]
        draw = chance.random()
        if draw < 0.2:
            del container[key]
        elif draw < 0.35 and isinstance(value, list | str):
            container[key] = value * chance.choice([2, 50, 1000])
        elif draw < 0.5 and type(value) in (int, float) and abs(value) < 1e100:
            container[key] = type(value)(value * chance.choice([1e-6, 0.1, 0.5, 2, 10, 1e4]))
        else:
            # A later edit may change the replacement, so it is a copy.
            container[key] = json.loads(json.dumps(chance.choice(REPLACEMENTS)))
    path.write_text(json.dumps(content))


def _edit_arrays(path: Path, chance: random.Random) -> None:
    """Change one array, and sometimes rename or delete it."""
    is_npz = path.suffix == ".npz"
    arrays = dict(np.load(path)) if is_npz else safetensors.load_file(path)
    name = chance.choice(sorted(arrays))
    array = arrays.pop(name)
    if chance.random() < 0.9:
        edited = _edited_array(array, chance)
        is_renamed = chance.randrange(10) == 9
        arrays[f"{name}x" if is_renamed else name] = edited
    if is_npz:
        np.savez_compressed(path, **arrays)
    else:
        storable = {key: value for key, value in arrays.items() if value.dtype.str.startswith(("<f", "<i"))}
        safetensors.save_file(storable, path)


def _edited_array(array: Array, chance: random.Random) -> Array:
    axis = chance.randrange(max(1, array.ndim))
    edits: list[Callable[[], Array]] = [
        lambda: array[None],
        lambda: array.ravel(),
        lambda: array.astype(chance.choice(["U9", "f2", "f8", ">f4", "i8", "u1", "?", "c8"])),
        lambda: array.take(range(chance.choice([0, 1])), axis),
        lambda: array.repeat(chance.choice([2, 30]), axis),
        lambda: array * chance.choice([0, -1, 1000, 1e30, np.nan]),
        lambda: np.broadcast_to(array.ravel()[0], (min(array.size, 20), 3000, 3000)),
    ]
    edit = chance.choice(edits)
    try:
        with np.errstate(all="ignore"):
            return np.array(edit(), order="C")
    except (TypeError, ValueError, IndexError):  # Not every edit suits every array.
        return np.zeros(())


def _reseal(release: Path) -> None:
    """Make the README and the hashes agree with the edits. A manifest that is refused is left as it is."""
    try:
        manifest = Manifest.read(release)
    except InputError:
        return
    if (release / README).is_file():
        guarantee = "\n\n".join(manifest.statement.in_words())
        (release / README).write_text(f"# A release\n\n## The guarantee\n\n{guarantee}\n", encoding="utf-8")
    content = json.loads((release / MANIFEST).read_bytes())
    for name in manifest.files:
        if os.path.isfile(release / name):  # noqa: PTH113 (`Path.is_file` raises for a name that is too long)
            content["files"][name] = hashlib.sha256((release / name).read_bytes()).hexdigest()
    (release / MANIFEST).write_text(json.dumps(content))


def _write_test_data(original: StoredRelease, folder: Path) -> Path:
    """Write a few invented records that the unedited release could be scored on."""
    public = original.manifest.public
    if original.spec.is_text:
        lines = []
        for row in range(TEST_RECORDS):
            labels = {column: values[row % len(values)] for column, values in public.labels.items()}
            lines.append(json.dumps({"text": f"note {row}", **labels}) + "\n")
        (folder / "test.jsonl").write_text("".join(lines))
        return folder / "test.jsonl"

    classes = np.array(public.classes)
    class_numbers = np.arange(TEST_RECORDS) % len(classes)
    y = np.eye(len(classes))[class_numbers] if original.spec.multi_label else classes[class_numbers]
    x = np.random.default_rng(0).integers(0, 255, (TEST_RECORDS, *public.shape), np.uint8)
    np.savez(folder / "test.npz", x=x, y=y)
    return folder / "test.npz"


def _evaluation_flags(original: StoredRelease) -> list[object]:
    """The flags that make `evaluate` quick."""
    if original.spec.traits.releases_model:
        return []
    if original.spec.is_text:
        return ["--arch", "tfidf,probe"]
    return ["--encoder", "timm/resnet18.a1_in1k", "--encoder-size", 16]


def _commands(release: Path, original: StoredRelease, with_models: bool) -> Iterator[list[object]]:
    """Yield the commands for an edited release that has passed `verify`."""
    folder = release.parent
    yield ["export", release, "--to", "csv", "--out", folder / "samples.csv"]
    yield ["export", release, "--to", "parquet", "--out", folder / "parquet"]
    yield ["combine", release, FIXTURES / "pretrained-release-1", "--out", folder / "both"]
    yield ["report", release, "--out", folder / "page.html"]
    scores_without_public_models = original.spec.traits.releases_model and not original.manifest.public.models
    if with_models or scores_without_public_models:
        yield ["evaluate", release, "--test", _write_test_data(original, folder), *_evaluation_flags(original)]
    if with_models and not original.spec.is_text:
        yield ["synthesise", release, "--spc", 1, "--steps", 1, "--out", folder / "more"]


def _run_command(command: list[object], allowed_statuses: tuple[int, ...]) -> int:
    """Return the command's exit status. Raises `AssertionError` if that is not allowed, or if it ran out of memory."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = privateset([str(argument) for argument in command])
    if status not in allowed_statuses or "This command needs more memory" in output.getvalue():
        raise AssertionError(f"{command[0]} gave status {status}: {output.getvalue()[-600:]}")
    return status


def _limit_resources() -> None:
    [kilobytes_in_use] = re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())
    max_bytes = int(kilobytes_in_use) * 1024 + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    signal.alarm(10 * CPU_SECONDS)  # Waiting on a pipe takes no processor time.


def _open_with_every_command(release: Path, original: StoredRelease, with_models: bool) -> int:
    if _run_command(["verify", release], (0, 1, 2)) != 0:
        _run_command(["export", release, "--to", "csv", "--out", release.parent / "samples.csv"], (0, 2))
        return REFUSED
    for command in _commands(release, original, with_models):
        _run_command(command, (0, 1, 2))
    return OPENED


def _open_in_child(release: Path, original: StoredRelease, with_models: bool) -> int:
    """Open the release in a forked process that has limits of its own, and return that process's exit status."""
    child = os.fork()
    if child:
        _, wait_status = os.waitpid(child, 0)
        return os.waitstatus_to_exitcode(wait_status)

    status = FAILED
    try:
        _limit_resources()
        status = _open_with_every_command(release, original, with_models)
    except BaseException:
        traceback.print_exc()
    finally:
        # The child must not run the parent's clean-up, or go on to the next case.
        os._exit(status)


def run_case(case: int, originals: list[StoredRelease], with_models: bool) -> int:
    """Edit one of the releases, open it, and return the exit status. The same `case` always gives the same edits."""
    chance = random.Random(f"release {case}")
    original = chance.choice(originals)
    with tempfile.TemporaryDirectory() as folder:
        release = Path(folder) / "release"
        shutil.copytree(original.manifest.folder, release)
        _edit_release(release, chance)
        _reseal(release)
        return _open_in_child(release, original, with_models)


def _warm_up(original: StoredRelease) -> None:
    """Open an unedited release, so that no case has to load the fonts, the templates and the later imports."""
    with tempfile.TemporaryDirectory() as folder:
        release = shutil.copytree(original.manifest.folder, Path(folder) / "release")
        _open_with_every_command(release, original, with_models=False)
    gc.freeze()  # A collection in a child would otherwise copy every page of the libraries' objects.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="default: 1000")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    parser.add_argument("--with-models", action="store_true", help="also run the commands that load public models")
    args = parser.parse_args()

    torch.set_num_threads(1)
    names = SLOW_IMPORTS + MODEL_IMPORTS if args.with_models else SLOW_IMPORTS
    for name in names:
        importlib.import_module(name)
    # This also fills the accountant's caches, which every child then inherits.
    originals = [read_verified(folder) for folder in RELEASES]
    _warm_up(read_verified(FIXTURES / "pretrained-release-1"))

    outcomes: Counter[str] = Counter()
    for case in range(args.seed, args.seed + args.cases):
        status = run_case(case, originals, args.with_models)
        if status == OPENED:
            outcomes["opened"] += 1
        elif status == REFUSED:
            outcomes["refused"] += 1
        else:
            outcomes["failed"] += 1
            print(f"Case {case} failed with status {status}.", flush=True)
    print(json.dumps(outcomes))
    return 1 if outcomes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
