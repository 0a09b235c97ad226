"""The tasks that labels pose: one class for each record, or any number of labels.

The tensor `y` holds class numbers (N) for the first, and multi-hot rows (N, classes) for the second.
"""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor


class LabelTask(ABC):
    """How a model's logits (N, classes) are trained against labels, and how they are read."""

    @abstractmethod
    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        """The cross-entropy, added up over the records."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """Each class's probability (N, classes)."""

    @abstractmethod
    def predictions(self, logits: Tensor) -> Tensor:
        """The likeliest labels, in the form of `y`."""

    @abstractmethod
    def multi_hot(self, y: Tensor, classes: int) -> Tensor:
        """The labels as booleans (N, classes)."""


class SingleLabel(LabelTask):
    """Each record has exactly one class."""

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y, reduction="sum")

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def multi_hot(self, y: Tensor, classes: int) -> Tensor:
        return y[:, None] == torch.arange(classes, device=y.device)


class MultiLabel(LabelTask):
    """Each record has any number of the classes, and each class is a yes-or-no question of its own."""

    def loss(self, logits: Tensor, y: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="sum")

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def predictions(self, logits: Tensor) -> Tensor:
        return logits > 0

    def multi_hot(self, y: Tensor, classes: int) -> Tensor:
        return y.bool()


def task_of(y: Tensor) -> LabelTask:
    """The task that labels of this form pose. This is the one place that tells the two forms apart."""
    if y.ndim == 2:
        return MultiLabel()
    return SingleLabel()


def is_multi_label(y: Tensor) -> bool:
    return isinstance(task_of(y), MultiLabel)


def multi_hot(y: Tensor, classes: int) -> Tensor:
    """Labels of either form as booleans (N, classes)."""
    return task_of(y).multi_hot(y, classes)
