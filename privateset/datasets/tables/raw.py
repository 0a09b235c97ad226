"""What the formats have in common: a table's file, and its rows as they are stored."""

import gzip
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from privateset.datasets.findings import BadRecordError
from privateset.datasets.limits import MAX_TABLE_BYTES

# A row's number as an editor shows it, and its values or why it has none.
RawRow = tuple[int, Sequence[object] | BadRecordError]


def is_blank(values: Iterable[object]) -> bool:
    return all(value is None or (isinstance(value, str) and not value.strip()) for value in values)


def check_unpacked(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_TABLE_BYTES // 2**30} GiB")


def content_of(path: Path) -> bytes:
    """The file's bytes, after gzip if it is packed."""
    check_unpacked(path.stat().st_size)
    content = path.read_bytes()
    if not content.startswith(b"\x1f\x8b"):
        return content
    with gzip.open(io.BytesIO(content)) as file:
        check_unpacked(file.seek(MAX_TABLE_BYTES + 1))
    return gzip.decompress(content)
