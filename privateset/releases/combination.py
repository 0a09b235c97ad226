"""Joining releases that were made at different times. It reads no record, and spends nothing."""

import logging
import os
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch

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


def _conversion(part: Coreset) -> dict[str, Any]:
    return part.recipe.get("preprocessing", {})


def _check(parts: Sequence[Coreset], names: Sequence[str], disjoint: bool) -> None:
    for part, name in zip(parts, names, strict=True):
        if part.modality == Modality.TEXT:
            raise InputError(f"{name} is text, and only images can be combined. Send the releases side by side.")
        if part.multi_label:
            raise InputError(f"{name} has several labels a sample, and cannot be combined. Send it beside the others.")
        if faults := part.statement.faults():
            raise InputError(f"The statement of {name} is not sound. {faults[0]} {GET_ANOTHER}")
    for (a, first), (b, second) in combinations(zip(parts, names, strict=True), 2):
        units, ranges = [part.statement.unit for part in (a, b)], [_conversion(part).get("range") for part in (a, b)]
        shapes = [" × ".join(map(str, part.x.shape[1:])) for part in (a, b)]
        for flags, (one, other) in (
            ("--unit", map(folded, units)),
            ("--size and --channels", shapes),
            ("--range", ranges),
        ):
            if one != other:
                raise InputError(
                    f"{first} and {second} cannot be combined: one has {one} and the other {other}. "
                    f"Combine releases that were made with the same {flags}."
                )
        if torch.equal(a.x, b.x):
            raise InputError(f"{first} and {second} are the same release. Give each once.")
    if disjoint and parts[0].statement.unit != RECORD:
        raise InputError(
            "These releases protect people, and a person may be in several, so their budgets always add up. "
            "Leave out --disjoint."
        )


def combine(releases: Sequence[Coreset | StrPath], *, disjoint: bool = False) -> Coreset:
    """All the samples of several releases, with classes matched by name, under the statement that covers them all.

    Their ε and δ add up. `disjoint` declares that no record went into two of them, and then the largest counts.

    Raises:
        InputError: The releases do not fit together.
    """
    if not isinstance(releases, list | tuple) or len(releases) < 2:
        raise InputError("There is nothing to combine. Give two or more releases.")
    parts = [release if isinstance(release, Coreset) else load(release) for release in releases]
    names = [f"release {n}" if isinstance(r, Coreset) else os.fspath(r) for n, r in enumerate(releases, 1)]
    _check(parts, names, disjoint)

    spellings = {folded(name): name for part in reversed(parts) for name in part.classes}
    classes = in_order(list(spellings.values()))
    labels = {folded(name): label for label, name in enumerate(classes)}
    y = torch.cat([torch.tensor([labels[folded(name)] for name in part.classes])[part.y] for part in parts])
    order = y.argsort(stable=True)
    x = torch.cat([part.x for part in parts])[order]

    public = {"classes": list(classes), "shape": list(x.shape[1:])}
    statement = together([part.statement for part in parts], disjoint, public)
    if statement.private and statement.unit == RECORD and not disjoint:
        _log.info("The budgets are added. If no record went into two of the releases, --disjoint claims the largest.")
    recipe: dict[str, Any] = {
        "version": VERSION,
        "method": "combine",
        "settings": {"disjoint": disjoint, "parts": [{"classes": part.classes, **part.recipe} for part in parts]},
        "preprocessing": {key: value for part in parts for key, value in _conversion(part).items() if value},
        "training": training.advice(x.shape[1]),
    }
    if warnings := list(dict.fromkeys(text for part in parts for text in part.warnings)):
        recipe["warnings"] = [f"In one of the combined releases: {text}" for text in warnings]
    return Coreset(x, y[order], classes, statement, recipe)
