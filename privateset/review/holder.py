"""What the holder's page adds. All of it comes from real records without noise, and is not private."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from matplotlib.figure import Figure

from privateset.audit.membership import LEAST, Exposure, Membership, curves_of, read_for
from privateset.datasets.copies import copies_in_words, count_copies, count_overlap, overlap_in_words
from privateset.datasets.findings import holder_log
from privateset.datasets.reading import Data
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
from privateset.system.labelling import TEXT

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class Holder:
    """`scores` come with the one that a receiver should expect first. `units` is None unless they were read."""

    records: int
    units: int | None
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
    account: Mapping[str, Any] | None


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


def examine(
    released: Coreset | Model,
    sides: tuple[Data, Data],
    reading: Mapping[str, Any],
    models: Mapping[str, Any],
    account: Mapping[str, Any] | None,
    device: torch.device,
    seed: int,
    progress: bool,
) -> Holder:
    """`reading` has the flags for reading, and `models` has `arch`, `model` and `encoder`."""
    options, samples = options_for(released, **reading), released if isinstance(released, Coreset) else None
    train = read_for(released, sides[0], options, "--train")
    test = read_for(released, sides[1], replace(options, test=True), "--test")
    given = {**models, **({"real": train, "unseen": models["arch"] is None} if samples else {})}
    if samples and not (models["encoder"] or models["arch"]) and (recorded := recorded_encoders(samples.recipe)):
        sources = default_sources(recorded)  # Encoding every record takes most of the time.
        given["encoder"] = list(dict.fromkeys([sources[0], sources[-1]]))
    exposure = near = None
    with _without_notes():
        scores = evaluate(released, test, **given, device=device, seed=seed, progress=progress)
        if min(len(train.y), len(test.y)) >= LEAST:
            _log.info("Running the membership audit.")
            with seeded(device, seed, "sides"):
                attack = Membership(released, (train, test), options, models["arch"], models["model"], device)
            exposure = attack.attack(released)
    if samples:
        encoder = TextEncoder(models["model"], device) if released.kind == TEXT else None
        near = nearest(samples, train, test, encoder, progress)
    scores.sort(key=lambda found: (found.matched, found.arch != "tfidf", found.without_data is not None))
    copies, overlap, first = count_copies(train), count_overlap(train, test), scores[0].per_class
    return Holder(
        len(train.y),
        train.units if train.unit_ids else None,
        scores,
        [result_of(found, test.y, list(test.classes)) for found in scores],
        min(first.items(), key=lambda pair: pair[1]) if first else None,
        near,
        exposure,
        curves_of(exposure, None) if exposure else None,
        copies,
        copies_in_words(copies),
        overlap,
        overlap_in_words(overlap, "--train", "--test") or "No held-out record is a training record.",
        account,
    )
