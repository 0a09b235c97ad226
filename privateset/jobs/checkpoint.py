"""The folder `OUT.unfinished`, which lets a stopped run go on: its journal, its checkpoint and a lock."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from privateset.privacy.journal import Journal
from privateset.releases.release import UNFINISHED, Manifest, check_destination, check_outside_releases, is_release
from privateset.system.errors import InputError, StoppedError, is_out_of_memory, reason
from privateset.system.files import check_room, is_draft, is_fixed, staged, writing
from privateset.system.locations import location_hashes
from privateset.system.workspaces import recover

FORMAT = 1
_AFRESH = "Delete that one file, and --resume will start afresh with the steps that are left."


class RunFolder:
    """All that it holds is public or a function of noised values, apart from the paths of `--ledger` and `--model`."""

    def __init__(self, out: Path, resume: bool, overwrite: bool) -> None:
        self.out, self._resume, self._overwrite = out, resume, overwrite
        beside, inside = out.parent / f"{out.name}{UNFINISHED}", out / UNFINISHED
        # Beside a container's volume, the run would be lost with the container.
        with writing(out):
            self.path = inside if not beside.exists() and (inside.exists() or is_fixed(out)) else beside
        self._journal, self._checkpoint = self.path / "journal.json", self.path / "checkpoint.npz"

    def _lock(self) -> BaseFileLock:
        lock = FileLock(self.path / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another run is writing {self.out}. Wait for it, or choose another --out.") from None
        return lock

    def check(self) -> Journal | None:
        """Refuse a run that would spend again in silence or replace something unasked. Returns the one to resume."""
        recover(self.out)
        with writing(self.out):
            check_outside_releases(self.out, "--out")
            if self.path.is_dir():
                lock = self._lock()
                if all(entry.name == "lock" or is_draft(entry.name) for entry in self.path.iterdir()):
                    self._discard(lock)  # Its run was killed before it began, or as it cleared up.
                lock.release()
            return self._stopped()

    def _stopped(self) -> Journal | None:
        journal = Journal.read(self._journal) if self._journal.exists() else None
        if journal and not self._resume and self.holds_release_of(journal):
            raise InputError(
                f"The run for {self.out} was stopped as it wrote its release or just after, so {self.path} is kept in "
                "case that is not complete. Add --resume to finish and clear it, which spends nothing more."
            )
        if journal and not self._resume:
            raise InputError(
                f"A run for {self.out} is unfinished, and has spent part of its budget. Add --resume to finish it. "
                f"To spend the budget a second time, delete {self.path} first."
            )
        if journal is None and self._checkpoint.exists():
            raise InputError(
                f"{self.path} has lost its journal, so --resume cannot tell what was spent. Count that run's whole "
                "budget as spent, and delete the folder to start another."
            )
        if self._resume and journal is None:
            state = (
                "That path exists, so its run may be done." if self.out.exists() else "Check --out, or drop the flag."
            )
            raise InputError(f"--resume finds no unfinished run for {self.out}. {state}")
        check_destination(self.out, self._overwrite, bool(journal and journal.facts.get("writing")))
        return journal

    def check_same_data(self, journal: Journal, location: Path | None) -> None:
        """A journal of format 1 does not know where its data was."""
        before = journal.facts.get("data")
        if before and set(before).isdisjoint(location_hashes(location, self.out.parent)):
            raise InputError(
                f"The stopped run for {self.out} read other data than {location or 'what is given in Python'}, and one "
                "release must come from one dataset. Give the same data or, if it has only moved, add --data-moved."
            )

    def holds_release_of(self, journal: Journal) -> bool:
        if not (journal.facts.get("writing") and is_release(self.out)):
            return False
        stages = Manifest.read(self.out).statement.stages
        return stages == journal.ledger()[: len(stages)]

    def check_room(self, room: int) -> None:
        """Prove that so many bytes can be written, both for the checkpoints and in a folder that is there already."""
        for place in (self.path, *[self.out] * self.out.is_dir()):
            check_room(place, room)

    def check_again(self, journal: Journal) -> None:
        """Before the release is written: something may have appeared at its path during the run."""
        try:
            check_destination(self.out, self._overwrite, bool(journal.facts.get("writing")))
        except InputError as error:
            raise StoppedError(f"{error} The work is kept: clear that path, then add --resume.") from None

    @contextmanager
    def open(self, settings: Mapping[str, Any], location: Path | None) -> Iterator[Journal]:
        """Lock the folder and yield the journal. The folder outlives only a crash."""
        journal, finished = None, False
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock()
        try:
            with writing(self.path):
                journal = self._stopped() or Journal(self._journal, {"settings": settings})
                check_unchanged(journal, settings)
                journal.note(data=location_hashes(location, self.out.parent))
            yield journal
            finished = True
        finally:
            if finished or (journal is not None and not journal.begun and not self._resume):
                self._discard(lock)
            lock.release()

    def _discard(self, lock: BaseFileLock) -> None:
        # The journal goes last: a folder with a checkpoint and no journal is refused.
        self._checkpoint.unlink(missing_ok=True)
        self._journal.unlink(missing_ok=True)
        if os.name == "nt":  # Windows cannot delete an open file.
            lock.release()
        shutil.rmtree(self.path, ignore_errors=True)

    def save(self, state: Mapping[str, Tensor]) -> None:
        arrays: dict[str, Any] = {name: value.detach().cpu().numpy() for name, value in state.items()}
        with staged(self._checkpoint) as draft, draft.open("wb") as file:
            np.savez(file, format=FORMAT, **arrays)

    def load(self) -> dict[str, Tensor]:
        """The last state saved; empty if there is none."""
        if not self._checkpoint.exists():
            return {}
        try:
            with np.load(self._checkpoint, allow_pickle=False) as arrays:
                newer = int(arrays["format"]) > FORMAT
                state = {name: torch.from_numpy(arrays[name]) for name in arrays.files if name != "format"}
            if not (state or newer):
                raise ValueError("it holds no arrays")
        except Exception as error:  # NumPy and zipfile raise errors of many types for a damaged file.
            if is_out_of_memory(error):
                raise
            raise InputError(f"{self._checkpoint} is damaged: {reason(error)}. {_AFRESH}") from None
        if newer:
            raise InputError(f"{self._checkpoint} has a newer format than this privateset reads. Upgrade privateset.")
        return state

    def misfit(self, error: Exception) -> InputError:
        """For a failure in taking up a stopped run, before it has spent any more."""
        cause = f"{self.path} is damaged: it does not fit this run ({type(error).__name__}: {reason(error)})."
        again = "count that run's whole budget as spent, and delete the folder to start another."
        if not self._checkpoint.exists():
            return InputError(f"{cause} Restore it from a backup, or {again}")
        return InputError(f"{cause} Try deleting {self._checkpoint.name}. If --resume then fails alike, {again}")


def check_unchanged(journal: Journal, settings: Mapping[str, Any]) -> None:
    # Only the settings that the stopped run knew are compared, so that a later release can add some.
    # A journal that names no command is that of `distill`.
    before, now = json.loads(json.dumps([{"command": "distill", **journal.facts["settings"]}, settings]))
    changed = [
        f"{name} was {value!r} and is {now.get(name)!r}" for name, value in before.items() if now.get(name) != value
    ]
    if changed:
        raise InputError(f"--resume needs the settings of the stopped run, but {'; '.join(changed)}. Change them back.")
