"""The mean of an image encoder's features, from a run's first few queries.

Features share most of their length. Left in, that part would use up the bound on every gradient.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from privateset.methods.dpsgd.epochs import EpochPlan, level_name
from privateset.methods.pretrained.queries import COUNT, one_group, sums_query
from privateset.methods.state import State
from privateset.privacy.private_data import PrivateData

# It stops once the mean's error is under this, for features of length 1, or when it has had this share of the plan.
ENOUGH, MAX_SHARE = 0.05, 0.2


def centre_of(state: State) -> Tensor:
    """Shrunk as James and Stein would, and so zero while it is all noise."""
    mean, error = _estimate(state)
    return (mean * (1 - error / mean.square().sum().clamp(min=1e-12)).relu()).float()


def _estimate(state: State) -> tuple[Tensor, Tensor]:
    """The mean, and the expected square of its error."""
    sums, count = state["sums"][:-1], (state["sums"][-1] / COUNT).clamp(min=1)
    return sums / count, len(sums) * state["variance"] / count.square()


def find_centre(private_data: PrivateData, plan: EpochPlan, state: State) -> Iterator[str]:
    """Spend the plan's first events on it. With shuffled batches one is an epoch, and takes every unit at once."""
    phases = [phase for phase in map(level_name, range(len(list(private_data.journal)))) if private_data.planned(phase)]
    most, [width] = int(MAX_SHARE * plan.epochs * plan.noise.each), private_data.layout
    state.setdefault("sums", torch.zeros(width + 1, dtype=torch.float64))
    state.setdefault("variance", torch.ones((), dtype=torch.float64))
    query = sums_query(1, width, 1.0, lambda batch: (one_group(batch), batch.x))
    while sum(map(private_data.used, phases)) < most and _estimate(state)[1] >= ENOUGH**2:
        phase = next(filter(private_data.remaining, phases))
        private_data.prepay(phase, 1)
        state["sums"] = state["sums"] + private_data.release(query, phase)[0][0].cpu()
        state["variance"] = state["variance"] + private_data.event(phase).noise_multiplier ** 2
        yield phase
