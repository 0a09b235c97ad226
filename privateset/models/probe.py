"""Logistic regression on a frozen encoder's features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.label_tasks import multi_hot

# A constant feature, which gives the probe a bias.
BIAS = 0.3
# The inverse of the penalty on the squared weights, as scikit-learn's C.
INVERSE_REGULARISATION = 10.0


@dataclass(frozen=True)
class Probe:
    """`head` (D + 1, classes) applies to features less `centre`."""

    centre: Tensor
    head: Tensor

    def inputs(self, features: Tensor) -> Tensor:
        return F.pad(features - self.centre, (0, 1), value=BIAS)

    def __call__(self, features: Tensor) -> Tensor:
        return self.inputs(features) @ self.head

    @classmethod
    def fitted(cls, features: Tensor, y: Tensor, classes: int, updates: int = 300) -> "Probe":
        """Minimise ‖head‖² / 2 + FREEDOM × Σ cross-entropy, with the classes weighted to count alike.

        With several labels a record, each has its own, in which the records with it and those without count alike.
        """
        features, targets, multi_label = features.detach(), multi_hot(y, classes).float(), y.ndim == 2
        counts = targets.sum(0)
        if multi_label:
            weights = 0.5 / counts.where(targets > 0, len(y) - counts)
        else:
            weights = (1 / counts.count_nonzero() / counts)[y, None]
        probe = cls(
            features.mean(0) if multi_label else weights[:, 0] @ features,
            features.new_zeros(features.shape[1] + 1, classes),
        )
        z, head, penalty = probe.inputs(features), probe.head, 1 / (INVERSE_REGULARISATION * len(y))
        optimiser = torch.optim.LBFGS([head], max_iter=updates, history_size=10, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            logits = z @ head
            if multi_label:
                chances, losses = logits.sigmoid(), F.softplus(logits) - targets * logits
            else:
                chances, losses = logits.softmax(1), F.cross_entropy(logits, y, reduction="none")[:, None]
            head.grad = z.T @ ((chances - targets) * weights) + penalty * head
            return (weights * losses).sum() + penalty * head.square().sum() / 2

        optimiser.step(loss)
        return probe
