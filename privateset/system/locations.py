"""Telling whether a dataset is at the same path as before, without keeping the path or anything of its content."""

import hashlib
import os
from pathlib import Path

from privateset.system.files import resolve

# What stands in for the hashes of data that is given in Python.
IN_MEMORY = "in memory"
# A folder of splits and the training split in it are the same data.
_TRAINING_SPLITS = ("train", "train.csv")
_HASH_DIGITS = 16


def location_of(data: object) -> Path | None:
    """Where a command's data is: its absolute path, a benchmark's bare name, or None if it is given in Python."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data).expanduser()
    is_benchmark_name = len(path.parts) == 1 and not path.exists()
    if is_benchmark_name:
        return path
    path = resolve(path)
    if path.name in _TRAINING_SPLITS:
        return path.parent
    return path


def location_hashes(location: Path | None, beside: Path, salt: str = "") -> list[str]:
    """Hashes of a location's whole path, and of the path to it from the folder `beside`.

    A match of either hash means the same place. The second survives a move of that folder together with the data.
    """
    if location is None:
        return [IN_MEMORY]
    paths = [os.fspath(location)]
    if location.anchor == beside.anchor:  # There is no relative path to another drive.
        paths.append(os.path.relpath(location, beside))
    return [hashlib.sha256(salt.encode() + os.fsencode(path)).hexdigest()[:_HASH_DIGITS] for path in paths]
