"""Writing CSV cells that a spreadsheet shows as text, and reading them back."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_RISKY = ("=", "+", "-", "@", "'", "\t", "\r")


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the text as a formula. Dropping it again gives the text back."""
    return f"'{text}" if text.startswith(_RISKY) and not re.fullmatch(r"-[1-9]\d*", text) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'")


def write_rows(path: Path, rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
