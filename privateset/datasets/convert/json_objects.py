"""One JSON value as a record, which may be a task of Label Studio's."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from privateset.datasets.findings import BadRecordError

JsonObject = dict[str, Any]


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


def record_of(value: Any, is_label_studio: bool) -> JsonObject:
    if not isinstance(value, dict):
        raise BadRecordError("It is not a JSON object. Put one on each line.")
    return _flattened_task(value) if is_label_studio else value
