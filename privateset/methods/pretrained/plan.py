"""How the preset divides its budget. docs/methods.md explains the rules."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from privateset.methods.method import Setup
from privateset.methods.plan import Amount, Count, PerClass, Plan
from privateset.methods.signal import likely_shares, typical_signal
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.options import MAX_CLUSTERS

# The phases, in order.
CENTRE = "centre"  # Where all the rows lie.
LABELS = "labels"  # With several labels per record, which of them go together.
MEANS = "means"  # Each class's mean row.
CLUSTERS = "clusters"  # Rounds of k-means within each class, on the encoders' features alone.
DETAIL = "detail"  # Each cluster's whole mean row.
HEAD = "head"  # Steps of gradient descent for a linear head on each encoder.

HEAD_STEPS = 30
HEAD_SHARE = 0.6  # Of what the centre leaves. The heads are the teacher, which gains more from it than the samples.
LABELS_SHARE = 0.04
SIGNAL_PER_CLUSTER = 170  # A class gets a cluster for each so much signal,
MIN_UNITS_PER_CLUSTER = 10  # as long as its clusters keep this many units.
# The centre's share is this over the signal of all the units, within the limits.
CENTRE_SIGNAL = 80
MIN_CENTRE_SHARE = 0.02
MAX_CENTRE_SHARE = 0.3
# The heads' learning rate is this times the square root of the signal of all the units, up to the limit.
HEAD_RATE_SCALE = 1.6
MAX_HEAD_RATE = 150


class PhaseBudget(NamedTuple):
    queries: int
    share: float


@dataclass(frozen=True)
class PretrainedPlan(Plan):
    """Every query takes all the units. The shares are of μ², the squared signal of the whole budget.

    Attributes:
        clusters: How many each class has.
        head_rate: The heads' learning rate.
        units: The noisy or declared number, by which the heads' gradient is divided.
        class_shares: Each class's share of the units.
        labels_share: It is 0 unless a record may have several labels.
        synthesis_steps: The steps that make the images, which spend nothing.
    """

    clusters: Count
    centre_share: Amount
    head_share: Amount
    head_rate: Amount
    units: Amount
    class_shares: PerClass
    labels_share: Amount
    synthesis_steps: Count

    @property
    def is_multi_label(self) -> bool:
        return self.labels_share > 0

    @property
    def phases(self) -> dict[str, PhaseBudget]:
        """The phases in order. None has a single query, which a crash could lose whole."""
        rest = 1 - self.centre_share - self.head_share - self.labels_share
        phases = {CENTRE: PhaseBudget(2, self.centre_share)}
        if self.is_multi_label:
            phases[LABELS] = PhaseBudget(2, self.labels_share)
        if self.clusters > 1:
            phases[MEANS] = PhaseBudget(2, 0.15 * rest)
            phases[CLUSTERS] = PhaseBudget(3, 0.3 * rest)
            phases[DETAIL] = PhaseBudget(2, 0.55 * rest)
        else:
            phases[MEANS] = PhaseBudget(4, rest)
        phases[HEAD] = PhaseBudget(HEAD_STEPS, self.head_share)
        return phases

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        """The head comes last, and its noise is fitted to exactly what the other phases leave."""
        whole_budget_multiplier = 1 / gaussian_signal(eps, delta)
        events: dict[str, Event] = {}
        for phase, (queries, share) in self.phases.items():
            if phase == HEAD:
                events[phase] = calibrate(eps, delta, 1.0, queries, tuple(events.values()))
            else:
                events[phase] = Event("gaussian", whole_budget_multiplier * math.sqrt(queries / share), 1.0, queries)
        return events

    def describe(self, events: Mapping[str, Event], size: PublicSize) -> str:
        queries = sum(event.count for event in events.values())
        clusters = f"{self.clusters} clusters" if self.clusters > 1 else "1 cluster"
        return (
            f"{queries} queries of them all, for {clusters} a class and a head on each encoder; then "
            f"{self.synthesis_steps:,} steps of synthesis, which spend nothing"
        )

    def allocation(self) -> dict[str, Any]:
        """How the budget was divided, for `recipe.json`."""
        return {name: value for name, value in self.to_json().items() if name != "synthesis_steps"}


def pretrained_plan(setup: Setup, size: PublicSize, eps: float, delta: float, synthesis_steps: int) -> PretrainedPlan:
    """`size` is noised or declared, and (eps, delta) is what is left to spend."""
    classes = len(setup.schema.classes)
    overall_signal = gaussian_signal(eps, delta) * size.units
    class_signal = typical_signal(size, eps, delta, classes)
    if setup.has_people:
        class_signal /= 2  # A person's records spread over the clusters, so a person tells each of them half as much.
    clusters = min(class_signal / SIGNAL_PER_CLUSTER, MAX_CLUSTERS, size.units / classes / MIN_UNITS_PER_CLUSTER)
    centre_share = min(max(CENTRE_SIGNAL / overall_signal, MIN_CENTRE_SHARE), MAX_CENTRE_SHARE)
    return PretrainedPlan(
        clusters=max(1, round(clusters)),
        centre_share=centre_share,
        head_share=HEAD_SHARE * (1 - centre_share),
        head_rate=min(HEAD_RATE_SCALE * math.sqrt(overall_signal), MAX_HEAD_RATE),
        units=size.units,
        class_shares=likely_shares(size),
        labels_share=LABELS_SHARE if setup.schema.multi_label else 0.0,
        synthesis_steps=synthesis_steps,
    )
