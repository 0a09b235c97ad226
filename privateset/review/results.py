"""Scores as rows of figures, each with its 95% interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from privateset.evaluation.scoring import Score, interval_of


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    """`by_class` has each class's share of right answers, and its AUC."""

    name: str
    accuracy: Estimate | None
    balanced: Estimate | None
    auc: Estimate | None
    by_class: dict[str, tuple[Estimate, Estimate | None]]


@dataclass(frozen=True)
class Result:
    title: str
    rows: list[Row]


def _share(percent: float, count: float) -> Estimate:
    return Estimate(percent, *interval_of(torch.tensor([percent / 100], dtype=torch.float64), torch.tensor([count])))


def area(auc: float, inside: float, outside: float) -> Estimate:
    """By the variance of Hanley and McNeil (1982). An area of 1 is first moved in a little, as it would have none."""
    a = (auc * min(inside, outside) + 0.5) / (min(inside, outside) + 1)
    variance = a * (1 - a) + (inside - 1) * (a / (2 - a) - a * a) + (outside - 1) * (2 * a * a / (1 + a) - a * a)
    half = 1.96 * math.sqrt(variance / inside / outside)
    return Estimate(auc, max(0, auc - half), min(1, auc + half))


def _mean(estimates: Sequence[Estimate]) -> Estimate | None:
    """The classes' errors go together, so their mean's interval is taken to be no narrower than theirs."""
    if not estimates:
        return None
    return Estimate(*map(statistics.fmean, zip(*map(astuple, estimates), strict=True)))


def _row(name: str, found: Score, sizes: dict[str, int], total: int) -> Row:
    accuracy = Estimate(found.accuracy, *found.accuracy_interval or (0, 100))
    areas = {}
    by_class = {}
    for label, right in found.per_class.items():
        # The records without this label are taken to go together as much as those with it.
        inside = found.effective_records[label]
        outside = max(1, (total - sizes[label]) * inside / sizes[label])
        if label in found.auc_by_class:
            areas[label] = area(found.auc_by_class[label], inside, outside)
        # With several labels, a label's balanced accuracy is as uncertain as its rarer side makes it.
        count = inside if found.confusion else 2 * min(inside, outside)
        by_class[label] = (_share(right, count), areas.get(label))
    balanced = Estimate(found.balanced_accuracy, *found.interval or (0, 100)) if found.per_class else None
    return Row(name, accuracy, balanced, _mean(list(areas.values())), by_class)


def title_of(found: Score) -> str:
    if found.protocol == "published":
        title = "The published model"
    elif found.encoder:
        made = "which the release was made with" if found.matched else "which the release never saw"
        title = f"{found.arch.capitalize()} on {found.encoder}, {made}"
    else:
        title = "Word counts (TF-IDF)" if found.arch == "tfidf" else f"The network {found.arch}"
    return (
        title
        + ", from the embeddings" * (found.trained_on == "embeddings")
        + f" ({found.column})" * (found.column not in (None, "label"))
    )


def result_of(found: Score, y: Tensor, classes: list[str]) -> Result:
    """`y` and `classes` are the test records'."""
    if found.confusion:
        present = [sum(row) // len(found.accuracies) for row in found.confusion if any(row)]
        sizes = dict(zip(found.per_class, present, strict=True))
    else:
        sizes = dict(zip(classes, y.sum(0).tolist(), strict=True)) if y.ndim == 2 else {}
    first = "The records, with noise" if found.protocol == "published" else "The release"
    named = {first: found, "As many real records": found.real_subset, "All real records": found.real}
    return Result(title_of(found), [_row(name, score, sizes, len(y)) for name, score in named.items() if score])
