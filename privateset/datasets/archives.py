"""Zip and tar archives. One is unpacked into a scratch folder, which only its owner can open, and then removed."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import IO

from privateset.datasets.checks.damage import naming_archive_damage
from privateset.datasets.limits import MAX_ARCHIVE_BYTES, MAX_MEMBERS
from privateset.system.errors import InputError
from privateset.system.files import is_clutter
from privateset.system.scratch import in_scratch
from privateset.system.workspaces import workspace

# The bit of a zip member's flags that says that its name is UTF-8.
_UTF8_FLAG = 0x800


def _check_limits(count: int, size: int) -> None:
    if count > MAX_MEMBERS or size > MAX_ARCHIVE_BYTES:
        raise ValueError(f"it holds more than the limit of {MAX_MEMBERS:,} files or {MAX_ARCHIVE_BYTES >> 30} GiB")


def _write(name: str, content: IO[bytes], folder: Path) -> None:
    path = PureWindowsPath(name)  # It takes both separators.
    if path.anchor or ".." in path.parts or any(PureWindowsPath(part).drive for part in path.parts):
        raise ValueError(f"its file {name} would lie outside the archive's own folder")
    if any(map(is_clutter, path.parts)):
        return
    target = folder.joinpath(*path.parts)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            shutil.copyfileobj(content, file)
    except FileExistsError:  # One person's file must not replace another's.
        raise ValueError(f"it holds {name} twice") from None


def _name_of(member: zipfile.ZipInfo, encoding: str | None) -> str:
    """A member's name. Linux and macOS write UTF-8 without its flag, and Windows writes its own code page."""
    if member.flag_bits & _UTF8_FLAG or member.filename.isascii():
        return member.filename
    stored = member.filename.encode("cp437")  # This undoes what zipfile assumed.
    with suppress(UnicodeDecodeError):
        return stored.decode("utf-8")
    if encoding is not None:
        return stored.decode(encoding)
    if not str(PureWindowsPath(member.filename).parent).isascii():
        raise InputError(
            f"The archive does not say how its folders' names are encoded, as in {member.filename}, and they may be "
            "classes. Name the encoding, such as --encoding cp850 for Western European Windows or --encoding gbk."
        )
    return member.filename


def _unpack_zip(path: Path, folder: Path, encoding: str | None) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_limits(len(members), sum(member.file_size for member in members))
        for member in members:
            with archive.open(member) as content:
                _write(_name_of(member, encoding), content, folder)


def _unpack_tar(path: Path, folder: Path) -> None:
    size = 0
    with tarfile.open(path) as archive:
        for count, member in enumerate(archive, 1):
            size += member.size
            _check_limits(count, size)
            if member.isdir():
                continue
            content = archive.extractfile(member) if member.isfile() else None
            if content is None:
                raise ValueError(f"{member.name} is a link or a device, and not a file")
            _write(member.name, content, folder)


@contextmanager
def unpacked(archive: Path, encoding: str | None) -> Iterator[Path]:
    """Yield a scratch folder with the archive's files. `encoding` is that of a zip's names, if they are not UTF-8."""
    with ExitStack() as stack:
        with in_scratch():
            folder = stack.enter_context(workspace(Path(tempfile.gettempdir()))) / "unpacked"
            folder.mkdir()
        with naming_archive_damage(archive):
            if archive.suffix.lower() == ".zip":
                _unpack_zip(archive, folder, encoding)
            else:
                _unpack_tar(archive, folder)
        yield folder
