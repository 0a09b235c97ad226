"""What is measured of each class: how much it uses each term, and its mean features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import READ_CHARACTERS, is_phrase, terms_in
from privateset.methods.text.vocabulary import rarities
from privateset.models.label_tasks import is_multi_label
from privateset.privacy.query import Batch, Part, Query, Vectors

# In deviations of the noise.
FAINT_COUNT = 2.0  # A count under this is taken as none.
SURE_COUNT = 3.5  # A class with no count over this has no word of its own.
FEATURES_MICRO_BATCH_SIZE = 1024
EVEN_COUNT = 100_000  # If the shares are hidden, each class's counts add up to this.

# On average, noise alone makes at most this many public words pass for terms.
FALSE_TERMS = 0.1
# Noise is allowed to do so more often for a common word: in proportion to one over its rank plus this.
FALSE_TERM_RANK_OFFSET = 300

# The overlap of the classes' words where those differ much, as subjects do, and where they are alike, as opinions are.
DISTINCT_OVERLAP = 0.25
ALIKE_OVERLAP = 0.65
PURITY_POWER = 0.3  # The power by which a word counts more for a class that has more of its uses.


def bags_of_terms(texts: Sequence[str], column_of_term: Mapping[str, int]) -> Tensor:
    """Which terms each text has, as a row of length 1. There is always at least one column."""
    rows = []
    columns = []
    for row, text in enumerate(texts):
        for term in terms_in(text, column_of_term):
            rows.append(row)
            columns.append(column_of_term[term])
    bags = torch.zeros(len(texts), max(1, len(column_of_term)))
    bags[torch.tensor(rows, dtype=torch.int64), torch.tensor(columns, dtype=torch.int64)] = 1
    return F.normalize(bags)


def _by_class(batch: Batch, rows: Tensor) -> list[Vectors]:
    """A person's n records are scaled by 1/√n. Nearly every person is then clipped, and so uses the whole bound."""
    classes = batch.y.float() if is_multi_label(batch.y) else batch.y
    return [Vectors(classes, rows.to(batch.x.device) * batch.unit_size[:, None] ** -0.5)]


def counts_query(public: Sequence[str], terms: Sequence[str], classes: int, screen: Screen) -> Query:
    """Each class's sum of `bags_of_terms` over the `public` words and then the `terms`, weighted by their rarity.

    The terms are public by now too, so this needs no threshold.
    """
    column_of_word = {word: column for column, word in enumerate([*public, *terms])}
    columns = max(1, len(public) + len(terms))
    weights = rarities(len(public), columns - len(public))

    def vectors(batch: Batch) -> list[Vectors]:
        texts = [screen.without_names(text[:READ_CHARACTERS]) for text in batch.texts]
        return _by_class(batch, F.normalize(bags_of_terms(texts, column_of_word) * weights))

    return Query((Part((classes, columns), bound=1.0),), vectors)


def stand_out(scores: Tensor) -> Tensor:
    """Which public words the records use, from their counts (classes, words) in deviations of the noise.

    A word may stand out in one class or in all together. The levels are a weighted Bonferroni correction.
    """
    classes, words = scores.shape
    allowances = 1 / (torch.arange(words, dtype=torch.float64) + FALSE_TERM_RANK_OFFSET)
    allowances *= FALSE_TERMS / 2 / allowances.sum().clamp(min=1)
    in_one_class = scores.amax(0) > -torch.special.ndtri(allowances / classes)
    in_all_classes = scores.sum(0) / classes**0.5 > -torch.special.ndtri(allowances)
    return in_one_class | in_all_classes


def features_query(width: int, classes: int) -> Query:
    """Each class's sum of the encoder's features."""
    part = Part((classes, width), bound=1.0)
    return Query((part,), lambda batch: _by_class(batch, batch.x), micro_batch_size=FEATURES_MICRO_BATCH_SIZE)


@dataclass(frozen=True)
class Profiles:
    """The noised sums that a release keeps.

    Attributes:
        counts: (classes, terms). A phrase only says which words belong together, so its counts are noise alone.
        deviation: That of the noise in `counts`.
        features: (classes, width), in the direction of each class's mean in the first encoder.
    """

    terms: Sequence[str]
    counts: Tensor
    deviation: Tensor
    features: Tensor

    @property
    def arrays(self) -> dict[str, Tensor]:
        return {"counts": self.counts, "deviation": self.deviation, "features": self.features}

    def check(self, classes: int, width: int) -> None:
        """Raise a `ValueError` unless the arrays are for so many classes, and for features of this width."""
        shapes = (self.counts.shape, self.deviation.shape, self.features.shape)
        if shapes != ((classes, len(self.terms)), (), (classes, width)):
            raise ValueError("an array has another shape")

    def only(self, is_kept: Callable[[str], bool]) -> "Profiles":
        """The profiles without some of the terms, and with the others in alphabetical order."""
        columns = [column for column, term in enumerate(self.terms) if is_kept(term)]
        columns.sort(key=self.terms.__getitem__)
        terms = [self.terms[column] for column in columns]
        return replace(self, terms=terms, counts=self.counts[:, torch.tensor(columns, dtype=torch.int64)])

    def without_shares(self) -> "Profiles":
        """The profiles of classes of one size, with the noise taken out."""
        return replace(self, counts=EVEN_COUNT * self.word_shares(), deviation=torch.ones(()))

    def _is_word(self) -> Tensor:
        return torch.tensor([not is_phrase(term) for term in self.terms], dtype=torch.bool)

    def wordless_classes(self) -> list[int]:
        """The labels of the classes in which no word stands out from the noise."""
        is_unsure = self.counts[:, self._is_word()] <= SURE_COUNT * self.deviation
        return is_unsure.all(1).nonzero()[:, 0].tolist()

    def faint_classes(self) -> list[int]:
        """The labels of the classes in which most of the `word_shares` go to words that may be noise."""
        is_sure = self.counts > SURE_COUNT * self.deviation
        return ((self.word_shares() * is_sure).sum(1) < 0.5).nonzero()[:, 0].tolist()

    def word_shares(self) -> Tensor:
        """(classes, terms): each word's share of each class's words, once the noise is taken out.

        Noise passes a level more often among many classes, so the level is raised where most cells are empty.
        """
        if not self.terms:
            return self.counts
        is_word = self._is_word()
        scores = self.counts * is_word / self.deviation.clamp(min=1e-6)
        # Noise is as often low as high, so the low scores say what share of the high ones are noise.
        noise_share = (scores < -FAINT_COUNT).sum() / (scores > FAINT_COUNT).sum().clamp(min=1)
        level = FAINT_COUNT + 2 * noise_share.clamp(max=0.75)

        is_best_class_of_word = (scores == scores.amax(0)) & (scores > 1)
        is_best_word_of_class = scores == scores.amax(1, keepdim=True)
        is_kept = (scores > level) | is_best_class_of_word | is_best_word_of_class
        return F.normalize(self.counts.clamp(min=1e-6) * is_kept * is_word, p=1)


def _mean_of_other_classes(shares: Tensor) -> Tensor:
    return (shares.sum(0) - shares) / max(1, len(shares) - 1)


def alikeness(shares: Tensor) -> float:
    """From 0, where each class has words of its own, to 1, where all the classes say much the same."""
    overlap = torch.minimum(shares, _mean_of_other_classes(shares)).sum(1).mean()
    return float(((overlap - DISTINCT_OVERLAP) / (ALIKE_OVERLAP - DISTINCT_OVERLAP)).clamp(0, 1))


def contrasted(shares: Tensor) -> Tensor:
    """The word shares with less of what every class says, which would crowd out the words that tell them apart."""
    distinctive = (shares - alikeness(shares) * _mean_of_other_classes(shares)).relu() + 1e-4 * shares
    purity = F.normalize(shares, p=1, dim=0)
    return F.normalize(distinctive * purity**PURITY_POWER, p=1)
