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
from privateset.system.feature_cache import caching_features

# Each word with its weight in a draw. The weights of all but the fillers add up to about `POOL_TOTAL`.
Pool = dict[str, int]
POOL_TOTAL = 100_000

MAX_CANDIDATES = 30_000  # Each is encoded.
# A pool has a word for each unit of a usual class, since more records use more words. These are its limits.
MIN_POOL_SIZE = 100
MAX_POOL_SIZE = 2000
MAX_POOLED_WORDS = 100_000  # In all the pools together.
TERMS_SHARE = 0.2  # The share of a pool's draws that are the class's terms.
# Every pool also has these fillers, from the commonest, for this share of its draws. A student that never met them
# would take them for rare words, and they would outweigh the rest of a real text.
COMMON_FILLERS = (
    "the of and to a in i is that it for was on with as be at by this have from or an are but my you has its his can do"
)
FILLERS_SHARE = 0.25
FILLER_RANK_OFFSET = 3

# A pool has the words that its class is likeliest to use. These are the weights of the signs of that.
LEANING_WEIGHT = 0.5  # The teacher takes the word for the class.
NEARNESS_WEIGHT = 1.5  # The word lies near the class's mean features.
EVIDENCE_WEIGHT = 1.5  # Its noised count is high, though perhaps too low to make it a term.
RARITY_WEIGHT = 0.75  # It is common in the language.
EVIDENCE_RANGE = (-1, 5)
RANK_OFFSET = 300


@dataclass(frozen=True)
class Candidates:
    """The words that a pool may have.

    Attributes:
        terms: The words that were found in the records.
        term_shares: Each term's share (classes, terms) of a class's words, if those were counted.
        public: The public words, from the commonest.
        evidence: The public words' noised counts (classes, public) in deviations, if they were counted.
        class_features: Each class's mean features (classes, width), if those are known.
        units: The noisy number of units.
    """

    terms: Sequence[str]
    term_shares: Tensor | None = None
    public: Sequence[str] = ()
    evidence: Tensor | None = None
    class_features: Tensor | None = None
    units: float = 0


def _standardised(scores: Tensor) -> Tensor:
    """Each class's scores (classes, words), in deviations from their mean."""
    centred = scores - scores.mean(1, keepdim=True)
    return centred / centred.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)


def _likelihoods(words: Sequence[str], features: Tensor, leanings: Tensor, candidates: Candidates) -> Tensor:
    """A score (classes, words) that is higher for a word that a class is likelier to use."""
    rank_of_word = {word: rank for rank, word in enumerate(candidates.public)}
    ranks = torch.tensor([rank_of_word.get(word, len(candidates.public)) for word in words])
    scores = LEANING_WEIGHT * leanings - RARITY_WEIGHT * (ranks + RANK_OFFSET).log()
    if candidates.class_features is not None:
        scores += NEARNESS_WEIGHT * _standardised(candidates.class_features @ features.T)
    if candidates.evidence is not None:
        with_none_for_other_words = F.pad(candidates.evidence, (0, 1))
        scores += EVIDENCE_WEIGHT * with_none_for_other_words[:, ranks].clamp(*EVIDENCE_RANGE)
    return scores


def _pool_size(units: float, words: int, classes: int) -> int:
    by_units = min(max(round(units / classes), MIN_POOL_SIZE), MAX_POOL_SIZE)
    return min(by_units, MAX_POOLED_WORDS // classes, max(1, words // classes))


def choose_pools(candidates: Candidates, reader: TextReader, weight: Tensor, screen: Screen) -> list[Pool]:
    """A pool for each row of the teacher's `weight`, whose first columns are for the features of `reader`."""
    words = list(dict.fromkeys([*candidates.terms, *candidates.public]))[:MAX_CANDIDATES]
    if not words:
        return []
    with caching_features():  # Every run encodes the same public words.
        features = reader.features(words)
    leanings = _standardised(weight[:, : reader.encoder.width] @ features.T)
    size = _pool_size(candidates.units, len(words), len(weight))
    likeliest = _likelihoods(words, features, leanings, candidates).topk(size).indices
    shares = torch.zeros_like(leanings).scatter(1, likeliest, (1 - TERMS_SHARE) / size)
    term_shares = candidates.term_shares
    if term_shares is None:
        term_shares = (2 * leanings[:, : len(candidates.terms)]).softmax(0)
    shares[:, : len(candidates.terms)] += TERMS_SHARE * F.normalize(term_shares, p=1)

    draws = (POOL_TOTAL * shares).round().long()
    used = draws.any(0).nonzero()[:, 0].tolist()
    fit = {words[column] for column in used if screen.fault(words[column]) is None}
    pools = [{words[column]: int(row[column]) for column in row.nonzero()[:, 0].tolist()} for row in draws]
    return with_fillers(only(pools, fit.__contains__), screen)


def with_fillers(pools: Sequence[Pool], screen: Screen) -> list[Pool]:
    """The pools with the same fillers in each, as often as Zipf's law says. An empty pool stays empty."""
    words = [word for word in COMMON_FILLERS.split() if screen.fault(word) is None]
    shares = F.normalize(1 / (torch.arange(len(words)) + FILLER_RANK_OFFSET), p=1, dim=0)
    draws = POOL_TOTAL * FILLERS_SHARE / (1 - FILLERS_SHARE) * shares
    fillers = dict(zip(words, draws.round().long().tolist(), strict=True))
    return [fillers | pool if pool else pool for pool in pools]


def only(pools: Sequence[Mapping[str, int]], is_kept: Callable[[str], bool]) -> list[Pool]:
    """The pools without some of their words."""
    kept = {word for word in {word for pool in pools for word in pool} if is_kept(word)}
    return [{word: draws for word, draws in pool.items() if word in kept} for pool in pools]
