"""A result on real test data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Score:
    """One architecture's result in percent, as means over the runs. It comes from real data, and is not private.

    Attributes:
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


def score(arch: str, protocol: str, predictions: Sequence[Tensor], truth: Tensor, classes: Sequence[str]) -> Score:
    count = len(classes)
    pairs = torch.cat([truth * count + predicted for predicted in predictions])
    confusion = pairs.bincount(minlength=count**2).view(count, count).tolist()
    per_class = {classes[label]: 100 * row[label] / sum(row) for label, row in enumerate(confusion) if any(row)}
    accuracies = [100 * int((predicted == truth).sum()) / len(truth) for predicted in predictions]
    return Score(
        arch,
        protocol,
        statistics.fmean(accuracies),
        statistics.fmean(per_class.values()),
        statistics.stdev(accuracies) if len(accuracies) > 1 else 0.0,
        accuracies,
        100 * int(truth.bincount().max()) / len(truth),
        per_class,
        confusion,
    )
