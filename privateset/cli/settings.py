"""`--settings FILE.toml`: a command's flags from a file. They become arguments, and so get the same checks."""

import argparse
import difflib
import re
import reprlib
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

from privateset.system.errors import InputError, reason
from privateset.system.files import resolve

# These may hold a line break or a tab on purpose.
_FREE_TEXT = ("template", "about", "owner", "recipient", "purpose", "label-separator")


def _read(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(resolve(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read --settings {path}: {reason(error)}. Give a UTF-8 file with lines such as eps = 4, and put "
            "text with backslashes between single quotes."
        ) from None


def _values(key: str, value: Any, repeats: bool) -> list[str]:
    """A list stands between commas, unless its flag may repeat. `classes` may be a table, by column."""
    if key == "classes" and isinstance(value, dict):
        return [f"{column}={_values(column, names, False)[0]}" for column, names in value.items()]
    items = value if isinstance(value, list) else [value]
    if not items or any(isinstance(item, bool | dict | list) for item in items):
        raise InputError(
            f"The key {key} in --settings must be text, a number or a list of them, not {reprlib.repr(value)}."
        )
    if key not in _FREE_TEXT and any(re.search(r"[\x00-\x1f]", str(item)) for item in items):
        raise InputError(
            f"The key {key} in --settings holds a control character, since a backslash between double quotes starts "
            "one. Put text with backslashes between single quotes."
        )
    if not repeats and len(items) > 1 and any("," in str(item) for item in items):
        raise InputError(f"A name under {key} in --settings has a comma, which would split it. Rename it.")
    return list(map(str, items)) if repeats else [",".join(map(str, items))]


def _arguments(command: argparse.ArgumentParser, settings: dict[str, Any], typed: set[str]) -> Iterator[str]:
    flags = {name[2:]: action for name, action in command._option_string_actions.items() if name.startswith("--")}
    flags, seen = {key: action for key, action in flags.items() if key not in ("help", "settings")}, set[str]()
    for written, value in settings.items():
        if (key := written.replace("_", "-")) not in flags:
            [nearest] = difflib.get_close_matches(key.lower().lstrip("-"), flags, 1, 0)
            raise InputError(
                f"--settings has the key {written}, which `{command.prog}` does not take. The nearest is {nearest}. "
                "Keys are flags without their dashes, at the top of the file and under no heading."
            )
        if key in seen:
            raise InputError(f"--settings has the key {key} twice. Keep one.")
        seen.add(key)
        if flags[key].nargs == 0 and not isinstance(value, bool):
            raise InputError(f"The key {written} in --settings must be true or false, not {reprlib.repr(value)}.")
        if f"--{key}" in typed:
            continue
        if flags[key].nargs == 0:
            yield from [f"--{key}"] * value
        else:
            yield from (
                f"--{key}={text}" for text in _values(key, value, isinstance(flags[key], argparse._AppendAction))
            )


def with_settings(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> list[str]:
    """The arguments, with those of the file that were not typed too."""
    [commands] = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    paths = [
        word.partition("=")[2] or following
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
        if word.partition("=")[0] == "--settings"
    ]
    if not paths or arguments[0] not in commands:
        return list(arguments)
    if len(paths) > 1:
        raise InputError("--settings is given twice. Put the keys in one file.")
    typed = {word.partition("=")[0] for word in arguments}
    return [arguments[0], *_arguments(commands[arguments[0]], _read(paths[0]), typed), *arguments[1:]]
