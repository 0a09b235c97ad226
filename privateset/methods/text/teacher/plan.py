"""How the teacher divides its share of the budget."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from privateset.methods.method import Setup
from privateset.methods.plan import Amount, PerClass
from privateset.privacy.accounting import gaussian_signal
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event

# The phases, in order.
CENTRE = "teacher centre"  # Where all the features lie, and how far they spread.
MEANS = "teacher means"  # Each class's mean, from which the head starts.
HEAD = "teacher head"  # Steps of gradient descent.

REPEATS = 2  # A sum is asked this often, so that a crash cannot lose it whole.
HEAD_STEPS = 20
MEANS_SHARE = 0.15
# The centre's share is this over the signal of all the units, within the limits.
CENTRE_SIGNAL = 60
MIN_CENTRE_SHARE = 0.02
MAX_CENTRE_SHARE = 0.25


class PhaseBudget(NamedTuple):
    """So many queries of all the units, which together take this `share` of μ²."""

    queries: int
    share: float

    def event(self, signal: float) -> Event:
        """The phase's event, where `signal` is the μ of the whole budget."""
        return Event("gaussian", math.sqrt(self.queries / self.share) / signal, 1.0, self.queries)


@dataclass(frozen=True)
class TeacherPlan:
    """Every query takes all the units.

    Attributes:
        share: The teacher's share of μ², the squared signal of the whole budget.
        centre_share: The part of that which finds the centre.
        means_share: The part that finds the classes' means. It is 0 if the head has another start.
        class_sizes: Each class's noisy number of units.
    """

    share: Amount
    centre_share: Amount
    means_share: Amount
    class_sizes: PerClass

    @property
    def phases(self) -> dict[str, PhaseBudget]:
        phases = {CENTRE: PhaseBudget(REPEATS, self.share * self.centre_share)}
        if self.means_share:
            phases[MEANS] = PhaseBudget(REPEATS, self.share * self.means_share)
        phases[HEAD] = PhaseBudget(HEAD_STEPS, self.share * (1 - self.centre_share - self.means_share))
        return phases

    def events(self, signal: float) -> dict[str, Event]:
        return {phase: budget.event(signal) for phase, budget in self.phases.items()}


def teacher_plan(
    setup: Setup, size: PublicSize, eps: float, delta: float, share: float, has_start: bool = False
) -> TeacherPlan:
    """The plan for a `share` of (eps, delta). A class whose count is lost in its noise is taken to be that large."""
    classes = len(setup.schema.classes)
    counts = size.by_class or (size.units / classes,) * classes
    signal = gaussian_signal(eps, delta) * math.sqrt(share) * size.units
    return TeacherPlan(
        share=share,
        centre_share=min(max(CENTRE_SIGNAL / signal, MIN_CENTRE_SHARE), MAX_CENTRE_SHARE),
        means_share=0.0 if has_start else MEANS_SHARE,
        class_sizes=tuple(max(count, size.noise) for count in counts),
    )
