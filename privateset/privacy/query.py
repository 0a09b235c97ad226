"""What a query is: a function from each record to vectors, with the bounds that the door will enforce on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, repr=False)
class Batch:
    """Records as a query sees them: pixels on 0..1 or converted text, labels, and the size of each one's unit."""

    x: Tensor
    y: Tensor
    unit_size: Tensor


@dataclass(frozen=True)
class Part:
    """One released sum: its shape, the bound on a unit's vector, and its share of the event.

    A part gets the event's multiplier over √share (Gaussian) or over share (Laplace). Shares add up to at most 1, so
    the parts together cost one event.
    """

    shape: tuple[int, int]
    bound: float
    share: float = 1.0


@dataclass(frozen=True, repr=False)
class Vectors:
    """Each record's vector, as the outer product of a row of `left` and a row of `right`, which is never formed.

    `left` is (N, rows), or (N) integers that stand for one-hot rows, or None for one row. `right` is (N, columns).
    """

    left: Tensor | None
    right: Tensor


# A network's layers, laid end to end in a part of one row and clipped together. None may be one-hot.
Layers = Sequence[Vectors]


@dataclass(frozen=True)
class Query:
    """`vectors` gives one `Vectors` or `Layers` a part, for at most `tile` records at a time.

    A record's vectors must depend on that record, its unit's size and public values alone. `vectors` must keep nothing,
    change no state and draw no randomness. It need not clip: the door does.
    """

    parts: tuple[Part, ...]
    vectors: Callable[[Batch], Sequence[Vectors | Layers]]
    mechanism: str = "gaussian"
    tile: int = 256

    def __post_init__(self) -> None:
        if not all(0 < part.bound < torch.inf and part.share > 0 for part in self.parts):
            raise ValueError("a part needs a positive, finite bound and a positive share")
        if sum(part.share for part in self.parts) > 1:
            raise ValueError("the parts' shares add up to more than one event")
