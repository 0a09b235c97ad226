"""Which version of privateset read a release's records, and what its maker should be asked because of that."""

from collections.abc import Mapping
from typing import Any

from privateset.migrations import releases as migrations
from privateset.privacy.statement import VALIDATION, Statement
from privateset.releases.release import READ_BY
from privateset.releases.schema import Recipe, parse_recipe_in_memory
from privateset.system.version import VERSION

# What to do about the answers to `questions_for_maker`.
ADVICE = "If the answer to any is yes, its ε is not established for everyone: ask for it to be made again."


def remade(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe for new samples from an existing release. It still says which version read the records."""
    new_recipe = {**recipe, "version": VERSION}
    reader_version = parse_recipe_in_memory(recipe).reader_version
    if reader_version != VERSION:
        new_recipe[READ_BY] = reader_version
    return new_recipe


def questions_for_maker(recipe: Recipe, statement: Statement) -> list[str]:
    """Questions about the known faults of the version that read the records, which no check of the files can see."""
    if not statement.private:
        return []
    run = migrations.KnownFacts(
        version=recipe.reader_version,
        unit=statement.unit,
        is_text=recipe.is_text,
        arch=recipe.settings.arch,
        had_public_validation=statement.assumes(VALIDATION),
    )
    return migrations.questions_about_known_faults(run)
