"""`audit`: the one-run audit of a method, or membership inference on a release."""

import math
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from privateset.attacks import membership, one_run
from privateset.cli.console import Report, paragraphs, table
from privateset.evaluation.evaluate import options_for
from privateset.privacy.stages import epsilon_to_json
from privateset.releases.model import Model, open_release
from privateset.releases.release import free_picture, new_picture
from privateset.rendering.plots import save
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError, check_whole
from privateset.system.files import resolve
from privateset.system.people import RECORD
from privateset.system.reading_flags import PEOPLE, READING, ReadingFlags

_OF_METHOD = ("method", "eps", "delta", "preset", "canaries")
_OF_RELEASE = ("members", "non_members", "control", "plot", "arch", "model", "encoder", *READING, *PEOPLE)
_VERDICTS = {
    "failed": "FAILED: that is more than the claim of ε = {epsilon_claimed:g}. Send no release from this installation. "
    "A sound method fails by chance less than once in 20 audits, so run it again, and report it if it recurs.",
    "passed": "Passed: that does not contradict the claim of ε = {epsilon_claimed:g}. A pass is evidence, not proof.",
    "no power": "No power: even perfect guesses would show only {best_possible:.3f}, so this audit cannot test a claim "
    "of ε = {epsilon_claimed:g}. That is not a pass. Audit the method at --eps 1.",
    "control": "This is the control, with no noise and no claim. It shows what the attack finds when nothing protects.",
}


def _method(args: Namespace) -> Report:
    delta, count = (
        1e-5 if args.delta is None else args.delta,
        one_run.CANARIES if args.canaries is None else args.canaries,
    )
    found = one_run.audit(args.method, args.eps, delta, args.preset, count, args.device, args.seed)
    data = asdict(found) | {"epsilon_claimed": epsilon_to_json(found.epsilon_claimed), "verdict": found.verdict}
    text = (
        f"From the door's {found.answers} answers, {found.correct:,} of {found.guesses:,} guesses were right. "
        f"With 95% confidence, ε is at least {found.epsilon_lower_bound:.3f}.\n\n"
        + _VERDICTS["control" if math.isinf(found.epsilon_claimed) else found.verdict].format(**asdict(found))
    )
    return Report(data | {"method": args.method}, paragraphs(text), found.verdict == "failed")


def _as_json(found: membership.Exposure) -> dict[str, Any]:
    data = asdict(found) | {"epsilon": epsilon_to_json(found.epsilon)}
    del data["curve"]
    return data


def _found(point: membership.Point) -> str:
    return f"{point.true_positive_rate:.2%} ({point.interval[0]:.2%} to {point.interval[1]:.2%})"


def _release(args: Namespace) -> Report:
    released, device = open_release(args.release), choose_device(args.device)
    control = None if args.control is None else open_release(args.control)
    if control is not None:
        membership.check_control(released, control)
    for model in (released, control):
        if isinstance(model, Model):
            model._ready(args.arch, args.model, device, args.encoder)
    picture = new_picture(args.plot, "--plot") or free_picture(resolve(args.release), "membership")
    options = options_for(released, ReadingFlags.of(vars(args)))
    with seeded(device, check_whole("--seed", args.seed, 0, 2**64), "sides"):
        sides = membership.Membership(
            released, (args.members, args.non_members), options, args.arch, args.model, device
        )
    ours, theirs = sides.attack(released), None if control is None else sides.attack(control)
    rows = [["False positives", "Members found (95% interval)", "The most that ε allows"]]
    rows += [[f"{point.false_positive_rate:.1%}", _found(point), f"{point.bound:.2%}"] for point in ours.points]
    text = f"The area under the ROC curve is {ours.auc:.3f}"
    if theirs:
        rows = [[*row, cell] for row, cell in zip(rows, ["In the control", *map(_found, theirs.points)], strict=True)]
        text += f", and {theirs.auc:.3f} for the control"
    text += ". Guessing gives 0.5. This is one attack, on single records: a stronger one may find more."
    if ours.passes_the_bound:
        text += (
            " It found MORE than ε allows. Either the non-members differ from the members in another way, such as "
            "their source or date, or the guarantee is broken: run audit --method."
        )
    if released.statement.unit != RECORD:
        text += " The unit is a person, so the non-members must be other people's records."
    if picture:
        save(membership.curves_of(ours, theirs), picture)
    private = "These figures come from real data without noise. They are not private" + f", nor is {picture}" * bool(
        picture
    )
    heading = f"Membership inference with {ours.members:,} members and {ours.non_members:,} non-members:"
    data = _as_json(ours) | {"control": theirs and _as_json(theirs), "plot": picture and str(picture), "private": False}
    return Report(data, "\n\n".join([heading, table(rows), paragraphs(text), f"{private}."]))


def report(args: Namespace) -> Report:
    own, foreign = (_OF_METHOD, _OF_RELEASE) if args.release is None else (_OF_RELEASE, _OF_METHOD)
    stray = any(getattr(args, name) is not None and getattr(args, name) is not False for name in foreign)
    if stray or any(getattr(args, name) is None for name in own[:2]):
        raise InputError(
            "Give --method and --eps to audit a method, or a RELEASE with --members and --non-members to attack it. "
            "Their flags do not mix: see `privateset audit --help`."
        )
    return _method(args) if args.release is None else _release(args)
