"""Whether a release says no more than is true. `verify` reports it, and whatever reads a release asks first."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from privateset.privacy.ledger import epsilon_to_json, total
from privateset.releases.release import (
    GET_ANOTHER,
    MANIFEST,
    README,
    RECIPE,
    SAMPLES,
    SEVERAL,
    STATISTICS,
    TABLE,
    UNFINISHED,
    WEIGHTS,
    Manifest,
    fingerprint_of,
    kind_of,
)
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import StrPath, read_json
from privateset.system.labelling import TEXT, Labelling

_log = logging.getLogger("privateset")


def _needed(recipe: Mapping[str, Any]) -> list[str]:
    if recipe["method"] == "publish":
        return [WEIGHTS, README]
    return [SAMPLES, README, *[TABLE] * (kind_of(recipe) == TEXT)]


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
    stated = re.findall(r"^## The guarantee\n\n(.*?)\n*(?=^## |\Z)", text, re.S | re.M)
    if stated != ["\n\n".join(manifest.statement.in_words())]:
        yield f"The guarantee in {README} is not the one that {MANIFEST} states, so one of them was changed."


def _samples_fault(arrays: Mapping[str, Any], recipe: Mapping[str, Any], classes: object) -> str | None:
    y, names = arrays["y"], arrays["classes"].tolist()
    if kind_of(recipe) == TEXT:
        x = arrays["embeddings"] if "embeddings" in arrays else np.zeros((len(arrays["texts"]), 0, 0))
        fits = x.ndim == 3 and len(arrays["texts"]) == len(x) and list(Labelling(recipe["labels"]).classes) == names
    else:
        x = arrays["x"]
        fits = x.ndim == 4 and "texts" not in arrays
    shape, most = ((len(x), len(names)), 1) if recipe.get(SEVERAL) else ((len(x),), len(names) - 1)
    if not (fits and names == classes and y.shape == shape and len(y) and 0 <= y.min() <= y.max() <= most):
        return "its samples, labels and classes do not fit together"
    return None if np.isfinite(x).all() else "a sample holds NaN or an infinite value"


def _content_faults(manifest: Manifest, recipe: Mapping[str, Any]) -> Iterator[str]:
    classes = manifest.statement.public["classes"]
    if recipe["method"] == "publish":
        if not all(np.isfinite(weight).all() for weight in load_file(manifest.folder / WEIGHTS).values()):
            yield f"{WEIGHTS} is damaged: a weight is NaN or infinite."
        if recipe["classes"] != classes:
            yield f"The classes in {RECIPE} are not those in {MANIFEST}."
        return
    with np.load(manifest.folder / SAMPLES, allow_pickle=False) as arrays:
        if fault := _samples_fault(arrays, recipe, classes):
            yield f"{SAMPLES} is damaged: {fault}."
    if STATISTICS in manifest.files:
        with np.load(manifest.folder / STATISTICS, allow_pickle=False) as arrays:
            if not all(np.isfinite(arrays[name]).all() for name in arrays if name != "warning"):
                yield f"{STATISTICS} is damaged: a value is NaN or infinite."


def _own_faults(manifest: Manifest) -> list[str]:
    """Every failed check of the files that the release lists, and of its claim."""
    found = [fault for name in dict.fromkeys([*manifest.files, RECIPE]) if (fault := manifest.fault(name))]
    try:
        if not manifest.fault(RECIPE):
            recipe = read_json(manifest.folder / RECIPE)
            found += [manifest.fault(name) or "" for name in _needed(recipe) if name not in manifest.files]
            intact = not found
            found += _ledger_faults(manifest, recipe)
            if intact:
                found += [*_readme_faults(manifest), *_content_faults(manifest, recipe)]
    except Exception as error:  # The formats' libraries raise errors of many types for a damaged file.
        if is_out_of_memory(error):
            raise
        found.append(f"Its files are damaged, or do not fit together: {reason(error)}.")
    return manifest.statement.faults() + found


def faults(manifest: Manifest) -> list[str]:
    """Every failed check. A release is sent whole, so a file that it does not list is one too."""
    return _own_faults(manifest) + [manifest.fault(name) or "" for name in manifest.strangers()]


def checked(path: StrPath) -> tuple[Manifest, dict[str, Any]]:
    """The manifest and the recipe of a sound release. Files that it does not list are never read, so they only warn."""
    manifest = Manifest.read(path)
    if found := _own_faults(manifest):
        raise InputError(f"The release {path} fails verification. {' '.join(found)} {GET_ANOTHER}")
    if strangers := manifest.strangers():
        _log.warning(f"{path} also holds {', '.join(strangers)}, which its guarantee does not cover.")
    return manifest, read_json(manifest.folder / RECIPE)


def verify(release: StrPath, fingerprint: str | None = None) -> dict[str, Any]:
    """What `privateset verify --json` prints: recompute ε, and check the files and any `fingerprint` that is expected.

    A failed check does not raise. `verified` is then false, and `faults` says why.

    Raises:
        InputError: The path is not a release, or `fingerprint` is not one.
    """
    expected = None if fingerprint is None else "".join(str(fingerprint).lower().split()).removeprefix("sha256:")
    if expected is not None and not re.fullmatch("[0-9a-f]{64}", expected):
        raise InputError(f"--fingerprint must be all 64 hexadecimal digits that verify prints, not {fingerprint!r}.")
    manifest = Manifest.read(release)
    statement, found, own = manifest.statement, faults(manifest), fingerprint_of(manifest.folder)
    if expected not in (None, own):
        found.append(f"Its fingerprint is {own}, and not {expected}: it is another release, or was changed.")
    if (left := manifest.folder.with_name(manifest.folder.name + UNFINISHED)).exists():
        _log.warning(
            f"{left} is not part of the release. Its run is going, or was stopped: --resume finishes and clears it."
        )
    epsilon, delta = total(statement.stages) if statement.private else (math.inf, statement.delta)
    claim = {"epsilon": epsilon_to_json(epsilon), "delta": delta, "unit": statement.unit}
    return {"verified": not found, **claim, "fingerprint": own, "faults": found}
