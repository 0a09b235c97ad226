"""The entry point of the `privateset` command."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from privateset.cli.console import guarded, show
from privateset.cli.declaration import Command
from privateset.cli.flags import Parser
from privateset.cli.interface import declared_commands
from privateset.cli.settings import with_settings
from privateset.system.errors import InputError
from privateset.system.version import VERSION

# The commands whose processes can share one run, and so one budget, under torchrun.
_DISTRIBUTED_COMMANDS = ("distill", "publish")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or else the one that the process was started with, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    return guarded(lambda: _run(arguments))


def build_parser(commands: Iterable[Command], chosen: str | None = None) -> Parser:
    """A parser of all the commands. Given the name of the `chosen` one, it has the flags of that alone."""
    parser = Parser(prog="privateset", description="Tiny synthetic training sets with differential privacy.")
    parser.add_argument("--version", action="version", version=f"privateset {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in commands:
        subparser = subparsers.add_parser(command.name, help=command.summary, description=command.summary)
        if chosen in (None, command.name):
            subparser.add_flags(command.flags)
    return parser


def _run(arguments: Sequence[str]) -> int:
    commands = declared_commands()
    chosen = arguments[0] if arguments and arguments[0] in commands else None
    args = build_parser(commands.values(), chosen).parse(with_settings(commands, arguments))
    with _joined_under_torchrun(args) as is_leader:
        output = commands[args.command].run(args)
    if is_leader:
        show(output, args.json)
    return 1 if output.failed else 0


@contextmanager
def _joined_under_torchrun(args: Namespace) -> Iterator[bool]:
    """Under torchrun, join the other processes of a run. Yields whether this process is the one that prints."""
    process_count = os.environ.get("WORLD_SIZE", "1")
    is_under_torchrun = process_count != "1" and "RANK" in os.environ and "MASTER_ADDR" in os.environ
    # Every command that spends takes --ledger.
    if not is_under_torchrun or "ledger" not in args:
        yield True
        return
    if args.command not in _DISTRIBUTED_COMMANDS:
        raise InputError(
            f"Each of the {process_count} processes would spend --eps. Run {args.command} without torchrun."
        )

    from privateset.system.processes import joined  # It imports torch.

    with joined(args.device) as team:
        logging.getLogger("privateset").setLevel(logging.INFO if team.leads else logging.ERROR)
        yield team.leads
