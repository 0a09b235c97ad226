"""What a run spends, as plain data: a list of stages, each with a budget and the events that it pays for.

The fields of `Stage` and `Event` are stored as the `stages` of `privacy.json`, so they never change meaning.
"""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from privateset.system.errors import InputError

# The accountant's grid is known to be accurate from these values up.
MIN_EPSILON = 0.01
MIN_DELTA = 1e-10
# The cost of a threshold is worked out for every number of keys up to an event's `most_keys`.
MAX_KEYS = 10_000
# An event's count must fit in a 64-bit integer.
_MAX_COUNT = 2**63 - 1

MECHANISMS = ("gaussian", "laplace")
ACCOUNTANTS = ("pure", "pld", "gaussian_filter", "renyi_filter")


def is_number(value: object) -> bool:
    """Whether a value is a real number. Python counts True and False as numbers, and this function does not."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_amount(value: float) -> bool:
    """Whether a value, which may come from a file and be of any type, is a finite number of at least 0."""
    return is_number(value) and 0 <= float(value) < math.inf


def is_count(value: object, limit: int) -> bool:
    """Whether a value is a plain integer from 0 to `limit`."""
    return type(value) is int and 0 <= value <= limit


def check_delta(delta: float) -> None:
    """Refuse a `--delta` that guarantees nothing, or that is too small for the accountant."""
    if not is_number(delta) or not MIN_DELTA <= delta < 1:
        raise InputError(
            f"--delta must be at least {MIN_DELTA:g} and below 1, not {delta!r}. "
            "Choose a value well under 1 / the number of records, such as 1e-5."
        )


@dataclass(frozen=True)
class Budget:
    """The ε and δ that a user allows. An infinite ε is the non-private control. A `pure` budget has δ = 0."""

    epsilon: float
    delta: float
    pure: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not is_number(self.epsilon) or not self.epsilon >= MIN_EPSILON:  # NaN is refused too.
            raise InputError(
                f"--eps must be a number of at least {MIN_EPSILON}, not {self.epsilon!r}. "
                "Try 1 for a strong guarantee, or 10 for a weak one."
            )
        check_delta(self.delta)
        object.__setattr__(self, "epsilon", float(self.epsilon))
        object.__setattr__(self, "delta", 0.0 if self.pure else float(self.delta))

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon)


@dataclass(frozen=True)
class Event:
    """A number of noised sums, each over a fresh Poisson sample of the units.

    Attributes:
        mechanism: "gaussian" or "laplace".
        noise_multiplier: The Gaussian deviation over the L2 bound, or the Laplace scale over the L1 bound.
        sample_rate: The probability that a unit is in any one sum.
        count: The number of sums.
        most_keys: If this is above 0, each sum is a histogram over keys that no public list holds, to which a unit
            gives at most so many keys.
        threshold: Such a histogram releases only the keys whose noised weight is above this. The threshold costs δ:
            see `accounting.threshold_delta`.
    """

    mechanism: str
    noise_multiplier: float
    sample_rate: float
    count: int
    most_keys: int = 0
    threshold: float = 0.0

    def __post_init__(self) -> None:
        # An event may come from a file that a stranger wrote, so the types are checked as well as the ranges.
        if not (self._has_valid_sums() and self._has_valid_threshold()):
            raise ValueError(f"impossible event: {self}")

    def _has_valid_sums(self) -> bool:
        return (
            self.mechanism in MECHANISMS
            and is_amount(self.noise_multiplier)
            and is_number(self.sample_rate)
            and 0 <= self.sample_rate <= 1
            and is_count(self.count, _MAX_COUNT)
        )

    def _has_valid_threshold(self) -> bool:
        if not (is_count(self.most_keys, MAX_KEYS) and is_amount(self.threshold)):
            return False
        if self.most_keys:
            return self.mechanism == "gaussian"
        return self.threshold == 0

    def to_json(self) -> dict[str, Any]:
        stored = {
            "mechanism": self.mechanism,
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.sample_rate,
            "count": self.count,
        }
        if self.most_keys:
            stored["most_keys"] = self.most_keys
            stored["threshold"] = self.threshold
        return stored

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Event":
        return cls(
            mechanism=value["mechanism"],
            noise_multiplier=value["noise_multiplier"],
            sample_rate=value["sample_rate"],
            count=value["count"],
            most_keys=value.get("most_keys", 0),
            threshold=value.get("threshold", 0.0),
        )


@dataclass(frozen=True)
class Stage:
    """A budget that is fixed in advance, and the events that it pays for.

    Attributes:
        epsilon: The ε that the stage claims, however little its events come to cost.
        delta: The δ that the stage claims.
        accountant: How the events become ε. "pure" adds up Laplace events, and "pld" uses the privacy loss
            distribution. The two filters stay valid when the noise depends on earlier answers.
        branches: Lists of events over disjoint sets of units. Each branch may spend the whole budget.
        order: The Rényi order of a "renyi_filter".
    """

    epsilon: float
    delta: float
    accountant: str
    branches: tuple[tuple[Event, ...], ...]
    order: float | None = None

    def __post_init__(self) -> None:
        if not (self.epsilon >= 0 and 0 <= self.delta < 1):
            raise ValueError(f"impossible budget for a stage: ε = {self.epsilon}, δ = {self.delta}")
        if self.accountant not in ACCOUNTANTS:
            raise ValueError(f"unknown accountant {self.accountant!r}")
        if self.accountant == "renyi_filter" and not 1 < (self.order or 0) < math.inf:
            raise ValueError("a Rényi filter needs an order above 1")

    @property
    def is_filter(self) -> bool:
        """Whether the events may be chosen as the run goes, until their cost would pass the budget."""
        return self.accountant.endswith("_filter")

    @property
    def events(self) -> list[Event]:
        """All the events, branch after branch."""
        return [event for branch in self.branches for event in branch]

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "epsilon": epsilon_to_json(self.epsilon),
            "delta": self.delta,
            "accountant": self.accountant,
        }
        if self.order is not None:
            stored["order"] = self.order
        stored["branches"] = [[event.to_json() for event in branch] for branch in self.branches]
        return stored

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Stage":
        branches = tuple(tuple(map(Event.from_json, branch)) for branch in value["branches"])
        return cls(
            epsilon=epsilon_from_json(value["epsilon"]),
            delta=value["delta"],
            accountant=value["accountant"],
            branches=branches,
            order=value.get("order"),
        )


Stages = tuple[Stage, ...]


def total(stages: Iterable[Stage]) -> tuple[float, float]:
    """The (ε, δ) of stages that run one after another. Each may depend on what the earlier ones released."""
    stages = list(stages)
    epsilon = math.fsum(stage.epsilon for stage in stages)
    delta = math.fsum(stage.delta for stage in stages)
    return epsilon, delta


def epsilon_to_json(epsilon: float) -> float | None:
    """JSON has no infinity, so the ε of a non-private control is stored as null."""
    return epsilon if math.isfinite(epsilon) else None


def epsilon_from_json(value: Any) -> float:
    """Read a stored ε, which may be any JSON value. Null stands for infinity."""
    if value is None:
        return math.inf
    if not (is_number(value) and value >= 0):
        raise ValueError(f"{value!r} is not an ε")
    return float(value)
