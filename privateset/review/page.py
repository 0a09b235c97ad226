"""Checking what is asked for, and writing the page."""

import copy
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import torch

from privateset.datasets.reading import Data
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.privacy.ledger import is_made_from, summary
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model, open_release
from privateset.releases.release import check_outside_releases
from privateset.releases.verification import verify
from privateset.rendering.pages import render
from privateset.review.holder import examine
from privateset.review.public import describe
from privateset.review.verdict import STOP, LedgerState, judge
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_whole
from privateset.system.files import StrPath, check_writable, resolve, writing
from privateset.system.locations import location_of
from privateset.system.options import flag_of, refuse_unknown
from privateset.system.reading_flags import ReadingKeywords
from privateset.system.run_options import RunOptions
from privateset.system.workspaces import staged_output

_HOLDERS = "PRIVATE. This page shows real records and exact figures. Keep it with the data, and do not send it."
_CONTROL = "NOT PRIVATE. This release has no guarantee, so treat it and this page like the real records."
_STOPPED = "DO NOT SEND this page or its release. Mend what the verdict names, and make the page again."


def _destination(out: StrPath, overwrite: bool) -> Path:
    path = resolve(out)
    check_outside_releases(path, "--out")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--out {out} must be a file ending in .html. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")
    check_writable(path)
    return path


def _verified(release: Coreset | Model | StrPath) -> dict[str, Any]:
    """One that is only in memory has the fingerprint that it would get if it were saved."""
    if not isinstance(release, Coreset | Model):
        return verify(release)
    with TemporaryDirectory() as scratch:
        unrecorded = copy.copy(release)
        unrecorded.on_written = None
        unrecorded.save(Path(scratch) / "release")
        return verify(Path(scratch) / "release")


def _without_file_names(faults: Sequence[str]) -> list[str]:
    """A release that opens can fail only by files that it does not list, and their names may be people's."""
    if not faults:
        return []
    return ["Its folder holds files that the guarantee does not cover. `privateset verify` names them: take them out."]


def _ledger_state(ledger: StrPath | None, fingerprint: str, train: Data | None) -> LedgerState | None:
    if ledger is None:
        return None
    path = resolve(ledger)
    account = summary(path)
    location = location_of(train)
    return LedgerState(account, is_made_from(path, fingerprint, location) if location else None)


def _mark(released: Coreset | Model, for_holder: bool, level: str) -> str | None:
    """What stands above a page that must not be sent."""
    if for_holder:
        return _HOLDERS
    if not released.statement.private:
        return _CONTROL
    return _STOPPED if level == STOP else None


def report(
    release: Coreset | Model | StrPath,
    out: StrPath,
    *,
    train: Data | None = None,
    test: Data | None = None,
    ledger: StrPath | None = None,
    arch: Arch | None = None,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    seed: int = 0,
    progress: bool = True,
    **reading: Unpack[ReadingKeywords],
) -> dict[str, Any]:
    """Write one self-contained HTML page, and return what `privateset report --json` prints.

    From the release alone, the page is safe to send unless its `level` is "stop". With `train` and `test` it is the
    holder's, and is not private.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    refuse_unknown("report", reading, RunOptions)
    path, models = _destination(out, overwrite), {"arch": arch, "model": model, "encoder": encoder}
    if (train is None) != (test is None):
        raise InputError("The holder's page needs both --train and --test. Give both, or neither for a page to send.")
    given = [
        name
        for name, value in {"ledger": ledger, **models, **reading}.items()
        if value is not None and value is not False
    ]
    if train is None and given:
        raise InputError(f"{flag_of(given[0])} is for the holder's page. Add --train and --test, or leave it out.")
    released = release if isinstance(release, Coreset | Model) else open_release(release)
    checked = _verified(release)
    described = describe(released, checked["fingerprint"])
    holder = None
    if train is not None and test is not None:
        _ledger_state(ledger, described.fingerprint, train)  # A bad ledger is refused before the long work.
        machine = choose_device(device), check_whole("--seed", seed, 0, 2**64), progress
        holder = examine(released, (train, test), reading, models, *machine)
        # That took minutes, and the page must be true when it is written.
        checked = _verified(release)
        if checked["fingerprint"] != described.fingerprint:
            raise InputError(f"{release} was changed while its report was being made. Run the command again.")
    ledger_state = _ledger_state(ledger, described.fingerprint, train)
    faults = checked["faults"] if holder else _without_file_names(checked["faults"])
    verdict = judge(described, faults, holder, ledger_state)
    mark = _mark(released, holder is not None, verdict.level)
    page = render(
        "private.html" if holder else "public.html",
        release=described,
        verdict=verdict,
        holder=holder,
        account=ledger_state and ledger_state.summary,
        mark=mark,
    )
    with writing(path), staged_output(path) as draft:
        draft.touch(0o600 if mark else 0o666)
        draft.write_text(page, encoding="utf-8", errors="replace")
    found = {"out": str(out), "safe_to_send": not mark, "fingerprint": described.fingerprint, "level": verdict.level}
    found |= {"verdict": verdict.headline, "findings": verdict.findings, "unchecked": verdict.unchecked}
    return found | ({"flagged": holder.nearest.flagged} if holder and holder.nearest else {})
