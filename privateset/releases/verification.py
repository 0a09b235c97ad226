"""Whether a release says no more than is true. `verify` reports it, and whatever reads a release asks first."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from privateset.privacy.stages import epsilon_to_json, total
from privateset.privacy.statement import assumptions
from privateset.releases import arrays, schema
from privateset.releases.history import questions_for_maker
from privateset.releases.release import (
    GET_ANOTHER,
    MANIFEST,
    README,
    RECIPE,
    SAMPLES,
    STATISTICS,
    TABLE,
    UNFINISHED,
    WEIGHTS,
    Manifest,
    fingerprint_of,
    modality_of,
)
from privateset.system.errors import InputError, is_out_of_memory, listed, reason
from privateset.system.files import StrPath, read_json
from privateset.system.labelling import Labelling, Modality

_GUARANTEE = "The guarantee\n\n"
_log = logging.getLogger("privateset")


def _needed(recipe: Mapping[str, Any]) -> list[str]:
    if recipe["method"] == "publish":
        return [WEIGHTS, README]
    return [SAMPLES, README, *[TABLE] * (modality_of(recipe) == Modality.TEXT)]


def _most_branches(recipe: Mapping[str, Any]) -> int:
    """Only tasks, and releases that were declared disjoint, cover separate records."""
    settings = recipe["settings"]
    if recipe["method"] == "combine":
        return (sum if settings["disjoint"] else max)(map(_most_branches, settings["parts"]))
    return len(settings["tasks"]) if recipe["method"] == "continual" else 1


def _least_stages(recipe: Mapping[str, Any]) -> int:
    """How many stages must have Gaussian events. Text from a model that is left as it is needs none."""
    settings = recipe["settings"]
    if recipe["method"] == "combine":
        return (max if settings["disjoint"] else sum)(map(_least_stages, settings["parts"]))
    return int(
        (recipe["method"], settings.get("rounds", settings.get("epochs"))) not in (("evolve", 0), ("finetune", 0))
    )


def _ledger_faults(manifest: Manifest, recipe: Mapping[str, Any]) -> Iterator[str]:
    stages = manifest.statement.stages
    spent = [[e for branch in stage.branches for e in branch if e.count and e.sample_rate] for stage in stages]
    if sum(any(event.mechanism == "gaussian" for event in events) for events in spent) < _least_stages(recipe):
        yield f"The ledger lists no event for the method in {RECIPE}, so nothing supports the claim."
    if recipe["settings"].get("terms") and not any(event.most_keys for events in spent for event in events):
        yield f"{RECIPE} lists terms from the records, and the ledger has no histogram with a threshold for them."
    for number, stage in enumerate(stages, 1):
        if len(stage.branches) > _most_branches(recipe):
            yield f"Stage {number} has {len(stage.branches)} branches, more than the method in {RECIPE} can have."


def _readme_faults(manifest: Manifest) -> Iterator[str]:
    text = (manifest.folder / README).read_text(encoding="utf-8")
    sections = f"\n{text}".split("\n## ")[1:]
    stated = [part.removeprefix(_GUARANTEE).rstrip("\n") for part in sections if part.startswith(_GUARANTEE)]
    if stated != ["\n\n".join(manifest.statement.in_words())]:
        yield f"The guarantee in {README} is not the one that {MANIFEST} states, so one of them was changed."


def _models_in(recipe: Mapping[str, Any], writer_is_listed: bool) -> set[str]:
    """The models that a recipe names, as a statement lists them."""
    settings = recipe["settings"]
    models = set()
    for own in (settings, *settings.get("tasks", ())):
        encoders = own.get("encoders", ())
        models |= {f"{encoder['name']}@{encoder['revision'] or encoder['fingerprint']}" for encoder in encoders}
    for part in settings.get("parts", ()):
        models |= _models_in(part, writer_is_listed)
    if recipe["method"] == "keywords" and not writer_is_listed:
        return models
    for name, revision in (("model", "revision"), ("encoder", "encoder_revision")):
        if name in settings:
            models.add(settings[name] + (f"@{settings[revision]}" if settings.get(revision) else ""))
    return models


def _agreement_faults(manifest: Manifest, recipe: Mapping[str, Any]) -> Iterator[str]:
    public = manifest.statement.public
    stated = {model for own in assumptions(public) for model in own.get("models", ())}
    # In format 1, `synthesise` could change a writer and leave the statement as it was.
    if unstated := _models_in(recipe, writer_is_listed=manifest.format > 1) - stated:
        yield f"{RECIPE} names the model {min(unstated)[:200]}, which {MANIFEST} does not list."
    classes = public["classes"]
    if len(set(classes)) < len(classes):
        yield f"{MANIFEST} lists a class twice."
    in_recipe = [recipe.get("classes", classes)]
    if "labels" in recipe:
        in_recipe.append(list(Labelling(recipe["labels"]).classes))
    in_tasks = [name for task in recipe["settings"].get("tasks", ()) for name in task["classes"]]
    if any(names != classes for names in in_recipe) or sorted(in_tasks or classes) != sorted(classes):
        yield f"The classes in {RECIPE} are not those in {MANIFEST}."


@contextmanager
def _noting(name: str, faults: list[str]) -> Iterator[None]:
    """Add any error in the block to `faults`. The formats' libraries raise errors of many types for a damaged file."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
        faults.append(f"{name} is damaged: {cause[:300]}.")


def _content_faults(manifest: Manifest, recipe: Mapping[str, Any]) -> list[str]:
    faults: list[str] = []
    with _noting(README, faults):
        faults += _readme_faults(manifest)
    if recipe["method"] == "publish":
        with _noting(WEIGHTS, faults):
            arrays.check_weights(manifest.folder / WEIGHTS)
        return faults
    with _noting(SAMPLES, faults):
        arrays.check_samples(manifest.folder / SAMPLES, recipe, manifest.statement.public)
    if STATISTICS in manifest.files:
        with _noting(STATISTICS, faults):
            arrays.check_statistics(manifest.folder / STATISTICS)
    return faults


def _own_faults(manifest: Manifest) -> tuple[list[str], dict[str, Any] | None]:
    """The failed checks of the files that the release lists and of its claim, and its recipe if that is sound."""
    by_file = {name: manifest.fault(name) for name in [*manifest.files, RECIPE]}
    found = [fault for fault in by_file.values() if fault]
    recipe = None
    if not by_file[RECIPE]:
        with _noting(RECIPE, found):
            content = read_json(manifest.folder / RECIPE)
            schema.check_recipe(content)
            recipe = content
    if recipe is not None:
        found += [manifest.fault(name) or "" for name in _needed(recipe) if name not in manifest.files]
        intact = not found
        found += [*_ledger_faults(manifest, recipe), *_agreement_faults(manifest, recipe)]
        if intact:
            found += _content_faults(manifest, recipe)
    return manifest.statement.faults() + found, recipe


def checked(path: StrPath) -> tuple[Manifest, dict[str, Any]]:
    """The manifest and the recipe of a sound release. Files that it does not list are never read, so they only warn."""
    manifest = Manifest.read(path)
    found, recipe = _own_faults(manifest)
    if found or recipe is None:
        raise InputError(f"The release {path} fails verification. {' '.join(found)} {GET_ANOTHER}")
    if unlisted_files := manifest.unlisted_files():
        _log.warning(f"{path} also holds {listed(unlisted_files, 10)}, which its guarantee does not cover.")
    return manifest, recipe


def verify(release: StrPath, fingerprint: str | None = None) -> dict[str, Any]:
    """What `privateset verify --json` prints: recompute ε, and check the files and any `fingerprint` that is expected.

    A failed check does not raise. `verified` is then false, and `faults` says why. `questions` are for the maker of a
    release from an earlier version.

    Raises:
        InputError: The path is not a release, or `fingerprint` is not one.
    """
    expected = None if fingerprint is None else "".join(str(fingerprint).lower().split()).removeprefix("sha256:")
    if expected is not None and not re.fullmatch("[0-9a-f]{64}", expected):
        raise InputError(f"--fingerprint must be all 64 hexadecimal digits that verify prints, not {fingerprint!r}.")
    manifest = Manifest.read(release)
    statement, own = manifest.statement, fingerprint_of(manifest.folder)
    found, recipe = _own_faults(manifest)
    # A release is sent whole, so a file that it does not list is a fault too.
    found += [manifest.fault(name) or "" for name in manifest.unlisted_files()]
    if expected not in (None, own):
        found.append(f"Its fingerprint is {own}, and not {expected}: it is another release, or was changed.")
    if (left := manifest.folder.with_name(manifest.folder.name + UNFINISHED)).exists():
        _log.warning(
            f"{left} is not part of the release. Its run is going, or was stopped: --resume finishes and clears it."
        )
    epsilon, delta = total(statement.stages) if statement.private else (math.inf, statement.delta)
    claim = {"epsilon": epsilon_to_json(epsilon), "delta": delta, "unit": statement.unit}
    questions = questions_for_maker(recipe, statement) if recipe else []
    return {"verified": not found, **claim, "fingerprint": own, "faults": found, "questions": questions}
