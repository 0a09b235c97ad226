"""Treating the classes alike, by offsets that are added to the logits in the loss and left out of the released model.

The offsets say how rare each class is, so the model need not learn that, and no record's weight is lowered. This is
known as logit adjustment. The offsets follow from noised counts alone.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privateset.methods.dpsgd.epochs import planned_levels
from privateset.methods.pretrained.queries import COUNT_WEIGHT, one_group, sums_query
from privateset.methods.signal import MAX_IMBALANCE, shrunk_to_mean
from privateset.methods.state import Tensors, prefixed, under
from privateset.models.classifiers import ConvNet
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Query
from privateset.privacy.size import PublicSize

# Offsets are this many times the log shares. Once would do without clipping, but clipping cuts the large gradients of a
# rare class far more than the small ones of a common class.
STRENGTH = 2.0
# A class may have no records at all unless its count is this many times the scale of the noise, and at least so large.
SURE_COUNT_IN_NOISE = 2
MIN_SURE_COUNT = 10

RATES_PREFIX = "rates/"
RATES_SHARE = 0.025  # With several labels per record, this share of the plan's events counts the labels,
MIN_EVENTS_FOR_RATES = 4  # unless the plan has fewer events than this.
RATES_BOUND = math.sqrt(3)  # A record with three labels or more is clipped, and counts for less.


def class_offsets(size: PublicSize) -> tuple[float, ...]:
    """Each class's offset, from the noisy histogram. There are none if its noise explains how the counts differ."""
    counts = torch.tensor(size.by_class, dtype=torch.float64)
    shrunk = shrunk_to_mean(counts, size.noise)
    if shrunk is None:
        return ()
    log_counts = shrunk.clamp(min=float(shrunk.max()) / MAX_IMBALANCE).log()
    of_typical_record = log_counts @ shrunk / shrunk.sum()

    # The output for a class without records is all noise. Raised like a rare class, it would take others' records.
    sure_count = max(SURE_COUNT_IN_NOISE * size.noise, MIN_SURE_COUNT)
    trust = (counts / sure_count).clamp(max=1).square()
    return tuple((STRENGTH * trust * (log_counts - of_typical_record)).tolist())


def events_for_rates(events: int) -> int:
    """How many of a plan's `events` count the labels, if a record may have several."""
    if events < MIN_EVENTS_FOR_RATES:
        return 0
    return max(1, round(RATES_SHARE * events))


def rates_query(labels: int) -> Query:
    """The sum (1, labels + 1) of the records' multi-hot rows, with their count last."""
    return sums_query(1, labels, RATES_BOUND, lambda batch: (one_group(batch), batch.y.float()))


@dataclass
class LabelRates:
    """How often each of several labels occurs, from a run's first few queries.

    The Laplace histogram cannot tell: it divides a unit among its labels, and so does not count those that lack one.

    Attributes:
        sums: The noised answers to `rates_query`, added up.
        variance: That of the noise in each of them.
    """

    sums: Tensor
    variance: Tensor

    @classmethod
    def saved_in(cls, state: Mapping[str, Tensor], labels: int) -> "LabelRates":
        """The counts so far. Before the first query they are zero."""
        if saved := under(RATES_PREFIX, state):
            return cls(**saved)
        return cls(torch.zeros(labels + 1, dtype=torch.float64), torch.ones((), dtype=torch.float64))

    def state(self) -> Tensors:
        return prefixed(RATES_PREFIX, vars(self))

    def offsets(self) -> tuple[float, ...]:
        """Each label's offset, from its log odds. A count that is lost in its noise is taken to be as large as that."""
        with_label = self.sums[:-1]
        without_label = self.sums[-1] / (COUNT_WEIGHT * RATES_BOUND) - with_label
        deviation = self.variance.sqrt()
        odds = with_label.clamp(min=deviation) / without_label.clamp(min=deviation)
        return tuple((STRENGTH * odds.clamp(1 / MAX_IMBALANCE, MAX_IMBALANCE).log()).tolist())

    def measure(self, private_data: PrivateData, events: int) -> Iterator[str]:
        """Spend the plan's first `events` on the counts. With shuffled batches, an event takes every unit at once."""
        phases = planned_levels(private_data)
        query = rates_query(len(self.sums) - 1)
        while sum(map(private_data.used, phases)) < events:
            phase = next(filter(private_data.remaining, phases))
            private_data.prepay(phase, 1)
            [sums] = private_data.release(query, phase)
            self.sums = self.sums + sums[0].cpu()
            self.variance = self.variance + (private_data.event(phase).noise_multiplier * RATES_BOUND) ** 2
            yield phase


def with_offsets(network: nn.Module, offsets: tuple[float, ...]) -> nn.Module:
    """A network whose logits are higher by `offsets`, and whose trainable weights are those of `network` as they are.

    It is built of stock layers, so that its gradients are found as quickly as those of `network`.
    """
    if not offsets:
        return network
    device = next(network.parameters()).device
    shift = torch.tensor(offsets, device=device)
    if type(network) is ConvNet:
        # The fused kernels take no further layer, so the offsets go into a copy's bias.
        shifted = copy.deepcopy(network)
        shifted.linear_head().bias.detach().add_(shift)
        return shifted

    layer = nn.utils.skip_init(nn.Linear, len(offsets), len(offsets), device=device).requires_grad_(False)
    nn.init.eye_(layer.weight)
    layer.bias.copy_(shift)
    return nn.Sequential(network, layer)
