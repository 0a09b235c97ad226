"""The public words: an encoder's whole words in lower case. A vocabulary lists the commonest first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from privateset.methods.text.terms import content_words
from privateset.models.encoders.text import TextEncoder

MAX_PUBLIC_WORDS = 30_000
MIN_PUBLIC_WORDS = 1000
# By Zipf's law, a word's frequency falls as one over its rank plus an offset.
RANK_OFFSET = 20


def public_words(encoder: TextEncoder) -> list[str]:
    """Those of the encoder's whole words that could be terms, from the commonest."""
    _, words = encoder.words
    return [word for word in dict.fromkeys(words) if content_words(word) == [word]]


def covers_one_language(words: Sequence[str]) -> bool:
    """Whether the public words are likely to be most of what texts say. A multilingual encoder has few of each."""
    return MIN_PUBLIC_WORDS <= len(words) <= MAX_PUBLIC_WORDS


def rarities(public: int, others: int) -> Tensor:
    """The weights of the first `public` words, and then of so many `others`, which count as the rarest.

    A weight goes as the word's inverse document frequency would. The commonest, such as "who", keep about a third.
    """
    ranks = torch.arange(public + others).clamp(max=public)
    return (ranks + RANK_OFFSET).log()
