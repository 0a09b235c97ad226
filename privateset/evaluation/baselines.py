"""The baselines on real records: all of them, and as many as a release has samples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from privateset.evaluation.scoring import Score
from privateset.models.label_tasks import is_multi_label

# A linear model on few real records varies with their choice, and is cheap to train again on so many choices.
SUBSET_DRAWS = 8


@dataclass(frozen=True)
class Baselines:
    """One student's scores after training on all the real records, and on as many as the release has samples."""

    on_all: Score | None = None
    on_subset: Score | None = None

    def beside(self, score: Score) -> Score:
        return replace(score, real=self.on_all, real_subset=self.on_subset)


def as_many(real_y: Tensor, sample_y: Tensor) -> Tensor:
    """Draw random rows of the real records, with as many of each class as the samples have, or all that there are."""
    order = torch.randperm(len(real_y))
    shuffled_y = real_y[order]
    if is_multi_label(real_y):
        return order[_labels_in_turn(shuffled_y)[: len(sample_y)]]

    samples_per_class = sample_y.bincount().tolist()
    return torch.cat([order[shuffled_y == label][:count] for label, count in enumerate(samples_per_class)])


def _labels_in_turn(y: Tensor) -> Tensor:
    """Order the rows of multi-hot `y` so that the first ones give each label an equal share, as the samples do.

    Each label's first record comes first, then each label's second, and so on. Records with no label come last.
    """
    rank_in_label = y.cumsum(0).where(y > 0, len(y))
    return rank_in_label.amin(1).argsort(stable=True)
