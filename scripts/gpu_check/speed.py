"""Whole runs on MNIST, and the time of each path beside plain torch."""

import json
import subprocess
import sys
import time
from functools import partial
from typing import Any

import baselines
import benchmark
import timing
import torch
import torch.nn.functional as F
from benchmark_commands import PUBLISHED_ACCURACY

import privateset
from gpu_check.inputs import CLASSES, Inputs, digits
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import Synthesis, SynthesisConfig
from privateset.models.encoders.images import load_encoders
from privateset.system.devices import choose_device

PAPER_SECONDS = 40  # The `paper` preset gets as many steps as fit in about this long.
TRIAL_STEPS = 50


def mnist(inputs: Inputs) -> dict[str, Any]:
    """The README's experiment. A tiny run is not scored."""
    command = [sys.executable, str(baselines.MNIST.parents[1] / "mnist.py"), "--eps", "10", "--json"]
    command += ["--device", inputs.device, "--out", str(inputs.folder / "mnist")]
    if inputs.is_tiny:
        command += ["--steps", "1", "--spc", "1", "--eval-arch", "none"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return {"faults": [done.stderr[-2000:]]}
    printed = json.loads(done.stdout)
    outcome = {"seconds": round(printed["seconds"], 1), "epsilon": printed["epsilon"]}
    if not inputs.is_tiny:
        outcome["accuracy"] = printed["results"][0]["accuracy"]
        if outcome["accuracy"] < PUBLISHED_ACCURACY:
            outcome["faults"] = ["It scores under the published figure."]
    return outcome


def encoding(inputs: Inputs) -> dict[str, Any]:
    """Plain torch takes the same networks at its default precision, in batches of 128."""
    device = choose_device(inputs.device)
    encoders = load_encoders(inputs.image_encoders, inputs.encoder_size, device)
    x, _ = digits(100 if inputs.is_tiny else 2560)

    @torch.no_grad()
    def plain() -> None:
        for batch in x.split(128):
            pixels = F.interpolate(batch.to(device) / 255, inputs.encoder_size, mode="bilinear").expand(-1, 3, -1, -1)
            for encoder in encoders:
                encoder.network(pixels)[0].cpu()

    work = {"baseline": plain, "ours": lambda: [encoder.features(x) for encoder in encoders]}
    return {"images": len(x), "seconds": timing.seconds(work, rounds=1 if inputs.is_tiny else 3)}


def synthesis(inputs: Inputs) -> dict[str, Any]:
    """A step on 40 images. Plain torch takes them through the first two networks and back, in float32."""
    device = choose_device(inputs.device)
    side = inputs.encoder_size
    encoders = load_encoders(inputs.image_encoders[:2], side, device)
    coreset = privateset.distill(
        digits(400),
        10,
        teacher_only=True,
        encoder=inputs.image_encoders[:2],
        encoder_size=side,
        device=device,
        progress=False,
    )
    settings = coreset.recipe["settings"]
    config = SynthesisConfig((1, side, side), tuple(settings["thumbnail"]), 10, 100, "pixels", 0)
    steps = Synthesis(Statistics.of(coreset.statistics, settings, CLASSES), encoders, config, {}).run()
    samples = torch.rand(10 * CLASSES, 3, side, side, device=device, requires_grad=True)

    def plain() -> None:
        for encoder in encoders:
            encoder.network(samples)[0].square().sum().backward()

    length = 1 if inputs.is_tiny else 5
    return {"seconds": timing.seconds({"baseline": plain, "ours": partial(next, steps)}, length, length)}


def finetuning(inputs: Inputs) -> dict[str, Any]:
    documents = 6 if inputs.is_tiny else 100
    [figures] = benchmark.finetune_step(choose_device(inputs.device), inputs.writer, documents)
    return {"documents": documents, **figures}


def steps(inputs: Inputs) -> dict[str, Any]:
    """Epochs of DP-SGD and a step of the `paper` preset, beside Opacus."""
    device = choose_device(inputs.device)
    if inputs.is_tiny:
        return {"epochs": list(benchmark.epoch(device, {"mlp": benchmark.EPOCH_BATCH_SIZE}, rounds=1))}
    return {"epochs": list(benchmark.epoch(device)), "paper": list(benchmark.paper_step(device))}


def paper_schedule(inputs: Inputs) -> dict[str, Any]:
    """As many of the `paper` preset's steps on MNIST at ε = 10 as fit. A short run tells how many do."""
    options: dict[str, Any] = {"preset": "paper", "device": inputs.device, "progress": False}
    if inputs.is_tiny:
        coreset = privateset.distill(digits(400), 10, steps=2, spc=1, arch="convnet-8", batch_size=8, **options)
        return {"steps": coreset.recipe["settings"]["steps"]}

    began = time.perf_counter()
    privateset.distill(baselines.MNIST, 10, steps=TRIAL_STEPS, **options)
    count = max(TRIAL_STEPS, int(TRIAL_STEPS * PAPER_SECONDS / (time.perf_counter() - began)))
    began = time.perf_counter()
    coreset = privateset.distill(baselines.MNIST, 10, steps=count, **options)
    seconds = round(time.perf_counter() - began, 1)
    [score] = privateset.evaluate(coreset, baselines.MNIST, device=inputs.device, progress=False)
    return {"steps": count, "seconds": seconds, "accuracy": score.accuracy}
