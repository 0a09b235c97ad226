"""What is settled about the records before anything is spent. It uses exact counts, so it is for the holder alone."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from privateset.datasets.checks.classes import rare_class_cause
from privateset.datasets.checks.people import is_id_of_person
from privateset.datasets.copies import units_by_class
from privateset.datasets.findings import holder_log
from privateset.datasets.records.labels import MIN_UNITS
from privateset.datasets.result import ReadRecords
from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import READ_CHARACTERS
from privateset.models.names import is_full_name
from privateset.privacy.records import Records
from privateset.privacy.stages import MIN_DELTA, Budget
from privateset.system.errors import InputError, listed
from privateset.system.labelling import folded
from privateset.system.processes import Team

# A name in fewer records would hardly have passed a threshold, so it is not worth the holder's attention.
MIN_RECORDS_OF_A_NAME = 10
MAX_TEXTS_SEARCHED = 5000


@dataclass(frozen=True)
class Census:
    """The exact number of units in all and in each class, over all the processes."""

    units: int
    by_class: Mapping[str, int]

    @classmethod
    def of(cls, records: Records, team: Team) -> "Census":
        of_each_process = team.gather([records.units, *units_by_class(records)])
        units, *by_class = map(sum, zip(*of_each_process, strict=True))
        return cls(units, dict(zip(records.classes, by_class, strict=True)))


def _about_delta(units: int, budget: Budget) -> Iterator[str]:
    if budget.private and budget.delta * units >= 1:
        fitting = max(MIN_DELTA, 10.0 ** -math.ceil(math.log10(units) + 1))
        yield (
            f"δ = {budget.delta:g} is not under 1 / {units:,} units, so it would allow a method to expose some "
            f"outright. Use --delta {fitting:g} or less."
        )


def _about_class_names(records: ReadRecords, census: Census) -> Iterator[str]:
    options = records.options
    if options.declares_classes or len(records.classes) < 2:
        return
    people = [name for name in records.classes if is_id_of_person(name) or is_full_name(name)]
    if 2 * len(people) > len(records.classes):
        yield (
            f"The classes seem to be people, such as {people[0]!r}, and class names are published. Check the labels "
            "or, if they can be published, declare them with --classes a,b,c."
        )
    if options.unit is None and len(records.labelling.columns) < 2:
        rare = [name for name, count in census.by_class.items() if count < MIN_UNITS]
        rare = [name for name in rare if folded(name) not in options.vetted_classes]
        if rare:
            yield f"{rare_class_cause('records that are not copies')} These are {listed(rare, 10)}."


def questions(records: ReadRecords, census: Census, budget: Budget, declared: int | None) -> list[str]:
    """Each reason to refuse a run on these records, with the flag that settles it. Copies must be out already."""
    about_delta = _about_delta(max(census.units, declared or 0), budget)
    return [*records.questions, *_about_class_names(records, census), *about_delta]


def _ask_to_go_on() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return
    print("Spend the budget all the same? [y/N] ", end="", file=sys.stderr, flush=True)
    if folded(sys.stdin.readline()) not in ("y", "yes"):
        raise InputError("The run was not started, and nothing was spent.")


def check_min_units(census: Census, declared: int | None, least: float, budget: Budget) -> None:
    """Refuse fewer units than the `least`, whether they were counted or `declared`."""
    units = min(census.units, declared or census.units)
    if budget.private and units < least:
        raise InputError(
            f"At --eps {budget.epsilon:g} this method needs at least {math.ceil(least):,} units to find anything, and "
            f"there are {units:,}. Every class is too small: {listed(list(census.by_class))}. Use more "
            "records or a larger --eps."
        )


def check_signal(census: Census, needed: float, budget: Budget, team: Team) -> None:
    """Name the classes with fewer units than are `needed`, and at a terminal ask whether to go on."""
    from privateset.methods.signal import small_classes  # It loads the accountant, which `inspect` seldom needs.

    if not (budget.private and team.leads):
        return
    warning = small_classes(census.by_class, needed, budget)
    if warning:
        holder_log.warning(f"{warning} Nothing is spent yet.")
        _ask_to_go_on()


def tell_of_names(records: Records, screen: Screen) -> None:
    """Say which common words will be withheld as names, while `--allow` can still let them through."""
    stride = len(records.texts) // MAX_TEXTS_SEARCHED + 1
    counts = Counter(name for text in records.texts[::stride] for name in set(screen.names_in(text[:READ_CHARACTERS])))
    common = [name for name, count in counts.most_common() if count * stride >= MIN_RECORDS_OF_A_NAME]
    if common:
        holder_log.warning(
            f"These words look like people's names, and will be withheld: {listed(common, 30)}. If one is not a name, "
            "list it in the file of --allow."
        )
