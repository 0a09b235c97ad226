"""The folder `OUT.unfinished`, which lets a stopped run go on: its journal, its checkpoint and a lock."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from privateset.methods.method import Settings
from privateset.methods.state import State, Tensors, outside, prefixed, under
from privateset.migrations.runs import upgraded_checkpoint, upgraded_facts
from privateset.privacy.journal import Journal
from privateset.releases.release import UNFINISHED, Manifest, check_destination, check_outside_releases, is_release
from privateset.system.errors import InputError, StoppedError, is_out_of_memory, reason
from privateset.system.files import check_room, is_draft, is_fixed, staged, writing
from privateset.system.locations import location_hashes
from privateset.system.workspaces import recover

FORMAT = 1  # Of `checkpoint.npz`.
LOCK = "lock"


def check_unchanged(journal: Journal, settings: Settings) -> None:
    """Refuse to resume under other settings. Only those in the journal are compared, so that more can be added."""
    stopped = json.loads(json.dumps(journal.facts["settings"]))
    current = json.loads(json.dumps(settings))
    changes = []
    for name, value in stopped.items():
        if current.get(name) != value:
            changes.append(f"{name} was {value!r} and is {current.get(name)!r}")
    if changes:
        raise InputError(f"--resume needs the settings of the stopped run, but {'; '.join(changes)}. Change them back.")


def _unfinished_path(out: Path) -> Path:
    """It is beside `out`, unless that is a mount point: beside a container's volume, the run would be lost."""
    beside = out.parent / f"{out.name}{UNFINISHED}"
    inside = out / UNFINISHED
    with writing(out):
        if not beside.exists() and (inside.exists() or is_fixed(out)):
            return inside
    return beside


class RunFolder:
    """The folder `path` of the run that writes the release `out`.

    All that it holds is public or a function of noised values, apart from the paths of `--ledger` and `--model`.
    """

    def __init__(self, out: Path, resume: bool, overwrite: bool) -> None:
        self.out = out
        self.path = _unfinished_path(out)
        self._resume = resume
        self._overwrite = overwrite
        self._journal = self.path / "journal.json"
        self._checkpoint = self.path / "checkpoint.npz"

    def _lock(self) -> BaseFileLock:
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is writing {self.out}. Wait for it, or choose another --out.") from None
        return lock

    def check(self) -> Journal | None:
        """Refuse a run that would spend again in silence, or replace something unasked.

        Returns the journal of the run to resume, if there is one.
        """
        recover(self.out)
        with writing(self.out):
            check_outside_releases(self.out, "--out")
            if self.path.is_dir():
                lock = self._lock()
                if all(entry.name == LOCK or is_draft(entry.name) for entry in self.path.iterdir()):
                    self._discard(lock)  # Its run was killed before it began, or as it cleared up.
                lock.release()
            return self._stopped_journal()

    def _stopped_journal(self) -> Journal | None:
        if not self._journal.exists():
            self._check_fresh_start()
            return None
        journal = Journal.read(self._journal)
        journal.facts = upgraded_facts(journal.facts)
        if not self._resume:
            raise self._refusal_to_start_again(journal)
        self._check_destination(journal)
        return journal

    def _check_fresh_start(self) -> None:
        if self._checkpoint.exists():
            raise InputError(
                f"{self.path} has lost its journal, so --resume cannot tell what was spent. Count that run's whole "
                "budget as spent, and delete the folder to start another."
            )
        if self._resume:
            hint = (
                "That path exists, so its run may be done." if self.out.exists() else "Check --out, or drop the flag."
            )
            raise InputError(f"--resume finds no unfinished run for {self.out}. {hint}")
        check_destination(self.out, self._overwrite)

    def _refusal_to_start_again(self, journal: Journal) -> InputError:
        if self.holds_release_of(journal):
            return InputError(
                f"The run for {self.out} was stopped as it wrote its release or just after, so {self.path} is kept in "
                "case that is not complete. Add --resume to finish and clear it, which spends nothing more."
            )
        return InputError(
            f"A run for {self.out} is unfinished, and has spent part of its budget. Add --resume to finish it. "
            f"To spend the budget a second time, delete {self.path} first."
        )

    def _check_destination(self, journal: Journal) -> None:
        check_destination(self.out, self._overwrite, half_written=bool(journal.facts.get("writing")))

    def check_same_data(self, journal: Journal, location: Path | None) -> None:
        """Refuse to resume on data at another place than the journal has on record."""
        recorded = journal.facts["data"]
        if recorded and set(recorded).isdisjoint(location_hashes(location, self.out.parent)):
            raise InputError(
                f"The stopped run for {self.out} read other data than {location or 'what is given in Python'}, and one "
                "release must come from one dataset. Give the same data or, if it has only moved, add --data-moved."
            )

    def holds_release_of(self, journal: Journal) -> bool:
        """Whether the release at `out` is the one that this journal's run wrote."""
        if not (journal.facts.get("writing") and is_release(self.out)):
            return False
        stages = Manifest.read(self.out).statement.stages
        return stages == journal.charged_stages()[: len(stages)]

    def check_room(self, size: int) -> None:
        """Prove that so many bytes can be written for the checkpoints, and in `out` if that folder is there already."""
        check_room(self.path, size)
        if self.out.is_dir():
            check_room(self.out, size)

    def check_again(self, journal: Journal) -> None:
        """Check `out` just before the release is written, since something may have appeared there during the run."""
        try:
            self._check_destination(journal)
        except InputError as error:
            raise StoppedError(f"{error} The work is kept: clear that path, then add --resume.") from None

    @contextmanager
    def open(self, settings: Settings, location: Path | None) -> Iterator[Journal]:
        """Lock the folder, and yield the stopped run's journal or a new one.

        The folder is deleted when the run finishes, or when a new run fails before it has spent anything.
        """
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock()
        journal = None
        is_finished = False
        try:
            with writing(self.path):
                journal = self._stopped_journal() or Journal(self._journal, {"settings": settings})
                check_unchanged(journal, settings)
                journal.note(data=location_hashes(location, self.out.parent))
            yield journal
            is_finished = True
        finally:
            has_nothing_to_resume = journal is not None and not journal.begun and not self._resume
            if is_finished or has_nothing_to_resume:
                self._discard(lock)
            lock.release()

    def _discard(self, lock: BaseFileLock) -> None:
        # The journal goes last, since a folder with a checkpoint and no journal is refused.
        self._checkpoint.unlink(missing_ok=True)
        self._journal.unlink(missing_ok=True)
        if os.name == "nt":  # Windows cannot delete an open file.
            lock.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def save(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace the checkpoint. It is either the old one or the new one, whenever the process dies."""
        arrays: dict[str, Any] = {name: value.detach().cpu().numpy() for name, value in tensors.items()}
        with staged(self._checkpoint) as draft, draft.open("wb") as file:
            np.savez(file, format=FORMAT, **arrays)

    def load(self, journal: Journal) -> Tensors:
        """The tensors that the journal's run saved last. There are none if it has saved nothing."""
        if not self._checkpoint.exists():
            return {}
        try:
            return self._read_checkpoint(journal)
        except InputError:
            raise
        except Exception as error:  # NumPy and zipfile raise errors of many types for a damaged file.
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{self._checkpoint} is damaged: {reason(error)}. "
                "Delete that one file, and --resume will start afresh with the steps that are left."
            ) from None

    def _read_checkpoint(self, journal: Journal) -> Tensors:
        with np.load(self._checkpoint, allow_pickle=False) as archive:
            if int(archive["format"]) > FORMAT:
                raise InputError(
                    f"{self._checkpoint} has a newer format than this privateset reads. Upgrade privateset."
                )
            arrays = {name: archive[name] for name in archive.files if name != "format"}
        if not arrays:
            raise ValueError("it holds no arrays")
        return {name: torch.from_numpy(array) for name, array in upgraded_checkpoint(arrays, journal.facts).items()}

    def misfit(self, error: Exception) -> InputError:
        """The refusal for a failure in taking up a stopped run, before that run has spent any more."""
        cause = f"{self.path} is damaged: it does not fit this run ({type(error).__name__}: {reason(error)})."
        last_resort = "count that run's whole budget as spent, and delete the folder to start another."
        if not self._checkpoint.exists():
            return InputError(f"{cause} Restore it from a backup, or {last_resort}")
        return InputError(f"{cause} Try deleting {self._checkpoint.name}. If --resume then fails alike, {last_resort}")


class Checkpoint:
    """The states of a run's methods, which share one file. `saved` is what that file held when the run began."""

    def __init__(self, folder: RunFolder | None, saved: Tensors) -> None:
        self._folder = folder
        self._tensors = saved

    @property
    def is_empty(self) -> bool:
        return not self._tensors

    def state(self, prefix: str) -> State:
        """The state whose names in the file start with `prefix`. Saving it leaves the other states as they were."""
        on_save = None if self._folder is None else partial(self._save, self._folder, prefix)
        return State(under(prefix, self._tensors), on_save)

    def _save(self, folder: RunFolder, prefix: str, state: Tensors) -> None:
        # These are copied, since a later task may go on training the same network.
        copies = {name: value.detach().clone() for name, value in state.items()}
        self._tensors = outside(prefix, self._tensors) | prefixed(prefix, copies)
        folder.save(self._tensors)
