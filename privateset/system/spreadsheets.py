"""Writing CSV cells that a spreadsheet shows as text, and reading them back."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from privateset.system.labelling import folded

# A spreadsheet may run a cell that starts with one of these. The apostrophe is here because it is our own escape.
_RISKY_STARTS = ("=", "+", "-", "@", "'", "\t", "\r")
# A negative whole number is no formula, and a label such as -1 should stay as it is.
_NEGATIVE_INTEGER = re.compile(r"-[1-9]\d*")
# A spreadsheet that splits at semicolons or tabs starts a new cell inside ours, and does so at a line break too.
_AFTER_SEPARATOR = r"(?<=[;\t\r\n])"
_BEFORE_FORMULA = r"""(?=['" ]*[=+\-@])"""
_INNER_FORMULA = re.compile(_AFTER_SEPARATOR + _BEFORE_FORMULA)
_INNER_ESCAPE = re.compile(f"{_AFTER_SEPARATOR}'{_BEFORE_FORMULA}")


def as_cell(text: str) -> str:
    """A text as a CSV cell, with an apostrophe wherever a spreadsheet could take what follows for a formula."""
    cell = _INNER_FORMULA.sub("'", text)
    if text.startswith(_RISKY_STARTS) and not _NEGATIVE_INTEGER.fullmatch(text):
        return f"'{cell}"
    return cell


def from_cell(cell: str) -> str:
    """The text that `as_cell` was given."""
    return _INNER_ESCAPE.sub("", cell.removeprefix("'"))


def unused_name(name: str, taken: Iterable[str]) -> str:
    """`name`, with a number after it if one of the `taken` columns has it in any letter case."""
    folded_names = set(map(folded, taken))
    candidate = name
    number = 1
    while folded(candidate) in folded_names:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def write_rows(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Write cells as a CSV file in UTF-8. The caller escapes any that need it, with `as_cell`."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(rows)
