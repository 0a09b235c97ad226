"""Aug-PE (Xie and others, 2024): a public model writes candidates, and the records vote for them."""

import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from privateset.methods.method import State
from privateset.models.encoders.text import TextEncoder
from privateset.models.writing import Prompt, Writer, insist
from privateset.privacy.accounting import calibrate
from privateset.privacy.door import PrivateData
from privateset.privacy.ledger import Event
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import seeded

VOTES = "votes"
TOKENS_A_WORD = 1.3
# A variation's length is its parent's, give or take this share of the limit, and at least `SHORTEST` tokens.
JITTER, SHORTEST = 0.2, 6
# A blank leaves at most this share of a text's words.
MOST_KEPT = 0.6
TONES = ("casual", "plain", "vivid", "terse", "personal", "matter-of-fact")

# A class and a text.
Candidate = tuple[int, str]


class SilentModelError(RuntimeError):
    """The model answered a class's prompt with nothing, again and again."""


@dataclass(frozen=True)
class EvolutionOptions:
    """The paper's T is `rounds`, and its L is `variations` + 1."""

    rounds: int = 5
    variations: int = 2
    variation: str = "blanks"
    selection: str = "top"
    max_tokens: int = 32
    temperature: float = 1.0

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        return {VOTES: calibrate(eps, delta, 1.0, self.rounds)} if self.rounds else {}

    def calls(self, samples: int) -> int:
        """How many texts are asked of the model, if none comes back empty."""
        if self.selection == "resample":
            return samples * max(1, self.rounds)
        return samples * (1 + self.variations * self.rounds)


@dataclass(frozen=True)
class Author:
    """The paper's random and variation APIs, for a model and the prompt of each class."""

    writer: Writer
    prompts: Sequence[str]
    breeding: EvolutionOptions

    def _prompt(self, label: int, parent: str, chance: random.Random) -> Prompt:
        asked, words, most = self.prompts[label], parent.split(), self.breeding.max_tokens
        if not parent:
            return Prompt(asked, most)
        length = round(min(most, max(SHORTEST, chance.gauss(TOKENS_A_WORD * len(words), JITTER * most))))
        if self.breeding.variation == "paraphrase":
            return Prompt(f'{asked} Rephrase this one in a {chance.choice(TONES)} way: "{parent}"', length)
        kept = int(chance.uniform(0, MOST_KEPT) * min(len(words), length / TOKENS_A_WORD))
        return Prompt(asked, max(1, length - math.floor(TOKENS_A_WORD * kept)), " ".join(words[:kept]))

    def write(self, parents: Sequence[Candidate]) -> list[Candidate]:
        """A variation of each text, or a new text for an empty one. A variation that fails is its parent."""
        chance = random.Random(int(torch.randint(2**62, ())))
        asks = [self._prompt(label, text, chance) for label, text in parents]
        texts = insist(lambda prompts: self.writer.write(prompts, self.breeding.temperature), asks)
        found = [(label, text or parent) for (label, parent), text in zip(parents, texts, strict=True)]
        if silent := [label for label, text in found if not text]:
            raise SilentModelError(f"the model gives no text for the prompt {self.prompts[silent[0]]!r}")
        return found


def vote_query(candidates: Tensor, labels: Tensor) -> Query:
    """Each record's vote for the nearest candidate of its class. It is one query, as a person may be in several."""

    def vectors(batch: Batch) -> list[Vectors]:
        # In float64, so that round-off from the rest of the batch cannot decide between two near ties.
        nearness = (batch.x.double() @ candidates.double().T).masked_fill(batch.y[:, None] != labels, -torch.inf)
        return [Vectors(nearness.round(decimals=9).argmax(1), batch.x.new_ones(len(batch.y), 1))]

    return Query((Part((len(labels), 1), 1.0),), vectors, tile=max(1, 2**22 // len(labels)))


def choose(votes: Tensor, labels: Tensor, quotas: Sequence[int], selection: str) -> list[int]:
    """Each class's quota of candidates: those with the most votes, or drawn in proportion to them."""
    chosen = []
    for label, quota in enumerate(quotas):
        rows = (labels == label).nonzero()[:, 0]
        if selection == "top":
            rows = rows[torch.randperm(len(rows))]  # Without noise there are ties.
            chosen += rows[votes[rows].argsort(descending=True, stable=True)[:quota]].tolist()
        else:
            chosen += rows[(votes[rows].clamp(min=0) + 1e-9).multinomial(quota, replacement=True)].tolist()
    return chosen


class Evolution:
    """Evolves one text for each of `labels`. `data` holds the encoder's features, and has the votes planned.

    `on_texts(count)` is called whenever texts are written, which a checkpoint then holds.
    """

    def __init__(
        self,
        data: PrivateData,
        author: Author,
        encoder: TextEncoder,
        labels: Tensor,
        seed: int,
        state: State,
        on_texts: Callable[[int], object],
    ) -> None:
        self._data, self._author, self._encoder, self._labels = data, author, encoder, labels
        self._seed, self._on_texts = seed, on_texts
        saved = json.loads(state["texts"].numpy().tobytes()) if "texts" in state else {}
        self.kept: list[Candidate] = [(label, text) for label, text in saved.get("kept", ())]
        self._young: list[Candidate] = [(label, text) for label, text in saved.get("young", ())]
        self._voted: bool = saved.get("voted", False)
        self._features: dict[str, Tensor] = {}

    def written(self) -> int:
        """How many of the run's texts are written, or lost with their round."""
        rounds = self._data.used(VOTES) if self._data.planned(VOTES) else 0
        done = replace(self._author.breeding, rounds=rounds).calls(len(self.kept))
        return done + len(self._young)

    def _fill(self, found: list[Candidate], parents: Sequence[Candidate], round_: int) -> None:
        while len(found) < len(parents):
            with seeded(self._data.device, self._seed, "write", round_, len(found)):
                written = self._author.write(parents[len(found) : len(found) + self._author.writer.batch])
            found += written
            self._on_texts(len(written))

    def _embedded(self, texts: Sequence[str]) -> Tensor:
        new = [text for text in dict.fromkeys(texts) if text not in self._features]
        known = self._features | dict(zip(new, self._encoder.features(new), strict=True))
        self._features = {text: known[text] for text in texts}
        return torch.stack([known[text] for text in texts])

    def _candidates(self, round_: int) -> list[Candidate]:
        breeding = self._author.breeding
        if breeding.selection == "top":
            self._fill(self._young, [text for text in self.kept for _ in range(breeding.variations)], round_)
            return self.kept + self._young
        if self._voted:  # The older method replaces each chosen text by one variation of it.
            self._fill(self._young, self.kept, round_)
        return self._young or self.kept

    def run(self) -> Iterator[str]:
        data, quotas = self._data, self._labels.bincount().tolist()
        self._fill(self.kept, [(label, "") for label in self._labels.tolist()], -1)
        while data.planned(VOTES) and data.remaining(VOTES):
            candidates = self._candidates(data.used(VOTES))
            labels = torch.tensor([label for label, _ in candidates])
            features = self._embedded([text for _, text in candidates])
            [votes] = data.release(vote_query(features.to(data.device), labels.to(data.device)), VOTES)
            with seeded(data.device, self._seed, VOTES, data.used(VOTES)):
                chosen = choose(votes[:, 0].cpu(), labels, quotas, self._author.breeding.selection)
            self.kept, self._young, self._voted = [candidates[row] for row in chosen], [], True
            yield VOTES

    def state(self) -> State:
        text = json.dumps({"kept": self.kept, "young": self._young, "voted": self._voted})
        return {"texts": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
