"""The opening of a page: what was found, how grave it is, and what could not be checked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from privateset.evaluation.scoring import Score
from privateset.privacy.limits import FALSE_ALARMS, most_found
from privateset.privacy.size import COUNT_SHARE
from privateset.review.holder import Holder
from privateset.review.public import Described
from privateset.review.results import title_of
from privateset.system.people import RECORD

FINE, LOOK, STOP = LEVELS = "fine", "look", "stop"
WEAK_EPSILON = 10
# An attacker who may find this share of the members is not limited in any useful way.
NEARLY_ALL = 0.99
# The share of held-out images that may look like copies of training ones before the verdict says so.
NEAR_COPIES = 0.05
# The chance that a noisy count is so far from the true one that the verdict doubts --train.
WRONG_SIZE_CHANCE = 1e-3
_HEADLINES = {
    FINE: "These checks found nothing against sending this release.",
    LOOK: "Some points need a look before this release is sent.",
    STOP: "Do not send this release.",
}
_Finding = tuple[str, str]


@dataclass(frozen=True)
class Verdict:
    level: str
    headline: str
    findings: list[str]
    unchecked: list[str]


@dataclass(frozen=True)
class LedgerState:
    """A ledger's `summary`, and whether it says that the release was made from `--train`, if it can tell."""

    summary: Mapping[str, Any]
    made_from_train: bool | None


def _of_release(release: Described, faults: Sequence[str]) -> Iterator[_Finding]:
    yield from ((STOP, fault) for fault in faults)
    if not release.limits:
        yield STOP, "It is NOT PRIVATE: it was made with --eps inf, with no noise and no guarantee."
        return
    limit = release.gaussian_limit or release.limit
    is_limited = "%" in limit
    is_weak = release.epsilon >= WEAK_EPSILON
    strength = f"ε = {release.epsilon:g}, which is weak" if is_weak else f"ε = {release.epsilon:g}"
    found = f"finds at most {limit} of those in the data" if is_limited else "is not ruled out from finding nearly all"
    yield (
        FINE if is_limited and not is_weak else LOOK,
        f"It protects {release.one} at {strength}. An attacker who wrongly flags 1% of outsiders {found}.",
    )
    if not faults:
        yield FINE, "Its files are unchanged, and its own accounting supports that ε."
    if release.warnings:
        yield LOOK, "Its run gave warnings, which stand below."
    if release.questions:
        yield (
            LOOK,
            "An earlier version of privateset read its records, and had faults that could void ε. `privateset verify` "
            "lists what to ask its maker.",
        )


def _of_copies(release: Described, holder: Holder) -> Iterator[_Finding]:
    near = holder.nearest
    if near is None:
        return
    if not near.flagged:
        yield FINE, f"None of the {near.samples:,} samples is near enough to a training record to be a copy."
        return
    text = f"{near.flagged:,} of the samples look like copies of training records, and are flagged below."
    if release.text:
        yield LOOK, f"{text} Short texts can match by chance, so read them."
    else:
        yield STOP, text


def _of_attack(holder: Holder) -> Iterator[_Finding]:
    exposure = holder.exposure
    if exposure is None:
        return
    if exposure.passes_the_bound:
        yield (
            STOP,
            "An attack found more members than ε allows. Either the two sets differ in another way, or the guarantee "
            "is broken.",
        )
    elif any(point.interval[0] > 2 * point.false_positive_rate for point in exposure.points):
        yield LOOK, "An attack picked out members clearly better than guessing, though within what ε allows."
    else:
        yield FINE, "An attack could not pick out members much better than guessing."


def _of_score(score: Score) -> Iterator[_Finding]:
    if not score.per_class:
        return
    guessing = 100 / len(score.per_class) if score.confusion else 50
    text = f"{title_of(score)}: a balanced accuracy of {score.balanced_accuracy:.1f}%"
    text += f", where guessing gives {guessing:.0f}%"
    for name, real in (("as many real records", score.real_subset), ("all of them", score.real)):
        if real:
            text += f", {name} {real.balanced_accuracy:.1f}%"
    yield LOOK if score.interval and score.interval[0] <= guessing else FINE, f"{text}."
    if score.accuracy < score.majority:
        yield (
            LOOK,
            f"Its accuracy of {score.accuracy:.1f}% is under the {score.majority:.1f}% of always giving the majority "
            "class. It is of use only to a receiver who cares as much for the rarer classes.",
        )


def _of_units(release: Described, holder: Holder) -> Iterator[_Finding]:
    if release.limits and (people := holder.people):
        what = "records" if release.unit == RECORD else f"values of {release.unit}"
        who = "people" if people.certain else "groups, which may be people,"
        yield (
            LOOK,
            f"By the data's {people.name}, {people.with_several:,} {who} have several {what}, and the release protects "
            f"each of those alone. Someone with {people.most_units:,} is protected only at ε = "
            f"{people.most_units * release.epsilon:g}. To protect people, make it again with them as the --unit.",
        )
    elif release.unit != RECORD and not release.protects_people:
        yield LOOK, f"Its unit is {release.unit}, which may not be a person. Check that nobody has several."
    if release.unit != RECORD and holder.units and (count := holder.copies["duplicates_across_units"]):
        yield (
            LOOK,
            f"{count:,} training records are copies of another unit's. If that is one person under two ids, they are "
            "protected less than ε says.",
        )
    if release.limits and release.delta * (units := holder.counted or holder.units or holder.records) >= 1:
        yield LOOK, f"δ = {release.delta:g} is not under 1 / {units:,}, and so would allow some to be exposed outright."


def _of_train(release: Described, holder: Holder, ledger: LedgerState | None) -> Iterator[_Finding]:
    """Every other check is empty if --train is not what the release was made from."""
    void = "If it is not the release's own data, the checks for copies and members on this page show nothing."
    if ledger and ledger.made_from_train is False:
        yield LOOK, f"The ledger says that the release was made from data at another path than --train. {void}"
    if release.units is None:
        return
    noise = math.log(1 / WRONG_SIZE_CHANCE) / (COUNT_SHARE * release.epsilon) + 1
    too_few = holder.records < release.units - noise
    if too_few or (holder.counted is not None and abs(holder.counted - release.units) > noise):
        yield (
            LOOK,
            f"The release was made from about {release.units:,.0f} units, and --train has "
            f"{holder.counted or holder.records:,}. {void}",
        )


def _of_overlap(release: Described, holder: Holder) -> Iterator[_Finding]:
    near = holder.nearest
    if holder.overlap["overlap"] or holder.overlap.get("unit_overlap"):
        yield (
            LOOK,
            "The held-out set overlaps the training set. The scores and the attack leave out what is in both, unless "
            "that is everything, in which case they flatter.",
        )
    elif near and not release.text and near.held_out_flagged > NEAR_COPIES * near.held_out:
        yield (
            LOOK,
            f"{near.held_out_flagged:,} of {near.held_out:,} held-out images are nearly the same as a training image. "
            "Some people may be in several units, and so be protected less than ε says, and the scores may flatter.",
        )


def _of_ledger(release: Described, ledger: LedgerState) -> Iterator[_Finding]:
    summary = ledger.summary
    if release.fingerprint not in [entry["fingerprint"] for entry in summary["releases"]]:
        yield LOOK, "The ledger does not list this release's fingerprint. Check that its run is counted there."
    spent = f"All the runs in the ledger have spent ε = {summary['epsilon']:g} together"
    if most_found(FALSE_ALARMS, summary["epsilon"], min(1, summary["delta"])) > NEARLY_ALL:
        yield LOOK, f"{spent}. That alone does not keep someone who gets them all from finding nearly every member."
    else:
        yield FINE, f"{spent}."


def _unchecked(release: Described, holder: Holder | None, ledger: LedgerState | None) -> Iterator[str]:
    yield "That the holder ran this software unchanged, and chose no setting by its results on the private data."
    if release.protects_people:
        yield "Whether each person has only one id."
    elif not (holder and holder.people):
        yield "Whether anyone has several records. With k of them, their ε is k times as large."
    if "Pretrained models" in release.public:
        yield "Whether a pretrained model was trained on these people's data, which would void the guarantee."
    yield "Runs that were made without the ledger." if ledger else "Other releases from the same people."
    if holder is None:
        yield "How useful it is, and how near it is to real records. Only the holder's page can show those."
    else:
        yield from _unchecked_by_holder(release, holder, ledger)
    yield "Whether the law or a contract allows sending it."


def _unchecked_by_holder(release: Described, holder: Holder, ledger: LedgerState | None) -> Iterator[str]:
    if not (ledger and ledger.made_from_train):
        by_size = ", beyond its size" if release.units else ""
        yield f"That --train is the data that the release was made from{by_size}."
    if holder.exposure:
        yield "Stronger attacks than the one that was run."
    else:
        yield "Membership: there are too few records or people."
    if not release.by_class:
        yield "What the same model would score without noise."
    elif release.text:
        yield "Copies that were reworded, and copies of a part of a record."
    else:
        yield (
            "Copies that were shifted, cropped, rescaled or turned by other than a right angle, and copies of a part "
            "of a record. Those that were mirrored, dimmed or brightened were looked for."
        )
    if release.unit != RECORD and not holder.units:
        yield "Whether people are in both sets, or copies in several people: no --unit was given."


def judge(release: Described, faults: Sequence[str], holder: Holder | None, ledger: LedgerState | None) -> Verdict:
    found = list(_of_release(release, faults))
    if holder:
        found += _of_train(release, holder, ledger)
        found += _of_copies(release, holder)
        found += _of_attack(holder)
        found += _of_score(holder.scores[0])
        found += _of_units(release, holder)
        found += _of_overlap(release, holder)
    if ledger:
        found += _of_ledger(release, ledger)
    found.sort(key=lambda finding: -LEVELS.index(finding[0]))
    level = found[0][0]
    return Verdict(level, _HEADLINES[level], [text for _, text in found], list(_unchecked(release, holder, ledger)))
