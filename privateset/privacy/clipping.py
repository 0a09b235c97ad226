"""Sums in which no unit counts for more than the bound. All the arithmetic here is float64.

A unit's vector is the sum of its records' vectors, and it is clipped once, as a whole. The norm is L2 for Gaussian
noise and L1 for Laplace noise. The sums are exact, and so are private until `noise.add_noise` has been applied.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from privateset.privacy.query import Layers, Part, Vectors
from privateset.system.devices import send

# Units are clipped to this fraction of the bound, which leaves room for round-off.
MARGIN = 1 - 1e-4
# Large vectors that nearly cancel leave round-off in the squared norm of their sum. It is under this fraction of the
# square of the sum of their norms.
_CANCELLATION_ALLOWANCE = 1e-9
# The inner products between records are taken for this many records at a time.
_BLOCK = 64


class _OuterProducts:
    """The `Vectors` of N records, with those that are not finite replaced by zero, so that they spoil no other unit.

    Attributes:
        norms: Each vector's norm (N), which is 0 if the vector was not finite.
        is_finite: Whether each vector was finite (N).
    """

    def __init__(self, vectors: Vectors, norm_order: int) -> None:
        self._left = vectors.left
        self._right = vectors.right.detach().double()
        # The norm of an outer product is the product of its factors' norms. That of a one-hot row is 1.
        self.norms = torch.linalg.vector_norm(self._right, norm_order, dim=1)
        if self._left is not None and self._left.is_floating_point():
            self._left = self._left.detach().double()
            self.norms = self.norms * torch.linalg.vector_norm(self._left, norm_order, dim=1)

        self.is_finite = self.norms.isfinite()
        if not self.norms.is_cpu or not self.is_finite.all():  # Asking a GPU whether all are finite would make it wait.
            self._zero_non_finite()

    def _zero_non_finite(self) -> None:
        """Replace the values, as multiplying them by 0 would keep a NaN."""
        if self._left is not None and self._left.is_floating_point():
            self._left = self._left.where(self.is_finite[:, None], 0)
        self._right = self._right.where(self.is_finite[:, None], 0)
        self.norms = self.norms.where(self.is_finite, 0)

    @property
    def size(self) -> int:
        """The number of values in one record's vector, unless `left` is one-hot."""
        rows = 1 if self._left is None else self._left.shape[1]
        return rows * self._right.shape[1]

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add each record's vector, times its weight (N), to `total`."""
        if self._left is None:
            total.view(-1).addmv_(self._right.T, weights)
        elif self._left.is_floating_point():
            total.view(self._left.shape[1], -1).addmm_((self._left * weights[:, None]).T, self._right)
        else:
            total.index_add_(0, self._left, self._right * weights[:, None])

    def _inner_products(self, first: slice, second: slice) -> Tensor:
        """The inner product (lᵢ·lⱼ)(rᵢ·rⱼ) of each record i in `first` with each record j in `second`."""
        products = self._right[first] @ self._right[second].T
        if self._left is None:
            return products
        if self._left.is_floating_point():
            products *= self._left[first] @ self._left[second].T
        else:
            products *= self._left[first, None] == self._left[second]
        return products

    def products_with_own_unit(self, owner: Tensor, owner_list: list[int]) -> Tensor:
        """Each record's inner product with the sum of its unit's records (N).

        `owner` gives each record's unit, in sorted order, and `owner_list` is a copy of it on the CPU. A block of
        records meets only its own units' records, so the work does not grow with the square of the batch.
        """
        products = []
        for start in range(0, len(owner_list), _BLOCK):
            block = slice(start, start + _BLOCK)
            first_unit = owner_list[start]
            last_unit = owner_list[block][-1]
            whole_units = slice(bisect_left(owner_list, first_unit), bisect_right(owner_list, last_unit))
            is_same_unit = owner[block, None] == owner[whole_units]
            products.append(self._inner_products(block, whole_units).where(is_same_unit, 0).sum(1))
        return torch.cat(products)


class _RecordVectors:
    """The whole vectors of N records for one part: one outer product each, or several layers laid end to end.

    Attributes:
        norms: Each record's norm (N), over its layers that are finite.
        is_finite: Whether all of each record's layers are finite (N).
    """

    def __init__(self, vectors: Vectors | Layers, norm_order: int) -> None:
        layers = [vectors] if isinstance(vectors, Vectors) else vectors
        self._layers = [_OuterProducts(layer, norm_order) for layer in layers]
        if len(self._layers) == 1:
            self.norms = self._layers[0].norms
            self.is_finite = self._layers[0].is_finite
        else:
            layer_norms = torch.stack([layer.norms for layer in self._layers])
            self.norms = torch.linalg.vector_norm(layer_norms, norm_order, dim=0)
            self.is_finite = torch.stack([layer.is_finite for layer in self._layers]).all(0)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        """Add each record's vector, times its weight (N), to `total`."""
        if len(self._layers) == 1:
            self._layers[0].add_to(total, weights)
            return
        segments = total.view(-1).split([layer.size for layer in self._layers])
        for layer, segment in zip(self._layers, segments, strict=True):
            layer.add_to(segment, weights)

    def products_with_own_unit(self, owner: Tensor, owner_list: list[int]) -> Tensor:
        """Each record's inner product with its unit's vector (N). Over a unit, they add up to its squared L2 norm."""
        return torch.stack([layer.products_with_own_unit(owner, owner_list) for layer in self._layers]).sum(0)


def _factor(norms: Tensor, bound: float) -> Tensor:
    """The factor, at most 1, that brings each vector of these norms within `MARGIN` of the bound."""
    return (MARGIN * bound / norms).clamp(max=1)


class ClippedSum:
    """A running sum over units, for one part of a query.

    Each unit adds a vector whose norm is at most the part's bound. A unit with any value that is not finite adds zero.
    The caller must give each unit once: whole to `add_units`, or in pieces to `add_piece` and then `close_unit`.

    Attributes:
        total: The exact sum so far, in the part's shape.
    """

    def __init__(self, part: Part, mechanism: str, device: torch.device) -> None:
        self.total = torch.zeros(part.shape, dtype=torch.float64, device=device)
        self._bound = part.bound
        self._norm_order = 2 if mechanism == "gaussian" else 1
        # The unclipped sum of the pieces that `add_piece` has been given.
        self._open_unit: Tensor | None = None

    def add_units(self, vectors: Vectors | Layers, positions: Tensor, unit_count: int) -> None:
        """Clip and add whole units. `positions`, on the CPU, gives each record's unit, from 0 and in sorted order."""
        records = _RecordVectors(vectors, self._norm_order)
        if unit_count == len(positions):  # Each unit is one record.
            factors = _factor(records.norms, self._bound).where(records.is_finite, 0)
        else:
            factors = self._factors_by_unit(records, positions, unit_count)
        records.add_to(self.total, factors)

    def _factors_by_unit(self, records: _RecordVectors, positions: Tensor, unit_count: int) -> Tensor:
        """For each record (N), the factor that clips the sum of its unit's records. That sum is never formed."""
        owner = send(positions, self.total.device)

        def sum_by_unit(values: Tensor) -> Tensor:
            return records.norms.new_zeros(unit_count).index_add_(0, owner, values.double())

        # By the triangle inequality this is at least the unit's norm. In L1 it is exact if no entry is negative.
        sum_of_norms = sum_by_unit(records.norms)
        if self._norm_order == 1:
            norms = sum_of_norms
        else:
            squared_norms = sum_by_unit(records.products_with_own_unit(owner, positions.tolist()))
            norms = (squared_norms.clamp(min=0) + _CANCELLATION_ALLOWANCE * sum_of_norms.square()).sqrt()

        is_finite = (sum_by_unit(~records.is_finite) == 0) & norms.isfinite()
        return _factor(norms, self._bound).where(is_finite, 0)[owner]

    def add_piece(self, vectors: Vectors | Layers) -> None:
        """Set aside some records of a unit that is too large for one micro-batch. `total` does not change yet."""
        records = _RecordVectors(vectors, self._norm_order)
        if self._open_unit is None:
            self._open_unit = torch.zeros_like(self.total)
        records.add_to(self._open_unit, torch.ones_like(records.norms))
        # A NaN survives the later pieces, and makes `close_unit` drop the whole unit.
        self._open_unit.masked_fill_(~records.is_finite.all(), torch.nan)

    def close_unit(self) -> None:
        """Clip and add the unit whose pieces were set aside, if there is one."""
        vector = self._open_unit
        if vector is None:
            return
        self._open_unit = None
        norm = torch.linalg.vector_norm(vector, self._norm_order)
        self.total += (vector * _factor(norm, self._bound)).where(norm.isfinite(), 0)


def key_weights(units: Iterable[Iterable[str]], max_keys: int) -> dict[str, float]:
    """The exact histogram of the units' keys, to which each unit adds a vector whose L2 norm is at most 1.

    A unit gives equal weights to its `max_keys` commonest keys. Of keys that are equally common, its first are kept.
    """
    weights: dict[str, float] = defaultdict(float)
    for keys in units:
        kept = Counter(keys).most_common(max_keys)
        for key, _ in kept:
            weights[key] += MARGIN / len(kept) ** 0.5
    return dict(weights)
