"""Writes that survive a crash: a file or folder appears complete and on disk, or not at all."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from privateset.errors import InputError, reason

StrPath = str | os.PathLike[str]


def resolve(path: StrPath) -> Path:
    return Path(path).expanduser().resolve()


def is_clutter(name: str) -> bool:
    """Whether an operating system or an editor, and not the user, put this file or folder there."""
    return name.startswith(".") or name.lower() in ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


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


@contextmanager
def staged(target: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a free path to write a file or a folder at. On success it replaces `target`; on failure it is removed.

    The path is in `scratch`, which must share the target's file system, or else beside the target.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = (scratch or target.parent) / f".{secrets.token_hex(8)}.partial"
    old = draft.with_suffix(".old")
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _sync(path)
        if target.is_dir():  # A rename cannot replace a folder that holds files.
            target.rename(old)
        draft.replace(target)
        _sync(target.parent)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        _remove(draft)
        _remove(old)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Report a failed write as bad input. Only for writes that come before, or apart from, any spending."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {target}: {reason(error)}. Free some space or choose another path.") from None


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


@contextmanager
def versioned_json(path: Path, newest: int, fix: str) -> Iterator[dict[str, Any]]:
    """Yield the object in a JSON file with a `format` number. A missing or mistyped field is reported as damage."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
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
    except (OSError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{path} is damaged or unreadable: {reason(error)}. {fix}") from None
