"""Rows of JSON: one object on each line, one list of objects, or Label Studio's list of tasks."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from privateset.datasets.convert.json_objects import record_of
from privateset.datasets.encodings import decoded
from privateset.datasets.findings import BadRecordError
from privateset.datasets.spec import Json
from privateset.datasets.tables.raw import RawRow, content_of, is_blank
from privateset.system.labelling import folded

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # Numbers stay as they were typed.


def parsed(text: str) -> Any:
    """The JSON value of `text`, or None if it has none."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return None


def numbered_values(text: str, is_list: bool) -> Iterator[tuple[int, Any]]:
    if is_list:
        return enumerate(_DECODER.decode(text), 1)
    lines = enumerate(re.split(r"\r\n?|\n", text), 1)
    return ((number, parsed(line)) for number, line in lines if line.strip())


def json_rows(path: Path, layout: Json, header: Sequence[str], keep_blank: bool) -> Iterator[RawRow]:
    """Each record's values for the keys in `header`, which match in any letter case."""
    keys = [folded(name) for name in header]
    for number, value in numbered_values(decoded(content_of(path), layout.encoding), layout.is_list):
        try:
            record = record_of(value, layout.is_label_studio)
            by_key = {folded(key): value for key, value in record.items()}
            if len(by_key) < len(record):
                raise BadRecordError("It has two keys that differ only in letter case or spaces. Rename one.")
        except BadRecordError as error:
            yield number, error
            continue
        if keep_blank or not is_blank(record.values()):
            yield number, [by_key.get(key) for key in keys]
