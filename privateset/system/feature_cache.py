"""The features of records, kept on disk so that one command need not encode what an earlier one did.

They are as private as the records, so only their owner can enter the folder. A row is found by a hash of its one record
and of its encoder, and so can neither be stale nor depend on another record. SQLite writes a batch whole or not at all.
"""

import hashlib
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from privateset.system.errors import InputError, reason

if TYPE_CHECKING:
    from torch import Tensor

# The environment variable that moves the cache, and its value that turns the cache off.
VARIABLE = "PRIVATESET_CACHE"
OFF = "off"
# The next command deletes rows that are older than this.
KEPT_DAYS = 30
# A cache of this size takes no more rows.
MAX_BYTES = 8 * 2**30

_OWNER_ONLY = 0o700
_SECONDS_PER_DAY = 86_400
_SECONDS_TO_WAIT_FOR_ANOTHER_WRITER = 60
_BYTES_PER_VALUE = 4
_SCHEMA = """
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, day INTEGER, row BLOB);
    CREATE INDEX IF NOT EXISTS features_by_day ON features (day);
"""

_log = logging.getLogger("privateset")


def cache_folder() -> Path | None:
    """Where the features are kept, or None if the cache is turned off."""
    chosen = os.environ.get(VARIABLE, "")
    if chosen.lower() == OFF:
        return None
    parent = Path(chosen).expanduser() if chosen else user_cache_path("privateset")
    return parent.absolute() / "features-1"


def cached_bytes() -> int:
    folder = cache_folder()
    if folder is None or not folder.is_dir():
        return 0
    return sum(file.stat().st_size for file in folder.iterdir())


def clear_cache() -> None:
    folder = cache_folder()
    if folder is None or not folder.exists():
        return
    try:
        shutil.rmtree(folder)
    except OSError as error:
        raise InputError(f"Cannot delete {folder}: {reason(error)}. Delete it by hand.") from None


def _today() -> int:
    return int(time.time()) // _SECONDS_PER_DAY


def _connect(folder: Path) -> sqlite3.Connection:
    """Open the database, which is made if need be, and delete its old rows."""
    if any((parent / "privacy.json").exists() for parent in folder.resolve().parents):
        raise OSError("it would lie inside a release")
    folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
    if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
        raise OSError("it belongs to another user")
    folder.chmod(_OWNER_ONLY)
    file = folder / "features.sqlite"
    file.touch(0o600)

    connection = sqlite3.connect(file, timeout=_SECONDS_TO_WAIT_FOR_ANOTHER_WRITER)
    connection.executescript(_SCHEMA)
    with connection:
        connection.execute("DELETE FROM features WHERE day < ?", (_today() - KEPT_DAYS,))
    return connection


class _Cache:
    """The database, opened at its first use. If it fails, the work goes on without it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._connection: sqlite3.Connection | None = None

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            _log.warning(
                f"The features cannot be kept in {self._folder}: {reason(error)}. Each command will encode the records "
                f"again. Run `privateset cache --clear`, or set {VARIABLE} to another folder."
            )
            self.close()

    def _opened(self, folder: Path) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = _connect(folder)
        return self._connection

    def read(self, keys: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yield the position of each key that has a row, with that row."""
        if self._folder is None:
            return
        with self._giving_up_on_failure():
            connection = self._opened(self._folder)
            for position, key in enumerate(keys):
                for (row,) in connection.execute("SELECT row FROM features WHERE key = ?", (key,)).fetchall():
                    yield position, row

    def write(self, rows: Iterable[tuple[bytes, bytes]]) -> None:
        """Keep each row under its key."""
        if self._folder is None:
            return
        with self._giving_up_on_failure():
            if cached_bytes() >= MAX_BYTES:
                return
            day = _today()
            with self._opened(self._folder) as connection:
                statement = "INSERT OR REPLACE INTO features VALUES (?, ?, ?)"
                connection.executemany(statement, ((key, day, row) for key, row in rows))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None
        self._folder = None


_cache_in_use: ContextVar[_Cache | None] = ContextVar("cache in use", default=None)


@contextmanager
def caching_features() -> Iterator[None]:
    """Within the block, encoders use the cache. Elsewhere, as in a rehearsal or in `predict`, they leave it alone."""
    with closing(_Cache(cache_folder())) as cache:
        token = _cache_in_use.set(cache)
        try:
            yield
        finally:
            _cache_in_use.reset(token)


def cached_rows(
    identity: Callable[[], str], records: "Tensor", width: int, encode: Callable[["Tensor"], "Tensor"]
) -> "Tensor":
    """What `encode` gives for `records`, which are images or rows of token ids: float32 (N, width), on the CPU.

    `identity` gives a text that changes whenever `encode` would give other rows.
    """
    import torch  # `privateset cache` does without it.

    cache = _cache_in_use.get()
    if cache is None:
        return encode(records)
    keys = _keys(f"{identity()} {records.dtype} {tuple(records.shape[1:])}", records)

    rows = torch.empty(len(records), width)
    is_new = torch.ones(len(records), dtype=torch.bool)
    for position, row in cache.read(keys):
        if len(row) == _BYTES_PER_VALUE * width:
            rows[position] = torch.frombuffer(bytearray(row), dtype=torch.float32)
            is_new[position] = False

    if is_new.any():
        rows[is_new] = encode(records[is_new.to(records.device)])
        positions = is_new.nonzero()[:, 0].tolist()
        cache.write((keys[position], rows[position].numpy().tobytes()) for position in positions)
    return rows


def _keys(kind: str, records: "Tensor") -> Sequence[bytes]:
    prefix = hashlib.sha256(kind.encode()).digest()
    return [hashlib.sha256(prefix + record.tobytes()).digest() for record in records.detach().cpu().numpy()]
