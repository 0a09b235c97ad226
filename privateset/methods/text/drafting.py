"""From the classes' profiles to texts: a public model writes drafts from their terms, and the best are kept.

This is post-processing. It has no door, and the model never sees a record.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.calling import SilentModelError, encoder_for, writer_for
from privateset.methods.text.profiles import Profiles, bags
from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import as_written, content_words, is_phrase, joined, partners, words_of
from privateset.models.language import LanguageModel
from privateset.models.writing import STOPS, Prompt, is_whole
from privateset.system.devices import seeded
from privateset.system.method_options import KeywordOptions

WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TERMS_A_DRAFT, SHOWN_EXAMPLES, MAX_ROUNDS = 5, 3, 4
# The power by which a term's share counts in choosing drafts.
EVENNESS = 0.75
# In choosing, the cost of a draft's surprise, and the share of what the classes' features have in common that is taken
# off where they differ much, and where they are alike.
FLUENCY, COMMON = 0.1, (0.5, 0.9)
# How far the classes' words overlap where they differ much, as subjects do, and where they are alike, as opinions are.
OVERLAP = 0.25, 0.65
# The power by which a word counts more for a class that has more of its uses.
PURITY = 0.3
# They show the form, on subjects that are unlikely to be the records'.
_EXAMPLES = (
    ("kettle, leaks, why, new", "Why does my new kettle leak so much?"),
    ("garden, calm, truly, walk", "The garden makes for a truly calm walk."),
    ("bicycle, not, fix, chain", "My bicycle is not moving. How do I fix the chain?"),
)


class Draft(NamedTuple):
    """`surprise` is as in `Line`, or 0 from a server."""

    label: int
    text: str
    surprise: float


def quotas(samples: int, classes: int) -> list[int]:
    return [samples // classes + (label < samples % classes) for label in range(classes)]


def _spread(shares: Tensor, count: int) -> list[list[int]]:
    """Terms for so many drafts, each about as often as its share says, and none twice in one."""
    order, slots = torch.randperm(len(shares)), count * TERMS_A_DRAFT
    places = (torch.arange(slots) + torch.rand(())) / slots * shares.sum()
    picks = order[torch.searchsorted(shares[order].cumsum(0), places).clamp(max=len(shares) - 1)]
    rows = picks.view(TERMS_A_DRAFT, count)
    mixed = torch.stack([row[torch.randperm(count)] for row in rows]).T
    return [list(dict.fromkeys(row[torch.randperm(len(row))].tolist())) for row in mixed]


def _herded(spaces: Sequence[tuple[Tensor, Tensor]], costs: Tensor, count: int) -> list[int]:
    """Greedily, so many rows whose sums point at the target in each space of (rows, target), and that cost little."""
    chosen = list[int]()
    for taken in range(min(count, len(costs))):
        fits = [F.cosine_similarity(rows + rows[chosen].sum(0), target) for rows, target in spaces]
        fit = torch.stack(fits).sum(0) - costs / (taken + 1)
        fit[chosen] = -torch.inf
        chosen.append(int(fit.argmax()))
    return chosen


class Drafter:
    """`names` are the classes' as words, which serve only where no term was found."""

    def __init__(
        self, options: KeywordOptions, names: Sequence[str], screen: Screen, device: torch.device, seed: int
    ) -> None:
        self._options, self._names, self._device, self._seed = options, names, device, seed
        self.encoder, self.writer = encoder_for(options, device), writer_for(options, device, WRITER)
        self.screen = screen
        if isinstance(local := self.writer, LanguageModel):
            longest = sorted(self._examples(), key=lambda example: -len(example[1]))[:SHOWN_EXAMPLES]
            tokens = len(local.prompt_ids(self._prompt([], longest))) + 20 * TERMS_A_DRAFT + options.max_tokens
            local.check_room(tokens, "Lower --max-tokens, or shorten --about or --examples.")

    def _examples(self) -> list[tuple[str, str]]:
        """Each with its longest words."""
        given = self._options.examples or ()
        words = (sorted(content_words(text), key=len, reverse=True)[:TERMS_A_DRAFT] for text in given)
        return [(", ".join(some), text) for some, text in zip(words, given, strict=True)] or list(_EXAMPLES)

    def _prompt(self, terms: Sequence[str], examples: Sequence[tuple[str, str]]) -> Prompt:
        about, words = (self._options.about or "").rstrip("."), tuple(map(as_written, terms))
        like = " ".join(f'"{text}"' for _, text in examples) if self._options.examples else ""
        asked = f"Write one short example of: {about}." if about else "Write one short text."
        asked += f" Its style is that of these: {like}" * bool(like)
        asked += f" Use these words, and write in their language: {', '.join(words)}." * bool(words)
        shown = "".join(f"Words: {some}\nText: {text}\n" for some, text in examples)
        heading = f"{about[:1].upper()}{about[1:]}. Each uses all its words.\n" if about else ""
        # Our own examples are of another kind, so they come before the heading.
        start = heading + shown if like else f"{shown}\n{heading}" if about else shown
        return Prompt(asked, self._options.max_tokens, pattern=f"{start}Words: {', '.join(words)}\nText:", words=words)

    def write(self, terms: Sequence[Sequence[str]]) -> list[str]:
        """A draft from each set of terms. It is empty unless it is whole and fit to release."""
        examples = self._examples()
        examples = random.Random(int(torch.randint(2**62, ()))).sample(examples, min(SHOWN_EXAMPLES, len(examples)))
        texts = self.writer.write([self._prompt(some, examples) for some in terms], self._options.temperature)
        copied = {_plain(text) for _, text in self._examples()}

        def fit(text: str) -> bool:
            ends = text.rstrip("\"”') ")[-1:] in STOPS or not isinstance(self.writer, LanguageModel)
            own = _plain(text) not in copied and not any(mark in text for mark in ("Words:", "Text:"))
            return is_whole(text) and ends and own and len(words_of(text)) > 2 and self.screen.passes(text)

        return [text if fit(text) else "" for text in texts]

    def _asks(self, profiles: Profiles, counts: Sequence[int], round_: int) -> list[tuple[int, list[str]]]:
        if not profiles.terms:
            return [(label, content_words(self._names[label])) for label, n in enumerate(counts) for _ in range(n)]
        shares = _contrasted(profiles.shares())
        with seeded(self._device, self._seed, "terms", round_):
            picks = [(label, _spread(shares[label], count)) for label, count in enumerate(counts) if count]
        phrases, asks = list(filter(is_phrase, profiles.terms)), []
        for label, rows in picks:
            beside = partners(phrases, dict(zip(profiles.terms, shares[label].tolist(), strict=True)))
            for words in ([profiles.terms[place] for place in row] for row in rows):
                asks.append((label, joined([*words, *filter(None, map(beside.get, words))], phrases)))
        return asks

    def draft(self, profiles: Profiles, wanted: Sequence[int], drafts: list[Draft]) -> Iterator[int]:
        """Add to `drafts`, a batch at a time, going on after those that it has. A class that is short gets more."""
        start = 0
        for round_ in range(MAX_ROUNDS):
            have = [len(texts) for texts in _distinct(drafts[:start], len(wanted))]
            short = [max(0, quota - count) for quota, count in zip(wanted, have, strict=True)]
            asks = self._asks(profiles, [count * (self._options.drafts + round_) for count in short], round_)
            size = math.ceil(len(asks) / max(1, math.ceil(len(asks) / self.writer.batch)))
            while part := asks[len(drafts) - start :][:size]:
                with seeded(self._device, self._seed, "draft", len(drafts)):
                    texts = zip(part, self.write([terms for _, terms in part]), strict=True)
                drafts += [Draft(label, str(text), getattr(text, "surprise", 0.0)) for (label, _), text in texts]
                yield len(part)
            start += len(asks)
        if not any(draft.text for draft in drafts):
            drafts.clear()
            yield 0
            raise SilentModelError("the model gives no whole text that is fit to release")

    def choose(self, profiles: Profiles, wanted: Sequence[int], drafts: Sequence[Draft]) -> list[Draft]:
        """For each class, those that together are most like it and unlike the others, in features and in terms."""
        places, chosen = {term: place for place, term in enumerate(profiles.terms)}, list[Draft]()
        means, by_class = F.normalize(profiles.features), _distinct(drafts, len(wanted))
        features = self.encoder.features([draft.text for own in by_class for draft in own])
        shares = profiles.shares() if places else torch.zeros(len(wanted), 1)
        common = (COMMON[0] + (COMMON[1] - COMMON[0]) * _alikeness(shares)) * (len(wanted) > 1)
        features, means = features - common * features.mean(0), means - common * means.mean(0)
        shares = _contrasted(shares)
        for label, (own, z) in enumerate(zip(by_class, features.split(list(map(len, by_class))), strict=True)):
            spaces = (z, means[label]), (bags([draft.text for draft in own], places), shares[label] ** EVENNESS)
            costs = FLUENCY * torch.tensor([draft.surprise for draft in own])
            chosen += [own[row] for row in _herded(spaces, costs, wanted[label])]
        return chosen


def _others(shares: Tensor) -> Tensor:
    return (shares.sum(0) - shares) / max(1, len(shares) - 1)


def _alikeness(shares: Tensor) -> float:
    """From 0, where each class has words of its own, to 1, where all say much the same."""
    overlap = torch.minimum(shares, _others(shares)).sum(1).mean()
    return float(((overlap - OVERLAP[0]) / (OVERLAP[1] - OVERLAP[0])).clamp(0, 1))


def _contrasted(shares: Tensor) -> Tensor:
    """Where classes are alike, what all of them say would crowd out the few words that tell them apart."""
    own = (shares - _alikeness(shares) * _others(shares)).relu() + 1e-4 * shares
    return F.normalize(own * F.normalize(shares, p=1, dim=0) ** PURITY, p=1)


def _plain(text: str) -> str:
    return " ".join(words_of(text))


def _distinct(drafts: Sequence[Draft], classes: int) -> list[list[Draft]]:
    """Each class's drafts. One that differs from an earlier one only in case or punctuation is left out."""
    first = {_plain(draft.text): draft for draft in reversed(drafts) if draft.text}
    found: list[list[Draft]] = [[] for _ in range(classes)]
    for draft in first.values():
        found[draft.label].append(draft)
    return found
