"""Joining releases that were made at different times. It reads no record, and spends nothing."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from privateset.models import training
from privateset.privacy.composition import together
from privateset.releases.coreset import Coreset, load
from privateset.releases.release import GET_ANOTHER
from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Modality, folded, in_order
from privateset.system.people import RECORD
from privateset.system.version import VERSION

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class _NamedPart:
    """A release to be combined, with what messages call it."""

    coreset: Coreset
    name: str


def combine(releases: Sequence[Coreset | StrPath], *, disjoint: bool = False) -> Coreset:
    """Join the samples of several releases, with classes matched by name, under a statement that covers them all.

    Their ε and δ add up. `disjoint` declares that no record went into two of them, and then the largest counts.

    Raises:
        InputError: The releases do not fit together.
    """
    if not isinstance(releases, list | tuple) or len(releases) < 2:
        raise InputError("There is nothing to combine. Give two or more releases.")
    named_parts = [_open_part(release, number) for number, release in enumerate(releases, 1)]
    for part in named_parts:
        _check_part(part)
    for first, second in combinations(named_parts, 2):
        _check_pair(first, second)
    parts = [part.coreset for part in named_parts]
    if disjoint and parts[0].statement.unit != RECORD:
        raise InputError(
            "These releases protect people, and a person may be in several, so their budgets always add up. "
            "Leave out --disjoint."
        )

    classes = _joint_classes(parts)
    x, y = _joint_samples(parts, classes)
    public = {"classes": list(classes), "shape": list(x.shape[1:])}
    statement = together([part.statement for part in parts], disjoint, public)
    if statement.private and statement.unit == RECORD and not disjoint:
        _log.info("The budgets are added. If no record went into two of the releases, --disjoint claims the largest.")
    return Coreset(x, y, classes, statement, _joint_recipe(parts, disjoint, channels=x.shape[1]))


def _open_part(release: Coreset | StrPath, number: int) -> _NamedPart:
    if isinstance(release, Coreset):
        return _NamedPart(release, f"release {number}")
    return _NamedPart(load(release), os.fspath(release))


def _check_part(part: _NamedPart) -> None:
    if part.coreset.modality == Modality.TEXT:
        raise InputError(f"{part.name} is text, and only images can be combined. Send the releases side by side.")
    if part.coreset.spec.is_transfer_set:
        raise InputError(f"{part.name} is a transfer set. Combine the release that it was made from.")
    if part.coreset.multi_label:
        raise InputError(f"{part.name} has several labels a sample, and cannot be combined. Send it beside the others.")
    if faults := part.coreset.statement.faults():
        raise InputError(f"The statement of {part.name} is not sound. {faults[0]} {GET_ANOTHER}")


def _settings_to_match(coreset: Coreset) -> dict[str, object]:
    """What combined releases must agree on, by the flags that set it."""
    return {
        "--unit": folded(coreset.statement.unit),
        "--size and --channels": " × ".join(map(str, coreset.x.shape[1:])),
        "--range": coreset.spec.preprocessing.range,
    }


def _check_pair(first: _NamedPart, second: _NamedPart) -> None:
    second_settings = _settings_to_match(second.coreset)
    for flags, value in _settings_to_match(first.coreset).items():
        if value != second_settings[flags]:
            raise InputError(
                f"{first.name} and {second.name} cannot be combined: one has {value} and the other "
                f"{second_settings[flags]}. Combine releases that were made with the same {flags}."
            )
    if torch.equal(first.coreset.x, second.coreset.x):
        raise InputError(f"{first.name} and {second.name} are the same release. Give each once.")


def _joint_classes(parts: Sequence[Coreset]) -> tuple[str, ...]:
    """Each class once, spelt as in the first release that has it."""
    spellings = {}
    for part in reversed(parts):
        for name in part.classes:
            spellings[folded(name)] = name
    return in_order(list(spellings.values()))


def _joint_samples(parts: Sequence[Coreset], classes: Sequence[str]) -> tuple[Tensor, Tensor]:
    """All the images (N, C, H, W) and their labels (N) among the joint `classes`, in order of class."""
    label_by_name = {folded(name): label for label, name in enumerate(classes)}
    labels_by_part = []
    for part in parts:
        joint_labels = torch.tensor([label_by_name[folded(name)] for name in part.classes])
        labels_by_part.append(joint_labels[part.y])
    x = torch.cat([part.x for part in parts])
    y = torch.cat(labels_by_part)
    order = y.argsort(stable=True)
    return x[order], y[order]


def _joint_recipe(parts: Sequence[Coreset], disjoint: bool, channels: int) -> dict[str, Any]:
    """The content of the combination's `recipe.json`, which holds each part's recipe whole."""
    preprocessing = {}
    for part in parts:
        for key, value in part.spec.preprocessing.model_dump().items():
            if value:
                preprocessing[key] = value

    recipe: dict[str, Any] = {
        "version": VERSION,
        "method": "combine",
        "settings": {"disjoint": disjoint, "parts": [{"classes": part.classes, **part.recipe} for part in parts]},
        "preprocessing": preprocessing,
        "training": training.advice(channels),
    }
    distinct_warnings = dict.fromkeys(warning for part in parts for warning in part.warnings)
    if distinct_warnings:
        recipe["warnings"] = [f"In one of the combined releases: {warning}" for warning in distinct_warnings]
    return recipe
