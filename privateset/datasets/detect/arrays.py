"""Which arrays are the data: the keys of an `.npz`, the files of an IDX folder, or a benchmark by its name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from privateset.datasets.detect.table_files import wanted_split
from privateset.datasets.images.array_files import opened_npz
from privateset.datasets.options import FOR_FILES, ReadOptions
from privateset.datasets.spec import Benchmark, Idx, Npz
from privateset.system.errors import InputError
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


def detect_npz(path: Path, options: ReadOptions) -> Npz:
    options.refuse("arrays", *FOR_FILES)
    with opened_npz(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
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

    return Npz(
        path,
        images=only_key(IMAGE_KEYS, "images"),
        labels=only_key(_LABEL_KEYS, "labels"),
        units=only_key([folded(options.unit)], f"ids for --unit {options.unit}") if options.unit else None,
        people=tuple(_keys_of_people(keys, split, options).items()),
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


def _benchmark(path: Path) -> Benchmark | None:
    for folder in (path, *(path / name for name in _CIFAR_FOLDERS)):
        if folder.name in _CIFAR_FOLDERS and folder.is_dir():
            return Benchmark(_CIFAR_FOLDERS[folder.name], folder.parent, download=False)
    if path.exists() or str(path).lower() not in BENCHMARKS:
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "privateset"
    return Benchmark(BENCHMARKS[str(path).lower()], cache, download=True)


def detect_benchmark(path: Path, options: ReadOptions, source: str) -> Benchmark | Idx | None:
    """A folder of CIFAR's batches, or a benchmark's name, which is a path that does not exist."""
    benchmark = _benchmark(path)
    if benchmark is None:
        return None
    options.refuse_unit(source)
    options.refuse("arrays", *FOR_FILES)
    if benchmark.download:
        return detect_idx(_CHECKOUT_DATA / str(path).lower(), options, source) or benchmark
    return benchmark
