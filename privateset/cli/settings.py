"""`--settings FILE.toml`: flags from a file, of which each command takes those that concern it.

A key at the top is for every command that has such a flag, and one under a heading such as `[distill]` for that command
alone. The keys become arguments, so they get the same checks as flags that are typed.
"""

import difflib
import re
import reprlib
import tomllib
from collections.abc import Collection, Mapping, Sequence

from privateset.cli.declaration import Command, Flag
from privateset.system.errors import InputError, reason
from privateset.system.files import resolve
from privateset.system.options import flag_of
from privateset.system.reading_flags import ReadingFlags

# The values of these keys may hold a line break or a tab on purpose.
_FREE_TEXT_KEYS = ("template", "about", "owner", "recipient", "purpose", "label-separator")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
# Commands that spend nothing mean other things by these keys. In a shared file, they are the run's.
_KEYS_OF_A_RUN = (
    "out",
    "overwrite",
    "eps",
    "method",
    "preset",
    "arch",
    "model",
    "encoder",
    "encoder-size",
    "samples",
    "steps",
    "epochs",
)
# These are all that concern the page which `report` makes to be sent.
_KEYS_OF_PUBLIC_REPORT = ("out", "overwrite", "json")

Settings = dict[str, object]


def with_settings(commands: Mapping[str, Command], arguments: Sequence[str]) -> list[str]:
    """Add the flags of any `--settings` file to the typed `arguments`, whose first is the command. Typed flags win."""
    paths = _settings_paths(arguments)
    if not paths or arguments[0] not in commands:
        return list(arguments)
    if len(paths) > 1:
        raise InputError("--settings is given twice. Put the keys in one file.")

    name, *typed = arguments
    typed_flags = {argument.partition("=")[0] for argument in typed}
    settings = _settings_for(commands, name, _read(paths[0]), typed)
    from_file = _as_arguments(commands[name], settings, typed_flags)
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


def _flags_by_key(command: Command) -> dict[str, Flag]:
    return {_key_of(flag): flag for flag in command.flags if not flag.positional and flag.name != "settings"}


def _with_known_keys(settings: Settings, known: Collection[str], taken_by: str) -> Settings:
    """The settings by their keys with hyphens, or a refusal of a key that is unknown or stands twice."""
    checked: Settings = {}
    for written_key, value in settings.items():
        key = written_key.replace("_", "-")
        if key not in known:
            [nearest] = difflib.get_close_matches(key.lower().lstrip("-"), known, n=1, cutoff=0)
            raise InputError(
                f"--settings has the key {written_key}, which {taken_by}. The nearest is {nearest}. Keys are flags "
                "without their dashes, at the top of the file or under a command's name, such as [distill]."
            )
        if key in checked:
            raise InputError(f"--settings has the key {key} twice. Keep one.")
        checked[key] = value
    return checked


def _settings_for(commands: Mapping[str, Command], name: str, content: Settings, typed: Sequence[str]) -> Settings:
    """What concerns the command `name`. Every key of the file is checked, whichever command it is for."""
    by_command = {}
    at_top = {}
    for key, value in content.items():
        if key in commands and isinstance(value, dict):
            taken_by = f"`privateset {key}` does not take"
            by_command[key] = _with_known_keys(value, _flags_by_key(commands[key]), taken_by)
        else:
            at_top[key] = value
    every_key = {key for command in commands.values() for key in _flags_by_key(command)}
    at_top = _with_known_keys(at_top, sorted(every_key | commands.keys()), "no command takes")
    if misplaced := sorted(at_top.keys() - every_key):
        raise InputError(f"In --settings, {misplaced[0]} is a command. Write it as a heading: [{misplaced[0]}].")

    own_keys = _flags_by_key(commands[name]).keys()
    settings = {key: value for key, value in at_top.items() if key in own_keys}
    is_shared = bool(by_command) or len(settings) < len(at_top)
    if is_shared and "total-eps" not in own_keys:  # Only `inspect` and the commands that spend have that flag.
        settings = {key: value for key, value in settings.items() if key not in _KEYS_OF_A_RUN}
    if name == "inspect":
        settings |= _of_the_run(by_command, own_keys, typed)
    settings |= by_command.get(name, {})
    return _for_form_of_command(name, settings, typed)


def _of_the_run(by_command: Mapping[str, Settings], own_keys: Collection[str], typed: Sequence[str]) -> Settings:
    """`inspect` plans for the one run that the file has a heading for, unless another method is typed."""
    runs = [name for name in ("distill", "generate", "publish") if name in by_command]
    if len(runs) != 1 or _is_typed("--method", typed):
        return {}
    settings = {key: value for key, value in by_command[runs[0]].items() if key in own_keys}
    return settings | ({"method": "publish"} if runs == ["publish"] else {})


def _is_typed(flag: str, typed: Sequence[str]) -> bool:
    return any(argument.partition("=")[0] == flag for argument in typed)


def _for_form_of_command(name: str, settings: Settings, typed: Sequence[str]) -> Settings:
    """Two commands have a form that reads no records, and refuses the flags for them."""
    if name == "report" and "train" not in settings and not _is_typed("--train", typed):
        return {key: value for key, value in settings.items() if key in _KEYS_OF_PUBLIC_REPORT}
    if name == "audit" and ("method" in settings or _is_typed("--method", typed)):
        reading_keys = {flag_of(reading).removeprefix("--") for reading in ReadingFlags.names()}
        return {key: value for key, value in settings.items() if key not in reading_keys}
    return settings


def _as_arguments(command: Command, settings: Settings, typed_flags: set[str]) -> list[str]:
    """Turn the command's `settings` into arguments, leaving out the flags that were typed."""
    arguments = []
    flag_by_key = _flags_by_key(command)
    for key, value in settings.items():
        flag = flag_by_key[key]
        if flag.is_switch and not isinstance(value, bool):
            raise InputError(f"The key {key} in --settings must be true or false, not {reprlib.repr(value)}.")

        if flag.spelling in typed_flags:
            continue
        if not flag.is_switch:
            arguments += [f"{flag.spelling}={text}" for text in _as_typed_values(flag, value)]
        elif value:
            arguments.append(flag.spelling)
    return arguments


def _key_of(flag: Flag) -> str:
    return flag.spelling.removeprefix("--")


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
