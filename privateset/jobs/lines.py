"""The lists that steer a writer, `--examples`, `--block` and `--allow`, from their files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from privateset.datasets.delimited import as_unicode
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_text
from privateset.datasets.tables import is_table
from privateset.privacy.records import Records
from privateset.system.errors import InputError, check_text, reason
from privateset.system.files import StrPath
from privateset.system.labelling import folded
from privateset.system.options import Options

Lines = StrPath | Sequence[str]
MAX_EXAMPLES = 100
_Options = TypeVar("_Options", bound=Options)


def _lines(flag: str, given: Lines) -> tuple[str, ...]:
    """Examples may also be a table's texts. Words to block or to allow may also stand between commas."""
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if flag == "--examples" and is_table(path) and path.suffix.lower() != ".txt":
            given = read_text(path, ReadOptions(no_labels=True)).texts
        else:
            try:
                given = as_unicode(path.read_bytes())[0].splitlines()
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"Cannot read {flag} {given}: {reason(error)}. Give a text file, one a line."
                ) from None
    if flag != "--examples":
        given = [part for line in given for part in str(line).translate(dict.fromkeys(b";\t", ",")).split(",")]
    found = tuple(check_text(f"Each line of {flag}", line) for line in given if str(line).strip())
    if flag == "--examples" and not 0 < len(found) <= MAX_EXAMPLES:
        raise InputError(f"--examples has {len(found):,} texts. Give 1 to {MAX_EXAMPLES}, which must be public.")
    return found


def with_lines(options: _Options) -> _Options:
    """With the lines in place of their files."""
    given = {name: getattr(options, name, None) for name in ("examples", "block", "allow")}
    return replace(options, **{name: _lines(f"--{name}", value) for name, value in given.items() if value is not None})


def refuse_private_examples(options: Options, held: Records) -> None:
    examples = set(map(folded, getattr(options, "examples", None) or ()))
    if examples and (text := next((t for t in held.texts if folded(" ".join(t.split())) in examples), None)):
        raise InputError(
            f"One of --examples is a record: {text[:80]!r}. Examples are published, and get no protection. Give "
            "texts that you wrote yourself."
        )
