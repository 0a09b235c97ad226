"""The noised statistics that a release keeps, and from which any number of samples can be made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.method import Settings
from privateset.methods.pretrained.queries import BIAS


@dataclass(frozen=True)
class Statistics:
    """The arrays of `statistics.npz`. An offset is a row less `centre`, with each block divided by its radius.

    Attributes:
        centre: (D), the mean row.
        radii: (blocks), how far each block typically lies from its part of the centre.
        clusters: (classes, clusters, D), each cluster's mean offset.
        sizes: (classes, clusters), in proportion to each cluster's records.
        heads: (classes, features + encoders). For each encoder, a linear head on its offsets, with the bias last.
        widths: (blocks), their lengths.
        rates: With several labels per record, (classes + 1, classes). A row says how often each label is on the
            records whose rarest label is that row's, which are those of its clusters. The last row is for all records.
    """

    centre: Tensor
    radii: Tensor
    clusters: Tensor
    sizes: Tensor
    heads: Tensor
    widths: Tensor
    rates: Tensor | None = None

    @property
    def arrays(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def class_means(self) -> Tensor:
        """(classes, D): each class's mean offset."""
        return (F.normalize(self.sizes, p=1)[..., None] * self.clusters).sum(1)

    def about(self, centre: Tensor, radii: Tensor, encoders: int) -> "Statistics":
        """The same clusters and classifiers, in offsets from another `centre` with other `radii`."""
        old_scale = self.radii.repeat_interleave(self.widths)
        new_scale = radii.repeat_interleave(self.widths)
        shift = (centre - self.centre) / old_scale
        widths = self.widths.tolist()
        heads = []
        for block, head in enumerate(self.heads.split([width + 1 for width in widths[:encoders]], dim=1)):
            weight, bias = head[:, :-1], head[:, -1]
            heads.append(weight * radii[block] / self.radii[block])
            heads.append((bias + weight @ shift.split(widths)[block] / BIAS)[:, None])
        clusters = (self.clusters - shift) * old_scale / new_scale
        return replace(self, centre=centre, radii=radii, clusters=clusters, heads=torch.cat(heads, dim=1))

    def without_shares(self, encoders: int) -> "Statistics":
        """The statistics of classes of one size. The records' own centre lies nearer to their larger classes."""
        middle = self.centre + self.class_means.mean(0) * self.radii.repeat_interleave(self.widths)
        return replace(self.about(middle, self.radii, encoders), sizes=F.normalize(self.sizes, p=1))

    @classmethod
    def of(cls, arrays: Mapping[str, Tensor], settings: Settings, classes: int) -> "Statistics":
        """A release's statistics. Raises a `ValueError` unless they fit each other and the release's settings."""
        statistics = cls(**arrays)
        if not statistics._has_shapes_for(settings, classes):
            raise ValueError("an array has another shape")
        if not (statistics.radii.min() > 0 and statistics.sizes.min() > 0):
            raise ValueError("a radius or a size is not positive")
        return statistics

    def _has_shapes_for(self, settings: Settings, classes: int) -> bool:
        widths = self.widths.tolist()
        feature_widths = [encoder["width"] for encoder in settings["encoders"]]
        _, clusters = self.sizes.shape
        return (
            widths[: len(feature_widths)] == feature_widths
            and widths[-1] == math.prod(settings["thumbnail"])
            and self.centre.shape == (sum(widths),)
            and self.radii.shape == (len(widths),)
            and self.clusters.shape == (classes, clusters, sum(widths))
            and self.sizes.shape == (classes, clusters)
            and self.heads.shape == (classes, sum(feature_widths) + len(feature_widths))
            and (self.rates is None or self.rates.shape == (classes + 1, classes))
        )


def denoised(rows: Tensor, deviations: Tensor) -> Tensor:
    """Rows that share a few directions, less their noise. Singular values are shrunk as in Gavish and Donoho (2017).

    `deviations` (N, 1) is the noise in each value of each row.
    """
    left, singular_values, right = torch.linalg.svd(rows / deviations, full_matrices=False)
    longer_side = max(rows.shape)
    aspect_ratio = min(rows.shape) / longer_side
    squares = singular_values.double().square() / longer_side
    discriminant = ((squares - aspect_ratio - 1).square() - 4 * aspect_ratio).relu()
    shrunk = (discriminant * longer_side / squares.clamp(min=1e-12)).sqrt()
    is_above_noise = squares > (1 + aspect_ratio**0.5) ** 2
    return (left * shrunk.where(is_above_noise, 0).float()) @ right * deviations
