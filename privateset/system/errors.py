"""The errors that a user can act on, and the checks of single values that raise them."""

import errno
import numbers
import unicodedata
from collections.abc import Collection, Sequence
from typing import TypeVar

_Value = TypeVar("_Value")


class InputError(ValueError):
    """Bad input or a refused request. The message names the cause and the fix; nothing was spent or overwritten."""


class StoppedError(RuntimeError):
    """A run could not go on after it had begun to spend. The message says how to resume it."""


def check_whole(flag: str, value: object, least: int = 1, most: int = 10**9) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{flag} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def check_number(flag: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{flag} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def check_text(flag: str, value: object) -> str:
    """One line."""
    line = " ".join(value.split()) if isinstance(value, str) else ""
    if not 0 < len(line) <= 1000 or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in line):
        raise InputError(f"{flag} must be text of 1 to 1,000 printable characters, not {str(value)[:80]!r}.")
    return line


def check_choice(flag: str, value: _Value, choices: Collection[object]) -> _Value:
    if value not in list(choices):
        raise InputError(f"{flag} must be one of {', '.join(map(str, choices))}, not {value!r}.")
    return value


def refuse_text_flags(**given: object) -> None:
    if named := [name for name, value in given.items() if value is not None]:
        raise InputError(f"The data is images, and --{named[0].replace('_', '-')} is for text. Leave it out.")


def listed(names: Sequence[str], most: int = 100) -> str:
    """Names between commas, for a message."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        shown += f" and {len(names) - most:,} more"
    return shown


def reason(error: BaseException) -> str:
    """One line that says what went wrong in code that is not ours."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error).strip()
    return text.splitlines()[0].rstrip(".") if text else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch says so only in the text of a `RuntimeError`."""
    signs = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    said = type(error).__name__ == "OutOfMemoryError" or (
        type(error) is RuntimeError and any(sign in str(error) for sign in signs)
    )
    return said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def multi_label_refusal(what: str) -> InputError:
    return InputError(
        f"{what} needs one label a record, and these may have several. Use publish or, for images, distill --preset "
        "pretrained, which take several. If each record has exactly one of --labels, add --one-hot."
    )
