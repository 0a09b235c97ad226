"""Parsing declared flags with argparse, and handing their values to a Python call."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from privateset.cli.declaration import Flag
from privateset.system.errors import InputError

# These values steer the command line itself, and are no keywords of a call.
_NOT_KEYWORDS = ("command", "json", "settings")


class Parser(argparse.ArgumentParser):
    """Reports a mistake as an `InputError`. Flags cannot be abbreviated, so a new one never breaks an old command."""

    def __init__(self, **settings: Any) -> None:
        # argparse makes each command's parser itself, with settings that differ between versions of Python.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_flags(self, flags: Iterable[Flag]) -> None:
        """Add declared flags, each under its group's heading."""
        groups = {}
        for flag in flags:
            name = flag.name if flag.positional else flag.spelling
            if flag.group is None:
                self.add_argument(name, **_argparse_settings(flag))
                continue
            if flag.group not in groups:
                groups[flag.group] = self.add_argument_group(flag.group)
            groups[flag.group].add_argument(name, **_argparse_settings(flag))

    def parse(self, arguments: Sequence[str] | None) -> argparse.Namespace:
        """Parse as `parse_args` does, except that a value may start with a minus sign, as in `--range -1,1`."""
        if arguments is None:
            arguments = sys.argv[1:]
        joined: list[str] = []
        for argument in arguments:
            if joined and _is_value_with_minus(joined[-1], argument):
                joined[-1] += f"={argument}"
            else:
                joined.append(argument)
        return self.parse_args(joined)


def _is_value_with_minus(previous: str, argument: str) -> bool:
    """Whether `argument` starts with a minus sign, and yet is the value of the flag `previous`."""
    if not re.fullmatch(r"--[a-z-]+", previous):
        return False
    if previous.endswith(("pattern", "separator")):
        # These flags take any text that does not look like another flag.
        return re.match(r"-(?!-\w)", argument) is not None
    return re.match(r"-(\.?\d|inf)", argument) is not None


class _AppendByColumn(argparse.Action):
    """Keeps every value once several columns have been given as `COLUMN=a,b`. Otherwise the last one counts."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest) or []
        if isinstance(earlier, str):
            earlier = [earlier]
        values = [*earlier, str(value)]
        columns = {text.partition("=")[0] for text in values if "=" in text}
        setattr(namespace, self.dest, values if len(columns) > 1 else value)


def _argparse_settings(flag: Flag) -> dict[str, Any]:
    """The keywords of `add_argument` for a flag. argparse refuses those that do not apply to its kind."""
    settings: dict[str, Any] = {"help": flag.description.replace("%", "%%"), "default": flag.default}
    if flag.is_switch:
        return settings | {"action": "store_true"}
    settings |= {"metavar": flag.metavar, "choices": flag.choices, "type": flag.type}
    if flag.positional:
        return settings | {"nargs": flag.nargs}
    action = _AppendByColumn if flag.action == "append_by_column" else flag.action
    return settings | {"action": action, "required": flag.required}


def keywords(args: argparse.Namespace, *left_out: str) -> dict[str, Any]:
    """The parsed flags as keywords of the command's Python call, apart from those that are `left_out`."""
    return {name: value for name, value in vars(args).items() if name not in (*_NOT_KEYWORDS, *left_out)}
