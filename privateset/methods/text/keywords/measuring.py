"""All the queries of `keywords`: they find the terms, count them and train the teacher. No writer takes part."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.method import Setup
from privateset.methods.state import State, Tensors
from privateset.methods.text import shared_terms
from privateset.methods.text.descriptions import class_texts
from privateset.methods.text.keywords.plan import (
    COUNTS,
    FEATURES,
    KeywordPlan,
    keyword_plan,
)
from privateset.methods.text.keywords.profiles import Profiles, counts_query, features_query, stand_out
from privateset.methods.text.screen import Screen
from privateset.methods.text.teacher.space import Whitening
from privateset.methods.text.teacher.training import NO_NOISE, Estimates, PriorKnowledge, TeacherTraining
from privateset.methods.text.terms import is_phrase
from privateset.methods.text.vocabulary import public_words
from privateset.methods.text.word_pools import Candidates, choose_pools
from privateset.models.encoders.text import ENCODER, TextEncoder
from privateset.models.text_head import TextReader, joined_features
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.files import StrPath

# The first encoder knows subjects. The second was trained on paraphrases, and tells a text's tone far better.
ENCODERS = (ENCODER, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
FIRST_ENCODER_TOKENS = 2048
SECOND_ENCODER_TOKENS = 64  # It takes twice as long for each token, so it reads only a text's opening.

COUNTS_VARIANCE = "variance"  # The name in the state of the variance of the noise in the counts.
MAX_HINTING_TERMS = 2000  # The teacher's start takes its hints from at most this many of the most used terms.


class KeywordMeasuring:
    """The state holds the terms, the noised sums and the teacher.

    Attributes:
        readers: The `first` encoder, and then any of the `second_sources`, which only the teacher uses.
        public_words: The words that are counted without a threshold.
    """

    def __init__(
        self,
        setup: Setup,
        first: TextEncoder,
        second_sources: Sequence[StrPath],
        screen: Screen,
        descriptions: Mapping[str, str] | None,
    ) -> None:
        self.setup = setup
        self.screen = screen
        self._descriptions = descriptions
        self.readers = [TextReader(first, FIRST_ENCODER_TOKENS)]
        if second_sources and len(setup.schema.classes) > 1:
            second = TextEncoder(second_sources[0], setup.device, "--encoder")
            second.check_room(SECOND_ENCODER_TOKENS + second.specials, "Choose another --encoder.")
            self.readers.append(TextReader(second, SECOND_ENCODER_TOKENS, window=SECOND_ENCODER_TOKENS))
        self.public_words = public_words(first)

    def rows_of(self, texts: list[str]) -> Tensor:
        return joined_features(self.readers, texts)

    def plan(self, size: PublicSize, eps: float, delta: float) -> KeywordPlan:
        return keyword_plan(self.setup, size, eps, delta, self.public_words)

    def run(self, plan: KeywordPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        public = self.public_words[: plan.public_words]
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
            known = self._prior_knowledge(self.profiles(plan, state))
            yield from TeacherTraining(private_data, plan.teacher, known, self.setup.schema, state).run()
            return
        while private_data.remaining(FEATURES):
            [features] = private_data.release(features_query(private_data.layout[0], classes), FEATURES)
            state[FEATURES] = features.cpu() + state.get(FEATURES, 0)
            yield FEATURES

    def _all_profiles(self, plan: KeywordPlan, state: State) -> Profiles:
        """The profiles of every public word, and then of the terms. Sums that crashes have lost are taken as zeros."""
        classes = len(self.setup.schema.classes)
        width = self.readers[0].encoder.width
        words = [*self.public_words[: plan.public_words], *shared_terms.terms_of(state)]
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

    def profiles(self, plan: KeywordPlan, state: State) -> Profiles:
        """The profiles of the words that were found. A resumed run may block more than the stopped one did."""
        columns = stand_out(self._public_scores(plan, state)).nonzero()[:, 0].tolist()
        found = {*shared_terms.terms_of(state), *(self.public_words[column] for column in columns)}
        return self._all_profiles(plan, state).only(lambda word: word in found and self.screen.passes(word))

    def _prior_knowledge(self, profiles: Profiles) -> PriorKnowledge:
        """A class is likely to lie near its name or description, and near its terms."""
        length = len(self.readers) ** 0.5
        names = joined_features(self.readers, class_texts(self.setup.schema.labelling, self._descriptions))
        shares = profiles.word_shares()
        columns = shares.sum(0).argsort(descending=True, stable=True)[:MAX_HINTING_TERMS]
        columns = columns[shares[:, columns].any(0)]
        if len(columns) < 2:
            return PriorKnowledge(length, Whitening.none(names.shape[1]), names[None])

        features = joined_features(self.readers, [profiles.terms[column] for column in columns.tolist()])
        shares = F.normalize(shares[:, columns], p=1)
        whitening = Whitening.of(features, F.normalize(shares.sum(0), p=1, dim=0))
        return PriorKnowledge(length, whitening, torch.stack([names, shares @ features]))

    def teacher_settings(self, plan: KeywordPlan, state: State, profiles: Profiles, weight: Tensor) -> dict[str, Any]:
        assert plan.teacher is not None
        words = profiles.only(lambda term: not is_phrase(term))
        candidates = Candidates(
            terms=words.terms,
            term_shares=words.word_shares(),
            public=self.public_words[: plan.public_words],
            evidence=self._public_scores(plan, state),
            class_features=profiles.features,
            units=sum(plan.teacher.class_sizes),
        )
        return {
            "teacher_encoders": [reader.settings() for reader in self.readers],
            "class_sizes": list(plan.teacher.class_sizes),
            "word_pools": choose_pools(candidates, self.readers[0], weight, self.screen),
        }

    def teacher(self, plan: KeywordPlan, state: State) -> Tensors:
        return Estimates.of(state).weights(self.setup.schema.multi_label)

    def teacher_inputs(self, rows: Tensor) -> Tensor:
        return rows
