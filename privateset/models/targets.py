"""What a student is trained towards, without privacy: labels, or a teacher's logits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from privateset.models.label_tasks import is_multi_label, task_of
from privateset.models.order import grade_logits
from privateset.system.devices import send

# Both models' logits are divided by this, so that the teacher's second choices count too (Hinton and others, 2015).
TEMPERATURE = 2.0
# Beside a sample of the transfer set, an unlabelled record counts so many times. A few real ones would else be drowned.
UNLABELLED_WEIGHT = 10.0


@dataclass(frozen=True)
class Targets:
    """The targets of N training examples.

    Attributes:
        y: Class numbers (N), or multi-hot rows (N, classes).
        logits: A teacher's logits (N, classes). A student learns these in place of `y`, which they predict.
        weights: How much each example counts (N). Without them, all count alike.
    """

    y: Tensor
    logits: Tensor | None = None
    weights: Tensor | None = None

    @classmethod
    def of(cls, labels: "Tensor | Targets") -> "Targets":
        """Plain labels as targets. Targets stay as they are."""
        return labels if isinstance(labels, Targets) else cls(labels)

    @classmethod
    def of_labels(cls, y: Tensor, classes: int, ordered: bool) -> "Targets":
        """The targets for true labels. Those of `ordered` classes also say how far each other class is."""
        if not ordered:
            return cls(y)
        return cls(y, grade_logits(y, classes), len(y) / classes / y.bincount()[y])

    def __len__(self) -> int:
        return len(self.y)

    def without_logits(self) -> "Targets":
        """The same examples and weights, with hard labels alone."""
        return replace(self, logits=None)

    def loss(self, predicted: Tensor, rows: Tensor) -> Tensor:
        """The loss of a student's logits for the examples at `rows`, added up over them."""
        task = task_of(self.y)
        if self.logits is None:
            return task.loss(predicted, send(self.y[rows], predicted.device))
        soft_labels = task.probabilities(self.logits[rows] / TEMPERATURE)
        # The factor keeps the gradients as large as those of hard labels.
        return TEMPERATURE**2 * task.loss(predicted / TEMPERATURE, send(soft_labels, predicted.device))

    def balanced_batches(self, batch_size: int) -> Iterator[Tensor]:
        """Draw batches of rows without end: each class as often, and within a class by the weights.

        Examples with several labels are drawn by their weights alone.
        """
        chances = torch.ones(len(self)) if self.weights is None else self.weights
        if not is_multi_label(self.y):
            chances = chances / self.y.bincount(chances)[self.y]
        while True:
            yield chances.multinomial(batch_size, replacement=True)

    def batches(self, batch_size: int) -> Iterator[Tensor]:
        """Batches of rows without end. Weighted examples are drawn, and the others are shuffled for each epoch."""
        if self.weights is not None:
            return self.balanced_batches(batch_size)
        return shuffled_batches(len(self), batch_size)


def shuffled_batches(count: int, batch_size: int) -> Iterator[Tensor]:
    """Yield the rows of one batch after another without end, in a new order each epoch."""
    while True:
        yield from torch.randperm(count).split(batch_size)
