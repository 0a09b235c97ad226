"""From learnt token embeddings to words. This is post-processing, and reads no record."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.screen import TERMS_OF_WORK, Screen
from privateset.models.encoders.text import TextEncoder
from privateset.models.probe import Probe
from privateset.models.textcnn import Standardised

SHORTLIST = 16  # How many words are tried in the encoder for each place in a text.
COMMON_DISCOUNT = 0.5  # What all the samples have in common counts this much less, as it tells no classes apart.
# Words miss their goal by a good deal. With the classes' goals this much further apart, the miss matters less.
GOAL_STRETCH = 2.0
TERM_PREFERENCE = 1.0  # What a word gains for being from the records, in deviations of the shortlist's fit.
MAX_TOKENS_PER_WORD = 4
SAMPLES_AT_ONCE = 512  # In the search for the nearest words.

COMMONEST_WORDS = 7000  # The public words come from the start of the vocabulary, which has the commonest first.
DELICATE_SHARE = 0.4  # This share of those is left out, for being nearest to one of the following.
_DELICATE_WORDS = """
    religion muslim christian jewish hindu church god priest gay lesbian sexual naked pregnant lover disease cancer
    illness patient surgery therapy injury disabled blind insane suicide death funeral murder kill rape abuse slave
    terrorist bomb gun prison crime drugs drunk racist ethnic black immigrant refugee nazi communist democrat republican
    divorce poverty stupid ugly fat hell breast john mary smith maria ali david sarah jones lee williams london germany
    china african texas indian russian israel iraq mexican
"""


def ordinary_words(encoder: TextEncoder, screen: Screen) -> list[str]:
    """The encoder's commonest whole words, less those nearest to a name or to a subject that a reader would mind."""
    ids, words = encoder.words
    features = encoder.of_tokens(ids[:COMMONEST_WORDS, None], quick=True)
    centre = features.mean(0)
    delicate = F.normalize(encoder.features(_DELICATE_WORDS.split()) - centre)
    nearness = (F.normalize(features - centre) @ delicate.T).amax(1)
    is_far = (nearness < nearness.quantile(1 - DELICATE_SHARE)).tolist()
    far_words = [word for word, far in zip(words[:COMMONEST_WORDS], is_far, strict=True) if far]
    return [word for word in far_words if word.islower() and word not in TERMS_OF_WORK and screen.fault(word) is None]


def _spelt(vocabulary: Sequence[str], choices: Tensor) -> list[str]:
    """The texts whose words have these indices (texts, words) in the vocabulary."""
    return [" ".join(vocabulary[word] for word in row) for row in choices.tolist()]


@torch.no_grad()
def nearest_words(encoder: TextEncoder, samples: Tensor, vocabulary: Sequence[str]) -> list[str]:
    """Each token's nearest word in the `vocabulary` by angle, with no word twice in a text.

    The samples' mean token is taken out first, or most tokens would be decoded to "the" and "of".
    """
    ids, words = encoder.words
    id_of_word = dict(zip(words, ids.tolist(), strict=True))
    directions = F.normalize(Standardised(encoder.table).table[[id_of_word[word] for word in vocabulary]])

    choices = torch.zeros(len(samples), 0, dtype=torch.int64, device=directions.device)
    for tokens in (samples - samples.mean((0, 1))).unbind(1):
        nearest = []
        for some_tokens, used in zip(tokens.split(SAMPLES_AT_ONCE), choices.split(SAMPLES_AT_ONCE), strict=True):
            nearest.append((some_tokens @ directions.T).scatter(1, used, -torch.inf).argmax(1))
        choices = torch.cat([choices, torch.cat(nearest)[:, None]], dim=1)
    return _spelt(vocabulary, choices)


class GreedyDecoder:
    """Builds texts whose features stand in for the samples', a word at a time and for all the classes at once.

    A class's goal lies from the samples' mean along that class's weights in their probe. The plain mean of its samples
    would lose what the probe learns from the spread within classes. A class's texts are written in
    turn, each so that the sum of their features points at the goal. A later one thus makes up for the earlier ones.

    The vocabulary is the `terms` that were found in the records, and then the `public_words`.
    """

    @torch.no_grad()
    def __init__(
        self, encoder: TextEncoder, samples: Tensor, classes: int, terms: Sequence[str], public_words: Sequence[str]
    ) -> None:
        self._encoder = encoder
        self._classes = classes
        self._spc = len(samples) // classes
        self._length = samples.shape[1]
        self._term_count = len(terms)
        self._vocabulary = list(dict.fromkeys([*terms, *public_words]))
        word_features = self._features(self._vocabulary, MAX_TOKENS_PER_WORD)
        self._word_features = word_features - word_features.mean(0)

        features = encoder.of_embeddings(samples)
        probe = Probe.fitted(features, torch.arange(classes).repeat_interleave(self._spc), classes)
        distances = (features.view(classes, self._spc, -1).mean(1) - probe.centre).norm(dim=1, keepdim=True)
        self._common = COMMON_DISCOUNT * probe.centre
        offsets = GOAL_STRETCH * distances * F.normalize(probe.head[:-1].T)
        self._goals = F.normalize(probe.centre - self._common + offsets)

    def _features(self, texts: Sequence[str], max_tokens: int) -> Tensor:
        return self._encoder.of_tokens(self._encoder.tokens(texts, max_tokens), quick=True)

    @torch.no_grad()
    def decode(self, on_word: Callable[[], object]) -> list[str]:
        """The texts, class by class. `on_word` is called each time that every class has gained a word."""
        earlier_sums = torch.zeros(self._classes, self._encoder.width)
        texts = []
        for _ in range(self._spc):
            words = torch.zeros(self._classes, 0, dtype=torch.int64)
            sums = earlier_sums
            for _ in range(self._length):
                words, sums = self._with_best_word(words, self._shortlist(words, sums), earlier_sums)
                on_word()
            texts.append(words)
            earlier_sums = sums
        return _spelt(self._vocabulary, torch.stack(texts, dim=1).flatten(0, 1))

    def _shortlist(self, words: Tensor, sums: Tensor) -> Tensor:
        """Each class's unused words that on their own lean towards what `sums` lacks. Half are terms, if possible."""
        reached = F.normalize(sums)
        lacking = self._goals - (self._goals * reached).sum(1, keepdim=True) * reached
        lean = (lacking @ self._word_features.T).scatter(1, words, -torch.inf)
        term_places = max(0, min(SHORTLIST // 2, self._term_count - words.shape[1]))
        terms = lean[:, : self._term_count].topk(term_places).indices
        others = lean.scatter(1, terms, -torch.inf).topk(SHORTLIST - term_places).indices
        return torch.cat([terms, others], dim=1)

    def _with_best_word(self, words: Tensor, shortlist: Tensor, earlier_sums: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's text with one more word, and the sum of its features with those of the earlier texts."""
        trials = torch.cat([words[:, None].expand(-1, SHORTLIST, -1), shortlist[..., None]], dim=2)
        features = self._features(_spelt(self._vocabulary, trials.flatten(0, 1)), MAX_TOKENS_PER_WORD * self._length)
        sums = earlier_sums[:, None] + features.view(self._classes, SHORTLIST, -1) - self._common
        fit = F.cosine_similarity(sums, self._goals[:, None], dim=2)
        bonus = TERM_PREFERENCE * fit.std(1, keepdim=True) * (shortlist < self._term_count)
        best = (fit + bonus).argmax(1)
        every_class = torch.arange(self._classes)
        return trials[every_class, best], sums[every_class, best]
