"""Users' regular expressions, which may be malformed or may backtrack without end."""

import re
import warnings
from functools import cache
from typing import TYPE_CHECKING

from privateset.system.errors import InputError

if TYPE_CHECKING:
    import regex

MAX_PATTERN_LENGTH = 1000
# The regex library writes a counted repeat out in full, so nested ones could fill the memory.
MAX_REPEATS = 10_000
SECONDS_FOR_A_PATH = 1.0


def _repeats(pattern: str) -> int:
    """An upper bound on how often the pattern's counted repeats, such as {8}, multiply any part of it."""
    product = 1
    for count in re.findall(r"\)[?*+]?\{(\d+)", pattern):
        product *= max(1, int(count))
    return product * max(map(int, re.findall(r"\{(\d+)", pattern)), default=1)


def compiled(flag: str, pattern: str) -> "regex.Pattern[str]":
    """Compile the value of `flag`, in the syntax of Python's `re`."""
    import regex  # It is slow to import, and `--help` does not need it.

    if not isinstance(pattern, str) or len(pattern) > MAX_PATTERN_LENGTH:
        raise InputError(f"{flag} must be a regular expression of at most {MAX_PATTERN_LENGTH:,} characters.")
    try:
        return _compiled(pattern)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise InputError(rf"{flag} is not a regular expression: {error}. Write one such as 'patient(\d+)'.") from None


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex

    with warnings.catch_warnings(action="ignore"):
        re.compile(pattern)
    if _repeats(pattern) > MAX_REPEATS:
        raise ValueError(f"it repeats a part more than {MAX_REPEATS:,} times")
    return regex.compile(pattern)


def first_group(flag: str, pattern: str, path: str) -> str | None:
    """The pattern's first group in `path`, or its whole match if it has no group."""
    expression = compiled(flag, pattern)
    try:
        match = expression.search(path, timeout=SECONDS_FOR_A_PATH)
    except TimeoutError:
        raise InputError(
            f"{flag} takes too long on {path[:160]}. Write it without a repeat inside a repeat, such as (a+)+."
        ) from None
    if match is None:
        return None
    return match[min(1, expression.groups)]
