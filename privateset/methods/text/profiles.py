"""What the keywords method knows of each class: how much it uses each term, and its mean features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.terms import is_phrase, terms_in
from privateset.privacy.query import Batch, Part, Query, Vectors

# In deviations of the noise. A count under the first is taken as none. A class with none over the second has no word.
FAINT, SURE = 2.0, 3.5


def bags(texts: Sequence[str], places: Mapping[str, int]) -> Tensor:
    """Which terms each text has, as a row of length 1. There is always a column."""
    rows = torch.zeros(len(texts), max(1, len(places)))
    found = [(row, places[term]) for row, text in enumerate(texts) for term in terms_in(text, places)]
    rows[tuple(torch.tensor(found, dtype=torch.int64).view(-1, 2).T)] = 1
    return F.normalize(rows)


def _by_class(batch: Batch, rows: Tensor) -> list[Vectors]:
    """With this weight nearly every person is clipped, and so uses the whole bound."""
    return [Vectors(batch.y, rows.to(batch.x.device) * batch.unit_size[:, None] ** -0.5)]


def counts_query(terms: Sequence[str], classes: int) -> Query:
    """The terms are public by now, so this needs no threshold."""
    places = {term: place for place, term in enumerate(terms)}
    return Query((Part((classes, max(1, len(terms))), 1.0),), lambda batch: _by_class(batch, bags(batch.texts, places)))


def means_query(width: int, classes: int) -> Query:
    return Query((Part((classes, width), 1.0),), lambda batch: _by_class(batch, batch.x), micro_batch_size=1024)


@dataclass(frozen=True)
class Profiles:
    """Noised sums by class: `counts` of the `terms`, whose noise has the `deviation`, and `features`.

    A phrase only says which words belong together. Its counts are noise alone.
    """

    terms: Sequence[str]
    counts: Tensor
    deviation: Tensor
    features: Tensor

    @property
    def arrays(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if name != "terms"}

    def check(self, classes: int, width: int) -> None:
        shapes = tuple(value.shape for value in self.arrays.values())
        if shapes != ((classes, len(self.terms)), (), (classes, width)):
            raise ValueError("an array has another shape")

    def only(self, kept: Sequence[bool]) -> "Profiles":
        terms = [term for term, keep in zip(self.terms, kept, strict=True) if keep]
        return Profiles(terms, self.counts[:, torch.tensor(kept, dtype=torch.bool)], self.deviation, self.features)

    @property
    def wordless(self) -> list[int]:
        return (self.counts[:, self._are_words] <= SURE * self.deviation).all(1).nonzero()[:, 0].tolist()

    @property
    def _are_words(self) -> Tensor:
        return torch.tensor([not is_phrase(term) for term in self.terms], dtype=torch.bool)

    def shares(self) -> Tensor:
        """Each class's share of each word, once the noise is taken out.

        Noise passes a level more often among many classes, so that level is raised where most cells are empty.
        """
        if not self.terms:
            return self.counts
        scores = self.counts * self._are_words / self.deviation.clamp(min=1e-6)
        below, above = (scores < -FAINT).sum(), (scores > FAINT).sum().clamp(min=1)
        level = FAINT + 2 * (below / above).clamp(max=0.75)
        kept = (scores > level) | ((scores == scores.amax(0)) & (scores > 1)) | (scores == scores.amax(1, keepdim=True))
        return F.normalize(self.counts.clamp(min=1e-6) * kept * self._are_words, p=1)
