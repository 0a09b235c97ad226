"""NumPy's `.npz` archives, read without pickle."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tokenize import TokenError

import numpy as np

from privateset.datasets.arrays import Stream, read_arrays
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import FOR_FILES, ReadOptions
from privateset.datasets.pixels import Array
from privateset.datasets.result import ReadRecords
from privateset.system.errors import InputError, reason
from privateset.system.labelling import folded
from privateset.system.people import kind_of_name


def _spellings(names: Sequence[str], split: str) -> list[str]:
    return [form for name in names for form in ((f"{name}_{split}", f"{split}_{name}") if split else (name,))]


def _choose(path: Path, keys: Sequence[str], test: bool, unit: str | None) -> list[str]:
    """The keys of the images, the labels and, if asked for, the unit ids."""

    def find(names: Sequence[str], split: str) -> list[str]:
        return [key for key in keys if folded(key) in _spellings(names, split)]

    split = "test" if test else "train"
    images, labels = ("x", "images"), ("y", "labels")
    if not find(images, split):
        split = ""
    wanted = {"images": images, "labels": labels} | ({f"ids for --unit {unit}": (folded(unit),)} if unit else {})
    chosen = []
    for what, names in wanted.items():
        found = find(names, split)
        if len(found) != 1:
            forms = _spellings(names, split) + (_spellings(names, "test" if test else "train") if not split else [])
            raise InputError(
                f"{path} needs exactly one array of {what}, named {' or '.join(forms)}. "
                f"It has: {', '.join(keys) or 'none'}. Save it again with such a name."
            )
        chosen += found
    return chosen


def _open(archive: zipfile.ZipFile, key: str, stack: ExitStack) -> Stream:
    file = stack.enter_context(archive.open(f"{key}.npy"))
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if not fortran:
        return Stream.from_file(file, shape, dtype)
    # Column-major records are interleaved in the file, so it has to be read whole.
    return Stream.of(Stream.from_file(file, shape[::-1], dtype).take(0, shape[-1]).T)


def _keys_for_people(keys: Sequence[str], images: str, options: ReadOptions) -> dict[str, str]:
    """The keys of the arrays that may name the people of `images`, by the name that `--unit` takes."""
    split = next((name for name in ("train", "test") if name in folded(images)), "")
    found = {}
    for key in keys:
        name = re.sub(f"(?i)^{split}_|_{split}$", "", key) if split else key
        if re.search(r"(?i)^(train|val|test)_|_(train|val|test)$", name):
            continue
        if kind_of_name(name) or folded(name) == folded(options.expected_unit or ""):
            found[name] = key
    return found


def _ids(archive: zipfile.ZipFile, key: str, count: int, stack: ExitStack) -> Array | None:
    """An array with one plain value for each record, or None if it is not one."""
    try:
        stream = _open(archive, key, stack)
    except ValueError:
        return None
    return stream.take(0, count).ravel() if stream.shape in ((count,), (count, 1)) else None


def suits(path: Path, options: ReadOptions) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def read(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    options.refuse("arrays", *FOR_FILES)
    collector = Collector(options, findings)
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            chosen = _choose(path, keys, options.test, options.unit)
            x, y, *units = (_open(archive, key, stack) for key in chosen)
            for_people = _keys_for_people(keys, chosen[0], options)
            collector.units.watch_columns(for_people, "array")
            ids = {name: _ids(archive, key, x.shape[0], stack) for name, key in for_people.items()}
            others = {name: values for name, values in ids.items() if values is not None}
            read_arrays(collector, x, y, units[0] if units else None, others)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as e:
        raise InputError(f"Cannot read {path}: {reason(e)}. Save it again with numpy.savez.") from None
    return collector.finish()
