"""Rows of JSON: one object on each line, one list of objects, or Label Studio's list of tasks."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from privateset.datasets.encodings import decoded
from privateset.datasets.findings import BadRecordError
from privateset.datasets.spec import Json
from privateset.datasets.tables.raw import RawRow, content_of, is_blank
from privateset.system.labelling import folded

JsonObject = dict[str, Any]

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


def _choices(annotation: Mapping[str, Any]) -> dict[str, list[str]]:
    """What one annotator chose, by the name of each question, and under `label` for all the questions."""
    choices: dict[str, list[str]] = defaultdict(list)
    for result in annotation["result"]:
        if "choices" in result["value"]:
            for name in {"label", result.get("from_name", "label")}:
                choices[name] += result["value"]["choices"]
    return {name: sorted(chosen) for name, chosen in choices.items()}


def _flattened_task(task: JsonObject) -> JsonObject:
    try:
        answers = [_choices(annotation) for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        record = {"label": None} | task["data"]
    except (LookupError, TypeError, AttributeError):
        raise BadRecordError("It is not a task as Label Studio exports one. Export it again.") from None
    if any(answer != answers[0] for answer in answers):
        raise BadRecordError("The task's annotations disagree. Keep one of them.")
    for name, chosen in answers[0].items() if answers else ():
        record[name] = chosen[0] if len(chosen) == 1 else chosen
    return record


def record_of(value: Any, layout: Json) -> JsonObject:
    if not isinstance(value, dict):
        raise BadRecordError("It is not a JSON object. Put one on each line.")
    return _flattened_task(value) if layout.is_label_studio else value


def json_rows(path: Path, layout: Json, header: Sequence[str], keep_blank: bool) -> Iterator[RawRow]:
    """Each record's values for the keys in `header`, which match in any letter case."""
    keys = [folded(name) for name in header]
    for number, value in numbered_values(decoded(content_of(path), layout.encoding), layout.is_list):
        try:
            record = record_of(value, layout)
            by_key = {folded(key): value for key, value in record.items()}
            if len(by_key) < len(record):
                raise BadRecordError("It has two keys that differ only in letter case or spaces. Rename one.")
        except BadRecordError as error:
            yield number, error
            continue
        if keep_blank or not is_blank(record.values()):
            yield number, [by_key.get(key) for key in keys]
