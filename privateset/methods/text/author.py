"""Asking a public model for new texts of a class, and for variations of its earlier ones. It sees no record."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from privateset.methods.text.calling import SilentModelError
from privateset.methods.text.screen import Screen
from privateset.models.writing import Prompt, Writer, is_whole, retry
from privateset.system.method_options import EvolutionOptions

TOKENS_PER_WORD = 1.3
LENGTH_DEVIATION = 0.2  # A variation's length is its parent's, give or take this share of `--max-tokens`.
MIN_TOKENS = 6
MAX_KEPT_SHARE = 0.6  # A variation by blanks keeps at most this share of its parent's words.
TONES = ("casual", "plain", "vivid", "terse", "personal", "matter-of-fact")

# A label and a text.
Candidate = tuple[int, str]


@dataclass(frozen=True)
class Author:
    """The random API and the variation API of Xie and others (2024), for a model and each class's prompt."""

    writer: Writer
    prompts: Sequence[str]
    options: EvolutionOptions
    screen: Screen

    def _prompt(self, label: int, parent: str, rng: random.Random) -> Prompt:
        request = self.prompts[label]
        max_tokens = self.options.max_tokens
        if self.options.examples:
            request += f' Here is another, to show the style: "{rng.choice(self.options.examples)}"'
        if not parent:
            return Prompt(request, max_tokens)

        words = parent.split()
        drawn_length = rng.gauss(TOKENS_PER_WORD * len(words), LENGTH_DEVIATION * max_tokens)
        length = round(min(max_tokens, max(MIN_TOKENS, drawn_length)))
        if self.options.variation == "paraphrase":
            return Prompt(f'{request} Rephrase this one in a {rng.choice(TONES)} way: "{parent}"', length)
        kept_words = int(rng.uniform(0, MAX_KEPT_SHARE) * min(len(words), length / TOKENS_PER_WORD))
        new_tokens = max(1, length - math.floor(TOKENS_PER_WORD * kept_words))
        return Prompt(request, new_tokens, opening=" ".join(words[:kept_words]))

    def _ask(self, prompts: Sequence[Prompt]) -> list[str]:
        return self.writer.write(prompts, self.options.temperature)

    def write(self, parents: Sequence[Candidate]) -> list[Candidate]:
        """A variation of each parent, or a new text for an empty one. A variation that fails is its parent again."""
        rng = random.Random(int(torch.randint(2**62, ())))
        prompts = [self._prompt(label, parent, rng) for label, parent in parents]
        children = []
        for (label, parent), text in zip(parents, retry(self._ask, prompts, self.screen.passes), strict=True):
            if parent and not is_whole(text):
                text = parent
            if not text:
                raise SilentModelError(
                    f"the model gives no text that is fit to release for the prompt {self.prompts[label]!r}"
                )
            children.append((label, text))
        return children
