"""The opening of a report: what was found, how grave it is, and what could not be checked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from privateset.evaluation.advice import ROUTES_IN_WORDS, guessing
from privateset.evaluation.scoring import Score
from privateset.privacy.limits import FALSE_ALARMS, most_found
from privateset.privacy.size import COUNT_SHARE
from privateset.privacy.statement import WEAK_EPSILON
from privateset.review.holder import HolderChecks
from privateset.review.public import AttackLimits, ReleaseSummary
from privateset.review.results import title_of
from privateset.system.people import RECORD

# An attacker who may find this share of the members is not limited in any useful way.
NEARLY_ALL = 0.99
# The share of held-out images that may look like copies of training ones before the verdict says so.
MAX_NEAR_COPY_SHARE = 0.05
# The chance that a noisy count is so far from the true one that the verdict wrongly doubts --train.
WRONG_SIZE_CHANCE = 1e-3


class Level(StrEnum):
    """How grave a finding is, from the gravest down."""

    STOP = "stop"
    LOOK = "look"
    FINE = "fine"


_HEADLINES = {
    Level.STOP: "Do not send this release.",
    Level.LOOK: "Some points need a look before this release is sent.",
    Level.FINE: "These checks found nothing against sending this release.",
}


@dataclass(frozen=True)
class Verdict:
    """The level of the gravest finding, all the findings from the gravest down, and what was not checked."""

    level: Level
    headline: str
    findings: list[str]
    unchecked: list[str]


@dataclass(frozen=True)
class LedgerState:
    """What the holder's ledger says.

    Attributes:
        summary: What `privateset ledger --json` prints.
        made_from_train: Whether the release was made from the data at `--train`, if the ledger can tell.
    """

    summary: Mapping[str, Any]
    made_from_train: bool | None


@dataclass(frozen=True)
class _Finding:
    level: Level
    text: str


def judge(
    release: ReleaseSummary, faults: Sequence[str], holder: HolderChecks | None, ledger: LedgerState | None
) -> Verdict:
    """Give the verdict on a release, from the `faults` that `verify` found and from any checks by its holder."""
    findings = list(_judge_release(release, faults))
    if holder:
        findings += _judge_training_data(release, holder, ledger)
        findings += _judge_copies(release, holder)
        findings += _judge_attack(holder)
        if holder.teacher_score:
            findings += _judge_score(holder.teacher_score, title_of(holder.teacher_score))
        findings += _judge_score(holder.scores[0], _student_in_words(holder))
        findings += _judge_units(release, holder)
        findings += _judge_overlap(release, holder)
    if ledger:
        findings += _judge_ledger(release, ledger)

    findings.sort(key=lambda finding: list(Level).index(finding.level))
    level = findings[0].level
    texts = [finding.text for finding in findings]
    return Verdict(level, _HEADLINES[level], texts, list(_unchecked(release, holder, ledger)))


def _judge_release(release: ReleaseSummary, faults: Sequence[str]) -> Iterator[_Finding]:
    for fault in faults:
        yield _Finding(Level.STOP, fault)
    if release.limits is None:
        yield _Finding(Level.STOP, "It is NOT PRIVATE: it was made with --eps inf, with no noise and no guarantee.")
        return

    yield _judge_guarantee(release, release.limits)
    if release.has_teacher:
        yield _Finding(
            Level.FINE,
            "A model is sent with the samples: the teacher, a classifier that was trained on the records with noise. "
            "The same guarantee covers it.",
        )
    if not faults:
        yield _Finding(Level.FINE, "Its files are unchanged, and its own accounting supports that ε.")
    if release.warnings:
        yield _Finding(Level.LOOK, "Its run gave warnings, which stand below.")
    if release.questions:
        yield _Finding(
            Level.LOOK,
            "An earlier version of privateset read its records, and had faults that could void ε. `privateset verify` "
            "lists what to ask its maker.",
        )


def _judge_guarantee(release: ReleaseSummary, limits: AttackLimits) -> _Finding:
    level = Level.FINE
    strength = f"ε = {release.epsilon:g}"
    if release.epsilon >= WEAK_EPSILON:
        level = Level.LOOK
        strength += ", which is weak"

    limit = limits.gaussian or limits.general
    if "%" in limit:
        outcome = f"finds at most {limit} of those in the data"
    else:
        level = Level.LOOK
        outcome = "is not ruled out from finding nearly all"

    text = f"It protects {release.unit_in_words} at {strength}. "
    text += f"An attacker who wrongly flags 1% of outsiders {outcome}."
    if limits.gaussian:
        text += f" {limits.difference}"
    return _Finding(level, text)


def _judge_training_data(
    release: ReleaseSummary, holder: HolderChecks, ledger: LedgerState | None
) -> Iterator[_Finding]:
    """Look for signs that --train is not what the release was made from, which would void the other checks."""
    consequence = "If it is not the release's own data, the checks for copies and members on this page show nothing."
    if ledger and ledger.made_from_train is False:
        yield _Finding(
            Level.LOOK,
            f"The ledger says that the release was made from data at another path than --train. {consequence}",
        )
    if release.units is None:
        return

    # This is the tail of the count's Laplace noise, with 1 added for rounding.
    max_error = math.log(1 / WRONG_SIZE_CHANCE) / (COUNT_SHARE * release.epsilon) + 1
    has_too_few_records = holder.records < release.units - max_error
    units = holder.units_as_released
    has_other_size = units is not None and abs(units - release.units) > max_error
    if has_too_few_records or has_other_size:
        yield _Finding(
            Level.LOOK,
            f"The release was made from about {release.units:,} units, and --train has {units or holder.records:,}. "
            f"{consequence}",
        )


def _judge_copies(release: ReleaseSummary, holder: HolderChecks) -> Iterator[_Finding]:
    nearest = holder.nearest
    if nearest is None:
        return
    if not nearest.flagged:
        yield _Finding(
            Level.FINE, f"None of the {nearest.samples:,} samples is near enough to a training record to be a copy."
        )
        return
    text = f"{nearest.flagged:,} of the samples look like copies of training records, and are flagged below."
    if release.is_text:
        yield _Finding(Level.LOOK, f"{text} Short texts can match by chance, so read them.")
    else:
        yield _Finding(Level.STOP, text)


def _judge_attack(holder: HolderChecks) -> Iterator[_Finding]:
    """The verdict follows the strongest attack."""
    if holder.why_no_teacher:
        yield _Finding(
            Level.LOOK, f"The teacher is sent, but could be neither scored nor attacked. {holder.why_no_teacher}"
        )
    if not holder.attacks:
        return
    strongest = holder.attacks[0]
    if strongest.exceeds_bound:
        yield _Finding(
            Level.STOP,
            f"An attack on the {strongest.target} found more members than ε allows. Either the two sets differ in "
            "another way, or the guarantee is broken.",
        )
    elif strongest.beats_guessing:
        text = f"An attack on the {strongest.target} picked out members clearly better than guessing"
        if math.isfinite(strongest.epsilon):
            text += ", though within what ε allows"
        yield _Finding(Level.LOOK, f"{text}.")
    else:
        targets = " and ".join(f"the {attack.target}" for attack in holder.attacks)
        yield _Finding(Level.FINE, f"Attacking {targets} could not pick out members much better than guessing.")


def _student_in_words(holder: HolderChecks) -> str:
    """The student of the first score. Beside a teacher, it also says what the student learnt from."""
    score = holder.scores[0]
    if holder.teacher_score is None:
        return title_of(score)
    return f"{title_of(score)}, trained on {ROUTES_IN_WORDS[str(score.route)]}"


def _judge_score(score: Score, title: str) -> Iterator[_Finding]:
    if not score.per_class:
        return
    by_chance = guessing(score)
    text = f"{title}: a balanced accuracy of {score.balanced_accuracy:.1f}%, where guessing gives {by_chance:.0f}%"
    if score.hard_labels:
        text += f", hard labels alone {score.hard_labels.balanced_accuracy:.1f}%"
    if score.real_subset:
        text += f", as many real records {score.real_subset.balanced_accuracy:.1f}%"
    if score.real:
        text += f", all of them {score.real.balanced_accuracy:.1f}%"
    may_be_guessing = score.interval is not None and score.interval[0] <= by_chance
    yield _Finding(Level.LOOK if may_be_guessing else Level.FINE, f"{text}.")

    if score.accuracy < score.majority:
        yield _Finding(
            Level.LOOK,
            f"{title}: its accuracy of {score.accuracy:.1f}% is under the {score.majority:.1f}% of always giving the "
            "majority class. It is of use only to a receiver who cares as much for the rarer classes.",
        )


def _judge_units(release: ReleaseSummary, holder: HolderChecks) -> Iterator[_Finding]:
    """Look for people who are in several units, and for a δ that is too large for the number of units."""
    people = holder.split_people
    if release.private and people:
        who = "people" if people.certain else "groups, which may be people,"
        what = "records" if release.unit == RECORD else f"values of {release.unit}"
        yield _Finding(
            Level.LOOK,
            f"By the data's {people.name}, {people.count:,} {who} have several {what}, and the release protects "
            f"each of those alone. Someone with {people.max_units:,} is protected only at ε = "
            f"{people.max_units * release.epsilon:g}. To protect people, make it again with them as the --unit.",
        )
    elif release.unit != RECORD and not release.protects_people:
        yield _Finding(
            Level.LOOK, f"Its unit is {release.unit}, which may not be a person. Check that nobody has several."
        )

    copies_across_units = holder.copies["duplicates_across_units"]
    if release.unit != RECORD and holder.units and copies_across_units:
        yield _Finding(
            Level.LOOK,
            f"{copies_across_units:,} training records are copies of another unit's. If that is one person under two "
            "ids, they are protected less than ε says.",
        )

    units = holder.units_as_released or holder.units or holder.records
    if release.private and release.delta * units >= 1:
        yield _Finding(
            Level.LOOK,
            f"δ = {release.delta:g} is not under 1 / {units:,}, and so would allow some to be exposed outright.",
        )


def _judge_overlap(release: ReleaseSummary, holder: HolderChecks) -> Iterator[_Finding]:
    nearest = holder.nearest
    if holder.overlap["overlap"] or holder.overlap.get("unit_overlap"):
        yield _Finding(
            Level.LOOK,
            "The held-out set overlaps the training set. The scores and the attack leave out what is in both, unless "
            "that is everything, in which case they flatter.",
        )
    elif nearest and not release.is_text and nearest.held_out_flagged > MAX_NEAR_COPY_SHARE * nearest.held_out:
        yield _Finding(
            Level.LOOK,
            f"{nearest.held_out_flagged:,} of {nearest.held_out:,} held-out images are nearly the same as a training "
            "image. Some people may be in several units, and so be protected less than ε says, and the scores may "
            "flatter.",
        )


def _judge_ledger(release: ReleaseSummary, ledger: LedgerState) -> Iterator[_Finding]:
    summary = ledger.summary
    if all(entry["fingerprint"] != release.fingerprint for entry in summary["releases"]):
        yield _Finding(
            Level.LOOK, "The ledger does not list this release's fingerprint. Check that its run is counted there."
        )
    spent = f"All the runs in the ledger have spent ε = {summary['epsilon']:g} together."
    if most_found(FALSE_ALARMS, summary["epsilon"], min(1, summary["delta"])) > NEARLY_ALL:
        yield _Finding(
            Level.LOOK, f"{spent} That alone does not keep someone who gets them all from finding nearly every member."
        )
    else:
        yield _Finding(Level.FINE, spent)


def _unchecked(release: ReleaseSummary, holder: HolderChecks | None, ledger: LedgerState | None) -> Iterator[str]:
    """Yield each thing that matters for sending the release, and that the report could not check."""
    yield "That the holder ran this software unchanged, and chose no setting by its results on the private data."
    if release.protects_people:
        yield "Whether each person has only one id."
    elif holder is None or holder.split_people is None:
        yield "Whether anyone has several records. With k of them, their ε is k times as large."
    if release.uses_pretrained_models:
        yield "Whether a pretrained model was trained on these people's data, which would void the guarantee."
    if ledger:
        yield "Runs that were made without the ledger."
    else:
        yield "Other releases from the same people."
    if holder:
        yield from _unchecked_by_holder(release, holder, ledger)
    else:
        yield "How useful it is, and how near it is to real records. Only the holder's page can show those."
    yield "Whether the law or a contract allows sending it."


def _unchecked_by_holder(release: ReleaseSummary, holder: HolderChecks, ledger: LedgerState | None) -> Iterator[str]:
    if ledger is None or not ledger.made_from_train:
        if release.units:
            yield "That --train is the data that the release was made from, beyond its size."
        else:
            yield "That --train is the data that the release was made from."

    if holder.attacks:
        yield "Stronger attacks than those that were run."
    else:
        yield "Membership: there are too few records or people."

    if holder.teacher_score and not release.is_transfer_set:
        yield "What a transfer set or the receiver's own records would teach. The evaluate command scores those."

    is_model = not release.by_class
    if is_model:
        yield "What the same model would score without noise."
    elif release.is_text:
        yield "Copies that were reworded, and copies of a part of a record."
    else:
        yield (
            "Copies that were shifted, cropped, rescaled or turned by other than a right angle, and copies of a part "
            "of a record. Those that were mirrored, dimmed or brightened were looked for."
        )

    if release.unit != RECORD and not holder.units:
        yield "Whether people are in both sets, or copies in several people: no --unit was given."
