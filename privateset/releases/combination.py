"""Joining releases from several sites or times. It reads no record, and spends nothing."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from privateset.methods.resynthesis import StatisticsMisfitError
from privateset.models import training
from privateset.models.hub import FINGERPRINT_LENGTH
from privateset.privacy.composition import together
from privateset.privacy.statement import MODELS, SHARED_WORDS, Statement
from privateset.releases.coreset import Coreset, load
from privateset.releases.release import GET_ANOTHER, STATISTICS
from privateset.releases.sites import Knowledge, image_settings_of, knowledge_of_images, knowledge_of_texts
from privateset.system.errors import InputError
from privateset.system.files import StrPath, resolve
from privateset.system.grades import in_numeric_order
from privateset.system.labelling import folded, in_order
from privateset.system.people import PERSON
from privateset.system.version import VERSION

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class _NamedPart:
    """A release to be combined, with what messages call it."""

    coreset: Coreset
    name: str


def combine(
    releases: Sequence[Coreset | StrPath],
    *,
    disjoint: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
) -> Coreset:
    """Join the samples, teachers and statistics of several releases, under a statement that covers them all.

    Classes are matched by name. The releases' ε and δ add up. `disjoint` declares that no record or person went into
    two of them, and then the largest counts. With `out`, the result is written there.

    Raises:
        InputError: The releases do not fit together. Nothing was overwritten.
    """
    if not isinstance(releases, list | tuple) or len(releases) < 2:
        raise InputError("There is nothing to combine. Give two or more releases.")
    if out is not None and resolve(out) in [resolve(path) for path in releases if not isinstance(path, Coreset)]:
        raise InputError(f"--out {out} is one of the releases to combine. Choose another.")
    named_parts = [_open_part(release, number) for number, release in enumerate(releases, 1)]
    for part in named_parts:
        _check_part(part)
    for first, second in combinations(named_parts, 2):
        _check_pair(first, second)

    coreset = _combination([part.coreset for part in named_parts], disjoint)
    if coreset.statement.private and not disjoint:
        _log.info("The budgets are added. If nobody went into two of the releases, --disjoint claims the largest.")
    if out is not None:
        coreset.save(out, overwrite=overwrite)
    return coreset


def _combination(parts: Sequence[Coreset], disjoint: bool) -> Coreset:
    classes = _joint_classes(parts)
    knowledge = _joint_knowledge(parts, classes)
    recipe = _joint_recipe(parts, classes, knowledge, disjoint)
    statement = _joint_statement(parts, classes, recipe, disjoint)

    y, order = _joint_labels(parts, classes).sort(stable=True)
    texts = None
    if parts[0].spec.is_text:
        all_texts = [text for part in parts for text in part.texts or ()]
        texts = [all_texts[row] for row in order.tolist()]
    coreset = Coreset(torch.cat([part.x for part in parts])[order], y, classes, statement, recipe, texts)
    coreset.statistics = knowledge.statistics
    coreset.teacher_weights = knowledge.teacher
    return coreset


def _open_part(release: Coreset | StrPath, number: int) -> _NamedPart:
    if isinstance(release, Coreset):
        return _NamedPart(release, f"release {number}")
    return _NamedPart(load(release), os.fspath(release))


def _check_part(part: _NamedPart) -> None:
    coreset = part.coreset
    spec = coreset.spec
    if spec.is_transfer_set:
        raise InputError(f"{part.name} is a transfer set. Combine the release that it was made from.")
    if spec.is_text and not (coreset.teacher_weights and coreset.statistics and len(spec.labels) == 1):
        raise InputError(
            f"{part.name} is text, of which only releases of --method keywords with a teacher and one label column "
            "can be combined. Send it beside the others."
        )
    if coreset.multi_label:
        raise InputError(f"{part.name} has several labels a sample, and cannot be combined. Send it beside the others.")
    if faults := coreset.statement.faults():
        raise InputError(f"The statement of {part.name} is not sound. {faults[0]} {GET_ANOTHER}")


def _settings_to_match(coreset: Coreset) -> dict[str, object]:
    """What combined releases must agree on, by the flags that set it. People may go by other names at each site."""
    spec = coreset.spec
    return {
        "kind of data": spec.modality.value,
        "--unit": PERSON if coreset.statement.protects_people else folded(coreset.statement.unit),
        "--size and --channels": " × ".join(map(str, coreset.x.shape[1:])),
        "--range": spec.preprocessing.range,
        "--bands": spec.preprocessing.bands,
        "--axis": spec.preprocessing.axis,
        "--ordered": "ordered classes" if spec.ordered else "unordered ones",
        "--bins": spec.bins or None,
    }


def _encoders_of(coreset: Coreset) -> list[tuple[str, object]]:
    """Each encoder under the release's teacher: what to call it, and all that must be the same about it."""
    settings = coreset.spec.settings
    if coreset.spec.is_text:
        compared = {"fingerprint", "weights", "pooling", "max_tokens", "window"}
        return [(entry.model, entry.model_dump(include=compared)) for entry in settings.teacher_encoders]
    run = settings.tasks[0] if settings.tasks else settings
    side = run.encoder_size
    return [(f"{entry.name} at {side} pixels", (entry.fingerprint, entry.width, side)) for entry in run.encoders]


def _origins(coreset: Coreset) -> list[str]:
    """A hash of what each run behind a release measured. New samples from `synthesise` leave it as it is."""
    if coreset.spec.settings.origins:
        return coreset.spec.settings.origins
    measured = coreset.teacher_weights if coreset.spec.is_text else coreset.statistics
    values = [measured[name] for name in sorted(measured)] or [coreset.x]
    return [hashlib.sha256(b"".join(value.numpy().tobytes() for value in values)).hexdigest()[:FINGERPRINT_LENGTH]]


def _check_pair(first: _NamedPart, second: _NamedPart) -> None:
    refusal = f"{first.name} and {second.name} cannot be combined"
    second_settings = _settings_to_match(second.coreset)
    for flags, value in _settings_to_match(first.coreset).items():
        if value != second_settings[flags]:
            raise InputError(
                f"{refusal}: one has {value} and the other {second_settings[flags]}. Combine releases that were made "
                f"with the same {flags}."
            )

    encoders = [_encoders_of(part.coreset) for part in (first, second)]
    first_identities, second_identities = ([identity for _, identity in of_part] for of_part in encoders)
    if all(encoders) and first_identities != second_identities:
        first_names, second_names = (", ".join(name for name, _ in of_part) for of_part in encoders)
        if first_names == second_names:
            second_names = "other weights under those names"
        raise InputError(
            f"{refusal}: one has the encoders {first_names}, and the other {second_names}. Every site must use the "
            "same --encoder, in the same order."
        )
    if set(_origins(first.coreset)) & set(_origins(second.coreset)):
        raise InputError(f"{first.name} and {second.name} are the same release, or hold the same one. Give each once.")


def _joint_classes(parts: Sequence[Coreset]) -> tuple[str, ...]:
    """Each class once, spelt as in the first release that has it."""
    spellings = {}
    for part in reversed(parts):
        for name in part.classes:
            spellings[folded(name)] = name
    if not parts[0].spec.ordered:
        return in_order(list(spellings.values()))

    orders = [[folded(name) for name in part.classes] for part in parts]
    for order in (max(orders, key=len), in_numeric_order(list(spellings)) or ()):
        if all([name for name in order if name in own_order] == own_order for own_order in orders):
            return tuple(spellings[name] for name in order)
    raise InputError("The releases do not settle one order of their classes. Make them with the same --classes.")


def _joint_labels(parts: Sequence[Coreset], classes: Sequence[str]) -> Tensor:
    """The labels of all the parts' samples in turn, among the joint `classes`."""
    label_by_name = {folded(name): label for label, name in enumerate(classes)}
    return torch.cat([torch.tensor([label_by_name[folded(name)] for name in part.classes])[part.y] for part in parts])


def _joint_knowledge(parts: Sequence[Coreset], classes: Sequence[str]) -> Knowledge:
    have_teachers = [bool(part.statistics and image_settings_of(part.recipe["settings"])) for part in parts]
    try:
        if parts[0].spec.is_text:
            return knowledge_of_texts(parts, classes)
        if all(have_teachers):
            return knowledge_of_images(parts, classes)
    except StatisticsMisfitError as misfit:
        raise InputError(f"One release's {STATISTICS} does not fit {misfit}. {GET_ANOTHER}") from None
    if any(have_teachers):
        _log.warning("Not every release has a teacher, so only their samples are joined.")
    return Knowledge()


def _joint_statement(
    parts: Sequence[Coreset], classes: Sequence[str], recipe: dict[str, Any], disjoint: bool
) -> Statement:
    statements = [part.statement for part in parts]
    public: dict[str, Any] = {"classes": list(classes)}
    if parts[0].spec.is_text:
        public["labels"] = recipe["labels"]
        public |= {key: value for key, value in statements[0].public.items() if key in (MODELS, SHARED_WORDS)}
    else:
        public["shape"] = list(parts[0].x.shape[1:])
    statement = together(statements, disjoint, public)
    if len({folded(part.unit) for part in statements}) > 1:
        return replace(statement, unit=PERSON)
    return statement


def _joint_recipe(
    parts: Sequence[Coreset], classes: Sequence[str], knowledge: Knowledge, disjoint: bool
) -> dict[str, Any]:
    """The content of the combination's `recipe.json`, which holds each part's recipe whole."""
    first = parts[0]
    preprocessing: dict[str, Any] = {}
    for part in reversed(parts):
        preprocessing |= {
            key: value for key, value in part.spec.preprocessing.model_dump().items() if value is not None
        }

    settings = {
        **knowledge.settings,
        "disjoint": disjoint,
        "origins": [origin for part in parts for origin in _origins(part)],
        "parts": [{"classes": part.classes, **part.recipe} for part in parts],
    }
    recipe: dict[str, Any] = {
        "version": VERSION,
        "method": "combine",
        "settings": settings,
        "preprocessing": preprocessing,
    }
    if first.spec.is_text:
        recipe["labels"] = {column: list(classes) for column in first.spec.labels}
    if knowledge.teacher:
        recipe["training"] = {"advice": "learn from the teacher: README.md has the code"}
    else:
        recipe["training"] = training.advice(first.x.shape[1])
    recipe |= {name: first.recipe[name] for name in ("ordered", "bins") if name in first.recipe}
    if all(part.spec.shares_hidden for part in parts):
        recipe["shares_hidden"] = True
    distinct_warnings = dict.fromkeys(warning for part in parts for warning in part.warnings)
    if distinct_warnings:
        recipe["warnings"] = [f"In one of the combined releases: {warning}" for warning in distinct_warnings]
    return recipe
