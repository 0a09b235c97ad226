"""What a query is: a function from each record to vectors, with the bounds that `PrivateData` enforces on them."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, repr=False)
class Batch:
    """N records, as a query sees them. They are private, so a batch has no `repr` that a log could show.

    Attributes:
        x: Pixels on 0..1 (N, C, H, W), or the rows that an encoder made of the records.
        y: Class numbers (N), or multi-hot rows (N, classes).
        unit_size: The number of records in each record's unit (N).
        texts: Each record's text, if the records are texts.
    """

    x: Tensor
    y: Tensor
    unit_size: Tensor
    texts: Sequence[str] = ()


@dataclass(frozen=True)
class Part:
    """One of the sums that a query releases. Its fields are assumed public.

    Attributes:
        shape: The rows and columns of the sum.
        bound: The most that one unit may add: an L2 norm for Gaussian noise, and an L1 norm for Laplace noise.
        share: The part's share of the event. Its noise multiplier is the event's over √share (Gaussian) or over share
            (Laplace). A query's shares add up to at most 1, so its parts together cost one event.
    """

    shape: tuple[int, int]
    bound: float
    share: float = 1.0


@dataclass(frozen=True, repr=False)
class Vectors:
    """Each of N records' vectors, as the outer product of a row of `left` and a row of `right`, which is never formed.

    Attributes:
        left: Floats (N, rows), or integers (N) that stand for one-hot rows, or None if the vectors have one row.
        right: Floats (N, columns).
    """

    left: Tensor | None
    right: Tensor


# A network's layers, which are laid end to end in a part of one row and clipped together. None may be one-hot.
Layers = Sequence[Vectors]


@dataclass(frozen=True)
class Query:
    """A request for noised sums over the units.

    The guarantee needs two things of `vectors` that `PrivateData` cannot enforce. A record's vectors must depend on
    that record, its unit's size and public values alone. And the function must keep nothing, change no state and draw
    no randomness. It need not clip, because `PrivateData` does.

    Attributes:
        parts: The sums to release.
        vectors: Gives one `Vectors` or `Layers` for each part, from a batch of records.
        mechanism: The noise, "gaussian" or "laplace". It must be that of the planned event.
        micro_batch_size: The most records that `vectors` is given at once.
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
    """A request for a histogram over keys that no public list holds, such as the words of the records.

    `PrivateData` gives each unit's keys equal weights, whose L2 norm is at most 1, and releases the keys whose noised
    weight passes the event's threshold. The answer is two tensors: those keys, `packed`, and their noised weights.

    Attributes:
        keys: Gives the keys of one text, from that text and public values alone.
    """

    keys: Callable[[str], Iterable[str]]
    mechanism = "gaussian"


def packed(value: object) -> Tensor:
    """Plain data as the bytes of its JSON, since answers and checkpoints are made of tensors."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpacked(content: Tensor) -> Any:
    """The data that was `packed`. Only the caller knows its type."""
    return json.loads(content.cpu().numpy().tobytes())
