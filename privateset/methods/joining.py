"""Joining the linear classifiers of several sites, which may have different classes. This is post-processing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# By default, what the classes' means say counts so much, beside what the classifiers say.
MEANS_WEIGHT = 0.02


@dataclass(frozen=True)
class Site:
    """Where one release's classes are among the joint ones, and how well it knows each.

    Attributes:
        labels: (its classes), their numbers among the joint classes.
        signals: (its classes), each one's noisy number of units times the release's μ.
    """

    labels: Tensor
    signals: Tensor


def weights_of(sites: Sequence[Site], classes: int) -> Tensor:
    """(sites, classes): what each site counts for each class. It is its precision, so noise does little harm."""
    precisions = torch.zeros(len(sites), classes, dtype=torch.float64)
    for row, site in zip(precisions, sites, strict=True):
        row[site.labels] = site.signals.double().square()
    return F.normalize(precisions, p=1, dim=0).float()


def joint_signals(sites: Sequence[Site], classes: int) -> Tensor:
    squares = torch.zeros(classes)
    for site in sites:
        squares.index_add_(0, site.labels, site.signals.float().square())
    return squares.sqrt()


def weighted_mean(sites: Sequence[Site], rows: Sequence[Tensor], classes: int) -> Tensor:
    """Each class's row (classes, D), from each site's rows (its classes, D)."""
    mean = torch.zeros(classes, rows[0].shape[1])
    for site, weights, site_rows in zip(sites, weights_of(sites, classes), rows, strict=True):
        mean.index_add_(0, site.labels, weights[site.labels, None] * site_rows)
    return mean


def share_of_strangers(sites: Sequence[Site], classes: int) -> float:
    """The share of the pairs of classes that no site has together."""
    have_met = torch.eye(classes, dtype=torch.bool)
    for site in sites:
        have_met[site.labels[:, None], site.labels] = True
    return int((~have_met).sum()) / max(1, classes * (classes - 1))


def scaled_like(sites: Sequence[Site], heads: Sequence[Tensor], other: Tensor) -> Tensor:
    """The head `other` (classes, D), as sharp as the sites' `heads` are on their own classes, by least squares."""
    overlap = torch.zeros(())
    squared_norm = torch.zeros(())
    for site, head in zip(sites, heads, strict=True):
        differences = other[site.labels] - other[site.labels].mean(0)
        overlap += (differences * head).sum()
        squared_norm += differences.square().sum()
    return other * (overlap / squared_norm.clamp(min=1e-12)).clamp(min=1)


def joined_head(
    sites: Sequence[Site], heads: Sequence[Tensor], by_means: Tensor, means_weight: float = MEANS_WEIGHT
) -> Tensor:
    """The head (classes, D) whose differences between classes are nearest to those of each site's head.

    A softmax says nothing of what a site's classes have in common, so a plain mean would fail where a site lacks one.
    Classes that no site has together are told apart by the head `by_means`, which follows from the classes' means.
    """
    classes = len(by_means)
    normal_matrix = means_weight * torch.eye(classes)
    targets = means_weight * by_means
    for site, all_weights, head in zip(sites, weights_of(sites, classes), heads, strict=True):
        weights = all_weights[site.labels]
        # This takes the weighted mean of the site's rows from each, and then weights them.
        centring = weights.diag() - weights.outer(weights) / weights.sum().clamp(min=1e-12)
        normal_matrix[site.labels[:, None], site.labels] += centring
        targets = targets.index_add(0, site.labels, centring @ head)
    return torch.linalg.solve(normal_matrix, targets).contiguous()
