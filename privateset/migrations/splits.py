"""Splits of earlier versions. One with no settings can be inspected and scored on, and nothing may be spent on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def upgraded_split_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 did not say how the split's own source was read."""
    return {"source": {}, **stored}


def question_about_split_without_settings(folder: Path, settings_name: str) -> str:
    return (
        f"{folder} has no {settings_name}, so it was split by version 0.2.0, in which one record could move "
        "others between the tables. A release from it would have no guarantee. Run privateset split again on the "
        "original files."
    )
