"""Who a release protects and how strongly, in words for someone who has never heard of ε."""

import math
from dataclasses import dataclass

from privateset.privacy.statement import WEAK_EPSILON, Statement
from privateset.system.people import RECORD, VOLUME


@dataclass(frozen=True)
class Band:
    """A step of the scale of protection, with the ε that it stands for."""

    name: str
    epsilons: str


STRONG = Band("Strong", "ε up to 1")
MODERATE = Band("Moderate", "ε up to 4")
LIMITED = Band("Limited", f"ε under {WEAK_EPSILON}")
WEAK = Band("Weak", f"ε from {WEAK_EPSILON}")
NONE = Band("None", "no noise")
SCALE = (STRONG, MODERATE, LIMITED, WEAK, NONE)


def band_of(epsilon: float) -> Band:
    if epsilon <= 1:
        return STRONG
    if epsilon <= 4:
        return MODERATE
    if epsilon < WEAK_EPSILON:
        return LIMITED
    return WEAK if math.isfinite(epsilon) else NONE


@dataclass(frozen=True)
class Protected:
    """What the guarantee hides.

    Attributes:
        who: A short answer to the question who is protected.
        caution: What that leaves open, if anything.
        plural: What to call several of them.
    """

    who: str
    caution: str
    plural: str


def protected_by(statement: Statement, is_text: bool) -> Protected:
    record = "text" if is_text else "image"
    if not statement.private:
        return Protected("Nobody.", f"Treat the release like the real {record}s.", f"{record}s")
    if statement.protects_people:
        return Protected(f"Each person, with all their {record}s together.", "", "people")
    if statement.unit == RECORD:
        caution = f"That is not each person: someone with several {record}s in the data is protected less."
        return Protected(f"Each single {record}.", caution, f"{record}s")
    if statement.unit == VOLUME:
        caution = "That is not each person: someone with several volumes in the data is protected less."
        return Protected("Each volume (one scan), with all its slices.", caution, "volumes")
    caution = "That may not be a person: someone in several such groups is protected less."
    return Protected(f"Each group of {record}s: {statement.unit_in_words}.", caution, "groups")


def odds_of(delta: float) -> str:
    """δ as odds, such as "1 in 100,000"."""
    return f"1 in {math.floor(1 / delta + 1e-6):,}" if delta else "none"
