"""Every command of `privateset`, with its flags. Each flag has the name of a keyword of the command's Python call."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from privateset.cli import commands
from privateset.cli.console import Output
from privateset.cli.declaration import (
    Command,
    Flag,
    flags_of,
    flags_of_any_method,
    generator_flags,
    in_group,
    machine_flags,
    method_flags,
    one_flag,
    planning_flags,
    positional,
    protocol_flag,
    reading_flags,
    scoring_flags,
    spending_flags,
    switch,
)
from privateset.system.command_options import BudgetOptions, EvaluationOptions, MethodAuditOptions, ReleaseAuditOptions
from privateset.system.method_options import (
    GENERATORS,
    DistillOptions,
    KeywordOptions,
    MatchingOptions,
    PublishOptions,
    inspected_methods,
)
from privateset.system.options import BASELINES, EXPORTS
from privateset.system.reading_flags import UNITS, UNLABELLED_READING, ReadingFlags, numbers, sides
from privateset.system.run_options import LEDGER, MACHINE, RunOptions

_KINDS_OF_DATA = (
    "class folders of images or texts, a table of either with labels (CSV, TSV, JSON Lines, Parquet, xlsx), an .npz, "
    "a folder of IDX files, an archive of any of those, mnist, fashion-mnist or cifar10"
)
_DATA = positional("data", _KINDS_OF_DATA)
_RELEASE = positional("release", "a release's folder")
_TEACHER_ONLY = replace(
    switch("teacher_only", "pretrained and keywords: end with the teacher, and leave the samples to synthesise"),
    group="the release",
)

# Every command takes these. They steer the command line itself, and are no keywords of its call.
_COMMAND_LINE_FLAGS = (
    switch("json", "print one JSON object on standard output"),
    Flag("settings", "flags as keys without the dashes, for any command; a flag beats it", metavar="FILE.toml"),
)


def declared_commands() -> dict[str, Command]:
    """Every command by its name, in the order of `privateset --help`. This imports no torch."""
    declared = [
        _inspect(),
        _split(),
        _distill(),
        _synthesise(),
        _expand(),
        _predict(),
        _generate(),
        _publish(),
        _continual(),
        _combine(),
        _evaluate(),
        _export(),
        _verify(),
        _report(),
        _ledger(),
        _cache(),
        _count(),
        _budget(),
        _audit(),
    ]
    return {command.name: command for command in declared}


def _command(run: Callable[[Namespace], Output], summary: str, flags: list[Flag]) -> Command:
    """Declare the command that has the name of the function `run`."""
    return Command(run.__name__, summary, [*_COMMAND_LINE_FLAGS, *flags], run)


def _inspect() -> Command:
    summary = "Show what is read and every problem, with a method's plan or a forecast of what ε buys. Spends nothing."
    eps = Flag("eps", "the budget ε, or for --forecast several (default: 0.5,1,2,4,8)", type=numbers, metavar="E")
    planning = planning_flags(eps_required=False, allow_unlabelled=True)
    flags = [
        _DATA,
        switch("forecast", "score the teacher at several ε, in trial runs that are as private as the data"),
        Flag("method", "show its plan, time and memory, at ε = 1 unless --eps is given", choices=inspected_methods()),
        Flag("write_settings", "write all that was detected or given, for every later command", metavar="FILE.toml"),
        Flag("plot", "the forecast's plot (default: PRIVATE.forecast.png)", metavar="FILE.png"),
        Flag("pairs", "draw some pairs of images that are nearly the same", metavar="FILE.png"),
        Flag("test", "a test set, to count the records and people that are in both", metavar="DATA"),
        switch("list_all", "list every problem, and not a screenful"),
        *(replace(eps, group=flag.group) if flag.name == "eps" else flag for flag in planning),
        *in_group("the release, for --write-settings", flags_of(RunOptions, "hide_shares", *LEDGER)),
        *flags_of_any_method(),
    ]
    return _command(commands.inspect, summary, flags)


def _split() -> Command:
    summary = "Write a training and a test table, with no person or copy in both. They are private."
    flags = [
        _DATA,
        Flag("test_fraction", "each unit's chance of being held out", metavar="F", type=float, default=0.2),
        switch("drop_copies", "keep one of a unit's copies that have the same label"),
        Flag("out", "a new folder for train.csv and test.csv", metavar="DIR", required=True),
        *flags_of(RunOptions, *UNITS, "seed"),
        *reading_flags(allow_unlabelled=True),
    ]
    return _command(commands.split, summary, flags)


def _distill() -> Command:
    summary = "Spend --eps on a synthetic training set."
    return _command(commands.distill, summary, [_DATA, *spending_flags(), _TEACHER_ONLY, *method_flags(DistillOptions)])


def _synthesise() -> Command:
    summary = "Make other samples from a pretrained or keywords release. Spends nothing."
    text_flags = [replace(flag, default=None) for flag in flags_of(KeywordOptions)]
    text_flags = [flag for flag in text_flags if flag.name not in ("encoder", "samples")]
    text_flags.append(Flag("samples", "how many in all, in place of --spc", metavar="N", type=int))
    flags = [
        _RELEASE,
        one_flag(MatchingOptions, "spc"),
        Flag("steps", "steps of synthesis (default: 120)", metavar="N", type=int),
        Flag("size", "the samples' side, or HxW (default: the release's)", metavar="N", type=sides),
        replace(one_flag(MatchingOptions, "prior"), help="what is optimised (default: the release's)", default=None),
        Flag("encoder", "where the release's encoders are, if they cannot be downloaded", metavar="A,B"),
        replace(one_flag(RunOptions, "out"), required=True),
        one_flag(RunOptions, "overwrite"),
        *machine_flags(),
        *in_group("text (default: as the release was made)", text_flags),
    ]
    return _command(commands.synthesise, summary, flags)


def _expand() -> Command:
    summary = "Make a transfer set, from which any model can learn the release's teacher. Spends nothing."
    flags = [
        _RELEASE,
        Flag("samples", "how many (default: as many as take under two minutes on two cores)", metavar="N", type=int),
        Flag("encoder", "where the release's encoders are, if they cannot be downloaded", metavar="A,B"),
        Flag("model", "the same, for the text encoder of distill", metavar="NAME_OR_FOLDER"),
        *flags_of(KeywordOptions, "block", "allow"),
        replace(one_flag(RunOptions, "out"), required=True),
        one_flag(RunOptions, "overwrite"),
        *machine_flags(),
    ]
    return _command(commands.expand, summary, flags)


def _predict() -> Command:
    summary = "Label your own records with a release's teacher or a published model. Spends nothing."
    kinds_of_data = "a folder of images or of .txt files, one file, a table, an .npz or .npy file, or an archive of one"
    reading = flags_of(ReadingFlags, *UNLABELLED_READING)
    reading.append(switch("skip_bad", "give bad records a row with no prediction, and list them"))
    flags = [
        _RELEASE,
        positional("data", kinds_of_data),
        Flag("out", "the table to write, which is as private as the data", metavar="FILE.csv", required=True),
        switch("overwrite", "replace that file"),
        Flag("encoder", "where the release's encoders are, if they cannot be downloaded", metavar="A,B"),
        Flag("model", "the same, for the text encoder of distill or publish", metavar="NAME_OR_FOLDER"),
        Flag("arch", "the network of a published model, if it is its maker's own", metavar="FILE.py"),
        one_flag(RunOptions, "device"),
        *in_group("reading the data (default: as the release's was read)", reading),
    ]
    return _command(commands.predict, summary, flags)


def _generate() -> Command:
    summary = "Spend --eps on a generator, and sample a synthetic set of any size from it."
    method_help = "merf for images; keywords (recommended), finetune or evolve for text"
    flags = [
        _DATA,
        Flag("method", method_help, choices=tuple(GENERATORS), required=True),
        *spending_flags(allow_unlabelled=True),
        _TEACHER_ONLY,
        *generator_flags(),
    ]
    return _command(commands.generate, summary, flags)


def _publish() -> Command:
    summary = "Spend --eps on training a classifier with DP-SGD, and release the model."
    return _command(commands.publish, summary, [_DATA, *spending_flags(), *method_flags(PublishOptions)])


def _continual() -> Command:
    summary = "Spend --eps on learning the classes task by task, with private replay."
    flags = [
        _DATA,
        Flag("test", "the real data to score on after each task", metavar="DATA", required=True),
        Flag("tasks", "how many tasks the classes are split into", type=int, default=5),
        Flag("order", "every class, in the order learnt (default: as published for 0-9, or sorted)", metavar="a,b,c"),
        Flag("baselines", f"also run {' or '.join(BASELINES)}, or both; each spends --eps again", metavar="LIST"),
        Flag("eval_arch", "the network that learns the tasks", default="convnet"),
        protocol_flag(),
        Flag("plot", "accuracy against task, which is not private (default: OUT.accuracy.png)", metavar="FILE.png"),
        *spending_flags(),
        *method_flags(MatchingOptions),
    ]
    return _command(commands.continual, summary, flags)


def _combine() -> Command:
    summary = "Join releases, with their teachers, into one. Its statement covers them all. Spends nothing."
    flags = [
        positional("releases", "the releases' folders", metavar="RELEASE", nargs="+"),
        switch("disjoint", "declare that no record or person went into two, so that their ε do not add up"),
        Flag("out", "the release folder to write", metavar="DIR", required=True),
        switch("overwrite", "replace an existing release"),
    ]
    return _command(commands.combine, summary, flags)


def _evaluate() -> Command:
    summary = "Train on a release, or load its model, and score it. The scores are not private."
    flags = [
        _RELEASE,
        Flag("test", _KINDS_OF_DATA, metavar="DATA", required=True),
        *(flag for flag in flags_of(EvaluationOptions) if flag.name not in MACHINE),
        *scoring_flags(),
    ]
    return _command(commands.evaluate, summary, flags)


def _export() -> Command:
    summary = "Write a release in another format."
    flags = [
        _RELEASE,
        Flag("to", "the format to write", choices=EXPORTS, required=True),
        Flag("out", "a new folder for images, idx and parquet, or else a new file", metavar="PATH", required=True),
    ]
    return _command(commands.export, summary, flags)


def _verify() -> Command:
    summary = "Recompute a release's ε, check its files' hashes and print its fingerprint."
    flags = [_RELEASE, Flag("fingerprint", "fail unless the release has this one", metavar="HEX")]
    return _command(commands.verify, summary, flags)


def _report() -> Command:
    summary = "Write one page about a release: safe to send or, with --train and --test, private."
    holder_flags = [
        Flag("train", "the records that the release was made from", metavar="DATA"),
        Flag("test", "others from the same source", metavar="DATA"),
        Flag("ledger", "the dataset's ledger, to show its spending", metavar="FILE"),
        Flag("arch", "as for evaluate"),
        Flag("model", "text: the encoder", metavar="NAME_OR_FOLDER"),
        Flag("encoder", "images: encoders (default: the release's first, and one that it never saw)", metavar="A,B"),
    ]
    flags = [
        _RELEASE,
        Flag("out", "the page to write, outside the release", metavar="FILE.html", required=True),
        switch("overwrite", "replace that file"),
        *in_group("the holder's page", holder_flags),
        *scoring_flags(),
    ]
    return _command(commands.report, summary, flags)


def _ledger() -> Command:
    summary = "Show what a ledger has spent, on which releases, and what is left."
    return _command(commands.ledger, summary, [positional("file", "the file that --ledger wrote")])


def _cache() -> Command:
    summary = "Show where the records' features are kept between commands, or delete them."
    return _command(commands.cache, summary, [switch("clear", "delete them")])


def _count() -> Command:
    summary = "Spend --eps on the number of units, or with --by-class on a histogram."
    flags = [
        positional("data", f"{_KINDS_OF_DATA}; or a table with only its label column"),
        Flag("eps", "the budget ε; the noise has a scale of 1 / ε", type=float, required=True),
        switch("by_class", "count each class, for one --eps in all"),
        *flags_of(RunOptions, *UNITS, *LEDGER),
        *reading_flags(),
    ]
    return _command(commands.count, summary, flags)


def _budget() -> Command:
    summary = "From two of the noise, the budget and the length of a run, work out the third."
    return _command(commands.budget, summary, flags_of(BudgetOptions))


def _audit() -> Command:
    summary = "Attack a method on planted records for a lower bound on ε, or attack a release."
    # The call fills in these defaults, since it must see which flags were given to refuse a mix of the two forms.
    of_method = [replace(flag, help=flag.description, default=None) for flag in flags_of(MethodAuditOptions)]
    of_release = [positional("release", "the folder of the release to attack", nargs="?")]
    of_release += flags_of(ReleaseAuditOptions)
    flags = [*in_group("a method", of_method), *in_group("a release", of_release), *scoring_flags()]
    return _command(commands.audit, summary, flags)
