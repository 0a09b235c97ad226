"""Splits of earlier versions. They can be inspected and scored on, and nothing may be spent on them."""

from pathlib import Path


def question_about_split_without_settings(folder: Path, settings_name: str) -> str:
    return (
        f"{folder} has no {settings_name}, so it was split by version 0.2.0, in which one record could move "
        "others between the tables. A release from it would have no guarantee. Run privateset split again on the "
        "original files."
    )
