"""The noised statistics that a release keeps, and from which any number of samples can be made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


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
        rates: With several labels a record, (classes + 1, classes): how often each is on the records whose rarest
            label is the row's, which are those of its clusters. The last row is for all the records.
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

    @classmethod
    def of(cls, arrays: Mapping[str, Tensor], settings: Mapping[str, Any], classes: int) -> "Statistics":
        """Raises a `ValueError` unless they fit each other and a release's settings."""
        found = cls(**arrays)
        widths, features = found.widths.tolist(), [encoder["width"] for encoder in settings["encoders"]]
        rows, (_, clusters) = sum(widths), found.sizes.shape
        shapes = (
            (rows,),
            (len(widths),),
            (classes, clusters, rows),
            (classes, clusters),
            (classes, sum(features) + len(features)),
        )
        fits = widths[: len(features)] == features and widths[-1] == math.prod(settings["thumbnail"])
        fits &= found.rates is None or found.rates.shape == (classes + 1, classes)
        if not fits or shapes != tuple(value.shape for value in found.arrays.values())[: len(shapes)]:
            raise ValueError("an array has another shape")
        if not (found.radii.min() > 0 and found.sizes.min() > 0):
            raise ValueError("a radius or a size is not positive")
        return found


def denoised(rows: Tensor, deviations: Tensor) -> Tensor:
    """Rows that share a few directions, less their noise: singular values are shrunk (Gavish and Donoho, 2017).

    `deviations` (N, 1) is the noise in each value of each row.
    """
    left, values, right = torch.linalg.svd(rows / deviations, full_matrices=False)
    longer, ratio = max(rows.shape), min(rows.shape) / max(rows.shape)
    squares = values.double().square() / longer
    kept = (((squares - ratio - 1).square() - 4 * ratio).relu() * longer / squares.clamp(min=1e-12)).sqrt()
    return (left * kept.where(squares > (1 + ratio**0.5) ** 2, 0).float()) @ right * deviations
