"""The privacy claim that goes with a release: its data, the check of that data, and the claim in plain words."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from privateset.migrations import releases as migrations
from privateset.privacy.limits import FALSE_ALARMS, in_percent, most_found
from privateset.privacy.stages import Stage, Stages, epsilon_to_json, total
from privateset.system.people import PERSON, RECORD, VOLUME, names_a_person

# The version of the text that `Statement.in_words` gives.
WORDING = 4
# From this ε on, the guarantee is called weak.
WEAK_EPSILON = 10
NOT_PRIVATE = "NOT PRIVATE: made with --eps inf, with no noise and no guarantee. Treat it like the real records."

# These are keys of a statement's `public`.
DECLARED_SIZE = "records"  # The number of units, where `--records` declared it.
DISJOINT = "disjoint"  # The holder's word that combined releases have no unit in common.
MODELS = "models"  # The pretrained models that were used.
PARTS = "parts"  # The `public` of each release that was combined into this one.
SHAPE = "shape"  # The shape of an image.
SHARED_WORDS = "shared_words"  # Words of the records are released, by a threshold.
SPELLING = "spelling"  # The class names are spelt as in the data.
VALIDATION = "validation"  # Public validation data steered the training.

# The stages may add up to this much more than the claim, relatively, since a combination's totals are rounded.
_ROUNDING_TOLERANCE = 1e-9
_MAX_UNIT_NAME_LENGTH = 60
# What Markdown could take as markup. An underscore is harmless only between two letters or digits.
_NOT_PLAIN = re.compile(r"[^\w .-]|(?<![^\W_])_|_(?![^\W_])")


def assumptions(public: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a statement's `public`, and then that of each release that was combined into it, at any depth."""
    yield public
    for part in public.get(PARTS, ()):
        yield from assumptions(part)


@dataclass(frozen=True)
class Statement:
    """The claim that a release is (ε, δ)-differentially private for adding or removing one unit.

    Attributes:
        epsilon: The claimed ε, which is infinite for a control that is not private.
        delta: The claimed δ.
        unit: `RECORD`, or what grouped the records, such as "folder" or a column's name.
        stages: The noised queries that the release was computed from, with their budgets.
        public: What the claim assumes to be public, as JSON. It is written to `privacy.json` whole.
        wording: The version of the text in which the release's README states the claim.
    """

    epsilon: float
    delta: float
    unit: str
    stages: Stages
    public: Mapping[str, Any]
    wording: int = WORDING

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon)

    def assumes(self, key: str) -> bool:
        """Whether this release, or any that was combined into it, has `key` in its `public`."""
        return any(key in public for public in assumptions(self.public))

    def to_json(self) -> dict[str, Any]:
        """The statement's entries in `privacy.json`."""
        content: dict[str, Any] = {}
        if not self.private:
            content["warning"] = NOT_PRIVATE
        content["epsilon"] = epsilon_to_json(self.epsilon)
        content["delta"] = self.delta
        content["unit"] = self.unit
        content["stages"] = [stage.to_json() for stage in self.stages]
        content["public"] = dict(self.public)
        content.update(migrations.wording_as_stored(self.wording))
        return content

    def faults(self) -> list[str]:
        """Recompute ε from the events, and list the ways in which they fail to support the claim."""
        faults = []
        for number, stage in enumerate(self.stages, 1):
            if not stage.branches or not all(stage.branches):
                faults.append(f"Stage {number} has a budget and no event, so nothing supports it.")
            if len(stage.branches) > 1 and self.unit != RECORD and DISJOINT not in self.public:
                faults.append(f"Stage {number} has branches for disjoint units, but a person may be in all of them.")
            # Accounting is slow, and one fault is enough.
            if not faults:
                faults += _accounting_faults(stage, number)

        spent_epsilon, spent_delta = total(self.stages)
        for symbol, spent, claimed in (("ε", spent_epsilon, self.epsilon), ("δ", spent_delta, self.delta)):
            if spent > claimed * (1 + _ROUNDING_TOLERANCE):
                faults.append(f"The stages add up to {symbol} = {spent:.6g}, more than the {claimed:.6g} claimed.")
        return faults

    @property
    def protects_people(self) -> bool:
        """Whether the unit's name says that a unit is a person, and not a record, a study or a lesion."""
        return self.unit != RECORD and names_a_person(self.unit)

    @property
    def unit_in_words(self) -> str:
        """What the guarantee protects. The unit's name is the user's text, so only its plain characters are kept."""
        if self.unit == RECORD:
            return "one record"
        if self.unit == PERSON:
            return "one person with all their records"
        if self.unit == VOLUME and self.wording == WORDING:
            return "one volume with all its slices"
        one_line = " ".join(self.unit.split())
        name = _NOT_PLAIN.sub("", one_line)[:_MAX_UNIT_NAME_LENGTH]
        if self.protects_people:
            return f'one person with all their records, as told by "{name}"'
        return f'all the records that have one "{name}"'

    @property
    def attack_limit(self) -> str:
        """The share of members that any test can find at 1% of false positives: a percentage, or "nearly all"."""
        return in_percent(float(most_found(FALSE_ALARMS, self.epsilon, self.delta)))

    def in_words(self) -> list[str]:
        """The guarantee, as paragraphs.

        `verify` demands that a release's README says exactly this. New words therefore need a new key in `public`, or
        a new `WORDING` with the present text moved to the migrations.
        """
        if not self.private:
            return [NOT_PRIVATE]
        if self.wording < migrations.FIRST_WORDING_WITH_CAVEATS:
            return migrations.guarantee_in_earlier_wording(
                self.wording, self.epsilon, self.delta, self.unit, self.public, self.attack_limit
            )
        return [self._claim(), *self._caveats(), self._scope()]

    def _claim(self) -> str:
        """The first paragraph: ε, δ, the unit, and what they mean for an attacker."""
        if self.unit == RECORD:
            units = "records"
        elif self.protects_people:
            units = "people"
        else:
            units = "groups of records"

        claim = (
            f"This release is differentially private with ε = {self.epsilon:g} and δ = {self.delta:g}, for adding or "
            f"removing {self.unit_in_words}."
        )
        if self.wording != WORDING:
            return f"{claim} {migrations.attack_in_wording_3(units, self.attack_limit)}"

        if "%" in self.attack_limit:
            limit = f"They can then find at most {self.attack_limit} of the members, where guessing finds 1%."
        else:
            limit = "At this ε, they might still find nearly all of the members."
        return (
            f"{claim} Suppose that someone tries to tell which {units} are members of the data, and knows all the rest "
            f"of it. Suppose too that they wrongly take 1% of the outsiders for members. {limit} The same holds for "
            "every model trained on the release."
        )

    def _caveats(self) -> list[str]:
        """A paragraph for each way in which this release protects less than a reader might suppose."""
        caveats = []
        if self.epsilon >= WEAK_EPSILON:
            caveats.append(f"At ε of {WEAK_EPSILON} or more this guarantee is weak. An ε near 1 protects far more.")
        if DISJOINT in self.public:
            unit = "record" if self.unit == RECORD else "person"
            caveats.append(
                f"It joins several releases, and rests on the holder's word that no {unit} went into two of those "
                f"whose budgets are not added. A {unit} that did is protected only by the sum of their ε and δ."
            )
        if self.unit == RECORD:
            caveats.append("A person with several records is protected less than that.")
        elif not self.protects_people:
            caveats.append("A person with several such groups of records is protected less than that.")
        if self.assumes(DECLARED_SIZE):
            caveats.append(
                "The number of units was declared with --records, and is not protected. If that number is exact, "
                "someone who knows all the rest of the data can tell from it whether one more unit is there."
            )
        if self.assumes(VALIDATION):
            caveats.append("The data of --public-validation steered the training, and is not protected.")
        if SHARED_WORDS in self.public:
            caveats.append(
                "Some of its words are from the records: those that so many records or people share that their noised "
                "count passed a threshold. The guarantee covers them, but such a word may still be a name."
            )
        return caveats

    def _scope(self) -> str:
        """The last paragraph: what is assumed public, and what the claim does not cover."""
        names = "The class names and their spelling" if self.assumes(SPELLING) else "The class names"
        if not self.assumes(MODELS):
            inputs = "the image shape"
        elif self.assumes(SHAPE):
            inputs = "the pretrained models, the image shape"
        else:
            inputs = "the pretrained models"
        return (
            f"{names}, {inputs}, the input's layout and the settings are assumed public: the claim "
            "compares datasets that agree on them and pass the input checks. It does not cover settings chosen by "
            "looking at results on the private data, nor hide what is true of the population as a whole. Further "
            "releases from the same data add their ε and δ to these."
        )


def _accounting_faults(stage: Stage, number: int) -> list[str]:
    """The fault of a stage whose events cost more than its budget, or cannot be shown not to."""
    from privateset.privacy import accounting  # It is slow to import, and only this check needs it.

    try:
        if accounting.within_budget(stage):
            return []
        cost = f"ε = {accounting.stage_epsilon(stage):.6g}"
        threshold_delta = max(accounting.threshold_delta(branch) for branch in stage.branches)
    except (ArithmeticError, ValueError, RuntimeError, MemoryError):
        # A stranger chooses the events, and dp-accounting fails in all these ways on extreme ones.
        return [f"The events of stage {number} are beyond what can be accounted for."]
    if threshold_delta:
        cost += f" once their thresholds have taken δ = {threshold_delta:.3g}"
    return [f"The events of stage {number} cost {cost}, more than its budget of {stage.epsilon:.6g}."]
