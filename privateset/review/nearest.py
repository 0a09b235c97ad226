"""Each sample's nearest training record, beside those of held-out records. It is not private."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from privateset.methods.text.terms import words_of
from privateset.models.classifiers import as_pixels
from privateset.models.encoders.text import TextEncoder
from privateset.privacy.records import Records
from privateset.releases.coreset import Coreset
from privateset.rendering.plots import distances_figure
from privateset.system.bar import bar

# A copy is far nearer to its record than to that record's own neighbours (Carlini and others, 2023).
RATIO, NEIGHBOURS, SAME = 0.4, 20, 2e-3
STANDARDISED_SIDE = 32
# An image whose pixels vary less than this, on 0..1, has nothing by which it could be a copy once it is altered.
BLANK_DEVIATION = 0.01
MAX_WORKING_SIDE, MAX_HELD_OUT, MAX_SHOWN, _AT_ONCE = 64, 1000, 200, 1024


@dataclass(frozen=True)
class Pair:
    sample: Any
    record: Any
    distance: float
    flagged: bool


@dataclass(frozen=True)
class Nearest:
    """`pairs` are the likeliest copies, and the other numbers are counts or distances."""

    measure: str
    pairs: list[Pair]
    samples: int
    flagged: int
    median: float
    held_out: int
    held_out_flagged: int
    held_out_median: float
    figure: Figure
    ratio: float = RATIO


def _pixels(x: Tensor) -> Tensor:
    """Scaled so that a distance is the root mean square difference."""
    small = F.adaptive_avg_pool2d(
        as_pixels(x).clamp(0, 1),
        [min(side, MAX_WORKING_SIDE) for side in x.shape[2:]],  # type: ignore[arg-type]
    ).flatten(1)
    return (small - 0.5) / small.shape[1] ** 0.5


def _search(asked: Tensor, records: Any, embed: Callable[[Any], Tensor], shown: bool) -> tuple[Tensor, Tensor]:
    """The distances and rows of the `NEIGHBOURS` nearest records, nearest first."""
    distances, rows = torch.zeros(len(asked), 0), torch.zeros(len(asked), 0, dtype=torch.int64)
    with bar("Finding the nearest records", len(records), shown) as progress:
        for start in range(0, len(records), _AT_ONCE):
            new = torch.cdist(asked, embed(records[start : start + _AT_ONCE]))
            rows = torch.cat([rows, torch.arange(start, start + new.shape[1]).expand_as(new)], dim=1)
            distances, best = torch.cat([distances, new], dim=1).topk(min(NEIGHBOURS, rows.shape[1]), largest=False)
            rows = rows.gather(1, best)
            progress.update(new.shape[1])
    return distances, rows


def _ratios(distances: Tensor) -> Tensor:
    """Each distance to the nearest record, over the mean one to the further half of the `NEIGHBOURS`."""
    first = distances[:, 0]
    around = distances[:, distances.shape[1] // 2 :].mean(1)
    return (first / around.clamp(min=SAME)).where(first > SAME, 0)


def _standardised(x: Tensor) -> Tensor:
    """Small images with a mean of 0 and a length of 1, whatever their brightness and contrast. A blank one is all 0."""
    sides = min(x.shape[2], STANDARDISED_SIDE), min(x.shape[3], STANDARDISED_SIDE)
    small = F.adaptive_avg_pool2d(as_pixels(x).clamp(0, 1), sides)
    rows = small.flatten(1) - small.flatten(1).mean(1, keepdim=True)
    has_content = rows.std(1, keepdim=True) > BLANK_DEVIATION
    return (F.normalize(rows) * has_content).view_as(small)


def _poses(x: Tensor) -> Tensor:
    """(poses, N, C, H, W): the images mirrored, and turned by right angles."""
    poses = [x, x.flip(2), x.flip(3), x.flip(2, 3)]
    if x.shape[2] == x.shape[3]:
        poses += [pose.mT for pose in poses]
    return torch.stack(poses)


def _altered_copies(images: Tensor, records: Tensor, shown: bool) -> tuple[Tensor, Tensor]:
    """Each image's least ratio in any pose and at any brightness, and the row of the record that gives it."""
    ratios, rows = [], []
    for part in images.split(_AT_ONCE):
        poses = _poses(_standardised(part))
        distances, nearest_rows = _search(poses.flatten(0, 1).flatten(1), records, _standardised_rows, shown)
        by_pose = _ratios(distances).view(len(poses), -1)
        least, pose = by_pose.min(0)
        is_blank = ~poses[0].flatten(1).any(1)
        ratios.append(least.masked_fill(is_blank, 1))
        rows.append(nearest_rows[:, 0].view(len(poses), -1).gather(0, pose[None])[0])
    return torch.cat(ratios), torch.cat(rows)


def _standardised_rows(x: Tensor) -> Tensor:
    return _standardised(x).flatten(1)


def nearest(coreset: Coreset, train: Records, test: Records, encoder: TextEncoder | None, shown: bool) -> Nearest:
    """Texts are compared in the `encoder`."""
    embed: Callable[[Any], Tensor] = encoder.features if encoder else _pixels
    samples: Any = coreset.texts if encoder else coreset.x
    others = test.raw[:: -(-len(test.y) // MAX_HELD_OUT)]
    count = len(coreset)
    distances, neighbours = _search(torch.cat([embed(samples), embed(others)]), train.raw, embed, shown)
    ratios, rows, first = _ratios(distances), neighbours[:, 0], distances[:, 0]
    if encoder:  # A long text is compared only by its start, so equal words are looked for too.
        known = {tuple(words_of(text)): row for row, text in enumerate(train.texts)}
        for index, text in enumerate([*samples, *others]):
            if (row := known.get(tuple(words_of(text)))) is not None:
                ratios[index], rows[index], first[index] = 0, row, 0
    else:
        altered, altered_rows = _altered_copies(torch.cat([samples, as_pixels(others)]), train.x, shown)
        is_altered_copy = altered < ratios.clamp(max=RATIO)
        ratios = altered.where(is_altered_copy, ratios)
        rows = altered_rows.where(is_altered_copy, rows)
    flagged = ratios < RATIO
    order = ratios[:count].argsort(stable=True)[:MAX_SHOWN].tolist()
    return Nearest(
        f"the features of {encoder.name}" if encoder else "the root mean square difference of their pixels",
        [Pair(samples[i], train.raw[int(rows[i])], float(first[i]), bool(flagged[i])) for i in order],
        count,
        int(flagged[:count].sum()),
        float(first[:count].median()),
        len(others),
        int(flagged[count:].sum()),
        float(first[count:].median()),
        distances_figure({"Samples": first[:count].tolist(), "Held-out records": first[count:].tolist()}),
    )
