"""The folder `OUT.unfinished`, which lets a stopped run go on: its journal, its checkpoint and a lock."""

import json
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from privateset.errors import InputError, StoppedError, reason
from privateset.files import staged, writing
from privateset.privacy.journal import Journal
from privateset.release import UNFINISHED, check_destination, check_outside_releases

FORMAT = 1


class RunFolder:
    """All that it holds is public or a function of noised values, apart from the path of the `--ledger`."""

    def __init__(self, out: Path, resume: bool, overwrite: bool) -> None:
        self.out, self._resume, self._overwrite = out, resume, overwrite
        self.path = out.parent / f"{out.name}{UNFINISHED}"
        self._journal, self._checkpoint = self.path / "journal.json", self.path / "checkpoint.npz"

    def check(self) -> Journal | None:
        """Refuse a run that would spend again in silence or replace something unasked. Returns the one to resume."""
        with writing(self.out):
            check_outside_releases(self.out, "--out")
            if self._journal.exists() and not self._resume:
                raise InputError(
                    f"A run for {self.out} is unfinished, and has spent part of its budget. Add --resume to finish it. "
                    f"To spend the budget a second time, delete {self.path} first."
                )
            journal = Journal.read(self._journal) if self._journal.exists() else None
            if journal is None and self._checkpoint.exists():
                raise InputError(
                    f"{self.path} has lost its journal, so --resume cannot tell what was spent. Count that run's whole "
                    "budget as spent, and delete the folder to start another."
                )
            if self._resume and journal is None:
                state = (
                    "That path exists, so its run may be done."
                    if self.out.exists()
                    else "Check --out, or drop the flag."
                )
                raise InputError(f"--resume finds no unfinished run for {self.out}. {state}")
            check_destination(self.out, self._overwrite or bool(journal and journal.facts.get("writing")))
        return journal

    def check_again(self, journal: Journal) -> None:
        """Before the release is written: something may have appeared at its path during the run."""
        try:
            check_destination(self.out, self._overwrite or bool(journal.facts.get("writing")))
        except InputError as error:
            raise StoppedError(f"{error} The work is kept: clear that path, then add --resume.") from None

    @contextmanager
    def open(self, settings: Mapping[str, Any], room: int) -> Iterator[Journal]:
        """Lock the folder, prove that `room` bytes fit, and yield the journal. The folder outlives only a crash."""
        settings = json.loads(json.dumps(settings))
        lock = FileLock(self.path / "lock")
        journal, finished = None, False
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                raise InputError(f"Another run is writing {self.out}. Wait for it, or choose another --out.") from None
        try:
            journal = self.check() or Journal(self._journal, {"settings": settings})
            _check_unchanged(journal.facts.get("settings", {}), settings)
            with writing(self.path):
                self._prove_room(room)
                journal.save()
            yield journal
            finished = True
        finally:
            unused = journal is not None and not journal.stages and not journal.facts.get("reserved")
            if finished or (unused and not self._resume):
                self._discard(lock)
            lock.release()

    def _prove_room(self, room: int) -> None:
        probe = self.path / "room"
        try:
            with probe.open("wb") as file:
                for _ in range(room // 2**16 + 1):
                    file.write(os.urandom(2**16))  # Zeros would take no room on a compressing file system.
        finally:
            probe.unlink(missing_ok=True)

    def _discard(self, lock: FileLock) -> None:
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
                newer = arrays["format"] > FORMAT
                state = {name: torch.from_numpy(arrays[name]) for name in arrays.files if name != "format"}
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{self._checkpoint} is damaged: {reason(error)}. Delete that one file, and --resume will start "
                "afresh with the steps that are left."
            ) from None
        if newer:
            raise InputError(f"{self._checkpoint} has a newer format than this privateset reads. Upgrade privateset.")
        return state


def _check_unchanged(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    # Only the settings that the stopped run knew are compared, so that a later release can add some.
    before = {"command": "distill", **before}  # A journal that names no command is that one's.
    changed = [
        f"{name} was {value!r} and is {now.get(name)!r}" for name, value in before.items() if now.get(name) != value
    ]
    if changed:
        raise InputError(f"--resume needs the settings of the stopped run, but {'; '.join(changed)}. Change them back.")
