"""What the holder's page adds. All of it comes from real records without noise, and is not private."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from matplotlib.figure import Figure

from privateset.attacks.membership import LEAST, Exposure, Membership, curves_of, read_for
from privateset.datasets.copies import (
    copies_in_words,
    count_copies,
    count_overlap,
    hashes,
    names_of,
    overlap_in_words,
    owners,
)
from privateset.datasets.findings import holder_log
from privateset.datasets.reading import Data
from privateset.datasets.result import ReadRecords
from privateset.evaluation.evaluate import evaluate, options_for
from privateset.evaluation.scoring import Score
from privateset.evaluation.transfer import default_sources
from privateset.models.encoders.images import recorded_encoders
from privateset.models.encoders.text import TextEncoder
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.review.nearest import Nearest, nearest
from privateset.review.results import Result, result_of
from privateset.system.devices import seeded
from privateset.system.labelling import Modality, folded
from privateset.system.people import PERSON, RECORD
from privateset.system.reading_flags import ReadingFlags

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class People:
    """Those who have several of the release's units, by the data's own `name` for them. They may not be `certain`."""

    name: str
    certain: bool
    with_several: int
    most_units: int


@dataclass(frozen=True)
class Holder:
    """`scores` come with the one that a receiver should expect first.

    `units` is None unless the training records have any, and `unit` names them. `counted` is how many units a run
    with the release's own unit would count, if that can be told. `people` is how the data groups its records.
    """

    records: int
    units: int | None
    unit: str | None
    counted: int | None
    people: People | None
    scores: list[Score]
    results: list[Result]
    weakest: tuple[str, float] | None
    nearest: Nearest | None
    exposure: Exposure | None
    roc: Figure | None
    copies: Mapping[str, int]
    copies_in_words: str
    overlap: Mapping[str, int]
    overlap_in_words: str


@contextmanager
def _without_notes() -> Iterator[None]:
    """They would repeat what reading has said, and what the page says."""

    def never(_: object) -> bool:
        return False

    holder_log.addFilter(never)
    try:
        yield
    finally:
        holder_log.removeFilter(never)


def _people(train: ReadRecords, unit: str) -> People | None:
    """By --unit where the release protects records, and by what the data itself says."""
    by_unit = [train.unit_ids[owner] for owner in owners(train).tolist()] if train.unit_ids else None
    sign = train.sign
    if unit == RECORD and by_unit:
        name, certain, people = train.options.unit or PERSON, True, by_unit
    elif sign and sign.ids and (unit == RECORD or (sign.certain and by_unit)):
        name, certain, people = sign.name, sign.certain, list(sign.ids)
    else:
        return None
    units: Sequence[object] = by_unit if unit != RECORD and by_unit else hashes(train)
    counts = Counter(person for person, _ in set(zip(people, units, strict=True)) if person)
    with_several = sum(count > 1 for count in counts.values())
    return People(name, certain, with_several, max(counts.values())) if with_several else None


def _counted(train: ReadRecords, unit: str) -> int | None:
    if unit == RECORD:
        return len(set(zip(hashes(train), names_of(train), strict=True)))
    return train.units if folded(train.options.unit or "") == folded(unit) else None


def examine(
    released: Coreset | Model,
    sides: tuple[Data, Data],
    reading: Mapping[str, Any],
    models: Mapping[str, Any],
    device: torch.device,
    seed: int,
    progress: bool,
) -> Holder:
    """`reading` has the flags for reading, and `models` has `arch`, `model` and `encoder`."""
    options, samples = (
        options_for(released, ReadingFlags.of(reading)),
        released if isinstance(released, Coreset) else None,
    )
    train = read_for(released, sides[0], options, "--train")
    test = read_for(released, sides[1], replace(options, test=True), "--test")
    given = {**models, **({"real": train} if samples else {})}
    if samples and not (models["encoder"] or models["arch"]) and (recorded := recorded_encoders(samples.recipe)):
        sources = default_sources(recorded)  # Encoding every record takes most of the time.
        given["encoder"] = list(dict.fromkeys([sources[0], sources[-1]]))
    exposure = near = None
    with _without_notes():
        scores = evaluate(released, test, **given, device=device, seed=seed, progress=progress)
        if min(train.units, test.units) >= LEAST:
            _log.info("Running the membership audit.")
            with seeded(device, seed, "sides"):
                attack = Membership(released, (train, test), options, models["arch"], models["model"], device)
            exposure = attack.attack(released)
    if samples:
        encoder = TextEncoder(models["model"], device) if released.modality == Modality.TEXT else None
        near = nearest(samples, train, test, encoder, progress)
    scores.sort(key=lambda found: (found.matched, found.arch != "tfidf", found.without_data is not None))
    copies, overlap, first = count_copies(train), count_overlap(train, test), scores[0].per_class
    unit = released.statement.unit
    return Holder(
        records=len(train.y),
        units=train.units if train.unit_ids else None,
        unit=train.options.unit,
        counted=_counted(train, unit),
        people=_people(train, unit),
        scores=scores,
        results=[result_of(found, test.y, list(test.classes)) for found in scores],
        weakest=min(first.items(), key=lambda pair: pair[1]) if first else None,
        nearest=near,
        exposure=exposure,
        roc=curves_of(exposure, None) if exposure else None,
        copies=copies,
        copies_in_words=copies_in_words(copies, by_record=unit == RECORD),
        overlap=overlap,
        overlap_in_words=overlap_in_words(overlap, "--train", "--test") or "No held-out record is a training record.",
    )
