"""Standard output, standard error and the exit status."""

import io
import json
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from privateset.system.errors import InputError, StoppedError, reason
from privateset.system.memory import keep_freed_memory, needing_memory

# The exit statuses of a command that did not finish. The manual promises them.
EXIT_REFUSED = 2
EXIT_STOPPED = 3
EXIT_INTERRUPTED = 130

LINE_WIDTH = 100
# Every control character but the line break.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

_log = logging.getLogger("privateset")

# An object that `--json` prints. Its values are whatever JSON can hold.
Json = dict[str, Any]


@dataclass(frozen=True)
class Output:
    """What a command prints: `data` with `--json`, and `text` without. If it `failed`, the exit status is 1."""

    data: Json
    text: str
    failed: bool = False


def paragraphs(text: str) -> str:
    """Wrap each paragraph of `text`. Paragraphs stand between empty lines."""
    return "\n\n".join(textwrap.fill(paragraph, LINE_WIDTH) for paragraph in text.split("\n\n"))


def warning_paragraphs(warnings: Iterable[str]) -> list[str]:
    return [paragraphs(f"Warning: {warning}") for warning in warnings]


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 run" or "3 runs"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows of equal length, with the first column aligned to the left and the others to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0])]
        cells += [cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def show(output: Output, as_json: bool) -> None:
    """Print a command's output. With `as_json` only the JSON goes to standard output, and a failure is still told."""
    if not as_json:
        print(_printable(output.text))
        return
    print(json.dumps(output.data, allow_nan=False))
    if output.failed:
        print(_printable(output.text), file=sys.stderr)


def guarded(run: Callable[[], int]) -> int:
    """Run a command with its messages on standard error, and turn the errors that a user can act on into a status."""
    _escape_unencodable_characters()
    keep_freed_memory()
    with _logging_to_standard_error():
        try:
            with needing_memory("This command", "Use a machine with more memory, or smaller settings."):
                return run()
        except InputError as error:
            _log.error("Error: %s", error)
            return EXIT_REFUSED
        except StoppedError as error:
            _log.error("Error: %s", error)
            return EXIT_STOPPED
        except OSError as error:
            _log.error("Error: %s: %s. Check the path and its permissions.", error.filename or "a file", reason(error))
            return EXIT_REFUSED
        except KeyboardInterrupt as interrupt:
            # A run that had begun to spend adds a note on how to resume it.
            notes = getattr(interrupt, "__notes__", ())
            _log.error(" ".join(["Interrupted.", *notes]))
            return EXIT_INTERRUPTED


def _escape_unencodable_characters() -> None:
    """Not every console can show ε."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _printable(text: str) -> str:
    """Escape control characters. File and class names are the user's text, and must not steer the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _MessageFormatter(logging.Formatter):
    """Shows a message alone, and marks those about the user's own input as notes."""

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.name == "privateset.input":
            message = f"Note: {message}"
        return _printable(message)


@contextmanager
def _logging_to_standard_error() -> Iterator[None]:
    """Show the package's messages within the block, then leave its logger as it was."""
    handler = logging.StreamHandler()
    handler.setFormatter(_MessageFormatter())
    earlier_level = _log.level
    earlier_propagate = _log.propagate
    _log.addHandler(handler)
    _log.setLevel(logging.INFO)
    # Libraries that we import add handlers of their own to the root logger, which would show each message twice.
    _log.propagate = False
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(earlier_level)
        _log.propagate = earlier_propagate
