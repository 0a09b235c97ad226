"""The `report` call: checking what is asked for, gathering what the page says, and writing it."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

import torch

from privateset.attacks.membership import curves_of
from privateset.datasets.reading import Data
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.privacy.ledger import is_made_from, summary
from privateset.releases.coreset import Coreset
from privateset.releases.loading import open_release
from privateset.releases.model import Model
from privateset.releases.release import Manifest, check_outside_releases
from privateset.releases.teacher import Teacher
from privateset.releases.verification import verify
from privateset.rendering.pages import render
from privateset.review.holder import CheckSettings, HolderChecks, run_checks
from privateset.review.protection import SCALE
from privateset.review.public import ReleaseSummary, summarise
from privateset.review.verdict import LedgerState, Level, Verdict, judge
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_whole
from privateset.system.files import StrPath, check_writable, resolve, writing
from privateset.system.locations import location_of
from privateset.system.options import flag_of, refuse_unknown
from privateset.system.reading_flags import ReadingFlags, ReadingKeywords
from privateset.system.run_options import RunOptions
from privateset.system.workspaces import staged_output

# One of these banners stands above a page that must not be sent.
_HOLDER_BANNER = (
    "CONFIDENTIAL. This page shows real records and exact figures. Keep it with the data, and do not send it."
)
_CONTROL_BANNER = "CONFIDENTIAL. This release has no guarantee, so treat it and this page like the real records."
_STOP_BANNER = "DO NOT SEND this page or its release. Mend what the verdict names, and make the page again."

_UNLISTED_FILES = (
    "Its folder holds files that the guarantee does not cover. `privateset verify` names them: take them out."
)

# The permissions of a page with a banner, and of one without, before the umask.
_OWNER_ONLY = 0o600
_EVERYONE = 0o666


@dataclass(frozen=True)
class _Verified:
    """A release's fingerprint, the faults that `verify` finds in it, and the files that its manifest lists."""

    fingerprint: str
    faults: list[str]
    files: Collection[str]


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
    """Write one self-contained HTML page about a release, and return what `privateset report --json` prints.

    From the release alone, the page is safe to send unless its `level` is "stop". With `train` and `test` it is the
    holder's page, and is not private.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    refuse_unknown("report", reading, RunOptions)
    path = _check_page_path(out, overwrite)
    if (train is None) != (test is None):
        raise InputError("The holder's page needs both --train and --test. Give both, or neither for a page to send.")
    if train is None:
        _refuse_holder_keywords({"ledger": ledger, "arch": arch, "model": model, "encoder": encoder, **reading})

    released = release if isinstance(release, Coreset | Model) else open_release(release)
    verified = _verify(release)
    fingerprint = verified.fingerprint
    faults = verified.faults
    # A teacher stands for the whole release that it belongs to.
    whole = released.coreset if isinstance(released, Teacher) else released
    release_summary = summarise(whole, fingerprint, verified.files)

    holder = None
    if train is not None and test is not None:
        _read_ledger(ledger, fingerprint, train)  # A bad ledger is refused before the long work.
        settings = CheckSettings(
            arch, model, encoder, choose_device(device), check_whole("--seed", seed, 0, 2**64), progress
        )
        holder = run_checks(released, train, test, ReadingFlags.of(reading), settings)
        # The checks took minutes, and the page must be true when it is written.
        verified = _verify(release)
        faults = verified.faults
        if verified.fingerprint != fingerprint:
            raise InputError(f"{release} was changed while its report was being made. Run the command again.")
    elif faults:
        # A release that opens can fail only by files that it does not list, and their names may be people's.
        faults = [_UNLISTED_FILES]

    ledger_state = _read_ledger(ledger, fingerprint, train)
    verdict = judge(release_summary, faults, holder, ledger_state)
    banner = _banner(release_summary, verdict, holder)
    _write_page(path, release_summary, verdict, holder, ledger_state, banner)

    result = {
        "out": str(out),
        "safe_to_send": banner is None,
        "fingerprint": fingerprint,
        "level": verdict.level.value,
        "verdict": verdict.headline,
        "findings": [finding.in_words for finding in verdict.findings],
        "unchecked": verdict.unchecked,
    }
    if holder and holder.nearest:
        result["flagged"] = holder.nearest.flagged
    return result


def _check_page_path(out: StrPath, overwrite: bool) -> Path:
    path = resolve(out)
    check_outside_releases(path, "--out")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--out {out} must be a file ending in .html. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")
    check_writable(path)
    return path


def _refuse_holder_keywords(keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        if value is not None and value is not False:
            raise InputError(f"{flag_of(name)} is for the holder's page. Add --train and --test, or leave it out.")


def _verify(release: Coreset | Model | StrPath) -> _Verified:
    """Verify a release. One that is only in memory is verified as it would be saved."""
    if not isinstance(release, Coreset | Model):
        result = verify(release)
        return _Verified(result["fingerprint"], result["faults"], Manifest.read(release).files)
    # The ledger must not be told of this copy.
    unrecorded = copy.copy(release)
    unrecorded.on_written = None
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "release"
        unrecorded.save(folder)
        return _verify(folder)


def _read_ledger(ledger: StrPath | None, fingerprint: str, train: Data | None) -> LedgerState | None:
    if ledger is None:
        return None
    path = resolve(ledger)
    ledger_summary = summary(path)
    train_location = location_of(train)
    made_from_train = is_made_from(path, fingerprint, train_location) if train_location else None
    return LedgerState(ledger_summary, made_from_train)


def _banner(release: ReleaseSummary, verdict: Verdict, holder: HolderChecks | None) -> str | None:
    """The warning above a page that must not be sent, or None for a page that may be."""
    if holder:
        return _HOLDER_BANNER
    if not release.private:
        return _CONTROL_BANNER
    if verdict.level is Level.STOP:
        return _STOP_BANNER
    return None


def _write_page(
    path: Path,
    release: ReleaseSummary,
    verdict: Verdict,
    holder: HolderChecks | None,
    ledger: LedgerState | None,
    banner: str | None,
) -> None:
    values: dict[str, object] = {
        "release": release,
        "verdict": verdict,
        "holder": holder,
        "ledger": ledger.summary if ledger else None,
        "banner": banner,
        "scale": SCALE,
    }
    if holder and holder.attacks:
        values["roc"] = curves_of(holder.attacks, None, release.limits.most_found if release.limits else None)
    page = render("private.html" if holder else "public.html", values)
    with writing(path), staged_output(path) as draft:
        draft.touch(_OWNER_ONLY if banner else _EVERYONE)
        draft.write_text(page, encoding="utf-8", errors="replace")
