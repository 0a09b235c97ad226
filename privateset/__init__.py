"""Tiny synthetic training sets with a differential privacy guarantee.

The names in `__all__` are the whole public interface. Every submodule is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from privateset.system.errors import InputError, StoppedError
from privateset.system.version import VERSION as __version__

if TYPE_CHECKING:
    from privateset.evaluation.evaluate import evaluate
    from privateset.evaluation.scoring import Score
    from privateset.jobs.continual.course import Course, continual
    from privateset.jobs.count import count, histogram
    from privateset.jobs.distill import distill
    from privateset.jobs.generate import generate
    from privateset.jobs.inspect import inspect
    from privateset.jobs.publish import publish
    from privateset.jobs.split import split
    from privateset.jobs.synthesise import synthesise
    from privateset.releases.combination import combine
    from privateset.releases.coreset import Coreset, load
    from privateset.releases.export import export
    from privateset.releases.model import Model, load_model
    from privateset.releases.verification import verify
    from privateset.review.page import report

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
    "export",
    "generate",
    "histogram",
    "inspect",
    "load",
    "load_model",
    "publish",
    "report",
    "split",
    "synthesise",
    "verify",
]

# Imported on first use, so that `--help` and `budget` do not wait for torch.
_HOMES = {
    "Coreset": "releases.coreset",
    "load": "releases.coreset",
    "distill": "jobs.distill",
    "synthesise": "jobs.synthesise",
    "split": "jobs.split",
    "generate": "jobs.generate",
    "inspect": "jobs.inspect",
    "Course": "jobs.continual.course",
    "continual": "jobs.continual.course",
    "combine": "releases.combination",
    "publish": "jobs.publish",
    "Model": "releases.model",
    "load_model": "releases.model",
    "count": "jobs.count",
    "histogram": "jobs.count",
    "export": "releases.export",
    "verify": "releases.verification",
    "report": "review.page",
    "Score": "evaluation.scoring",
    "evaluate": "evaluation.evaluate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'privateset' has no attribute {name!r}")
    return getattr(import_module(f"privateset.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
