"""Running an autoregressive transformers network on a batch of token ids, in one pass or a token at a time."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.pretrained import PAD, library, quietly


@dataclass(frozen=True)
class LeftPadded:
    """Rows of tokens that are padded at the start, so that they end together.

    Attributes:
        ids: The tokens (N, L) that the network is to read.
        mask: 1 for a token and 0 for padding. It also covers any earlier tokens, which are in a cache.
    """

    ids: Tensor
    mask: Tensor

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], device: torch.device) -> "LeftPadded":
        longest = max(len(row) for row in rows)
        ids = torch.tensor([[PAD] * (longest - len(row)) + list(row) for row in rows], device=device)
        return cls(ids.clamp(min=0), (ids != PAD).long())

    def positions(self) -> Tensor:
        """Return each token's position (N, L) in its own row, which padding does not change."""
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)
        return positions[:, -self.ids.shape[1] :]


class CausalNetwork:
    """Calls a transformers network, whose class and cache have no useful common type, and hides how versions differ."""

    def __init__(self, network: Any) -> None:
        self._network = network
        # The keyword was renamed during transformers 5.
        if "cache" in inspect.signature(network.forward).parameters:
            self._cache_keyword = "cache"
        else:
            self._cache_keyword = "past_key_values"

    def _forward(self, batch: LeftPadded, count: int, caching: Mapping[str, object]) -> Any:
        with quietly(library("transformers")):
            return self._network(
                input_ids=batch.ids,
                attention_mask=batch.mask,
                position_ids=batch.positions(),
                logits_to_keep=count,
                **caching,
            )

    def last_logits(self, batch: LeftPadded, count: int) -> Tensor:
        """Return the logits (N, count, vocabulary) that follow each of the batch's last `count` tokens."""
        return self._forward(batch, count, {"use_cache": False}).logits

    def next_logits(self, batch: LeftPadded, cache: Any) -> tuple[Tensor, Any]:
        """Read `batch` after what `cache` holds, if anything. Return the next logits (N, vocabulary) and the cache."""
        output = self._forward(batch, 1, {"use_cache": True, self._cache_keyword: cache})
        if cache is None:  # A cache that was passed in has been updated in place.
            cache = getattr(output, self._cache_keyword, None) or output.past_key_values
        return output.logits[:, -1], cache


class Continuation:
    """A batch of prompts that are being continued, with the network's cache of all that it has read of them.

    Attributes:
        logits: The logits (N, vocabulary) of each row's next token.
    """

    def __init__(
        self, network: CausalNetwork, prompts: Sequence[Sequence[int]], shared_tokens: int, device: torch.device
    ) -> None:
        """Read the prompts. Their first `shared_tokens` tokens must be the same, and are read only once."""
        self._network = network
        cache = None
        if shared_tokens:
            _, cache = network.next_logits(LeftPadded.of([prompts[0][:shared_tokens]], device), None)
            cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=device))
        rest = LeftPadded.of([prompt[shared_tokens:] for prompt in prompts], device)
        self._mask = F.pad(rest.mask, (shared_tokens, 0), value=1)
        self.logits, self._cache = network.next_logits(LeftPadded(rest.ids, self._mask), cache)

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows alone, in this order. A row may be repeated. Any change copies the whole cache."""
        if list(rows) == list(range(len(self._mask))):
            return
        indices = torch.tensor(rows, device=self._mask.device)
        self._cache.reorder_cache(indices)
        self._mask = self._mask[indices]
        self.logits = self.logits[indices]

    def append(self, tokens: Tensor) -> None:
        """Read one more token (N, 1) of each row."""
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self.logits, self._cache = self._network.next_logits(LeftPadded(tokens, self._mask), self._cache)
