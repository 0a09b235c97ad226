"""What was read, and what a run would do. It spends nothing, so its output is as private as the data."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from privateset.methods.recipes import STEPS, Request, cautions, choose_recipe
from privateset.methods.rehearsal import rehearse
from privateset.models.architecture import Architecture
from privateset.privacy.ledger import Budget, epsilon_to_json
from privateset.privacy.records import Records
from privateset.privacy.size import Size, size_share


def digest(records: Records) -> str:
    """A hash of the converted records and their class names. Adding the records' hashes makes it ignore their order."""
    labels = [hashlib.sha256(f"{records.shape} {name!r}".encode()).digest() for name in records.classes]
    total = 0
    for pixels, label in zip(records.x.numpy(), records.y.numpy(), strict=True):
        total += int.from_bytes(hashlib.sha256(labels[label] + pixels.tobytes()).digest())
    return hashlib.sha256(str(total).encode()).hexdigest()


def summarise(records: Records) -> dict[str, Any]:
    counts = records.y.bincount(minlength=len(records.classes)).tolist()
    return {
        "records": len(records.y),
        "units": records.units,
        "classes": dict(zip(records.classes, counts, strict=True)),
        "shape": list(records.shape),
        "mean": float(records.x.numpy().mean(dtype=np.float64)) / 255,
        "digest": digest(records),
    }


def foresee(
    records: Records, budget: Budget, request: Request, archs: Sequence[Architecture], device: torch.device
) -> dict[str, Any]:
    """The plan that `distill` would fix if its noisy size were the exact one, with the time that it would take here."""
    classes, fast = len(records.classes), request.preset == "fast"
    request.check_size(classes)
    weight = None if records.owner is None else 1 / records.owner.bincount()[records.owner]
    by_class = records.y.bincount(weight, classes).clamp(min=1).tolist() if fast else []
    size = Size(request.records or records.units, tuple(by_class))
    eps = budget.epsilon * (1 - size_share(request.records, fast))
    recipe = choose_recipe(request, size, records.shape, classes, eps, budget.delta)
    a_unit = len(records.y) / size.units
    tried = min(a_unit, 8)  # The time of larger units is extrapolated.
    seconds = rehearse(recipe, archs, records.shape, records.classes, device, 3 if fast else 2, tried) * a_unit / tried
    return {
        "epsilon": epsilon_to_json(budget.epsilon),
        "delta": budget.delta,
        "preset": recipe.preset,
        "samples": recipe.spc * classes,
        "steps": recipe.steps,
        "expected_batch_size": recipe.expected_batch_size,
        "sample_rate": recipe.sample_rate,
        "noise_multiplier": recipe.events(eps, budget.delta)[STEPS].noise_multiplier,
        "seconds": seconds,
        "warnings": cautions(size, classes, budget.epsilon, budget.delta),
    }
