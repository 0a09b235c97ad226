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
from privateset.system.command_options import TEACHER
from privateset.system.people import RECORD

# An attacker who may find this share of the members is not limited in any useful way.
NEARLY_ALL = 0.99
# The share of held-out images that may look like copies of training ones before the verdict says so.
MAX_NEAR_COPY_SHARE = 0.05
# The chance that a noisy count is so far from the true one that the verdict wrongly doubts --train.
WRONG_SIZE_CHANCE = 1e-3

_TEACHER_IN_WORDS = "The model that is sent"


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
class Finding:
    """What one check found.

    Attributes:
        action: What to do about it. Only a finding that is `FINE` has none.
        section: The id of the part of the page that has the detail, if there is one.
    """

    level: Level
    text: str
    action: str = ""
    section: str = ""

    @property
    def in_words(self) -> str:
        return f"{self.text} {self.action}".strip()


@dataclass(frozen=True)
class Verdict:
    """The level of the gravest finding, all the findings from the gravest down, and what was not checked."""

    level: Level
    headline: str
    findings: list[Finding]
    unchecked: list[str]

    @property
    def concerns(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level is not Level.FINE]

    @property
    def passed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level is Level.FINE]


@dataclass(frozen=True)
class LedgerState:
    """What the holder's ledger says.

    Attributes:
        summary: What `privateset ledger --json` prints.
        made_from_train: Whether the release was made from the data at `--train`, if the ledger can tell.
    """

    summary: Mapping[str, Any]
    made_from_train: bool | None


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
            findings += _judge_score(holder.teacher_score, _TEACHER_IN_WORDS)
        findings += _judge_score(holder.scores[0], _student_in_words(holder))
        findings += _judge_units(release, holder)
        findings += _judge_overlap(release, holder)
    if ledger:
        findings += _judge_ledger(release, ledger)

    findings.sort(key=lambda finding: list(Level).index(finding.level))
    level = findings[0].level
    return Verdict(level, _HEADLINES[level], findings, list(_unchecked(release, holder, ledger)))


def _judge_release(release: ReleaseSummary, faults: Sequence[str]) -> Iterator[Finding]:
    for fault in faults:
        yield Finding(Level.STOP, fault, "Have the data's holder mend that, and make this page again.")
    if release.limits is None:
        yield Finding(
            Level.STOP,
            "It protects nobody: it was made with --eps inf, which adds no noise and gives no guarantee.",
            "Keep it with the data. Only a release that is made with a number for --eps can be sent.",
        )
        return

    yield _judge_guarantee(release, release.limits)
    if release.has_teacher:
        yield Finding(Level.FINE, "A model, the teacher, is sent with the samples. The same guarantee covers it.")
    if not faults:
        yield Finding(Level.FINE, "Its files are unchanged, and the noise that they list is enough for that ε.")
    for warning in release.warnings:
        yield Finding(
            Level.LOOK,
            f"The run that made it gave a warning. {warning}",
            "That does not weaken the protection. Make sure that the receiver knows of it.",
        )
    if release.questions:
        yield Finding(
            Level.LOOK,
            "An earlier version of privateset read its records, and had faults that could void the guarantee.",
            "Put the questions that the command privateset verify lists to whoever made it.",
        )


def _judge_guarantee(release: ReleaseSummary, limits: AttackLimits) -> Finding:
    text = f"Its protection, at ε = {release.epsilon:g} for {release.unit_in_words}, is {release.band.name.lower()}."
    if release.epsilon < WEAK_EPSILON and "%" in limits.worst_case:
        return Finding(Level.FINE, text)
    return Finding(
        Level.LOOK,
        f"{text} In the worst case, an attacker could find {limits.worst_case} of those who are in the data.",
        "Send it only to a receiver whom you also trust by contract, or have it made again with a smaller ε.",
        "guarantee",
    )


def _judge_training_data(
    release: ReleaseSummary, holder: HolderChecks, ledger: LedgerState | None
) -> Iterator[Finding]:
    """Look for signs that --train is not what the release was made from, which would void the other checks."""
    consequence = "If this page was checked against other data, its searches for copies and members show nothing."
    action = "Ask the data's holder whether --train was the release's own data. If not, make this page again."
    if ledger and ledger.made_from_train is False:
        text = "The ledger, which lists the runs on this data, says that it was at another path than --train."
        yield Finding(Level.LOOK, f"{text} {consequence}", action)
    if release.units is None:
        return

    # This is the tail of the count's Laplace noise, with 1 added for rounding.
    max_error = math.log(1 / WRONG_SIZE_CHANCE) / (COUNT_SHARE * release.epsilon) + 1
    has_too_few_records = holder.records < release.units - max_error
    units = holder.units_as_released
    has_other_size = units is not None and abs(units - release.units) > max_error
    if has_too_few_records or has_other_size:
        text = f"The release was made from about {release.units:,} {release.protected.plural}"
        yield Finding(Level.LOOK, f"{text}, and --train has {units or holder.records:,}. {consequence}", action)


def _judge_copies(release: ReleaseSummary, holder: HolderChecks) -> Iterator[Finding]:
    nearest = holder.nearest
    if nearest is None:
        return
    if not nearest.flagged:
        yield Finding(Level.FINE, f"None of the {nearest.samples:,} samples looks like a copy of a real record.")
        return
    text = f"{nearest.flagged:,} of the samples look like copies of real records."
    if nearest.flagged == 1:
        text = "One sample looks like a copy of a real record."
    if release.is_text:
        action = "Short texts can match by chance. Read each pair, and do not send a text that tells of someone."
        yield Finding(Level.LOOK, text, action, "copies")
    else:
        action = "Look at each pair. Do not just delete a sample: the release must be made again."
        yield Finding(Level.STOP, text, action, "copies")


def _judge_attack(holder: HolderChecks) -> Iterator[Finding]:
    """The verdict follows the strongest attack."""
    if holder.why_no_teacher:
        text = "A model is sent, but could be neither scored nor attacked."
        yield Finding(Level.LOOK, text, f"Have this page made again. {holder.why_no_teacher}")
    if not holder.attacks:
        return
    strongest = holder.attacks[0]
    if strongest.exceeds_bound:
        yield Finding(
            Level.STOP,
            f"An attack on the {strongest.target} found more members than ε allows. A member is a record that the "
            "release was made from.",
            "Check that the test records come from the same source as the others. If they do, the guarantee is broken.",
            "attack",
        )
    elif strongest.beats_guessing:
        text = f"An attack on the {strongest.target} could tell which records were used, clearly better than guessing"
        if math.isfinite(strongest.epsilon):
            text += ", though within what ε allows"
        action = "If being in this data is itself a secret, have the release made again with a smaller ε."
        yield Finding(Level.LOOK, f"{text}.", action, "attack")
    else:
        targets = " and ".join(f"the {attack.target}" for attack in holder.attacks)
        yield Finding(
            Level.FINE, f"An attack on {targets} could not tell which records were used much better than guessing."
        )


def _student_in_words(holder: HolderChecks) -> str:
    """The student of the first score. Beside a teacher, it also says what the student learnt from."""
    score = holder.scores[0]
    if score.route == TEACHER:
        return _TEACHER_IN_WORDS
    return f"A new model that learnt from {ROUTES_IN_WORDS[str(score.route)]}"


def _judge_score(score: Score, subject: str) -> Iterator[Finding]:
    if not score.per_class:
        return
    by_chance = guessing(score)
    text = f"{subject} gets {score.balanced_accuracy:.1f}% of real test records right, with every class counted alike."
    text += f" Guessing gets {by_chance:.0f}%"
    if score.real:
        text += (
            f", and the same model gets {score.real.balanced_accuracy:.1f}% after learning from all the real records"
        )
    if score.interval is not None and score.interval[0] <= by_chance:
        action = "It may be of no use. Ask whether it is worth sending."
        yield Finding(Level.LOOK, f"{text}.", action, "usefulness")
    else:
        yield Finding(Level.FINE, f"{text}.")

    if score.accuracy < score.majority:
        yield Finding(
            Level.LOOK,
            f"{subject} gets {score.accuracy:.1f}% of all the test records right, which is under the "
            f"{score.majority:.1f}% of always giving the majority class.",
            "Ask whether the receiver cares as much for the rarer classes. If not, it is of no use to them.",
            "usefulness",
        )


def _judge_units(release: ReleaseSummary, holder: HolderChecks) -> Iterator[Finding]:
    """Look for people who are in several units, and for a δ that is too large for the number of units."""
    people = holder.split_people
    if release.private and people:
        who = "people" if people.certain else "groups, which may be people,"
        what = "records" if release.unit == RECORD else f"values of {release.unit}"
        yield Finding(
            Level.LOOK,
            f"By the data's {people.name}, {people.count:,} {who} have several {what}, and the release protects "
            f"each of those alone. Someone with {people.max_units:,} is protected only at ε = "
            f"{people.max_units * release.epsilon:g}.",
            "To protect people, have it made again with their id as the --unit.",
        )
    elif release.unit != RECORD and not release.protects_people:
        text = f"It protects each {release.unit}, which may not be a person."
        yield Finding(Level.LOOK, text, "Ask the data's holder whether anyone has several.")

    copies_across_units = holder.copies["duplicates_across_units"]
    if release.unit != RECORD and holder.units and copies_across_units:
        yield Finding(
            Level.LOOK,
            f"The same record stands under two ids, in {copies_across_units:,} of the records. Someone with two ids is "
            "protected less than this page says.",
            "Ask the data's holder whether those ids are one person's. If so, the release must be made again.",
        )

    units = holder.units_as_released or holder.units or holder.records
    if release.private and release.delta * units >= 1:
        yield Finding(
            Level.LOOK,
            f"The chance that the guarantee fails, δ = {release.delta:g}, is not under 1 / {units:,}. That would allow "
            "some to be exposed outright.",
            "Have it made again with a smaller --delta.",
        )


def _judge_overlap(release: ReleaseSummary, holder: HolderChecks) -> Iterator[Finding]:
    nearest = holder.nearest
    if holder.overlap["overlap"] or holder.overlap.get("unit_overlap"):
        yield Finding(
            Level.LOOK,
            "The test set, which should be kept apart, overlaps the data that the release was made from. The scores "
            "and the attack leave out what is in both. If that is everything, they flatter.",
            "Have this page made again with a test set from the command privateset split.",
            "overlap",
        )
    elif nearest and not release.is_text and nearest.held_out_flagged > MAX_NEAR_COPY_SHARE * nearest.held_out:
        yield Finding(
            Level.LOOK,
            f"{nearest.held_out_flagged:,} of {nearest.held_out:,} test images, which were kept apart, are nearly the "
            "same as an image that was used. So some people are probably in the data several times, and are protected "
            "less than this page says.",
            "Ask the data's holder for each person's id, and have the release made again with that as the --unit.",
            "copies",
        )


def _judge_ledger(release: ReleaseSummary, ledger: LedgerState) -> Iterator[Finding]:
    summary = ledger.summary
    if all(entry["fingerprint"] != release.fingerprint for entry in summary["releases"]):
        text = "The ledger, which should list every run on this data, does not list this release."
        yield Finding(Level.LOOK, text, "Ask the data's holder to check that its run is counted.", "ledger")
    spent = f"All the runs on this data, by its ledger, have spent ε = {summary['epsilon']:g} together."
    if most_found(FALSE_ALARMS, summary["epsilon"], min(1, summary["delta"])) > NEARLY_ALL:
        text = f"{spent} Someone who gets them all might find nearly everyone who is in the data."
        yield Finding(Level.LOOK, text, "Make sure that no receiver gets several of them.", "ledger")
    else:
        yield Finding(Level.FINE, spent)


def _unchecked(release: ReleaseSummary, holder: HolderChecks | None, ledger: LedgerState | None) -> Iterator[str]:
    """Yield each thing that matters for sending the release, and that the report could not check."""
    yield "That the holder ran this software unchanged, and chose no setting by its results on the private data."
    if release.protects_people:
        yield "Whether each person has only one id."
    elif holder is None or holder.split_people is None:
        yield "Whether anyone has several records. Someone with three is protected only at three times the ε."
    if release.uses_pretrained_models:
        yield "Whether a public model under it was trained on these people's data, which would void the guarantee."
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
        yield "Whether an attack can tell which records were used: there are too few records or people."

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
