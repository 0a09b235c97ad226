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


def targets_of(statistics: Statistics, encoders: int, spc: int) -> list[Tensor]:
    """Each block of `spc` rows a class, class by class."""
    clusters, sizes, widths = statistics.clusters, statistics.sizes, statistics.widths.tolist()
    scatter = (clusters * (sizes / sizes.sum()).sqrt()[..., None]).flatten(0, 1)
    offsets = torch.cat([_of_class(*own, scatter, spc) for own in zip(clusters, sizes, strict=True)])
    blocks = list(offsets.split(widths, dim=1))
    for index, head in enumerate(statistics.heads.split([width + 1 for width in widths[:encoders]], dim=1)):
        rows = head[:, :-1] - head[:, :-1].mean(0)
        lean = LEAN * rows / rows.norm(dim=1).mean().clamp(min=1e-12)
        blocks[index] = blocks[index] + lean.repeat_interleave(spc, 0)
    places = zip(statistics.centre.split(widths), statistics.radii, blocks, strict=True)
    return [centre + radius * block for centre, radius, block in places]
