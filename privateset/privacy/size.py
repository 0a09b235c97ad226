"""The number of units and the classes' proportions, from Laplace queries with fixed shares of the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from privateset.privacy.clipping import MARGIN
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.privacy.stages import Event
from privateset.system.errors import InputError

COUNT_SHARE = 0.01
HISTOGRAM_SHARE = 0.02


@dataclass(frozen=True)
class PublicSize:
    """Public figures, declared or noised: the units in all and in each class, and the scale of the latter's noise."""

    units: float
    by_class: tuple[float, ...] = ()
    noise: float = 0.0

    def of_classes(self, labels: Sequence[int]) -> "PublicSize":
        """The size of some classes together. The histogram gives their share, and `units` the whole."""
        by_class = tuple(self.by_class[label] for label in labels)
        return PublicSize(max(1.0, self.units * sum(by_class) / sum(self.by_class)), by_class, self.noise)


def histogram_query(bins: int, micro_batch_size: int) -> Query:
    """Units by class; one bin counts them all. L1 clipping spreads a unit's weight of 1 over its records' classes."""

    def vectors(batch: Batch) -> list[Vectors]:
        ones = batch.x.new_ones(len(batch.y), 1)
        if batch.y.ndim == 2:
            return [Vectors(batch.y.float() if bins > 1 else None, ones)]
        return [Vectors(batch.y.clamp(max=bins - 1), ones)]

    return Query((Part((bins, 1), bound=1.0),), vectors, "laplace", micro_batch_size)


def size_share(declared: int | None, by_class: bool) -> float:
    """The fraction of ε that `measure_size` spends."""
    return COUNT_SHARE * (declared is None) + HISTOGRAM_SHARE * by_class


def known_size(data: PrivateData) -> PublicSize:
    """What `measure_size` found."""
    known = data.journal.facts["size"]
    return PublicSize(known["units"], tuple(known["by_class"]), known["noise"])


def measure_size(data: PrivateData, epsilon: float, declared: int | None, by_class: bool) -> PublicSize:
    """Spend shares of `epsilon` on the size, or reuse a stopped run's. `declared` is never compared with the data."""
    if "size" in data.journal.facts:
        return known_size(data)
    wanted = [("count", 1, COUNT_SHARE)] * (declared is None)
    wanted += [("histogram", len(data.classes), HISTOGRAM_SHARE)] * by_class
    # Answers lost in a crash stay spent. A new stage pays for new ones, and the plan gets that much less.
    attempt = len(data.journal.stages)
    if data.left_of(epsilon) < epsilon / 2:
        raise InputError("This run has lost half its budget to crashes at its start. Begin another with a new --out.")
    scale = {name: 1 / (share * epsilon) for name, _, share in wanted}
    if wanted:
        cost = math.fsum(1 / value for value in scale.values()) if data.budget.private else math.inf
        data.plan(cost, 0.0, {f"{name} {attempt}": Event("laplace", scale[name], 1.0, 1) for name in scale})
    micro_batch_size = max(1, 2**21 // math.prod(data.layout))
    counts: dict[str, list[float]] = {}
    for name, bins, _ in wanted:
        [noised] = data.release(histogram_query(bins, micro_batch_size), f"{name} {attempt}")
        counts[name] = torch.clamp(noised[:, 0] / MARGIN, min=1).tolist()
    size = PublicSize(declared or counts["count"][0], tuple(counts.get("histogram", ())), scale.get("histogram", 0.0))
    data.journal.note(size=vars(size))
    return size
