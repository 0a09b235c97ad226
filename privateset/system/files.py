"""Writes that survive a crash: a file or folder appears complete and on disk, or not at all."""

import errno
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from privateset.system.errors import InputError, reason
from privateset.system.memory import in_bytes

StrPath = str | os.PathLike[str]

_SYSTEM_FILES, _SYSTEM_FOLDERS = (".ds_store", "thumbs.db", "desktop.ini"), ("__macosx", "@eadir", "lost+found")
# On Windows a virus scanner or an indexer holds a new file for a moment, and a rename fails meanwhile.
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)


def resolve(path: StrPath) -> Path:
    return Path(path).expanduser().resolve()


def is_clutter(name: str) -> bool:
    """Whether a file or folder among a user's data is hidden, or an operating system's."""
    return name.startswith(".") or name.lower() in (*_SYSTEM_FILES, *_SYSTEM_FOLDERS)


def is_systems(path: Path, beside: Collection[str]) -> bool:
    """Whether an operating system put this there, and it can only be about the files named `beside`."""
    name = path.name
    if name.lower() in _SYSTEM_FOLDERS and path.is_dir():
        inside = path.iterdir() if os.access(path, os.R_OK) else ()
        return all(entry.name.partition("@")[0] in beside or is_systems(entry, beside) for entry in inside)
    return path.is_file() and (name.lower() in _SYSTEM_FILES or (name.startswith("._") and name[2:] in beside))


def is_draft(name: str) -> bool:
    return bool(re.fullmatch(r"\.[0-9a-f]{16}\.partial", name))


def is_fixed(folder: Path) -> bool:
    """Whether a folder can be filled and not replaced, as a container's volume can."""
    return folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _rename(source: Path, target: Path) -> None:
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _draft_in(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.partial"


def _fill(folder: Path, draft: Path, last: str) -> None:
    """Move a draft's files into a folder that cannot be replaced. Without the file `last`, it is not complete."""
    near = draft if draft.is_relative_to(folder) else _draft_in(folder)
    try:
        if near != draft:  # A rename cannot cross file systems.
            for path in shutil.copytree(draft, near).iterdir():
                _sync(path)
        _remove(folder / last)
        for path in [path for path in folder.iterdir() if path.is_file() or is_draft(path.name)]:
            if not near.is_relative_to(path):
                _remove(path)
        for path in sorted(near.iterdir(), key=lambda path: path.name == last):
            _rename(path, folder / path.name)
            _sync(folder)
    finally:
        _remove(near)


def _set_aside(folder: Path, old: Path) -> bool:
    """A rename cannot replace a folder that holds files. Returns whether this one could be moved out of the way."""
    try:
        if not is_fixed(folder):
            _rename(folder, old)
    except OSError as error:  # Not every mount point can be told beforehand.
        if error.errno not in (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM):
            raise
    return not folder.exists()


@contextmanager
def staged(target: Path, scratch: Path | None = None, last: str = "-") -> Iterator[Path]:
    """Yield a free path to write a file or a folder at. On success it replaces `target`; on failure it is removed.

    The path is in `scratch`, or else beside the target. A mount point is filled a file at a time, ending with `last`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_in(scratch or (target if is_fixed(target) else target.parent))
    old = draft.with_suffix(".old")
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        if target.is_dir() and (draft.is_relative_to(target) or not _set_aside(target, old)):
            _fill(target, draft, last)
        else:
            _rename(draft, target)
            _sync(target.parent)
    finally:
        if old.exists() and not target.exists():
            _rename(old, target)
        _remove(draft)
        _remove(old)


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Report a failed write as bad input. Only for writes that come before, or apart from, any spending."""
    try:
        yield
    except OSError as error:
        fix = "Free some space" if is_out_of_room(error) else "Check its name and permissions,"
        raise InputError(f"Cannot write {target}: {reason(error)}. {fix} or choose another path.") from None


def claim_room(file: IO[bytes], folder: Path, size: int) -> None:
    """Set so many bytes aside for an open file in `folder`, or raise an `OSError` that says how many were needed."""
    try:
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(errno.ENOSPC, f"only {in_bytes(free)} are free")
        file.write(os.urandom(min(size, 2**18)))
        file.seek(0)
        if hasattr(os, "posix_fallocate"):  # A quota does not show in the free space.
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        if is_out_of_room(error):
            raise OSError(error.errno, f"it needs {in_bytes(size)} of space ({reason(error)})") from None
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise


def check_room(target: Path, size: int) -> None:
    """Refuse now if `size` bytes could not be written in or beside `target`. It leaves nothing behind."""
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    with writing(target), tempfile.TemporaryFile(dir=nearest) as probe:
        claim_room(probe, nearest, size)


def check_writable(target: Path) -> None:
    """Refuse now a file that could not be written later. It leaves nothing behind."""
    nearest = next(folder for folder in target.parents if folder.exists())
    with writing(target):
        tempfile.TemporaryFile(dir=nearest).close()


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    with staged(path) as draft:
        draft.write_text(to_json(value), encoding="utf-8")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"), parse_constant=_no_constant)


@contextmanager
def versioned_json(path: Path, newest: int, fix: str) -> Iterator[dict[str, Any]]:
    """Yield the object in a JSON file with a `format` number. A missing or mistyped field is reported as damage."""
    try:
        value = read_json(path)
        if type(value["format"]) is not int or value["format"] < 1:
            raise ValueError("its format is not a version number")
        if value["format"] > newest:
            raise InputError(
                f"{path} has format {value['format']}, which is newer than this privateset reads ({newest}). "
                "Upgrade privateset."
            )
        yield value
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. {fix}") from None
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {reason(error)}. {fix}") from None
