"""The flags that several commands share. Each has the name of a keyword of the Python call."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from privateset.system.errors import InputError
from privateset.system.options import (
    BATCHINGS,
    DISTANCES,
    PRESETS,
    PRIORS,
    PROTOCOLS,
    SCHEDULES,
    SELECTIONS,
    VARIATIONS,
)

DATA = (
    "a table of text and label (CSV, TSV, JSON Lines, Parquet, xlsx); or images: class folders, a CSV of path and "
    "label, an .npz, a folder of IDX files, mnist, fashion-mnist or cifar10"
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
            if joined and re.fullmatch(r"--[a-z-]+", joined[-1]) and re.match(r"-(\.?\d|inf)", argument):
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


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers between commas") from None


def sides(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:[x×,](\d+))?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither one side, as in 64, nor HEIGHTxWIDTH")
    return int(match[1]), int(match[2] or match[1])


def add_conversion(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the data").add_argument
    add("--size", type=sides, metavar="N", help="resize every image to N × N, or to HxW")
    add("--channels", type=int, choices=(1, 3), help="convert every image to grey or to colour")
    add("--range", type=numbers, metavar="LOW,HIGH", help="the values that are black and white")
    add("--text-column", metavar="NAME", help="a table's column of texts (default: text)")
    add("--label-column", action="append", metavar="NAME", help="its labels (default: label); for text it may repeat")
    add("--skip-bad", action="store_true", help="leave out bad records, and list them")


def add_machine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto (a CUDA GPU if there is one), cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0, help="fixes public randomness only, never noise or sampling")


def add_units(parser: _Flags) -> None:
    add = parser.add_argument
    add("--unit", metavar="folder|COLUMN", help="protect a person with all their records (default: one record)")
    add("--classes", action=_Classes, metavar="a,b,c", help="declare the class names as public, or COLUMN=a,b for each")


def add_ledger(parser: _Flags) -> None:
    add = parser.add_argument
    add("--ledger", metavar="FILE", help="add up the releases from one dataset in this file")
    add("--total-eps", type=float, metavar="E", help="refuse a release that would take the ledger past this")


def add_guarantee(parser: argparse.ArgumentParser, eps_required: bool) -> None:
    group = parser.add_argument_group("the guarantee")
    add = group.add_argument
    add("--eps", type=float, required=eps_required, help="the budget ε: 1 is strong, 10 is weak, inf is not private")
    add("--delta", type=float, default=1e-5, help="δ, well under 1 / the number of units (default: 1e-5)")
    add_units(group)
    add("--records", type=int, metavar="N", help="declare the number of units as public, which saves 1%% of ε")
    add_conversion(parser)
    add_machine(parser)


def add_matching(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the method").add_argument
    add("--spc", type=int, default=10, help="samples per class (default: 10)")
    add("--steps", type=int, help="private steps (default: chosen from ε and the size)")
    add("--batch-size", type=int, help="the expected number of units in a step")
    add("--preset", choices=PRESETS, default="fast", help="fast (the default) or the published algorithm")
    add("--prior", choices=PRIORS, default="pixels", help="what is optimised: the pixels, or a generator of them")
    add("--arch", default="convnet", help="the networks matched: names between commas, or FILE.py (default: convnet)")
    add("--distance", choices=DISTANCES, help="paper preset: between gradients (default: rows)")
    add("--shared-augment", action="store_true", help="paper preset: augment records and samples alike")


def add_text_matching(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="the public encoder (default: all-MiniLM-L6-v2)")
    add("--tokens", type=int, metavar="N", help="the length of a sample (default: 10)")
    add("--max-tokens", type=int, metavar="N", help="tokens read of each record (default: 128; paper preset, 64)")


def add_no_labels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-labels", action="store_true", help="read a table's texts without any labels")


def add_writing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("finetune and evolve").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="the public language model (default: SmolLM2-135M-Instruct)")
    add("--template", help='the prompt, with each label column in braces: "Write a {label} review of a film."')
    add("--max-tokens", type=int, metavar="N", help="the longest text (default: 48 for finetune, 32 for evolve)")
    add("--temperature", type=float, help="for sampling (default: 0.9 for finetune, 1 for evolve)")
    add = parser.add_argument_group("finetune").add_argument
    add("--epochs", type=float, help="default: as many as visit 1,500 units, up to 5; 0 samples the untuned model")
    add("--batch-size", type=int, help="the expected number of units in a step (default: 250)")
    add("--prompt-variance", type=float, metavar="LAMBDA", help="the weight of the wrong prompts' loss (default: 0.2)")
    add("--guidance", type=float, help="how much to exaggerate what tells the classes apart; 1 is none (default: 4)")
    add = parser.add_argument_group("evolve").add_argument
    add("--endpoint", metavar="URL", help="an OpenAI-compatible server, with its key in OPENAI_API_KEY")
    add("--timeout", type=float, metavar="SECONDS", help="for each call to the server (default: 120)")
    add(
        "--encoder", metavar="NAME_OR_FOLDER", help="the local model that votes are cast in (default: all-MiniLM-L6-v2)"
    )
    add("--rounds", type=int, help="rounds of votes (default: 5); 0 gives the model's first texts")
    add("--variations", type=int, metavar="N", help="made of each text in each round (default: 2)")
    add("--variation", choices=VARIATIONS, help="how a text is varied (default: blanks)")
    add("--selection", choices=SELECTIONS, help="keep the most voted for (the default), or resample as the older PE")


def add_batching(parser: _Flags, schedule: str | None = "uniform") -> None:
    parser.add_argument("--batching", choices=BATCHINGS, default="poisson", help="default: poisson")
    parser.add_argument(
        "--schedule", choices=SCHEDULES, default=schedule, help="how the noise falls (default: uniform)"
    )


def add_training(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the method")
    add = group.add_argument
    add("--arch", help="scattering (the default), a network's name or FILE.py; for text, probe (the default) or lora")
    add_batching(group)
    add("--public-validation", metavar="DATA", help="public data whose accuracy steers --schedule validation")
    add("--epochs", type=int, metavar="N", help="default: 40 for scattering and probe, 8 for lora, 15 for a network")
    add("--batch-size", type=int, help="the expected number of units in a step")
    add("--sigma", type=float, help="the first epoch's noise multiplier; the run then ends when --eps is spent")
    add("--learning-rate", type=float, help="Adam's (default: chosen from the number of steps)")
    add = parser.add_argument_group("text").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="the public encoder (default: all-MiniLM-L6-v2)")
    add("--max-tokens", type=int, metavar="N", help="tokens read of each record (default: 128)")


def add_protocol(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--protocol", choices=PROTOCOLS, default="quick", help="how to train (default: quick)")


def add_spending(parser: argparse.ArgumentParser, out_required: bool = True) -> None:
    add_guarantee(parser, eps_required=True)
    group = parser.add_argument_group("the release")
    add = group.add_argument
    add("--out", required=out_required, metavar="DIR", help="the release folder to write")
    add("--overwrite", action="store_true", help="replace an existing release; this refunds nothing")
    add("--resume", action="store_true", help="finish a run that was stopped")
    add_ledger(group)


def keywords(args: argparse.Namespace, *others: str) -> dict[str, Any]:
    """The flags as keywords of the Python call, without `others` and those that only steer the command line."""
    return {name: value for name, value in vars(args).items() if name not in ("command", "json", *others)}
