"""`distill` on text: token embeddings through the matching loop, and their decoding."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from privateset.methods.matching.loop import MAX_RECORDS, Distillation, Matching, seconds_a_step
from privateset.methods.matching.objective import Objective
from privateset.methods.matching.recipes import STEPS, TEXT_STEPS, Recipe, text_recipe
from privateset.methods.method import Result, Setup
from privateset.methods.state import State
from privateset.methods.text.decoding import fitting_words, nearest_words
from privateset.methods.text.objectives import CnnMatching, ProbeMatching
from privateset.methods.text.screen import Screen, ordinary_words, screen_for
from privateset.methods.text.terms import OF_THE_RECORDS, TERMS, WORDS, find_terms, found_terms, histograms
from privateset.models.encoders.pooling import resumed_pooling
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.textcnn import CNN_TOKENS
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.errors import InputError
from privateset.system.labelling import Modality, as_words
from privateset.system.method_options import DistillOptions

TOKENS = 10
# Of μ² and of δ, for the histogram of words under the fast preset.
WORDS_SHARE, THRESHOLD_SHARE = 0.12, 0.3
NO_EVIDENCE = (
    "The texts are words that stand in for the embeddings. Only those listed as terms in recipe.json were found in the "
    "records. The others were chosen from a public list for their effect on one encoder, and are no evidence of what "
    "any record says."
)


class TextMatching(Distillation[DistillOptions]):
    modality, titles = Modality.TEXT, {STEPS: "Matching"}
    screen: Screen

    def __init__(self, setup: Setup, options: DistillOptions) -> None:
        if not setup.schema.labelling.columns:
            raise InputError("distill needs labels. Name their column with --label-column, or use generate.")
        if options.preset == "pretrained":
            raise InputError("The data is text, which always goes through a pretrained --model. Leave out --preset.")
        if options.prior != "pixels" or options.shared_augment or options.arch not in (None, "convnet"):
            raise InputError(
                "The data is text, and --prior, --arch and --shared-augment are for images. Leave them out."
            )
        super().__init__(setup, options)
        self._fast, self._tokens = options.preset == "fast", options.tokens or TOKENS
        self._read = options.max_tokens or (READ_TOKENS if self._fast else CNN_TOKENS)
        self._encoder = encoder = TextEncoder(options.model, setup.device, pooling=resumed_pooling(setup.stopped))
        encoder.check_room(max(self._read, self._tokens) + encoder.specials, "Lower --max-tokens or --tokens.")
        _ = encoder.words  # A model that cannot be decoded into is refused before anything is spent.
        self.screen = screen_for(options, setup.schema.classes)
        self.values = len(self.labels) * (self._tokens + encoder.specials) * encoder.table.shape[1]

    def flags(self) -> dict[str, Any]:
        own = {"model": f"{self._encoder.name} {self._encoder.fingerprint}", "pooling": self._encoder.pooling}
        own["weights"] = self._encoder.weights_fingerprint
        return self.options.flags() | own | {"tokens": self._tokens, "max_tokens": self._read}

    def encode(self, records: list[str]) -> Tensor:
        return (self._encoder.features if self._fast else self._encoder.tokens)(records, self._read)

    def recipe_for(self, size: PublicSize, eps: float) -> Recipe:
        return text_recipe(self.options, size, self._tokens)

    def plan(self, size: PublicSize, eps: float, delta: float) -> Mapping[str, Event]:
        if not self._fast:
            return super().plan(size, eps, delta)
        left = (1 - THRESHOLD_SHARE) * delta
        words = histograms({WORDS: WORDS_SHARE}, gaussian_signal(eps, left), delta - left)
        return words | {STEPS: calibrate(eps, left, self.recipe.sample_rate, self.recipe.steps, (words[WORDS],))}

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        yield from find_terms(private_data, state, self.screen.without_names, self.screen.passes)
        terms = {TERMS: state.pop(TERMS)} if TERMS in state else {}
        for phase in super().run(private_data, state):
            state.update(terms)
            yield phase
        state.update(terms)

    def objective(self, private_data: PrivateData, recipe: Recipe) -> Objective:
        names = [", ".join(map(as_words, row)) for row in self.setup.schema.labelling.rows]
        return (ProbeMatching if self._fast else CnnMatching)(recipe, self._encoder, names)

    def seconds(self, recipe: Recipe, records_a_unit: float = 1) -> float:
        record = torch.ones(self._encoder.width) if self._fast else self._encoder.words[0][: self._read].int()
        batch = math.ceil(recipe.expected_batch_size)
        count = min(batch, 16 * MAX_RECORDS if self._fast else MAX_RECORDS)
        private_data = self.setup.stand_in(count, record, steps=2)
        step = (
            batch / count * seconds_a_step(Matching(private_data, recipe, self.objective(private_data, recipe), seed=0))
        )
        return (recipe.steps + TEXT_STEPS * self._fast) * step  # Decoding takes about as long as the usual steps.

    def finish(self, state: State, size: PublicSize) -> Result:
        encoder, recipe, samples = self._encoder, self.recipe, self.matching.samples()
        found, public = list(filter(self.screen.passes, found_terms(state))), ordinary_words(encoder, self.screen)
        if self._fast:
            with bar("Decoding", recipe.spc * recipe.tokens, self.setup.progress) as progress:
                texts = fitting_words(encoder, samples, len(self.setup.schema.classes), found, public, progress.update)
        else:
            texts = nearest_words(encoder, samples, public)
        advice = "logistic regression on the encoder's pooled features" if self._fast else "a text CNN, from scratch"
        texts = [self.screen.cleaned(text) for text in texts]
        made = Result(
            recipe.in_use() | encoder.settings() | {"terms": found}, encoder.framed(samples), self.labels, texts
        )
        made = replace(made, models=[encoder.label], max_tokens=self._read, advice=f"{advice}: README.md has the code")
        return replace(made, public=OF_THE_RECORDS if found else {}, warnings=[NO_EVIDENCE])
