"""The `privateset` command."""

from collections.abc import Sequence

from privateset.cli import commands, flags
from privateset.cli.console import guarded, show
from privateset.version import VERSION


def _parser() -> flags.Parser:
    parser = flags.Parser(prog="privateset", description="Tiny synthetic training sets with differential privacy.")
    parser.add_argument("--version", action="version", version=f"privateset {VERSION}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> flags.Parser:
        added = choices.add_parser(name, help=text, description=text)
        added.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        return added

    inspect = command("inspect", "Show what is read, every problem, and the plan for --eps. Spends nothing.")
    inspect.add_argument("data", metavar="DATA", help=flags.DATA)
    flags.add_plan(inspect, eps_required=False)

    distill = command("distill", "Spend --eps on a synthetic training set.")
    distill.add_argument("data", metavar="DATA", help=flags.DATA)
    flags.add_distill(distill, out_required=True)

    evaluate = command("evaluate", "Train on a release and score it on real data. The scores are not private.")
    add = evaluate.add_argument
    add("release", metavar="RELEASE")
    add("--test", required=True, metavar="DATA", help=flags.DATA)
    add(
        "--arch",
        default="convnet",
        help="convnet, lenet, alexnet, vgg11, resnet18, mlp, all or FILE.py, between commas",
    )
    add("--runs", type=int, default=1, help="networks to train for each architecture (default: 1)")
    add("--protocol", choices=flags.PROTOCOLS, default="quick", help="how to train (default: quick)")
    add("--augment", metavar="none|LIST", help="in place of the protocol's: colour,shift,cutout,scale,rotate,flip")
    add("--normalise", type=flags.numbers, metavar="MEAN,STD", help="in place of the release's own")
    add("--real", metavar="DATA", help="as a baseline, also train each network on this real data")
    add("--confusion", metavar="FILE.png", help="draw the confusion matrices")
    flags.add_conversion(evaluate)
    flags.add_machine(evaluate)

    add = command("export", "Write a release in another format.").add_argument
    add("release", metavar="RELEASE")
    add("--to", required=True, choices=("images", "csv", "idx", "pt"))
    add("--out", required=True, metavar="PATH", help="a new folder for images and idx, or else a new file")

    command("verify", "Recompute a release's ε and check its files' hashes.").add_argument("release", metavar="RELEASE")

    budget = command("budget", "Work out the ε of a plan, or the noise that an ε needs.")
    given = budget.add_mutually_exclusive_group(required=True)
    given.add_argument("--sigma", type=float, help="the noise multiplier")
    given.add_argument("--eps", type=float, help="the ε to reach")
    add = budget.add_argument
    add("--delta", type=float, default=1e-5, help="default: 1e-5")
    add("--batching", choices=("poisson", "shuffle"), default="poisson", help="default: poisson")
    add("--sample-rate", type=float, metavar="Q", help="poisson: a unit's chance of being in a batch")
    add("--steps", type=int, metavar="T", help="poisson: the number of batches")
    add("--epochs", type=int, metavar="N", help="shuffle: the number of passes over the data")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    def run() -> int:
        args = _parser().parse(arguments)
        report = getattr(commands, args.command)(args)
        show(report, args.json)
        return int(report.failed)

    return guarded(run)
