"""The attacker of the one-run audit. It knows every canary, and sees each query and each answer.

It shares no arithmetic with `PrivateData`, so a fault there cannot blind it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.privacy.query import KeyQuery, Layers, Part, Query, Vectors, unpacked
from privateset.privacy.records import Records
from privateset.privacy.stages import Event

# The attacker weighs the overlaps between canaries as if the noise might be only this share of what is claimed.
SUSPECTED_NOISE_SHARE = 0.25
NO_NOISE = 0.01  # Stands in for a noise multiplier of zero.
MIN_VALUES_TO_MEASURE_NOISE = 100  # An answer with fewer values may be small by chance.
COIN_PRECISION = 4  # A fair coin has a mean of 1/2 and a variance of 1/4.


def _dense_left(vectors: Vectors, part: Part) -> Tensor:
    if vectors.left is None:
        return vectors.right.new_ones(len(vectors.right), 1)
    if vectors.left.is_floating_point():
        return vectors.left
    return F.one_hot(vectors.left, part.shape[0])


def _factors(micro_batches: Sequence[Vectors | Layers], part: Part) -> Iterator[tuple[Tensor, Tensor]]:
    """For each layer of one part, the two dense factors of all the canaries' outer products."""
    layers_by_batch = [[vectors] if isinstance(vectors, Vectors) else vectors for vectors in micro_batches]
    for pieces in zip(*layers_by_batch, strict=True):
        left = torch.cat([_dense_left(piece, part) for piece in pieces])
        right = torch.cat([piece.right for piece in pieces])
        yield left.float().nan_to_num(0, 0, 0), right.float().nan_to_num(0, 0, 0)


def _precision(part: Part, event: Event, answer: Tensor, canaries: int) -> float:
    """The inverse variance of the noise that the attacker suspects in each value of a part.

    The noise cannot be larger than the whole answer. So a query that has lost its noise gets the weight that it
    deserves, and is not drowned by the others, which have kept theirs. An answer with fewer values than there are
    `canaries` cannot tell them apart, and without clipping it would drown the rest. All of it counts as noise.
    """
    share = part.share if event.mechanism == "gaussian" else part.share**2 / 2
    least_variance = (SUSPECTED_NOISE_SHARE * NO_NOISE * part.bound) ** 2 / share
    variance = (SUSPECTED_NOISE_SHARE * event.noise_multiplier * part.bound) ** 2 / share
    mean_square = float(answer.double().square().mean())
    if answer.numel() < canaries:
        variance = max(variance, mean_square)
    elif answer.numel() >= MIN_VALUES_TO_MEASURE_NOISE:
        variance = min(variance, mean_square)
    return 1 / max(variance, least_variance)


class Attacker:
    """Each answer is the sum of the included canaries' clipped vectors, plus noise.

    Finding the coins is therefore a linear regression. The attacker keeps its normal equations: the *overlaps* are the
    inner products of the canaries' vectors with each other, and the *evidence* their inner products with the answers.
    """

    def __init__(self, canaries: Records, device: torch.device) -> None:
        count = len(canaries.y)
        self._canaries = canaries
        self._device = device
        self._overlaps = torch.zeros(count, count, dtype=torch.float64)
        self._evidence = torch.zeros(count, dtype=torch.float64)
        self._exposed: set[int] = set()
        self.answers = 0

    @torch.no_grad()
    def observe(self, query: Query | KeyQuery, event: Event, answers: Sequence[Tensor]) -> None:
        """Learn from one query, whose `answers` have one sum for each part."""
        self.answers += 1
        if isinstance(query, KeyQuery):
            self._observe_keys(query, unpacked(answers[0]))
            return
        everyone = torch.arange(len(self._evidence))
        batches = self._canaries.batches(everyone, query.micro_batch_size, self._device)
        vectors_by_batch = [query.vectors(batch) for batch, _ in batches]
        for index, (part, answer) in enumerate(zip(query.parts, answers, strict=True)):
            self._observe_part(part, event, [vectors[index] for vectors in vectors_by_batch], answer)

    def _observe_part(
        self, part: Part, event: Event, micro_batches: Sequence[Vectors | Layers], answer: Tensor
    ) -> None:
        overlaps = torch.zeros_like(self._overlaps)
        evidence = torch.zeros_like(self._evidence)
        unread = answer.flatten().float()
        for left, right in _factors(micro_batches, part):
            of_layer, unread = unread.tensor_split([left.shape[1] * right.shape[1]])
            # A well-fitted canary's error is tiny, and float32 is very slow on products that near zero.
            precise_left = left.double()
            overlaps += (precise_left @ precise_left.T).mul_(right @ right.T).cpu()
            evidence += ((left @ of_layer.view(left.shape[1], -1)) * right).sum(1).cpu()

        # What clipping and sampling leave of each included canary's vector, on average.
        scale = event.sample_rate * (part.bound / overlaps.diagonal().sqrt()).clamp(max=1)
        precision = _precision(part, event, answer, len(evidence))
        self._overlaps += precision * scale[:, None] * overlaps * scale
        self._evidence += precision * scale * evidence

    def _observe_keys(self, query: KeyQuery, released_keys: Sequence[str]) -> None:
        """A released key that only one canary has gives that canary away."""
        owners_of_key: dict[str, set[int]] = defaultdict(set)
        for index, text in enumerate(self._canaries.texts):
            for key in query.keys(text):
                owners_of_key[key].add(index)
        for key in released_keys:
            if len(owners_of_key[key]) == 1:
                self._exposed |= owners_of_key[key]

    def right_guesses(self, is_included: Tensor, guesses: int) -> int:
        """Half the guesses say that the likeliest canaries are in, and half that the least likely are out.

        If more canaries than that gave themselves away, they take the place of guesses of the second kind.
        """
        prior = COIN_PRECISION * torch.eye(len(is_included), dtype=torch.float64)
        scores = torch.linalg.solve(self._overlaps + prior, self._evidence - self._overlaps.sum(1) / 2)
        scores[list(self._exposed)] = torch.inf
        least_likely_first = scores.argsort()

        guessed_in = min(guesses, max(guesses // 2, len(self._exposed)))
        rightly_in = is_included[least_likely_first[-guessed_in:]].sum()
        rightly_out = (~is_included[least_likely_first[: guesses - guessed_in]]).sum()
        return int(rightly_in + rightly_out)
