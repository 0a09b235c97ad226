"""A linear probe on a frozen encoder's features, fitted without privacy: to labels, or to a teacher's logits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.label_tasks import is_multi_label, task_of
from privateset.models.targets import Targets

# The value of the constant feature that gives the probe a bias.
BIAS = 0.3
# The inverse of the penalty on the squared weights, as scikit-learn's C.
INVERSE_REGULARISATION = 10.0
# The penalty on the squared weights in regression on logits, as scikit-learn's alpha. A release's README has the same.
RIDGE_PENALTY = 0.3


@dataclass(frozen=True)
class Probe:
    """Maps features (N, D) to logits (N, classes).

    Attributes:
        centre: What is subtracted from the features (D).
        head: The weights (D + 1, classes), whose last row is for the constant feature.
    """

    centre: Tensor
    head: Tensor

    def inputs(self, features: Tensor) -> Tensor:
        """Return what the head multiplies (N, D + 1): the centred features, and then the constant one."""
        return F.pad(features - self.centre, (0, 1), value=BIAS)

    def __call__(self, features: Tensor) -> Tensor:
        return self.inputs(features) @ self.head

    @classmethod
    def trained(cls, features: Tensor, targets: Targets, classes: int) -> "Probe":
        """Fit to the targets' logits if they have any, and otherwise to their labels."""
        if targets.logits is None:
            return cls.fitted(features, targets.y, classes, record_weights=targets.weights)
        return cls.regressed(features, targets.logits, targets.weights)

    @classmethod
    def regressed(cls, features: Tensor, logits: Tensor, record_weights: Tensor | None) -> "Probe":
        """Ridge regression on a teacher's `logits` (N, classes), with an intercept that is not penalised."""
        from sklearn.linear_model import Ridge  # scikit-learn is slow to import.

        centre = features.mean(0)
        sample_weight = None if record_weights is None else record_weights.numpy()
        ridge = Ridge(RIDGE_PENALTY).fit((features - centre).numpy(), logits.numpy(), sample_weight)
        coefficients = torch.from_numpy(ridge.coef_).reshape(logits.shape[1], -1)
        intercepts = torch.as_tensor(ridge.intercept_).reshape(1, -1)
        return cls(centre, torch.cat([coefficients.T, intercepts / BIAS]).float())

    @classmethod
    def fitted(
        cls, features: Tensor, y: Tensor, classes: int, updates: int = 300, record_weights: Tensor | None = None
    ) -> "Probe":
        """Minimise ‖head‖² / 2 + INVERSE_REGULARISATION × Σ cross-entropy, in at most `updates` steps of L-BFGS.

        The records are weighted so that the classes count alike. With multi-hot labels each class has a cross-entropy
        of its own, in which the records with that class and those without it count alike. Within those groups,
        the records count by their `record_weights` (N), or alike.
        """
        features = features.detach()
        task = task_of(y)
        targets = task.multi_hot(y, classes).float()
        weights = _balancing_weights(y, targets, record_weights)
        centre = features.mean(0) if is_multi_label(y) else weights[:, 0] @ features

        head = features.new_zeros(features.shape[1] + 1, classes)
        probe = cls(centre, head)
        inputs = probe.inputs(features)
        penalty = 1 / (INVERSE_REGULARISATION * len(y))

        def loss_and_gradient() -> Tensor:
            logits = inputs @ head
            grad_logits = (task.probabilities(logits) - targets) * weights
            head.grad = inputs.T @ grad_logits + penalty * head
            return (weights * _cross_entropies(logits, y, targets)).sum() + penalty * head.square().sum() / 2

        optimiser = torch.optim.LBFGS([head], max_iter=updates, history_size=10, line_search_fn="strong_wolfe")
        optimiser.step(loss_and_gradient)
        return probe


def _balancing_weights(y: Tensor, targets: Tensor, record_weights: Tensor | None) -> Tensor:
    """Return the weight of each entry of `_cross_entropies`. `targets` (N, classes) are the labels as 0 and 1."""
    weights = targets.new_ones(len(y), 1) if record_weights is None else record_weights[:, None]
    class_totals = (weights * targets).sum(0)
    if is_multi_label(y):
        totals_with_same_answer = torch.where(targets > 0, class_totals, weights.sum() - class_totals)
        return 0.5 * weights / totals_with_same_answer
    class_weights = 1 / class_totals.count_nonzero() / class_totals
    return weights * class_weights[y, None]


def _cross_entropies(logits: Tensor, y: Tensor, targets: Tensor) -> Tensor:
    """Return each record's loss (N, 1), or with multi-hot labels its loss for each class (N, classes)."""
    if is_multi_label(y):
        return F.softplus(logits) - targets * logits
    return F.cross_entropy(logits, y, reduction="none")[:, None]
