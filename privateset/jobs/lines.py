"""The lists that steer a writer, `--examples`, `--describe`, `--block` and `--allow`, from their files."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from privateset.datasets.convert.labels import class_key
from privateset.datasets.detect.previews import is_table
from privateset.datasets.encodings import decoded, encoding_of
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_text
from privateset.datasets.unlabelled.reading import open_unlabelled
from privateset.privacy.records import Records
from privateset.system.errors import InputError, check_text, reason
from privateset.system.files import StrPath
from privateset.system.labelling import folded
from privateset.system.options import Options

Lines = StrPath | Sequence[str]
Descriptions = StrPath | Mapping[Any, str]
MAX_EXAMPLES = 100
_Options = TypeVar("_Options", bound=Options)


def _read_lines(flag: str, given: Lines) -> Sequence[str]:
    if not isinstance(given, str | os.PathLike):
        return given
    path = Path(given).expanduser()
    if flag == "--examples" and is_table(path) and path.suffix.lower() != ".txt":
        return read_text(path, ReadOptions(no_labels=True)).texts
    try:
        content = path.read_bytes()
        return decoded(content, encoding_of(content, f"{flag} {given}")).splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {flag} {given}: {reason(error)}. Give a text file, one a line.") from None


def _checked_lines(flag: str, given: Lines) -> tuple[str, ...]:
    """Examples may also be a table's texts. Words to block or to allow may also stand between commas."""
    lines = _read_lines(flag, given)
    if flag != "--examples":
        lines = [part for line in lines for part in re.split(r"[,;\t]", str(line))]
    checked = tuple(check_text(f"Each line of {flag}", line) for line in lines if str(line).strip())
    if flag == "--examples" and not 0 < len(checked) <= MAX_EXAMPLES:
        raise InputError(f"--examples has {len(checked):,} texts. Give 1 to {MAX_EXAMPLES}, which must be public.")
    return checked


def _read_descriptions(given: StrPath) -> list[tuple[str, str]]:
    """The label and the description in each row of a table."""
    fix = "--describe takes a table with the columns label and description."
    try:
        with open_unlabelled(given, ReadOptions(text_column=("description",)), shape=()) as table:
            columns = [folded(name) for name in table.columns]
            if columns.count("label") != 1:
                raise InputError(f"{given} must have one column named label.")
            return [(row.cells[columns.index("label")], str(row.content)) for row in table]
    except InputError as error:
        cause, _, _ = str(error).partition(" Name the one")  # That advice is about the records' own flags.
        raise InputError(f"{fix} {cause}") from None


def _checked_descriptions(given: Descriptions) -> dict[str, str]:
    """Each label's description, on one line. Labels are spelt as they are when classes are compared."""
    if not isinstance(given, Mapping | str | os.PathLike):
        raise InputError(f"describe must be a table's path, or a dict from label to description, not {given!r}.")
    pairs = given.items() if isinstance(given, Mapping) else _read_descriptions(given)
    descriptions: dict[str, str] = {}
    for label, description in pairs:
        text = check_text("Each description of --describe", description)
        if descriptions.setdefault(class_key(str(label)), text) != text:
            raise InputError(f"--describe has two descriptions of {label!r}. Keep one.")
    return descriptions


def with_lines(options: _Options) -> _Options:
    """The options with the lines in place of their files."""
    lines: dict[str, Any] = {}
    for name in ("examples", "block", "allow"):
        if name in options.names() and options.is_given(name):
            lines[name] = _checked_lines(f"--{name}", getattr(options, name))
    descriptions = getattr(options, "describe", None)
    if descriptions is not None:
        lines["describe"] = _checked_descriptions(descriptions)
    return replace(options, **lines)


def refuse_private_examples(options: Options, records: Records) -> None:
    examples = set(map(folded, getattr(options, "examples", None) or ()))
    if not examples:
        return
    for text in records.texts:
        if folded(" ".join(text.split())) in examples:
            raise InputError(
                f"One of --examples is a record: {text[:80]!r}. Examples are published, and get no protection. Give "
                "texts that you wrote yourself."
            )
