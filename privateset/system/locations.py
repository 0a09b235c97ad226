"""Telling whether a dataset is at the same path as before, without keeping the path or anything of its content."""

import hashlib
import os
from pathlib import Path

from privateset.system.files import resolve

IN_MEMORY = "in memory"
# A folder with splits and its training split are the same data.
_TRAINING_SPLITS = ("train", "train.csv")


def location_of(data: object) -> Path | None:
    """None for data that is given in Python. A benchmark's name stays as it is."""
    if not isinstance(data, str | os.PathLike):
        return None
    path = Path(data).expanduser()
    if len(path.parts) == 1 and not path.exists():
        return path
    path = resolve(path)
    return path.parent if path.name in _TRAINING_SPLITS else path


def location_hashes(location: Path | None, beside: Path, salt: str = "") -> list[str]:
    """Hashes of the whole path, and of the way to it from the folder `beside`. Either match is the same place."""
    if location is None:
        return [IN_MEMORY]
    paths = [os.fspath(location)]
    if location.anchor == beside.anchor:
        paths.append(os.path.relpath(location, beside))
    return [hashlib.sha256(salt.encode() + os.fsencode(path)).hexdigest()[:16] for path in paths]
