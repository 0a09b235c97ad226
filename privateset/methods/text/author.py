"""Asking a public model for new texts of a class, and for variations of its earlier ones."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from privateset.methods.text.calling import SilentModelError
from privateset.methods.text.screen import Screen
from privateset.models.writing import Prompt, Writer, is_whole, retry
from privateset.system.method_options import EvolutionOptions

TOKENS_A_WORD = 1.3
# A variation's length is its parent's, give or take this share of the limit, and at least `SHORTEST` tokens.
JITTER, SHORTEST = 0.2, 6
# A blank leaves at most this share of a text's words.
MAX_KEPT = 0.6
TONES = ("casual", "plain", "vivid", "terse", "personal", "matter-of-fact")

# A class and a text.
Candidate = tuple[int, str]


@dataclass(frozen=True)
class Author:
    """The paper's random and variation APIs, for a model and the prompt of each class."""

    writer: Writer
    prompts: Sequence[str]
    options: EvolutionOptions
    screen: Screen

    def _prompt(self, label: int, parent: str, chance: random.Random) -> Prompt:
        asked, words, most = self.prompts[label], parent.split(), self.options.max_tokens
        if self.options.examples:
            asked += f' Here is another, to show the style: "{chance.choice(self.options.examples)}"'
        if not parent:
            return Prompt(asked, most)
        length = round(min(most, max(SHORTEST, chance.gauss(TOKENS_A_WORD * len(words), JITTER * most))))
        if self.options.variation == "paraphrase":
            return Prompt(f'{asked} Rephrase this one in a {chance.choice(TONES)} way: "{parent}"', length)
        kept = int(chance.uniform(0, MAX_KEPT) * min(len(words), length / TOKENS_A_WORD))
        return Prompt(asked, max(1, length - math.floor(TOKENS_A_WORD * kept)), " ".join(words[:kept]))

    def write(self, parents: Sequence[Candidate]) -> list[Candidate]:
        """A variation of each text, or a new text for an empty one. A variation that fails is its parent."""
        chance = random.Random(int(torch.randint(2**62, ())))
        asks = [self._prompt(label, text, chance) for label, text in parents]
        texts = retry(lambda prompts: self.writer.write(prompts, self.options.temperature), asks, self.screen.passes)
        found = [
            (label, text if is_whole(text) else parent or text)
            for (label, parent), text in zip(parents, texts, strict=True)
        ]
        if silent := [label for label, text in found if not text]:
            raise SilentModelError(
                f"the model gives no text that is fit to release for the prompt {self.prompts[silent[0]]!r}"
            )
        return found
