"""What is measured of a classifier's logits under each label task, and the distance between two sets of features.

scikit-learn is imported where it is used, since it is slow to import and most commands never score anything.
"""

import statistics
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from privateset.models.label_tasks import LabelTask, MultiLabel, SingleLabel, multi_hot, task_of
from privateset.system.errors import InputError

# Infinite logits are moved in to this, so that their differences stay finite.
MAX_LOGIT = 1e30
# An area is rounded to so many decimals, or round-off would leave a perfect ranking just short of 1.
AUC_DECIMALS = 14


@dataclass(frozen=True)
class Tally:
    """The right answers of one or more runs on N test records. The first four fields are those of a `Score`.

    Balanced accuracy is the mean, over some groups of records, of each group's share of right answers. With one label
    a record, the groups are the classes. With several, they are the records that have each label and those that lack
    it. Either way, the first groups are those of `per_class`, in its order.

    Attributes:
        right_by_record: Each record's share of right answers (N).
        in_group: Which records are in each group (N, groups).
        right_in_group: Each record's share of the answers that count for each group. It broadcasts to (N, groups).
    """

    accuracies: list[float]
    majority: float
    per_class: dict[str, float]
    confusion: list[list[int]]
    right_by_record: Tensor
    in_group: Tensor
    right_in_group: Tensor


class TaskMetrics(ABC):
    """The metrics of one label task. Logits are (N, classes), and `truth` has the labels in the task's own form."""

    @abstractmethod
    def tally(self, logits_by_run: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> Tally:
        """Count the right answers."""

    @abstractmethod
    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        """Each record's log odds (N) of having `label`."""

    @abstractmethod
    def margins(self, logits: Tensor, truth: Tensor) -> Tensor:
        """Each record's log odds (N) of its true answer, or their mean if it has several."""

    def auc_by_class(self, logits_by_run: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> dict[str, float]:
        """The area under each class's ROC curve against the rest, as a mean over the runs.

        Only a class that some test records have and some lack has a curve. Records are ranked by log odds, which rank
        as probabilities do and do not round to ties.
        """
        from sklearn.metrics import roc_auc_score

        has_label = multi_hot(truth, len(classes))
        scored_labels = [label for label in range(len(classes)) if 0 < has_label[:, label].sum() < len(truth)]
        areas: dict[int, list[float]] = {label: [] for label in scored_labels}
        for logits in logits_by_run:
            finite_logits = logits.detach().double().nan_to_num(0, MAX_LOGIT, -MAX_LOGIT)
            for label in scored_labels:
                log_odds = self.log_odds(finite_logits, label)
                areas[label].append(roc_auc_score(has_label[:, label].numpy(), log_odds.numpy()))
        return {classes[label]: round(statistics.fmean(areas[label]), AUC_DECIMALS) for label in scored_labels}


class SingleLabelMetrics(TaskMetrics):
    """A record is right if its likeliest class is its own."""

    def tally(self, logits_by_run: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> Tally:
        predictions = torch.stack([SingleLabel().predictions(logits) for logits in logits_by_run])
        is_right = predictions == truth
        right_by_record = is_right.double().mean(0)

        confusion = _confusion_matrix(predictions, truth, len(classes))
        recalls = {}
        for label, row in enumerate(confusion):
            if any(row):
                recalls[classes[label]] = 100 * row[label] / sum(row)

        return Tally(
            accuracies=[100 * count / len(truth) for count in is_right.sum(1).tolist()],
            majority=100 * int(truth.bincount().max()) / len(truth),
            per_class=recalls,
            confusion=confusion,
            right_by_record=right_by_record,
            in_group=truth[:, None] == truth.unique(),
            right_in_group=right_by_record[:, None],
        )

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        relative = logits - logits[:, label, None]
        of_other_classes = relative.index_fill(1, torch.tensor(label), -torch.inf)
        return -of_other_classes.logsumexp(1)

    def margins(self, logits: Tensor, truth: Tensor) -> Tensor:
        of_true_class = logits.gather(1, truth[:, None])[:, 0]
        of_other_classes = logits.scatter(1, truth[:, None], -torch.inf)
        return of_true_class - of_other_classes.logsumexp(1)


class MultiLabelMetrics(TaskMetrics):
    """Each label of each record is a yes-or-no answer of its own, which is yes where its logit is above 0."""

    def tally(self, logits_by_run: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> Tally:
        predictions = torch.stack([MultiLabel().predictions(logits) for logits in logits_by_run])
        is_right = (predictions == truth).double()
        right_by_label = is_right.mean(0)

        # The two sides (2, N, classes) are the records that have each label, and those that lack it.
        sides = torch.stack([truth, 1 - truth])
        side_sizes = sides.sum(1)
        side_recalls = (right_by_label * sides).sum(1) / side_sizes
        is_scored = side_sizes.amin(0) > 0
        if not is_scored.any():
            raise InputError("No label is on some of the test records and not on others. Give a larger test set.")

        balanced_accuracies = {}
        for label, name in enumerate(classes):
            if is_scored[label]:
                balanced_accuracies[name] = 100 * float(side_recalls[:, label].mean())

        return Tally(
            accuracies=(100 * is_right.mean((1, 2))).tolist(),
            majority=100 * float(side_sizes.amax(0).double().mean()) / len(truth),
            per_class=balanced_accuracies,
            confusion=[],
            right_by_record=right_by_label.mean(1),
            in_group=torch.cat([side[:, is_scored] for side in sides], dim=1),
            right_in_group=right_by_label[:, is_scored].repeat(1, 2),
        )

    def log_odds(self, logits: Tensor, label: int) -> Tensor:
        return logits[:, label]

    def margins(self, logits: Tensor, truth: Tensor) -> Tensor:
        signs = 2 * truth - 1
        return (logits * signs).mean(1)


_METRICS: dict[type[LabelTask], TaskMetrics] = {SingleLabel: SingleLabelMetrics(), MultiLabel: MultiLabelMetrics()}


def metrics_for(y: Tensor) -> TaskMetrics:
    """The metrics of the task that the labels `y` pose."""
    return _METRICS[type(task_of(y))]


def _confusion_matrix(predictions: Tensor, truth: Tensor, class_count: int) -> list[list[int]]:
    """Counts by true class (rows) and predicted class, added over the runs of `predictions` (runs, N)."""
    from sklearn.metrics import confusion_matrix

    repeated_truth = truth.repeat(len(predictions))
    # The library warns of a test set with one class, or with few records per class. Both are scored as they are.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        counts = confusion_matrix(repeated_truth.numpy(), predictions.flatten().numpy(), labels=range(class_count))
    return counts.tolist()


def frechet(first: Tensor, second: Tensor) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of features, (N, D) and (M, D)."""
    first = first.double()
    second = second.double()
    first_root = _covariance_root(first)
    second_root = _covariance_root(second)
    # The trace of the square root of the covariances' product is the sum of these singular values.
    cross_trace = torch.linalg.svdvals(first_root @ second_root.T).sum()
    covariance_term = first_root.square().sum() + second_root.square().sum() - 2 * cross_trace
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    return max(0.0, float(mean_term + covariance_term))


def _covariance_root(features: Tensor) -> Tensor:
    """A matrix R such that RᵀR is the features' sample covariance, which may be singular."""
    centred = features - features.mean(0)
    return torch.linalg.qr(centred / max(1, len(features) - 1) ** 0.5, mode="r").R
