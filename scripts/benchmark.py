"""Time the product beside plain baselines, in one run. Each result is printed as a line of JSON when it is known."""

import argparse
import copy
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, SupportsFloat

import baselines
import numpy as np
import torch
from baselines import Step
from torch.utils.flop_counter import FlopCounterMode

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
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import Synthesis, SynthesisConfig
from privateset.methods.text.tuning import TunedModel
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.encoders.images import load_encoders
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
from privateset.system.options import ENCODER_SIZE, IMAGE_ENCODERS

# Each result is a JSON object.
Results = Iterator[dict[str, Any]]

SHAPE = (1, 28, 28)
SIZE = PublicSize(60_000, (6000.0,) * 10)
NOISE_MULTIPLIER = 0.6
FAST_BATCH_SIZE = 512
EPOCH_BATCH_SIZE = 500
EPOCH_RECORDS = {"mlp": 20_000, "lenet": 3000, "convnet-32": 1000}
# One image's three convolutions. A sample needs as much again for its gradient.
FORWARD_FLOPS = 2 * 9 * (32 * 32 * 16 + 16 * 16 * 16 * 32 + 8 * 8 * 32 * 64)
# A product of square matrices of this side shows about the most operations per second that the device can do.
PRODUCT_SIDE = 1536
PRODUCT_FLOPS = 2 * PRODUCT_SIDE**3
# Chen, Kerkouche and Fritz (2022), for MNIST at ε = 10.
PUBLISHED_ACCURACY = 94.9


def _significant(value: SupportsFloat, digits: int) -> float:
    return float(f"{float(value):.{digits}g}")


def _mean_seconds(step: Step, length: int) -> float:
    began = time.perf_counter()
    for _ in range(length):
        step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / length


def seconds(work: Mapping[str, Step], rounds: int, length: int = 1, warm: bool = True) -> dict[str, float]:
    """Each step's time, as the median over `rounds` of its mean over `length` calls.

    The steps take turns, so that all meet the same load. With `warm`, a round that is not counted goes first.
    """
    if warm:
        for step in work.values():
            _mean_seconds(step, length)
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, step in work.items():
            times[name].append(_mean_seconds(step, length))
    return {name: _significant(statistics.median(values), 3) for name, values in times.items()}


def _speed_up(times: dict[str, float], name: str = "ours") -> float:
    return round(times["baseline"] / times[name], 2)


def _matrix_product(device: torch.device) -> Step:
    square = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, device=device)
    return lambda: square @ square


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
        "product": _matrix_product(device),
    }
    times = seconds(work, rounds=12, length=10)

    flops_per_second = PRODUCT_FLOPS / times.pop("product")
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
    yield {"seconds": times, "faster": _speed_up(times), "difference": _significant(difference, 2)}


def _few_digits(folder: str) -> Path:
    """The first 800 training images of four digits, in a file."""
    records = read(baselines.MNIST, ReadOptions())
    rows = (records.y < 4).nonzero()[:800, 0]
    path = Path(folder) / "digits.npz"
    np.savez(path, x=records.x[rows, 0].numpy(), y=records.y[rows].numpy())
    return path


def _synthesis(encoders: Sequence[str], device: torch.device) -> Step:
    """Steps of synthesis of 40 images, from what a short run has measured with these encoders."""
    with tempfile.TemporaryDirectory() as folder:
        coreset = privateset.distill(
            _few_digits(folder),
            10,
            preset="pretrained",
            encoder=encoders,
            spc=1,
            steps=1,
            device=device,
            progress=False,
        )
    settings = coreset.recipe["settings"]
    config = SynthesisConfig((1, ENCODER_SIZE, ENCODER_SIZE), tuple(settings["thumbnail"]), 10, 100, "pixels", 0)
    measured = Statistics.of(coreset.statistics, settings, 4)
    return partial(next, Synthesis(measured, load_encoders(encoders, None, device), config, {}).run())


def pretrained_step(device: torch.device) -> Results:
    """Synthesis of 40 images. `same` has the baseline's encoders, and `default` ours. The baseline is on the CPU."""
    baseline = baselines.PretrainedStep(40, ENCODER_SIZE)
    work: dict[str, Step] = {
        "baseline": baseline,
        "product": _matrix_product(device),
        "same": _synthesis(baseline.ENCODERS, device),
        "default": _synthesis(IMAGE_ENCODERS, device),
    }
    with FlopCounterMode(display=False) as counter:
        baseline()
    times = seconds(work, rounds=3, length=2)

    flops_per_second = PRODUCT_FLOPS / times.pop("product")
    yield {
        "seconds": times,
        "faster": {name: _speed_up(times, name) for name in ("same", "default")},
        "gflops": round(flops_per_second / 1e9),
        "share_of_rate": round(counter.get_total_flops() / times["same"] / flops_per_second, 2),
    }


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


def _python(*arguments: object, cwd: str | None = None, env: dict[str, str] | None = None) -> str:
    """Run a new interpreter with `env` added to its environment, and return what it wrote to standard error."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, check=True, capture_output=True, text=True, cwd=cwd, env=environment).stderr


def _seconds_once(step: Step) -> float:
    return _significant(_mean_seconds(step, 1), 3)


def _distil_mnist(folder: str, device: torch.device) -> tuple[object, ...]:
    flags = ("--eps", 10, "--device", device, "--overwrite", "--out", folder)
    return "-m", "privateset", "distill", baselines.MNIST, *flags


def _timed_run(folder: str, device: torch.device, *flags: object) -> dict[str, float]:
    """A whole process at ε = 10, and its release's score under the `quick` protocol."""
    taken = _seconds_once(partial(_python, *_distil_mnist(folder, device), *flags))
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
        baseline_seconds = _seconds_once(partial(_python, baselines.__file__, baseline_samples))
        default_run: dict[str, Any] = {"steps": "default", **_timed_run(out, device)}

        # The baseline's samples are scored in the place of ours, which have the same labels.
        coreset = privateset.load(out)
        coreset.x = torch.from_numpy(np.load(baseline_samples)["x"])
        [baseline_score] = privateset.evaluate(coreset, baselines.MNIST, device=device, progress=False)
        yield {"run": "baseline", "seconds": baseline_seconds, "accuracy": baseline_score.accuracy}
        for run in chain([default_run], _runs_until(baseline_score.accuracy, out, device)):
            yield {"run": "ours", **run, "faster": round(baseline_seconds / run["seconds"], 2)}


def short_run(device: torch.device) -> Results:
    """What a run at ε = 10 spends besides its steps, and then the first run that reaches the published accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/release"
        command = (*_distil_mnist(out, device), "--steps", 1)
        microseconds = re.findall(r"(?m)^import time: +(\d+)", _python("-X", "importtime", *command))
        times = {
            "compiling": _seconds_once(partial(_python, *command, env={"NUMBA_CACHE_DIR": folder})),
            "compiled": _seconds_once(partial(_python, *command)),
            "imports": round(sum(map(int, microseconds)) / 1e6, 1),
        }
        yield {"steps": 1, "seconds": times}
        yield from _runs_until(PUBLISHED_ACCURACY, out, device)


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
    yield {"threads": 1, "seconds": times, "faster": _speed_up(times), "difference": _significant(difference, 2)}


def start_up(device: torch.device) -> Results:
    """The two commands that should answer at once, because they need no torch."""
    for arguments in ("--help", "budget --sigma 1 --sample-rate 0.01 --steps 1000"):
        command = ("-m", "privateset", *arguments.split())
        imports = [line.split("|")[-1].strip() for line in _python("-X", "importtime", *command).splitlines()]
        times = seconds({"ours": partial(_python, *command)}, rounds=3, warm=False)
        yield {"command": arguments, "seconds": times, "imports_torch": "torch" in imports}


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
            _few_digits(folder)
            _python("-m", "privateset", *flags, shorter, "--out", "short", cwd=folder)
            for count in (1, 2):
                launch = ("-m", "torch.distributed.run", "--nproc-per-node", count, "--no-python", sys.executable)
                began = time.perf_counter()
                log = _python(
                    *launch, "-c", _MEASURED, *flags, "--out", f"out{count}", env={"OMP_NUM_THREADS": "1"}, cwd=folder
                )
                taken = round(time.perf_counter() - began)
                by_process = [json.loads(line) for line in log.splitlines() if line.startswith('{"megabytes')]
                yield {"command": command, "seconds": taken, "processes": by_process, "threads": 1}


BENCHMARKS: dict[str, Callable[[torch.device], Results]] = {
    "fast-step": fast_step,
    "paper-step": paper_step,
    "pretrained-step": pretrained_step,
    "finetune-step": finetune_step,
    "evaluation": evaluation,
    "epoch": epoch,
    "whole-run": whole_run,
    "short-run": short_run,
    "start-up": start_up,
    "processes": processes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    unknown = set(args.names) - set(BENCHMARKS)
    if unknown:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    device = choose_device(args.device)
    keep_freed_memory()
    machine = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
    }
    for name in args.names or BENCHMARKS:
        for result in BENCHMARKS[name](device):
            print(json.dumps({"benchmark": name} | machine | result), flush=True)


if __name__ == "__main__":
    main()
