"""The claim that goes with a release: as the data of `privacy.json`, checked, and in plain words."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from privateset.privacy.limits import FALSE_ALARMS, in_percent, most_found
from privateset.privacy.stages import Stage, Stages, epsilon_from_json, epsilon_to_json, is_number, total
from privateset.system.people import PERSON, RECORD, names_a_person

WORDING = 3
# The key in `public` of the declaration that releases have no record in common.
DISJOINT = "disjoint"
# The key in `public` that says that the names are spelt as in the data.
SPELLING = "spelling"
# The key in `public` that says that words of the records are released, by a threshold.
SHARED_WORDS = "shared_words"
# The keys in `public` of a declared size, of public validation data, and of the assumptions of combined releases.
DECLARED_SIZE = "records"
VALIDATION = "validation"
PARTS = "parts"
NOT_PRIVATE = "NOT PRIVATE: made with --eps inf, with no noise and no guarantee. Treat it like the real records."


def assumptions(public: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A statement's `public`, and that of each release that was combined into it."""
    yield public
    for part in public.get(PARTS, ()):
        yield from assumptions(part)


@dataclass(frozen=True)
class Statement:
    """`unit` is `RECORD`, or what grouped the records: `folder` or a column's name. `public` lists the assumptions.

    `wording` is the version of `in_words` that a release's README holds.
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

    def to_json(self) -> dict[str, Any]:
        return {
            **({} if self.private else {"warning": NOT_PRIVATE}),
            "epsilon": epsilon_to_json(self.epsilon),
            "delta": self.delta,
            "unit": self.unit,
            "stages": [stage.to_json() for stage in self.stages],
            "public": dict(self.public),
            **({"wording": self.wording} if self.wording > 1 else {}),
        }

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Statement":
        if not (is_number(value["delta"]) and 0 <= value["delta"] < 1):
            raise ValueError(f"{value['delta']!r} is not a δ")
        if not isinstance(value["unit"], str):
            raise ValueError(f"{value['unit']!r} is not a unit")
        stages = tuple(Stage.from_json(stage) for stage in value["stages"])
        if (wording := value.get("wording", 1)) not in range(1, WORDING + 1):
            raise ValueError(f"its wording {wording!r} is unknown, and may need a newer privateset")
        claim = epsilon_from_json(value["epsilon"]), value["delta"], value["unit"]
        return cls(*claim, stages, dict(value["public"]), wording)

    def faults(self) -> list[str]:
        """Recompute ε from the events, and list the ways in which they fail to support the claim."""
        from privateset.privacy import accounting  # Slow to import, and loading a release does not need it.

        faults = []
        for number, stage in enumerate(self.stages, 1):
            if not (stage.branches and all(stage.branches)):
                faults.append(f"Stage {number} has a budget and no event, so nothing supports it.")
            if len(stage.branches) > 1 and self.unit != RECORD:
                faults.append(f"Stage {number} has branches for disjoint units, but a person may be in all of them.")
            if faults:  # Accounting is slow, and one fault is enough.
                continue
            try:
                if not accounting.within_budget(stage):
                    cost = f"ε = {accounting.stage_epsilon(stage):.6g}"
                    if by_thresholds := max(map(accounting.threshold_delta, stage.branches)):
                        cost += f" once their thresholds have taken δ = {by_thresholds:.3g}"
                    faults.append(
                        f"The events of stage {number} cost {cost}, more than its budget of {stage.epsilon:.6g}."
                    )
            except (ArithmeticError, ValueError, RuntimeError, MemoryError):
                faults.append(f"The events of stage {number} are beyond what can be accounted for.")
        for name, spent, claimed in zip("εδ", total(self.stages), (self.epsilon, self.delta), strict=True):
            if spent > claimed * (1 + 1e-9):
                faults.append(f"The stages add up to {name} = {spent:.6g}, more than the {claimed:.6g} claimed.")
        return faults

    @property
    def protects_people(self) -> bool:
        return self.unit != RECORD and (self.wording < 3 or names_a_person(self.unit))

    @property
    def unit_in_words(self) -> str:
        """What the guarantee protects. The unit's name is the user's text, so only its plain characters are kept."""
        if self.unit == RECORD:
            return "one record"
        if self.wording < 3 or self.unit == PERSON:
            return "one person with all their records"
        name = re.sub(r"[^\w .-]|(?<![^\W_])_|_(?![^\W_])", "", " ".join(self.unit.split()))[:60]
        if self.protects_people:
            return f'one person with all their records, as told by "{name}"'
        return f'all the records that have one "{name}"'

    def _assumes(self, key: str) -> bool:
        """Whether `public` has this key or, since wording 3, any release that was combined into this one has."""
        return any(key in public for public in assumptions(self.public)) if self.wording >= 3 else key in self.public

    def _meaning(self) -> str:
        if self.wording == 1:
            factor = f"{math.exp(self.epsilon):,.2f}" if self.epsilon < 20 else f"e^{self.epsilon:g}"
            return (
                f"Whatever someone already knows, that change would have made any outcome at most {factor} times more "
                f"or less likely, give or take a probability of {self.delta:g}."
            )
        found = in_percent(float(most_found(FALSE_ALARMS, self.epsilon, self.delta)))
        limit = f"can find at most {found}" if "%" in found else f"is not kept by this ε from finding {found}"
        units = "records"
        if self.unit != RECORD:
            units = "people" if self.protects_people else "groups of records"
        return (
            f"Suppose that someone who knows all the rest of the data tests whether given {units} are in it. A test "
            f"that wrongly flags 1% of those that are not {limit} of those that are, where guessing finds 1%."
        )

    def in_words(self) -> list[str]:
        """The guarantee, as paragraphs.

        A release's README must say exactly this, so new words need a new key in `public` or a new `wording`.
        """
        if not self.private:
            return [NOT_PRIVATE]
        paragraphs = [
            f"This release is differentially private with ε = {self.epsilon:g} and δ = {self.delta:g}, for adding or "
            f"removing {self.unit_in_words}. {self._meaning()} The same holds for every model trained on the release."
        ]
        if self.epsilon >= 10:
            paragraphs.append("At ε of 10 or more this guarantee is weak. An ε near 1 protects far more.")
        if DISJOINT in self.public:
            paragraphs.append(
                "It joins several releases, and rests on the holder's word that no record went into two of those whose "
                "budgets are not added. A record that did is protected only by the sum of their ε and δ."
            )
        if self.unit == RECORD:
            paragraphs.append("A person with several records is protected less than that.")
        elif not self.protects_people:
            paragraphs.append("A person with several such groups of records is protected less than that.")
        if self.wording >= 3 and self._assumes(DECLARED_SIZE):
            paragraphs.append(
                "The number of units was declared with --records, and is not protected. If that number is exact, "
                "someone who knows all the rest of the data can tell from it whether one more unit is there."
            )
        if self.wording >= 3 and self._assumes(VALIDATION):
            paragraphs.append("The data of --public-validation steered the training, and is not protected.")
        if SHARED_WORDS in self.public:
            paragraphs.append(
                "Some of its words are from the records: those that so many records or people share that their noised "
                "count passed a threshold. The guarantee covers them, but such a word may still be a name."
            )
        spelt = " and their spelling" * self._assumes(SPELLING)
        given = "the pretrained models" if self._assumes("models") else "the image shape"
        if self.wording >= 3 and self._assumes("models") and self._assumes("shape"):
            given = "the pretrained models, the image shape"
        paragraphs.append(
            f"The class names{spelt}, {given}, the input's layout and the settings are assumed public: the claim "
            "compares datasets that agree on them and pass the input checks. It does not cover settings chosen by "
            "looking at results on the private data, nor hide what is true of the population as a whole. Further "
            "releases from the same data add their ε and δ to these."
        )
        return paragraphs
