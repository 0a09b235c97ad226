"""Flags made from the options. Each has the name of a keyword of the Python call."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import Any, NoReturn

from privateset.system.errors import InputError
from privateset.system.method_options import GENERATORS
from privateset.system.options import PROTOCOLS, Options, flag_of
from privateset.system.reading_flags import PEOPLE, READING, UNITS
from privateset.system.run_options import LEDGER, MACHINE, RunOptions

DATA = (
    "class folders of images or texts, a table of either with labels (CSV, TSV, JSON Lines, Parquet, xlsx), an .npz, "
    "a folder of IDX files, an archive of any of those, mnist, fashion-mnist or cifar10"
)

_Flags = argparse._ActionsContainer  # A parser, or a group of its flags.


class Parser(argparse.ArgumentParser):
    """Reports a mistake as an `InputError`. Flags cannot be abbreviated, so a new one never breaks an old command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse(self, arguments: Sequence[str] | None) -> argparse.Namespace:
        """As `parse_args`, but a value may start with a minus sign, as in `--range -1,1`."""
        joined: list[str] = []
        for argument in sys.argv[1:] if arguments is None else arguments:
            flag = joined[-1] if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) else ""
            if flag and re.match(r"-(?!-\w)" if flag.endswith(("pattern", "separator")) else r"-(\.?\d|inf)", argument):
                joined[-1] += f"={argument}"
            else:
                joined.append(argument)
        return self.parse_args(joined)


class _Classes(argparse.Action):
    """Each `COLUMN=a,b` is kept. Of plain lists the last one counts, as for any flag."""

    def __call__(
        self, parser: argparse.ArgumentParser, found: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        before = getattr(found, self.dest) or []
        both = [*([before] if isinstance(before, str) else before), value]
        setattr(found, self.dest, both if len({text.partition("=")[0] for text in both if "=" in text}) > 1 else value)


_PARSED: dict[str, dict[str, Any]] = {"classes": {"action": _Classes}}


def add(parser: _Flags, kind: type[Options], *names: str, **changes: Any) -> None:
    """A flag for each of `names`, or else for every option of `kind`."""
    for known in fields(kind):
        if known.metadata and known.name in (names or kind.names()):
            default = None if known.default == () else known.default
            shown = f" (default: {default})" * (default is not None and default is not False)
            shown *= changes.get("default", default) is not None
            flag = {"default": default, "help": known.metadata["help"] + shown, **known.metadata["flag"]}
            parser.add_argument(flag_of(known.name), **flag | _PARSED.get(known.name, {}) | changes)


def add_generators(parser: argparse.ArgumentParser) -> None:
    """A flag is None unless it is given, since its default depends on the method."""
    users: dict[str, dict[str, Any]] = {}
    for method, (_, kind) in GENERATORS.items():
        for known in fields(kind):
            users.setdefault(known.name, {})[method] = known
    groups = cache(parser.add_argument_group)
    for name, by_method in users.items():
        defaults = [f"{f.default}" + f" for {m}" * (len(by_method) > 1) for m, f in by_method.items() if f.default]
        method, known = next(iter(by_method.items()))
        text = known.metadata["help"] + f" (default: {', '.join(defaults)})" * bool(defaults)
        add(groups(", ".join(by_method)), GENERATORS[method][1], name, default=None, help=text)


def add_reading(parser: argparse.ArgumentParser, *more: str) -> None:
    add(parser.add_argument_group("reading the data"), RunOptions, *READING, *more)


def add_people(parser: argparse.ArgumentParser) -> None:
    add(
        parser.add_argument_group("whose each record is, for intervals and overlap (default: as the data names them)"),
        RunOptions,
        *PEOPLE,
    )


def add_guarantee(parser: argparse.ArgumentParser, *reading: str, eps_required: bool = True) -> None:
    group = parser.add_argument_group("the guarantee")
    text = "the budget ε: 1 is strong, 10 is weak, inf is not private"
    group.add_argument("--eps", type=float, required=eps_required, help=text)
    add(group, RunOptions, "delta", *UNITS, "records")
    add_reading(parser, *reading)
    add(parser, RunOptions, *MACHINE)


def add_spending(parser: argparse.ArgumentParser, *reading: str, out_required: bool = True) -> None:
    add_guarantee(parser, *reading)
    add(group := parser.add_argument_group("the release"), RunOptions, "out", required=out_required)
    add(group, RunOptions, "overwrite", "resume", "data_moved", *LEDGER)


def add_method(parser: argparse.ArgumentParser, kind: type[Options]) -> None:
    add(parser.add_argument_group("the method"), kind)


def add_protocol(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--protocol", choices=PROTOCOLS, default="quick", help="how to train (default: quick)")


def keywords(args: argparse.Namespace, *others: str) -> dict[str, Any]:
    """The flags as keywords of the Python call, without `others` and those that only steer the command line."""
    return {name: value for name, value in vars(args).items() if name not in ("command", "json", "settings", *others)}
