"""Each class's pool of words, from which a transfer set's lists are drawn. This is post-processing.

A release stores its pools, because only its own run knows the words of `--block`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.screen import Screen
from privateset.models.text_head import TextReader

# Each word with the number of times that it is drawn in `POOL_TOTAL` draws, on average.
Pool = dict[str, int]
POOL_TOTAL = 100_000

MAX_CANDIDATES = 30_000  # Each is encoded.
WORDS_PER_POOL = 600
MAX_POOLED_WORDS = 100_000  # In all the pools together.
TERMS_SHARE = 0.4  # The share of a pool's draws that are the class's terms.


@dataclass(frozen=True)
class Candidates:
    """The words that a pool may have.

    Attributes:
        terms: The words that were found in the records.
        term_shares: Each term's share (classes, terms) of a class's words, if those were counted.
        public: The public words, from the commonest.
        evidence: The public words' noised counts (classes, public) in deviations, if they were counted.
    """

    terms: Sequence[str]
    term_shares: Tensor | None = None
    public: Sequence[str] = ()
    evidence: Tensor | None = None


def _leanings(words: Sequence[str], reader: TextReader, weight: Tensor) -> Tensor:
    """How much more (classes, words) each word speaks for a class than others do, in deviations."""
    logits = weight[:, : reader.encoder.width] @ reader.features(words).T
    logits = logits - logits.mean(1, keepdim=True)
    return logits / logits.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)


def choose_pools(candidates: Candidates, reader: TextReader, weight: Tensor, screen: Screen) -> list[Pool]:
    """A pool for each row of the teacher's `weight`, whose first columns are for the features of `reader`."""
    words = list(dict.fromkeys([*candidates.terms, *candidates.public]))[:MAX_CANDIDATES]
    if not words:
        return []
    leanings = _leanings(words, reader, weight)
    size = min(WORDS_PER_POOL, MAX_POOLED_WORDS // len(weight), max(1, len(words) // len(weight)))
    shares = torch.zeros_like(leanings).scatter(1, leanings.topk(size).indices, (1 - TERMS_SHARE) / size)
    term_shares = candidates.term_shares
    if term_shares is None:
        term_shares = (2 * leanings[:, : len(candidates.terms)]).softmax(0)
    shares[:, : len(candidates.terms)] += TERMS_SHARE * F.normalize(term_shares, p=1)

    draws = (POOL_TOTAL * shares).round().long()
    used = draws.any(0).nonzero()[:, 0].tolist()
    fit = {words[column] for column in used if screen.fault(words[column]) is None}
    pools = [{words[column]: int(row[column]) for column in row.nonzero()[:, 0].tolist()} for row in draws]
    return only(pools, fit.__contains__)


def only(pools: Sequence[Mapping[str, int]], is_kept: Callable[[str], bool]) -> list[Pool]:
    """The pools without some of their words."""
    kept = {word for word in {word for pool in pools for word in pool} if is_kept(word)}
    return [{word: draws for word, draws in pool.items() if word in kept} for pool in pools]
