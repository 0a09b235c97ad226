"""Write the tables of flags in docs/reference.md, from the commands' own declarations.

Usage: python scripts/flag_tables.py
"""

import re
from collections.abc import Iterable
from pathlib import Path

from privateset.cli.declaration import Flag, flags_of_any_method, method_flags, reading_flags, spending_flags
from privateset.cli.interface import declared_commands
from privateset.system.method_options import DistillOptions

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
# The page describes these two in its own words.
_OF_EVERY_COMMAND = ("json", "settings")
_WITH_METHODS = ("distill", "generate", "publish")


def _row(flag: Flag) -> str:
    description = flag.description
    if flag.choices and not all(str(choice) in flag.help for choice in flag.choices):
        description += f"; one of {', '.join(map(str, flag.choices))}"
    return f"| `{flag.spelling}` | {description} |"


def _table(title: str, rows: Iterable[str]) -> str:
    return "\n".join([f"| {title} | |", "|---|---|", *rows])


def tables() -> str:
    """The shared flags and the methods' flags with their help, and the other commands' flags by name."""
    reading = reading_flags(allow_unlabelled=True)
    spending = [flag for flag in spending_flags() if flag not in reading]
    parts = [_table("Reading", map(_row, reading)), _table("Spending", map(_row, spending))]
    shared = {flag.name for flag in (*reading, *spending)} | set(_OF_EVERY_COMMAND)

    described: set[tuple[str, str]] = set()
    named_only = []
    for name, command in declared_commands().items():
        flags = [flag for flag in command.flags if not flag.positional and flag.name not in shared]
        if name in _WITH_METHODS:
            new = [flag for flag in flags if (flag.name, flag.description) not in described]
            described |= {(flag.name, flag.description) for flag in new}
            parts.append(_table(f"`{name}`", map(_row, new)))
            continue
        of_methods = {"inspect": flags_of_any_method(), "continual": method_flags(DistillOptions)}.get(name, [])
        flags = [flag for flag in flags if flag.name not in {other.name for other in of_methods}]
        if flags:
            named_only.append(f"| `{name}` | {', '.join(f'`{flag.spelling}`' for flag in flags)} |")
    return "\n\n".join([*parts, _table("Other commands", named_only)])


def with_tables(page: str) -> str:
    return re.sub(r"(?s)(?<=<!-- flags -->\n).*?(?=<!-- end -->)", lambda _: f"\n{tables()}\n\n", page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
