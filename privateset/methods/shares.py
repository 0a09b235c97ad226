"""Keeping the classes' shares out of a release, for `--hide-shares`.

The shares are still measured, since a rare class needs them to be learnt. This is no part of the guarantee, which
covers the noisy shares whether they are shown or not.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from privateset.privacy.size import PublicSize

# The fields of plans, and so the keys of a recipe's settings, that have a value for each class.
PER_CLASS_FIELDS = ("class_shares", "class_sizes", "class_weights", "class_offsets")

_Plan = TypeVar("_Plan")


def evened(size: PublicSize) -> PublicSize:
    """The same number of units, with as many in each class."""
    classes = len(size.by_class)
    return replace(size, by_class=tuple(max(1, size.units / classes) for _ in range(classes)))


def with_classes_of(even_plan: _Plan, true_plan: _Plan) -> _Plan:
    """The plan for even classes, with only the true plan's values for each class.

    Its other values, such as a number of steps, are published, and the shares could be worked out from the true ones.
    """
    if not is_dataclass(even_plan) or isinstance(even_plan, type):
        return even_plan
    values = {}
    for field in fields(even_plan):
        true_value = getattr(true_plan, field.name)
        if field.name in PER_CLASS_FIELDS:
            values[field.name] = true_value
        else:
            values[field.name] = with_classes_of(getattr(even_plan, field.name), true_value)
    return replace(even_plan, **values)


def without_shares(settings: Any) -> Any:
    """A release's settings, which are JSON, without those fields at any depth."""
    if isinstance(settings, Mapping):
        return {key: without_shares(value) for key, value in settings.items() if key not in PER_CLASS_FIELDS}
    if isinstance(settings, list):
        return [without_shares(value) for value in settings]
    return settings


def stated_sizes(settings: Mapping[str, Any], classes: int) -> list[float] | None:
    """Numbers in proportion to the classes' noisy sizes, if a run's settings have any. No schema has checked them."""
    for place in (settings, settings.get("allocation"), settings.get("teacher")):
        if not isinstance(place, Mapping):
            continue
        sizes = place.get("class_shares") or place.get("class_sizes")
        is_one_each = isinstance(sizes, list | tuple) and len(sizes) == classes
        if sizes and is_one_each and all(isinstance(size, int | float) and size > 0 for size in sizes):
            return list(sizes)
    return None
