"""The fast preset's start: noisy k-means centres in each class, by Lloyd's rounds that split the largest clusters."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.classifiers import Shape
from privateset.models.spectra import frequencies, image_of, spectrum_of
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import constant

# Larger images are clustered at this size: their fine detail would be lost in the noise.
MAX_WORKING_SIDE = 32
FIRST_GREY = 0.3
# The clipping bound, as a root mean square over the pixels of a record's distance from its centre.
RESIDUAL = 0.18
SUM_SHARE = 0.95
COLOUR_POWER = 0.1


def working_shape(shape: Shape) -> Shape:
    return shape[0], min(shape[1], MAX_WORKING_SIDE), min(shape[2], MAX_WORKING_SIDE)


def first_centres(classes: int, shape: Shape, device: torch.device) -> Tensor:
    """Centres are (classes, clusters, C, h, w). Each class starts with one, flat and grey."""
    return torch.full((classes, 1, *working_shape(shape)), FIRST_GREY, device=device)


def cluster_query(centres: Tensor, shape: Shape, first: bool) -> Query:
    """Each cluster's sum of residuals, and its count. One query covers all classes, as a person may be in several."""
    classes, clusters = centres.shape[:2]
    flat = centres.flatten(2)
    lengths = flat.square().sum(2)
    bound = RESIDUAL * math.sqrt(flat.shape[2]) * (2 if first else 1)

    def vectors(batch: Batch) -> list[Vectors]:
        x = (
            batch.x
            if batch.x.shape[2:] == centres.shape[3:]
            else F.interpolate(batch.x, centres.shape[3:], mode="area")
        )
        x = x.flatten(1)
        nearest = torch.zeros_like(batch.y)
        for label in batch.y.unique().tolist():
            rows = batch.y == label
            nearest[rows] = (lengths[label] - 2 * x[rows] @ flat[label].T).argmin(1)
        # A person's records are averaged, so that clipping keeps the sums and the counts in proportion.
        weight = 1 / batch.unit_size[:, None]
        cluster = batch.y * clusters + nearest
        return [Vectors(cluster, (x - flat[batch.y, nearest]) * weight), Vectors(cluster, weight)]

    sums = Part((classes * clusters, flat.shape[2]), bound, SUM_SHARE)
    return Query(
        (sums, Part((classes * clusters, 1), 1.0, 1 - SUM_SHARE)), vectors, micro_batch_size=2**20 // math.prod(shape)
    )


def _denoise(update: Tensor, noise_variance: Tensor, signal_variance: float) -> Tensor:
    """A Wiener filter. Images have most of their power at low frequencies, and the noise is white."""
    channels, height, width = update.shape[-3:]
    power = (1 + frequencies(height, width, update.device).square() / 9) ** -1.5
    # Colour channels mostly move together, so what they share has nearly all the power.
    tones = constant((channels - COLOUR_POWER * (channels - 1), *[COLOUR_POWER] * (channels - 1)), update.device)
    power = signal_variance * power / power.mean() * tones[:, None, None]
    return image_of(spectrum_of(update) * power / (power + noise_variance))


def shifts(centres: Tensor, sums: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """From the answer to `cluster_query`: the way from each centre to its cluster's noised mean, and its size."""
    sizes = counts.to(centres).clamp(min=1).view(*centres.shape[:2], 1, 1, 1)
    return sums.to(centres).view_as(centres) / sizes, sizes


def move(centres: Tensor, sums: Tensor, counts: Tensor, deviation: float, first: bool) -> Tensor:
    """One Lloyd update from noised sums, whose noise has the given deviation."""
    update, sizes = shifts(centres, sums, counts)
    return (centres + _denoise(update, (deviation / sizes) ** 2, 0.05 if first else 0.005)).clamp(0, 1)


def split(centres: Tensor, counts: Tensor, most: int) -> Tensor:
    """Split the largest clusters of each class in two, up to `most` clusters."""
    classes, clusters, channels, *sides = centres.shape
    extra = min(clusters, most - clusters)
    largest = counts.view(classes, clusters).topk(extra).indices
    nudge = F.interpolate(torch.randn(classes * extra, channels, 7, 7), sides, mode="bilinear")
    nudge = 0.015 * nudge.view(classes, extra, channels, *sides).to(centres)
    where = torch.arange(classes, device=centres.device)[:, None], largest
    return torch.cat([centres.index_put(where, nudge, accumulate=True), centres[where] - nudge], dim=1)


def as_samples(centres: Tensor, spc: int, shape: Shape) -> Tensor:
    """`spc` full-size samples a class."""
    while centres.shape[1] < spc:
        centres = split(centres, centres.new_ones(centres.shape[:2]), spc)
    return F.interpolate(centres.flatten(0, 1), shape[1:], mode="bicubic").clamp(0, 1)
