"""The `privateset` command."""

import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from privateset.cli import commands, flags
from privateset.cli.console import guarded, show
from privateset.cli.settings import with_settings
from privateset.system.errors import InputError
from privateset.system.method_options import (
    GENERATORS,
    PRESETS,
    DistillOptions,
    KeywordOptions,
    MatchingOptions,
    PublishOptions,
)
from privateset.system.options import AUDITED, BASELINES, EXPORTS
from privateset.system.reading_flags import UNITS, numbers, sides
from privateset.system.run_options import LEDGER, MACHINE, RunOptions
from privateset.system.version import VERSION


def _parser() -> flags.Parser:
    parser = flags.Parser(prog="privateset", description="Tiny synthetic training sets with differential privacy.")
    parser.add_argument("--version", action="version", version=f"privateset {VERSION}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> flags.Parser:
        added = choices.add_parser(name, help=text, description=text)
        added.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        added.add_argument("--settings", metavar="FILE.toml", help="flags as keys without the dashes; a flag beats it")
        return added

    inspect = command("inspect", "Show what is read, every problem, and the plan for --eps. Spends nothing.")
    inspect.add_argument("data", metavar="DATA", help=flags.DATA)
    inspect.add_argument("--test", metavar="DATA", help="a test set, to count the records and people that are in both")
    inspect.add_argument("--list-all", action="store_true", help="list every problem, and not a screenful")
    flags.add_guarantee(inspect, "no_labels", eps_required=False)
    flags.add_method(inspect, DistillOptions)

    split = command("split", "Write a training and a test table, with no person or copy in both. They are private.")
    add = split.add_argument
    add("data", metavar="DATA", help=flags.DATA)
    add(
        "--test-fraction",
        type=float,
        default=0.2,
        metavar="F",
        help="each unit's chance of being held out (default: 0.2)",
    )
    add("--drop-copies", action="store_true", help="keep one of a unit's copies that have the same label")
    add("--out", required=True, metavar="DIR", help="a new folder for train.csv and test.csv")
    flags.add(split, RunOptions, *UNITS, "seed")
    flags.add_reading(split, "no_labels")

    distill = command("distill", "Spend --eps on a synthetic training set.")
    distill.add_argument("data", metavar="DATA", help=flags.DATA)
    flags.add_spending(distill)
    flags.add_method(distill, DistillOptions)

    synthesise = command("synthesise", "Make other samples from a pretrained or keywords release. Spends nothing.")
    add = synthesise.add_argument
    add("release", metavar="RELEASE")
    flags.add(synthesise, MatchingOptions, "spc")
    add("--steps", type=int, metavar="N", help="steps of synthesis (default: 120)")
    add("--size", type=sides, metavar="N", help="the samples' side, or HxW (default: the release's)")
    flags.add(synthesise, MatchingOptions, "prior", default=None, help="what is optimised (default: the release's)")
    add("--encoder", metavar="A,B", help="where the release's encoders are, if they cannot be downloaded")
    flags.add(synthesise, RunOptions, "out", required=True)
    flags.add(synthesise, RunOptions, "overwrite", *MACHINE)

    text = synthesise.add_argument_group("text (default: as the release was made)")
    names = [name for name in KeywordOptions.names() if name not in ("encoder", "samples")]
    flags.add(text, KeywordOptions, *names, default=None)
    text.add_argument("--samples", type=int, metavar="N", help="how many in all, in place of --spc")

    generate = command("generate", "Spend --eps on a generator, and sample a synthetic set of any size from it.")
    generate.add_argument("data", metavar="DATA", help=flags.DATA)
    generate.add_argument(
        "--method",
        required=True,
        choices=GENERATORS,
        help="merf for images; keywords (recommended), finetune or evolve for text",
    )
    flags.add_spending(generate, "no_labels")
    flags.add_generators(generate)

    publish = command("publish", "Spend --eps on training a classifier with DP-SGD, and release the model.")
    publish.add_argument("data", metavar="DATA", help=flags.DATA)
    flags.add_spending(publish)
    flags.add_method(publish, PublishOptions)

    continual = command("continual", "Spend --eps on learning the classes task by task, with private replay.")
    add = continual.add_argument
    add("data", metavar="DATA", help=flags.DATA)
    add("--test", required=True, metavar="DATA", help="the real data to score on after each task")
    add("--tasks", type=int, default=5, help="how many tasks the classes are split into (default: 5)")
    add("--order", metavar="a,b,c", help="every class, in the order learnt (default: as published for 0-9, or sorted)")
    add("--baselines", metavar="LIST", help=f"also run {' or '.join(BASELINES)}, or both; each spends --eps again")
    add("--eval-arch", default="convnet", help="the network that learns the tasks (default: convnet)")
    flags.add_protocol(continual)
    add("--plot", metavar="FILE.png", help="accuracy against task, which is not private (default: OUT.accuracy.png)")
    flags.add_spending(continual)
    flags.add_method(continual, MatchingOptions)

    add = command(
        "combine", "Join releases into one to train on, with the statement that covers them all."
    ).add_argument
    add("releases", nargs="+", metavar="RELEASE")
    add("--disjoint", action="store_true", help="declare that no record went into two, so that their ε do not add up")
    add("--out", required=True, metavar="DIR", help="the release folder to write")
    add("--overwrite", action="store_true", help="replace an existing release")

    evaluate = command("evaluate", "Train on a release, or load its model, and score it. The scores are not private.")
    add = evaluate.add_argument
    add("release", metavar="RELEASE")
    add("--test", required=True, metavar="DATA", help=flags.DATA)
    add(
        "--arch",
        help="between commas: convnet (the default), lenet, alexnet, vgg11, resnet18, mlp, all or FILE.py from "
        "scratch, or probe (the default for the pretrained preset) and finetune on each --encoder; "
        "for text, tfidf, probe, textcnn, transformer or all (default: tfidf, and probes on two encoders)",
    )
    add("--runs", type=int, default=1, help="networks to train for each architecture (default: 1)")
    flags.add_protocol(evaluate)
    add("--augment", metavar="none|LIST", help="in place of the protocol's: colour,shift,cutout,scale,rotate,flip")
    add("--normalise", type=numbers, metavar="MEAN,STD", help="in place of the release's own")
    add(
        "--real",
        metavar="DATA",
        help="baselines: also train on this real data, and on as few of its records as there are samples",
    )
    add("--confusion", metavar="FILE.png", help="draw the confusion matrices")
    add("--model", metavar="NAME_OR_FOLDER", help="text: the pretrained model that is probed or trained")
    add(
        "--encoder",
        metavar="A,B",
        help="images: encoders by name or folder (default: the release's own, and one that it never saw); "
        "generated text: the model that its distance is measured in",
    )
    add("--encoder-size", type=int, metavar="N", help="the side that they see (default: the release's, or 112)")
    add("--lengths", metavar="FILE.png", help="text: plot its lengths (for generated text: RELEASE.lengths.png)")
    flags.add_reading(evaluate)
    flags.add_people(evaluate)
    flags.add(evaluate, RunOptions, *MACHINE)

    add = command("export", "Write a release in another format.").add_argument
    add("release", metavar="RELEASE")
    add("--to", required=True, choices=EXPORTS)
    add("--out", required=True, metavar="PATH", help="a new folder for images, idx and parquet, or else a new file")

    add = command("verify", "Recompute a release's ε, check its files' hashes and print its fingerprint.").add_argument
    add("release", metavar="RELEASE")
    add("--fingerprint", metavar="HEX", help="fail unless the release has this one")

    report = command("report", "Write one page about a release: safe to send or, with --train and --test, private.")
    add = report.add_argument
    add("release", metavar="RELEASE")
    add("--out", required=True, metavar="FILE.html", help="the page to write, outside the release")
    add("--overwrite", action="store_true", help="replace that file")
    add = report.add_argument_group("the holder's page").add_argument
    add("--train", metavar="DATA", help="the records that the release was made from")
    add("--test", metavar="DATA", help="others from the same source")
    add("--ledger", metavar="FILE", help="the dataset's ledger, to show its spending")
    add("--arch", help="as for evaluate")
    add("--model", metavar="NAME_OR_FOLDER", help="text: the encoder")
    add("--encoder", metavar="A,B", help="images: encoders (default: the release's first, and one that it never saw)")
    flags.add_reading(report)
    flags.add_people(report)
    flags.add(report, RunOptions, *MACHINE)

    add = command("ledger", "Show what a ledger has spent, on which releases, and what is left.").add_argument
    add("file", metavar="FILE")

    count = command("count", "Spend --eps on the number of units, or with --by-class on a histogram.")
    add = count.add_argument
    add("data", metavar="DATA", help=f"{flags.DATA}; or a table with only its label column")
    add("--eps", type=float, required=True, help="the budget ε; the noise has a scale of 1 / ε")
    add("--by-class", action="store_true", help="count each class, for one --eps in all")
    flags.add(count, RunOptions, *UNITS, *LEDGER)
    flags.add_reading(count)

    budget = command("budget", "From two of the noise, the budget and the length of a run, work out the third.")
    add, given = budget.add_argument, budget.add_mutually_exclusive_group()
    add("--sigma", type=float, help="the noise multiplier, or the first epoch's (with --schedule: as published)")
    given.add_argument("--eps", type=float, help="the ε to reach")
    given.add_argument("--rho", type=float, help="shuffle: the zCDP ρ to reach")
    add("--delta", type=float, default=1e-5, help="default: 1e-5")
    flags.add(budget, PublishOptions, "batching")
    flags.add(budget, PublishOptions, "schedule", default=None)
    add("--sample-rate", type=float, metavar="Q", help="a unit's chance of being in a batch; for shuffle, to compare")
    add("--steps", type=int, metavar="T", help="poisson: the number of batches")
    add("--epochs", type=int, metavar="N", help="the number of passes over the data")
    add("--plot", metavar="FILE.png", help="draw ε against epochs, for shuffled and for Poisson batches")

    audit = command("audit", "Attack a method on planted records for a lower bound on ε, or attack a release.")
    add = audit.add_argument_group("a method").add_argument
    add("--method", choices=AUDITED)
    add("--eps", type=float, help="the claim to test; inf is the control")
    add("--delta", type=float, help="default: 1e-5")
    add("--preset", choices=PRESETS, help="of distill (default: fast)")
    add("--canaries", type=int, metavar="N", help="how many records are planted (default and limit: 1000)")
    add = audit.add_argument_group("a release").add_argument
    add("release", nargs="?", metavar="RELEASE")
    add("--members", metavar="DATA", help="records that the release was made from")
    add("--non-members", metavar="DATA", help="others from the same source")
    add("--control", metavar="RELEASE", help="the same release made with --eps inf, to attack beside it")
    add("--plot", metavar="FILE.png", help="the ROC curves, which are not private (default: RELEASE.membership.png)")
    add("--arch", metavar="FILE.py", help="the network of a published model, if it is your own")
    add("--model", metavar="NAME_OR_FOLDER", help="text: the encoder")
    add("--encoder", metavar="A,B", help="a published probe's image encoders, if they are in folders")
    flags.add_reading(audit)
    flags.add_people(audit)
    flags.add(audit, RunOptions, *MACHINE)
    return parser


@contextmanager
def _team(args: Namespace) -> Iterator[bool]:
    """Under torchrun, join the other processes. Yields whether this one speaks for them."""
    size, log = os.environ.get("WORLD_SIZE", "1"), logging.getLogger("privateset")
    if size == "1" or not {"RANK", "MASTER_ADDR"} <= os.environ.keys() or not hasattr(args, "ledger"):
        yield True
        return
    if args.command not in ("distill", "publish"):
        raise InputError(f"Each of the {size} processes would spend --eps. Run {args.command} without torchrun.")

    from privateset.system.processes import joined

    with joined(args.device) as team:
        log.setLevel(logging.INFO if team.leads else logging.ERROR)
        yield team.leads


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> int:
        parser = _parser()
        args = parser.parse(with_settings(parser, sys.argv[1:] if arguments is None else arguments))
        with _team(args) as leads:
            report = getattr(commands, args.command)(args)
        if leads:
            show(report, args.json)
        return int(report.failed)

    return guarded(run)
