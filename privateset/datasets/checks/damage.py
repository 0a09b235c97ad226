"""Turning what a format's library raises for a damaged file into an `InputError` that names the file and the fix."""

import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from privateset.datasets.convert.cells import other_cell
from privateset.datasets.findings import BadRecordError
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import is_out_of_room

# What NumPy, zipfile and gzip raise for a damaged file.
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, TokenError, struct.error, zlib.error)


@contextmanager
def naming_unreadable(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {reason(error)}. Check the path.") from None


@contextmanager
def naming_damage(table: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The formats' libraries raise errors of many types.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"Cannot read {table}: {reason(error)}. Check the file, or save it as a UTF-8 CSV.") from None


@contextmanager
def naming_array_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        call = "numpy.save" if path.suffix.lower() == ".npy" else "numpy.savez"
        raise InputError(f"Cannot read {path}: {reason(error)}. Save it again with {call}.") from None


@contextmanager
def naming_idx_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged or unreadable: {reason(error)}. Copy or download it again.") from None


@contextmanager
def naming_archive_damage(archive: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The formats' libraries raise errors of many types.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        fix = "Get a sound copy, or unpack it yourself"
        if isinstance(error, OSError) and is_out_of_room(error):
            fix = "Set TMPDIR to a folder with more room"
        raise InputError(f"Cannot unpack {archive}: {reason(error)}. {fix}.") from None


def glimpse(values: Sequence[object] | BadRecordError) -> str:
    """The start of a bad row, by which the user can find it."""
    if isinstance(values, BadRecordError):
        return "unreadable"
    return ",".join(other_cell(value)[:60] for value in values[:60])[:60]
