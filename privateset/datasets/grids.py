"""Rows of text cells from the formats that have types: JSON Lines and xlsx. `frames` has Parquet."""

import datetime
import io
import json
import math
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from privateset.datasets.findings import BadRecordError
from privateset.datasets.limits import MAX_TABLE_BYTES
from privateset.system.labelling import folded

# A row's number as an editor shows it, and its cells or why it has none.
Row = tuple[int, list[str] | BadRecordError]


@dataclass(frozen=True)
class Columns:
    """What a sound row looks like: its number of cells, its labels' and unit's places, and the folded classes."""

    width: int
    labels: tuple[int, ...]
    classes: frozenset[str]
    unit: int | None = None

    def fit(self, row: list[str]) -> bool:
        return len(row) >= self.width and not any(cell.strip() for cell in row[self.width :])


@dataclass(frozen=True)
class Grid:
    """One way to read a file, or one `sheet`. `rows` gets the columns, or None while the header is looked for.

    `patchy` are the folded names in the header that only some records have, and `images` those whose type is an image.
    A grid that is `named` has its header as its first row, whatever the file holds.
    """

    rows: Callable[[Columns | None], Iterable[Row]]
    sheet: str = ""
    patchy: frozenset[str] = frozenset()
    images: tuple[str, ...] = ()
    named: bool = False


class NotText(str):
    """A cell that holds a list, an object, bytes or a spreadsheet's error. It matters only if its column is used."""

    value: Any = None

    @classmethod
    def of(cls, kind: str, value: Any) -> "NotText":
        cell = cls(kind)
        cell.value = value
        return cell


def check_unpacked(size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_TABLE_BYTES // 2**30} GiB")


def as_text(value: Any) -> str:
    """A typed value as a person would have typed it."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return NotText.of("bytes", value)
    if isinstance(value, list | tuple | dict | Image.Image) or bool(getattr(value, "shape", None)):
        return NotText.of("a list or an object", value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)


def as_plain_text(cell: str) -> str:
    """A cell that no record is made from: a list or an object as JSON, and nothing for bytes or an image."""
    if not isinstance(cell, NotText):
        return cell
    value = cell.value.tolist() if getattr(cell.value, "ndim", 0) == 1 else cell.value
    try:
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return ""


def _object(number: int, found: Any) -> tuple[int, dict[str, Any] | BadRecordError]:
    return number, found if isinstance(found, dict) else BadRecordError(
        "It is not a JSON object. Put one on each line."
    )


def _parsed(text: str) -> Any:
    """Numbers stay as typed."""
    try:
        return json.loads(text, parse_int=str, parse_float=str, strict=False)
    except (ValueError, RecursionError):
        return None


def json_lines(text: str) -> list[Grid]:
    """One object a line, or one list of them. The header is every key that occurs."""
    listed = text.lstrip().startswith("[")
    if listed and isinstance(whole := _parsed(text), list):
        objects = [_object(number, found) for number, found in enumerate(whole, 1)]
    elif listed and _parsed(text.lstrip().splitlines()[0]) is None:  # One broken record must not unmake the list.
        raise ValueError("it starts as a JSON list, and is not a valid one")
    else:
        lines = enumerate(re.split(r"\r\n?|\n", text), 1)
        objects = [_object(number, _parsed(line)) for number, line in lines if line.strip()]
    records = [found for _, found in objects if isinstance(found, dict)]
    header: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for key, count in Counter(key for found in records for key in found).items():
        header[folded(key)] = folded(key) if folded(key) in header else key  # The first record's spelling does not win.
        counts[folded(key)] += count

    def cells(found: dict[str, Any]) -> list[str] | BadRecordError:
        by_name = {folded(key): value for key, value in found.items()}
        if len(by_name) < len(found):
            return BadRecordError("It has two keys that differ only in letter case or spaces. Rename one.")
        return [as_text(by_name.get(name)) for name in header]

    def rows(_: object) -> Iterator[Row]:
        yield 0, list(header.values())
        yield from ((number, cells(found) if isinstance(found, dict) else found) for number, found in objects)

    return [Grid(rows, patchy=frozenset(name for name in header if counts[name] < len(records)), named=True)]


def workbook(content: bytes) -> list[Grid]:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
        book = load_workbook(io.BytesIO(content), read_only=True, data_only=True)

    def shown(cell: Any) -> str:
        if cell.data_type == "e":
            return NotText(f"the error {cell.value}")
        padded = isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format or "")
        return str(cell.value).zfill(len(cell.number_format)) if padded else unescape(as_text(cell.value))

    def rows(sheet: Any, _: object) -> Iterator[Row]:
        sheet.reset_dimensions()  # Some programs state a size that would cut the sheet short.
        yield from enumerate((list(map(shown, row)) for row in sheet.iter_rows()), 1)

    return [Grid(partial(rows, sheet), sheet.title) for sheet in book.worksheets]
