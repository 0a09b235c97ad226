"""Where pictures about a release may be written. They are private, so never inside one."""

import itertools
import os
from pathlib import Path

from privateset.releases.release import check_outside_releases
from privateset.system.errors import InputError
from privateset.system.files import StrPath, check_writable, resolve


def new_picture(path: StrPath | None, flag: str) -> Path | None:
    """Resolve the path that `flag` gave for a picture, unless that would replace a file or lie inside a release."""
    if path is None:
        return None
    picture = resolve(path)
    check_outside_releases(picture, flag)
    if picture.suffix.lower() != ".png" or picture.exists():
        raise InputError(f"{flag} {path} must be a new file ending in .png. Choose another name.")
    check_writable(picture)
    return picture


def free_picture(release: Path, kind: str) -> Path | None:
    """An unused path for a picture beside the release, or None if that folder cannot be written."""
    if not os.access(release.parent, os.W_OK):
        return None
    picture = release.with_name(f"{release.name}.{kind}.png")
    numbers = itertools.count(2)
    while picture.exists():
        picture = release.with_name(f"{release.name}.{kind}-{next(numbers)}.png")
    return picture
