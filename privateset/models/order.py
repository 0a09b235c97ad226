"""What a classifier can take from the order of its classes: neighbouring grades are alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The penalty on how much five grades' values bend. It grows with more grades, which lie closer together.
BENDING_PENALTY = 2.0
# In a student's targets, a class's logit falls by this for each step from the true grade.
LOGIT_PER_STEP = 4.0


def smoother(weights: Tensor) -> Tensor:
    """The matrix (classes, classes) that smooths values along the grades, and leaves a straight line as it is.

    It is Whittaker's (1922): least squares under the grades' `weights`, with a penalty on the second differences.
    """
    classes = len(weights)
    second_differences = torch.eye(classes, dtype=torch.float64, device=weights.device).diff(n=2, dim=0)
    penalty = BENDING_PENALTY * (classes / 5) ** 4 * second_differences.T @ second_differences
    trust = (classes * F.normalize(weights.double().clamp(min=1e-12), p=1, dim=0)).clamp(min=1e-6).diag()
    return torch.linalg.solve(trust + penalty, trust).float()


def grade_logits(y: Tensor, classes: int) -> Tensor:
    """Logits (N, classes) for the grades `y`, by which a near miss costs a student less than a far one."""
    logits = -LOGIT_PER_STEP * (torch.arange(classes) - y[:, None]).abs()
    return logits - logits.mean(1, keepdim=True)
