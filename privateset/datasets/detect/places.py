"""Where on disk a path leads: to itself, or into an archive that has to be unpacked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from privateset.datasets.archives import unpacked
from privateset.datasets.checks.damage import naming_unreadable
from privateset.datasets.checks.names import SPLITS
from privateset.datasets.files import listing
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError
from privateset.system.labelling import folded
from privateset.system.workspaces import clear_abandoned

_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")


def _archive_of(path: Path) -> Path | None:
    """The archive that `path` is, or leads into."""
    for candidate in (path, *path.parents):
        if candidate.name.lower().endswith(_SUFFIXES) and candidate.is_file():
            return candidate
    return None


def _unwrapped(folder: Path) -> Path:
    """What an archive's folder stands for. A folder that only wraps one thing, and perhaps a README, is passed."""
    while folder.is_dir():
        names = listing(folder)
        contents = names.folders or names.files
        beside = [name for name in names.files if names.folders and not name.lower().startswith(("readme", "licen"))]
        if len(contents) != 1 or beside or folded(contents[0]) in SPLITS:
            break
        folder /= contents[0]
    return folder


@contextmanager
def on_disk(path: Path, options: ReadOptions, source: str) -> Iterator[Path]:
    """Yield `path` or, if it is an archive or leads into one, where that has been unpacked for the block."""
    clear_abandoned(Path(tempfile.gettempdir()))  # A killed run may have left an unpacked archive there.
    archive = _archive_of(path)
    if archive is None:
        with naming_unreadable(source):
            yield path
        return
    with unpacked(archive, options.encoding) as folder:
        try:
            with naming_unreadable(source):
                yield _unwrapped(folder) if path == archive else folder / path.relative_to(archive)
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(archive))) from None
