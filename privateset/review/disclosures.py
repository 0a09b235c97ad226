"""What a release tells of the data as a whole. The guarantee hides each unit, and not these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from privateset.methods.shares import stated_sizes
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.releases.teacher import has_teacher

_HOW_TO_HIDE = "A release that is made with --hide-shares leaves them out."


@dataclass(frozen=True)
class Disclosure:
    """An aggregate in a release. `shares` has each class's share on 0..1, where the release states those."""

    name: str
    description: str
    shares: Sequence[tuple[str, float]] = ()


def _class_shares(released: Coreset | Model) -> Disclosure:
    name = "How common each class is"
    spec = released.spec
    if spec.shares_hidden:
        return Disclosure(
            name,
            "This is left out of every file, and each class has as many samples. A very rare class is still learnt "
            "worse, from which a receiver may guess that it is rare.",
        )
    classes = released.classes
    sizes = stated_sizes(released.recipe["settings"], len(classes))
    if sizes is None and spec.traits.samples_follow_shares and isinstance(released, Coreset):
        sizes = released.y.bincount(minlength=len(classes)).tolist()
    if sizes is None or spec.multi_label or "class_weights" in released.recipe["settings"]:
        return Disclosure(name, f"The shares can be worked out from the files, within their noise. {_HOW_TO_HIDE}")
    shares = [(label, size / sum(sizes)) for label, size in zip(classes, sizes, strict=True)]
    return Disclosure(name, f"The files give these shares, within their noise. {_HOW_TO_HIDE}", shares)


def _numbers_of_units(released: Coreset | Model) -> list[int]:
    """That of the release or, for a combination, of each release in it."""
    recipes = [released.spec]
    while any(recipe.settings.parts for recipe in recipes):
        recipes = [part for recipe in recipes for part in recipe.settings.parts or [recipe]]
    return [recipe.units for recipe in recipes if recipe.has("units")]


def disclosures_of(released: Coreset | Model, plural: str) -> Iterator[Disclosure]:
    """`plural` is what the release's units are called, such as "people"."""
    spec = released.spec
    records = "texts" if spec.is_text else "images"
    if numbers := _numbers_of_units(released):
        about = " and ".join(f"{number:,}" for number in numbers)
        yield Disclosure("The size of the data", f"It has about {about} {plural}.")
    if len(released.classes) > 1:
        yield _class_shares(released)
    if isinstance(released, Model) or has_teacher(released):
        yield Disclosure("What tells the classes apart", f"The model has learnt which {records} belong to which class.")
    if isinstance(released, Model):
        return
    yield Disclosure(f"What typical {records} are like", "The samples show this for each class.")
    if released.statistics and not spec.is_text:
        yield Disclosure(
            "Averages of groups",
            "There is the average of all the images, and of groups of alike images in each class, with each group's "
            "part of its class. They include brightness, colour and a very small picture.",
        )
    if spec.multi_label and not spec.is_text:
        yield Disclosure("Which labels go together", "The samples have them together about as often as the records do.")
    if spec.settings.terms:
        description = f"There are {len(spec.settings.terms):,} words and phrases that many {plural} share."
        if released.statistics:
            description += " With them come how much each class uses each, and each class's average meaning."
        yield Disclosure("Common words", description)
    if spec.settings.word_pools:
        yield Disclosure("Likely words", "Each class has a list of public words that its texts are likely to use.")
