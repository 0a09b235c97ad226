"""Sums in which no unit counts for more than the bound. All arithmetic here is float64."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from privateset.privacy.query import Layers, Part, Vectors
from privateset.system.devices import send

# Units are clipped to this fraction of the bound, which leaves room for round-off.
MARGIN = 1 - 1e-4
_BLOCK = 64


class _Terms:
    """Records' vectors with the non-finite ones replaced by zero, so that they cannot spoil other units."""

    def __init__(self, vectors: Vectors, order: int) -> None:
        left, right = vectors.left, vectors.right.detach().double()
        norms = torch.linalg.vector_norm(right, order, dim=1)
        self.dense = left is not None and left.is_floating_point()
        if left is not None and self.dense:
            left = left.detach().double()
            norms = norms * torch.linalg.vector_norm(left, order, dim=1)
        self.finite = norms.isfinite()
        if not (norms.is_cpu and self.finite.all()):  # Asking would make a GPU wait.
            left = left.where(self.finite[:, None], 0) if left is not None and self.dense else left
            right, norms = right.where(self.finite[:, None], 0), norms.where(self.finite, 0)
        self.left, self.right, self.norms = left, right, norms

    @property
    def size(self) -> int:
        """Of a layer."""
        return self.right.shape[1] * (1 if self.left is None else self.left.shape[1])

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        if self.left is None:
            total.view(-1).addmv_(self.right.T, weights)
        elif self.dense:
            total.view(self.left.shape[1], -1).addmm_((self.left * weights[:, None]).T, self.right)
        else:
            total.index_add_(0, self.left, self.right * weights[:, None])

    def unit_products(self, units: list[int], owner: Tensor) -> Tensor:
        """Each record's inner product with its unit's sum, Σⱼ (lᵢ·lⱼ)(rᵢ·rⱼ). `units` lists `owner`, which is sorted.

        A block of records meets only its own units' records, so the work does not grow with the square of the batch.
        """
        left, products = self.left, []
        for start in range(0, len(units), _BLOCK):
            rows = slice(start, start + _BLOCK)
            near = slice(bisect_left(units, units[start]), bisect_right(units, units[rows][-1]))
            pairs = self.right[rows] @ self.right[near].T
            if left is not None:
                pairs *= left[rows] @ left[near].T if self.dense else left[rows, None] == left[near]
            products.append(pairs.where(owner[rows, None] == owner[near], 0).sum(1))
        return torch.cat(products)


class _Rows:
    """Each record's whole vector for one part, in one term or several layers."""

    def __init__(self, vectors: Vectors | Layers, order: int) -> None:
        self.terms = [_Terms(layer, order) for layer in ([vectors] if isinstance(vectors, Vectors) else vectors)]
        self.norms, self.finite = self.terms[0].norms, self.terms[0].finite
        if len(self.terms) > 1:
            self.norms = torch.linalg.vector_norm(torch.stack([term.norms for term in self.terms]), order, dim=0)
            self.finite = torch.stack([term.finite for term in self.terms]).all(0)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        places = [total] if len(self.terms) == 1 else total.view(-1).split([term.size for term in self.terms])
        for term, place in zip(self.terms, places, strict=True):
            term.add_to(place, weights)


def _factor(norms: Tensor, bound: float) -> Tensor:
    return (MARGIN * bound / norms).clamp(max=1)


class ClippedSum:
    """A running sum over units, for one part of a query. A unit whose vector is not finite adds zero."""

    def __init__(self, part: Part, mechanism: str, device: torch.device) -> None:
        self._bound, self._order = part.bound, 2 if mechanism == "gaussian" else 1
        self.total = torch.zeros(part.shape, dtype=torch.float64, device=device)
        self._open_unit: Tensor | None = None

    def add_units(self, vectors: Vectors | Layers, position: Tensor, units: int) -> None:
        """Add `units` whole units. `position`, on the CPU, gives each record's unit, from 0 and in order."""
        rows = _Rows(vectors, self._order)
        if units == len(position):
            rows.add_to(self.total, _factor(rows.norms, self._bound).where(rows.finite, 0))
            return
        owner = send(position, self.total.device)

        def by_unit(values: Tensor) -> Tensor:
            return rows.norms.new_zeros(units).index_add_(0, owner, values.double())

        # The triangle inequality, which is exact in L1 for vectors with no negative entry.
        norms = by_unit(rows.norms)
        if self._order == 2:
            listed = position.tolist()
            squares = by_unit(torch.stack([term.unit_products(listed, owner) for term in rows.terms]).sum(0))
            # Large vectors that nearly cancel leave round-off in `squares`; the second term exceeds it.
            norms = (squares.clamp(min=0) + 1e-9 * norms.square()).sqrt()
        sound = (by_unit(~rows.finite) == 0) & norms.isfinite()
        rows.add_to(self.total, _factor(norms, self._bound).where(sound, 0)[owner])

    def add_piece(self, vectors: Vectors | Layers) -> None:
        """Set aside some records of a unit that is too large for one batch. `close_unit` follows its last piece."""
        rows = _Rows(vectors, self._order)
        if self._open_unit is None:
            self._open_unit = torch.zeros_like(self.total)
        rows.add_to(self._open_unit, torch.ones_like(rows.norms))
        self._open_unit.masked_fill_(~rows.finite.all(), torch.nan)

    def close_unit(self) -> None:
        """Clip and add the unit whose pieces were set aside, if there is one."""
        vector, self._open_unit = self._open_unit, None
        if vector is not None:
            norm = torch.linalg.vector_norm(vector, self._order)
            self.total += (vector * _factor(norm, self._bound)).where(norm.isfinite(), 0)


def key_weights(units: Iterable[Iterable[str]], most: int) -> Counter[str]:
    """Each unit's `most` commonest keys, or of equally common ones its first, with equal weights of length 1."""
    weights: Any = Counter()
    for keys in units:
        for key, _ in (kept := Counter(keys).most_common(most)):
            weights[key] += MARGIN / len(kept) ** 0.5
    return weights
