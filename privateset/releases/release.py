"""The release folder and its manifest, `privacy.json`: writing them, reading them, and checking the files."""

import hashlib
import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from privateset.privacy.statement import NOT_PRIVATE, Statement
from privateset.releases import schema
from privateset.system.errors import InputError, reason
from privateset.system.files import (
    StrPath,
    check_writable,
    is_draft,
    is_fixed,
    is_systems,
    resolve,
    staged,
    to_json,
    versioned_json,
    writing,
)
from privateset.system.labelling import Modality
from privateset.system.memory import in_bytes
from privateset.system.workspaces import recover, staged_output

FORMAT = 2
MANIFEST, RECIPE, README = "privacy.json", "recipe.json", "README.md"
SAMPLES, TABLE, PREVIEW, WEIGHTS = "coreset.npz", "coreset.csv", "preview.png", "model.safetensors"
STATISTICS = "statistics.npz"
# The key in a recipe that says that a record or a sample may have several labels.
MULTI_LABEL = "multi_label"
# The key in a recipe of the version that read the records, if a later one wrote the release.
READ_BY = "read_by"
UNFINISHED = ".unfinished"
GET_ANOTHER = "Get a fresh copy of the release."


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_fault(path: Path) -> str | None:
    """Why a release's file must not be opened, if it must not. A pipe would wait, and a link may lead anywhere."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        return f"{path.name} is a link, a folder or a device, and not a plain file."
    limit = schema.MAX_TEXT_FILE_BYTES if path.name in (MANIFEST, RECIPE, README) else schema.MAX_FILE_BYTES
    if status.st_size > limit:
        return f"{path.name} is larger than the limit of {in_bytes(limit)}."
    return None


def fingerprint_of(folder: Path) -> str:
    """The manifest holds every other file's hash, so its own names the whole release."""
    return _sha256(folder / MANIFEST)


def is_release(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in (MANIFEST, RECIPE))  # noqa: PTH113 (never raises)


def seal(folder: Path, statement: Statement) -> None:
    """Write the manifest for the files that are in `folder`."""
    files = {path.name: _sha256(path) for path in sorted(folder.iterdir())}
    (folder / MANIFEST).write_text(to_json({"format": FORMAT, **statement.to_json(), "files": files}), encoding="utf-8")


def modality_of(recipe: Mapping[str, Any]) -> Modality:
    """No format has a field for it, and only a release of text has `labels`."""
    return Modality.TEXT if "labels" in recipe else Modality.IMAGE


class Release(ABC):
    """Samples or a model, with the privacy statement that covers them."""

    def __init__(self, statement: Statement, recipe: Mapping[str, Any]) -> None:
        self.statement, self.recipe, self.modality = statement, dict(recipe), modality_of(recipe)
        # Told the fingerprint when the release is written, for the ledger that paid for it.
        self.on_written: Callable[[str], None] | None = None

    @cached_property
    def spec(self) -> schema.Recipe:
        """The recipe, typed."""
        return schema.Recipe.model_validate(json.loads(to_json(self.recipe)))

    @property
    def epsilon(self) -> float:
        """The guarantee's ε; infinite for the non-private control."""
        return self.statement.epsilon

    @property
    def delta(self) -> float:
        return self.statement.delta

    @property
    def guarantee(self) -> str:
        """The guarantee in plain words."""
        return "\n\n".join(self.statement.in_words())

    @property
    def multi_label(self) -> bool:
        return bool(self.recipe.get(MULTI_LABEL))

    @property
    def warnings(self) -> list[str]:
        """What the run found against itself, from the noisy size."""
        return list(self.recipe.get("warnings", ()))

    def save(self, out: StrPath, *, overwrite: bool = False) -> None:
        """Write the release folder `out`. It appears complete or not at all."""
        folder = resolve(out)
        recover(folder)
        check_destination(folder, overwrite)
        check_outside_releases(folder, "--out")
        with writing(folder):
            write_release(self, folder)

    @abstractmethod
    def _fill(self, folder: Path, warning: Mapping[str, Any]) -> None:
        """Write the files of this kind of release. Each that can hold `warning` must."""

    @abstractmethod
    def _readme(self) -> tuple[str, str]:
        """In Markdown: what it is with its guarantee, and how to use it."""


def write_release(released: Release, out: Path, scratch: Path | None = None) -> None:
    """Write the folder, replacing whatever is at `out`."""
    warning = {} if released.statement.private else {"warning": NOT_PRIVATE}
    with staged(out, scratch, MANIFEST) if scratch else staged_output(out, MANIFEST) as folder:
        folder.mkdir()
        released._fill(folder, warning)
        (folder / README).write_text("\n".join(released._readme()), encoding="utf-8")
        (folder / RECIPE).write_text(to_json(warning | released.recipe), encoding="utf-8")
        seal(folder, released.statement)
    if released.on_written:
        released.on_written(fingerprint_of(out))


@dataclass(frozen=True)
class Manifest:
    folder: Path
    statement: Statement
    files: dict[str, str]
    format: int

    @classmethod
    def read(cls, release: StrPath) -> "Manifest":
        folder = resolve(release)
        if not (folder / MANIFEST).is_file():
            cause = f"is not a release: it has no {MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{release} {cause}. Give the folder that `privateset distill --out` wrote.")
        if fault := file_fault(folder / MANIFEST):
            raise InputError(f"{release} is damaged: {fault} {GET_ANOTHER}")
        with versioned_json(folder / MANIFEST, FORMAT, GET_ANOTHER) as value:
            schema.check_manifest(value)
            return cls(folder, Statement.from_json(value), value["files"], value["format"])

    def fault(self, name: str) -> str | None:
        """What is wrong with one file of the release, if anything."""
        if name not in self.files:
            return f"{name} is not listed in {MANIFEST}, so the guarantee does not cover it."
        try:
            if fault := file_fault(self.folder / name):
                return fault
            if _sha256(self.folder / name) != self.files[name]:
                return f"{name} is damaged or was changed: its hash differs from the one in {MANIFEST}."
        except OSError as error:
            return f"{name} is missing or unreadable: {reason(error)}."
        return None

    def unlisted_files(self) -> list[str]:
        """What is in the folder without being part of the release."""
        return _others(self.folder, {MANIFEST, *self.files})


def _others(folder: Path, own: Collection[str]) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.name not in own and not is_systems(path, own))


def check_destination(out: Path, overwrite: bool, half_written: bool = False) -> None:
    """Refuse to replace anything unasked, and to replace anything but an empty folder or a release on its own.

    `half_written` says that a stopped run may have left some of its release there.
    """
    if not out.exists():
        return

    def others(*own: str) -> list[str]:
        return [name for name in _others(out, own) if name != UNFINISHED and not is_draft(name)]

    empty = out.is_dir() and not others(*(RECIPE, README, SAMPLES, TABLE, PREVIEW, WEIGHTS, STATISTICS) * half_written)
    if not (overwrite or half_written or (empty and is_fixed(out))):
        raise InputError(f"{out} already exists. Choose another --out, or pass --overwrite to replace a release.")
    if not empty and not (out / MANIFEST).is_file():
        raise InputError(f"{out} is not a release, and --overwrite replaces nothing else. Choose another --out.")
    if not empty and (unlisted_files := others(MANIFEST, *Manifest.read(out).files)):
        raise InputError(
            f"--overwrite would delete {', '.join(unlisted_files)} in {out}, which the release does not list. "
            "Move that away, or choose another --out."
        )


def check_outside_releases(path: Path, flag: str) -> None:
    """A release is sent whole, so nothing else may be written into one."""
    for folder in path.parents:
        if is_release(folder):
            raise InputError(f"{flag} {path} is inside the release {folder}, which is sent whole. Choose another path.")


def new_picture(path: StrPath | None, flag: str) -> Path | None:
    """Where a picture can be written without replacing a file or joining a release."""
    if path is None:
        return None
    picture = resolve(path)
    check_outside_releases(picture, flag)
    if picture.suffix.lower() != ".png" or picture.exists():
        raise InputError(f"{flag} {path} must be a new file ending in .png. Choose another name.")
    check_writable(picture)
    return picture


def free_picture(release: Path, kind: str) -> Path | None:
    """A new picture's path beside the release, if that folder can be written."""
    names = (release.with_name(f"{release.name}.{kind}{f'-{n}' * (n > 1)}.png") for n in count(1))
    return next(name for name in names if not name.exists()) if os.access(release.parent, os.W_OK) else None
