"""What a method declares so that `synthesise` can make other samples from one of its releases."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from privateset.methods.method import MethodOutput, Settings
from privateset.models.encoders.images import Sources
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath
from privateset.system.options import Options

Lines = StrPath | Sequence[str]


class StatisticsMisfitError(ValueError):
    """A release's statistics do not fit the rest of it. The message says what, as in "its encoder"."""


@contextmanager
def reading_statistics() -> Iterator[None]:
    """Report a missing, surplus or misshapen array as a misfit. A release is input from a stranger."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, ValueError, TypeError) as error:
        raise StatisticsMisfitError(f"its recipe: {reason(error)}") from None


@dataclass(frozen=True)
class StoredRun:
    """What a release keeps of one run of a method. A release of `continual` has one for each task.

    Attributes:
        settings: The run's `MethodOutput.settings`, which have passed the release's schema.
        statistics: Its `MethodOutput.statistics`. Their shapes are yet to be checked.
        sample_shape: The shape of each of its samples.
        warnings: The release's warnings.
        screened_names: Whether the version that read the records withheld people's names.
    """

    classes: Sequence[str]
    settings: Settings
    statistics: Mapping[str, Tensor]
    sample_shape: tuple[int, ...]
    warnings: Sequence[str]
    screened_names: bool


@dataclass(frozen=True)
class SynthesisRequest(Options):
    """The keywords of `synthesise`. None means as in the release. Each method checks the values that it uses."""

    device: torch.device
    seed: int
    progress: bool
    spc: int = 10
    encoder: Sources | None = None
    # For images.
    steps: int | None = None
    size: int | Sequence[int] | None = None
    prior: str | None = None
    # For text.
    samples: int | None = None
    model: StrPath | None = None
    about: str | None = None
    examples: Lines | None = None
    block: Lines | None = None
    allow: Lines | None = None
    endpoint: str | None = None
    timeout: float | None = None
    max_tokens: int | None = None
    drafts: int | None = None
    temperature: float | None = None


class KeepsStatistics(ABC):
    """A method whose releases keep the noised statistics that `finish` made their samples from."""

    @classmethod
    @abstractmethod
    def synthesise(cls, runs: Sequence[StoredRun], request: SynthesisRequest) -> list[MethodOutput]:
        """Other samples for each run, by the code that `finish` uses. It reads no record, and spends nothing.

        An output's `settings` are those that have changed. For text, its other fields replace the release's.

        Raises:
            StatisticsMisfitError: The release is damaged.
        """

    @classmethod
    def output_bytes(cls, runs: Sequence[StoredRun], request: SynthesisRequest) -> int:
        """How much disk space the new samples need, if that is worth checking before they are made."""
        return 0
