"""Hidden folders for work in progress. If a process is killed, the next one clears what it left."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from privateset.system.files import folder_for_drafts, is_draft, new_draft_path, staged

# A file in the workspace that its process keeps locked while it lives.
_LOCK = "lock"
# A file in the workspace that holds the name of what is being written.
_TARGET = "target"

_log = logging.getLogger("privateset")


@contextmanager
def workspace(parent: Path) -> Iterator[Path]:
    """Yield a new folder in `parent` that only its owner can open. It is removed after the block."""
    folder = new_draft_path(parent)
    folder.mkdir(0o700)
    try:
        with FileLock(folder / _LOCK):
            # This file is made under the lock, so a workspace that lacks it is not yet in use.
            (folder / _TARGET).touch()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_ours(folder: Path) -> bool:
    """Whether a path is a real folder of this user's. Other users may share the folder for temporary files."""
    if folder.is_symlink() or not folder.is_dir():
        return False
    if not hasattr(os, "getuid"):  # Windows has no such owner.
        return True
    return folder.stat().st_uid == os.getuid()


def _restore_replaced(folder: Path) -> None:
    """Put back what was moved aside for an overwrite, if nothing has taken its place."""
    name = os.fsdecode((folder / _TARGET).read_bytes())
    is_bare_name = name != "" and Path(name).name == name
    if not is_bare_name:
        return
    target = folder.parent / name
    for replaced in folder.glob(".*.old"):
        if not target.exists():
            replaced.rename(target)
            _log.warning(f"Restored {target}, which a killed run was about to replace.")


def _clear_if_abandoned(folder: Path) -> None:
    """Remove a workspace whose lock is free, since its process must have died."""
    if not (folder / _TARGET).is_file():
        # This is a draft with no lock, or a workspace that is just being made. Its process may well be alive.
        if any(path.name != _LOCK for path in folder.iterdir()):
            _log.warning(f"{folder} may hold real records from a killed run. Delete it, unless that run is going.")
        return
    with suppress(Timeout), FileLock(folder / _LOCK, timeout=0):
        _restore_replaced(folder)
        shutil.rmtree(folder, ignore_errors=True)
        _log.warning(f"Removed {folder}, which a killed run left behind.")


def clear_abandoned(parent: Path) -> None:
    """Remove the workspaces in `parent` whose process has died, and restore what they were about to replace."""
    for folder in parent.glob(".*.partial"):
        with suppress(OSError):  # Another process may be clearing it too.
            if is_draft(folder.name) and _is_ours(folder):
                _clear_if_abandoned(folder)


def recover(target: Path) -> None:
    """Clear up after any killed run that was writing `target` or its neighbours. Call it before looking at `target`."""
    with suppress(OSError):  # A path that cannot be searched is refused by the checks that follow.
        clear_abandoned(folder_for_drafts(target))


@contextmanager
def staged_output(target: Path, last: str | None = None) -> Iterator[Path]:
    """As `files.staged`, with the draft in a workspace, so that `recover` can clear up after a kill."""
    target.parent.mkdir(parents=True, exist_ok=True)
    recover(target)
    with workspace(folder_for_drafts(target)) as folder:
        (folder / _TARGET).write_bytes(os.fsencode(target.name))
        with staged(target, folder, last) as draft:
            yield draft
