"""A result on real test data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from privateset.models.classifiers import as_marks
from privateset.system.errors import InputError


@dataclass(frozen=True)
class Score:
    """One architecture's result in percent, as means over the runs. It comes from real data, and is not private.

    Attributes:
        accuracy: With several labels a record, the share of all the yes-or-no answers that are right. `per_class` then
            has each label's balanced accuracy, and `confusion` is empty.
        balanced_accuracy: The mean of `per_class`, which has the classes that the test set has.
        std: The sample deviation of `accuracies`, which has one entry a run; 0 for one run.
        majority: The accuracy of always naming the test set's commonest class.
        confusion: Counts by true class (rows) and predicted class, added over the runs.
        real: The same network trained on the real data, if that was asked for.
        column: For text, the label column that is scored.
        trained_on: For text, "embeddings" or "text".
        without_data: For text, what costs no privacy: a probe on the class names, or the untuned language model.
        distance: For generated text, its squared Fréchet distance from real texts, in an encoder's features.
        real_distance: The same for as many other real texts, which is about the least that can be reached.
        encoder: The pretrained encoder under the classifier, if there is one.
        matched: Whether the release was made with that encoder, which favours it.
        auc: The area under the ROC curve of each class against the rest, on 0..1, as a mean over the classes.
        auc_by_class: Those areas.
        interval: The 95% interval of `balanced_accuracy` that the size of the test set allows.
        real_subset: For images, beside `real`: the same trained on as many real records as there are samples.
    """

    arch: str
    protocol: str
    accuracy: float
    balanced_accuracy: float
    std: float
    accuracies: list[float]
    majority: float
    per_class: dict[str, float] = field(repr=False)
    confusion: list[list[int]] = field(repr=False)
    real: "Score | None" = None
    column: str | None = None
    trained_on: str | None = None
    without_data: "Score | None" = None
    distance: float | None = None
    real_distance: float | None = None
    encoder: str | None = None
    matched: bool = False
    auc: float | None = None
    interval: tuple[float, float] | None = None
    real_subset: "Score | None" = None
    auc_by_class: dict[str, float] = field(default_factory=dict, repr=False)


def _area(odds: Tensor, has: Tensor) -> float:
    """Under the ROC curve, by ranks (Mann and Whitney)."""
    inside, outside = odds[has], odds[~has].sort().values
    below = torch.searchsorted(outside, inside) + torch.searchsorted(outside, inside, right=True)
    return float(below.double().mean()) / 2 / len(outside)


def _areas(runs: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """The fields for AUC, over the classes that some test records have and some lack."""

    def odds(logits: Tensor, label: int) -> Tensor:
        """The log odds rank as the chances do, and do not round to ties."""
        logits = logits.double().nan_to_num(0, 1e30, -1e30)
        if truth.ndim == 2:
            return logits[:, label]
        return -(logits - logits[:, label, None]).index_fill(1, torch.tensor(label), -torch.inf).logsumexp(1)

    areas = {
        name: statistics.fmean(_area(odds(run, label), has) for run in runs)
        for label, (name, has) in enumerate(zip(classes, as_marks(truth, len(classes)).T, strict=True))
        if 0 < has.sum() < len(has)
    }
    return {"auc": statistics.fmean(areas.values()) if areas else None, "auc_by_class": areas}


def interval_of(recalls: Tensor, counts: Tensor) -> tuple[float, float]:
    """Of the mean of the classes' recalls (Price and Bonett, 2004). Unlike Wald's, it holds for small classes."""
    counts, extra = counts.double(), 2 / len(counts)
    adjusted = (recalls * counts + extra) / (counts + 2 * extra)
    half = 1.96 * float((adjusted * (1 - adjusted) / (counts + 2 * extra)).sum().sqrt()) / len(counts)
    centre, estimate = float(adjusted.mean()), float(recalls.mean())
    return 100 * max(0, min(estimate, centre - half)), 100 * min(1, max(estimate, centre + half))


def _of_one_label(logits: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    count, predictions, sizes = len(classes), [run.argmax(1) for run in logits], truth.unique(return_counts=True)[1]
    pairs = torch.cat([truth * count + predicted for predicted in predictions])
    confusion = pairs.bincount(minlength=count**2).view(count, count).tolist()
    per_class = {classes[label]: 100 * row[label] / sum(row) for label, row in enumerate(confusion) if any(row)}
    return {
        "accuracies": [100 * int((predicted == truth).sum()) / len(truth) for predicted in predictions],
        "majority": 100 * int(truth.bincount().max()) / len(truth),
        "per_class": per_class,
        "confusion": confusion,
        "interval": interval_of(torch.tensor(list(per_class.values()), dtype=torch.float64) / 100, sizes),
    }


def _of_several_labels(logits: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """A label is predicted where its logit is above 0."""
    right, sides = (torch.stack(list(logits)) > 0) == truth, torch.stack([truth, 1 - truth])
    sizes = sides.sum(1)
    recalls, scored = (right.double().mean(0) * sides).sum(1) / sizes, sizes.min(0).values > 0
    if not scored.any():
        raise InputError("No label is on some of the test records and not on others. Give a larger test set.")
    return {
        "accuracies": (100 * right.double().mean((1, 2))).tolist(),
        "majority": 100 * float(sizes.amax(0).double().mean()) / len(truth),
        "per_class": {name: 100 * float(recalls[:, i].mean()) for i, name in enumerate(classes) if scored[i]},
        "confusion": [],
        "interval": interval_of(recalls[:, scored].flatten(), sizes[:, scored].flatten()),
    }


def score(arch: str, protocol: str, logits: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> Score:
    """From each run's logits for the test records."""
    found = (_of_several_labels if truth.ndim == 2 else _of_one_label)(logits, truth, classes)
    accuracies, balanced = found["accuracies"], statistics.fmean(found["per_class"].values())
    std = statistics.stdev(accuracies) if len(accuracies) > 1 else 0.0
    return Score(arch, protocol, statistics.fmean(accuracies), balanced, std, **found, **_areas(logits, truth, classes))
