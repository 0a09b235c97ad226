"""Time the product beside plain baselines, in one run. Each result is printed as a line of JSON when it is known."""

import argparse
import copy
import json
import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import baselines
import benchmark_commands
import benchmark_peers
import numpy as np
import torch
from baselines import Step
from benchmark_peers import few_digits
from timing import Results, matrix_rate, run_python, seconds, significant

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from privateset.evaluation.scratch import Trial
from privateset.methods.dpsgd.epochs import EpochPlan, Epochs
from privateset.methods.dpsgd.publication import classifier_trainee
from privateset.methods.dpsgd.trainer import Trainer
from privateset.methods.matching.images import image_loop
from privateset.methods.matching.planning import fast_plan, image_paper_plan
from privateset.methods.matching.plans import STEPS, FastPlan, ImagePaperPlan
from privateset.methods.method import Setup
from privateset.methods.text.tuning import TunedModel
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.language import LanguageModel
from privateset.models.predictors import Network
from privateset.models.pretrained import PAD
from privateset.models.training import FIXED, Normaliser, protocol_for
from privateset.privacy.gradients import gradient_query
from privateset.privacy.private_data import PrivateData
from privateset.privacy.records import Records
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget, Event
from privateset.system.devices import choose_device
from privateset.system.labelling import Labelling, Modality, Schema
from privateset.system.memory import keep_freed_memory
from privateset.system.method_options import FinetuneOptions, MatchingOptions

SHAPE = (1, 28, 28)
SIZE = PublicSize(60_000, (6000.0,) * 10)
NOISE_MULTIPLIER = 0.6
FAST_BATCH_SIZE = 512
EPOCH_BATCH_SIZE = 500
EPOCH_RECORDS = {"mlp": 20_000, "lenet": 3000, "convnet-32": 1000}
# One image's three convolutions. A sample needs as much again for its gradient.
FORWARD_FLOPS = 2 * 9 * (32 * 32 * 16 + 16 * 16 * 16 * 32 + 8 * 8 * 32 * 64)


def _speed_up(times: dict[str, float], name: str = "ours") -> float:
    return round(times["baseline"] / times[name], 2)


def _first(records: Records, count: int) -> Records:
    return replace(records, x=records.x[:count], y=records.y[:count])


def _private_data(records: Records, device: torch.device, phases: dict[str, Event]) -> PrivateData:
    private_data = PrivateData(records, Budget(math.inf, 1e-5), device)
    private_data.plan(math.inf, 1e-5, phases)
    return private_data


def _matching(plan: FastPlan | ImagePaperPlan, device: torch.device) -> Step:
    """Whole steps: both sides' passes, sampling, clipping, secure noise and the update."""
    event = Event("gaussian", NOISE_MULTIPLIER, plan.sample_rate, plan.steps)
    private_data = _private_data(read(baselines.MNIST, ReadOptions()), device, {STEPS: event})
    return partial(next, image_loop(plan, private_data, [CONVNET]).run())


def fast_step(device: torch.device) -> Results:
    """`same` does the baseline's work. `default` adds the MLP, trained networks and blur. The baseline is on a CPU."""
    setup = Setup(Schema(Modality.IMAGE, tuple("0123456789"), SHAPE), Budget(10, 1e-5), torch.device("cpu"))
    plan = fast_plan(MatchingOptions(batch_size=FAST_BATCH_SIZE), setup, SIZE, 10, 1e-5)
    samples = torch.randn(100, *SHAPE, requires_grad=True)
    optimiser = torch.optim.Adam([samples])
    work: dict[str, Step] = {
        "baseline": partial(
            baselines.fast_step, samples, *baselines.digits(), FAST_BATCH_SIZE, NOISE_MULTIPLIER, optimiser
        ),
        "same": _matching(replace(plan, mlp_weight=0, blur=0, trained=0), device),
        "default": _matching(plan, device),
    }
    times = seconds(work, rounds=12, length=10)

    flops_per_second = matrix_rate(device)
    least_seconds = (FAST_BATCH_SIZE + 2 * len(samples)) * FORWARD_FLOPS / flops_per_second
    yield {
        "seconds": times,
        "faster": {name: _speed_up(times, name) for name in ("same", "default")},
        "gflops": round(flops_per_second / 1e9),
        "over_limit": round(times["same"] / least_seconds, 2),
    }


def paper_step(device: torch.device) -> Results:
    """A step of the `paper` preset. `difference` is the relative distance between the two clipped sums."""
    # With so long a round, the network never trains on the samples.
    plan = replace(image_paper_plan(MatchingOptions("paper"), SIZE), batches=10**6)
    network = CONVNET.build(SHAPE, 10).to(device)
    baseline = baselines.PaperStep(network, copy.deepcopy(network), torch.randn(100, *SHAPE).to(device))
    batch = _first(read(baselines.MNIST, ReadOptions()), baselines.PAPER_BATCH_SIZE)
    x = FIXED(batch.x).to(device)
    y = batch.y.to(device)

    query = gradient_query(network, SHAPE, baselines.PAPER_BOUND, FIXED, built_in=True)
    [our_sum] = _private_data(batch, device, {STEPS: Event("gaussian", 0.0, 1.0, 1)}).release(query, STEPS)
    baseline_sum = torch.cat([total.flatten() for total in baseline.clipped_sums(x, y)])
    difference = (our_sum[0] - baseline_sum).norm() / baseline_sum.norm()

    times = seconds({"baseline": partial(baseline, x, y, NOISE_MULTIPLIER), "ours": _matching(plan, device)}, rounds=7)
    yield {"seconds": times, "faster": _speed_up(times), "difference": significant(difference, 2)}


def evaluation(device: torch.device) -> Results:
    """The `quick` protocol whole, and a twentieth of the `paper` one."""
    records = read(baselines.MNIST, ReadOptions())
    whole_test = read(baselines.MNIST, ReadOptions(test=True))
    x = torch.cat([records.x[records.y == label][:10] for label in range(10)]) / 255
    normalise = Normaliser.of(x)
    for name, divisor in (("quick", 1), ("paper", 20)):
        protocol = protocol_for(name, 1)
        protocol = replace(protocol, epochs=protocol.epochs // divisor)
        test = _first(whole_test, len(whole_test.y) // divisor)
        baseline = partial(
            baselines.train_and_test,
            CONVNET.build(SHAPE, 10, protocol.narrow).to(device),
            normalise(x).to(device),
            normalise(test.x).to(device),
            protocol.epochs,
            protocol.augmentation,
        )
        ours = partial(Trial(test, protocol, None, 1, device, 0, False).predictions, CONVNET, x, baselines.LABELS, "")
        times = seconds({"baseline": baseline, "ours": ours}, rounds=1, warm=False)
        yield {"protocol": name, "seconds": times, "faster": _speed_up(times)}


def _our_epoch(arch: Architecture, records: Records, device: torch.device) -> Step:
    batches = len(records.y) // EPOCH_BATCH_SIZE
    plan = EpochPlan("uniform", "poisson", batches, epochs=99, sigma=1.0, learning_rate=1e-3)
    private_data = _private_data(records, device, plan.events(math.inf, 1e-5))
    trainee = classifier_trainee(Network(arch, SHAPE, 10, device), plan, device)
    steps = Trainer(private_data, trainee, Epochs(private_data, plan, None, {}), {}).run()
    return lambda: list(islice(steps, batches))


def _opacus_epochs(arch: Architecture, records: Records, device: torch.device) -> dict[str, Step]:
    """An epoch in each of Opacus's modes that runs on this network."""
    x = FIXED(records.x).to(device)
    y = records.y.to(device)
    epochs = {}
    for mode in ("ghost", "hooks", "functorch", "ew"):
        try:
            step = baselines.opacus_epoch(arch.build(SHAPE, 10).to(device), x, y, EPOCH_BATCH_SIZE, mode)
            step()
        except (RuntimeError, ValueError) as error:
            print(f"Opacus's {mode} mode fails on {arch.name}: {error}", file=sys.stderr)
        else:
            epochs[mode] = step
    return epochs


def epoch(device: torch.device, counts: Mapping[str, int] = EPOCH_RECORDS, rounds: int = 5) -> Results:
    """An epoch of DP-SGD, against the quickest of Opacus's modes."""
    mnist = read(baselines.MNIST, ReadOptions())
    for name, count in counts.items():
        arch = Architecture(name)
        records = _first(mnist, count)
        by_mode = _opacus_epochs(arch, records, device)
        times = seconds({"ours": _our_epoch(arch, records, device), **by_mode}, rounds)
        best = min(times[mode] for mode in by_mode)
        yield {"arch": name, "records": count, "seconds": times, "faster": round(best / times["ours"], 2)}


def _distil_mnist(folder: str, device: torch.device) -> tuple[object, ...]:
    flags = ("--eps", 10, "--device", device, "--overwrite", "--out", folder)
    return "-m", "privateset", "distill", baselines.MNIST, *flags


def _timed_run(folder: str, device: torch.device, *flags: object) -> dict[str, float]:
    """A whole process at ε = 10, and its release's score under the `quick` protocol."""
    taken = run_python([*_distil_mnist(folder, device), *flags]).seconds
    [score] = privateset.evaluate(folder, baselines.MNIST, device=device, progress=False)
    return {"seconds": taken, "accuracy": score.accuracy}


def _runs_until(accuracy: float, folder: str, device: torch.device) -> Results:
    """Ever longer runs, until one reaches this accuracy."""
    for steps in (25, 50, 100, 200, 400):
        figures = _timed_run(folder, device, "--steps", steps)
        yield {"steps": steps, **figures}
        if figures["accuracy"] >= accuracy:
            return


def whole_run(device: torch.device) -> Results:
    """The baseline, our default run, and ours until it is as accurate. Run `fast-step` first, which compiles."""
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/release"
        baseline_samples = f"{folder}/baseline.npz"
        baseline_seconds = run_python([baselines.__file__, baseline_samples]).seconds
        default_run: dict[str, Any] = {"steps": "default", **_timed_run(out, device)}

        # The baseline's samples are scored in the place of ours, which have the same labels.
        coreset = privateset.load(out)
        coreset.x = torch.from_numpy(np.load(baseline_samples)["x"])
        [baseline_score] = privateset.evaluate(coreset, baselines.MNIST, device=device, progress=False)
        yield {"run": "baseline", "seconds": baseline_seconds, "accuracy": baseline_score.accuracy}
        for run in chain([default_run], _runs_until(baseline_score.accuracy, out, device)):
            yield {"run": "ours", **run, "faster": round(baseline_seconds / run["seconds"], 2)}


def _invented_documents(count: int, vocabulary: int) -> Records:
    """Random tokens in two classes, with 5 to 20 in each document."""
    tokens = torch.randint(100, vocabulary, (count, 48))
    lengths = torch.randint(5, 21, (count, 1))
    return Records(tokens.where(torch.arange(48) < lengths, PAD), torch.arange(count) % 2, ("a", "b"))


def finetune_step(device: torch.device, source: Path | None = None, documents: int = 250) -> Results:
    """A step's documents, on one thread. The baseline takes them one at a time."""
    prompts = [f"Write a {label} movie review:" for label in ("positive", "negative")]
    model = LanguageModel(source, device, trains=True)
    tuned = TunedModel(model, Labelling({"label": ["a", "b"]}), prompts, FinetuneOptions())
    records = _invented_documents(documents, model.network.config.vocab_size)
    private_data = _private_data(records, device, {STEPS: Event("gaussian", 0.0, 1.0, 2)})
    sums = []

    def step(together: bool) -> None:
        tuned.model.keeps_rows_apart = together
        sums.append(torch.cat(private_data.release(tuned.query(1), STEPS), dim=1))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    work: dict[str, Step] = {"baseline": partial(step, False), "ours": partial(step, tuned.model.keeps_rows_apart)}
    times = seconds(work, rounds=1, warm=False)
    torch.set_num_threads(threads)

    baseline_sum, our_sum = sums
    difference = (our_sum - baseline_sum).norm() / baseline_sum.norm()
    yield {"threads": 1, "seconds": times, "faster": _speed_up(times), "difference": significant(difference, 2)}


# Runs the command line, then reports its peak memory and the bytes of each sum that was handed to the link.
_MEASURED = """
import json, resource, sys
from privateset.system import processes
from privateset.cli.main import main
from privateset.privacy.private_data import PrivateData
sizes = []
release = PrivateData.release
def counted(self, query, phase):
    answers = release(self, query, phase)
    if phase not in ("start", "count 0", "histogram 0") and self.budget.private:
        there_and_back = 2 * sum(answer.nbytes for answer in answers)
        sizes.append(there_and_back if processes.current().size > 1 else 0)
    return answers
PrivateData.release = counted
status = main(sys.argv[1:])
megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
sys.stderr.write("\\n" + json.dumps({"megabytes": megabytes, "bytes_a_step": sum(sizes) // len(sizes)}) + "\\n")
sys.exit(status)
"""


def processes(device: torch.device) -> Results:
    """Under torchrun, with one thread each. A short run goes first, so that no time includes compiling or downloads."""
    for command, shorter in (
        ("distill mnist --eps 10", "--steps=2"),
        ("distill digits.npz --preset pretrained --size 112 --eps 10 --spc 5 --steps 60", "--steps=1"),
        ("publish mnist --eps 3 --epochs 10", "--epochs=1"),
    ):
        flags = (*command.split(), "--device", device.type)
        with tempfile.TemporaryDirectory() as folder:
            few_digits(folder)
            run_python(["-m", "privateset", *flags, shorter, "--out", "short"], folder)
            for count in (1, 2):
                launch = ("-m", "torch.distributed.run", "--nproc-per-node", count, "--no-python", sys.executable)
                arguments = [*launch, "-c", _MEASURED, *flags, "--out", f"out{count}"]
                run = run_python(arguments, folder, {"OMP_NUM_THREADS": "1"})
                by_process = [json.loads(line) for line in run.stderr.splitlines() if line.startswith('{"megabytes')]
                yield {"command": command, "seconds": run.seconds, "processes": by_process, "threads": 1}


BENCHMARKS: dict[str, Callable[[torch.device], Results]] = {
    "encoding": benchmark_peers.encoding,
    "synthesis": benchmark_peers.synthesis,
    "drafts": benchmark_peers.drafts,
    "mnist": benchmark_commands.mnist,
    "start-up": benchmark_commands.start_up,
    "growth": benchmark_commands.growth,
    "fast-step": fast_step,
    "paper-step": paper_step,
    "finetune-step": finetune_step,
    "evaluation": evaluation,
    "epoch": epoch,
    "whole-run": whole_run,
    "processes": processes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"guide, {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--scans", type=Path, metavar="FOLDER", help="for guide: images in a folder for each class")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    benchmarks = dict(BENCHMARKS)
    if args.scans:
        benchmarks["guide"] = partial(benchmark_commands.guide, args.scans.resolve())
    elif "guide" in args.names:
        parser.error("guide needs --scans FOLDER")
    unknown = set(args.names) - set(benchmarks)
    if unknown:
        parser.error(f"there is no benchmark {min(unknown)!r}")

    device = choose_device(args.device)
    keep_freed_memory()
    machine = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
    }
    for name in args.names or benchmarks:
        for result in benchmarks[name](device):
            print(json.dumps({"benchmark": name} | machine | result), flush=True)


if __name__ == "__main__":
    main()
