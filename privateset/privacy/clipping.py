"""Sums in which no unit counts for more than the bound. All arithmetic here is float64."""

from bisect import bisect_left, bisect_right

import torch
from torch import Tensor

from privateset.privacy.query import Part, Vectors

# Units are clipped to this fraction of the bound, which leaves room for round-off.
MARGIN = 1 - 1e-4
_BLOCK = 64


class _Terms:
    """Records' vectors with the non-finite ones replaced by zero, so that they cannot spoil other units."""

    def __init__(self, vectors: Vectors, order: int) -> None:
        left, right = vectors.left.detach(), vectors.right.detach().double()
        self.one_hot = not left.is_floating_point()
        norms = torch.linalg.vector_norm(right, order, dim=1)
        if not self.one_hot:
            left = left.double()
            norms = norms * torch.linalg.vector_norm(left, order, dim=1)
        self.finite = norms.isfinite()
        if not self.finite.all():
            left = left if self.one_hot else left.where(self.finite[:, None], 0)
            right, norms = right.where(self.finite[:, None], 0), norms.where(self.finite, 0)
        self.left, self.right, self.norms = left, right, norms

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if not self.one_hot:
            total.addmm_((self.left * weights[:, None]).T, self.right)
        else:
            total.index_add_(0, self.left, self.right * weights[:, None])

    def unit_products(self, owner: Tensor) -> Tensor:
        """Each record's inner product with its unit's sum, Σⱼ (lᵢ·lⱼ)(rᵢ·rⱼ). `owner` is sorted.

        A block of records meets only its own units' records, so the work does not grow with the square of the batch.
        """
        units, products = owner.tolist(), []
        for start in range(0, len(units), _BLOCK):
            rows = slice(start, start + _BLOCK)
            near = slice(bisect_left(units, units[start]), bisect_right(units, units[rows][-1]))
            left = self.left[rows, None] == self.left[near] if self.one_hot else self.left[rows] @ self.left[near].T
            pairs = left * (self.right[rows] @ self.right[near].T)
            products.append(pairs.where(owner[rows, None] == owner[near], 0).sum(1))
        return torch.cat(products)


def _factor(norms: Tensor, bound: float) -> Tensor:
    return (MARGIN * bound / norms).clamp(max=1)


class ClippedSum:
    """A running sum over units, for one part of a query. A unit whose vector is not finite adds zero."""

    def __init__(self, part: Part, mechanism: str, device: torch.device) -> None:
        self._bound, self._order = part.bound, 2 if mechanism == "gaussian" else 1
        self.total = torch.zeros(part.shape, dtype=torch.float64, device=device)
        self._open_unit: Tensor | None = None

    def add_units(self, vectors: Vectors, owner: Tensor, units: int) -> None:
        """Add `units` whole units. `owner` gives each record's unit, from 0 and in order."""
        terms = _Terms(vectors, self._order)

        def by_unit(values: Tensor) -> Tensor:
            return terms.norms.new_zeros(units).index_add_(0, owner, values.double())

        # The triangle inequality: exact for one record, and in L1 for vectors with no negative entry.
        norms = by_unit(terms.norms)
        if self._order == 2 and units < len(owner):
            squares = by_unit(terms.unit_products(owner))
            # Large vectors that nearly cancel leave round-off in `squares`; the second term exceeds it.
            norms = (squares.clamp(min=0) + 1e-9 * norms.square()).sqrt()
        sound = (by_unit(~terms.finite) == 0) & norms.isfinite()
        terms.add_to(self.total, _factor(norms, self._bound).where(sound, 0)[owner])

    def add_piece(self, vectors: Vectors) -> None:
        """Set aside some records of a unit that is too large for one batch. `close_unit` follows its last piece."""
        terms = _Terms(vectors, self._order)
        if self._open_unit is None:
            self._open_unit = torch.zeros_like(self.total)
        terms.add_to(self._open_unit, torch.ones_like(terms.norms))
        if not terms.finite.all():
            self._open_unit.fill_(torch.nan)

    def close_unit(self) -> None:
        """Clip and add the unit whose pieces were set aside, if there is one."""
        vector, self._open_unit = self._open_unit, None
        if vector is not None and (norm := torch.linalg.vector_norm(vector, self._order)).isfinite():
            self.total += vector * _factor(norm, self._bound)
