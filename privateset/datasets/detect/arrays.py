"""Which arrays are the data: the keys of an `.npz`, the files of an IDX folder, or a benchmark by its name."""

import contextlib
import os
import re
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from privateset.datasets.checks.damage import naming_array_damage
from privateset.datasets.convert.pixels import Array
from privateset.datasets.detect.table_files import wanted_split
from privateset.datasets.images.array_files import npy_stream
from privateset.datasets.options import FOR_FILES, ReadOptions
from privateset.datasets.spec import Arrays, Idx, Npz
from privateset.system.errors import InputError, reason
from privateset.system.files import is_clutter
from privateset.system.labelling import folded
from privateset.system.people import kind_of_name

# torchvision's class for each name of a benchmark, and for each folder of CIFAR's batches.
BENCHMARKS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
_CIFAR_FOLDERS = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}
# It is present in a checkout, and not in an installed wheel.
_CHECKOUT_DATA = Path(__file__).parents[3] / "experiments" / "data"
_IDX_NAME = re.compile(r"(?i)(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_]\w+(?:\.gz)?")
IMAGE_KEYS = ("x", "images")
_LABEL_KEYS = ("y", "labels")


def spellings_of(names: Sequence[str], split: str) -> list[str]:
    if not split:
        return list(names)
    return [spelling for name in names for spelling in (f"{name}_{split}", f"{split}_{name}")]


def _keys_of_people(keys: Sequence[str], split: str, options: ReadOptions) -> dict[str, str]:
    """The keys of the arrays that may name this split's people, by the name that `--unit` takes."""
    people = {}
    for key in keys:
        name = re.sub(f"(?i)^{split}_|_{split}$", "", key) if split else key
        is_of_another_split = re.search(r"(?i)^(train|val|test)_|_(train|val|test)$", name)
        if not is_of_another_split and (kind_of_name(name) or folded(name) == folded(options.expected_unit or "")):
            people[name] = key
    return people


def keys_of(path: Path) -> list[str]:
    """The names of the arrays in an `.npz` file."""
    with naming_array_damage(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _ids_of_people(path: Path, images: str, keys: Mapping[str, str]) -> dict[str, Array]:
    """The arrays of these `keys`, by their names. If one's ids cannot be read, its name still asks for a unit."""
    if not keys:
        return {}
    people = {}
    with naming_array_damage(path), zipfile.ZipFile(path) as archive:
        with archive.open(f"{images}.npy") as file:
            count = npy_stream(file).count
        for name, key in keys.items():
            people[name] = np.full(count, "")
            with contextlib.suppress(ValueError), archive.open(f"{key}.npy") as file:
                ids = npy_stream(file)
                if ids.shape in ((count,), (count, 1)):
                    people[name] = ids.take(0, count).ravel()
    return people


def detect_npz(path: Path, options: ReadOptions) -> Npz:
    options.refuse("arrays", *FOR_FILES)
    keys = keys_of(path)
    split = wanted_split(options)
    if not any(folded(key) in spellings_of(IMAGE_KEYS, split) for key in keys):
        split = ""

    def only_key(names: Sequence[str], noun: str) -> str:
        matching = [key for key in keys if folded(key) in spellings_of(names, split)]
        if len(matching) != 1:
            spellings = dict.fromkeys(spellings_of(names, split) + spellings_of(names, wanted_split(options)))
            raise InputError(
                f"{path} needs exactly one array of {noun}, named {' or '.join(spellings)}. "
                f"It has: {', '.join(keys) or 'none'}. Save it again with such a name."
            )
        return matching[0]

    images = only_key(IMAGE_KEYS, "images")
    return Npz(
        path,
        images=images,
        labels=only_key(_LABEL_KEYS, "labels"),
        units=only_key([folded(options.unit)], f"ids for --unit {options.unit}") if options.unit else None,
        people=_ids_of_people(path, images, _keys_of_people(keys, split, options)),
    )


def _idx_files(folder: Path) -> dict[Path, re.Match[str]]:
    """The IDX files in a folder, or else where torchvision puts them, with what their names say."""
    for place in (folder, folder / "raw"):
        paths = sorted(place.iterdir()) if place.is_dir() else []
        matches = {path: _IDX_NAME.fullmatch(path.name) for path in paths if not is_clutter(path.name)}
        files = {path: match for path, match in matches.items() if match and path.is_file()}
        if files:
            return files
    return {}


def detect_idx(folder: Path, options: ReadOptions, source: str) -> Idx | None:
    files = _idx_files(folder)
    if not files:
        return None
    options.refuse_unit(source)
    options.refuse("arrays", *FOR_FILES)
    of_split = {path: match for path, match in files.items() if (match[1].lower() != "train") == options.test}

    def only_file(content: str, rank: int) -> Path:
        paths = [path for path, match in of_split.items() if match[2].lower() == content]
        if len({path.name.removesuffix(".gz") for path in paths}) != 1:
            example = f"{'t10k' if options.test else 'train'}-{content}-idx{rank}-ubyte"
            present = ", ".join(path.name for path in paths) or "none"
            raise InputError(f"{folder} must hold one file like {example}, gzipped or not. It has {present}.")
        return paths[0]

    return Idx(only_file("images", 3), only_file("labels", 1))


@dataclass(frozen=True)
class _Benchmark:
    """A public dataset that torchvision reads, by the name of its class there."""

    name: str
    root: Path
    download: bool


def _benchmark(path: Path) -> _Benchmark | None:
    for folder in (path, *(path / name for name in _CIFAR_FOLDERS)):
        if folder.name in _CIFAR_FOLDERS and folder.is_dir():
            return _Benchmark(_CIFAR_FOLDERS[folder.name], folder.parent, download=False)
    if path.exists() or str(path).lower() not in BENCHMARKS:
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "privateset"
    return _Benchmark(BENCHMARKS[str(path).lower()], cache, download=True)


def _arrays_of(benchmark: _Benchmark, options: ReadOptions, source: str) -> Arrays:
    """torchvision checks a file's published hash before it unpacks or unpickles it, so the records are public."""
    from torchvision import datasets

    dataset_class = getattr(datasets, benchmark.name)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            dataset = dataset_class(benchmark.root, train=not options.test, download=benchmark.download)
    except (OSError, RuntimeError, EOFError) as error:
        verb = "download" if benchmark.download else "read"
        raise InputError(
            f"Could not {verb} {source}: {reason(error)}. Give the path of a copy in its place: "
            "a folder of IDX files, an .npz file, or a folder with one subfolder for each class."
        ) from None
    labels = np.asarray(dataset.targets)
    if benchmark.name.startswith("CIFAR"):
        labels = np.array(dataset.classes)[labels]
    return Arrays(dataset.data, labels)


def detect_benchmark(path: Path, options: ReadOptions, source: str) -> Arrays | Idx | None:
    """A folder of CIFAR's batches, or a benchmark's name, which is a path that does not exist."""
    benchmark = _benchmark(path)
    if benchmark is None:
        return None
    options.refuse_unit(source)
    options.refuse("arrays", *FOR_FILES)
    options.refuse_text_flags(source)
    in_checkout = detect_idx(_CHECKOUT_DATA / str(path).lower(), options, source) if benchmark.download else None
    return in_checkout or _arrays_of(benchmark, options, source)
