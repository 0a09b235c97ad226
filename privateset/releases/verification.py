"""Whether a release says no more than is true. `verify` reports it, and whatever loads a release asks first."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from privateset.migrations import releases as migrations
from privateset.privacy.stages import epsilon_to_json, total
from privateset.releases import agreement, arrays, schema
from privateset.releases.history import questions_for_maker
from privateset.releases.release import (
    GET_ANOTHER,
    README,
    RECIPE,
    SAMPLES,
    STATISTICS,
    TABLE,
    TEACHER,
    UNFINISHED,
    WEIGHTS,
    Manifest,
    fingerprint_of,
    unlisted_fault,
)
from privateset.system.errors import InputError, is_out_of_memory, listed, reason
from privateset.system.files import StrPath, read_json

_log = logging.getLogger("privateset")

# A library's message may quote a stranger's text, and is cut to this length.
_MAX_CAUSE_SHOWN = 300
_MAX_FILES_SHOWN = 10


@dataclass(frozen=True)
class StoredRelease:
    """A release's folder, with both its JSON files parsed.

    Attributes:
        manifest: Its `privacy.json`.
        recipe: The content of its `recipe.json`, in today's form.
        spec: That content, typed.
    """

    manifest: Manifest
    recipe: dict[str, Any]
    spec: schema.Recipe


def read_verified(path: StrPath) -> StoredRelease:
    """Read a release that passes every check. Files that it does not list are never read, so they only get a warning.

    Raises:
        InputError: The path is not a release, or the release fails a check.
    """
    manifest = Manifest.read(path)
    stored, faults = _examine(manifest)
    if faults or stored is None:
        raise InputError(f"The release {path} fails verification. {' '.join(faults)} {GET_ANOTHER}")
    if unlisted := manifest.unlisted_files():
        _log.warning(f"{path} also holds {listed(unlisted, _MAX_FILES_SHOWN)}, which its guarantee does not cover.")
    return _with_every_model_listed(stored)


def _with_every_model_listed(stored: StoredRelease) -> StoredRelease:
    """A release that is saved again has today's format, whose statement must list every model of its recipe."""
    manifest = stored.manifest
    unlisted = migrations.models_left_unlisted(manifest.format, stored.recipe) - set(manifest.public.models)
    if not unlisted:
        return stored
    public = {**manifest.statement.public, "models": [*manifest.public.models, *sorted(unlisted)]}
    return replace(stored, manifest=replace(manifest, statement=replace(manifest.statement, public=public)))


def verify(release: StrPath, fingerprint: str | None = None) -> dict[str, Any]:
    """Recompute a release's ε, and check its files and any `fingerprint` that is expected of it.

    Returns what `privateset verify --json` prints. A failed check does not raise: `verified` is then false, and
    `faults` says why. `questions` are for the maker of a release from an earlier version.

    Raises:
        InputError: The path is not a release, or `fingerprint` is not one.
    """
    expected_fingerprint = None if fingerprint is None else _parse_fingerprint(fingerprint)
    manifest = Manifest.read(release)
    statement = manifest.statement
    actual_fingerprint = fingerprint_of(manifest.folder)

    stored, faults = _examine(manifest)
    # A release is sent whole, so a file that it does not list is a fault too.
    faults += _first_few([unlisted_fault(name) for name in manifest.unlisted_files()])
    if expected_fingerprint not in (None, actual_fingerprint):
        faults.append(
            f"Its fingerprint is {actual_fingerprint}, and not {expected_fingerprint}: it is another release, or was "
            "changed."
        )
    _warn_of_unfinished_run(manifest)

    if statement.private:
        epsilon, delta = total(statement.stages)
    else:
        epsilon = math.inf
        delta = statement.delta
    return {
        "verified": not faults,
        "epsilon": epsilon_to_json(epsilon),
        "delta": delta,
        "unit": statement.unit,
        "fingerprint": actual_fingerprint,
        "faults": faults,
        "questions": questions_for_maker(stored.spec, statement) if stored else [],
    }


def _parse_fingerprint(fingerprint: str) -> str:
    """A fingerprint as it may be pasted: in either letter case, with spaces, or after "sha256:"."""
    digits = "".join(str(fingerprint).lower().split()).removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise InputError(f"--fingerprint must be all 64 hexadecimal digits that verify prints, not {fingerprint!r}.")
    return digits


def _warn_of_unfinished_run(manifest: Manifest) -> None:
    run_folder = manifest.folder.with_name(manifest.folder.name + UNFINISHED)
    if run_folder.exists():
        _log.warning(
            f"{run_folder} is not part of the release. Its run is going, or was stopped: --resume finishes and "
            "clears it."
        )


def _examine(manifest: Manifest) -> tuple[StoredRelease | None, list[str]]:
    """Check a release's claim and the files that it lists.

    Returns the release, unless its recipe cannot be parsed, and the faults. No file is parsed before its hash matches.
    """
    fault_by_file = {name: manifest.fault(name) for name in (*manifest.files, RECIPE)}
    faults = _first_few([fault for fault in fault_by_file.values() if fault])

    stored = None
    if not fault_by_file[RECIPE]:
        with _noting_damage(RECIPE, faults):
            stored = _read_recipe(manifest)

    if stored is not None:
        faults += [unlisted_fault(name) for name in _required_files(stored.spec) if name not in manifest.files]
        files_are_intact = not faults
        faults += _recipe_faults(stored)
        if files_are_intact:
            faults += _content_faults(stored)
    return stored, manifest.statement.faults() + faults


def _first_few(faults: list[str]) -> list[str]:
    """A lost folder of pictures would otherwise give thousands of faults."""
    distinct = list(dict.fromkeys(faults))
    if len(distinct) <= _MAX_FILES_SHOWN:
        return distinct
    return [*distinct[:_MAX_FILES_SHOWN], f"{len(distinct) - _MAX_FILES_SHOWN:,} more files have such faults."]


def _read_recipe(manifest: Manifest) -> StoredRelease:
    content = read_json(manifest.folder / RECIPE)
    schema.check_json_limits(content)
    if not isinstance(content, dict):
        raise ValueError("it is not a JSON object")
    recipe = migrations.upgrade_recipe(content, manifest.public.declared_units)
    return StoredRelease(manifest, recipe, schema.parse_recipe(recipe))


def _required_files(recipe: schema.Recipe) -> list[str]:
    if recipe.traits.releases_model:
        return [WEIGHTS, README]
    if recipe.is_text:
        return [SAMPLES, README, TABLE]
    return [SAMPLES, README]


def _recipe_faults(stored: StoredRelease) -> list[str]:
    """The ways in which the recipe disagrees with the manifest."""
    manifest = stored.manifest
    excused_models = migrations.models_left_unlisted(manifest.format, stored.recipe)
    return [
        *agreement.stage_faults(manifest.statement, stored.spec),
        *agreement.model_faults(manifest.public, stored.spec, excused_models),
        *agreement.class_faults(manifest.public, stored.spec),
    ]


def _content_faults(stored: StoredRelease) -> list[str]:
    """The faults inside the README and the files of arrays."""
    manifest = stored.manifest
    faults: list[str] = []
    with _noting_damage(README, faults):
        readme = (manifest.folder / README).read_text(encoding="utf-8")
        faults += agreement.readme_faults(manifest.statement, readme)

    if stored.spec.traits.releases_model:
        with _noting_damage(WEIGHTS, faults):
            arrays.check_weights(manifest.folder / WEIGHTS)
        return faults

    with _noting_damage(SAMPLES, faults):
        arrays.check_samples(manifest.folder / SAMPLES, stored.spec, manifest.public)
    if STATISTICS in manifest.files:
        with _noting_damage(STATISTICS, faults):
            arrays.check_statistics(manifest.folder / STATISTICS)
    if TEACHER in manifest.files:
        with _noting_damage(TEACHER, faults):
            arrays.check_weights(manifest.folder / TEACHER)
    return faults


@contextmanager
def _noting_damage(name: str, faults: list[str]) -> Iterator[None]:
    """Add any error in the block to `faults`, as damage to the file `name`.

    The libraries for zip, NumPy and safetensors files raise errors of many undocumented types for a damaged file.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else reason(error)
        faults.append(f"{name} is damaged: {cause[:_MAX_CAUSE_SHOWN]}.")
