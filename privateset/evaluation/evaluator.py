"""What the evaluators of images, of text and of published models have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.scoring import Score
from privateset.releases.release import Release
from privateset.releases.teacher import Teacher
from privateset.system.command_options import EvaluationOptions

ReleaseKind = TypeVar("ReleaseKind", bound=Release, covariant=True)


@dataclass(frozen=True)
class Evaluator(ABC, Generic[ReleaseKind]):
    """Scores one kind of release on real records.

    Attributes:
        reading: How real records are read, from `options_for`.
        device: The device that `options.device` names.
        features: The features of the images that have been encoded so far.
        teacher: The release's teacher, if the caller has loaded it.
    """

    release: ReleaseKind
    options: EvaluationOptions
    reading: ReadOptions
    device: torch.device
    features: FeatureCache
    teacher: Teacher | None = None

    @abstractmethod
    def scores(self, test_data: Data) -> list[Score]:
        """Refuse the options that do not apply to this kind of release, then read the real records and score it."""
