"""Scores as rows of figures, each with its 95% interval."""

import math
import statistics
from dataclasses import dataclass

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


def _share(percent: float, count: int) -> Estimate:
    return Estimate(percent, *interval_of(torch.tensor([percent / 100], dtype=torch.float64), torch.tensor([count])))


def area(auc: float, inside: int, outside: int) -> Estimate:
    """By the variance of Hanley and McNeil (1982). An area of 1 is first moved in a little, as it would have none."""
    a = (auc * min(inside, outside) + 0.5) / (min(inside, outside) + 1)
    variance = a * (1 - a) + (inside - 1) * (a / (2 - a) - a * a) + (outside - 1) * (2 * a * a / (1 + a) - a * a)
    half = 1.96 * math.sqrt(variance / inside / outside)
    return Estimate(auc, max(0, auc - half), min(1, auc + half))


def _row(name: str, found: Score, sizes: dict[str, int], total: int) -> Row:
    if not found.per_class:  # The next word, of which a text has many.
        return Row(name, _share(found.accuracy, total), None, None, {})
    areas = {label: area(auc, sizes[label], total - sizes[label]) for label, auc in found.auc_by_class.items()}
    # The classes' errors go together, so their mean's interval is taken to be no narrower than theirs.
    mean = (
        Estimate(*map(statistics.fmean, zip(*(vars(e).values() for e in areas.values()), strict=True)))
        if areas
        else None
    )
    # A label's balanced accuracy is as uncertain as its rarer side makes it.
    counts = sizes if found.confusion else {label: min(total, 2 * n, 2 * (total - n)) for label, n in sizes.items()}
    by_class = {label: (_share(right, counts[label]), areas.get(label)) for label, right in found.per_class.items()}
    balanced = Estimate(found.balanced_accuracy, *found.interval or (0, 100))
    return Row(name, _share(found.accuracy, total), balanced, mean, by_class)


def title_of(found: Score) -> str:
    if found.protocol == "published":
        title = "The published model"
    elif found.encoder:
        made = "which the release was made with" if found.matched else "which the release never saw"
        title = f"{found.arch.capitalize()} on {found.encoder}, {made}"
    else:
        title = "Word counts (TF-IDF)" if found.arch == "tfidf" else f"A {found.arch} network"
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
