"""Writing CSV cells that a spreadsheet shows as text, and reading them back."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from privateset.system.labelling import folded

_RISKY_STARTS = ("=", "+", "-", "@", "'", "\t", "\r")
# A spreadsheet that splits at semicolons or tabs starts a new cell inside ours, and does so at a line break too.
_AFTER_SEPARATOR = r"(?<=[;\t\r\n])"
_BEFORE_FORMULA = r"""(?=['" ]*[=+\-@])"""
_INNER_FORMULA = re.compile(_AFTER_SEPARATOR + _BEFORE_FORMULA)
_INNER_ESCAPE = re.compile(f"{_AFTER_SEPARATOR}'{_BEFORE_FORMULA}")


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the text as a formula. `from_cell` gives the text back."""
    cell = _INNER_FORMULA.sub("'", text)
    if text.startswith(_RISKY_STARTS) and not re.fullmatch(r"-[1-9]\d*", text):
        return f"'{cell}"
    return cell


def from_cell(cell: str) -> str:
    return _INNER_ESCAPE.sub("", cell.removeprefix("'"))


def unused_name(name: str, taken: Iterable[str]) -> str:
    """`name`, with a number after it if one of the `taken` columns has it in any letter case."""
    taken = set(map(folded, taken))
    candidate = name
    number = 1
    while folded(candidate) in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def write_rows(path: Path, rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(rows)
