"""Joining the statistics of several sites or tasks into those of one release. This is post-processing."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.joining import (
    MEANS_WEIGHT,
    Site,
    joined_head,
    joint_signals,
    scaled_like,
    share_of_strangers,
    weighted_mean,
    weights_of,
)
from privateset.methods.pretrained.queries import BIAS
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.targets import merged
from privateset.system.options import MAX_CLUSTERS

# About what a trained head multiplies the logits of the nearest mean by.
SHARPNESS = 20.0
# The variance, in squared radii, that is assumed in every direction beside that between a class's clusters.
SPREAD_FLOOR = 0.002
# What the classes' means count for, beside the sites' heads, if no two classes were at one site.
STRANGERS_WEIGHT = 2.0
# At this signal, a class's mean is about half noise.
NOISY_SIGNAL = 120.0


def _in_one_frame(
    sites: Sequence[Site], by_site: Sequence[Statistics], classes: int, encoders: int
) -> list[Statistics]:
    """Each site's statistics, in offsets from one centre and with the same radii."""
    shares = weights_of(sites, classes).mean(1)
    centres = torch.stack([statistics.centre for statistics in by_site])
    radii = shares @ torch.stack([statistics.radii for statistics in by_site])
    return [statistics.about(shares @ centres, radii, encoders) for statistics in by_site]


def _discriminant_heads(means: Tensor, spread: Tensor, feature_widths: Sequence[int]) -> Tensor:
    """Fisher's linear discriminant on each encoder. With no `spread`, it goes by the nearest mean.

    `spread` (directions, D) is a square root of the covariance within the classes, in units of `SPREAD_FLOOR`.
    """
    features = sum(feature_widths)
    widths = list(feature_widths)
    heads = []
    for mean, root in zip(means[:, :features].split(widths, 1), spread[:, :features].split(widths, 1), strict=True):
        weight = torch.linalg.solve(root.T @ root + torch.eye(mean.shape[1]), mean.T).T
        heads += [weight, (weight * mean).sum(1, keepdim=True) / (-2 * BIAS)]
    return SHARPNESS * torch.cat(heads, dim=1)


def _joined_heads(
    sites: Sequence[Site], by_site: Sequence[Statistics], joint: Statistics, feature_widths: Sequence[int]
) -> Tensor:
    """A site's head is fitted to its own classes alone, so the more pairs never met, the more the clusters count."""
    classes = len(joint.sizes)
    means = joint.class_means
    shares = joint.sizes / joint.sizes.sum()
    spread = ((joint.clusters - means[:, None]) * (shares / SPREAD_FLOOR).sqrt()[..., None]).flatten(0, 1)
    site_heads = [statistics.heads for statistics in by_site]
    by_clusters = scaled_like(sites, site_heads, _discriminant_heads(means, spread, feature_widths))
    weight = MEANS_WEIGHT + STRANGERS_WEIGHT * share_of_strangers(sites, classes)
    start = _discriminant_heads(means, spread[:0], feature_widths)
    return joined_head(sites, site_heads, by_clusters, weight) - _outgrown_share(sites, classes) * start


def _outgrown_share(sites: Sequence[Site], classes: int) -> float:
    """How much of the heads' start, the classifier by the nearest mean, is taken out of the joint heads.

    Each site moved only as far from that start as its own noise allowed, and together they have less noise. Little is
    taken out if one site knows nearly all, or if some class's mean is too noisy to tell what the start was.
    """
    joint = joint_signals(sites, classes)
    share_of_best_site = weights_of(sites, classes).amax(0).sqrt().mean()
    trust = 1 / (1 + (NOISY_SIGNAL / joint.min()) ** 2)
    return float(trust * (1 - share_of_best_site))


def _with_count(centres: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """One class's clusters as exactly so many. If they are too few, the largest is halved."""
    centres, sizes = merged(centres, sizes, count)
    while len(sizes) < count:
        largest = sizes.argmax(0, keepdim=True)
        sizes = sizes.index_put((largest,), sizes[largest] / 2)
        centres = torch.cat([centres, centres[largest]])
        sizes = torch.cat([sizes, sizes[largest]])
    return centres, sizes


def _joined_clusters(sites: Sequence[Site], by_site: Sequence[Statistics], means: Tensor) -> tuple[Tensor, Tensor]:
    """Every site's clusters, each moved with its class's mean to the joint one, which has less noise."""
    centres: list[list[Tensor]] = [[] for _ in means]
    sizes: list[list[Tensor]] = [[] for _ in means]
    for site, weights, statistics in zip(sites, weights_of(sites, len(means)), by_site, strict=True):
        within = statistics.clusters - statistics.class_means[:, None]
        shares = F.normalize(statistics.sizes, p=1)
        for own_label, label in enumerate(site.labels.tolist()):
            centres[label].append(means[label] + within[own_label])
            sizes[label].append((weights[label] * shares[own_label]).clamp(min=1e-9))
    count = min(MAX_CLUSTERS, max(sum(map(len, of_class)) for of_class in sizes))
    by_class = [_with_count(torch.cat(c), torch.cat(s), count) for c, s in zip(centres, sizes, strict=True)]
    all_centres, all_sizes = zip(*by_class, strict=True)
    return torch.stack(all_centres), torch.stack(all_sizes)


def joined_statistics(sites: Sequence[Site], by_site: Sequence[Statistics], classes: int, encoders: int) -> Statistics:
    """All the statistics must be from the same `encoders`, and have blocks of the same widths."""
    by_site = _in_one_frame(sites, by_site, classes, encoders)
    first = by_site[0]
    means = weighted_mean(sites, [statistics.class_means for statistics in by_site], classes)
    clusters, sizes = _joined_clusters(sites, by_site, means)
    joint = replace(first, clusters=clusters, sizes=sizes)
    heads = _joined_heads(sites, by_site, joint, first.widths.tolist()[:encoders])
    return replace(joint, heads=heads).without_shares(encoders)
