"""Aug-PE (Xie and others, 2024): a public model writes candidates, and the records vote for them."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from privateset.methods.method import Result, Setup, apportion, spent
from privateset.methods.state import State
from privateset.methods.text.author import Author, Candidate
from privateset.methods.text.calling import as_refusals, as_stops, called_models, calling_flags, encoder_for, writer_for
from privateset.methods.text.writer import Writing
from privateset.models.encoders.text import READ_TOKENS
from privateset.models.language import LanguageModel
from privateset.models.writing import Fragment
from privateset.privacy.accounting import calibrate
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Part, Query, Vectors, packed, unpacked
from privateset.privacy.size import PublicSize, known_size
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seeded
from privateset.system.method_options import EvolutionOptions

VOTES = "votes"
# Classes that share a prompt vote on each other's texts too, unless that makes more candidates than this.
MAX_SHARED = 100_000

_log = logging.getLogger("privateset")


def vote_query(candidates: Tensor, labels: Tensor) -> Query:
    """Each record's vote for the nearest candidate of its class. It is one query, as a person may be in several."""
    precise = candidates.double()

    def vectors(batch: Batch) -> list[Vectors]:
        # In float64, so that round-off from the rest of the batch cannot decide between two near ties.
        nearness = (batch.x.double() @ precise.T).masked_fill(batch.y[:, None] != labels, -torch.inf)
        return [Vectors(nearness.round(decimals=9).argmax(1), batch.x.new_ones(len(batch.y), 1))]

    return Query((Part((len(labels), 1), 1.0),), vectors, micro_batch_size=max(1, 2**22 // len(labels)))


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


def calls(options: EvolutionOptions, samples: int, rounds: int) -> int:
    """How many texts are asked of the model in so many rounds, if none comes back empty."""
    return samples * (max(1, rounds) if options.selection == "resample" else 1 + options.variations * rounds)


class Evolution(Writing[EvolutionOptions]):
    """A checkpoint holds every text that has been written, so a resumed run asks only for the rest."""

    name = "evolve"

    def __init__(self, setup: Setup, options: EvolutionOptions) -> None:
        super().__init__(setup, options)
        self.prompts = self.prompts_for(options.template, needed=False)
        self._encoder, self._writer = encoder_for(options, setup.device), writer_for(options, setup.device)
        if isinstance(local := self._writer, LanguageModel):
            longest = max(len(local.tokenizer(prompt)["input_ids"]) for prompt in self.prompts)
            longest += max((len(local.tokenizer(text)["input_ids"]) + 16 for text in options.examples or ()), default=0)
            local.check_room(longest + 3 * options.max_tokens + 64, "Lower --max-tokens, or shorten --template.")
        self._author, self._features = Author(self._writer, self.prompts, options, self.screen), dict[str, Tensor]()
        self._calls = calls(options, self.samples, options.rounds)
        self.values = self.samples * (2 + options.variations) * options.max_tokens

    def flags(self) -> dict[str, Any]:
        return calling_flags(super().flags(), self._writer, self._encoder)

    def encode(self, records: list[str]) -> Tensor:
        return self._encoder.features(records) if self.options.rounds else torch.zeros(len(records), 1)

    def rehearse(self) -> tuple[float, str]:
        """Write a text of each class, to find a prompt or a model that fails and to time one that works. Then vote."""
        setup, remote, classes = self.setup, self.options.endpoint is not None, len(self.prompts)
        order, began = torch.arange(classes if remote else max(classes, min(16, self._calls))), time.perf_counter()
        if remote:
            _log.warning(
                f"This run makes {self._calls:,} calls to the server, after {classes} to try it, and more if replies "
                "are empty."
            )
        with seeded(setup.device, setup.seed, "trial"), as_refusals():
            # A server that fails is sent one call, and not a batch of them.
            for part in (order[: int(remote)], *order[int(remote) :].split(self._writer.batch)):
                self._author.write([(index % classes, "") for index in part.tolist()])
        # Calls run side by side, and a full batch takes under half as long a text as this one.
        seconds = (time.perf_counter() - began) / len(order) * self._calls / 2
        rows = torch.ones(self.samples * (1 + self.options.variations), self._encoder.width, device=setup.device)
        query = vote_query(rows, torch.arange(len(rows), device=setup.device) % classes)
        setup.stand_in(2, rows[0], votes=1).release(query, VOTES)
        return seconds, f"the model to write {self._calls:,} texts"

    def plan(self, size: PublicSize, eps: float, delta: float) -> dict[str, Event]:
        return {VOTES: calibrate(eps, delta, 1.0, self.options.rounds)} if self.options.rounds else {}

    def _fill(self, found: list[Candidate], parents: Sequence[Candidate], round_: int) -> Iterator[int]:
        while len(found) < len(parents):
            with seeded(self.setup.device, self.setup.seed, "write", round_, len(found)):
                written = self._author.write(parents[len(found) : len(found) + self._writer.batch])
            found += written
            yield len(written)

    def _embedded(self, texts: Sequence[str]) -> Tensor:
        new = [text for text in dict.fromkeys(texts) if text not in self._features]
        known = self._features | dict(zip(new, self._encoder.features(new), strict=True))
        self._features = {text: known[text] for text in texts}
        return torch.stack([known[text] for text in texts])

    def _evolve(self, private_data: PrivateData, pool: dict[str, Any]) -> Iterator[int]:
        """Yields how many texts were written, each time that the pool has changed."""
        options, wanted = self.options, apportion(self.samples, known_size(private_data).by_class)
        yield from self._fill(pool["kept"], [(label, "") for label in wanted.tolist()], -1)
        while private_data.planned(VOTES) and private_data.remaining(VOTES):
            top, kept = options.selection == "top", pool["kept"]
            # The older method replaces each chosen text by one variation of it.
            parents = [text for text in kept for _ in range(options.variations if top else pool["voted"])]
            yield from self._fill(pool["young"], parents, private_data.used(VOTES))
            candidates = kept + pool["young"] if top else pool["young"] or kept
            if len(set(self.prompts)) == 1 < len(self.prompts) and len(candidates) * len(self.prompts) <= MAX_SHARED:
                texts = dict.fromkeys(text for _, text in candidates)  # No text is any class's own yet.
                if len(texts) >= wanted.bincount().max():
                    candidates = [(label, text) for label in range(len(self.prompts)) for text in texts]
            labels = torch.tensor([label for label, _ in candidates])
            features = self._embedded([text for _, text in candidates])
            [votes] = private_data.release(
                vote_query(features.to(private_data.device), labels.to(private_data.device)), VOTES
            )
            with seeded(private_data.device, self.setup.seed, VOTES, private_data.used(VOTES)):
                chosen = choose(votes[:, 0].cpu(), labels, wanted.bincount().tolist(), options.selection)
            pool |= {"kept": [candidates[row] for row in chosen], "young": [], "voted": True}
            yield 0

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        rounds, pool = self.options.rounds, _pool(state)
        done = calls(self.options, len(pool["kept"]), private_data.used(VOTES) if rounds else 0) + len(pool["young"])
        with (
            bar("Writing", self._calls, self.setup.progress, done) as progress,
            as_stops(bool(private_data.journal.path)),
        ):
            for count in self._evolve(private_data, pool):
                pool["cut"] = sorted(_fragments(pool))
                state["texts"] = packed(pool)
                yield VOTES
                if rounds:  # The figure covers the round that these texts are for.
                    progress.set_postfix_str(
                        spent(private_data, VOTES, min(private_data.used(VOTES) + 1, rounds)), refresh=False
                    )
                progress.update(count)

    def finish(self, state: State, size: PublicSize) -> Result:
        pool, unused = _pool(state), ["variations"] * (self.options.selection != "top")
        texts = [Fragment(text) if text in pool.get("cut", ()) else text for _, text in pool["kept"]]
        models = called_models(self._writer, self._encoder)
        return self.result(texts, apportion(self.samples, size.by_class), READ_TOKENS, models, unused)


def _pool(state: State) -> dict[str, Any]:
    """The texts that are `kept`, this round's `young` ones, whether a vote has been held, and which are `cut`."""
    return unpacked(state["texts"]) if state else {"kept": [], "young": [], "voted": False}


def _fragments(pool: dict[str, Any]) -> set[str]:
    before = set(pool.get("cut", ()))
    return {text for _, text in pool["kept"] + pool["young"] if isinstance(text, Fragment) or text in before}
