"""The method: `run` finds the terms and measures the classes, and `finish` has the texts written."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex
import torch
from torch import Tensor

from privateset.methods.auditing import AuditCase, AuditKit
from privateset.methods.method import Estimate, MethodOutput, Setup
from privateset.methods.plan import Plan
from privateset.methods.resynthesis import KeepsStatistics, StoredRun, SynthesisRequest
from privateset.methods.signal import UnitsNeeded
from privateset.methods.state import State
from privateset.methods.text import shared_terms
from privateset.methods.text.calling import SilentModelError, as_refusals, as_stops
from privateset.methods.text.keywords.drafting import Drafter
from privateset.methods.text.keywords.profiles import Profiles, counts_query, features_query
from privateset.methods.text.keywords.rewriting import rewrite
from privateset.methods.text.keywords.texts import write_texts
from privateset.methods.text.shared_terms import COMMON_WORDS, PHRASES, WORDS
from privateset.methods.text.terms import READ_CHARACTERS
from privateset.methods.text.writer import Writing
from privateset.models.encoders.text import READ_TOKENS
from privateset.models.writing import TRIES
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.method_options import KeywordOptions

# The phases after the histograms. Each is also the name in the state of its sum.
COUNTS = "counts"
FEATURES = "features"
COUNTS_VARIANCE = "variance"  # The name in the state of the variance of the noise in the counts.
REPEATS = 2  # Each of the two sums is asked this often, so that a crash cannot lose one whole.

# Shares of μ². The features have the rest.
HISTOGRAM_SHARES = {COMMON_WORDS: 0.08, WORDS: 0.38, PHRASES: 0.08}
COUNTS_SHARE = 0.28
THRESHOLD_SHARE = 0.5  # The thresholds' share of δ.
USUAL_WORD_WEIGHT = 0.45  # About the weight that a record gives each of its words in a histogram.
VALUES_PER_CLASS = 5000  # Room for a class's counts and features.

TRIAL_TERMS = (["morning", "late", "train"], ["good", "book"], ["where", "key", "door"], ["water", "cold"])
BATCH_SPEEDUP = 4  # A full batch takes about a quarter as long per text as the trial does.

_log = logging.getLogger("privateset")


def _is_in_another_script(text: str) -> bool:
    start = text[:READ_CHARACTERS]
    return 2 * len(regex.findall(r"\p{Latin}", start)) < len(regex.findall(r"\p{L}", start))


@dataclass(frozen=True)
class KeywordPlan(Plan):
    """Every query takes all the units and has a fixed share of the budget, so the size changes nothing."""

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        noise_delta = (1 - THRESHOLD_SHARE) * delta
        signal = gaussian_signal(eps, noise_delta)
        events = shared_terms.histogram_events(HISTOGRAM_SHARES, signal, delta - noise_delta)
        events[COUNTS] = Event("gaussian", math.sqrt(REPEATS / COUNTS_SHARE) / signal, 1.0, REPEATS)
        events[FEATURES] = calibrate(eps, noise_delta, 1.0, REPEATS, tuple(events.values()))
        return events

    def describe(self, events: Mapping[str, Event], size: PublicSize) -> str:
        queries = sum(event.count for event in events.values())
        units = max(2, events[WORDS].threshold / USUAL_WORD_WEIGHT)
        return f"{queries} queries of them all, which find the words that about {units:,.0f} or more of them use"


class Keywords(Writing[KeywordOptions, KeywordPlan], KeepsStatistics):
    """The state holds the terms, the noised sums, and every draft so far."""

    name = "keywords"
    plan_type = KeywordPlan
    advice = "as on any text; each class has as many texts, whatever its share of the records"

    def __init__(self, setup: Setup, options: KeywordOptions) -> None:
        super().__init__(setup, options)
        classes = setup.schema.classes
        self._drafter = Drafter(options, classes, self.screen, setup.device, setup.seed)
        self._models = self._drafter.models
        self.needs_class_sizes = False
        self.encoder = self._features_of
        self.learnt_values = self.samples * options.drafts * options.max_tokens + len(classes) * VALUES_PER_CLASS
        if options.about is None:
            _log.warning('The texts are better if --about says what they are, as in --about "reviews of hotels".')

    def _features_of(self, texts: list[str]) -> Tensor:
        """The encoder. Its refusal comes before anything is spent, and is for the holder alone."""
        options = self.options
        has_own_models = options.encoder and (options.model or options.endpoint)
        if not has_own_models and 2 * sum(map(_is_in_another_script, texts)) > len(texts):
            raise InputError(
                "Most of the texts are not in the Latin script, and the default models know only English. Give a "
                "--model or --endpoint that writes their language, and an --encoder that reads it, such as "
                "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
            )
        return self._models.encoder.features(texts)

    def flags(self) -> dict[str, Any]:
        return self._models.in_flags(super().flags())

    def units_needed(self) -> UnitsNeeded:
        """A unit gives a word a weight of at most 1, so with fewer units than the threshold no word can pass it.

        A class also needs enough units for a word of its own.
        """
        budget = self.setup.budget
        threshold = KeywordPlan().events(budget.epsilon, budget.delta)[WORDS].threshold
        return UnitsNeeded(max(super().units_needed().per_class, threshold / USUAL_WORD_WEIGHT), in_all=threshold)

    def plan(self, size: PublicSize, eps: float, delta: float) -> KeywordPlan:
        return KeywordPlan()

    def run(self, plan: KeywordPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        yield from shared_terms.find_terms(private_data, state, self.screen)
        classes = len(private_data.classes)
        while private_data.remaining(COUNTS):
            [counts] = private_data.release(counts_query(shared_terms.terms_of(state), classes), COUNTS)
            variance = private_data.event(COUNTS).noise_multiplier ** 2
            state[COUNTS] = counts.cpu() + state.get(COUNTS, 0)
            state[COUNTS_VARIANCE] = state.get(COUNTS_VARIANCE, torch.zeros(())) + variance
            yield COUNTS
        while private_data.remaining(FEATURES):
            [features] = private_data.release(features_query(private_data.layout[0], classes), FEATURES)
            state[FEATURES] = features.cpu() + state.get(FEATURES, 0)
            yield FEATURES

    def _profiles(self, state: State) -> Profiles:
        """The sums that crashes have lost are taken as zeros."""
        classes = len(self.setup.schema.classes)
        width = self._models.encoder.width
        terms = shared_terms.terms_of(state)
        profiles = Profiles(
            terms,
            counts=state.get(COUNTS, torch.zeros(classes, len(terms)))[:, : len(terms)].float(),
            deviation=state.get(COUNTS_VARIANCE, torch.ones(())).sqrt().float(),
            features=state.get(FEATURES, torch.zeros(classes, width)).float(),
        )
        profiles.check(classes, width)
        return profiles.only(self.screen.passes)  # A resumed run may block more than the stopped one did.

    def finish(self, plan: KeywordPlan, state: State) -> MethodOutput:
        setup = self.setup
        profiles = self._profiles(state)
        spending = f"ε spent {setup.budget.epsilon:g} of {setup.budget.epsilon:g}"
        note = spending if setup.budget.private else "NOT PRIVATE"
        with as_stops(state.is_resumable):
            written = write_texts(
                self._drafter, profiles, setup.schema.classes, self.samples, state, setup.progress, note
            )
        settings = self._settings() | self._models.settings() | {"terms": list(profiles.terms)}
        output = self._output(written.texts, written.labels, settings, READ_TOKENS)
        return replace(
            output, statistics=profiles.arrays, public=shared_terms.TERMS_ARE_RELEASED, warnings=written.warnings
        )

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Try and time the writer. The queries take little time beside it."""
        drafts = self.samples * self.options.drafts
        if self._models.is_remote:
            _log.warning(f"This run makes about {drafts:,} calls to the server, and a few to try it.")
        with seeded(self.setup.device, self.setup.seed, "trial"), as_refusals():
            seconds = self._seconds_per_draft() * drafts / BATCH_SPEEDUP
        return Estimate(seconds, f"the model to write {drafts:,} drafts")

    def _seconds_per_draft(self) -> float:
        # A server that fails is sent one call at a time, and not a batch of them.
        sets_of_terms = TRIAL_TERMS[:1] if self._models.is_remote else TRIAL_TERMS
        tries = 2 * TRIES if self._models.is_remote else TRIES
        for _ in range(tries):
            began = time.perf_counter()
            if any(self._drafter.write(sets_of_terms)):
                return (time.perf_counter() - began) / len(sets_of_terms)
        raise SilentModelError("the model gives no whole text")

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        writer, encoder = kit.text_models()
        return AuditCase({"samples": kit.canaries, "model": writer, "encoder": encoder}, releases_words=True)

    @classmethod
    def synthesise(cls, runs: Sequence[StoredRun], request: SynthesisRequest) -> list[MethodOutput]:
        return [rewrite(run, request, cls.advice) for run in runs]
