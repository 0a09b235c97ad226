"""A result on real test data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from privateset.evaluation.resampling import resample_units
from privateset.models.label_tasks import multi_hot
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
        interval: The 95% interval of `balanced_accuracy` that the size of the test set allows. Where the test records
            have units, those are resampled.
        accuracy_interval: The same for `accuracy`.
        effective_records: For each class, how many independent test records its own are worth.
        real_subset: Beside `real`: the same trained on as many real records as there are samples.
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
    accuracy_interval: tuple[float, float] | None = None
    effective_records: dict[str, float] = field(default_factory=dict, repr=False)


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
        for label, (name, has) in enumerate(zip(classes, multi_hot(truth, len(classes)).T, strict=True))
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


def _uncertainty(right: Tensor, members: Tensor, owner: Tensor | None) -> tuple[tuple[float, float], Tensor]:
    """The interval of the mean of some groups' shares of right answers, and each group's effective records.

    `members` (N, groups) says which records are in each group, and `right` (N, groups) how often each was right.
    """
    members = members.double()
    right = right.double() * members
    shares = right.sum(0) / members.sum(0)
    if owner is None:
        return interval_of(shares, members.sum(0)), members.sum(0)
    empty = torch.zeros(int(owner.max()) + 1, members.shape[1], dtype=torch.float64)
    resampled = resample_units(empty.index_add(0, owner, right).numpy(), empty.index_add(0, owner, members).numpy())
    effective = torch.from_numpy(resampled.effective_records)
    # Resampling few units understates the spread, and gives a perfect score none.
    low, high = interval_of(shares, effective)
    return (min(low, 100 * resampled.interval[0]), max(high, 100 * resampled.interval[1])), effective


def _accuracy_interval(right: Tensor, owner: Tensor | None) -> tuple[float, float]:
    return _uncertainty(right[:, None], torch.ones(len(right), 1), owner)[0]


def _of_one_label(
    logits: Sequence[Tensor], truth: Tensor, classes: Sequence[str], owner: Tensor | None
) -> dict[str, Any]:
    count = len(classes)
    predictions = torch.stack([run.argmax(1) for run in logits])
    confusion = (truth * count + predictions).flatten().bincount(minlength=count**2).view(count, count).tolist()
    per_class = {classes[label]: 100 * row[label] / sum(row) for label, row in enumerate(confusion) if any(row)}
    right = (predictions == truth).double().mean(0)
    interval, effective = _uncertainty(right[:, None], truth[:, None] == truth.unique(), owner)
    return {
        "accuracies": [100 * int((predicted == truth).sum()) / len(truth) for predicted in predictions],
        "majority": 100 * int(truth.bincount().max()) / len(truth),
        "per_class": per_class,
        "confusion": confusion,
        "interval": interval,
        "accuracy_interval": _accuracy_interval(right, owner),
        "effective_records": dict(zip(per_class, effective.tolist(), strict=True)),
    }


def _of_several_labels(
    logits: Sequence[Tensor], truth: Tensor, classes: Sequence[str], owner: Tensor | None
) -> dict[str, Any]:
    """A label is predicted where its logit is above 0."""
    by_run = (torch.stack(list(logits)) > 0) == truth
    right = by_run.double().mean(0)
    sides = torch.stack([truth, 1 - truth])
    sizes = sides.sum(1)
    recalls = (right * sides).sum(1) / sizes
    scored = sizes.min(0).values > 0
    if not scored.any():
        raise InputError("No label is on some of the test records and not on others. Give a larger test set.")
    per_class = {name: 100 * float(recalls[:, i].mean()) for i, name in enumerate(classes) if scored[i]}
    members = torch.cat([side[:, scored] for side in sides], dim=1)
    interval, effective = _uncertainty(right[:, scored].repeat(1, 2), members, owner)
    return {
        "accuracies": (100 * by_run.double().mean((1, 2))).tolist(),
        "majority": 100 * float(sizes.amax(0).double().mean()) / len(truth),
        "per_class": per_class,
        "confusion": [],
        "interval": interval,
        "accuracy_interval": _accuracy_interval(right.mean(1), owner),
        "effective_records": dict(zip(per_class, effective[: len(per_class)].tolist(), strict=True)),
    }


def score(
    arch: str,
    protocol: str,
    logits: Sequence[Tensor],
    truth: Tensor,
    classes: Sequence[str],
    owner: Tensor | None = None,
) -> Score:
    """From each run's logits for the test records. `owner` has each record's unit, if they have any."""
    found = (_of_several_labels if truth.ndim == 2 else _of_one_label)(logits, truth, classes, owner)
    accuracies, balanced = found["accuracies"], statistics.fmean(found["per_class"].values())
    std = statistics.stdev(accuracies) if len(accuracies) > 1 else 0.0
    return Score(arch, protocol, statistics.fmean(accuracies), balanced, std, **found, **_areas(logits, truth, classes))
