"""A `Score`: a classifier's result on real test data, with the intervals that the size of that data allows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from privateset.evaluation.metrics import metrics_for
from privateset.evaluation.resampling import resample_units
from privateset.privacy.records import Records

# A 95% interval reaches so many standard errors to each side.
Z_95 = 1.96


@dataclass(frozen=True)
class Score:
    """One architecture's result in percent, as means over the runs. It comes from real data, and is not private.

    Attributes:
        arch: The name of the model that was trained or loaded.
        protocol: How it was trained: a `--protocol`, or "probe", "finetune", "text", "teacher" or "published".
        accuracy: With several labels per record, the share of all the yes-or-no answers that are right. `per_class`
            then has each label's balanced accuracy, and `confusion` is empty.
        balanced_accuracy: The mean of `per_class`, which has the classes that the test set has.
        std: The sample deviation of `accuracies`, which has one entry per run; 0 for one run.
        majority: The accuracy of always naming the test set's commonest class.
        confusion: Counts by true class (rows) and predicted class, added over the runs.
        real: The same network trained on the real data, if that was asked for.
        column: For text, the label column that is scored.
        trained_on: For text, "embeddings", "text", "transfer set" or "unlabelled records".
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
        route: What taught the model: "samples", "transfer" or "unlabelled". It is "teacher" for the release's own
            model, and None for a baseline.
        size: How many samples or unlabelled records that route has.
        hard_labels: Beside a score that the teacher's logits gave: the same student on its likeliest labels alone.
        kappa: For ordered classes, Cohen's kappa with quadratic weights: 1 is perfect, and 0 is guessing.
        mae: For ordered classes, by how many grades an answer is wrong, on average.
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
    route: str | None = None
    size: int | None = None
    hard_labels: "Score | None" = None
    kappa: float | None = None
    mae: float | None = None


@dataclass(frozen=True)
class Uncertainty:
    """How sure the shares of right answers in some groups of records are.

    Attributes:
        interval: The 95% interval of the shares' mean, in percent.
        effective_records: For each group, how many independent records its own are worth.
    """

    interval: tuple[float, float]
    effective_records: list[float]


def score(
    arch: str,
    protocol: str,
    logits_by_run: Sequence[Tensor],
    truth: Tensor,
    classes: Sequence[str],
    owner: Tensor | None = None,
) -> Score:
    """Score each run's logits (N, classes) for the test records. `owner` (N) has each one's unit, if they have any."""
    metrics = metrics_for(truth)
    tally = metrics.tally(logits_by_run, truth, classes)
    auc_by_class = metrics.auc_by_class(logits_by_run, truth, classes)

    by_group = uncertainty(tally.right_in_group, tally.in_group, owner)
    one_group = torch.ones(len(truth), 1)
    overall = uncertainty(tally.right_by_record[:, None], one_group, owner)
    effective_by_class = by_group.effective_records[: len(tally.per_class)]

    return Score(
        arch=arch,
        protocol=protocol,
        accuracy=statistics.fmean(tally.accuracies),
        balanced_accuracy=statistics.fmean(tally.per_class.values()),
        std=sample_deviation(tally.accuracies),
        accuracies=tally.accuracies,
        majority=tally.majority,
        per_class=tally.per_class,
        confusion=tally.confusion,
        auc=statistics.fmean(auc_by_class.values()) if auc_by_class else None,
        auc_by_class=auc_by_class,
        interval=by_group.interval,
        accuracy_interval=overall.interval,
        effective_records=dict(zip(tally.per_class, effective_by_class, strict=True)),
    )


def by_volume(logits: Tensor, slices: int) -> Tensor:
    """A volume's logits are the mean of those of its `slices`, which stand together."""
    return logits.unflatten(0, (-1, slices)).mean(1)


def score_on(test: Records, arch: str, protocol: str, logits_by_run: Sequence[Tensor]) -> Score:
    """The `score` on images, which has one answer for each volume if they are slices."""
    owner = None if test.owner is None else test.owner[:: test.slices]
    answers = [by_volume(logits, test.slices) for logits in logits_by_run]
    return score(arch, protocol, answers, test.y[:: test.slices], test.classes, owner)


def with_order(score: Score) -> Score:
    """A score and its baselines, with the measures for ordered classes. They follow from the confusion matrix."""
    counts = torch.tensor(score.confusion, dtype=torch.float64)
    shares = counts / counts.sum()
    grades = torch.arange(len(counts))
    steps = (grades[:, None] - grades).abs()
    squares_by_chance = float((shares.sum(1).outer(shares.sum(0)) * steps**2).sum())
    kappa = 1 - float((shares * steps**2).sum()) / squares_by_chance if squares_by_chance else 0.0
    return replace(
        score,
        kappa=kappa,
        mae=float((shares * steps).sum()),
        real=score.real and with_order(score.real),
        real_subset=score.real_subset and with_order(score.real_subset),
        hard_labels=score.hard_labels and with_order(score.hard_labels),
        without_data=score.without_data and with_order(score.without_data),
    )


def sample_deviation(accuracies: Sequence[float]) -> float:
    """The deviation of the runs' accuracies, which is 0 for a single run."""
    if len(accuracies) < 2:
        return 0.0
    return statistics.stdev(accuracies)


def uncertainty(right: Tensor, in_group: Tensor, owner: Tensor | None) -> Uncertainty:
    """Measure how sure some groups' shares of right answers are. Records that have an `owner` are resampled by unit.

    `in_group` (N, groups) says which records are in each group, and `right` how often each record was right there.
    """
    in_group = in_group.double()
    right = right.double() * in_group
    group_sizes = in_group.sum(0)
    shares = right.sum(0) / group_sizes
    if owner is None:
        return Uncertainty(interval_of(shares, group_sizes), group_sizes.tolist())

    zeros_by_unit = torch.zeros(int(owner.max()) + 1, in_group.shape[1], dtype=torch.float64)
    right_by_unit = zeros_by_unit.index_add(0, owner, right)
    answers_by_unit = zeros_by_unit.index_add(0, owner, in_group)
    resampled = resample_units(right_by_unit.numpy(), answers_by_unit.numpy())
    resampled_low, resampled_high = resampled.interval

    # Resampling few units understates the spread, and gives a perfect score none. So the wider bounds are kept.
    low, high = interval_of(shares, torch.from_numpy(resampled.effective_records))
    interval = (min(low, 100 * resampled_low), max(high, 100 * resampled_high))
    return Uncertainty(interval, resampled.effective_records.tolist())


def interval_of(recalls: Tensor, counts: Tensor) -> tuple[float, float]:
    """The 95% interval, in percent, of the mean of the classes' `recalls`, which were measured on `counts` records.

    Each class is given a few invented right and wrong answers (Price and Bonett, 2004). Unlike Wald's interval, this
    one holds for small classes. It is widened where needed to include the measured mean.
    """
    class_count = len(counts)
    counts = counts.double()
    pseudo_count = 2 / class_count
    adjusted_counts = counts + 2 * pseudo_count
    adjusted_recalls = (recalls * counts + pseudo_count) / adjusted_counts

    variances = adjusted_recalls * (1 - adjusted_recalls) / adjusted_counts
    half_width = Z_95 * float(variances.sum().sqrt()) / class_count
    centre = float(adjusted_recalls.mean())
    measured = float(recalls.mean())

    low = min(measured, centre - half_width)
    high = max(measured, centre + half_width)
    return 100 * max(0, low), 100 * min(1, high)
