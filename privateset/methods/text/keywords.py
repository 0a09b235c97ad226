"""`generate --method keywords`: find the terms that many units share, measure each class, and have texts written."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import regex
import torch
from torch import Tensor

from privateset.methods.method import Result, Setup, spent
from privateset.methods.state import State
from privateset.methods.text.calling import SilentModelError, as_refusals, as_stops, called_models, calling_flags
from privateset.methods.text.drafting import Draft, Drafter, quotas
from privateset.methods.text.profiles import Profiles, counts_query, means_query
from privateset.methods.text.terms import (
    COMMON_WORDS,
    OF_THE_RECORDS,
    PHRASES,
    READ_CHARACTERS,
    WORDS,
    find_terms,
    found_terms,
    histograms,
)
from privateset.methods.text.writer import Writing
from privateset.models.encoders.text import READ_TOKENS
from privateset.models.writing import TRIES
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import packed, unpacked
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seeded
from privateset.system.errors import InputError, listed
from privateset.system.labelling import as_words
from privateset.system.method_options import KeywordOptions

COUNTS, FEATURES = "counts", "features"
# Shares of μ². The features have the rest.
HISTOGRAM_SHARES, COUNTS_SHARE = {COMMON_WORDS: 0.08, WORDS: 0.38, PHRASES: 0.08}, 0.28
# About the weight that a record gives each of its words.
USUAL_WEIGHT = 0.45
# The thresholds' share of δ.
THRESHOLD_SHARE = 0.5
# How the warnings of `shortfalls` begin.
OF_THIS_METHOD = _WORDLESS, _TOO_FEW = "These classes were too small", "The model wrote only"
_TRIAL = (["morning", "late", "train"], ["good", "book"], ["where", "key", "door"], ["water", "cold"])

_log = logging.getLogger("privateset")


def shortfalls(profiles: Profiles, classes: Sequence[str], wanted: Sequence[int], kept: Sequence[Draft]) -> list[str]:
    """The warnings for a release."""
    found = []
    if wordless := [classes[label] for label in profiles.wordless]:
        found.append(
            f"{_WORDLESS} for any word to stand out from the noise: {listed(wordless)}. Their texts "
            "are guesses. More records or a larger --eps would help."
        )
    if len(kept) < sum(wanted):
        found.append(
            f"{_TOO_FEW} {len(kept):,} of the {sum(wanted):,} texts whole and distinct. `privateset "
            "synthesise` can try again with another --model, at no cost to privacy."
        )
    return found


class Keywords(Writing[KeywordOptions]):
    """A checkpoint holds the answers and every draft so far."""

    name = "keywords"
    advice = "as on any text; each class has as many texts, whatever its share of the records"

    def __init__(self, setup: Setup, options: KeywordOptions) -> None:
        super().__init__(setup, options)
        classes, self.by_class = setup.schema.classes, False
        self._drafter = Drafter(options, list(map(as_words, classes)), self.screen, setup.device, setup.seed)
        self._wanted = quotas(self.samples, len(classes))
        self.values = self.samples * options.drafts * options.max_tokens + len(classes) * 5000
        if options.about is None:
            _log.warning('The texts are better if --about says what they are, as in --about "reviews of hotels".')

    def min_units(self) -> float:
        """The threshold that a word must pass, and each unit gives it a weight of at most 1."""
        budget = self.setup.budget
        return self.plan(PublicSize(1), budget.epsilon, budget.delta)[WORDS].threshold

    def units_needed(self) -> float:
        """A class needs enough for a word of its own too."""
        return max(super().units_needed(), self.min_units() / USUAL_WEIGHT)

    def flags(self) -> dict[str, Any]:
        return calling_flags(super().flags(), self._drafter.writer, self._drafter.encoder)

    def encode(self, records: list[str]) -> Tensor:
        options = self.options
        if not (options.encoder and (options.model or options.endpoint)):
            other = sum(map(_is_in_another_script, records))
            if 2 * other > len(records):
                raise InputError(
                    "Most of the texts are not in the Latin script, and the default models know only English. Give a "
                    "--model or --endpoint that writes their language, and an --encoder that reads it, such as "
                    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
                )
        return self._drafter.encoder.features(records)

    def rehearse(self) -> tuple[float, str]:
        setup, drafter, calls = self.setup, self._drafter, self.samples * self.options.drafts
        if remote := self.options.endpoint is not None:
            _log.warning(f"This run makes about {calls:,} calls to the server, and a few to try it.")
        # A server that fails is sent one call, and not a batch of them.
        asks = _TRIAL[:1] if remote else _TRIAL
        with seeded(setup.device, setup.seed, "trial"), as_refusals():
            for _ in range(TRIES if not remote else 2 * TRIES):
                began = time.perf_counter()
                if any(drafter.write(asks)):
                    break
            else:
                raise SilentModelError("the model gives no whole text")
        # A full batch takes about a quarter as long a text.
        return (time.perf_counter() - began) / len(asks) * calls / 4, f"the model to write {calls:,} drafts"

    def plan(self, size: PublicSize, eps: float, delta: float) -> dict[str, Event]:
        """The sums are asked twice, so that a crash cannot lose one whole."""
        left = (1 - THRESHOLD_SHARE) * delta
        signal = gaussian_signal(eps, left)
        events = histograms(HISTOGRAM_SHARES, signal, delta - left)
        events[COUNTS] = Event("gaussian", math.sqrt(2 / COUNTS_SHARE) / signal, 1.0, 2)
        return events | {FEATURES: calibrate(eps, left, 1.0, 2, tuple(events.values()))}

    def describe(self, private_data: PrivateData, size: PublicSize) -> str:
        needed = max(2, private_data.event(WORDS).threshold / USUAL_WEIGHT)
        return f"7 queries of them all, which find the words that about {needed:,.0f} or more of them use"

    def _profiles(self, state: State) -> Profiles:
        terms, classes = found_terms(state), len(self._wanted)
        counts = state.get(COUNTS, torch.zeros(classes, len(terms)))[:, : len(terms)].float()
        features = state.get(FEATURES, torch.zeros(classes, self._drafter.encoder.width)).float()
        found = Profiles(terms, counts, state.get("variance", torch.ones(())).sqrt().float(), features)
        found.check(classes, self._drafter.encoder.width)
        return found.only(list(map(self.screen.passes, terms)))

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        yield from find_terms(private_data, state, self.screen.without_names, self.screen.passes)
        classes = len(private_data.classes)
        queries = {
            COUNTS: counts_query(found_terms(state), classes),
            FEATURES: means_query(private_data.layout[0], classes),
        }
        for phase, query in queries.items():
            while private_data.remaining(phase):
                state[phase] = private_data.release(query, phase)[0].cpu() + state.get(phase, 0)
                if phase == COUNTS:
                    state["variance"] = (
                        state.get("variance", torch.zeros(())) + private_data.event(phase).noise_multiplier ** 2
                    )
                yield phase
        drafts = self._drafts(state)
        total = max(len(drafts), self.samples * self.options.drafts)
        with (
            bar("Writing", total, self.setup.progress, len(drafts)) as progress,
            as_stops(bool(private_data.journal.path)),
        ):
            progress.set_postfix_str(spent(private_data, FEATURES, 2), refresh=False)
            for count in self._drafter.draft(self._profiles(state), self._wanted, drafts):
                state["drafts"] = packed(drafts)
                yield FEATURES
                progress.total = max(total, len(drafts))
                progress.update(count)

    def _drafts(self, state: State) -> list[Draft]:
        """A resumed run may block more than the stopped one did."""
        drafts = [Draft(*draft) for draft in unpacked(state["drafts"])] if "drafts" in state else []
        return [draft if self.screen.passes(draft.text) else draft._replace(text="") for draft in drafts]

    def finish(self, state: State, size: PublicSize) -> Result:
        drafter, profiles = self._drafter, self._profiles(state)
        kept = drafter.choose(profiles, self._wanted, self._drafts(state))
        texts, labels = [draft.text for draft in kept], torch.tensor([draft.label for draft in kept])
        own = called_models(drafter.writer, drafter.encoder) | {"terms": list(profiles.terms)}
        found = self.result(texts, labels, READ_TOKENS, own)
        warnings = shortfalls(profiles, self.setup.schema.classes, self._wanted, kept)
        return replace(found, statistics=profiles.arrays, public=OF_THE_RECORDS, warnings=warnings)


def _is_in_another_script(text: str) -> bool:
    start = text[:READ_CHARACTERS]
    return 2 * len(regex.findall(r"\p{Latin}", start)) < len(regex.findall(r"\p{L}", start))
