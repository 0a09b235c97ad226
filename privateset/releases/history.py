"""Which version read a release's records, and what to ask the maker of one from a version with known faults."""

from collections.abc import Iterator, Mapping
from typing import Any

from privateset.privacy.statement import VALIDATION, Statement, assumptions
from privateset.releases.release import READ_BY, modality_of
from privateset.system.labelling import Modality
from privateset.system.people import RECORD, names_a_person
from privateset.system.version import VERSION, is_before

ADVICE = "If the answer to any is yes, its ε is not established for everyone: ask for it to be made again."


def version_that_read(recipe: Mapping[str, Any]) -> str:
    """Of a combination, the earliest of its parts'."""
    earliest = recipe.get(READ_BY, recipe["version"])
    for part in recipe["settings"].get("parts", ()):
        if is_before(version := version_that_read(part), earliest):
            earliest = version
    return earliest


def remade(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe for new samples from an existing release."""
    version = version_that_read(recipe)
    return {**recipe, "version": VERSION, **({} if version == VERSION else {READ_BY: version})}


def _before_0_3(recipe: Mapping[str, Any], statement: Statement) -> Iterator[str]:
    yield "Did its data come from `privateset split`? One record could then move others between the two tables."
    if statement.unit == RECORD:
        yield "Does anyone have several records, or is any record in the data more than once? Each was a unit."
    elif not names_a_person(statement.unit):
        yield "Can one person have several values of its unit, as with studies or lesions? Each was called a person."
    if statement.unit != RECORD:
        yield "Were its unit ids given beside a DataLoader with a sampler, or beside a stream that shuffles?"
    yield "Did its table have a quotation mark that was never closed, or a JSON key `path` in only some records?"
    yield "Are any of its class names people's names, as when each patient has a folder?"
    if modality_of(recipe) == Modality.TEXT:
        yield "Do its texts or terms hold a person's name? Names were not withheld, even those of --block."
    else:
        yield "Were its images MR, PET, CT or 12-bit files read with no --range or --window? They may have been black."
    if recipe["settings"].get("arch") == "scattering":
        yield "Were any of its images flat, on a machine whose torch lacks oneDNN?"
    if any(VALIDATION in public for public in assumptions(statement.public)):
        yield "Did its --public-validation hold any training record or person? Those have no protection."
    yield "Was its run resumed on other data, or from a copy of an unfinished folder that was also finished?"


def _before_0_2() -> Iterator[str]:
    yield "Was it made under torchrun with a record as the unit, on unlike processors or from differing copies?"
    yield "Was its data a Dataset with a seeded random transform, or lists of labels or unit ids of mixed types?"
    yield "Did it use a network that calibrates itself on its first input, or BigBird as its text encoder?"
    yield "Did --unit folder meet folders below a person's, or --skip-bad leave out a file that two people shared?"


def questions_for_maker(recipe: Mapping[str, Any], statement: Statement) -> list[str]:
    """About the faults that the version which read its records had, and that no check of the files can see."""
    version = version_that_read(recipe)
    questions: list[str] = []
    if statement.private and is_before(version, "0.3.0"):
        questions += _before_0_3(recipe, statement)
    if statement.private and is_before(version, "0.2.0"):
        questions += _before_0_2()
    return questions
