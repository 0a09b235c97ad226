"""The release folder's manifest, `privacy.json`: writing it, reading it, and checking the files against it."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from privateset.errors import InputError, reason
from privateset.files import StrPath, is_clutter, resolve, to_json, versioned_json
from privateset.privacy.statement import Statement

FORMAT = 1
MANIFEST = "privacy.json"
UNFINISHED = ".unfinished"
GET_ANOTHER = "Get a fresh copy of the release."


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_release(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in (MANIFEST, "recipe.json"))  # noqa: PTH113 (never raises)


def seal(folder: Path, statement: Statement) -> None:
    """Write the manifest for the files that are in `folder`."""
    files = {path.name: _sha256(path) for path in sorted(folder.iterdir())}
    (folder / MANIFEST).write_text(to_json({"format": FORMAT, **statement.to_json(), "files": files}), encoding="utf-8")


@dataclass(frozen=True)
class Manifest:
    folder: Path
    statement: Statement
    files: dict[str, str]

    @classmethod
    def read(cls, release: StrPath) -> "Manifest":
        folder = resolve(release)
        if not (folder / MANIFEST).is_file():
            cause = f"is not a release: it has no {MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{release} {cause}. Give the folder that `privateset distill --out` wrote.")
        with versioned_json(folder / MANIFEST, FORMAT, GET_ANOTHER) as value:
            files = dict(value["files"])
            if not files or any(Path(name).name != name for name in files):
                raise ValueError("its files are not plain names")
            return cls(folder, Statement.from_json(value), files)

    def fault(self, name: str) -> str | None:
        """What is wrong with one file of the release, if anything."""
        if name not in self.files:
            return f"{name} is not listed in {MANIFEST}, so the guarantee does not cover it."
        try:
            if _sha256(self.folder / name) != self.files[name]:
                return f"{name} is damaged or was changed: its hash differs from the one in {MANIFEST}."
        except OSError as error:
            return f"{name} is missing or unreadable: {reason(error)}."
        return None

    def strangers(self) -> list[str]:
        """What is in the folder without being part of the release."""
        names = {path.name for path in self.folder.iterdir() if not is_clutter(path.name)}
        return sorted(names - {MANIFEST, *self.files})

    def faults(self) -> list[str]:
        """Every failed check, of the files and of the accounting."""
        found = [self.fault(name) for name in [*self.files, *self.strangers()]]
        return [fault for fault in found if fault] + self.statement.faults()


def check_destination(out: Path, overwrite: bool) -> None:
    """Refuse to replace anything unasked, and to replace anything but an empty folder or a release on its own."""
    if not out.exists():
        return
    if not overwrite:
        raise InputError(f"{out} already exists. Choose another --out, or pass --overwrite to replace a release.")
    if out.is_dir() and not any(out.iterdir()):
        return
    if not (out / MANIFEST).is_file():
        raise InputError(f"{out} is not a release, and --overwrite replaces nothing else. Choose another --out.")
    if strangers := Manifest.read(out).strangers():
        raise InputError(
            f"--overwrite would delete {', '.join(strangers)} in {out}, which the release does not list. "
            "Move that away, or choose another --out."
        )


def check_outside_releases(path: Path, flag: str) -> None:
    """A release is sent whole, so nothing else may be written into one."""
    for folder in path.parents:
        if is_release(folder):
            raise InputError(f"{flag} {path} is inside the release {folder}, which is sent whole. Choose another path.")
