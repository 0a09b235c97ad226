"""The search for samples that copy a training record. It reads real records, and its result is not private.

A copy is far nearer to its record than to that record's own neighbours (Carlini and others, 2023). Held-out records
go through the same search, to show how often the rule flags what the method never saw.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TypeVar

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

# A sample is flagged if its nearest record is under this many times as far as the farther half of its neighbours.
COPY_RATIO = 0.4
NEIGHBOURS = 20
# Within this distance a sample is the record, whatever its neighbours are.
SAME_DISTANCE = 2e-3
# An image whose pixels vary less than this, on 0..1, has nothing by which it could be a copy once it is altered.
BLANK_DEVIATION = 0.01

# These bound the search's time and memory, and the page's length.
MAX_PIXEL_SIDE = 64
MAX_STANDARDISED_SIDE = 32  # It is smaller, since each image is then tried in up to eight poses.
MAX_HELD_OUT = 1000
MAX_PAIRS_SHOWN = 60
_BATCH_SIZE = 1024

_Items = TypeVar("_Items", Tensor, Sequence[str])


@dataclass(frozen=True)
class SampleAndRecord:
    """A sample beside its nearest training record. Both are images (C, H, W), or both are texts.

    Each has a name by which the holder can find it, with its class.
    """

    sample: Tensor | str
    record: Tensor | str
    sample_name: str
    record_name: str
    distance: float
    flagged: bool


@dataclass(frozen=True)
class NearestRecords:
    """The result of the search.

    Attributes:
        measure: How distance was measured, in words.
        pairs: Those that are flagged and then the others, each from the nearest on.
        samples: How many samples were searched for.
        flagged: How many of those look like copies.
        median: Their median distance to the nearest training record.
        held_out: How many held-out records were searched for.
        held_out_flagged: How many of those look like copies.
        held_out_median: Their median distance to the nearest training record.
        figure: A histogram of both sets of distances.
        ratio: The ratio under which something is flagged.
    """

    measure: str
    pairs: list[SampleAndRecord]
    samples: int
    flagged: int
    median: float
    held_out: int
    held_out_flagged: int
    held_out_median: float
    figure: Figure
    ratio: float = COPY_RATIO


@dataclass
class _Matches:
    """Three tensors (N), with an entry for each sample and then for each held-out record.

    Attributes:
        ratios: The distance to the nearest training record, relative to the farther neighbours. Lower is more alike.
        rows: The training record that it is most like.
        distances: The distance to the nearest training record.
    """

    ratios: Tensor
    rows: Tensor
    distances: Tensor


def nearest_images(coreset: Coreset, train: Records, test: Records, progress: bool) -> NearestRecords:
    """Compare images by their pixels, and also mirrored, rotated by right angles and at any brightness."""
    held_out = test.x[:: _held_out_stride(test)]
    queries = torch.cat([_pixel_rows(coreset.x), _pixel_rows(held_out)])
    matches = _match(queries, train.x, _pixel_rows, progress)

    images = torch.cat([coreset.x, as_pixels(held_out)])
    altered_ratios, altered_rows = _match_altered(images, train.x, progress)
    is_altered_copy = altered_ratios < matches.ratios.clamp(max=COPY_RATIO)
    matches.ratios = torch.where(is_altered_copy, altered_ratios, matches.ratios)
    matches.rows = torch.where(is_altered_copy, altered_rows, matches.rows)
    return _summarise(
        matches, coreset, train, "how much their pixels typically differ, from 0 for none to 1 for black against white"
    )


def nearest_texts(
    coreset: Coreset, train: Records, test: Records, encoder: TextEncoder, progress: bool
) -> NearestRecords:
    """Compare texts in an encoder's features, and by their words."""
    samples = coreset.texts or []
    held_out = test.texts[:: _held_out_stride(test)]
    queries = torch.cat([encoder.features(samples), encoder.features(held_out)])
    matches = _match(queries, train.texts, encoder.features, progress)

    # The encoder reads only the start of a long text, so texts with the same words are looked for too.
    row_by_words = {tuple(words_of(text)): row for row, text in enumerate(train.texts)}
    for index, text in enumerate([*samples, *held_out]):
        row = row_by_words.get(tuple(words_of(text)))
        if row is not None:
            matches.ratios[index] = 0
            matches.rows[index] = row
            matches.distances[index] = 0
    return _summarise(
        matches,
        coreset,
        train,
        f"how far apart the public model {encoder.name} takes their meanings to be, from 0 for the same to 2",
    )


def _held_out_stride(test: Records) -> int:
    return math.ceil(len(test.y) / MAX_HELD_OUT)


def _labels_in_words(y: Tensor, classes: Sequence[str]) -> str:
    """One sample's or record's class, or its several labels."""
    return " | ".join(compress(classes, y.tolist())) if y.ndim else classes[int(y)]


def _record_name(train: Records, row: int) -> str:
    """Its file, or else its place in the data, with its unit's id if it has one."""
    name = "/".join(Path(train.files[row]).parts[-2:]) if train.files else f"record {row + 1:,}"
    if train.owner is not None and train.unit_ids:
        name += f", of {train.unit_ids[int(train.owner[row])]}"
    return f"{name} ({_labels_in_words(train.y[row], train.classes)})"


def _summarise(matches: _Matches, coreset: Coreset, train: Records, measure: str) -> NearestRecords:
    samples = coreset.x if coreset.texts is None else coreset.texts
    count = len(samples)
    flagged = matches.ratios < COPY_RATIO
    nearest_first = matches.distances[:count].argsort(stable=True).tolist()
    shown = sorted(nearest_first, key=lambda index: not flagged[index])[:MAX_PAIRS_SHOWN]
    pairs = [
        SampleAndRecord(
            sample=samples[int(index)],
            record=train.raw[int(matches.rows[index])],
            sample_name=f"Sample {index + 1:,} ({_labels_in_words(coreset.y[index], coreset.classes)})",
            record_name=_record_name(train, int(matches.rows[index])),
            distance=float(matches.distances[index]),
            flagged=bool(flagged[index]),
        )
        for index in shown
    ]
    sample_distances = matches.distances[:count]
    held_out_distances = matches.distances[count:]
    return NearestRecords(
        measure=measure,
        pairs=pairs,
        samples=count,
        flagged=int(flagged[:count].sum()),
        median=float(sample_distances.median()),
        held_out=len(held_out_distances),
        held_out_flagged=int(flagged[count:].sum()),
        held_out_median=float(held_out_distances.median()),
        figure=distances_figure({"Samples": sample_distances.tolist(), "Test records": held_out_distances.tolist()}),
    )


def _match(queries: Tensor, records: _Items, embed: Callable[[_Items], Tensor], progress: bool) -> _Matches:
    """Find the nearest of `records` to each of `queries` (N, D). `embed` turns a batch of records into such rows."""
    distances = torch.zeros(len(queries), 0)
    rows = torch.zeros(len(queries), 0, dtype=torch.int64)
    with bar("Finding the nearest records", len(records), progress) as progress_bar:
        for start in range(0, len(records), _BATCH_SIZE):
            batch_distances = torch.cdist(queries, embed(records[start : start + _BATCH_SIZE]))
            batch_size = batch_distances.shape[1]
            batch_rows = torch.arange(start, start + batch_size).expand_as(batch_distances)
            # Only the nearest neighbours so far are kept, nearest first.
            distances = torch.cat([distances, batch_distances], dim=1)
            rows = torch.cat([rows, batch_rows], dim=1)
            distances, kept = distances.topk(min(NEIGHBOURS, rows.shape[1]), largest=False)
            rows = rows.gather(1, kept)
            progress_bar.update(batch_size)

    nearest = distances[:, 0]
    farther_half = distances[:, distances.shape[1] // 2 :].mean(1)
    ratios = torch.where(nearest > SAME_DISTANCE, nearest / farther_half.clamp(min=SAME_DISTANCE), 0)
    return _Matches(ratios, rows[:, 0], nearest)


def _match_altered(images: Tensor, records: Tensor, progress: bool) -> tuple[Tensor, Tensor]:
    """Each image's lowest ratio in any pose and at any brightness, and the row of the record that gives it."""
    ratios = []
    rows = []
    for batch in images.split(_BATCH_SIZE):
        standardised = _standardised(batch)
        poses = _poses(standardised)
        matches = _match(poses.flatten(0, 1).flatten(1), records, _standardised_rows, progress)
        lowest_ratios, best_pose = matches.ratios.view(len(poses), -1).min(0)
        is_blank = ~standardised.flatten(1).any(1)
        ratios.append(lowest_ratios.masked_fill(is_blank, 1))
        rows.append(matches.rows.view(len(poses), -1).gather(0, best_pose[None])[0])
    return torch.cat(ratios), torch.cat(rows)


def _shrunk(x: Tensor, max_side: int) -> Tensor:
    """Images (N, C, H, W) on 0..1, with no side above `max_side`."""
    sides = min(x.shape[2], max_side), min(x.shape[3], max_side)
    return F.adaptive_avg_pool2d(as_pixels(x).clamp(0, 1), sides)


def _pixel_rows(x: Tensor) -> Tensor:
    """Images as rows (N, D), scaled so that a distance is the root mean square difference of the pixels."""
    rows = _shrunk(x, MAX_PIXEL_SIDE).flatten(1)
    return (rows - 0.5) / rows.shape[1] ** 0.5


def _standardised(x: Tensor) -> Tensor:
    """Small images with a mean of 0 and a length of 1, whatever their brightness and contrast. A blank one is all 0."""
    images = _shrunk(x, MAX_STANDARDISED_SIDE)
    rows = images.flatten(1)
    centred = rows - rows.mean(1, keepdim=True)
    has_content = centred.std(1, keepdim=True) > BLANK_DEVIATION
    return (F.normalize(centred) * has_content).view_as(images)


def _standardised_rows(x: Tensor) -> Tensor:
    return _standardised(x).flatten(1)


def _poses(x: Tensor) -> Tensor:
    """The images mirrored and rotated by right angles, as (poses, N, C, H, W). The first pose is the unchanged one."""
    poses = [x, x.flip(2), x.flip(3), x.flip(2, 3)]
    if x.shape[2] == x.shape[3]:
        poses += [pose.mT for pose in poses]
    return torch.stack(poses)
