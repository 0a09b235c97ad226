"""Where the head starts: the classes' noised means, drawn towards what public texts suggest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.teacher.space import BIAS

# A head starts as the classifier by the nearest mean's direction, with its logits multiplied by one of these.
SHARPNESS = 10.0
MULTI_LABEL_SHARPNESS = 7.0
# About the squared length of what the hints leave unexplained of a class's mean, and the least that it is taken to be.
USUAL_RESIDUAL = 0.1
MIN_RESIDUAL = 0.005


def denoised_means(means: Tensor, variances: Tensor, hints: Tensor) -> Tensor:
    """The empirical Bayes estimate of the classes' means (classes, D).

    Each mean is drawn towards a mixture of its `hints` (classes, D, H), the more so the larger its entry in `variances`
    (classes), which is its noise in one column. All the classes share one mixture, which is fitted to their means. So a
    hint that tells nothing, such as a name that is a code, gets no weight.
    """
    width = means.shape[1]
    precisions = 1 / (variances + USUAL_RESIDUAL / width)
    overlaps = torch.einsum("k,kdi,kdj->ij", precisions, hints, hints)
    evidence = torch.einsum("k,kdi,kd->i", precisions, hints, means)
    mixture = torch.linalg.solve(overlaps + torch.eye(len(overlaps), device=means.device), evidence)
    suggested = hints @ mixture.relu()

    residuals = means - suggested
    excess = residuals.square().mean(1) - variances
    spread = (excess @ F.normalize(precisions.square(), p=1, dim=0)).clamp(min=MIN_RESIDUAL / width)
    return suggested + residuals * (spread / (spread + variances))[:, None]


def _with_bias(weights: Tensor, borders: Tensor) -> Tensor:
    """The head whose logits are 0 at the `borders`."""
    bias = -(weights * borders).sum(1, keepdim=True)
    return torch.cat([weights, bias / BIAS], dim=1)


def nearest_mean_head(means: Tensor) -> Tensor:
    """The head that goes by the direction of each class's mean from the mean of all of them, whatever their sizes."""
    middle = means.mean(0)
    return _with_bias(SHARPNESS * F.normalize(means - middle), middle)


def grade_mean_head(means: Tensor) -> Tensor:
    """The head that goes by the nearest mean. A middle grade's lies near the mean of all, and so has no direction."""
    middle = means.mean(0)
    offsets = means - middle
    scale = SHARPNESS / offsets.norm(dim=1).max().clamp(min=1e-6)
    return _with_bias(scale * offsets, middle + offsets / 2)


def label_mean_head(means: Tensor, rates: Tensor) -> Tensor:
    """The head that divides halfway between the records with each label and those without it.

    The `means` are offsets from the centre of all the records, so those without a label lie opposite to those with it.
    """
    opposite_means = -means * (rates / (1 - rates))[:, None]
    return _with_bias(MULTI_LABEL_SHARPNESS * F.normalize(means), (means + opposite_means) / 2)
