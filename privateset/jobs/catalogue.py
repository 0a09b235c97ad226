"""Finding a method's class from its name. The tables are in `system/method_options.py`."""

from pkgutil import resolve_name
from typing import Any

from privateset.methods.distillation import Distillation
from privateset.methods.method import AnyMethod
from privateset.system.method_options import GENERATORS, PRESETS


def generator_class(method: str) -> type[AnyMethod]:
    """The class of a method of `generate`."""
    return resolve_name(GENERATORS[method].class_name)


def preset_class(preset: str) -> type[Distillation[Any, Any]]:
    """The class that distils images under a preset."""
    return resolve_name(PRESETS[preset])
