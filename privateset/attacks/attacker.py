"""The attacker of the one-run audit. It knows every canary, and sees each query and each answer of the door.

It shares no arithmetic with the door, so a fault there cannot blind it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.privacy.query import KeyQuery, Layers, Part, Query, Vectors, unpacked
from privateset.privacy.records import Records
from privateset.privacy.stages import Event

# The attacker weighs overlaps between canaries as if the noise might be this share of what the ledger says.
_SUSPECTED = 0.25
# Stands in for a noise multiplier of zero.
_NO_NOISE = 0.01


def _factors(micro_batches: Sequence[Vectors | Layers], part: Part) -> Iterator[tuple[Tensor, Tensor]]:
    """For each layer, the two dense factors of all the canaries' outer products."""

    def left(layer: Vectors) -> Tensor:
        if layer.left is None:
            return layer.right.new_ones(len(layer.right), 1)
        return layer.left if layer.left.is_floating_point() else F.one_hot(layer.left, part.shape[0])

    for layer in zip(
        *(
            [micro_batch_size] if isinstance(micro_batch_size, Vectors) else micro_batch_size
            for micro_batch_size in micro_batches
        ),
        strict=True,
    ):
        lefts, rights = (
            torch.cat([left(micro_batch_size) for micro_batch_size in layer]),
            torch.cat([micro_batch_size.right for micro_batch_size in layer]),
        )
        yield lefts.float().nan_to_num(0, 0, 0), rights.float().nan_to_num(0, 0, 0)


class Attacker:
    """Each answer is the included canaries' clipped vectors, plus noise: a linear regression on the coins."""

    def __init__(self, canaries: Records, device: torch.device) -> None:
        self._canaries, self._device, count = canaries, device, len(canaries.y)
        self._overlaps = torch.zeros(count, count, dtype=torch.float64)
        self._evidence = torch.zeros(count, dtype=torch.float64)
        self.answers, self._exposed = 0, set[int]()

    def _observe_keys(self, query: KeyQuery, released: Sequence[str]) -> None:
        """A key that only one canary has gives it away."""
        owners = defaultdict(set)
        for index, text in enumerate(self._canaries.texts):
            for key in query.keys(text):
                owners[key].add(index)
        self._exposed |= {index for key in released if len(owners[key]) == 1 for index in owners[key]}

    @torch.no_grad()
    def observe(self, query: Query | KeyQuery, event: Event, answers: Sequence[Tensor]) -> None:
        self.answers += 1
        if isinstance(query, KeyQuery):
            self._observe_keys(query, unpacked(answers[0]))
            return
        count, rate = len(self._evidence), event.sample_rate
        micro_batches = [
            query.vectors(batch)
            for batch, _ in self._canaries.batches(torch.arange(count), query.micro_batch_size, self._device)
        ]
        for place, (part, answer) in enumerate(zip(query.parts, answers, strict=True)):
            overlaps, evidence, rest = (
                torch.zeros_like(self._overlaps),
                torch.zeros_like(self._evidence),
                answer.flatten(),
            )
            for left, right in _factors([micro_batch_size[place] for micro_batch_size in micro_batches], part):
                piece, rest = rest.float().tensor_split([left.shape[1] * right.shape[1]])
                overlaps += ((left @ left.T) * (right @ right.T)).cpu()
                evidence += ((left @ piece.view(left.shape[1], -1)) * right).sum(1).cpu()
            scale = rate * (part.bound / overlaps.diagonal().sqrt()).clamp(max=1)
            share = part.share if event.mechanism == "gaussian" else part.share**2 / 2
            precision = share / (_SUSPECTED * (event.noise_multiplier or _NO_NOISE) * part.bound) ** 2
            self._overlaps += precision * scale[:, None] * overlaps * scale
            self._evidence += precision * scale * evidence

    def right_guesses(self, included: Tensor, guesses: int) -> int:
        """Half the guesses say that the likeliest canaries are in, and half that the least likely are out.

        Canaries that gave themselves away take the place of the latter.
        """
        # A fair coin has a mean of 1/2 and a precision of 4.
        prior = 4 * torch.eye(len(included), dtype=torch.float64)
        scores = torch.linalg.solve(self._overlaps + prior, self._evidence - self._overlaps.sum(1) / 2)
        scores[list(self._exposed)] = torch.inf
        order, inside = scores.argsort(), min(guesses, max(guesses // 2, len(self._exposed)))
        return int(included[order[-inside:]].sum() + (~included[order[: guesses - inside]]).sum())
