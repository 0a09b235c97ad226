"""Plans: the settings that a method fixes from the public size, before it asks any further query."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, ValidationInfo

from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.options import MAX_STEPS, flag_of

MAX_AMOUNT = 10**15  # No setting comes near this, so a larger one is a sign of a damaged journal.
# A plan's field of one of these names repeats the option of that name, whenever that option was given.
_REPEATED_OPTIONS = ("preset", "spc", "steps", "tokens", "rounds")


def _check_one_per_class(values: tuple[float, ...], info: ValidationInfo) -> tuple[float, ...]:
    if len(values) != info.context:
        raise ValueError("it is for other classes")
    return values


# Types for a plan's fields. Their limits are checked when a plan is restored from a journal.
Count = Annotated[int, Field(ge=0, le=MAX_AMOUNT)]
Amount = Annotated[float, Field(ge=0, le=MAX_AMOUNT)]
Share = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
PerClass = Annotated[tuple[Amount, ...], AfterValidator(_check_one_per_class)]


@dataclass(frozen=True)
class Plan(ABC):
    """A method's settings for one run. They follow from the options and the noisy size, and so are public.

    A subclass is a frozen dataclass of plain data. The run's journal stores its fields, so that a resumed run goes
    on with the same plan.
    """

    __pydantic_config__ = ConfigDict(extra="forbid")

    @abstractmethod
    def events(self, eps: float, delta: float) -> Mapping[str, Event]:
        """The noise, sampling rate and number of queries of each phase. Together they spend (eps, delta)."""

    @property
    def adaptive(self) -> bool:
        """Whether the events are a menu to choose from under a privacy filter, as `PrivateData.plan` explains."""
        return False

    def describe(self, events: Mapping[str, Event], size: PublicSize) -> str:
        """The plan in words, for the log. By default they describe the last phase."""
        event = list(events.values())[-1]
        steps = f"{event.count:,} steps on batches" if event.count > 1 else "1 step on a batch"
        batch_size = event.sample_rate * size.units
        return f"{steps} of {batch_size:,.0f}, with a noise multiplier of {event.noise_multiplier:.3g}"

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return json.loads(json.dumps(asdict(self)))


PlanT = TypeVar("PlanT", bound=Plan)


def check_fits_settings(stored: object, settings: Mapping[str, object]) -> None:
    """Compare a stored plan with the `settings` of its run, which are by flag.

    Raises:
        ValueError: The plan has another value than the user gave, and so is damaged.
    """
    if not isinstance(stored, Mapping):
        raise ValueError("its plan is not an object")
    for name in _REPEATED_OPTIONS:
        given = settings.get(flag_of(name))
        if given is not None and stored.get(name, given) != given:
            raise ValueError(f"its plan's {name} is not that of {flag_of(name)} {given}")


def restore_plan(plan_type: type[PlanT], stored: object, classes: int) -> PlanT:
    """Undo `Plan.to_json`, for a dataset with so many `classes`.

    Raises:
        ValueError: The stored plan is damaged. It would otherwise fail only after more had been spent.
    """
    try:
        return TypeAdapter(plan_type).validate_json(json.dumps(stored), strict=True, context=classes)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = " ".join(["its plan", *map(str, fault["loc"])])
        raise ValueError(f"{place}: {fault['msg']}") from None
