"""What the holder's page adds. All of it comes from real records without noise, and is not private."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from privateset.attacks.membership import MIN_UNITS, Exposure, Membership, read_for
from privateset.datasets.copies import (
    copies_in_words,
    count_copies,
    count_overlap,
    overlap_in_words,
)
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data
from privateset.datasets.records.identity import hashes, names_of, owners
from privateset.datasets.result import ReadRecords
from privateset.evaluation.encoder_students import default_sources, unseen_sources
from privateset.evaluation.evaluate import options_for, scores_of
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.scoring import Score
from privateset.evaluation.teachers import ReleaseAndTeacher, with_teacher
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources, recorded_encoders
from privateset.models.encoders.text import TextEncoder
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.review.nearest import NearestRecords, nearest_images, nearest_texts
from privateset.review.results import ScoreTable, score_table
from privateset.system.command_options import SAMPLES, TEACHER, TRANSFER, EvaluationOptions
from privateset.system.devices import seeded
from privateset.system.feature_cache import caching_features
from privateset.system.files import StrPath
from privateset.system.labelling import folded
from privateset.system.logs import silenced
from privateset.system.people import PERSON, RECORD
from privateset.system.reading_flags import ReadingFlags

# The teacher is attacked with no more training records than this, since its encoders are slow.
MAX_TEACHER_MEMBERS = 1000

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class CheckSettings:
    """How the holder's checks are run. The fields are the keywords of `report` and `evaluate` that have their names."""

    arch: Arch | None
    model: StrPath | None
    encoder: Sources | None
    device: torch.device
    seed: int
    progress: bool


@dataclass(frozen=True)
class SplitPeople:
    """The people who have several of the release's units, and so are protected less than its ε says.

    Attributes:
        name: What the data calls these people, such as a column's name.
        certain: Whether they are surely people, and not only groups of records.
        count: How many of them have several units.
        max_units: The most units that one of them has.
    """

    name: str
    certain: bool
    count: int
    max_units: int


@dataclass(frozen=True)
class HolderChecks:
    """The results of the checks on real records.

    Attributes:
        records: How many training records there are.
        units: How many units they are in, if they were read with a unit.
        unit: That unit's name.
        units_as_released: How many units a run with the release's own unit would count, if that can be told.
        split_people: The people who have several of the release's units, if the data shows any.
        scores: The release's scores on the held-out records. The one that a receiver should expect is first.
        teacher_score: Among those, the teacher's own for the first label column.
        why_no_teacher: Why the release's teacher was neither scored nor attacked, if it has one and was not.
        tables: The scores laid out with their intervals, and the teacher's first.
        weakest_class: The class with the lowest percentage in the first score, with that percentage.
        nearest: The search for copies. A model has none.
        attacks: The membership attacks, the strongest first. There are none if the records are too few.
        copies: The counts of equal training records, from `count_copies`.
        overlap: The counts of what is in both sets, from `count_overlap`.
    """

    records: int
    units: int | None
    unit: str | None
    units_as_released: int | None
    split_people: SplitPeople | None
    scores: list[Score]
    teacher_score: Score | None
    why_no_teacher: str | None
    tables: list[ScoreTable]
    weakest_class: tuple[str, float] | None
    nearest: NearestRecords | None
    attacks: list[Exposure]
    copies: Mapping[str, int]
    copies_in_words: str
    overlap: Mapping[str, int]
    overlap_in_words: str


def run_checks(
    opened: Coreset | Model, train_data: Data, test_data: Data, reading: ReadingFlags, settings: CheckSettings
) -> HolderChecks:
    """Read the training and the held-out records, and then score, attack and search the release with them."""
    with _without_notices():
        loaded = with_teacher(opened, settings.model, settings.encoder, settings.device)
    released = loaded.release
    options = options_for(released, reading)
    train = read_for(released, train_data, options, "--train")
    test = read_for(released, test_data, replace(options, test=True), "--test")

    cache = FeatureCache(settings.progress)
    with _without_notices():
        scores = _score(loaded, train, test, options, settings, cache)
    with caching_features():
        attacks = _audit_membership(loaded, train, test, options, settings, cache)
        nearest = _find_nearest(released, train, test, settings) if isinstance(released, Coreset) else None
    of_teacher = [score for score in scores if score.protocol == TEACHER]
    of_students = [score for score in scores if score.protocol != TEACHER]

    copies = count_copies(train)
    overlap = count_overlap(train, test)
    release_unit = released.statement.unit
    return HolderChecks(
        records=len(train.y),
        units=train.units if train.unit_ids else None,
        unit=train.options.unit,
        units_as_released=_count_units(train, release_unit),
        split_people=_find_split_people(train, release_unit),
        scores=scores,
        teacher_score=of_teacher[0] if of_teacher else None,
        why_no_teacher=loaded.why_no_teacher,
        tables=[
            score_table(score, test.y[:: test.slices], test.classes, bool(of_teacher))
            for score in of_teacher + of_students
        ],
        weakest_class=min(scores[0].per_class.items(), key=lambda item: item[1], default=None),
        nearest=nearest,
        attacks=attacks,
        copies=copies,
        copies_in_words=copies_in_words(copies, by_record=release_unit == RECORD),
        overlap=overlap,
        overlap_in_words=overlap_in_words(overlap, "--train", "--test") or "No test record is a training record.",
    )


@contextmanager
def _without_notices() -> Iterator[None]:
    """Silence the notices about models that are loaded, and those about the input.

    The page names the models, and the notices about the input would repeat what reading has said.
    """
    with silenced(_log.name), silenced(holder_log.name):
        yield


def _encoders_to_score(loaded: ReleaseAndTeacher, settings: CheckSettings) -> Sources | None:
    """The user's choice, or else an image encoder that the release never saw and, without a teacher, its own first.

    `evaluate` would take all the release's encoders, and encoding every record takes most of a report's time.
    """
    if settings.encoder or settings.arch or isinstance(loaded.release, Model):
        return settings.encoder
    recorded = recorded_encoders(loaded.release.recipe)
    if not recorded:
        return settings.encoder
    if loaded.teacher is not None and (unseen := unseen_sources(recorded)):
        return unseen
    sources = default_sources(recorded)
    return list(dict.fromkeys([sources[0], sources[-1]]))


def _routes_to_score(loaded: ReleaseAndTeacher) -> list[str]:
    """The routes that the release holds as it is sent. To make a transfer set would take minutes more."""
    if isinstance(loaded.release, Model):
        return [TEACHER]
    routes = [TRANSFER if loaded.release.spec.is_transfer_set else SAMPLES]
    if loaded.teacher is not None:
        routes.append(TEACHER)
    return routes


def _score(
    loaded: ReleaseAndTeacher,
    train: ReadRecords,
    test: ReadRecords,
    reading: ReadOptions,
    settings: CheckSettings,
    cache: FeatureCache,
) -> list[Score]:
    options = EvaluationOptions(
        real=train if isinstance(loaded.release, Coreset) else None,
        routes=_routes_to_score(loaded),
        arch=settings.arch,
        model=settings.model,
        encoder=_encoders_to_score(loaded, settings),
        device=settings.device,
        seed=settings.seed,
        progress=settings.progress,
    )
    return sorted(scores_of(loaded.release, test, options, reading, cache, loaded.teacher), key=_rank_for_receiver)


def _rank_for_receiver(score: Score) -> tuple[bool, ...]:
    """A receiver should expect the score of a student that the release was not made with, and for text of TF-IDF."""
    return score.route == TEACHER, score.matched, score.arch != "tfidf", score.without_data is not None


def _audit_membership(
    loaded: ReleaseAndTeacher,
    train: ReadRecords,
    test: ReadRecords,
    reading: ReadOptions,
    settings: CheckSettings,
    cache: FeatureCache,
) -> list[Exposure]:
    if min(train.units, test.units) < MIN_UNITS:
        return []
    _log.info("Running the membership audit.")
    release = loaded.release
    with _without_notices():
        with seeded(settings.device, settings.seed, "sides"):
            audit = Membership(release, (train, test), reading, settings.arch, settings.model, settings.device, cache)
        return audit.attacks(release, loaded.teacher, MAX_TEACHER_MEMBERS)


def _find_nearest(coreset: Coreset, train: ReadRecords, test: ReadRecords, settings: CheckSettings) -> NearestRecords:
    if coreset.spec.is_text:
        encoder = TextEncoder(settings.model, settings.device)
        return nearest_texts(coreset, train, test, encoder, settings.progress)
    return nearest_images(coreset, train, test, settings.progress)


def _count_units(train: ReadRecords, release_unit: str) -> int | None:
    """How many units a run on `train` with the release's unit would count, or None if it was read with another."""
    if release_unit == RECORD:
        # Copies with one label count once.
        return len(set(zip(hashes(train), names_of(train), strict=True)))
    if folded(train.options.unit or "") == folded(release_unit):
        return train.units
    return None


def _find_split_people(train: ReadRecords, release_unit: str) -> SplitPeople | None:
    """Look for people with several of the release's units: by `--unit`, or else by what the data says of itself."""
    unit_ids = [train.unit_ids[owner] for owner in owners(train).tolist()] if train.unit_ids else []
    sign = train.sign
    if release_unit == RECORD and unit_ids:
        return _count_split_people(train.options.unit or PERSON, True, unit_ids, hashes(train))
    if sign is None or not sign.ids:
        return None
    if release_unit == RECORD:
        return _count_split_people(sign.name, sign.certain, sign.ids, hashes(train))
    if sign.certain and unit_ids:
        return _count_split_people(sign.name, sign.certain, sign.ids, unit_ids)
    return None


def _count_split_people(
    name: str, certain: bool, person_ids: Sequence[str], unit_ids: Sequence[Hashable]
) -> SplitPeople | None:
    """Count from each record's person and unit. A record whose person is unknown has an empty id."""
    distinct_pairs = set(zip(person_ids, unit_ids, strict=True))
    units_by_person = Counter(person for person, _ in distinct_pairs if person)
    count = sum(units > 1 for units in units_by_person.values())
    if not count:
        return None
    return SplitPeople(name, certain, count, max(units_by_person.values()))
