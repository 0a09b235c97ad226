"""A release and its folder: the manifest that lists the files, writing the folder, and where it may be written."""

import copy
import hashlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from privateset.migrations import releases as migrations
from privateset.privacy.stages import epsilon_from_json
from privateset.privacy.statement import NOT_PRIVATE, Statement
from privateset.releases import schema
from privateset.system.errors import InputError, listed, reason
from privateset.system.files import (
    StrPath,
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

FORMAT = 3

MANIFEST = "privacy.json"
RECIPE = "recipe.json"
README = "README.md"
SAMPLES = "coreset.npz"
TABLE = "coreset.csv"
PREVIEW = "preview.png"
WEIGHTS = "model.safetensors"
STATISTICS = "statistics.npz"
TEACHER = "teacher.safetensors"
# The manifest is written last, so these are what a half-written release can hold.
_CONTENT_FILES = (RECIPE, README, SAMPLES, TABLE, PREVIEW, WEIGHTS, STATISTICS, TEACHER, schema.PICTURES)
# What a run's folder has after the release's name, until the release is written.
UNFINISHED = ".unfinished"

# These are keys of `recipe.json`, for the jobs that write them. `schema.Recipe` explains them.
MULTI_LABEL = "multi_label"
READ_BY = "read_by"

GET_ANOTHER = "Get a fresh copy of the release."


class Release(ABC):
    """Samples or a model, with the privacy statement that covers them.

    Attributes:
        statement: The privacy claim.
        recipe: The content of `recipe.json`, as a plain dict. `spec` is its typed form.
        on_written: Is given the fingerprint when the release is written, for the ledger that paid for it.
    """

    def __init__(self, statement: Statement, recipe: Mapping[str, Any]) -> None:
        self.statement = statement
        self.recipe = dict(recipe)
        self.on_written: Callable[[str], None] | None = None
        self._spec: schema.Recipe | None = None
        self._recipe_of_spec: dict[str, Any] = {}

    @property
    def spec(self) -> schema.Recipe:
        """The recipe, typed. It is parsed again only if `recipe` has been changed."""
        if self._spec is not None and self.recipe == self._recipe_of_spec:
            return self._spec
        try:
            spec = schema.parse_recipe_in_memory(self.recipe)
        except ValueError as error:
            raise InputError(f"The release's recipe would fail verification: {reason(error)}.") from None
        self.keep_spec(spec)
        return spec

    def keep_spec(self, spec: schema.Recipe) -> None:
        """Take `spec` as the parsed form of the present `recipe`."""
        self._spec = spec
        self._recipe_of_spec = copy.deepcopy(self.recipe)

    @property
    def epsilon(self) -> float:
        """The guarantee's ε, which is infinite for a control that is not private."""
        return self.statement.epsilon

    @property
    def delta(self) -> float:
        """The guarantee's δ."""
        return self.statement.delta

    @property
    def guarantee(self) -> str:
        """The guarantee in plain words."""
        return "\n\n".join(self.statement.in_words())

    @property
    def modality(self) -> Modality:
        return self.spec.modality

    @property
    def multi_label(self) -> bool:
        """Whether a record or a sample may have several labels."""
        return self.spec.multi_label

    @property
    def warnings(self) -> list[str]:
        """What the run found against itself, from the noisy size."""
        return list(self.spec.warnings)

    def save(self, out: StrPath, *, overwrite: bool = False) -> None:
        """Write the release folder `out`. It appears complete or not at all."""
        folder = resolve(out)
        recover(folder)
        check_destination(folder, overwrite)
        check_outside_releases(folder, "--out")
        with writing(folder):
            write_release(self, folder)

    @abstractmethod
    def write_contents(self, folder: Path, warning: Mapping[str, str]) -> None:
        """Write the samples or the weights. Each file that has room for the entries of `warning` must hold them."""

    def readme_header(self) -> str:
        """What stands before the README's title, for programs to read."""
        return ""

    @abstractmethod
    def readme_opening(self) -> str:
        """The start of the README, in Markdown: what the release is, and its guarantee."""

    @abstractmethod
    def readme_instructions(self) -> str:
        """The rest of the README, in Markdown: how to use the release. It holds no text of the user's."""


# Writing a release


def write_release(released: Release, out: Path, scratch: Path | None = None) -> None:
    """Write the release's folder, replacing whatever is at `out`. The draft is made in `scratch`, if that is given."""
    warning = {} if released.statement.private else {"warning": NOT_PRIVATE}
    readme = f"{released.readme_header()}{released.readme_opening()}\n{released.readme_instructions()}"
    staging = staged(out, scratch, MANIFEST) if scratch else staged_output(out, MANIFEST)
    with staging as draft:
        draft.mkdir()
        released.write_contents(draft, warning)
        (draft / README).write_text(readme, encoding="utf-8")
        (draft / RECIPE).write_text(to_json(warning | released.recipe), encoding="utf-8")
        seal(draft, released.statement)
    if released.on_written:
        released.on_written(fingerprint_of(out))


def seal(folder: Path, statement: Statement) -> None:
    """Write the manifest, with the hashes of the files that are in `folder`."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {path.relative_to(folder).as_posix(): _sha256(path) for path in files}
    content = {"format": FORMAT, **statement.to_json(), "files": hashes}
    (folder / MANIFEST).write_text(to_json(content), encoding="utf-8")


def fingerprint_of(folder: Path) -> str:
    """The hash of a release's manifest. That holds every other file's hash, so this one names the whole release."""
    return _sha256(folder / MANIFEST)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Reading the manifest


def is_release(folder: Path) -> bool:
    # `Path.is_file` would raise for a name that is too long or a folder that may not be read.
    return all(os.path.isfile(folder / name) for name in (MANIFEST, RECIPE))  # noqa: PTH113


@dataclass(frozen=True)
class Manifest:
    """A release's `privacy.json`, which has passed the schema. Its claim and its hashes are not checked yet.

    Attributes:
        folder: The release's folder.
        statement: The privacy claim.
        public: The statement's `public`, typed.
        files: The SHA-256 of each other file, by its path in the folder.
        format: The number of the format that the release was written in.
    """

    folder: Path
    statement: Statement
    public: schema.Assumptions
    files: dict[str, str]
    format: int

    @classmethod
    def read(cls, release: StrPath) -> "Manifest":
        """Raises `InputError` if the folder has no manifest, or one that is damaged or of a newer format."""
        folder = resolve(release)
        path = folder / MANIFEST
        if not path.is_file():
            cause = f"is not a release: it has no {MANIFEST}" if folder.exists() else "does not exist"
            raise InputError(f"{release} {cause}. Give the folder that `privateset distill --out` wrote.")
        if fault := _why_unsafe_to_open(path):
            raise InputError(f"{release} is damaged: {fault} {GET_ANOTHER}")

        with versioned_json(path, FORMAT, GET_ANOTHER) as content:
            schema.check_json_limits(content)
            stored = schema.parse_manifest(migrations.upgrade_manifest(content))
            statement = Statement(
                epsilon=epsilon_from_json(stored.epsilon),
                delta=stored.delta,
                unit=stored.unit,
                stages=tuple(stage.to_stage() for stage in stored.stages),
                public=content["public"],  # A statement carries along the assumptions that no command reads.
                wording=stored.wording,
            )
        return cls(folder, statement, stored.public, stored.files, stored.format)

    def fault(self, name: str) -> str | None:
        """What is wrong with the file `name` in the release's folder, if anything."""
        if name not in self.files:
            return unlisted_fault(name)
        path = self.folder / name
        try:
            for parent in PurePosixPath(name).parents[:-1]:
                if (self.folder / parent).is_symlink():
                    return f"{parent} is a link, and not a plain folder."
            if fault := _why_unsafe_to_open(path):
                return fault
            if _sha256(path) != self.files[name]:
                return f"{name} is damaged or was changed: its hash differs from the one in {MANIFEST}."
        except OSError as error:
            return f"{name} is missing or unreadable: {reason(error)}."
        return None

    def unlisted_files(self) -> list[str]:
        """The names in the folder that are not part of the release."""
        return _names_other_than(self.folder, {MANIFEST, *self.files})


def unlisted_fault(name: str) -> str:
    return f"{name} is not listed in {MANIFEST}, so the guarantee does not cover it."


def _why_unsafe_to_open(path: Path) -> str | None:
    """Why a release's file must not be opened, if it must not. A pipe would wait, and a link may lead anywhere."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        return f"{path.name} is a link, a folder or a device, and not a plain file."
    limit = schema.MAX_TEXT_FILE_BYTES if path.name in (MANIFEST, RECIPE, README) else schema.MAX_FILE_BYTES
    if status.st_size > limit:
        return f"{path.name} is larger than the limit of {in_bytes(limit)}."
    return None


def _names_other_than(folder: Path, expected: Collection[str]) -> list[str]:
    """The paths in `folder`, apart from the `expected` ones and what an operating system keeps about those."""
    expected_inside: dict[str, list[str]] = {}
    for expected_path in expected:
        name, _, rest = expected_path.partition("/")
        inner_paths = expected_inside.setdefault(name, [])
        if rest:
            inner_paths.append(rest)

    others = []
    for path in folder.iterdir():
        if path.name not in expected_inside:
            if not is_systems(path, expected_inside):
                others.append(path.name)
        elif expected_inside[path.name] and path.is_dir() and not path.is_symlink():
            others += [f"{path.name}/{name}" for name in _names_other_than(path, expected_inside[path.name])]
    return sorted(others)


# Where output may be written


def check_destination(out: Path, overwrite: bool, half_written: bool = False) -> None:
    """Refuse to replace anything unasked, and to replace anything but an empty folder or a release on its own.

    Args:
        out: Where a release is to be written.
        overwrite: Whether the user asked to replace what is there.
        half_written: Whether a stopped run may have left some files of its release there.
    """
    if not out.exists():
        return
    leftovers = _CONTENT_FILES if half_written else ()
    is_empty = out.is_dir() and not _users_files(out, leftovers)
    # A mount point must exist before the run, so an empty one needs no --overwrite.
    is_empty_mount_point = is_empty and is_fixed(out)
    if not (overwrite or half_written or is_empty_mount_point):
        raise InputError(f"{out} already exists. Choose another --out, or pass --overwrite to replace a release.")
    if is_empty:
        return
    if not (out / MANIFEST).is_file():
        raise InputError(f"{out} is not a release, and --overwrite replaces nothing else. Choose another --out.")
    unlisted = _users_files(out, {MANIFEST, *Manifest.read(out).files})
    if unlisted:
        raise InputError(
            f"--overwrite would delete {listed(unlisted)} in {out}, which the release does not list. "
            "Move that away, or choose another --out."
        )


def _users_files(folder: Path, release_files: Collection[str]) -> list[str]:
    """The names in `folder` that are neither a release's files nor our own unfinished work."""
    names = _names_other_than(folder, release_files)
    return [name for name in names if name != UNFINISHED and not is_draft(name)]


def check_outside_releases(path: Path, flag: str) -> None:
    """Refuse a path inside a release. A release is sent whole, so nothing else may be written into one."""
    for folder in path.parents:
        if is_release(folder):
            raise InputError(f"{flag} {path} is inside the release {folder}, which is sent whole. Choose another path.")
