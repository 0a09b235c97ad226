"""The method: `run` finds the terms, counts them and trains the teacher, and `finish` has the texts written."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import regex
from torch import Tensor

from privateset.methods.auditing import AuditCase, AuditKit
from privateset.methods.method import Estimate, MethodOutput, Setup
from privateset.methods.resynthesis import KeepsStatistics, StoredRun, SynthesisRequest
from privateset.methods.signal import UnitsNeeded
from privateset.methods.state import State
from privateset.methods.text import shared_terms
from privateset.methods.text.calling import SilentModelError, as_refusals, as_stops
from privateset.methods.text.keywords.drafting import Drafter
from privateset.methods.text.keywords.measuring import ENCODERS, FIRST_ENCODER_TOKENS, KeywordMeasuring
from privateset.methods.text.keywords.plan import (
    USUAL_WORD_WEIGHT,
    KeywordPlan,
    counted_words,
)
from privateset.methods.text.keywords.profiles import Profiles
from privateset.methods.text.keywords.rewriting import rewrite
from privateset.methods.text.keywords.texts import Written, placeholder_texts, write_texts
from privateset.methods.text.teacher.training import Estimates
from privateset.methods.text.writer import Writing
from privateset.models.text_head import listed_sources
from privateset.models.writing import TRIES
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.method_options import KeywordOptions

VALUES_PER_CLASS = 8000  # Room for a class's terms and its part of the teacher.
SCRIPT_CHARACTERS = 1000  # A text's script is told from this many characters.

TRIAL_TERMS = (["morning", "late", "train"], ["good", "book"], ["where", "key", "door"], ["water", "cold"])
BATCH_SPEEDUP = 6  # A full batch is 4 times as quick per text as the trial in float32, and 8 times in bfloat16.
TEACHER_SECONDS = 30  # About what the queries and the pools of words take on two cores.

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
    has_teacher_first = True

    def __init__(self, setup: Setup, options: KeywordOptions) -> None:
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        first_source, *second_sources = listed_sources(options.encoder or ENCODERS)
        writing_options = replace(self.options, encoder=first_source)
        self._drafter = Drafter(writing_options, setup.schema.labelling, self.screen, setup.device, setup.seed)
        self._models = self._drafter.models
        self._measuring = KeywordMeasuring(
            setup, self._models.encoder, second_sources, self.screen, self.options.describe
        )

        self.encoder = self._features_of
        values_per_class = VALUES_PER_CLASS + counted_words(self._measuring.public_words, classes)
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
        return self._measuring.rows_of(texts)

    def flags(self) -> dict[str, Any]:
        second_encoder = None
        for reader in self._measuring.readers[1:]:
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
        return self._measuring.plan(size, eps, delta)

    def run(self, plan: KeywordPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        return self._measuring.run(plan, private_data, state)

    def finish(self, plan: KeywordPlan, state: State) -> MethodOutput:
        setup = self.setup
        profiles = self._measuring.profiles(plan, state)
        settings: dict[str, Any] = self._settings() | self._models.settings() | {"terms": list(profiles.terms)}
        del settings["second_encoder"]  # The teacher's settings name it.
        teacher = {}
        if plan.teacher is not None:
            teacher = self._measuring.teacher(plan, state)
            mean_features = Estimates.of(state).mean_features()[:, : self._models.encoder.width]
            profiles = replace(profiles, features=mean_features.contiguous())
            settings |= self._measuring.teacher_settings(plan, state, profiles, teacher["head.weight"])

        if teacher and setup.teacher_only:
            written = placeholder_texts(settings["word_pools"], self.screen, self.samples, setup.seed)
        else:
            written = self._write(profiles, state)
        return replace(
            self._output(written.texts, written.labels, settings, FIRST_ENCODER_TOKENS),
            statistics=(profiles.without_shares() if setup.hides_shares else profiles).arrays,
            teacher=teacher,
            public=shared_terms.TERMS_ARE_RELEASED,
            warnings=written.warnings,
        )

    def _write(self, profiles: Profiles, state: State) -> Written:
        setup = self.setup
        spending = f"ε spent {setup.budget.epsilon:g} of {setup.budget.epsilon:g}"
        note = spending if setup.budget.private else "NOT PRIVATE"
        with as_stops(state.is_resumable):
            return write_texts(self._drafter, profiles, setup.schema.classes, self.samples, state, setup.progress, note)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Try and time the writer. The queries take little time beside it."""
        if self.setup.teacher_only:
            return Estimate(TEACHER_SECONDS, "the teacher, after the texts are encoded")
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
