"""The method: `run` finds the terms, counts them and trains the teacher, and `finish` has the texts written."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import regex
import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.auditing import AuditCase, AuditKit
from privateset.methods.method import Estimate, MethodOutput, Setup
from privateset.methods.resynthesis import KeepsStatistics, StoredRun, SynthesisRequest
from privateset.methods.signal import UnitsNeeded
from privateset.methods.state import State
from privateset.methods.text import shared_terms
from privateset.methods.text.calling import SilentModelError, as_refusals, as_stops
from privateset.methods.text.descriptions import class_texts
from privateset.methods.text.keywords.drafting import Drafter
from privateset.methods.text.keywords.plan import (
    COUNTS,
    FEATURES,
    USUAL_WORD_WEIGHT,
    KeywordPlan,
    counted_words,
    keyword_plan,
)
from privateset.methods.text.keywords.profiles import Profiles, counts_query, features_query, stand_out
from privateset.methods.text.keywords.rewriting import rewrite
from privateset.methods.text.keywords.texts import write_texts
from privateset.methods.text.teacher.space import Whitening
from privateset.methods.text.teacher.training import NO_NOISE, Estimates, PriorKnowledge, TeacherTraining
from privateset.methods.text.terms import is_phrase
from privateset.methods.text.vocabulary import public_words
from privateset.methods.text.word_pools import Candidates, choose_pools
from privateset.methods.text.writer import Writing
from privateset.models.encoders.text import ENCODER, TextEncoder
from privateset.models.text_head import TextReader, joined_features, listed_sources
from privateset.models.writing import TRIES
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.method_options import KeywordOptions

# The first encoder knows subjects. The second was trained on paraphrases, and tells a text's tone far better.
ENCODERS = (ENCODER, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
FIRST_ENCODER_TOKENS = 2048
SECOND_ENCODER_TOKENS = 64  # It takes twice as long for each token, so it reads only a text's opening.

COUNTS_VARIANCE = "variance"  # The name in the state of the variance of the noise in the counts.
VALUES_PER_CLASS = 8000  # Room for a class's terms and its part of the teacher.
SCRIPT_CHARACTERS = 1000  # A text's script is told from this many characters.
MAX_HINTING_TERMS = 2000  # The teacher's start takes its hints from at most this many of the most used terms.

TRIAL_TERMS = (["morning", "late", "train"], ["good", "book"], ["where", "key", "door"], ["water", "cold"])
BATCH_SPEEDUP = 4  # A full batch takes about a quarter as long per text as the trial does.

_log = logging.getLogger("privateset")


def _is_in_another_script(text: str) -> bool:
    start = text[:SCRIPT_CHARACTERS]
    return 2 * len(regex.findall(r"\p{Latin}", start)) < len(regex.findall(r"\p{L}", start))


class Keywords(Writing[KeywordOptions, KeywordPlan], KeepsStatistics):
    """The state holds the terms, the noised sums, the teacher, and every draft so far."""

    name = "keywords"
    plan_type = KeywordPlan
    advice = "as on any text; each class has as many texts, whatever its share of the records"
    supports_multi_label = True

    def __init__(self, setup: Setup, options: KeywordOptions) -> None:
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        first_source, *second_sources = listed_sources(options.encoder or ENCODERS)
        writing_options = replace(self.options, encoder=first_source)
        self._drafter = Drafter(writing_options, setup.schema.labelling, self.screen, setup.device, setup.seed)
        self._models = self._drafter.models
        self._readers = [TextReader(self._models.encoder, FIRST_ENCODER_TOKENS)]
        if second_sources and classes > 1:  # Only the teacher uses it.
            second = TextEncoder(second_sources[0], setup.device, "--encoder")
            second.check_room(SECOND_ENCODER_TOKENS + second.specials, "Choose another --encoder.")
            self._readers.append(TextReader(second, SECOND_ENCODER_TOKENS, window=SECOND_ENCODER_TOKENS))
        self._public_words = public_words(self._models.encoder)

        self.encoder = self._features_of
        values_per_class = VALUES_PER_CLASS + counted_words(self._public_words, classes)
        self.learnt_values = self.samples * options.drafts * options.max_tokens + classes * values_per_class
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
        return joined_features(self._readers, texts)

    def flags(self) -> dict[str, Any]:
        second_encoder = None
        for reader in self._readers[1:]:
            second_encoder = f"{reader.encoder.name} {reader.encoder.weights_fingerprint}"
        return self._models.in_flags(super().flags()) | {"second_encoder": second_encoder}

    def units_needed(self) -> UnitsNeeded:
        """A unit gives a word a weight of at most 1, so with fewer units than the threshold no word can pass it.

        A class also needs enough units for a word of its own.
        """
        budget = self.setup.budget
        plan = self.plan(self.setup.assumed_size, budget.epsilon, budget.delta)
        threshold = plan.word_threshold(budget.epsilon, budget.delta)
        return UnitsNeeded(max(super().units_needed().per_class, threshold / USUAL_WORD_WEIGHT), in_all=threshold)

    def plan(self, size: PublicSize, eps: float, delta: float) -> KeywordPlan:
        return keyword_plan(self.setup, size, eps, delta, self._public_words)

    def run(self, plan: KeywordPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        public = self._public_words[: plan.public_words]
        classes = len(private_data.classes)
        yield from shared_terms.find_terms(private_data, state, self.screen, public)
        while private_data.remaining(COUNTS):
            query = counts_query(public, shared_terms.terms_of(state), classes, self.screen)
            [counts] = private_data.release(query, COUNTS)
            variance = private_data.event(COUNTS).noise_multiplier ** 2
            state[COUNTS] = counts.float().cpu() + state.get(COUNTS, 0)
            state[COUNTS_VARIANCE] = state.get(COUNTS_VARIANCE, torch.zeros(())) + variance
            yield COUNTS

        if plan.teacher is not None:
            known = self._prior_knowledge(self._profiles(plan, state))
            yield from TeacherTraining(private_data, plan.teacher, known, self.setup.schema.multi_label, state).run()
            return
        while private_data.remaining(FEATURES):
            [features] = private_data.release(features_query(private_data.layout[0], classes), FEATURES)
            state[FEATURES] = features.cpu() + state.get(FEATURES, 0)
            yield FEATURES

    def _all_profiles(self, plan: KeywordPlan, state: State) -> Profiles:
        """The profiles of every public word, and then of the terms. Sums that crashes have lost are taken as zeros."""
        classes = len(self.setup.schema.classes)
        width = self._models.encoder.width
        words = [*self._public_words[: plan.public_words], *shared_terms.terms_of(state)]
        profiles = Profiles(
            words,
            counts=state.get(COUNTS, torch.zeros(classes, len(words)))[:, : len(words)].float(),
            deviation=state.get(COUNTS_VARIANCE, torch.ones(())).sqrt().float(),
            features=state.get(FEATURES, torch.zeros(classes, width)).float(),
        )
        profiles.check(classes, width)
        return profiles

    def _public_scores(self, plan: KeywordPlan, state: State) -> Tensor:
        """The public words' counts (classes, words), in deviations of their noise."""
        profiles = self._all_profiles(plan, state)
        return profiles.counts[:, : plan.public_words] / profiles.deviation.clamp(min=NO_NOISE)

    def _profiles(self, plan: KeywordPlan, state: State) -> Profiles:
        """The profiles of the words that were found. A resumed run may block more than the stopped one did."""
        columns = stand_out(self._public_scores(plan, state)).nonzero()[:, 0].tolist()
        found = {*shared_terms.terms_of(state), *(self._public_words[column] for column in columns)}
        return self._all_profiles(plan, state).only(lambda word: word in found and self.screen.passes(word))

    def _prior_knowledge(self, profiles: Profiles) -> PriorKnowledge:
        """A class is likely to lie near its name or description, and near its terms."""
        length = len(self._readers) ** 0.5
        names = joined_features(self._readers, class_texts(self.setup.schema.labelling, self.options.describe))
        shares = profiles.word_shares()
        columns = shares.sum(0).argsort(descending=True, stable=True)[:MAX_HINTING_TERMS]
        columns = columns[shares[:, columns].any(0)]
        if len(columns) < 2:
            return PriorKnowledge(length, Whitening.none(names.shape[1]), names[None])

        features = joined_features(self._readers, [profiles.terms[column] for column in columns.tolist()])
        shares = F.normalize(shares[:, columns], p=1)
        whitening = Whitening.of(features, F.normalize(shares.sum(0), p=1, dim=0))
        return PriorKnowledge(length, whitening, torch.stack([names, shares @ features]))

    def _teacher_settings(self, plan: KeywordPlan, state: State, profiles: Profiles, weight: Tensor) -> dict[str, Any]:
        assert plan.teacher is not None
        words = profiles.only(lambda term: not is_phrase(term))
        candidates = Candidates(
            terms=words.terms,
            term_shares=words.word_shares(),
            public=self._public_words[: plan.public_words],
            evidence=self._public_scores(plan, state),
            class_features=profiles.features,
            units=sum(plan.teacher.class_sizes),
        )
        return {
            "teacher_encoders": [reader.settings() for reader in self._readers],
            "word_pools": choose_pools(candidates, self._readers[0], weight, self.screen),
        }

    def finish(self, plan: KeywordPlan, state: State) -> MethodOutput:
        setup = self.setup
        profiles = self._profiles(plan, state)
        settings = self._settings() | self._models.settings() | {"terms": list(profiles.terms)}
        del settings["second_encoder"]  # The teacher's settings name it.
        teacher = {}
        if plan.teacher is not None:
            estimates = Estimates.of(state)
            teacher = estimates.weights(setup.schema.multi_label)
            mean_features = estimates.mean_features()[:, : self._models.encoder.width]
            profiles = replace(profiles, features=mean_features.contiguous())

        spending = f"ε spent {setup.budget.epsilon:g} of {setup.budget.epsilon:g}"
        note = spending if setup.budget.private else "NOT PRIVATE"
        with as_stops(state.is_resumable):
            written = write_texts(
                self._drafter, profiles, setup.schema.classes, self.samples, state, setup.progress, note
            )
        if teacher:
            settings |= self._teacher_settings(plan, state, profiles, teacher["head.weight"])
        return replace(
            self._output(written.texts, written.labels, settings, FIRST_ENCODER_TOKENS),
            statistics=profiles.arrays,
            teacher=teacher,
            public=shared_terms.TERMS_ARE_RELEASED,
            warnings=written.warnings,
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
