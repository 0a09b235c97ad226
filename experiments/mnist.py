"""Distil MNIST into a private coreset, write the release and score it: `python experiments/mnist.py --eps 10`."""

import secrets
import sys
import time
from pathlib import Path

import privateset
from privateset.cli import commands, flags
from privateset.cli.console import Output, guarded, show
from privateset.cli.declaration import method_flags, protocol_flag, spending_flags
from privateset.cli.scores import scored
from privateset.system.method_options import MatchingOptions

MNIST = Path(__file__).parent / "data" / "mnist"


def main() -> int:
    began = time.perf_counter()
    parser = flags.Parser(description=__doc__)
    parser.add_flags([*spending_flags(out_required=False), *method_flags(MatchingOptions), protocol_flag()])
    parser.add_argument("--eval-arch", default="convnet", help="the networks to score, as in evaluate; none skips it")
    parser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    args = parser.parse(None)
    args.out = args.out or f"runs/mnist-eps{args.eps:g}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    is_scored = args.eval_arch != "none"
    if is_scored:
        commands.check_arch(args.eval_arch)

    coreset = privateset.distill(MNIST, **flags.keywords(args, "eval_arch", "protocol"))
    outputs = [commands.released(coreset, args.out)]
    summary = f"ε = {coreset.epsilon:g}, δ = {coreset.delta:g}"
    if is_scored:
        shared = {name: getattr(args, name) for name in ("protocol", "device", "seed", "skip_bad")}
        scores = privateset.evaluate(coreset, MNIST, arch=args.eval_arch, **shared)
        outputs.append(scored(scores))
        summary = f"Accuracy {scores[0].accuracy:.1f}% ({scores[0].arch}, {args.protocol} protocol) at {summary}"
    seconds = time.perf_counter() - began
    outputs.append(Output({"seconds": seconds}, f"{summary}, in {seconds:.0f} s. The release is in {args.out}"))
    data = {key: value for output in outputs for key, value in output.data.items()}
    show(Output(data, "\n\n".join(output.text for output in outputs)), args.json)
    return 0


if __name__ == "__main__":
    sys.exit(guarded(main))
