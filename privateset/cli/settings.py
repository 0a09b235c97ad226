"""`--settings FILE.toml`: a command's flags from a file.

The file's keys are looked up in the command's declaration and become arguments, so they get the same checks as flags
that are typed.
"""

import difflib
import re
import reprlib
import tomllib
from collections.abc import Mapping, Sequence

from privateset.cli.declaration import Command, Flag
from privateset.system.errors import InputError, reason
from privateset.system.files import resolve

# The values of these keys may hold a line break or a tab on purpose.
_FREE_TEXT_KEYS = ("template", "about", "owner", "recipient", "purpose", "label-separator")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def with_settings(commands: Mapping[str, Command], arguments: Sequence[str]) -> list[str]:
    """Add the flags of any `--settings` file to the typed `arguments`, whose first is the command. Typed flags win."""
    paths = _settings_paths(arguments)
    if not paths or arguments[0] not in commands:
        return list(arguments)
    if len(paths) > 1:
        raise InputError("--settings is given twice. Put the keys in one file.")

    name, *typed = arguments
    typed_flags = {argument.partition("=")[0] for argument in typed}
    from_file = _as_arguments(commands[name], _read(paths[0]), typed_flags)
    return [name, *from_file, *typed]


def _settings_paths(arguments: Sequence[str]) -> list[str]:
    """The path of each `--settings PATH` and `--settings=PATH`. A missing one is empty."""
    paths = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, _, attached = argument.partition("=")
        if flag == "--settings":
            paths.append(attached or following)
    return paths


def _read(path: str) -> dict[str, object]:
    try:
        return tomllib.loads(resolve(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read --settings {path}: {reason(error)}. Give a UTF-8 file with lines such as eps = 4, and put "
            "text with backslashes between single quotes."
        ) from None


def _as_arguments(command: Command, settings: Mapping[str, object], typed_flags: set[str]) -> list[str]:
    """Turn the file's `settings` into arguments, leaving out the flags that were typed."""
    arguments = []
    seen = set()
    for written_key, value in settings.items():
        flag = _flag_for(command, written_key)
        if flag.name in seen:
            raise InputError(f"--settings has the key {_key_of(flag)} twice. Keep one.")
        seen.add(flag.name)
        if flag.is_switch and not isinstance(value, bool):
            raise InputError(f"The key {written_key} in --settings must be true or false, not {reprlib.repr(value)}.")

        if flag.spelling in typed_flags:
            continue
        if not flag.is_switch:
            arguments += [f"{flag.spelling}={text}" for text in _as_typed_values(flag, value)]
        elif value:
            arguments.append(flag.spelling)
    return arguments


def _key_of(flag: Flag) -> str:
    return flag.spelling.removeprefix("--")


def _flag_for(command: Command, written_key: str) -> Flag:
    """The flag that a key stands for, whether it is written with hyphens or with underscores."""
    flag_by_key = {_key_of(flag): flag for flag in command.flags if not flag.positional and flag.name != "settings"}
    key = written_key.replace("_", "-")
    if key not in flag_by_key:
        [nearest] = difflib.get_close_matches(key.lower().lstrip("-"), flag_by_key, n=1, cutoff=0)
        raise InputError(
            f"--settings has the key {written_key}, which `privateset {command.name}` does not take. The nearest is "
            f"{nearest}. Keys are flags without their dashes, at the top of the file and under no heading."
        )
    return flag_by_key[key]


def _as_typed_values(flag: Flag, value: object) -> list[str]:
    """What would be typed after the flag, once for each time that the flag would be given."""
    key = _key_of(flag)
    if flag.action == "append_by_column" and isinstance(value, dict):
        return [f"{column}={_between_commas(column, names)}" for column, names in value.items()]
    if flag.action == "append":
        return _items(key, value)
    return [_between_commas(key, value)]


def _between_commas(key: str, value: object) -> str:
    items = _items(key, value)
    if len(items) > 1 and any("," in item for item in items):
        raise InputError(f"A name under {key} in --settings has a comma, which would split it. Rename it.")
    return ",".join(items)


def _items(key: str, value: object) -> list[str]:
    """A key's one value, or each item of its list, as text."""
    items = value if isinstance(value, list) else [value]
    if not items or any(isinstance(item, bool | dict | list) for item in items):
        raise InputError(
            f"The key {key} in --settings must be text, a number or a list of them, not {reprlib.repr(value)}."
        )
    texts = [str(item) for item in items]
    if key not in _FREE_TEXT_KEYS and any(_CONTROL_CHARACTER.search(text) for text in texts):
        raise InputError(
            f"The key {key} in --settings holds a control character, since a backslash between double quotes starts "
            "one. Put text with backslashes between single quotes."
        )
    return texts
