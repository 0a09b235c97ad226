"""How the preset divides its budget. It follows from the noisy size alone; docs/pretrained.md explains the rules."""

import math
from dataclasses import dataclass

from privateset.methods.matching.recipes import signal
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.options import MAX_CLUSTERS

CENTRE, MEANS, CLUSTERS, DETAIL, HEAD = "centre", "means", "clusters", "detail", "head"
LABELS = "labels"
HEAD_STEPS = 30
# A class gets a cluster for each so much of `signal`.
SIGNAL_A_CLUSTER = 170


@dataclass(frozen=True)
class Allocation:
    """The shares are of μ². Journals store these fields, so a new one needs a default."""

    clusters: int
    centre_share: float
    head_share: float
    head_rate: float
    units: float
    class_shares: tuple[float, ...]
    labels_share: float = 0.0

    @property
    def phases(self) -> dict[str, tuple[int, float]]:
        """Each one's number of queries and its share. None has a single query, which a crash could lose whole."""
        rest = 1 - self.centre_share - self.head_share - self.labels_share
        rounds = {MEANS: (2, 0.15 * rest), CLUSTERS: (3, 0.3 * rest), DETAIL: (2, 0.55 * rest)}
        rounds = rounds if self.clusters > 1 else {MEANS: (4, rest)}
        labels = {LABELS: (2, self.labels_share)} if self.labels_share else {}
        return {CENTRE: (2, self.centre_share), **labels, **rounds, HEAD: (HEAD_STEPS, self.head_share)}

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        """Every query takes all the units. The head's noise is then fitted to exactly what is left."""
        whole = 1 / gaussian_signal(eps, delta)
        events = {
            phase: Event("gaussian", whole * math.sqrt(count / share), 1.0, count)
            for phase, (count, share) in self.phases.items()
            if phase != HEAD
        }
        return events | {HEAD: calibrate(eps, delta, 1.0, HEAD_STEPS, tuple(events.values()))}


def allocate(
    size: PublicSize, classes: int, eps: float, delta: float, people: bool, multi_label: bool = False
) -> Allocation:
    """A person's records spread over the clusters, so a person tells each of them half as much."""
    overall, each = gaussian_signal(eps, delta) * size.units, signal(size, eps, delta, classes) / (1 + people)
    clusters = max(1, round(min(each / SIGNAL_A_CLUSTER, MAX_CLUSTERS, size.units / classes / 10)))
    shares = tuple(count / sum(size.by_class) for count in size.by_class)
    centre, rate = min(max(80 / overall, 0.02), 0.3), min(overall / 40, 150)
    return Allocation(clusters, centre, 0.4, rate, size.units, shares, 0.04 * multi_label)
