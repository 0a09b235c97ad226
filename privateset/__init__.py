"""Tiny synthetic training sets with a differential privacy guarantee.

The names in `__all__` are the whole public interface. Every submodule is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from privateset.errors import InputError, StoppedError
from privateset.version import VERSION as __version__

if TYPE_CHECKING:
    from privateset.combination import combine
    from privateset.coreset import Coreset, load
    from privateset.counting import count, histogram
    from privateset.distillation import distill
    from privateset.evaluation import evaluate
    from privateset.generation import generate
    from privateset.incremental.course import Course, continual
    from privateset.publishing.job import publish
    from privateset.publishing.model import Model, load_model
    from privateset.scoring import Score

__all__ = [
    "Coreset",
    "Course",
    "InputError",
    "Model",
    "Score",
    "StoppedError",
    "__version__",
    "combine",
    "continual",
    "count",
    "distill",
    "evaluate",
    "generate",
    "histogram",
    "load",
    "load_model",
    "publish",
]

# Imported on first use, so that `--help` and `budget` do not wait for torch.
_HOMES = {
    "Coreset": "coreset",
    "load": "coreset",
    "distill": "distillation",
    "generate": "generation",
    "Course": "incremental.course",
    "continual": "incremental.course",
    "combine": "combination",
    "publish": "publishing.job",
    "Model": "publishing.model",
    "load_model": "publishing.model",
    "count": "counting",
    "histogram": "counting",
    "Score": "scoring",
    "evaluate": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'privateset' has no attribute {name!r}")
    return getattr(import_module(f"privateset.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
