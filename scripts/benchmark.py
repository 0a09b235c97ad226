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
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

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

Results = Iterator[dict[str, Any]]
SHAPE, SIZE = (1, 28, 28), PublicSize(60_000, (6000.0,) * 10)
# One image's three convolutions. A sample needs as much again for its gradient.
FORWARD_FLOPS = 2 * 9 * (32 * 32 * 16 + 16 * 16 * 16 * 32 + 8 * 8 * 32 * 64)


def seconds(work: dict[str, Step], rounds: int, length: int = 1, warm: bool = True) -> dict[str, float]:
    """The median over rounds of each one's mean time. They take turns, so that all meet the same load."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + warm):
        for name, step in work.items():
            began = time.perf_counter()
            for _ in range(length):
                step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - began) / length)
    return {name: float(f"{statistics.median(values[warm:]):.3g}") for name, values in times.items()}


def _private_data(records: Records, device: torch.device, phases: dict[str, Event]) -> PrivateData:
    data = PrivateData(records, Budget(math.inf, 1e-5), device)
    data.plan(math.inf, 1e-5, phases)
    return data


def _matching(plan: FastPlan | ImagePaperPlan, device: torch.device) -> Step:
    """Whole steps: both sides' passes, sampling, clipping, secure noise and the update."""
    data = _private_data(
        read("mnist", ReadOptions()), device, {STEPS: Event("gaussian", 0.6, plan.sample_rate, plan.steps)}
    )
    return partial(next, image_loop(plan, data, [CONVNET]).run())


def fast_step(device: torch.device) -> Results:
    """`same` does the baseline's work. `default` adds the MLP, trained networks and blur. The baseline is on a CPU."""
    setup = Setup(Schema(Modality.IMAGE, tuple("0123456789"), SHAPE), Budget(10, 1e-5), torch.device("cpu"))
    plan = fast_plan(MatchingOptions(batch_size=512), setup, SIZE, 10, 1e-5)
    samples, square = torch.randn(100, *SHAPE, requires_grad=True), torch.randn(1536, 1536, device=device)
    found = seconds(
        {
            "baseline": partial(
                baselines.fast_step, samples, *baselines.digits(), 512, 0.6, torch.optim.Adam([samples])
            ),
            "same": _matching(replace(plan, mlp_weight=0, blur=0, trained=0), device),
            "default": _matching(plan, device),
            "product": lambda: square @ square,
        },
        rounds=12,
        length=10,
    )
    rate = 2 * len(square) ** 3 / found.pop("product")
    limit = (512 + 2 * 100) * FORWARD_FLOPS / rate
    faster = {name: round(found["baseline"] / found[name], 2) for name in ("same", "default")}
    yield {
        "seconds": found,
        "faster": faster,
        "gflops": round(rate / 1e9),
        "over_limit": round(found["same"] / limit, 2),
    }


def paper_step(device: torch.device) -> Results:
    plan = replace(image_paper_plan(MatchingOptions("paper"), SIZE), batches=10**6)
    records, network = read("mnist", ReadOptions()), CONVNET.build(SHAPE, 10).to(device)
    plain = baselines.PaperStep(network, copy.deepcopy(network), torch.randn(100, *SHAPE).to(device))
    batch = replace(records, x=records.x[:256], y=records.y[:256])
    x, y = FIXED(batch.x).to(device), batch.y.to(device)
    query = gradient_query(network, SHAPE, 0.1, FIXED, built_in=True)
    [ours] = _private_data(batch, device, {STEPS: Event("gaussian", 0.0, 1.0, 1)}).release(query, STEPS)
    theirs = torch.cat([total.flatten() for total in plain.clipped_sums(x, y)])
    found = seconds({"baseline": partial(plain, x, y, 0.6), "ours": _matching(plan, device)}, rounds=7)
    difference = float(f"{(ours[0] - theirs).norm() / theirs.norm():.2g}")
    yield {"seconds": found, "faster": round(found["baseline"] / found["ours"], 2), "difference": difference}


def _few_digits(folder: str) -> Path:
    """The first 800 training images of four digits, in a file."""
    records, path = read("mnist", ReadOptions()), Path(folder) / "digits.npz"
    rows = (records.y < 4).nonzero()[:800, 0]
    np.savez(path, x=records.x[rows, 0].numpy(), y=records.y[rows].numpy())
    return path


def pretrained_step(device: torch.device) -> Results:
    """Synthesis of 40 images. `same` has the baseline's encoders, and `default` ours. The baseline is on the CPU."""
    plain, square = baselines.PretrainedStep(40, ENCODER_SIZE), torch.randn(1536, 1536, device=device)
    work: dict[str, Step] = {"baseline": plain, "product": lambda: square @ square}
    for name, sources in (("same", plain.ENCODERS), ("default", IMAGE_ENCODERS)):
        with tempfile.TemporaryDirectory() as folder:
            given: dict[str, Any] = {"preset": "pretrained", "encoder": sources, "device": device, "progress": False}
            made = privateset.distill(_few_digits(folder), 10, spc=1, steps=1, **given)
        settings = made.recipe["settings"]
        config = SynthesisConfig((1, ENCODER_SIZE, ENCODER_SIZE), tuple(settings["thumbnail"]), 10, 100, "pixels", 0)
        measured, encoders = Statistics.of(made.statistics, settings, 4), load_encoders(sources, None, device)
        work[name] = partial(next, Synthesis(measured, encoders, config, {}).run())
    with FlopCounterMode(display=False) as counter:
        plain()
    found = seconds(work, rounds=3, length=2)
    rate = 2 * len(square) ** 3 / found.pop("product")
    faster = {name: round(found["baseline"] / found[name], 2) for name in ("same", "default")}
    share = round(counter.get_total_flops() / found["same"] / rate, 2)
    yield {"seconds": found, "faster": faster, "gflops": round(rate / 1e9), "share_of_rate": share}


def evaluation(device: torch.device) -> Results:
    """The `quick` protocol whole, and a twentieth of the `paper` one."""
    records, test = read("mnist", ReadOptions()), read("mnist", ReadOptions(test=True))
    x = torch.cat([records.x[records.y == label][:10] for label in range(10)]) / 255
    normalise = Normaliser.of(x)
    for name, share in (("quick", 1), ("paper", 20)):
        protocol, count = protocol_for(name, 1), len(test.y) // share
        protocol, some = replace(protocol, epochs=protocol.epochs // share), replace(test, x=test.x[:count])
        given = normalise(x).to(device), normalise(some.x).to(device), protocol.epochs, protocol.augmentation
        work: dict[str, Step] = {
            "baseline": partial(baselines.train_and_test, CONVNET.build(SHAPE, 10, protocol.narrow).to(device), *given),
            "ours": partial(
                Trial(some, protocol, None, 1, device, 0, False).predictions, CONVNET, x, baselines.LABELS, ""
            ),
        }
        found = seconds(work, rounds=1, warm=False)
        yield {"protocol": name, "seconds": found, "faster": round(found["baseline"] / found["ours"], 2)}


def epoch(device: torch.device) -> Results:
    """DP-SGD at a batch of 500, against each of Opacus's modes that runs."""
    records = read("mnist", ReadOptions())
    for name, count in (("mlp", 20_000), ("lenet", 3000), ("convnet-32", 1000)):
        some, arch = replace(records, x=records.x[:count], y=records.y[:count]), Architecture(name)
        plan, predictor = (
            EpochPlan("uniform", "poisson", count // 500, 99, 1.0, 1e-3),
            Network(arch, SHAPE, 10, device),
        )
        data = _private_data(some, device, plan.events(math.inf, 1e-5))
        steps = Trainer(data, classifier_trainee(predictor, plan, device), Epochs(data, plan, None, {}), {}).run()
        work: dict[str, Step] = {"ours": partial(lambda run, length: list(islice(run, length)), steps, count // 500)}
        for mode in ("ghost", "hooks", "functorch", "ew"):
            given = arch.build(SHAPE, 10).to(device), FIXED(some.x).to(device), some.y.to(device)
            try:
                (step := baselines.opacus_epoch(*given, 500, mode))()
                work[mode] = step
            except (RuntimeError, ValueError) as error:
                print(f"Opacus's {mode} mode fails on {name}: {error}", file=sys.stderr)
        found = seconds(work, rounds=5)
        best = min(value for mode, value in found.items() if mode != "ours")
        yield {"arch": name, "records": count, "seconds": found, "faster": round(best / found["ours"], 2)}


def _python(*arguments: object, **options: Any) -> str:
    return subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True, **options
    ).stderr


def _distil_mnist(folder: str, device: torch.device) -> tuple[object, ...]:
    return "-m", "privateset", "distill", "mnist", "--eps", 10, "--device", device, "--overwrite", "--out", folder


def _timed_run(folder: str, device: torch.device, *flags: object) -> dict[str, Any]:
    """A whole process at ε = 10, and its release's score under the `quick` protocol."""
    taken = seconds({"ours": partial(_python, *_distil_mnist(folder, device), *flags)}, rounds=1, warm=False)["ours"]
    return {
        "seconds": taken,
        "accuracy": privateset.evaluate(folder, "mnist", device=device, progress=False)[0].accuracy,
    }


def _until(accuracy: float, folder: str, device: torch.device) -> Results:
    """Ever longer runs, until one scores so much."""
    for steps in (25, 50, 100, 200, 400):
        yield (found := {"steps": steps} | _timed_run(folder, device, "--steps", steps))
        if found["accuracy"] >= accuracy:
            break


def whole_run(device: torch.device) -> Results:
    """The baseline, our default run, and ours until it is as accurate. Run `fast-step` first, which compiles."""
    with tempfile.TemporaryDirectory() as folder:
        out, plain = f"{folder}/release", Path(folder) / "plain.npz"
        [taken] = seconds({"baseline": partial(_python, baselines.__file__, plain)}, rounds=1, warm=False).values()
        default, coreset = _timed_run(out, device), privateset.load(out)
        coreset.x = torch.from_numpy(np.load(plain)["x"])
        [score] = privateset.evaluate(coreset, "mnist", device=device, progress=False)
        yield {"run": "baseline", "seconds": taken, "accuracy": score.accuracy}
        for found in chain([{"steps": "default"} | default], _until(score.accuracy, out, device)):
            yield {"run": "ours"} | found | {"faster": round(taken / found["seconds"], 2)}


def short_run(device: torch.device) -> Results:
    """What a run at ε = 10 spends besides its steps, then the first that scores the published 94.9."""
    with tempfile.TemporaryDirectory() as folder:
        command = (*_distil_mnist(f"{folder}/release", device), "--steps", 1)
        lines = _python("-X", "importtime", *command).splitlines()
        imports = sum(int(own[1]) for line in lines if (own := re.match(r"import time: +(\d+)", line))) / 1e6
        cold = partial(_python, *command, env=os.environ | {"NUMBA_CACHE_DIR": folder})
        found = seconds({"compiling": cold, "compiled": partial(_python, *command)}, rounds=1, warm=False)
        yield {"steps": 1, "seconds": found | {"imports": round(imports, 1)}}
        yield from _until(94.9, f"{folder}/release", device)


def finetune_step(device: torch.device) -> Results:
    """A step's 250 documents of 5 to 20 tokens, on one thread. The baseline takes them one at a time."""
    prompts = [f"Write a {label} movie review:" for label in ("positive", "negative")]
    tuned = TunedModel(LanguageModel(None, device), Labelling({"label": ["a", "b"]}), prompts, FinetuneOptions())
    tokens = torch.randint(100, 10_000, (250, 48)).where(torch.arange(48) < torch.randint(5, 21, (250, 1)), PAD)
    data = _private_data(
        Records(tokens, torch.arange(250) % 2, ("a", "b")), device, {STEPS: Event("gaussian", 0.0, 1.0, 2)}
    )
    sums, threads = [], torch.get_num_threads()

    def step(together: bool) -> None:
        tuned.model.keeps_rows_apart = together
        sums.append(torch.cat(data.release(tuned.query(1), STEPS), dim=1))

    torch.set_num_threads(1)
    work: dict[str, Step] = {"baseline": partial(step, False), "ours": partial(step, tuned.model.keeps_rows_apart)}
    found = seconds(work, rounds=1, warm=False)
    torch.set_num_threads(threads)
    faster, difference = found["baseline"] / found["ours"], (sums[0] - sums[1]).norm() / sums[0].norm()
    yield {"threads": 1, "seconds": found, "faster": round(faster, 2), "difference": float(f"{difference:.2g}")}


def start_up(device: torch.device) -> Results:
    for arguments in ("--help", "budget --sigma 1 --sample-rate 0.01 --steps 1000"):
        command = ("-m", "privateset", *arguments.split())
        imports = [line.split("|")[-1].strip() for line in _python("-X", "importtime", *command).splitlines()]
        found = seconds({"ours": partial(_python, *command)}, rounds=3, warm=False)
        yield {"command": arguments, "seconds": found, "imports_torch": "torch" in imports}


# Runs the command line, then reports its peak memory and the bytes of each sum that was handed to the link.
_MEASURED = """
import json, resource, sys
from privateset.system import processes
from privateset.cli.main import main
from privateset.privacy.private_data import PrivateData
sizes, release = [], PrivateData.release
def counted(self, query, phase):
    answers = release(self, query, phase)
    if phase not in ("start", "count 0", "histogram 0") and self.budget.private:
        sizes.append(2 * sum(answer.nbytes for answer in answers) * (processes.current().size > 1))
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
        flags, alone = (*command.split(), "--device", device.type), os.environ | {"OMP_NUM_THREADS": "1"}
        with tempfile.TemporaryDirectory() as folder:
            _few_digits(folder)
            _python("-m", "privateset", *flags, shorter, "--out", "short", cwd=folder)
            for count in (1, 2):
                launch = ("-m", "torch.distributed.run", "--nproc-per-node", count, "--no-python", sys.executable)
                began = time.perf_counter()
                log = _python(*launch, "-c", _MEASURED, *flags, "--out", f"out{count}", env=alone, cwd=folder)
                taken = round(time.perf_counter() - began)
                each = [json.loads(line) for line in log.splitlines() if line.startswith('{"megabytes')]
                yield {"command": command, "seconds": taken, "processes": each, "threads": 1}


BENCHMARKS: dict[str, Callable[[torch.device], Results]] = {
    run.__name__.replace("_", "-"): run
    for run in (
        *(fast_step, paper_step, pretrained_step, finetune_step, evaluation, epoch),
        *(whole_run, short_run, start_up, processes),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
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
