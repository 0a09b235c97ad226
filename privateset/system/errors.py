"""The errors that a user can act on, and the checks of single values that raise them."""

import errno
import numbers
import unicodedata
from collections.abc import Collection, Sequence
from typing import TypeVar

_Value = TypeVar("_Value")

_MAX_TEXT_LENGTH = 1000
# Unicode's categories for control characters and for lone surrogates, which cannot be written as UTF-8.
_UNPRINTABLE_CATEGORIES = ("Cc", "Cs")
# On a CPU, torch reports a lack of memory only by words such as these, in a plain `RuntimeError`.
_OUT_OF_MEMORY_WORDS = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")


class InputError(ValueError):
    """Bad input or a refused request. The message names the cause and the fix. Nothing was spent or overwritten."""


class StoppedError(RuntimeError):
    """A run could not go on after it had begun to spend. The message says how to resume it."""


def check_whole(flag: str, value: object, least: int = 1, most: int = 10**9) -> int:
    """A flag's value as an integer from `least` to `most`, or a refusal."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{flag} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def check_number(flag: str, value: object, least: float, most: float) -> float:
    """A flag's value as a float from `least` to `most`, or a refusal."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{flag} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def check_text(flag: str, value: object) -> str:
    """A flag's value as one line of printable text, or a refusal. Each run of white space becomes one space."""
    line = " ".join(value.split()) if isinstance(value, str) else ""
    is_printable = all(unicodedata.category(character) not in _UNPRINTABLE_CATEGORIES for character in line)
    if not (0 < len(line) <= _MAX_TEXT_LENGTH and is_printable):
        raise InputError(
            f"{flag} must be text of 1 to {_MAX_TEXT_LENGTH:,} printable characters, not {str(value)[:80]!r}."
        )
    return line


def check_choice(flag: str, value: _Value, choices: Collection[object]) -> _Value:
    """A flag's value if it is one of `choices`, or a refusal."""
    if value not in list(choices):  # A set or a dict would raise `TypeError` for a value that cannot be hashed.
        raise InputError(f"{flag} must be one of {', '.join(map(str, choices))}, not {value!r}.")
    return value


def refuse_text_flags(**flags: object) -> None:
    """For data that is images: refuse the first of these flags for text that has a value."""
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"The data is images, and --{name.replace('_', '-')} is for text. Leave it out.")


def multi_label_refusal(what: str) -> InputError:
    """The error for multi-label data that is given to `what`, a method or a flag that cannot take it."""
    return InputError(
        f"{what} needs one label a record, and these may have several. Use publish or, for images, distill --preset "
        "pretrained, which take several. If each record has exactly one of --labels, add --one-hot."
    )


def listed(names: Sequence[str], most: int = 100) -> str:
    """Names between commas, for a message. Those after the first `most` are only counted."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        shown += f" and {len(names) - most:,} more"
    return shown


def reason(error: BaseException) -> str:
    """One line, with no full stop, that says what went wrong in code that is not ours."""
    text = str(error).strip()
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror
    if not text:
        return type(error).__name__
    return text.splitlines()[0].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error of Python, the operating system or torch reports a lack of memory."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if type(error).__name__ == "OutOfMemoryError":  # This is torch's, and `--help` must not import torch.
        return True
    return type(error) is RuntimeError and any(words in str(error) for words in _OUT_OF_MEMORY_WORDS)
