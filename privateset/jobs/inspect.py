"""What was read, and what a run would do. It spends nothing, so its output is as private as the data."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from privateset.methods.matching.recipes import STEPS, MatchingOptions, Recipe, cautions, choose_recipe
from privateset.methods.rehearsal import rehearse
from privateset.methods.text.embeddings import TextDistiller
from privateset.models.architecture import Architecture
from privateset.privacy.ledger import Budget, epsilon_to_json
from privateset.privacy.records import Records, Texts
from privateset.privacy.size import Size, size_share
from privateset.system.memory import needing_memory


def digest(records: Records | Texts) -> str:
    """A hash of the converted records and their class names. Adding the records' hashes makes it ignore their order."""
    kind: object
    if isinstance(records, Texts):
        kind, contents = "text", (text.encode() for text in records.texts)
    else:
        kind, contents = records.shape, (pixels.tobytes() for pixels in records.x.numpy())
    labels = [hashlib.sha256(f"{kind} {name!r}".encode()).digest() for name in records.classes]
    total = 0
    for content, label in zip(contents, records.y.numpy(), strict=True):
        total += int.from_bytes(hashlib.sha256(labels[label] + content).digest())
    return hashlib.sha256(str(total).encode()).hexdigest()


def summarise(records: Records | Texts) -> dict[str, Any]:
    counts = records.y.bincount(minlength=len(records.classes)).tolist()
    own: dict[str, Any]
    if isinstance(records, Texts):
        words = [len(text.split()) for text in records.texts]
        own = {"labels": records.labelling.columns, "words": {"median": float(np.median(words)), "most": max(words)}}
    else:
        own = {"shape": list(records.shape), "mean": float(records.x.numpy().mean(dtype=np.float64)) / 255}
    classes = dict(zip(records.classes, counts, strict=True))
    return {"records": len(records.y), "units": records.units, "classes": classes, **own, "digest": digest(records)}


# From the size and the ε left for the plan, to the recipe and the seconds that it would take.
Planner = Callable[[Size, float], tuple[Recipe, float]]


def image_planner(
    records: Records, delta: float, request: MatchingOptions, archs: Sequence[Architecture], device: torch.device
) -> Planner:
    def plan(size: Size, eps: float) -> tuple[Recipe, float]:
        recipe = choose_recipe(request, size, records.shape, len(records.classes), eps, delta)
        a_unit = len(records.y) / size.units
        tried, steps = min(a_unit, 8), 3 if request.preset == "fast" else 2  # The time of larger units is extrapolated.
        size_of = 16 * recipe.spc * len(records.classes) * records.x[0].numel() * (device.type == "cpu")
        with needing_memory("This plan", "Use a smaller --spc or --size, or a machine with more memory.", size_of):
            return recipe, rehearse(
                recipe, archs, records.shape, records.classes, device, steps, tried
            ) * a_unit / tried

    return plan


def text_planner(texts: Texts, distiller: TextDistiller) -> Planner:
    def plan(size: Size, _: float) -> tuple[Recipe, float]:
        recipe, some, began = distiller.recipe(size), texts.texts[:: len(texts.texts) // 200 + 1], time.perf_counter()
        distiller.convert(some)
        reading = (time.perf_counter() - began) * len(texts.texts) / len(some)
        # Decoding takes about as long as the fast preset's steps.
        return recipe, reading + distiller.seconds(recipe) * (1 + distiller.fast)

    return plan


def foresee(records: Records | Texts, budget: Budget, request: MatchingOptions, planner: Planner) -> dict[str, Any]:
    """The plan that `distill` would fix if its noisy size were the exact one, with the time that it would take here."""
    classes, fast = len(records.classes), request.preset == "fast"
    request.check_size(classes)
    weight = None if records.owner is None else 1 / records.owner.bincount()[records.owner]
    by_class = records.y.bincount(weight, classes).clamp(min=1).tolist() if fast else []
    size = Size(request.records or records.units, tuple(by_class))
    eps = budget.epsilon * (1 - size_share(request.records, fast))
    recipe, seconds = planner(size, eps)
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
        "warnings": cautions(size, classes, budget.epsilon, budget.delta, isinstance(records, Texts)),
    }
