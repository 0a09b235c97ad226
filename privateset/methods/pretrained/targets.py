"""From the statistics to the row that each sample should have."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.pretrained.statistics import Statistics

LEAN = 1.2  # How far, in radii, a target is moved from its cluster towards what the head takes for its class.
# How far apart a cluster's several samples are set, as shares of how far clusters lie from their class's mean, and of
# how far those means lie from each other. What varies within one class, such as the angle of view, suits any class.
WITHIN_CLASS_SCATTER = 1.0
BETWEEN_CLASS_SCATTER = 0.55


@dataclass(frozen=True)
class Targets:
    """What the samples should be, class by class.

    Attributes:
        blocks: Each block (samples, width) of their rows.
        shares_cluster: (samples), whether another sample comes from the same cluster.
    """

    blocks: list[Tensor]
    labels: Tensor
    shares_cluster: Tensor


def merged(centres: Tensor, sizes: Tensor, max_clusters: int) -> tuple[Tensor, Tensor]:
    """One class's centres and sizes, after joining the pairs of clusters that cost the least (Ward, 1963)."""
    while len(sizes) > max_clusters:
        costs = torch.cdist(centres, centres).square() / (1 / sizes[:, None] + 1 / sizes)
        cheapest = int(costs.fill_diagonal_(torch.inf).argmin())
        pair = torch.tensor(divmod(cheapest, len(sizes)))
        others = ~torch.isin(torch.arange(len(sizes)), pair)
        merged_size = sizes[pair].sum(0, keepdim=True)
        merged_centre = sizes[pair] @ centres[pair] / merged_size
        centres = torch.cat([centres[others], merged_centre[None]])
        sizes = torch.cat([sizes[others], merged_size])
    return centres, sizes


def _scatter(statistics: Statistics) -> Tensor:
    """Rows (directions, D) whose sum, each times a standard normal number, is one sample's move from its cluster."""
    class_means = statistics.class_means
    shares = statistics.sizes / statistics.sizes.sum()
    within = (statistics.clusters - class_means[:, None]) * shares.sqrt()[..., None]
    between = class_means * shares.sum(1, keepdim=True).sqrt()
    return torch.cat([WITHIN_CLASS_SCATTER * within.flatten(0, 1), BETWEEN_CLASS_SCATTER * between])


def _class_offsets(centres: Tensor, sizes: Tensor, scatter: Tensor, spc: int) -> tuple[Tensor, Tensor]:
    """The offsets (spc, D) of one class's samples, and whether each shares its cluster.

    Larger clusters get more samples. Each of those has a centre of its own, and their mean is the cluster's.
    """
    centres, sizes = merged(centres, sizes, spc)
    cluster_of_sample = torch.searchsorted(sizes.cumsum(0) / sizes.sum(), (torch.arange(spc) + 0.5) / spc)
    moves = torch.randn(spc, len(scatter)) @ scatter
    is_same_cluster = cluster_of_sample[:, None] == cluster_of_sample
    mean_moves = F.normalize(is_same_cluster.float(), p=1) @ moves
    return centres[cluster_of_sample] + moves - mean_moves, is_same_cluster.sum(1) > 1


def _drawn_labels(rates: Tensor, spc: int) -> Tensor:
    """Multi-hot labels, with which each main class's samples have each label as often as its records do."""
    classes = len(rates)
    quantiles = (torch.rand(classes, spc, classes).argsort(1) + 0.5) / spc
    return (quantiles < rates[:, None]).flatten(0, 1).long()


def targets_of(statistics: Statistics, encoders: int, spc: int) -> Targets:
    """The targets of `spc` samples per class. The rows' first blocks are the features of so many `encoders`."""
    clusters = statistics.clusters
    sizes = statistics.sizes
    widths = statistics.widths.tolist()
    scatter = _scatter(statistics)
    by_class = [_class_offsets(clusters[label], sizes[label], scatter, spc) for label in range(len(sizes))]
    offsets, shares_cluster = map(torch.cat, zip(*by_class, strict=True))

    main_classes = torch.arange(len(sizes)).repeat_interleave(spc)
    if statistics.rates is None:
        labels = main_classes
        label_excess = F.one_hot(labels) - 1 / len(sizes)
    else:
        labels = _drawn_labels(statistics.rates[:-1], spc)
        label_excess = labels - statistics.rates[-1]
        # Where a sample's labels are not its cluster's usual ones, it moves by those labels' means.
        offsets = offsets + (labels - statistics.rates[main_classes]) @ statistics.class_means

    blocks = list(offsets.split(widths, dim=1))
    for index, head in enumerate(statistics.heads.split([width + 1 for width in widths[:encoders]], dim=1)):
        lean = label_excess @ head[:, :-1]
        blocks[index] = blocks[index] + LEAN * lean / lean.norm(dim=1).mean().clamp(min=1e-12)

    centres = statistics.centre.split(widths)
    rows = [centre + radius * block for centre, radius, block in zip(centres, statistics.radii, blocks, strict=True)]
    return Targets(rows, labels, shares_cluster)
