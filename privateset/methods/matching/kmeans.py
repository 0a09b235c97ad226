"""Noisy k-means within each class, by Lloyd's rounds that split the largest clusters.

Centres are (classes, clusters, C, h, w), at the working size.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.classifiers import Shape
from privateset.models.spectra import frequencies, image_of, spectrum_of
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import constant

MAX_WORKING_SIDE = 32  # Larger images are clustered at this size, as their fine detail would be lost in the noise.
FIRST_GREY = 0.3  # The grey level of the first centres.
# The clipping bound, as a root mean square over the pixels of a record's distance from its centre. The first round
# has twice this, since its centres are only a guess.
RESIDUAL_BOUND = 0.18
SUM_SHARE = 0.95  # The sums' share of each event. The counts have the rest.
MICRO_BATCH_PIXELS = 2**20

# The denoising expects a pixel of a centre to move with these variances.
FIRST_MOVE_VARIANCE = 0.05
LATER_MOVE_VARIANCE = 0.005
COLOUR_POWER = 0.1  # Colour channels mostly move together, so each difference between them has only this much power.

# The two halves of a split cluster are set apart by smooth noise with this many cells a side, and this deviation.
NUDGE_SIDE = 7
NUDGE_DEVIATION = 0.015


def working_shape(shape: Shape) -> Shape:
    channels, height, width = shape
    return channels, min(height, MAX_WORKING_SIDE), min(width, MAX_WORKING_SIDE)


def first_centres(classes: int, shape: Shape, device: torch.device) -> Tensor:
    """One flat, grey centre for each class."""
    return torch.full((classes, 1, *working_shape(shape)), FIRST_GREY, device=device)


def cluster_query(centres: Tensor, shape: Shape, is_first: bool) -> Query:
    """Each cluster's sum of residuals from its centre, and its count.

    One query covers all the classes, since a person may be in several. A person's records are averaged, so that
    clipping keeps the sums and the counts in proportion.
    """
    classes, clusters = centres.shape[:2]
    flat_centres = centres.flatten(2)
    pixels = flat_centres.shape[2]
    squared_norms = flat_centres.square().sum(2)
    bound = RESIDUAL_BOUND * math.sqrt(pixels)
    if is_first:
        bound *= 2

    def vectors(batch: Batch) -> list[Vectors]:
        x = batch.x
        if x.shape[2:] != centres.shape[3:]:
            x = F.interpolate(x, centres.shape[3:], mode="area")
        x = x.flatten(1)
        nearest = torch.zeros_like(batch.y)
        for label in batch.y.unique().tolist():
            rows = batch.y == label
            nearest[rows] = (squared_norms[label] - 2 * x[rows] @ flat_centres[label].T).argmin(1)
        weight = 1 / batch.unit_size[:, None]
        cluster = batch.y * clusters + nearest
        residual = x - flat_centres[batch.y, nearest]
        return [Vectors(cluster, residual * weight), Vectors(cluster, weight)]

    sums = Part((classes * clusters, pixels), bound, SUM_SHARE)
    counts = Part((classes * clusters, 1), 1.0, 1 - SUM_SHARE)
    return Query((sums, counts), vectors, micro_batch_size=MICRO_BATCH_PIXELS // math.prod(shape))


def _denoise(update: Tensor, noise_variance: Tensor, signal_variance: float) -> Tensor:
    """A Wiener filter. Images have most of their power at low frequencies, and the noise is white."""
    channels, height, width = update.shape[-3:]
    by_frequency = (1 + frequencies(height, width, update.device).square() / 9) ** -1.5
    colours = channels - 1
    by_tone = constant((channels - COLOUR_POWER * colours, *[COLOUR_POWER] * colours), update.device)
    power = signal_variance * by_frequency / by_frequency.mean() * by_tone[:, None, None]
    return image_of(spectrum_of(update) * power / (power + noise_variance))


def shifts(centres: Tensor, sums: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """From the answer to `cluster_query`: the way from each centre to its cluster's mean, and that cluster's size."""
    sizes = counts.to(centres).clamp(min=1).view(*centres.shape[:2], 1, 1, 1)
    return sums.to(centres).view_as(centres) / sizes, sizes


def move(centres: Tensor, sums: Tensor, counts: Tensor, deviation: float, is_first: bool) -> Tensor:
    """The centres after one Lloyd update, from sums whose noise has the given `deviation`."""
    update, sizes = shifts(centres, sums, counts)
    signal_variance = FIRST_MOVE_VARIANCE if is_first else LATER_MOVE_VARIANCE
    return (centres + _denoise(update, (deviation / sizes) ** 2, signal_variance)).clamp(0, 1)


def split(centres: Tensor, counts: Tensor, max_clusters: int) -> Tensor:
    """The centres with each class's largest clusters split in two, as far as `max_clusters` allows."""
    classes, clusters, channels, *sides = centres.shape
    splits = min(clusters, max_clusters - clusters)
    largest = counts.view(classes, clusters).topk(splits).indices
    places = (torch.arange(classes, device=centres.device)[:, None], largest)

    noise = torch.randn(classes * splits, channels, NUDGE_SIDE, NUDGE_SIDE)
    smooth_noise = F.interpolate(noise, sides, mode="bilinear")
    nudge = NUDGE_DEVIATION * smooth_noise.view(classes, splits, channels, *sides).to(centres)
    return torch.cat([centres.index_put(places, nudge, accumulate=True), centres[places] - nudge], dim=1)


def as_samples(centres: Tensor, spc: int, shape: Shape) -> Tensor:
    """`spc` samples per class at the full size, as (classes × spc, C, H, W)."""
    while centres.shape[1] < spc:
        centres = split(centres, centres.new_ones(centres.shape[:2]), spc)
    return F.interpolate(centres.flatten(0, 1), shape[1:], mode="bicubic").clamp(0, 1)
