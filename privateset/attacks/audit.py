"""`audit`: the one-run audit of a method, or membership inference on a release."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

import torch

from privateset.attacks import one_run
from privateset.attacks.membership import Exposure, Membership, check_control, curves_of
from privateset.datasets.reading import Data
from privateset.evaluation.evaluate import options_for
from privateset.evaluation.published import load_predictor
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.privacy.stages import epsilon_to_json
from privateset.releases.coreset import Coreset
from privateset.releases.loading import open_release
from privateset.releases.model import Model
from privateset.releases.pictures import free_picture, new_picture
from privateset.rendering.plots import save
from privateset.system.command_options import MachineOptions, MethodAuditOptions, ReleaseAuditOptions
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError
from privateset.system.files import StrPath, resolve
from privateset.system.options import Options, refuse_unknown
from privateset.system.reading_flags import ReadingFlags, ReadingKeywords

_TWO_FORMS = (
    "Give --method and --eps to audit a method, or a RELEASE with --members and --non-members to attack it. "
    "Their flags do not mix: see `privateset audit --help`."
)


class AuditKeywords(ReadingKeywords, total=False):
    """For type checkers: the keywords of `audit`. A test holds them to its options."""

    method: str | None
    eps: float | None
    delta: float | None
    preset: str | None
    canaries: int | None
    members: Data | None
    non_members: Data | None
    control: Coreset | Model | StrPath | None
    plot: StrPath | None
    arch: Arch | None
    model: StrPath | None
    encoder: Sources | None
    device: str | torch.device
    seed: int
    progress: bool


def audit(release: Coreset | Model | StrPath | None = None, **keywords: Unpack[AuditKeywords]) -> dict[str, Any]:
    """Attack a method or a release, and return what `privateset audit --json` prints. The keywords are its flags.

    `audit(method=..., eps=...)` runs the method on invented records, and gives a lower bound on its ε. A failed audit
    does not raise: its `verdict` is then "failed". A pass is evidence for the guarantee, and not proof.

    `audit(release, members=..., non_members=...)` measures how well the release tells its training records from
    others. The figures come from real records without noise, so they are not private. The ROC curves are drawn to
    `plot`, or else beside a release that is given as a path.

    Raises:
        InputError: Bad input, or keywords of both forms.
    """
    refuse_unknown("audit", keywords, MethodAuditOptions, ReleaseAuditOptions, ReadingFlags, MachineOptions)
    machine = MachineOptions.of(keywords)
    if release is None:
        _refuse_other_form(keywords, ReleaseAuditOptions, ReadingFlags)
        return _audit_method(MethodAuditOptions.of(keywords), machine)
    _refuse_other_form(keywords, MethodAuditOptions)
    return _audit_release(release, ReleaseAuditOptions.of(keywords), ReadingFlags.of(keywords), machine)


def _refuse_other_form(keywords: Mapping[str, object], *other_kinds: type[Options]) -> None:
    for kind in other_kinds:
        for name in kind.names():
            value = keywords.get(name)
            if value is not None and value is not False:
                raise InputError(_TWO_FORMS)


def _audit_method(options: MethodAuditOptions, machine: MachineOptions) -> dict[str, Any]:
    if options.method is None or options.eps is None:
        raise InputError(_TWO_FORMS)
    canaries = one_run.CANARIES if options.canaries is None else options.canaries
    finding = one_run.audit(
        options.method, options.eps, options.delta, options.preset, canaries, machine.device, machine.seed
    )
    return {
        **asdict(finding),
        "epsilon_claimed": epsilon_to_json(finding.epsilon_claimed),
        "verdict": finding.verdict,
        "method": options.method,
    }


def _audit_release(
    source: Coreset | Model | StrPath, options: ReleaseAuditOptions, reading: ReadingFlags, machine: MachineOptions
) -> dict[str, Any]:
    if options.members is None or options.non_members is None:
        raise InputError(_TWO_FORMS)
    release = _opened(source)
    device = choose_device(machine.device)
    control = None
    if options.control is not None:
        control = _opened(options.control)
        check_control(release, control)
    for target in (release, control):
        if isinstance(target, Model):
            # A model keeps its predictor, so the attack need not be told where the encoders are.
            load_predictor(target, options.arch, options.model, device, options.encoder)
    picture = _picture_path(source, options.plot)

    read_options = options_for(release, reading)
    sides = (options.members, options.non_members)
    with seeded(device, machine.seed, "sides"):
        membership = Membership(release, sides, read_options, options.arch, options.model, device)
    exposure = membership.attack(release)
    control_exposure = None if control is None else membership.attack(control)

    if picture is not None:
        save(curves_of(exposure, control_exposure), picture)
    return {
        **_as_json(exposure),
        "control": None if control_exposure is None else _as_json(control_exposure),
        "plot": None if picture is None else str(picture),
        "private": False,
    }


def _opened(source: Coreset | Model | StrPath) -> Coreset | Model:
    if isinstance(source, Coreset | Model):
        return source
    return open_release(source)


def _picture_path(source: Coreset | Model | StrPath, plot: StrPath | None) -> Path | None:
    """Where the ROC curves go: to `plot`, or else beside the release's folder if there is one."""
    if plot is not None:
        return new_picture(plot, "--plot")
    if isinstance(source, Coreset | Model):
        return None
    return free_picture(resolve(source), "membership")


def _as_json(exposure: Exposure) -> dict[str, Any]:
    """An attack's figures without its whole curve, which only the plot shows."""
    return {
        "epsilon": epsilon_to_json(exposure.epsilon),
        "delta": exposure.delta,
        "members": exposure.members,
        "non_members": exposure.non_members,
        "auc": exposure.auc,
        "points": [{**asdict(point), "interval": list(point.interval)} for point in exposure.points],
    }
