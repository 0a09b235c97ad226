"""Delimited text as people and spreadsheets save it. Every cell stays text."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from privateset.datasets.findings import Findings
from privateset.datasets.options import MAX_CELL, folded
from privateset.errors import InputError, reason

_TITLE_ROWS = 30
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Table:
    """The header's names, folded, and each row below it with its number as a spreadsheet shows it."""

    header: list[str]
    rows: Iterator[tuple[int, list[str]]]


def _decode(path: Path, findings: Findings) -> str:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        findings.notice(f"{path.name} is not UTF-8, and was read as Windows-1252.")
        return content.decode("cp1252")


def _rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Unless `strict`, an unclosed quote swallows the rows after it in silence."""
    number = 0
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for number, row in enumerate(reader, 1):
            if any(len(cell) > MAX_CELL for cell in row):
                raise csv.Error(f"a cell has more than {MAX_CELL:,} characters")
            if any(cell.strip() for cell in row):
                yield number, row
    except csv.Error as error:
        raise InputError(f"Cannot read {path} near row {number + 1}: {error}. Look for an unclosed quote.") from None


def read_table(path: Path, required: Sequence[str], findings: Findings) -> Table:
    """Find the header, which is the first row that has the `required` columns under any usual delimiter."""
    try:
        text = _decode(path, findings)
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {reason(error)}. Save it as a UTF-8 CSV.") from None
    declared = re.match(r'"?sep=(.)"?[\r\n]', text, re.I)
    wanted, closest = {folded(name) for name in required}, list[str]()
    for delimiter in declared[1] if declared else _DELIMITERS:
        for skipped, (number, row) in enumerate(islice(_rows(path, text, delimiter, strict=False), _TITLE_ROWS)):
            header = [folded(cell) for cell in row]
            if wanted <= set(header):
                if twice := [name for name in wanted if header.count(name) > 1]:
                    raise InputError(f"{path} has two columns named {twice[0]!r} in row {number}. Rename one.")
                findings.notice("Skipped {count} rows above the header.", skipped - bool(declared))
                return Table(header, islice(_rows(path, text, delimiter, strict=True), skipped + 1, None))
            if (len(wanted & set(header)), len(row)) > (len(wanted & set(map(folded, closest))), len(closest)):
                closest = row
    raise InputError(
        f"{path} needs the columns {', '.join(required)}, and has {', '.join(closest)[:500] or 'none'}. "
        "Rename them, or name yours with --label-column and --unit."
    )
