"""Checking what is asked for, and writing the page."""

import copy
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import torch

from privateset.datasets.options import Columns, LayoutKeywords, Size
from privateset.datasets.reading import Data
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.privacy.account import summary
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model, open_release
from privateset.releases.release import check_outside_releases
from privateset.releases.verification import verify
from privateset.reports.pages import render
from privateset.review.holder import examine
from privateset.review.public import describe
from privateset.review.verdict import judge
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_whole
from privateset.system.files import StrPath, check_writable, resolve, staged, writing
from privateset.system.options import RunOptions, flag_of, refuse_unknown

_HOLDERS = "PRIVATE. This page shows real records and exact figures. Keep it with the data, and do not send it."
_CONTROL = "NOT PRIVATE. This release has no guarantee, so treat it and this page like the real records."


class _ReadingKeywords(LayoutKeywords, total=False):
    size: Size | None
    channels: int | None
    range: Sequence[float] | None
    text_column: str | None
    label_column: Columns | None
    skip_bad: bool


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
        unrecorded._on_written = None
        unrecorded.save(Path(scratch) / "release")
        return verify(Path(scratch) / "release")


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
    **reading: Unpack[_ReadingKeywords],
) -> dict[str, Any]:
    """Write one self-contained HTML page, and return what `privateset report --json` prints.

    From the release alone, the page is safe to send. With `train` and `test` it is the holder's, and is not private.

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
    checked, holder = _verified(release), None
    described = describe(released, checked["fingerprint"])
    if train is not None and test is not None:
        account = None if ledger is None else summary(resolve(ledger))
        machine = choose_device(device), check_whole("--seed", seed, 0, 2**64), progress
        holder = examine(released, (train, test), reading, models, account, *machine)
    verdict = judge(described, checked["faults"], holder)
    mark = _HOLDERS if holder else None if released._statement.private else _CONTROL
    page = render(
        "private.html" if holder else "public.html", release=described, verdict=verdict, holder=holder, mark=mark
    )
    with writing(path), staged(path) as draft:
        draft.touch(0o600 if mark else 0o666)
        draft.write_text(page, encoding="utf-8", errors="replace")
    found = {"out": str(out), "safe_to_send": not mark, "fingerprint": described.fingerprint, "level": verdict.level}
    found |= {"verdict": verdict.headline, "findings": verdict.findings, "unchecked": verdict.unchecked}
    return found | ({"flagged": holder.nearest.flagged} if holder and holder.nearest else {})
