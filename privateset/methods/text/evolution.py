"""Aug-PE (Xie and others, 2024): a public model writes candidates, and the records vote for them."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from privateset.methods.auditing import CANARY_TEMPLATE, CANARY_WORDS, AuditCase, AuditKit
from privateset.methods.method import Estimate, MethodOutput, Setup, describe_spending
from privateset.methods.plan import Count, PerClass, Plan
from privateset.methods.state import State
from privateset.methods.text.author import Author, Candidate
from privateset.methods.text.calling import CalledModels, as_refusals, as_stops
from privateset.methods.text.writer import Writing, class_sizes_of
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.language import LanguageModel
from privateset.models.writing import Fragment
from privateset.privacy.accounting import calibrate
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Part, Query, Vectors, packed, unpacked
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seeded
from privateset.system.method_options import EvolutionOptions

VOTES = "votes"  # The only phase.
POOL = "texts"  # The name of the pool in the state.
# Classes that share a prompt vote on each other's texts too, unless that makes more candidates than this.
MAX_SHARED_CANDIDATES = 100_000
MICRO_BATCH_SIMILARITIES = 2**22
# Room in a prompt for the words round an example, and for an instruction and a chat template.
EXAMPLE_FRAME_TOKENS = 16
INSTRUCTION_TOKENS = 64
TRIAL_TEXTS = 16  # A local model is timed on this many.
BATCH_SPEEDUP = 2  # A full batch takes under half as long per text as the trial does, since calls run side by side.

_log = logging.getLogger("privateset")


def vote_query(candidates: Tensor, labels: Tensor) -> Query:
    """Each record's vote for the nearest candidate of its class, from the candidates' features.

    One query covers all the classes, since a person may be in several.
    """
    # In float64 and rounded, so that round-off from the rest of the batch cannot decide between two near ties.
    precise_candidates = candidates.double()

    def vectors(batch: Batch) -> list[Vectors]:
        similarity = batch.x.double() @ precise_candidates.T
        similarity = similarity.masked_fill(batch.y[:, None] != labels, -torch.inf)
        nearest = similarity.round(decimals=9).argmax(1)
        return [Vectors(nearest, batch.x.new_ones(len(batch.y), 1))]

    micro_batch_size = max(1, MICRO_BATCH_SIMILARITIES // len(labels))
    return Query((Part((len(labels), 1), 1.0),), vectors, micro_batch_size=micro_batch_size)


def select(votes: Tensor, labels: Tensor, quotas: Sequence[int], selection: str) -> list[int]:
    """The rows of each class's quota of candidates: those with the most votes, or drawn in proportion to the votes."""
    selected = []
    for label, quota in enumerate(quotas):
        rows = (labels == label).nonzero()[:, 0]
        if selection == "top":
            rows = rows[torch.randperm(len(rows))]  # Without noise there are ties.
            picks = votes[rows].argsort(descending=True, stable=True)[:quota]
        else:
            picks = (votes[rows].clamp(min=0) + 1e-9).multinomial(quota, replacement=True)
        selected += rows[picks].tolist()
    return selected


def _count_calls(options: EvolutionOptions, samples: int, rounds: int) -> int:
    """How many texts are asked of the model in so many rounds, if none comes back empty."""
    if options.selection == "resample":
        return samples * max(1, rounds)
    return samples * (1 + options.variations * rounds)


@dataclass
class Pool:
    """Every text that is still in the running, so that a resumed run asks the model only for the rest.

    Attributes:
        kept: The first texts, or those that the last vote selected.
        young: The variations of those that have been written for the next vote.
        voted: Whether any vote has been held.
        cut: The texts that the model could not finish.
    """

    kept: list[Candidate] = field(default_factory=list)
    young: list[Candidate] = field(default_factory=list)
    voted: bool = False
    cut: list[str] = field(default_factory=list)

    @classmethod
    def saved_in(cls, state: State) -> "Pool":
        if not state:
            return cls()
        saved = unpacked(state[POOL])
        return cls(saved["kept"], saved["young"], saved["voted"], saved["cut"])

    def save_in(self, state: State) -> None:
        """JSON loses the type that marks a fragment, so `cut` is brought up to date first."""
        cut_before = set(self.cut)
        texts = {text for _, text in self.kept + self.young if isinstance(text, Fragment) or text in cut_before}
        self.cut = sorted(texts)
        state[POOL] = packed(vars(self))


class _FeatureCache:
    """The candidates' features. Those that stay for another round are not encoded again."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self._features: dict[str, Tensor] = {}

    def features(self, texts: Sequence[str]) -> Tensor:
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._features]
        known = self._features | dict(zip(new_texts, self._encoder.features(new_texts), strict=True))
        self._features = {text: known[text] for text in texts}
        return torch.stack([known[text] for text in texts])


@dataclass(frozen=True)
class EvolutionPlan(Plan):
    """Each round is one query of all the units. The texts are shared among the classes by `class_sizes`."""

    rounds: Count
    class_sizes: PerClass

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        if not self.rounds:
            return {}
        return {VOTES: calibrate(eps, delta, 1.0, self.rounds)}


class Evolution(Writing[EvolutionOptions, EvolutionPlan]):
    """The state is the `Pool`. The model writes between the votes, and sees only its own texts."""

    name = "evolve"
    plan_type = EvolutionPlan

    def __init__(self, setup: Setup, options: EvolutionOptions) -> None:
        super().__init__(setup, options)
        self._prompts = self._class_prompts(options.template, needs_labels=False)
        self._models = CalledModels(options, setup.device)
        if isinstance(self._models.writer, LanguageModel):
            self._check_room(self._models.writer)
        self._author = Author(self._models.writer, self._prompts, options, self.screen)
        self._calls = _count_calls(options, self.samples, options.rounds)
        self.encoder = self._features_of
        self.learnt_values = self.samples * (2 + options.variations) * options.max_tokens

    def _check_room(self, model: LanguageModel) -> None:
        def length(text: str) -> int:
            return len(model.tokenizer(text)["input_ids"])

        prompt_tokens = max(map(length, self._prompts))
        if self.options.examples:
            prompt_tokens += max(map(length, self.options.examples)) + EXAMPLE_FRAME_TOKENS
        text_tokens = 3 * self.options.max_tokens  # For a parent, which may grow as it is read again, and its child.
        model.check_room(prompt_tokens + text_tokens + INSTRUCTION_TOKENS, "Lower --max-tokens, or shorten --template.")

    def _features_of(self, texts: list[str]) -> Tensor:
        if not self.options.rounds:  # No query will look at them.
            return torch.zeros(len(texts), 1)
        return self._models.encoder.features(texts)

    def flags(self) -> dict[str, Any]:
        return self._models.in_flags(super().flags())

    def plan(self, size: PublicSize, eps: float, delta: float) -> EvolutionPlan:
        return EvolutionPlan(self.options.rounds, class_sizes_of(size))

    def run(self, plan: EvolutionPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        pool = Pool.saved_in(state)
        rounds_done = private_data.used(VOTES) if plan.rounds else 0
        calls_done = _count_calls(self.options, len(pool.kept), rounds_done) + len(pool.young)
        with bar("Writing", self._calls, self.setup.progress, calls_done) as progress, as_stops(state.is_resumable):
            for texts_written in self._evolve(plan, private_data, pool):
                pool.save_in(state)
                yield VOTES
                if plan.rounds:  # The figure covers the round that these texts are for.
                    rounds = min(private_data.used(VOTES) + 1, plan.rounds)
                    progress.set_postfix_str(describe_spending(private_data, VOTES, rounds), refresh=False)
                progress.update(texts_written)

    def _evolve(self, plan: EvolutionPlan, private_data: PrivateData, pool: Pool) -> Iterator[int]:
        """Write and vote in turn. Each time that the pool has changed, yield how many texts were written."""
        labels = self.labels_by_share(self.samples, plan.class_sizes)
        quotas = labels.bincount().tolist()
        cache = _FeatureCache(self._models.encoder)
        yield from self._write_children(pool.kept, [(label, "") for label in labels.tolist()], round_number=-1)
        while plan.rounds and private_data.remaining(VOTES):
            yield from self._write_children(pool.young, self._parents(pool), private_data.used(VOTES))
            pool.kept = self._vote(private_data, self._candidates(pool, quotas), quotas, cache)
            pool.young = []
            pool.voted = True
            yield 0

    def _write_children(
        self, children: list[Candidate], parents: Sequence[Candidate], round_number: int
    ) -> Iterator[int]:
        """Add to `children`, a batch at a time, until each parent has one."""
        while len(children) < len(parents):
            done = len(children)
            with seeded(self.setup.device, self.setup.seed, "write", round_number, done):
                batch = self._author.write(parents[done : done + self._models.writer.batch])
            children.extend(batch)
            yield len(batch)

    def _parents(self, pool: Pool) -> list[Candidate]:
        if self.options.selection == "top":
            return [candidate for candidate in pool.kept for _ in range(self.options.variations)]
        # The older method votes first, and then replaces each selected text by one variation of it.
        return list(pool.kept) if pool.voted else []

    def _contenders(self, pool: Pool) -> list[Candidate]:
        if self.options.selection == "top":
            return pool.kept + pool.young
        return pool.young or pool.kept

    def _candidates(self, pool: Pool, quotas: Sequence[int]) -> list[Candidate]:
        """The texts that each class votes on."""
        candidates = self._contenders(pool)
        classes = len(self._prompts)
        shares_one_prompt = classes > 1 and len(set(self._prompts)) == 1
        if not shares_one_prompt or len(candidates) * classes > MAX_SHARED_CANDIDATES:
            return candidates
        # No text is any class's own yet, so every class may vote for any of them.
        texts = dict.fromkeys(text for _, text in candidates)
        if len(texts) < max(quotas):
            return candidates
        return [(label, text) for label in range(classes) for text in texts]

    def _vote(
        self, private_data: PrivateData, candidates: Sequence[Candidate], quotas: Sequence[int], cache: _FeatureCache
    ) -> list[Candidate]:
        device = private_data.device
        labels = torch.tensor([label for label, _ in candidates])
        features = cache.features([text for _, text in candidates])
        [votes] = private_data.release(vote_query(features.to(device), labels.to(device)), VOTES)
        with seeded(device, self.setup.seed, VOTES, private_data.used(VOTES)):
            rows = select(votes[:, 0].cpu(), labels, quotas, self.options.selection)
        return [candidates[row] for row in rows]

    def finish(self, plan: EvolutionPlan, state: State) -> MethodOutput:
        pool = Pool.saved_in(state)
        cut = set(pool.cut)
        texts = [Fragment(text) if text in cut else text for _, text in pool.kept]
        settings = self._settings() | self._models.settings()
        if self.options.selection != "top":
            del settings["variations"]
        return self._output(texts, self.labels_by_share(self.samples, plan.class_sizes), settings, READ_TOKENS)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Write a text of each class, to find a prompt or a model that fails and to time one that works. Then vote."""
        device = self.setup.device
        seconds = self._seconds_per_text() * self._calls / BATCH_SPEEDUP
        candidates = self.samples * (1 + self.options.variations)
        features = torch.ones(candidates, self._models.encoder.width, device=device)
        labels = torch.arange(candidates, device=device) % len(self._prompts)
        self.setup.stand_in(2, {VOTES: 1}, features[0]).release(vote_query(features, labels), VOTES)
        return Estimate(seconds, f"the model to write {self._calls:,} texts")

    def _seconds_per_text(self) -> float:
        classes = len(self._prompts)
        batch_size = self._models.writer.batch
        if self._models.is_remote:
            _log.warning(
                f"This run makes {self._calls:,} calls to the server, after {classes} to try it, and more if replies "
                "are empty."
            )
            labels = torch.arange(classes)
            batches = [labels[:1], *labels[1:].split(batch_size)]  # A server that fails gets one call, not a batch.
        else:
            labels = torch.arange(max(classes, min(TRIAL_TEXTS, self._calls))) % classes
            batches = list(labels.split(batch_size))
        began = time.perf_counter()
        with seeded(self.setup.device, self.setup.seed, "trial"), as_refusals():
            for batch in batches:
                self._author.write([(label, "") for label in batch.tolist()])
        return (time.perf_counter() - began) / len(labels)

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        writer, encoder = kit.text_models()
        writing = {"samples": kit.canaries, "model": writer, "template": CANARY_TEMPLATE, "max_tokens": CANARY_WORDS}
        return AuditCase(writing | {"encoder": encoder, "rounds": 2, "variations": 1})
