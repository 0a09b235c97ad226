"""The number of units and the classes' proportions, from Laplace queries with fixed shares of the budget."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from privateset.models.label_tasks import is_multi_label
from privateset.privacy.clipping import MARGIN
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.privacy.stages import Event, is_amount
from privateset.system.errors import InputError

# The share of ε that the number of units costs.
COUNT_SHARE = 0.01
# The share of ε that the histogram of the classes costs.
HISTOGRAM_SHARE = 0.02
# A micro-batch holds about this many of the records' values.
_VALUES_PER_MICRO_BATCH = 2**21
# No dataset has more units than this, so a stored size that does is damaged.
MAX_UNITS = 10**12
# The key of the size among a journal's facts.
_JOURNAL_KEY = "size"


@dataclass(frozen=True)
class PublicSize:
    """The size of a dataset in figures that are declared or noised, and so may be published.

    Attributes:
        units: The number of units, which is at least 1.
        by_class: The number of units in each class, each at least 1. It is empty if no histogram was asked for.
        noise: The scale of the Laplace noise in `by_class`.
    """

    units: float
    by_class: tuple[float, ...] = ()
    noise: float = 0.0

    def of_classes(self, labels: Sequence[int]) -> "PublicSize":
        """The size of some classes together. The histogram gives their share, and `units` the whole."""
        by_class = tuple(self.by_class[label] for label in labels)
        units = self.units * sum(by_class) / sum(self.by_class)
        return PublicSize(max(1.0, units), by_class, self.noise)


def histogram_query(bins: int, micro_batch_size: int) -> Query:
    """The Laplace query for the number of units in each class, as (bins, 1). One bin counts all the units.

    The L1 bound is 1, so clipping spreads a unit's weight over its records and their classes.
    """

    def vectors(batch: Batch) -> list[Vectors]:
        ones = batch.x.new_ones(len(batch.y), 1)
        if not is_multi_label(batch.y):
            return [Vectors(batch.y.clamp(max=bins - 1), ones)]
        if bins == 1:
            return [Vectors(None, ones)]
        return [Vectors(batch.y.float(), ones)]

    return Query((Part((bins, 1), bound=1.0),), vectors, "laplace", micro_batch_size)


def size_share(declared: int | None, by_class: bool) -> float:
    """The fraction of ε that `measure_size` spends."""
    share = 0.0
    if declared is None:
        share += COUNT_SHARE
    if by_class:
        share += HISTOGRAM_SHARE
    return share


def known_size(data: PrivateData) -> PublicSize:
    """The size that `measure_size` has put in the journal. Reading it spends nothing."""
    stored = data.journal.facts[_JOURNAL_KEY]
    size = PublicSize(stored["units"], tuple(stored["by_class"]), stored["noise"])
    if not all(1 <= units <= MAX_UNITS for units in (size.units, *size.by_class)):
        raise ValueError("its number of units is out of range")
    if not is_amount(size.noise) or len(size.by_class) not in (0, len(data.classes)):
        raise ValueError("its histogram of the classes is not whole")
    return size


def _plan_counts(data: PrivateData, epsilon: float, shares: dict[str, float]) -> None:
    """Plan one stage with a Laplace query over all the units for each phase, at that phase's share of `epsilon`."""
    events = {phase: Event("laplace", 1 / (share * epsilon), 1.0, 1) for phase, share in shares.items()}
    cost = math.inf
    if data.budget.private:
        cost = math.fsum(1 / event.noise_multiplier for event in events.values())
    data.plan(cost, 0.0, events)


def _noisy_counts(data: PrivateData, bins: int, phase: str) -> list[float]:
    """Release a histogram. Each count is corrected for the clipping margin, and is at least 1."""
    micro_batch_size = max(1, _VALUES_PER_MICRO_BATCH // math.prod(data.layout))
    [noised] = data.release(histogram_query(bins, micro_batch_size), phase)
    return torch.clamp(noised[:, 0] / MARGIN, min=1).tolist()


def measure_size(data: PrivateData, epsilon: float, declared: int | None, by_class: bool) -> PublicSize:
    """Measure the size in a stage of its own, or reuse the size that a stopped run measured.

    It spends `COUNT_SHARE` of `epsilon` unless the number of units is `declared`, `HISTOGRAM_SHARE` if `by_class`, and
    no δ. A declared number is assumed public, and is never compared with the data.
    """
    if _JOURNAL_KEY in data.journal.facts:
        return known_size(data)
    # Answers that were lost in a crash stay spent. A new stage pays for new ones, and the method gets that much less.
    if data.left_of(epsilon) < epsilon / 2:
        raise InputError("This run has lost half its budget to crashes at its start. Begin another with a new --out.")
    attempt = len(data.journal.stages)
    count_phase = f"count {attempt}"
    histogram_phase = f"histogram {attempt}"

    shares = {}
    if declared is None:
        shares[count_phase] = COUNT_SHARE
    if by_class:
        shares[histogram_phase] = HISTOGRAM_SHARE
    if shares:
        _plan_counts(data, epsilon, shares)

    units = _noisy_counts(data, 1, count_phase)[0] if declared is None else declared
    if by_class:
        counts = _noisy_counts(data, len(data.classes), histogram_phase)
        size = PublicSize(units, tuple(counts), data.event(histogram_phase).noise_multiplier)
    else:
        size = PublicSize(units)
    data.journal.note(**{_JOURNAL_KEY: asdict(size)})
    return size
