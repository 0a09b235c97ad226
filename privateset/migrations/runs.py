"""Stopped runs of earlier versions: their journal's facts and their checkpoint, turned into today's.

Everything here is plain data, typed `Any` because it is whatever JSON the file held. Each step looks at the form of
what it is given, so that today's files, and files that were upgraded before, pass through unchanged. What is damaged
passes through too, and is refused by the code that reads it.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from privateset.system.version import is_before

Facts = dict[str, Any]

# One flat "recipe" once served every preset of gradient matching, for images and for text. These are the fields that
# only some of today's plans have, with the value that a run meant by leaving one out.
_FAST_FIELDS: Mapping[str, Any] = {
    "start_rounds": 0,
    "start_share": 0.0,
    "start_sample_rate": 1.0,
    "textures": False,
    "augmented": 0,
    "life": 0,
    "trained": 0.0,
    "jitter": 0.0,
    "blur": 0.0,
    "pooled": 0.0,
    "whitening": 0.0,
    "smoothing": 0.0,
    "colour": 1.0,
    "ridge": 0.1,
    "temperature": 8.0,
    "mean_weight": 40.0,
    "head_weight": 8.0,
    "mlp_weight": 0.0,
    "class_weights": [],
    "class_shares": [],
}
_PAPER_FIELDS: Mapping[str, Any] = {"outer": 1, "batches": 1, "inner": 0, "distance": "rows", "shared_augment": False}
_OPTIONAL_FIELDS = {**_FAST_FIELDS, **_PAPER_FIELDS, "tokens": 0}
_FAST_TEXT_FIELDS = ("tokens", "temperature", "mean_weight", "class_shares")
_PAPER_TEXT_FIELDS = ("tokens", "outer", "batches", "inner", "distance")
# The plan of `keywords` once had no fields. It counted no public word, and trained no teacher.
_FIXED_KEYWORD_PLAN: Mapping[str, Any] = {
    "histogram_shares": {"common words": 0.08, "words": 0.38, "phrases": 0.08},
    "counts_share": 0.28,
    "public_words": 0,
    "teacher": None,
}


def _matching_plan(recipe: Facts) -> Facts:
    """The flat recipe, with only the fields of its own preset and kind of data."""
    is_fast = recipe.get("preset") == "fast"
    own_fields: tuple[str, ...]
    if recipe.get("tokens"):
        own_fields = _FAST_TEXT_FIELDS if is_fast else _PAPER_TEXT_FIELDS
    else:
        own_fields = tuple(_FAST_FIELDS if is_fast else _PAPER_FIELDS)
    complete = {"prior": "pixels", **_OPTIONAL_FIELDS, **recipe}
    return {name: value for name, value in complete.items() if name in own_fields or name not in _OPTIONAL_FIELDS}


def _distilling_plan(recipe: Any, settings: Facts) -> Any:
    if not isinstance(recipe, dict):
        return recipe
    if "start_rounds" in recipe and "outer" in recipe:
        return _matching_plan(recipe)
    if settings.get("--preset") == "pretrained":
        return {"labels_share": 0.0, "synthesis_steps": settings.get("--steps"), **recipe}
    return recipe


def _generating_plan(settings: Facts, size: Facts) -> Facts | None:
    """The methods of `generate` once stored no plan, and worked it out again from the settings and the size."""
    class_sizes = size.get("by_class") or [1.0]
    match settings.get("--method"):
        case "merf":
            return {"class_sizes": class_sizes}
        case "keywords":
            return dict(_FIXED_KEYWORD_PLAN)
        case "evolve":
            return {"rounds": settings.get("--rounds"), "class_sizes": class_sizes}
        case "finetune":
            return {
                "units": size.get("units"),
                "epochs": settings.get("--epochs"),
                "batch_size": settings.get("--batch-size"),
                "class_sizes": class_sizes,
            }
    return None


def _upgraded_settings(settings: Facts) -> Facts:
    upgraded = {"command": "distill", **settings}  # The first version had no other command.
    has_text_encoder = upgraded["command"] in ("distill", "publish") and upgraded.get("--model")
    if has_text_encoder:
        upgraded.setdefault("--pooling", "mean")  # An encoder's own choice of pooling was not yet followed.
    if has_text_encoder and upgraded.get("--preset") == "paper" and "--describe" not in upgraded:
        # A row had only token ids, and now has the teacher's features too. Other settings fix the shape of both.
        upgraded.pop("shape", None)
    return upgraded


def upgraded_facts(stored: Mapping[str, Any]) -> Facts:
    """The facts of a stopped run's journal, as this version would have written them."""
    facts = dict(stored)
    settings = _upgraded_settings(facts["settings"])
    facts["settings"] = settings
    facts.setdefault("data", [])  # Where the data was is not known, so any place is accepted.

    if "timetable" in facts:  # The plan of `publish` had a key of its own.
        facts["recipe"] = facts.pop("timetable")
    elif facts.get("recipe") == {} and settings.get("--method") == "keywords":
        facts["recipe"] = dict(_FIXED_KEYWORD_PLAN)
    elif "recipe" in facts:
        facts["recipe"] = _distilling_plan(facts["recipe"], settings)
    elif isinstance(facts.get("size"), dict):
        plan = _generating_plan(settings, facts["size"])
        if plan is not None:
            facts["recipe"] = plan
    if isinstance(facts.get("recipes"), list):
        facts["recipes"] = [_distilling_plan(recipe, settings) for recipe in facts["recipes"]]
    return facts


def upgraded_checkpoint(arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The arrays of a stopped run's checkpoint, as this version would have written them."""
    upgraded = dict(arrays)
    if facts["settings"].get("--method") == "evolve" and "texts" in arrays:
        pool = {"cut": [], **json.loads(arrays["texts"].tobytes())}  # Unfinished texts were not yet marked.
        upgraded["texts"] = np.frombuffer(bytearray(json.dumps(pool).encode()), dtype=np.uint8)
    return upgraded


def predates_questions(facts: Mapping[str, Any]) -> bool:
    """Whether the run began before data was refused for open questions, such as whose its records are.

    Such a run has spent already, under settings that cannot change, so it is let finish. `verify` tells of its faults.
    """
    return is_before(facts["version"], "0.3.0")
