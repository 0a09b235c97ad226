"""Scores as tables of figures, each with its 95% interval."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from privateset.evaluation.scoring import Score, interval_of
from privateset.models.label_tasks import is_multi_label
from privateset.system.command_options import TEACHER, TRANSFER

# 95% of a normal distribution lies within this many deviations of its mean.
_Z_95 = 1.96
_ANY_PERCENTAGE = (0, 100)
# The `Score.protocol` of a published model.
_PUBLISHED = "published"


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ClassScore:
    """One class's percentage of right answers, and its AUC if some test records are in it and some are not."""

    right: Estimate
    auc: Estimate | None


@dataclass(frozen=True)
class ScoreRow:
    """The scores of a model that was trained on what `name` says."""

    name: str
    accuracy: Estimate
    balanced: Estimate | None
    auc: Estimate | None
    by_class: dict[str, ClassScore]


@dataclass(frozen=True)
class ScoreTable:
    """One kind of model, with a row for the release and one for each baseline on real records."""

    title: str
    rows: list[ScoreRow]


def score_table(score: Score, test_y: Tensor, classes: Sequence[str], beside_teacher: bool) -> ScoreTable:
    """Lay out a score and its baselines. `test_y` and `classes` are the labels and class names of the test records.

    `beside_teacher` says whether the page also scores the release's teacher.
    """
    class_sizes = _class_sizes(score, test_y, classes)
    scores_by_name = {
        _trained_on(score, beside_teacher): score,
        "The same, with hard labels": score.hard_labels,
        "As many real records": score.real_subset,
        "All real records": score.real,
    }
    rows = [
        _score_row(name, row_score, class_sizes, len(test_y)) for name, row_score in scores_by_name.items() if row_score
    ]
    return ScoreTable(title_of(score), rows)


def _trained_on(score: Score, beside_teacher: bool) -> str:
    if score.route == TEACHER:
        return "The records, with noise"
    if score.route == TRANSFER:
        return "The transfer set"
    return "The samples" if beside_teacher else "The release"


def title_of(score: Score) -> str:
    """The model that was scored, in words."""
    if score.protocol == _PUBLISHED:
        title = "The published model"
    elif score.route == TEACHER:
        title = "The teacher, which is sent"
    elif score.encoder:
        relation = "which the release was made with" if score.matched else "which the release never saw"
        kind = "A classifier" if score.arch == "probe" else f"A network ({score.arch})"
        title = f"{kind} built on the public model {score.encoder}, {relation}"
    elif score.arch == "tfidf":
        title = "A classifier of word counts (TF-IDF)"
    else:
        title = f"A new network of the kind {score.arch}"

    if score.trained_on == "embeddings":
        title += ", from the embeddings"
    if score.column not in (None, "label"):
        title += f" ({score.column})"
    return title


def _class_sizes(score: Score, test_y: Tensor, classes: Sequence[str]) -> dict[str, int]:
    """How many test records each scored class has."""
    if score.confusion:
        # The confusion matrix is added up over the runs.
        runs = len(score.accuracies)
        sizes = [sum(row) // runs for row in score.confusion if any(row)]
        return dict(zip(score.per_class, sizes, strict=True))
    if is_multi_label(test_y):
        return dict(zip(classes, test_y.sum(0).tolist(), strict=True))
    return {}


def _score_row(name: str, score: Score, class_sizes: Mapping[str, int], test_records: int) -> ScoreRow:
    accuracy = Estimate(score.accuracy, *(score.accuracy_interval or _ANY_PERCENTAGE))
    balanced = None
    if score.per_class:
        balanced = Estimate(score.balanced_accuracy, *(score.interval or _ANY_PERCENTAGE))
    by_class = {label: _class_score(score, label, class_sizes[label], test_records) for label in score.per_class}
    aucs = [class_score.auc for class_score in by_class.values() if class_score.auc]
    return ScoreRow(name, accuracy, balanced, _mean_estimate(aucs) if aucs else None, by_class)


def _class_score(score: Score, label: str, class_size: int, test_records: int) -> ClassScore:
    # Both are counted in independent records. Those without the label are taken to be as correlated as those with it.
    positives = score.effective_records[label]
    negatives = max(1, (test_records - class_size) * positives / class_size)

    auc = None
    if label in score.auc_by_class:
        auc = auc_estimate(score.auc_by_class[label], positives, negatives)

    # A multi-label score has no confusion matrix. A label's balanced accuracy is as uncertain as its rarer side.
    records = positives if score.confusion else 2 * min(positives, negatives)
    percent = score.per_class[label]
    low, high = interval_of(torch.tensor([percent / 100], dtype=torch.float64), torch.tensor([records]))
    return ClassScore(Estimate(percent, low, high), auc)


def auc_estimate(auc: float, positives: float, negatives: float) -> Estimate:
    """An area under the ROC curve, with its interval from the variance of Hanley and McNeil (1982)."""
    # An area of 1 would have no variance, so the area is first moved a little towards 0.5.
    rarer = min(positives, negatives)
    area = (auc * rarer + 0.5) / (rarer + 1)
    q1 = area / (2 - area)
    q2 = 2 * area * area / (1 + area)
    spread = area * (1 - area) + (positives - 1) * (q1 - area * area) + (negatives - 1) * (q2 - area * area)
    half_width = _Z_95 * math.sqrt(spread / positives / negatives)
    return Estimate(auc, max(0, auc - half_width), min(1, auc + half_width))


def _mean_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """The classes' errors are correlated, so the interval of their mean is taken to be no narrower than theirs."""
    return Estimate(
        value=statistics.fmean(estimate.value for estimate in estimates),
        low=statistics.fmean(estimate.low for estimate in estimates),
        high=statistics.fmean(estimate.high for estimate in estimates),
    )
