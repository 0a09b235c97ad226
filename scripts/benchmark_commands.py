"""Whole commands on Linux, each in a process of its own: beside the released commit, and as their input grows."""

import json
import random
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import numpy as np
import torch
from timing import Process, Results, run_python, seconds

import privateset

ROOT = Path(__file__).resolve().parents[1]
RELEASED_COMMIT = "5f06f24"
FEW_SCANS = 1200
# Chen, Kerkouche and Fritz (2022), for MNIST at ε = 10.
PUBLISHED_ACCURACY = 94.9

# Each version's guide, as it is printed there, and what the guide has the user add to the settings file.
GUIDES = {
    "released": (
        "inspect brain/ --size 112 --channels 1",
        "split brain/ --size 112 --channels 1 --drop-copies --out split/",
        "distill split/ --settings brain.toml --out release/",
        "evaluate release/ --test split/",
        "report release/ --train split/ --test split/ --ledger ledger.json --out signing.html",
    ),
    "ours": (
        "inspect brain/ --size 112 --channels 1 --forecast --write-settings brain.toml",
        "split brain/ --settings brain.toml --out split/",
        "distill split/ --settings brain.toml --out release/",
        "evaluate release/ --settings brain.toml --test split/",
        "report release/ --settings brain.toml --train split/ --test split/ --out signing.html",
    ),
}
_BUDGET = 'eps = 4\nledger = "ledger.json"\ntotal-eps = 8\n'
ADDED_SETTINGS = {"released": f'preset = "pretrained"\nsize = 112\nchannels = 1\n{_BUDGET}', "ours": _BUDGET}

# The numbers of records and of classes. The others are ten times the first in one of them.
GROWTH_CASES = ((2000, 4), (20_000, 4), (2000, 40))
GROWTH_SIDE = 32
# One small encoder and few steps, so that the networks' time does not hide the rest.
_SMALL = f"--preset pretrained --encoder timm/resnet18.a1_in1k --encoder-size {GROWTH_SIDE} --steps 20"
GROWTH_COMMANDS = (
    f"distill train.npz --eps 8 --delta 1e-6 {_SMALL} --out release",
    "predict release train.npz --out labels.csv",
    "expand release --out transfer",
    "report release --train train.npz --test test.npz --out signing.html",
)


@dataclass(frozen=True)
class Version:
    """A checkout whose commands run in `folder`, with caches of their own that start empty."""

    checkout: Path
    folder: Path

    def run(self, command: str, env: Mapping[str, str] | None = None) -> Process:
        own = {
            "PYTHONPATH": str(self.checkout),
            "PRIVATESET_CACHE": str(self.folder / "features"),
            "NUMBA_CACHE_DIR": str(self.folder / "kernels"),
        }
        return run_python(["-m", "privateset", *command.split()], self.folder, {**own, **(env or {})})


@contextmanager
def _our_version() -> Iterator[Version]:
    with tempfile.TemporaryDirectory() as folder:
        yield Version(ROOT, Path(folder))


@contextmanager
def _both_versions() -> Iterator[dict[str, Version]]:
    with tempfile.TemporaryDirectory() as checkout, tempfile.TemporaryDirectory() as folder, _our_version() as ours:
        archive = f"{folder}/released.tar"
        subprocess.run(["git", "archive", "--output", archive, RELEASED_COMMIT, "privateset"], check=True, cwd=ROOT)
        shutil.unpack_archive(archive, checkout)
        yield {"released": Version(Path(checkout), Path(folder)), "ours": ours}


def _follow_guide(name: str, version: Version, device: torch.device) -> dict[str, Any]:
    processes = {}
    for command in GUIDES[name]:
        verb = command.split()[0]
        processes[verb] = version.run(command if verb in ("inspect", "split") else f"{command} --device {device}")
        if verb == "inspect":
            settings = version.folder / "brain.toml"
            settings.touch()
            settings.write_text(ADDED_SETTINGS[name] + settings.read_text())

    # Today's code scores both releases, outside the time.
    scoring = Version(ROOT, version.folder).run("evaluate release/ --test split/ --routes samples,teacher --json")
    scores = json.loads(scoring.stdout)["results"]
    [teacher] = [score for score in scores if score["route"] == "teacher"]
    [samples] = [score for score in scores if score["route"] == "samples" and not score["matched"]]
    return {
        "version": name,
        "seconds": {verb: process.seconds for verb, process in processes.items()},
        "total": round(sum(process.seconds for process in processes.values())),
        "megabytes": max(process.megabytes for process in processes.values()),
        "teacher": round(teacher["balanced_accuracy"], 1),
        "samples": round(samples["balanced_accuracy"], 1),
    }


def guide(scans: Path, device: torch.device) -> Results:
    """From the files to the signing page, on a random few of the `scans` and on all of them."""
    files = sorted(path for path in scans.glob("*/*") if path.is_file())
    for chosen in (random.Random(0).sample(files, min(FEW_SCANS, len(files))), files):
        with _both_versions() as versions:
            for name, version in versions.items():
                for file in chosen:
                    class_folder = version.folder / "brain" / file.parent.name
                    class_folder.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, class_folder)
                yield {"scans": len(chosen), **_follow_guide(name, version, device)}


def mnist(device: torch.device) -> Results:
    """The shortest run at ε = 10 that reaches the published accuracy. A `first` run must compile its kernels."""
    distill = f"distill {baselines.MNIST} --eps 10 --device {device} --overwrite --out release"
    with _both_versions() as versions:
        for name, version in versions.items():
            for steps in (25, 50, 100):
                new_cache = {"NUMBA_CACHE_DIR": str(version.folder / f"kernels for {steps}")}
                run = partial(version.run, f"{distill} --steps {steps}", new_cache)
                first = run()
                release = version.folder / "release"
                [score] = privateset.evaluate(release, baselines.MNIST, device=device, progress=False)
                if score.accuracy >= PUBLISHED_ACCURACY:
                    break
            times = {"first": first.seconds} | seconds({"later": run}, rounds=3, warm=False)
            yield {"version": name, "steps": steps, "seconds": times, "accuracy": score.accuracy}


def _write_images(path: Path, count: int, classes: int, seed: int) -> None:
    """Invented grey images, each its class's pattern under noise."""
    patterns = np.random.default_rng(0).integers(128, size=(classes, GROWTH_SIDE, GROWTH_SIDE))
    y = np.arange(count) % classes
    noise = np.random.default_rng(seed).integers(128, size=(count, GROWTH_SIDE, GROWTH_SIDE))
    np.savez(path, x=(patterns[y] + noise).astype(np.uint8), y=y)


def start_up(device: torch.device) -> Results:
    """The commands that should answer at once. `share` is their time over that of importing torch."""
    with _our_version() as version:
        _write_images(version.folder / "small.npz", 200, 2, seed=1)
        version.run("generate small.npz --method merf --samples 10 --eps 8 --ledger ledger.json --out release")
        commands = ("--help", "inspect small.npz", "verify release", "ledger ledger.json")
        work = {command.split()[0]: partial(version.run, command) for command in commands}
        times = seconds({"import torch": partial(run_python, ["-c", "import torch"]), **work}, rounds=5)
    yield {"seconds": times, "share": {name: round(times[name] / times["import torch"], 2) for name in work}}


def growth(device: torch.device) -> Results:
    """Time and peak memory at ten times the records, and at ten times the classes. No feature is cached."""
    for records, classes in GROWTH_CASES:
        with _our_version() as version:
            _write_images(version.folder / "train.npz", records, classes, seed=1)
            _write_images(version.folder / "test.npz", records // 4, classes, seed=2)
            processes = {
                command.split()[0]: version.run(f"{command} --device {device}", {"PRIVATESET_CACHE": "off"})
                for command in GROWTH_COMMANDS
            }
        yield {
            "records": records,
            "classes": classes,
            "seconds": {name: process.seconds for name, process in processes.items()},
            "megabytes": {name: process.megabytes for name, process in processes.items()},
        }
