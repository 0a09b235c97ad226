"""Standard output, standard error and the exit status."""

import io
import json
import logging
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from privateset.system.errors import InputError, StoppedError, reason
from privateset.system.memory import keep_freed_memory, needing_memory


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    text: str
    failed: bool = False


def _printable(text: str) -> str:
    """File and class names are the user's text, and must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _printable(("Note: " if record.name == "privateset.input" else "") + record.getMessage())


def paragraphs(text: str) -> str:
    return "\n\n".join(textwrap.fill(part, 100) for part in text.split("\n\n"))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.data, allow_nan=False))
    if report.failed or not as_json:
        print(_printable(report.text), file=sys.stderr if as_json else sys.stdout)


def guarded(run: Callable[[], int]) -> int:
    """Run a command with its messages on standard error, and turn the errors that a user can act on into a status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Not every console can show ε.
            stream.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("privateset"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    before = log.level, log.propagate
    keep_freed_memory()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # Libraries that we import add handlers of their own to the root logger.
    try:
        with needing_memory("This command", "Use a machine with more memory, or smaller settings."):
            return run()
    except (InputError, StoppedError) as error:
        log.error("Error: %s", error)
        return 2 if isinstance(error, InputError) else 3
    except OSError as error:
        log.error("Error: %s: %s. Check the path and its permissions.", error.filename or "a file", reason(error))
        return 2
    except KeyboardInterrupt as interrupt:
        log.error(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        return 130
    finally:
        log.removeHandler(handler)
        log.level, log.propagate = before
