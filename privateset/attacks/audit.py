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
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.published import load_predictor
from privateset.evaluation.teachers import ReleaseAndTeacher, with_teacher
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
    others. Its samples and its teacher are both attacked, and the figures are those of the stronger attack. They come
    from real records without noise, so they are not private. The ROC curves are drawn to `plot`, or else beside a
    release that is given as a path.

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
    device = choose_device(machine.device)
    attacked = _loaded(source, options, device)
    release = attacked.release
    control = None
    if options.control is not None:
        control = _loaded(options.control, options, device, control_of=release)
    picture = _picture_path(source, options.plot)

    read_options = options_for(release, reading)
    sides = (options.members, options.non_members)
    cache = FeatureCache(machine.progress)
    with seeded(device, machine.seed, "sides"):
        membership = Membership(release, sides, read_options, options.arch, options.model, device, cache)
    attacks = membership.attacks(release, attacked.teacher)
    on_control = None if control is None else membership.attacks(control.release, control.teacher)[0]

    if picture is not None:
        save(curves_of(attacks, on_control), picture)
    return {
        **_as_json(attacks[0]),
        "attacks": [_as_json(attack) for attack in attacks],
        "teacher_not_attacked": attacked.why_no_teacher,
        "control": None if on_control is None else _as_json(on_control),
        "plot": None if picture is None else str(picture),
        "private": False,
    }


def _loaded(
    source: Coreset | Model | StrPath,
    options: ReleaseAuditOptions,
    device: torch.device,
    control_of: Coreset | Model | None = None,
) -> ReleaseAndTeacher:
    """Open a release, or the control of another, and load its model or its teacher."""
    opened = source if isinstance(source, Coreset | Model) else open_release(source)
    loaded = with_teacher(opened, options.model, options.encoder, device)
    if control_of is not None:
        check_control(control_of, loaded.release)
    if isinstance(loaded.release, Model):
        # A model keeps its predictor, so the attack need not be told where the encoders are.
        load_predictor(loaded.release, options.arch, options.model, device, options.encoder)
    return loaded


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
        "target": exposure.target,
        "epsilon": epsilon_to_json(exposure.epsilon),
        "delta": exposure.delta,
        "members": exposure.members,
        "non_members": exposure.non_members,
        "auc": exposure.auc,
        "points": [{**asdict(point), "interval": list(point.interval)} for point in exposure.points],
    }
