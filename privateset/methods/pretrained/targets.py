"""From the statistics to the row that each sample should have."""

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.pretrained.statistics import Statistics

# How far, in radii, a target is moved from its cluster towards what the head takes for its class.
LEAN = 1.2
# How far apart a cluster's several samples are set, as a share of the clusters' own scatter.
SCATTER = 0.55


def _merged(centres: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most `count` of a class's clusters, from joining the pairs that cost the least (Ward, 1963)."""
    while len(sizes) > count:
        cost = torch.cdist(centres, centres).square() / (1 / sizes[:, None] + 1 / sizes)
        pair = torch.tensor(divmod(int(cost.fill_diagonal_(torch.inf).argmin()), len(sizes)))
        rest, size = ~torch.isin(torch.arange(len(sizes)), pair), sizes[pair].sum(0, keepdim=True)
        centres = torch.cat([centres[rest], (sizes[pair] @ centres[pair] / size)[None]])
        sizes = torch.cat([sizes[rest], size])
    return centres, sizes


def _of_class(centres: Tensor, sizes: Tensor, scatter: Tensor, spc: int) -> Tensor:
    """Larger clusters get more samples, which lie round their centre."""
    centres, sizes = _merged(centres, sizes, spc)
    picks = torch.searchsorted(sizes.cumsum(0) / sizes.sum(), (torch.arange(spc) + 0.5) / spc)
    moves, together = torch.randn(spc, len(scatter)) @ scatter, F.normalize((picks[:, None] == picks).float(), p=1)
    return centres[picks] + SCATTER * (moves - together @ moves)


def _drawn_labels(rates: Tensor, spc: int) -> Tensor:
    """Each main class's samples get each label as often as its records have it."""
    places = (torch.rand(len(rates), spc, len(rates)).argsort(1) + 0.5) / spc
    return (places < rates[:, None]).flatten(0, 1).long()


def targets_of(statistics: Statistics, encoders: int, spc: int) -> tuple[list[Tensor], Tensor]:
    """Each block of `spc` rows a class, class by class, and their labels."""
    clusters, sizes, widths = statistics.clusters, statistics.sizes, statistics.widths.tolist()
    scatter = (clusters * (sizes / sizes.sum()).sqrt()[..., None]).flatten(0, 1)
    offsets = torch.cat([_of_class(*own, scatter, spc) for own in zip(clusters, sizes, strict=True)])
    y = torch.arange(len(sizes)).repeat_interleave(spc)
    if (rates := statistics.rates) is None:
        towards = F.one_hot(y) - 1 / len(sizes)
    else:  # Where a sample's labels are not its cluster's usual ones, it moves by those labels' means.
        usual, y = rates[y], _drawn_labels(rates[:-1], spc)
        offsets = offsets + (y - usual) @ (F.normalize(sizes, p=1)[..., None] * clusters).sum(1)
        towards = y - rates[-1]
    blocks = list(offsets.split(widths, dim=1))
    for index, head in enumerate(statistics.heads.split([width + 1 for width in widths[:encoders]], dim=1)):
        lean = towards @ head[:, :-1]
        blocks[index] = blocks[index] + LEAN * lean / lean.norm(dim=1).mean().clamp(min=1e-12)
    places = zip(statistics.centre.split(widths), statistics.radii, blocks, strict=True)
    return [centre + radius * block for centre, radius, block in places], y
