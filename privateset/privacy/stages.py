"""What was spent, as plain data. These fields are the `stages` of `privacy.json`, and never change meaning."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from privateset.system.errors import InputError

# The range in which the accountant's grid is known to be accurate.
MIN_EPSILON = 0.01
MIN_DELTA = 1e-10

ACCOUNTANTS = ("pure", "pld", "gaussian_filter", "renyi_filter")
MAX_KEYS, _OF_KEYS = 10_000, ("most_keys", "threshold")


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_delta(delta: float) -> None:
    if not is_number(delta) or not MIN_DELTA <= delta < 1:
        raise InputError(
            f"--delta must be at least {MIN_DELTA:g} and below 1, not {delta!r}. "
            "Choose a value well under 1 / the number of records, such as 1e-5."
        )


@dataclass(frozen=True)
class Budget:
    """The ε and δ that a user allows. An infinite ε is the non-private control. A `pure` budget has no δ."""

    epsilon: float
    delta: float
    pure: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not is_number(self.epsilon) or not self.epsilon >= MIN_EPSILON:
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
    """`count` noised sums, each over a fresh Poisson sample of the units.

    The multiplier is the Gaussian deviation over the L2 bound, or the Laplace scale over the L1 bound.

    With `most_keys`, it is a histogram over keys that no public list holds. A unit has at most that many, and only
    those whose noised weight passes `threshold` are released. That costs δ: see `accounting.threshold_delta`.
    """

    mechanism: str
    noise_multiplier: float
    sample_rate: float
    count: int
    most_keys: int = 0
    threshold: float = 0.0

    def __post_init__(self) -> None:
        if not (
            self.mechanism in ("gaussian", "laplace")
            and is_number(self.noise_multiplier)
            and is_number(self.sample_rate)
            and 0 <= float(self.noise_multiplier) < math.inf
            and 0 <= self.sample_rate <= 1
            and type(self.count) is int
            and 0 <= self.count < 2**63
            and type(self.most_keys) is int
            and 0 <= self.most_keys <= MAX_KEYS
            and is_number(self.threshold)
            and 0 <= float(self.threshold) < math.inf
            and (self.mechanism == "gaussian" if self.most_keys else not self.threshold)
        ):
            raise ValueError(f"impossible event: {self}")

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if self.most_keys or name not in _OF_KEYS}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Event":
        usual = (value[name] for name in ("mechanism", "noise_multiplier", "sample_rate", "count"))
        return cls(*usual, **{name: value[name] for name in _OF_KEYS if name in value})


@dataclass(frozen=True)
class Stage:
    """A budget fixed in advance, and the events that it pays for. Branches cover disjoint units."""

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
        """Whether its events may be chosen as the run goes, until their cost would pass the budget."""
        return self.accountant.endswith("_filter")

    def to_json(self) -> dict[str, Any]:
        return {
            "epsilon": epsilon_to_json(self.epsilon),
            "delta": self.delta,
            "accountant": self.accountant,
            **({} if self.order is None else {"order": self.order}),
            "branches": [[event.to_json() for event in branch] for branch in self.branches],
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Stage":
        branches = tuple(tuple(map(Event.from_json, branch)) for branch in value["branches"])
        epsilon = epsilon_from_json(value["epsilon"])
        return cls(epsilon, value["delta"], value["accountant"], branches, value.get("order"))


Stages = tuple[Stage, ...]


def total(stages: Iterable[Stage]) -> tuple[float, float]:
    """The (ε, δ) of stages run one after another. Each may depend on what the earlier ones released."""
    stages = list(stages)
    return math.fsum(stage.epsilon for stage in stages), math.fsum(stage.delta for stage in stages)


def epsilon_to_json(epsilon: float) -> float | None:
    return epsilon if math.isfinite(epsilon) else None


def epsilon_from_json(value: Any) -> float:
    if value is not None and not (is_number(value) and value >= 0):
        raise ValueError(f"{value!r} is not an ε")
    return math.inf if value is None else float(value)
