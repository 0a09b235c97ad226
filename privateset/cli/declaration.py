"""Commands and their flags as plain data, and the groups of flags that several commands share.

The parser, `--settings` and the manual's tables are all made from this data. A flag that is a field of an options
dataclass takes its help, default and type from there.
"""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields, replace
from typing import Literal

from privateset.cli.console import Output
from privateset.system.command_options import EvaluationOptions
from privateset.system.method_options import GENERATORS, METHOD_OPTIONS
from privateset.system.options import Options, flag_of
from privateset.system.reading_flags import PEOPLE, READING, UNITS, ReadingFlags
from privateset.system.run_options import LEDGER, MACHINE, RunOptions


@dataclass(frozen=True)
class Flag:
    """One flag or positional argument of a command. Fields that argparse also has mean what they mean there.

    Attributes:
        name: The keyword of the Python call, such as `batch_size`.
        help: Plain text, which does not repeat `default`.
        default: The value if the flag is not given. None leaves it to the call, and `help` then says what happens.
        action: As in argparse, or "append_by_column" for a flag that may be given as `COLUMN=a,b` for each column.
        nargs: For a positional argument, "?" if it may be left out and "+" if there may be several.
        group: The heading that `--help` shows it under, if it has one.
    """

    name: str
    help: str
    metavar: str | None = None
    choices: Collection[object] | None = None
    type: Callable[[str], object] | None = None
    default: object = None
    action: Literal["store", "store_true", "append", "append_by_column"] = "store"
    required: bool = False
    positional: bool = False
    nargs: Literal["?", "+"] | None = None
    group: str | None = None

    @property
    def spelling(self) -> str:
        """How the flag is typed, such as `--batch-size`. For a positional argument it is the metavar."""
        if self.positional:
            return self.metavar or self.name.upper()
        return flag_of(self.name)

    @property
    def is_switch(self) -> bool:
        return self.action == "store_true"

    @property
    def description(self) -> str:
        """The help with the default, as `--help` shows it."""
        if self.default is None or self.is_switch:
            return self.help
        return f"{self.help} (default: {self.default})"


@dataclass(frozen=True)
class Command:
    """One command, with its flags in the order of its `--help`, and the function that runs it on their values."""

    name: str
    summary: str
    flags: list[Flag]
    run: Callable[[Namespace], Output]


def switch(name: str, help: str) -> Flag:
    return Flag(name, help, default=False, action="store_true")


def positional(name: str, help: str, metavar: str | None = None, nargs: Literal["?", "+"] | None = None) -> Flag:
    return Flag(name, help, metavar or name.upper(), required=nargs != "?", positional=True, nargs=nargs)


def flags_of(kind: type[Options], *names: str) -> list[Flag]:
    """The flags of the options of `kind` that have these `names`, or else of all its options, in its own order."""
    flags = []
    for field in fields(kind):
        # An option without metadata, such as `progress`, is only a keyword of the Python call.
        if not field.metadata or (names and field.name not in names):
            continue
        flag = Flag(
            name=field.name,
            help=field.metadata["help"].replace("%%", "%"),
            default=None if field.default == () else field.default,
            **field.metadata["flag"],
        )
        if flag.name == "classes":
            flag = replace(flag, action="append_by_column")
        flags.append(flag)
    return flags


def one_flag(kind: type[Options], name: str) -> Flag:
    [flag] = flags_of(kind, name)
    return flag


def in_group(group: str, flags: Iterable[Flag]) -> list[Flag]:
    return [replace(flag, group=group) for flag in flags]


def machine_flags() -> list[Flag]:
    return flags_of(RunOptions, *MACHINE)


def protocol_flag() -> Flag:
    return one_flag(EvaluationOptions, "protocol")


def method_flags(kind: type[Options]) -> list[Flag]:
    return in_group("the method", flags_of(kind))


def reading_flags(*, allow_unlabelled: bool = False) -> list[Flag]:
    """The flags that say how records are read. Only a command that can do without labels takes `--no-labels`."""
    names = list(READING)
    if allow_unlabelled:
        names.append("no_labels")
    return in_group("reading the data", flags_of(ReadingFlags, *names))


def scoring_flags() -> list[Flag]:
    """The flags of every command that scores or attacks a release with real records."""
    people_group = "whose each record is, for intervals and overlap (default: as the data names them)"
    return [*reading_flags(), *in_group(people_group, flags_of(ReadingFlags, *PEOPLE)), *machine_flags()]


def planning_flags(*, eps_required: bool, allow_unlabelled: bool) -> list[Flag]:
    """The flags that a run's plan follows from: the guarantee, how its records are read, and the machine."""
    eps = Flag("eps", "the budget ε: 1 is strong, 10 is weak, inf is not private", type=float, required=eps_required)
    guarantee = in_group("the guarantee", [eps, *flags_of(RunOptions, *UNITS, "delta", "records")])
    return [*guarantee, *reading_flags(allow_unlabelled=allow_unlabelled), *machine_flags()]


def spending_flags(*, allow_unlabelled: bool = False, out_required: bool = True) -> list[Flag]:
    """The flags of every command that spends ε on a release."""
    out = replace(one_flag(RunOptions, "out"), required=out_required)
    release = in_group(
        "the release", [out, *flags_of(RunOptions, "overwrite", "resume", "data_moved", "hide_shares", *LEDGER)]
    )
    return [*planning_flags(eps_required=True, allow_unlabelled=allow_unlabelled), *release]


def flags_of_any_method() -> list[Flag]:
    """Every method's flags, each once and with no default, since that depends on the method."""
    flag_by_name: dict[str, Flag] = {}
    for kind in METHOD_OPTIONS:
        for flag in flags_of(kind):
            flag_by_name.setdefault(flag.name, flag if flag.is_switch else replace(flag, default=None))
    flag_by_name["epochs"] = replace(flag_by_name["epochs"], type=_whole_or_not)
    return in_group("the method, as its own command's --help explains", flag_by_name.values())


def _whole_or_not(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def generator_flags() -> list[Flag]:
    """The flags of every method of `generate`, each once, grouped by the methods that take it."""
    versions_by_name: dict[str, dict[str, Flag]] = {}
    for method, (_, kind) in GENERATORS.items():
        for flag in flags_of(kind):
            versions_by_name.setdefault(flag.name, {})[method] = flag
    return [_for_any_method(versions) for versions in versions_by_name.values()]


def _for_any_method(flag_by_method: dict[str, Flag]) -> Flag:
    """Merge several methods' versions of one flag. Its default depends on the method, so only its help gives it."""
    defaults = []
    for method, flag in flag_by_method.items():
        if flag.default and len(flag_by_method) > 1:
            defaults.append(f"{flag.default} for {method}")
        elif flag.default:
            defaults.append(str(flag.default))

    first = next(iter(flag_by_method.values()))
    help = first.help
    if defaults:
        help += f" (default: {', '.join(defaults)})"
    return replace(first, help=help, default=None, group=", ".join(flag_by_method))
