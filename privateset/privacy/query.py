"""What a query is: a function from each record to vectors, with the bounds that the door will enforce on them."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, repr=False)
class Batch:
    """Records as a query sees them: pixels on 0..1 or converted text, labels, and the size of each one's unit."""

    x: Tensor
    y: Tensor
    unit_size: Tensor
    texts: Sequence[str] = ()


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
    """`vectors` gives one `Vectors` or `Layers` a part, for at most `micro_batch_size` records at a time.

    A record's vectors must depend on that record, its unit's size and public values alone. `vectors` must keep nothing,
    change no state and draw no randomness. It need not clip: the door does.
    """

    parts: tuple[Part, ...]
    vectors: Callable[[Batch], Sequence[Vectors | Layers]]
    mechanism: str = "gaussian"
    micro_batch_size: int = 256

    def __post_init__(self) -> None:
        if not all(0 < part.bound < torch.inf and part.share > 0 for part in self.parts):
            raise ValueError("a part needs a positive, finite bound and a positive share")
        if sum(part.share for part in self.parts) > 1:
            raise ValueError("the parts' shares add up to more than one event")


@dataclass(frozen=True)
class KeyQuery:
    """A histogram over keys that no public list holds. `keys` gives those of one text, from it and public values alone.

    The door gives each unit's keys equal weights of length 1 together, and releases those that pass the event's
    threshold. The answer is the keys, as `packed` does it, and their noised weights.
    """

    keys: Callable[[str], Iterable[str]]
    mechanism = "gaussian"


def packed(value: Any) -> Tensor:
    """Plain data as the bytes of its JSON, since answers and checkpoints are tensors."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpacked(content: Tensor) -> Any:
    return json.loads(content.cpu().numpy().tobytes())
