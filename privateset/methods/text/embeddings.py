"""`distill` on text: token embeddings through the matching loop, and their decoding."""

import logging
import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from privateset.jobs.papers import contents
from privateset.jobs.progress import announce, bar
from privateset.jobs.run import Job
from privateset.methods.matching.loop import Matching
from privateset.methods.matching.objective import Objective
from privateset.methods.matching.recipes import STEPS, MatchingOptions, Recipe, text_recipe
from privateset.methods.rehearsal import MOST_RECORDS, seconds_a_step
from privateset.methods.text.decoding import fitting_words, nearest_words
from privateset.methods.text.objectives import CnnMatching, ProbeMatching
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.textcnn import CNN_TOKENS
from privateset.privacy.door import stand_in
from privateset.privacy.records import Texts
from privateset.privacy.size import Size
from privateset.releases.coreset import Coreset
from privateset.system.errors import InputError, check_whole
from privateset.system.files import StrPath
from privateset.system.labelling import Labelling, as_words

TOKENS = 10

_log = logging.getLogger("privateset")


class TextDistiller:
    """A user's choices for gradient matching on text, checked, with the encoder loaded."""

    def __init__(
        self,
        request: MatchingOptions,
        labelling: Labelling,
        arch: object,
        model: StrPath | None,
        tokens: int | None,
        max_tokens: int | None,
        device: torch.device,
        pooling: str | None = None,
    ) -> None:
        if not labelling.columns:
            raise InputError("distill needs labels. Name their column with --label-column, or use generate.")
        if request.prior != "pixels" or request.shared_augment or arch != "convnet":
            raise InputError(
                "The data is text, and --prior, --arch and --shared-augment are for images. Leave them out."
            )
        request.check_size(len(labelling.classes))
        self.request, self.fast = request, request.preset == "fast"
        self._names = [", ".join(map(as_words, row)) for row in labelling.rows]
        self.tokens = check_whole("--tokens", TOKENS if tokens is None else tokens, most=128)
        usual = READ_TOKENS if self.fast else CNN_TOKENS
        self.read = check_whole("--max-tokens", usual if max_tokens is None else max_tokens, most=8192)
        self.encoder = TextEncoder(model, device, pooling=pooling)
        self.encoder.check_room(max(self.read, self.tokens) + self.encoder.specials, "Lower --max-tokens or --tokens.")
        _ = self.encoder.words  # A model that cannot be decoded into is refused before anything is spent.

    def flags(self) -> dict[str, Any]:
        """What a resumed run must leave as it was."""
        own = {"model": f"{self.encoder.name} {self.encoder.fingerprint}", "tokens": self.tokens}
        own["pooling"] = self.encoder.pooling
        return {k: v for k, v in asdict(self.request).items() if k != "people"} | own | {"max_tokens": self.read}

    def convert(self, texts: list[str]) -> Tensor:
        return (self.encoder.features if self.fast else self.encoder.tokens)(texts, self.read)

    def recipe(self, size: Size) -> Recipe:
        return text_recipe(self.request, size, self.tokens)

    def objective(self, recipe: Recipe) -> Objective:
        return (ProbeMatching if self.fast else CnnMatching)(recipe, self.encoder, self._names)

    def seconds(self, recipe: Recipe) -> float:
        """How long the recipe's steps would take, from two on invented records."""
        record = torch.ones(self.encoder.width) if self.fast else self.encoder.words[0][: self.read].int()
        batch = math.ceil(recipe.expected_batch_size)
        count = min(batch, 16 * MOST_RECORDS if self.fast else MOST_RECORDS)
        door = stand_in(record, tuple(self._names), count, self.encoder.device, {STEPS: 2})
        return recipe.steps * batch / count * seconds_a_step(Matching(door, recipe, self.objective(recipe), seed=0))


def distill_text(job: Job, texts: Texts, distiller: TextDistiller) -> Coreset:
    request, encoder, classes = distiller.request, distiller.encoder, len(texts.classes)

    def rehearsal() -> None:
        draft = distiller.recipe(Size(request.records or 10**6, (1.0,) * classes))
        # Decoding takes about as long as the fast preset's usual steps.
        seconds = distiller.seconds(draft) * (1 + distiller.fast * 80 / draft.steps)
        announce(seconds, f"{draft.steps:,} steps on {job.device}; --steps shortens the run")

    _log.info(f"Reading the texts with {encoder.name}.")
    held = texts.converted(distiller.convert)
    values = request.spc * classes * (distiller.tokens + encoder.specials) * encoder.table.shape[1]
    with job.begin(held, distiller.flags(), values, rehearsal) as run:
        if coreset := run.written():
            return coreset
        recipe = run.plan_matching(distiller.fast, lambda size, _: distiller.recipe(size))
        matching = Matching(run.data, recipe, distiller.objective(recipe), job.seed, run.state)
        run.drive(matching, run.data, {STEPS: "Matching"})
        samples = matching.samples()
        if distiller.fast:
            with bar("Decoding", recipe.spc * recipe.tokens, job.progress) as progress:
                decoded = fitting_words(encoder, samples, classes, progress.update)
        else:
            decoded = nearest_words(encoder, samples)
        model = {"model": encoder.name}
        settings = recipe.in_use() | encoder.settings()
        advice = (
            "logistic regression on the encoder's pooled features" if distiller.fast else "a text CNN, from scratch"
        )
        about = contents(job, texts.labelling, model, distiller.read, f"{advice}: README.md has the code")
        labels = torch.arange(classes).repeat_interleave(recipe.spc)
        return run.release(encoder.framed(samples), labels, "distill", settings, about=about, texts=decoded)
