"""What a method is: `plan` divides the budget, `run` asks queries, and `finish` makes what is released."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from privateset.methods.auditing import AuditCase, AuditKit
from privateset.methods.invented import invented_input, invented_pixels
from privateset.methods.labels import proportional_labels
from privateset.methods.plan import PlanT
from privateset.methods.shares import evened, with_classes_of
from privateset.methods.signal import WEAK_PIXEL_SIGNAL, WEAK_TEXT_SIGNAL, UnitsNeeded, units_for_signal
from privateset.methods.state import State
from privateset.methods.text.screen import Screen
from privateset.models.predictors import Predictor
from privateset.privacy.private_data import Encoder, PrivateData, stand_in
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget
from privateset.system.errors import InputError, multi_label_refusal
from privateset.system.labelling import Modality, Schema
from privateset.system.options import Options
from privateset.system.processes import Team

ASSUMED_UNITS = 10**6  # The number of units is private, so unless it is declared a rehearsal takes it to be large.
REHEARSAL_RECORDS = 64  # Invented records behind each query of the default rehearsal.
UNFINISHED_SAMPLES = (
    "The run ended with its teacher, so the samples are placeholders: rough images, or lists of words. `privateset "
    "synthesise` makes the real ones, at no cost to privacy."
)

# Options by their names, or settings by their keys in `recipe.json`. The values are JSON data of any type.
Settings = Mapping[str, Any]
OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Setup:
    """The public facts of a run, which are all that a method knows before it asks a query.

    Attributes:
        seed: Fixes public randomness. It never reaches the noise or the sampling.
        declared_units: The number of units, if the user declared it with `--records`.
        has_people: Whether a unit may have several records.
        progress: Whether to show progress bars.
        team: The processes that share the work.
        is_resumed: Whether the run goes on from one that was stopped.
        pooling: How the stopped run's text encoder pooled its tokens. A resumed run keeps that.
        hides_shares: Whether nothing that is released may show the classes' shares.
        teacher_only: Whether to release the teacher as soon as it is ready, without the long work on the samples.
    """

    schema: Schema
    budget: Budget
    device: torch.device
    seed: int = 0
    declared_units: int | None = None
    has_people: bool = False
    progress: bool = False
    team: Team = field(default_factory=Team)
    is_resumed: bool = False
    pooling: str | None = None
    hides_shares: bool = False
    teacher_only: bool = False

    @property
    def assumed_size(self) -> PublicSize:
        """The size to rehearse with, since nothing may be measured before the budget is reserved."""
        units = self.declared_units or ASSUMED_UNITS
        classes = len(self.schema.classes)
        return PublicSize(units, (units / classes,) * classes)

    def stand_in(self, count: int, queries: Mapping[str, int], record: Tensor | None = None) -> PrivateData:
        """A `PrivateData` on `count` copies of an invented record, which by default is an image.

        It answers without noise. `queries` says how many are planned for each phase.
        """
        if record is None:
            record = invented_pixels(self.schema.shape)
        return stand_in(record, self.schema.classes, count, self.device, queries, self.schema.multi_label)


@dataclass(frozen=True)
class MethodOutput:
    """What `finish` gives: samples with their labels, or a trained classifier, and what the release says of them.

    Attributes:
        settings: For `recipe.json`.
        x: Images (N, C, H, W) on 0..1, or token embeddings (N, tokens, D).
        y: The samples' labels.
        models: The names of the public models that were used.
        max_tokens: How much of each text was read.
        advice: How a receiver should train on the samples.
        public: Further assumptions, for the privacy statement.
        statistics: Noised values that the release keeps, for `synthesise`.
        teacher: The weights of the private classifier that goes with the samples.
    """

    settings: Settings
    x: Tensor | None = None
    y: Tensor | None = None
    texts: Sequence[str] | None = None
    predictor: Predictor | None = None
    models: Sequence[str] = ()
    max_tokens: int | None = None
    advice: str = ""
    public: Mapping[str, str] = field(default_factory=dict)
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    teacher: Mapping[str, Tensor] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Estimate:
    """How long a run would take. `work` says for what, as in "300 steps on cpu"."""

    seconds: float
    work: str
    includes_encoding: bool = False


class Method(ABC, Generic[OptionsT, PlanT]):
    """A subclass defines `plan`, `run` and `finish`. The job adds the ledger, resuming and the privacy statement.

    Attributes:
        name: Names the method in the release and in the ledger.
        plan_type: The type that `plan` returns, as which a stopped run's plan is restored.
        modality: The kind of data that `generate` and the audit give it.
        titles: The title of each phase that gets a progress bar.
        supports_multi_label: Whether a record may have several labels.
        has_teacher_first: Whether `finish` takes long over samples that the teacher does not need.
        needs_class_sizes: Whether the public size must include each class's number of units.
        learnt_values: At most how many numbers are learnt. The disk space and memory needed follow from it.
        encoder: A frozen public function from images or texts to the rows that queries see. Each row must depend on
            its own record alone. Without an encoder, queries see the images themselves.
        screen: What keeps names and other words out of the texts, if the method releases any.
    """

    name: ClassVar[str]
    plan_type: type[PlanT]
    modality: ClassVar[Modality] = Modality.IMAGE
    titles: ClassVar[Mapping[str, str]] = {}
    supports_multi_label: ClassVar[bool] = False
    has_teacher_first: ClassVar[bool] = False
    needs_class_sizes = True
    learnt_values = 0
    encoder: Encoder | None = None
    screen: Screen | None = None

    def __init__(self, setup: Setup, options: OptionsT) -> None:
        if setup.schema.multi_label and not self.supports_multi_label:
            raise multi_label_refusal("This method")
        if setup.schema.multi_label and setup.hides_shares:
            raise InputError(
                "With several labels per record, how often each occurs is part of what is learnt, and cannot be "
                "hidden. Leave out --hide-shares."
            )
        if setup.teacher_only and not (self.has_teacher_first and len(setup.schema.classes) > 1):
            raise InputError(
                "--teacher-only is for labelled data under --preset pretrained or --method keywords, whose samples "
                "come after their teacher. Leave it out."
            )
        self.setup = setup
        self.options = options

    @abstractmethod
    def plan(self, size: PublicSize, eps: float, delta: float) -> PlanT:
        """The settings for a dataset of this noisy or declared size, with (eps, delta) left to spend."""

    @abstractmethod
    def run(self, plan: PlanT, private_data: PrivateData, state: State) -> Iterator[str]:
        """Ask the plan's remaining queries, keep what is learnt in `state`, and yield each query's phase.

        `state` starts as the last checkpoint, and may be saved after any yield.
        """

    @abstractmethod
    def finish(self, plan: PlanT, state: State) -> MethodOutput:
        """Make what is released from the state as `run` left it. This is post-processing, and spends nothing.

        It must rely on nothing else that `run` did. Long work can keep its progress in `state`, and call `state.save`.
        """

    def plan_to_publish(self, size: PublicSize, eps: float, delta: float) -> PlanT:
        """The `plan` or, if the shares are hidden, one in which only the values for each class follow from them."""
        plan = self.plan(size, eps, delta)
        if self.setup.hides_shares:
            return with_classes_of(self.plan(evened(size), eps, delta), plan)
        return plan

    def labels_by_share(self, samples: int, class_sizes: Sequence[float]) -> Tensor:
        """The labels of so many samples, in proportion to the noisy `class_sizes` unless those are hidden."""
        return proportional_labels(samples, [1] * len(class_sizes) if self.setup.hides_shares else class_sizes)

    def flags(self) -> dict[str, Any]:
        """The options that a resumed run must leave as they were."""
        return {"method": self.name, **vars(self.options)}

    def units_needed(self) -> UnitsNeeded:
        """How much data the method needs under this budget."""
        if self.setup.schema.modality == Modality.TEXT:
            return UnitsNeeded(units_for_signal(WEAK_TEXT_SIGNAL, self.setup.budget))
        return UnitsNeeded(units_for_signal(WEAK_PIXEL_SIGNAL, self.setup.budget))

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Try the method on invented records, to find what would fail and to time a run on a dataset of this size.

        By default it asks one query of each phase and then finishes. A method overrides this if that would take
        minutes, or if most of its time goes elsewhere than into its queries.
        """
        setup = self.setup
        plan = self.plan(size, setup.budget.epsilon, setup.budget.delta)
        events = plan.events(math.inf, setup.budget.delta)
        rows = invented_input(setup.schema)
        if self.encoder is not None:
            rows = self.encoder(rows)
        private_data = setup.stand_in(REHEARSAL_RECORDS, dict.fromkeys(events, 1), rows[0])

        state = State()
        began = time.perf_counter()
        for _ in self.run(plan, private_data, state):
            pass
        seconds_per_step = (time.perf_counter() - began) / max(1, len(events))
        self.finish(plan, state)

        steps = sum(event.count for event in events.values())
        return Estimate(steps * seconds_per_step, f"{steps:,} steps on {setup.device}, or more with many records")

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        """How the one-run audit should run the method. By default it asks for one sample for each canary."""
        return AuditCase({"samples": kit.canaries})


# A method whose options and plan do not matter to the code that holds it.
AnyMethod = Method[Any, Any]


def describe_spending(private_data: PrivateData, phase: str, count: int) -> str:
    """The ε that is spent once `phase` has had `count` queries, in words for a progress bar."""
    if not private_data.budget.private:
        return "NOT PRIVATE"
    return f"ε spent {private_data.spent_by(phase, count):.3g} of {private_data.budget.epsilon:g}"
