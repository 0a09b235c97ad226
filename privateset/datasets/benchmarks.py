"""The public benchmarks, by name."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np

from privateset.datasets import idx
from privateset.datasets.arrays import Stream, read_arrays
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.result import ReadRecords
from privateset.system.errors import InputError, reason

BENCHMARKS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
CIFAR_FOLDERS = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}

# Present in a checkout, and not in an installed wheel.
_CHECKOUT_DATA = Path(__file__).parents[2] / "experiments" / "data"


def _from_torchvision(collector: Collector, kind: str, root: Path, download: bool) -> None:
    """torchvision checks a file's published hash before it unpacks or unpickles it."""
    from torchvision import datasets

    try:
        with contextlib.redirect_stdout(sys.stderr):
            dataset = getattr(datasets, kind)(root, train=not collector.options.test, download=download)
    except Exception as error:
        verb = "download" if download else "read"
        raise InputError(
            f"Could not {verb} {collector.findings.source}: {reason(error)}. Give the path of a copy in its place: "
            "a folder of IDX files, an .npz file, or a folder with one subfolder a class."
        ) from None
    labels = np.asarray(dataset.targets)
    names = np.array(dataset.classes)[labels] if kind.startswith("CIFAR") else labels
    read_arrays(collector, Stream.of(dataset.data), Stream.of(names))


def _cifar_folder(path: Path) -> Path | None:
    """The folder of CIFAR batches that `path` is or holds."""
    candidates = (path, *(path / name for name in CIFAR_FOLDERS))
    return next((folder for folder in candidates if folder.name in CIFAR_FOLDERS and folder.is_dir()), None)


def suits(path: Path, options: ReadOptions) -> bool:
    return bool(_cifar_folder(path)) if path.exists() else str(path).lower() in BENCHMARKS


def read(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    options.refuse_unit(findings.source)
    collector, name = Collector(options, findings), str(path).lower()
    if folder := _cifar_folder(path):
        _from_torchvision(collector, CIFAR_FOLDERS[folder.name], folder.parent, download=False)
    elif (_CHECKOUT_DATA / name).is_dir():
        return idx.read(_CHECKOUT_DATA / name, options, findings)
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "privateset"
        _from_torchvision(collector, BENCHMARKS[name], cache, download=True)
    return collector.finish()
