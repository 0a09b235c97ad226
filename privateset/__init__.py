"""Tiny synthetic training sets with a differential privacy guarantee.

The names in `__all__` are the whole public interface. Every submodule is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from privateset.system.errors import InputError, StoppedError
from privateset.system.version import VERSION as __version__

if TYPE_CHECKING:
    from privateset.attacks.audit import audit
    from privateset.evaluation.evaluate import evaluate
    from privateset.evaluation.scoring import Score
    from privateset.jobs.budget import budget
    from privateset.jobs.cache import cache
    from privateset.jobs.continual.course import Course, continual
    from privateset.jobs.count import count, histogram
    from privateset.jobs.distill import distill
    from privateset.jobs.expand import expand
    from privateset.jobs.generate import generate
    from privateset.jobs.inspect import inspect
    from privateset.jobs.ledger import ledger
    from privateset.jobs.predict import predict
    from privateset.jobs.publish import publish
    from privateset.jobs.split import split
    from privateset.jobs.synthesise import synthesise
    from privateset.releases.combination import combine
    from privateset.releases.coreset import Coreset, load
    from privateset.releases.export import export
    from privateset.releases.loading import load_model
    from privateset.releases.model import Model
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
    "audit",
    "budget",
    "cache",
    "combine",
    "continual",
    "count",
    "distill",
    "evaluate",
    "expand",
    "export",
    "generate",
    "histogram",
    "inspect",
    "ledger",
    "load",
    "load_model",
    "predict",
    "publish",
    "report",
    "split",
    "synthesise",
    "verify",
]

# The module that defines each name. It is imported on first use, so that `--help` and `budget` do not wait for torch.
_MODULE_OF = {
    "Coreset": "releases.coreset",
    "Course": "jobs.continual.course",
    "Model": "releases.model",
    "Score": "evaluation.scoring",
    "audit": "attacks.audit",
    "budget": "jobs.budget",
    "cache": "jobs.cache",
    "combine": "releases.combination",
    "continual": "jobs.continual.course",
    "count": "jobs.count",
    "distill": "jobs.distill",
    "evaluate": "evaluation.evaluate",
    "expand": "jobs.expand",
    "export": "releases.export",
    "generate": "jobs.generate",
    "histogram": "jobs.count",
    "inspect": "jobs.inspect",
    "ledger": "jobs.ledger",
    "load": "releases.coreset",
    "load_model": "releases.loading",
    "predict": "jobs.predict",
    "publish": "jobs.publish",
    "report": "review.page",
    "split": "jobs.split",
    "synthesise": "jobs.synthesise",
    "verify": "releases.verification",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'privateset' has no attribute {name!r}")
    module = import_module(f"privateset.{_MODULE_OF[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
