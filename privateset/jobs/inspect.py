"""What was read, and what a run would do. It spends nothing, so its output is as private as the data."""

import hashlib
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any
from privateset.jobs.distill import better_preset, distiller
from privateset.methods.matching.recipes import cautions
from privateset.methods.method import Setup
from privateset.privacy.ledger import Budget, epsilon_to_json
from privateset.privacy.records import Records
from privateset.privacy.size import Size, size_share
from privateset.system.devices import choose_device
from privateset.system.errors import refuse_text_flags
from privateset.system.labelling import TEXT
from privateset.system.memory import needing_memory
from privateset.system.options import DistillOptions, RunOptions


def digest(records: Records) -> str:
    """A hash of the converted records and their class names. Adding the records' hashes makes it ignore their order."""
    text = records.kind == TEXT
    contents = (row.encode() for row in records.texts) if text else (row.tobytes() for row in records.x.numpy())
    labels = [hashlib.sha256(f"{'text' if text else records.shape} {n!r}".encode()).digest() for n in records.classes]
    total = 0
    for content, label in zip(contents, records.y.numpy(), strict=True):
        total += int.from_bytes(hashlib.sha256(labels[label] + content).digest())
    return hashlib.sha256(str(total).encode()).hexdigest()


def summarise(records: Records) -> dict[str, Any]:
    counts = records.y.bincount(minlength=len(records.classes)).tolist()
    own: dict[str, Any]
    if records.kind == TEXT:
        words = [len(text.split()) for text in records.texts]
        own = {"labels": records.labelling.columns, "words": {"median": float(np.median(words)), "most": max(words)}}
    else:
        own = {"shape": list(records.shape), "mean": float(records.x.numpy().mean(dtype=np.float64)) / 255}
    classes = dict(zip(records.classes, counts, strict=True))
    return {"records": len(records.y), "units": records.units, "classes": classes, **own, "digest": digest(records)}


def foresee(records: Records, setup: Setup, options: DistillOptions) -> dict[str, Any]:
    """The plan that `distill` would fix if its noisy size were the exact one, with the time that it would take here."""
    method, budget, classes = distiller(setup, options), setup.budget, len(records.classes)
    weight = None if records.owner is None else 1 / records.owner.bincount()[records.owner]
    by_class = records.y.bincount(weight, classes).clamp(min=1).tolist() if method.by_class else []
    size = Size(setup.records or records.units, tuple(by_class))
    eps = budget.epsilon * (1 - size_share(setup.records, method.by_class))
    method.adopt(method.choose(size, eps))
    some, began = records.raw[:: len(records.y) // 64 + 1], time.perf_counter()
    method.encode(some)
    seconds = (time.perf_counter() - began) * len(records.y) / len(some)
    least = 16 * method.values * (setup.device.type == "cpu")
    with needing_memory("This plan", "Use a smaller --spc or --size, or a machine with more memory.", least):
        seconds += method.duration(len(records.y) / size.units)
    *_, event = method.plan(size, eps, budget.delta).values()
    return {
        "epsilon": epsilon_to_json(budget.epsilon),
        "delta": budget.delta,
        "preset": options.preset,
        "samples": options.spc * classes,
        "steps": event.count,
        "expected_batch_size": event.sample_rate * size.units,
        "sample_rate": event.sample_rate,
        "noise_multiplier": event.noise_multiplier,
        "seconds": seconds,
        "device": str(setup.device),
        "warnings": cautions(size, classes, budget.epsilon, budget.delta, records.kind == TEXT, method.pretrained),
    }


def inspect(data: Data, eps: float | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the keywords of `distill`. With `eps` and labels, the result has a `plan`."""
    shared, options = RunOptions.of(given), DistillOptions.of(given)
    budget, device = None if eps is None else Budget(eps, shared.delta), choose_device(shared.device)
    records = read_any(data, ReadOptions.of(shared), most_places=None)
    if records.kind != TEXT:
        refuse_text_flags(**options.pick("model", "tokens", "max_tokens"))
    found = summarise(records) | {"private": False}
    if better := better_preset(records.schema, options):
        found["advice"] = better
    if budget and len(records.classes) > 1:
        setup = Setup(records.schema, budget, device, shared.seed, shared.records, shared.unit is not None)
        found["plan"] = foresee(records, setup, options)
    return found
