"""Writes that survive a crash: a file or folder appears complete and on disk, or not at all.

Each is first written as a *draft* under a hidden name, and then renamed. Our stored JSON files are also read here.
"""

import errno
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from privateset.system.errors import InputError, reason
from privateset.system.memory import in_bytes

StrPath = str | os.PathLike[str]

# What operating systems and network drives leave among a user's files, in lower case.
_SYSTEM_FILES = (".ds_store", "thumbs.db", "desktop.ini")
_SYSTEM_FOLDERS = ("__macosx", "@eadir", "lost+found")
# On Windows a virus scanner or an indexer holds a new file for a moment, and a rename fails meanwhile.
_RETRY_PAUSES_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)
# How a rename fails for a folder that can be filled but not moved.
_IMMOVABLE_ERRNOS = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM)
# A claim of room really writes up to this many bytes. They are random, so that no file system can compress them.
_TRIAL_WRITE_BYTES = 2**18


# Names and paths


def resolve(path: StrPath) -> Path:
    """The absolute path, with `~` expanded and links followed."""
    return Path(path).expanduser().resolve()


def is_clutter(name: str) -> bool:
    """Whether a file or folder among a user's data is hidden, or belongs to an operating system."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES or name.lower() in _SYSTEM_FOLDERS


def is_systems(path: Path, beside: Collection[str]) -> bool:
    """Whether an operating system put this file or folder there, and it can only be about the files named `beside`."""
    name = path.name
    if name.lower() in _SYSTEM_FOLDERS and path.is_dir():
        if not os.access(path, os.R_OK):  # Only root can read lost+found.
            return True
        # A network drive keeps its notes on NAME as NAME@SOMETHING.
        return all(entry.name.partition("@")[0] in beside or is_systems(entry, beside) for entry in path.iterdir())
    if not path.is_file():
        return False
    # macOS keeps its notes on NAME as ._NAME.
    return name.lower() in _SYSTEM_FILES or (name.startswith("._") and name[2:] in beside)


def new_draft_path(folder: Path) -> Path:
    """A hidden path in `folder` that is not yet in use."""
    return folder / f".{secrets.token_hex(8)}.partial"


def is_draft(name: str) -> bool:
    """Whether a name is one that `new_draft_path` gives."""
    return re.fullmatch(r"\.[0-9a-f]{16}\.partial", name) is not None


def is_fixed(folder: Path) -> bool:
    """Whether a folder can be filled but not replaced, as is true of a container's volume."""
    return folder.is_dir() and (os.path.ismount(folder) or not os.access(folder.parent, os.W_OK))


def folder_for_drafts(target: Path) -> Path:
    """The folder from which a draft can be renamed to `target`, or into it if it cannot be replaced."""
    return target if is_fixed(target) else target.parent


# Staged writes


def _sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on disk."""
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
    """Rename, replacing any file at `target`. While permission is denied, pause and try again a few times."""
    for pause in _RETRY_PAUSES_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def _remove_old_files(folder: Path, draft: Path, last: str | None) -> None:
    """Remove a folder's files, its drafts and the folders that `draft` replaces. The file `last` goes first."""
    if last is not None:
        _remove(folder / last)
    for path in list(folder.iterdir()):
        is_replaced = (draft / path.name).exists()
        if (path.is_file() or is_draft(path.name) or is_replaced) and not draft.is_relative_to(path):
            _remove(path)


def _fill(folder: Path, draft: Path, last: str | None) -> None:
    """Move a draft's files into a folder that cannot be replaced.

    The file named `last` is the first to be removed and the last to arrive, so a folder that has it is complete.
    """
    # A rename cannot cross file systems, so a draft from outside is first copied in.
    inner_draft = draft if draft.is_relative_to(folder) else new_draft_path(folder)
    try:
        if inner_draft != draft:
            shutil.copytree(draft, inner_draft)
            for path in inner_draft.rglob("*"):
                _sync(path)
        _remove_old_files(folder, inner_draft, last)
        for path in sorted(inner_draft.iterdir(), key=lambda path: path.name == last):
            _rename(path, folder / path.name)
            _sync(folder)
    finally:
        _remove(inner_draft)


def _set_aside(folder: Path, backup: Path) -> None:
    """Rename a folder to `backup`, unless it cannot be moved."""
    if is_fixed(folder):
        return
    try:
        _rename(folder, backup)
    except OSError as error:
        if error.errno not in _IMMOVABLE_ERRNOS:  # `is_fixed` cannot recognise every mount point.
            raise


def _put_in_place(draft: Path, target: Path, backup: Path, last: str | None) -> None:
    if target.is_dir() and not draft.is_relative_to(target):
        _set_aside(target, backup)  # A rename cannot replace a folder that holds files.
    if target.is_dir():
        _fill(target, draft, last)
    else:
        _rename(draft, target)
        _sync(target.parent)


@contextmanager
def staged(target: Path, scratch: Path | None = None, last: str | None = None) -> Iterator[Path]:
    """Yield a free path at which to write a file or a folder. On success it replaces `target`, and else it is removed.

    The path is in `scratch` if that is given, and otherwise beside the target. A target that is a mount point is filled
    one file at a time, ending with the file named `last`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = new_draft_path(scratch or folder_for_drafts(target))
    backup = draft.with_suffix(".old")
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        _put_in_place(draft, target, backup, last)
    finally:
        if backup.exists() and not target.exists():
            _rename(backup, target)
        _remove(draft)
        _remove(backup)


# Finding out beforehand that a write would fail


def is_out_of_room(error: OSError) -> bool:
    """Whether a write failed for a full disk, a quota or a limit on the size of files."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Report a failed write as bad input. This is only for writes that come before, or apart from, any spending."""
    try:
        yield
    except OSError as error:
        fix = "Free some space" if is_out_of_room(error) else "Check its name and permissions,"
        raise InputError(f"Cannot write {target}: {reason(error)}. {fix} or choose another path.") from None


def claim_room(file: IO[bytes], folder: Path, size: int) -> None:
    """Set `size` bytes aside for an open file in `folder`, or raise an `OSError` that says how many were needed."""
    try:
        free = shutil.disk_usage(folder).free
        if size > free:
            raise OSError(errno.ENOSPC, f"only {in_bytes(free)} are free")
        file.write(os.urandom(min(size, _TRIAL_WRITE_BYTES)))
        file.seek(0)
        if hasattr(os, "posix_fallocate"):  # A quota does not show in the free space.
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        if is_out_of_room(error):
            raise OSError(error.errno, f"it needs {in_bytes(size)} of space ({reason(error)})") from None
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # Not every file system can set room aside.
            raise


def _first_that_exists(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if path.exists())


def check_room(target: Path, size: int) -> None:
    """Refuse now if `size` bytes could not be written in or beside `target`. This leaves nothing behind."""
    folder = _first_that_exists([target, *target.parents])
    with writing(target), tempfile.TemporaryFile(dir=folder) as trial_file:
        claim_room(trial_file, folder, size)


def check_writable(target: Path) -> None:
    """Refuse now a file that could not be written later. This leaves nothing behind."""
    folder = _first_that_exists(target.parents)
    with writing(target):
        tempfile.TemporaryFile(dir=folder).close()


# JSON


def to_json(value: object) -> str:
    """The text of a JSON file. NaN and infinity are errors, since other programs could not read them."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, value: object) -> None:
    """Replace a JSON file. When this returns, the new content is on disk."""
    with staged(path) as draft:
        draft.write_text(to_json(value), encoding="utf-8")


def check_can_be_written(value: object) -> None:
    """Raise `ValueError` for JSON that can be read and not written back, such as 1e999 or half a surrogate pair."""
    to_json(value).encode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def read_json(path: Path) -> Any:
    """The value in a JSON file, which may be of any type. An editor may have put a byte order mark before it."""
    return json.loads(path.read_text(encoding="utf-8-sig"), parse_constant=_refuse_constant)


@contextmanager
def versioned_json(path: Path, newest: int, fix: str) -> Iterator[dict[str, Any]]:
    """Yield the object in a JSON file whose `format` is a number from 1 to `newest`.

    The block is for parsing that object. If it fails on a missing or mistyped field, the file is reported as damaged,
    with `fix` as the advice.
    """
    try:
        stored = read_json(path)
        file_format = stored["format"]
        if type(file_format) is not int or file_format < 1:
            raise ValueError("its format is not a version number")
        if file_format > newest:
            raise InputError(
                f"{path} has format {file_format}, which is newer than this privateset reads ({newest}). "
                "Upgrade privateset."
            )
        yield stored
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}. {fix}") from None
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {reason(error)}. {fix}") from None
