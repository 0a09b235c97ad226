"""What the presets of `distill` have in common."""

from collections.abc import Sequence
from typing import Self, TypeVar

from privateset.methods.labels import balanced_labels
from privateset.methods.method import Method, Setup
from privateset.methods.plan import PlanT
from privateset.system.method_options import MatchingOptions

MatchingOptionsT = TypeVar("MatchingOptionsT", bound=MatchingOptions)


class Distillation(Method[MatchingOptionsT, PlanT]):
    """A method that optimises `spc` samples for each class. `labels` are theirs, class by class."""

    name = "distill"

    def __init__(self, setup: Setup, options: MatchingOptionsT) -> None:
        super().__init__(setup, options)
        self.labels = balanced_labels(len(setup.schema.classes), options.spc)

    @classmethod
    def for_tasks(cls, setups: Sequence[Setup], options: MatchingOptionsT) -> list[Self]:
        """One method for each task of `continual`. A task's setup has that task's classes alone."""
        return [cls(setup, options) for setup in setups]
