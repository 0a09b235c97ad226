"""The opening of a page: what was found, how grave it is, and what could not be checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from privateset.review.holder import Holder
from privateset.review.public import Described
from privateset.review.results import title_of

FINE, LOOK, STOP = LEVELS = "fine", "look", "stop"
WEAK_EPSILON = 10
# The share of held-out images that may look like copies of training ones before the verdict says so.
NEAR_COPIES = 0.05
_HEADLINES = {
    FINE: "These checks found nothing against sending this release.",
    LOOK: "The guarantee checks out, but some points need a look before this release is sent.",
    STOP: "Do not send this release.",
}
_Finding = tuple[str, str]


@dataclass(frozen=True)
class Verdict:
    level: str
    headline: str
    findings: list[str]
    unchecked: list[str]


def _of_release(release: Described, faults: Sequence[str]) -> Iterator[_Finding]:
    yield from ((STOP, fault) for fault in faults)
    if not release.limits:
        yield STOP, "It is NOT PRIVATE: it was made with --eps inf, with no noise and no guarantee."
        return
    limit, weak = release.gaussian_limit or release.limit, release.epsilon >= WEAK_EPSILON
    found = (
        f"finds at most {limit} of those in the data" if "%" in limit else "is not ruled out from finding nearly all"
    )
    yield (
        LOOK if weak or "%" not in limit else FINE,
        f"It protects {release.one} at ε = {release.epsilon:g}{', which is weak' * weak}. An attacker who wrongly "
        f"flags 1% of outsiders {found}.",
    )
    if not faults:
        yield FINE, "Its files are unchanged, and its own accounting supports that ε."
    if release.warnings:
        yield LOOK, "Its run gave warnings, which stand below."


def _of_samples(release: Described, holder: Holder) -> Iterator[_Finding]:
    if (near := holder.nearest) and near.flagged:
        chance = " Short texts can match by chance, so read them." * release.text
        level = LOOK if release.text else STOP
        yield (
            level,
            f"{near.flagged:,} of the samples look like copies of training records, and are flagged below.{chance}",
        )
    elif near:
        yield FINE, f"None of the {near.samples:,} samples is near enough to a training record to be a copy."
    if exposure := holder.exposure:
        if exposure.passes_the_bound:
            yield (
                STOP,
                "An attack found more members than ε allows. Either the two sets differ in another way, or the "
                "guarantee is broken.",
            )
        elif any(point.interval[0] > 2 * point.false_positive_rate for point in exposure.points):
            yield LOOK, "An attack picked out members clearly better than guessing, though within what ε allows."
        else:
            yield FINE, "An attack could not pick out members much better than guessing."
    if (first := holder.scores[0]).per_class:
        chance_level = 100 / len(first.per_class) if first.confusion else 50
        text = f"{title_of(first)}: a balanced accuracy of {first.balanced_accuracy:.1f}%"
        text += f", where guessing gives {chance_level:.0f}%"
        for name, real in (("as many real records", first.real_subset), ("all of them", first.real)):
            text += f", {name} {real.balanced_accuracy:.1f}%" if real else ""
        yield LOOK if first.interval and first.interval[0] <= chance_level else FINE, f"{text}."


def _of_data(release: Described, holder: Holder) -> Iterator[_Finding]:
    if (count := holder.copies["duplicates_across_units"]) and (holder.units or release.one == "one record"):
        yield LOOK, f"{count:,} training records are copies in another unit, and so are protected less than ε says."
    if holder.overlap["overlap"] or holder.overlap.get("unit_overlap"):
        yield LOOK, "The held-out set overlaps the training set, so the scores flatter and the attack is weakened."
    elif (near := holder.nearest) and not release.text and near.held_out_flagged > NEAR_COPIES * near.held_out:
        yield (
            LOOK,
            f"{near.held_out_flagged:,} of {near.held_out:,} held-out images are nearly the same as a training image. "
            "Some people may be in several units, and so be protected less than ε says, and the scores may flatter.",
        )
    if release.limits and release.delta * (units := holder.units or holder.records) >= 1:
        yield LOOK, f"δ = {release.delta:g} is not under 1 / {units:,}, and so would allow some to be exposed outright."
    if account := holder.account:
        if release.fingerprint not in [entry["fingerprint"] for entry in account["releases"]]:
            yield LOOK, "The ledger does not list this release's fingerprint. Check that its run is counted there."
        total = account["epsilon"]
        yield LOOK if total >= WEAK_EPSILON else FINE, f"All the runs in the ledger have spent ε = {total:g} together."


def _unchecked(release: Described, holder: Holder | None) -> Iterator[str]:
    yield "That the holder ran this software unchanged, and chose no setting by its results on the private data."
    if release.one == "one record":
        yield "Whether anyone has several records. With k of them, their ε is k times as large."
    else:
        yield "Whether each person has only one id."
    if "Pretrained models" in release.public:
        yield "Whether a pretrained model was trained on these people's data, which would void the guarantee."
    yield (
        "Runs that were made without the ledger."
        if holder and holder.account
        else "Other releases from the same people."
    )
    if holder is None:
        yield "How useful it is, and how near it is to real records. Only the holder's page can show those."
    else:
        yield (
            "Stronger attacks than the one that was run."
            if holder.exposure
            else "Membership: there are too few records."
        )
        if not release.by_class:
            yield "What the same model would score without noise."
        if release.one != "one record" and not holder.units:
            yield "Whether people are in both sets, or copies in several people: no --unit was given."
    yield "Whether the law or a contract allows sending it."


def judge(release: Described, faults: Sequence[str], holder: Holder | None) -> Verdict:
    found = [
        *_of_release(release, faults),
        *((*_of_samples(release, holder), *_of_data(release, holder)) if holder else ()),
    ]
    found.sort(key=lambda finding: -LEVELS.index(finding[0]))
    level = found[0][0]
    return Verdict(level, _HEADLINES[level], [text for _, text in found], list(_unchecked(release, holder)))
