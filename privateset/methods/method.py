"""What a method is. It asks queries through one door, and everything after the door is public."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from privateset.methods.signal import units_needed
from privateset.methods.state import State
from privateset.methods.text.screen import Screen
from privateset.models.predictors import Predictor
from privateset.privacy.private_data import PrivateData, stand_in
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget, Event
from privateset.system.errors import InputError, multi_label_refusal
from privateset.system.labelling import Modality, Schema
from privateset.system.options import Options

MAX_SAMPLES = 10_000
_Options = TypeVar("_Options", bound=Options)


@dataclass(frozen=True)
class Setup:
    """The public facts of a run. `records` is the declared size, and `stopped` has a resumed run's settings."""

    schema: Schema
    budget: Budget
    device: torch.device
    seed: int = 0
    records: int | None = None
    people: bool = False
    progress: bool = False
    stopped: Mapping[str, Any] | None = None

    @property
    def assumed_size(self) -> PublicSize:
        """For a rehearsal. The number of units is private, so unless it is declared there are taken to be many."""
        units, classes = self.records or 10**6, len(self.schema.classes)
        return PublicSize(units, (units / classes,) * classes)

    def stand_in(self, count: int, record: Tensor | None = None, **phases: int) -> PrivateData:
        """A door on `count` invented records, images by default, with so many noiseless queries for each phase."""
        record = invented(self.schema.shape) if record is None else record
        return stand_in(record, self.schema.classes, count, self.device, phases, self.schema.multi_label)


@dataclass(frozen=True)
class Result:
    """Samples with labels `y`, or a trained `predictor`. The rest goes into the release's papers.

    `models` are the names of the public models used, and `max_tokens` is how much of each text was read.
    `statistics` are noised values that the release keeps, for `synthesise`.
    """

    settings: Mapping[str, Any]
    x: Tensor | None = None
    y: Tensor | None = None
    texts: Sequence[str] | None = None
    predictor: Predictor | None = None
    models: Sequence[str] = ()
    max_tokens: int | None = None
    advice: str = ""
    public: Mapping[str, Any] = field(default_factory=dict)
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    warnings: Sequence[str] = ()


class Method(ABC, Generic[_Options]):
    """A subclass gives `plan`, `run` and `finish`. The run gives it the ledger, resuming and the statement.

    Attributes:
        titles: The title of each phase that gets a progress bar.
        by_class: Whether the size must include the classes' proportions.
        adaptive: Whether the plan is a filter, as in `PrivateData.plan`.
        values: At most how many numbers it learns, from which the space and memory that it needs are worked out.
        fact: The journal's key for what `choose` gives, if the method has such choices.
        pretrained: Whether it works on a pretrained model's features, which need less signal than pixels do.
        takes_several: Whether it takes records with several labels.
        screen: What keeps names and other words out of its texts, if it releases any.
    """

    name: str
    modality: Modality = Modality.IMAGE
    titles: Mapping[str, str] = {}
    screen: Screen | None = None
    by_class, adaptive, values, fact, pretrained, supports_multi_label = True, False, 0, "", False, False

    def __init__(self, setup: Setup, options: _Options) -> None:
        if setup.schema.multi_label and not self.supports_multi_label:
            raise multi_label_refusal("This method")
        self.setup, self.options = setup, options

    def units_needed(self) -> float:
        """About how many units a class needs, for its signal to stand out from this budget's noise."""
        return units_needed(self.setup.budget, self.setup.schema.modality == Modality.TEXT, self.pretrained)

    def min_units(self) -> float:
        """With fewer units than this in all, the budget would buy nothing."""
        return 0

    def flags(self) -> dict[str, Any]:
        """What a resumed run must leave as it was."""
        return {"method": self.name, **vars(self.options)}

    def encode(self, records: Any) -> Tensor:
        """The encoder: a frozen, public function from images or texts to rows, each from its own record alone."""
        return records

    def choose(self, size: PublicSize, eps: float) -> Mapping[str, Any]:
        """Settings that follow from the noisy size. The journal keeps them, so a resumed run has the same."""
        return {}

    def adopt(self, chosen: Mapping[str, Any]) -> None:
        """Take up what `choose` gave, in this run or in a stopped one."""

    @abstractmethod
    def plan(self, size: PublicSize, eps: float, delta: float) -> Mapping[str, Event]:
        """Each phase's events, which together spend (eps, delta)."""

    @abstractmethod
    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        """Take the plan's remaining queries, yielding each one's phase.

        `state` starts as the last checkpoint, and is saved after a yield. It may hold no random state.
        """

    @abstractmethod
    def finish(self, state: State, size: PublicSize) -> Result:
        """From the door's answers to what is released. It reads no record."""

    def describe(self, private_data: PrivateData, size: PublicSize) -> str:
        """The plan in words, from its last phase."""
        event = private_data.event(list(private_data.journal)[-1])
        steps = f"{event.count:,} steps on batches" if event.count > 1 else "1 step on a batch"
        return (
            f"{steps} of {event.sample_rate * size.units:,.0f}, with a noise multiplier of {event.noise_multiplier:.3g}"
        )

    def rehearse(self) -> tuple[float, str]:
        """Try the method at full size on invented records. Returns the seconds that a run would take, and for what."""
        setup, size, state = self.setup, self.setup.assumed_size, dict[str, Tensor]()
        self.adopt(self.choose(size, setup.budget.epsilon))
        events = self.plan(size, math.inf, setup.budget.delta)
        record = self.encode(example(setup.schema))[0]
        private_data, began = setup.stand_in(64, record, **dict.fromkeys(events, 1)), time.perf_counter()
        for _ in self.run(private_data, state):
            pass
        steps, seconds = sum(event.count for event in events.values()), time.perf_counter() - began
        self.finish(state, size)
        return steps * seconds / max(1, len(events)), f"{steps:,} steps on {setup.device}, or more with many records"


def invented(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape)).mul(37).remainder(256).view(*shape) / 255


def example(schema: Schema) -> Any:
    """One invented record, as an encoder takes it: an image is bytes."""
    return (
        (255 * invented(schema.shape)).round().byte()[None]
        if schema.modality == Modality.IMAGE
        else ["An invented text."]
    )


def spent(private_data: PrivateData, phase: str, count: int) -> str:
    """For a bar: the ε that is spent once `phase` has made `count` draws."""
    budget = private_data.budget
    return (
        f"ε spent {private_data.spent_by(phase, count):.3g} of {budget.epsilon:g}" if budget.private else "NOT PRIVATE"
    )


def apportion(samples: int, counts: Sequence[float]) -> Tensor:
    """`samples` labels in order: one of each class, and the rest in proportion to `counts`."""
    ends = torch.tensor([0, *(counts or [1])], dtype=torch.float64).cumsum(0)
    return torch.repeat_interleave(1 + (ends / ends[-1] * (samples - len(ends) + 1)).round().long().diff())


def sample_labels(classes: int, spc: int) -> Tensor:
    """`spc` labels of each class, in order."""
    if spc * classes > MAX_SAMPLES:
        raise InputError(
            f"--spc {spc} makes {spc * classes:,} samples, and the limit is {MAX_SAMPLES:,}. "
            f"Use --spc {MAX_SAMPLES // classes} or less."
        )
    return torch.arange(classes).repeat_interleave(spc)
