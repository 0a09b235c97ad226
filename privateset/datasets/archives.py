"""Zip and tar archives. One is unpacked into a scratch folder, which only its owner can open, and then removed."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from privateset.datasets.limits import MAX_ARCHIVE_BYTES, MAX_MEMBERS
from privateset.datasets.paths import SPLITS, listing
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import is_clutter, is_out_of_room
from privateset.system.labelling import folded
from privateset.system.scratch import in_scratch
from privateset.system.workspaces import workspace

_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
# A file's name, its size, and how to open it.
_Member = tuple[str, int, Callable[[], Any]]


def archive_of(path: Path) -> Path | None:
    """The archive that `path` is, or leads into."""
    return next((p for p in (path, *path.parents) if p.name.lower().endswith(_SUFFIXES) and p.is_file()), None)


def _check_limits(count: int, size: int) -> None:
    if count > MAX_MEMBERS or size > MAX_ARCHIVE_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_MEMBERS:,} files or {MAX_ARCHIVE_BYTES >> 30} GiB")


def _of_zip(archive: zipfile.ZipFile) -> Iterator[_Member]:
    members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    _check_limits(len(members), sum(member.file_size for member in members))
    return ((member.filename, member.file_size, partial(archive.open, member)) for member in members)


def _of_tar(archive: tarfile.TarFile) -> Iterator[_Member]:
    for count, member in enumerate(archive, 1):
        _check_limits(count, 0)
        if member.isfile():
            yield member.name, member.size, partial(archive.extractfile, member)
        elif not member.isdir():
            raise ValueError(f"{member.name} is a link or a device, and not a file")


def _write(source: IO[bytes], target: Path, name: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            shutil.copyfileobj(source, file)
    except FileExistsError:  # One person's file must not replace another's.
        raise ValueError(f"it holds {name} twice") from None


def _unpack(path: Path, folder: Path) -> None:
    with ExitStack() as stack:
        if path.suffix.lower() == ".zip":
            members = _of_zip(stack.enter_context(zipfile.ZipFile(path)))
        else:
            members = _of_tar(stack.enter_context(tarfile.open(path)))
        total = 0
        for name, size, opened in members:
            _check_limits(0, total := total + size)
            within = PureWindowsPath(name)  # It takes both separators.
            if within.anchor or ".." in within.parts or any(PureWindowsPath(part).drive for part in within.parts):
                raise ValueError(f"its file {name} would lie outside the archive's own folder")
            if not any(map(is_clutter, within.parts)):
                with opened() as source:
                    _write(source, folder.joinpath(*within.parts), name)


@contextmanager
def unpacked(archive: Path, path: Path) -> Iterator[tuple[Path, Path]]:
    """Yields the scratch folder, and what `path` stands for in it. A folder that only wraps another is passed."""
    with ExitStack() as stack:
        with in_scratch():
            folder = stack.enter_context(workspace(Path(tempfile.gettempdir()))) / "unpacked"
            folder.mkdir()
        try:
            _unpack(archive, folder)
        except Exception as error:  # The formats' libraries raise errors of many types for a damaged file.
            if is_out_of_memory(error):
                raise
            fix = (
                "Set TMPDIR to a folder with more room" if isinstance(error, OSError) and is_out_of_room(error) else ""
            )
            raise InputError(
                f"Cannot unpack {archive}: {reason(error)}. {fix or 'Get a sound copy, or unpack it yourself'}."
            ) from None
        inner = folder / path.relative_to(archive)
        while path == archive and inner.is_dir():
            folders, files = listing(inner)
            only = folders or files
            # A README may lie beside the folder.
            beside = [file for file in files if folders and not file.lower().startswith(("readme", "licen"))]
            if len(only) != 1 or beside or folded(only[0]) in SPLITS:
                break
            inner /= only[0]
        yield folder, inner
