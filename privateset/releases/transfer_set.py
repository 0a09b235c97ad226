"""What is asked of a transfer set, and what is made, for images and for text alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

MAX_TRANSFER_SAMPLES = 50_000


@dataclass(frozen=True)
class TransferRequest:
    """`samples` is None for the default. `block` and `allow` are the lines of those files, and are for text alone."""

    samples: int | None = None
    seed: int = 0
    progress: bool = False
    block: Sequence[str] = ()
    allow: Sequence[str] = ()


@dataclass(frozen=True)
class TransferSet:
    """Images (N, C, H, W) or texts, with the teacher's `logits` (N, classes).

    `settings` are JSON values that say how it was made, for `recipe.json`.
    """

    logits: Tensor
    x: Tensor | None = None
    texts: Sequence[str] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
