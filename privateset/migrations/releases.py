"""What releases of earlier versions lack, how they worded their guarantee, and which faults those versions had.

A stored release is never rewritten, since its fingerprint is the hash of its files. Its JSON is upgraded in memory,
and only with what is known to be true of it. The JSON comes from a stranger and has not passed the schema yet, so an
upgrade leaves anything misshapen as it is, for the schema to refuse.

Version 0.1.0 wrote format 1 in wording 1, version 0.2.0 wrote format 1 in wording 2, and version 0.3.0 began format 2
and wording 3. Format 3 adds the teacher, the folder of pictures and a transfer set's logits, none of which a release
must have.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from privateset.system.people import RECORD, names_a_person
from privateset.system.version import is_before

# The content of a JSON file, whose values may be of any type.
Json = Mapping[str, Any]

# A manifest in this wording has no `wording` key.
_FIRST_WORDING = 1


def upgrade_manifest(manifest: Json) -> dict[str, Any]:
    """The content of a `privacy.json`, in today's form."""
    upgraded = dict(manifest)
    upgraded.setdefault("wording", _FIRST_WORDING)
    return upgraded


def wording_as_stored(wording: int) -> dict[str, int]:
    """A manifest's entry for its wording, such that a release that is saved again states what it stated before."""
    if wording == _FIRST_WORDING:
        return {}
    return {"wording": wording}


def upgrade_recipe(recipe: Json, declared_units: int | None) -> dict[str, Any]:
    """The content of a `recipe.json`, in today's form.

    Args:
        recipe: The content as it is stored.
        declared_units: The number of units that the release's manifest lists as public, if it lists one.
    """
    upgraded = dict(recipe)
    if isinstance(recipe.get("settings"), dict):
        upgraded["settings"] = _upgrade_settings(recipe["settings"])
    # Format 1 did not keep the noisy number of units, so a run's size is known only where it was declared.
    if declared_units is not None:
        upgraded.setdefault("units", declared_units)
    return upgraded


def _upgrade_settings(settings: Json) -> dict[str, Any]:
    """Fill in what today's versions record of a text encoder.

    The hash of all an encoder's weights, `weights` or `encoder_weights`, cannot be filled in. Before 0.3.0, a release
    recorded only the `fingerprint` of the token table.
    """
    upgraded = dict(settings)
    if "fingerprint" in settings:
        upgraded.setdefault("pooling", "mean")  # Version 0.1.0 took the mean, whatever the model declared.
        upgraded.setdefault("revision", None)  # Text models were not pinned to a commit before 0.3.0.
    if "encoder" in settings:
        upgraded.setdefault("encoder_revision", None)
    return upgraded


def models_left_unlisted(manifest_format: int, recipe: Json) -> set[str]:
    """The models that a sound recipe may name although its manifest does not list them.

    In format 1, `synthesise` could give a `keywords` release another writer or another path to its encoder, and leave
    the statement as it was.
    """
    if manifest_format == 1 and recipe["method"] == "keywords":
        return {recipe["settings"]["model"], recipe["settings"]["encoder"]}
    return set()


def guarantee_in_earlier_wording(
    wording: int, epsilon: float, delta: float, unit: str, public: Json, attack_limit: str
) -> list[str]:
    """The paragraphs that the README of a private release has in wording 1 or 2.

    Stored releases are checked against this text word for word, so it must never change.

    Args:
        wording: 1 or 2.
        epsilon: The release's ε, which is finite.
        delta: The release's δ.
        unit: The release's unit. These wordings call any unit but the record a person.
        public: What the release assumes public.
        attack_limit: The share of members that a test can find at 1% of false positives, or "nearly all".
    """
    protected = "one record" if unit == RECORD else "one person with all their records"
    meaning = _meaning_as_odds(epsilon, delta) if wording == _FIRST_WORDING else _meaning_as_attack(unit, attack_limit)
    paragraphs = [
        f"This release is differentially private with ε = {epsilon:g} and δ = {delta:g}, for adding or "
        f"removing {protected}. {meaning} The same holds for every model trained on the release."
    ]
    if epsilon >= 10:
        paragraphs.append("At ε of 10 or more this guarantee is weak. An ε near 1 protects far more.")
    if "disjoint" in public:
        paragraphs.append(
            "It joins several releases, and rests on the holder's word that no record went into two of those whose "
            "budgets are not added. A record that did is protected only by the sum of their ε and δ."
        )
    if unit == RECORD:
        paragraphs.append("A person with several records is protected less than that.")
    if "shared_words" in public:
        paragraphs.append(
            "Some of its words are from the records: those that so many records or people share that their noised "
            "count passed a threshold. The guarantee covers them, but such a word may still be a name."
        )
    names = "The class names and their spelling" if "spelling" in public else "The class names"
    inputs = "the pretrained models" if "models" in public else "the image shape"
    paragraphs.append(
        f"{names}, {inputs}, the input's layout and the settings are assumed public: the claim "
        "compares datasets that agree on them and pass the input checks. It does not cover settings chosen by "
        "looking at results on the private data, nor hide what is true of the population as a whole. Further "
        "releases from the same data add their ε and δ to these."
    )
    return paragraphs


def _meaning_as_odds(epsilon: float, delta: float) -> str:
    factor = f"{math.exp(epsilon):,.2f}" if epsilon < 20 else f"e^{epsilon:g}"
    return (
        f"Whatever someone already knows, that change would have made any outcome at most {factor} times more "
        f"or less likely, give or take a probability of {delta:g}."
    )


def _meaning_as_attack(unit: str, attack_limit: str) -> str:
    units = "records" if unit == RECORD else "people"
    if "%" in attack_limit:
        limit = f"can find at most {attack_limit}"
    else:
        limit = f"is not kept by this ε from finding {attack_limit}"
    return (
        f"Suppose that someone who knows all the rest of the data tests whether given {units} are in it. A test "
        f"that wrongly flags 1% of those that are not {limit} of those that are, where guessing finds 1%."
    )


@dataclass(frozen=True)
class KnownFacts:
    """What decides which of the known faults could have touched a release.

    Attributes:
        version: The version of privateset that read the records.
        unit: The unit of the guarantee.
        is_text: Whether the records were texts.
        arch: The network or networks in the release's settings.
        had_public_validation: Whether `--public-validation` steered the run.
    """

    version: str
    unit: str
    is_text: bool
    arch: str | list[str]
    had_public_validation: bool


def withheld_names(version: str) -> bool:
    """Whether this version kept people's names out of the texts and terms that it released."""
    return not is_before(version, "0.3.0")


def questions_about_known_faults(run: KnownFacts) -> list[str]:
    """What to ask the maker of a private release about faults that could void its ε and that its files cannot show."""
    questions = []
    if is_before(run.version, "0.3.0"):
        questions += _questions_before_0_3(run)
    if is_before(run.version, "0.2.0"):
        questions += _QUESTIONS_BEFORE_0_2
    return questions


def _questions_before_0_3(run: KnownFacts) -> list[str]:
    questions = ["Did its data come from `privateset split`? One record could then move others between the two tables."]
    if run.unit == RECORD:
        questions.append(
            "Does anyone have several records, or is any record in the data more than once? Each was a unit."
        )
    else:
        if not names_a_person(run.unit):
            questions.append(
                "Can one person have several values of its unit, as with studies or lesions? Each was called a person."
            )
        questions.append(
            "Were its unit ids given beside a DataLoader with a sampler, or beside a stream that shuffles?"
        )
    questions.append(
        "Did its table have a quotation mark that was never closed, or a JSON key `path` in only some records?"
    )
    questions.append("Are any of its class names people's names, as when each patient has a folder?")
    if run.is_text:
        questions.append("Do its texts or terms hold a person's name? Names were not withheld, even those of --block.")
    else:
        questions.append(
            "Were its images MR, PET, CT or 12-bit files read with no --range or --window? They may have been black."
        )
    if run.arch == "scattering":
        questions.append("Were any of its images flat, on a machine whose torch lacks oneDNN?")
    if run.had_public_validation:
        questions.append("Did its --public-validation hold any training record or person? Those have no protection.")
    questions.append(
        "Was its run resumed on other data, or from a copy of an unfinished folder that was also finished?"
    )
    return questions


_QUESTIONS_BEFORE_0_2 = (
    "Was it made under torchrun with a record as the unit, on unlike processors or from differing copies?",
    "Was its data a Dataset with a seeded random transform, or lists of labels or unit ids of mixed types?",
    "Did it use a network that calibrates itself on its first input, or BigBird as its text encoder?",
    "Did --unit folder meet folders below a person's, or --skip-bad leave out a file that two people shared?",
)


# From this wording on, only the sentences about an attacker have changed.
FIRST_WORDING_WITH_CAVEATS = 3


def attack_in_wording_3(units: str, attack_limit: str) -> str:
    """What the first paragraph said after ε and δ. `units` are what the guarantee protects, in the plural."""
    limit = f"can find at most {attack_limit}"
    if "%" not in attack_limit:
        limit = f"is not kept by this ε from finding {attack_limit}"
    return (
        f"Suppose that someone who knows all the rest of the data tests whether given {units} are in it. A test "
        f"that wrongly flags 1% of those that are not {limit} of those that are, where guessing finds 1%. "
        "The same holds for every model trained on the release."
    )
