"""Check and time every method on a GPU. The results go to one JSON file as they come."""

import argparse
import json
import multiprocessing
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gpu_check import guarantee, speed
from gpu_check.inputs import Inputs, invent_models
from privateset.system.devices import choose_device
from privateset.system.files import write_json

# A check gives a JSON object. If it has the key "faults", those are what it found wrong.
Check = Callable[[Inputs], dict[str, Any]]

TOTAL_SECONDS = 440  # With the start, this ends within 8 minutes.
SECONDS_PER_CHECK = 90
# Each check has a process of its own, so that not even a fault in CUDA hides the rest. They share these imports.
SLOW_IMPORTS = ("timm", "peft", "privateset.jobs.distill", "privateset.jobs.generate", "privateset.jobs.publish")


def machine(inputs: Inputs) -> dict[str, Any]:
    device = choose_device(inputs.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.processor() or "cpu"
    return {"device": name, "torch": torch.__version__, "python": platform.python_version()}


CHECKS: dict[str, Check] = {
    **{name: partial(guarantee.check, name) for name in guarantee.JOBS},
    "mnist": speed.mnist,
    "encoding speed": speed.encoding,
    "synthesis speed": speed.synthesis,
    "finetune speed": speed.finetuning,
    "step speed": speed.steps,
    "paper schedule": speed.paper_schedule,
}


def _report(check: Check, inputs: Inputs, parent: Connection) -> None:
    try:
        parent.send(check(inputs))
    except Exception:
        parent.send({"faults": [traceback.format_exc()]})


def outcome_of(check: Check, inputs: Inputs, seconds: float) -> dict[str, Any]:
    """Run a check in a process of its own, for at most so long."""
    if seconds <= 0:
        return {"faults": ["No time was left for it."]}
    began = time.perf_counter()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(check, inputs, sender))
    process.start()
    sender.close()
    try:
        outcome = receiver.recv() if receiver.poll(seconds) else {"faults": [f"It took over {seconds:.0f} seconds."]}
    except EOFError:
        outcome = {"faults": ["Its process died."]}
    process.kill()
    process.join()
    return outcome | {"check_seconds": round(time.perf_counter() - began, 1)}


def main() -> int:
    deadline = time.perf_counter() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N; with cpu, all is tiny")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), metavar="FILE.json")
    args = parser.parse_args()
    unknown = set(args.names) - set(CHECKS)
    if unknown:
        parser.error(f"there is no check {min(unknown)!r}")
    for module in SLOW_IMPORTS:
        import_module(module)

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), args.device)
        checks = {"machine": machine, "models": invent_models} | {name: CHECKS[name] for name in args.names or CHECKS}
        for name, check in checks.items():
            results[name] = outcome_of(check, inputs, min(SECONDS_PER_CHECK, deadline - time.perf_counter()))
            write_json(args.out, results)
            print(name, json.dumps(results[name]), flush=True)
            if results["machine"].get("faults"):
                break
    failed = [name for name, outcome in results.items() if outcome.get("faults")]
    print(f"Failed: {', '.join(failed)}." if failed else "All passed.", f"The results are in {args.out}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
