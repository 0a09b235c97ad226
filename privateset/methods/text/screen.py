"""What no released text may hold: offensive words, the holder's own list, and placeholders."""

import re
from collections.abc import Iterable

import torch.nn.functional as F

from privateset.methods.text.terms import words_of
from privateset.models.encoders.text import TextEncoder
from privateset.models.pretrained import library

_PLACEHOLDER = re.compile(r"[\[\]{}]|<[^<>]*>|__|\*\*|\b[Xx]{3,}\b|\bXYZ\b|(?i:\((?:insert|your|name)\b|lorem ipsum)")
# A vocabulary lists its words by how common they are.
_COMMONEST, _LEFT_OUT = 7000, 0.4
_DELICATE = """
    religion muslim christian jewish hindu church god priest gay lesbian sexual naked pregnant lover disease cancer
    illness patient surgery therapy injury disabled blind insane suicide death funeral murder kill rape abuse slave
    terrorist bomb gun prison crime drugs drunk racist ethnic black immigrant refugee nazi communist democrat republican
    divorce poverty stupid ugly fat hell breast john mary smith maria ali david sarah jones lee williams london germany
    china african texas indian russian israel iraq mexican
"""


def _plain(text: str) -> str:
    return " ".join(["", *(word.removesuffix("'s") for word in words_of(text)), ""])


class Screen:
    """A `blocked` word or phrase is matched whole, in any letter case, and with 's too."""

    def __init__(self, blocked: Iterable[str]) -> None:
        self._offensive = library("glin_profanity").Filter({"languages": ["english"]})
        self._blocked = {plain for plain in map(_plain, blocked) if plain.strip()}

    def passes(self, text: str) -> bool:
        plain = _plain(text) if self._blocked else ""
        blocked = any(entry in plain for entry in self._blocked)
        return not (blocked or _PLACEHOLDER.search(text) or self._offensive.is_profane(text))

    def cleaned(self, words: str) -> str:
        """A string of words that each pass, without those that complete a phrase that does not."""
        kept = ""
        for word in words.split():
            kept = longer if self.passes(longer := f"{kept} {word}".lstrip()) else kept
        return kept


def ordinary_words(encoder: TextEncoder, screen: Screen) -> list[str]:
    """The encoder's commonest whole words, less those nearest to a name or to a subject that a reader would mind."""
    ids, words = encoder.words[0][:_COMMONEST], encoder.words[1][:_COMMONEST]
    features = encoder.of_tokens(ids[:, None], quick=True)
    centre = features.mean(0)
    nearness = (F.normalize(features - centre) @ F.normalize(encoder.features(_DELICATE.split()) - centre).T).amax(1)
    far = (nearness < nearness.quantile(1 - _LEFT_OUT)).tolist()
    return [word for word, ok in zip(words, far, strict=True) if ok and word.islower() and screen.passes(word)]
