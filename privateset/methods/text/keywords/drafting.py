"""A public model writes drafts from each class's terms. This is post-processing, and the model never sees a record."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from privateset.methods.text.calling import CalledModels, SilentModelError
from privateset.methods.text.descriptions import class_descriptions
from privateset.methods.text.keywords.profiles import Profiles, contrasted
from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import as_written, content_words, is_phrase, joined, partners, words_of
from privateset.models.language import LanguageModel
from privateset.models.writing import STOPS, Line, Prompt, is_whole
from privateset.system.devices import seeded
from privateset.system.labelling import Labelling, as_words
from privateset.system.method_options import KeywordOptions

DEFAULT_WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TERMS_PER_DRAFT = 5
MAX_TOKENS_PER_TERM = 20
EXAMPLES_PER_PROMPT = 3
MIN_WORDS = 3
MAX_ROUNDS = 4  # A class that is still short of texts gets more drafts in each further round.


class Example(NamedTuple):
    """Shows a small model the form of its task: some words between commas, and a text that uses them."""

    words: str
    text: str


# These are on subjects that are unlikely to be the records'.
_DEFAULT_EXAMPLES = (
    Example("kettle, leaks, why, new", "Why does my new kettle leak so much?"),
    Example("garden, calm, truly, walk", "The garden makes for a truly calm walk."),
    Example("bicycle, not, fix, chain", "My bicycle is not moving. How do I fix the chain?"),
)


class Draft(NamedTuple):
    """`text` is empty if it was not fit to release. `negative_log_likelihood` is per token, and 0 from a server."""

    label: int
    text: str
    negative_log_likelihood: float


class _Request(NamedTuple):
    label: int
    terms: list[str]


def _plain(text: str) -> str:
    return " ".join(words_of(text))


def distinct_drafts(drafts: Sequence[Draft], classes: int) -> list[list[Draft]]:
    """Each class's drafts. One that differs from an earlier one only in case or punctuation is left out."""
    earliest = {_plain(draft.text): draft for draft in reversed(drafts) if draft.text}
    by_class: list[list[Draft]] = [[] for _ in range(classes)]
    for draft in earliest.values():
        by_class[draft.label].append(draft)
    return by_class


def _draw_terms(shares: Tensor, drafts: int) -> list[list[int]]:
    """The indices of each draft's terms. A term comes about as often as its share says, and never twice in a draft."""
    # Systematic sampling: evenly spaced points on the shares, which are laid end to end in a random order.
    slots = drafts * TERMS_PER_DRAFT
    order = torch.randperm(len(shares))
    points = (torch.arange(slots) + torch.rand(())) / slots * shares.sum()
    picks = order[torch.searchsorted(shares[order].cumsum(0), points).clamp(max=len(shares) - 1)]
    # A term's picks are neighbours, so each draft takes one from each stretch.
    stretches = picks.view(TERMS_PER_DRAFT, drafts)
    by_draft = torch.stack([stretch[torch.randperm(drafts)] for stretch in stretches]).T
    return [list(dict.fromkeys(terms[torch.randperm(len(terms))].tolist())) for terms in by_draft]


def _examples_of(texts: Sequence[str]) -> list[Example]:
    """The user's public texts, each with its longest words."""
    examples = []
    for text in texts:
        longest_words = sorted(content_words(text), key=len, reverse=True)[:TERMS_PER_DRAFT]
        examples.append(Example(", ".join(longest_words), text))
    return examples


class Drafter:
    """Has the drafts written. A class's name serves as a term only where the records give it too few."""

    def __init__(
        self, options: KeywordOptions, labelling: Labelling, screen: Screen, device: torch.device, seed: int
    ) -> None:
        self.options = options
        self.screen = screen
        self.models = CalledModels(options, device, DEFAULT_WRITER)
        self._classes = labelling.classes
        self._described_words = [content_words(text) for text in class_descriptions(labelling, options.describe)]
        self._device = device
        self._seed = seed
        self._examples = _examples_of(options.examples) if options.examples else list(_DEFAULT_EXAMPLES)
        self._plain_examples = {_plain(example.text) for example in self._examples}
        if isinstance(self.models.writer, LanguageModel):
            self._check_room(self.models.writer)

    def _check_room(self, model: LanguageModel) -> None:
        longest = sorted(self._examples, key=lambda example: -len(example.text))[:EXAMPLES_PER_PROMPT]
        prompt_tokens = len(model.prompt_ids(self._prompt([], longest))) + MAX_TOKENS_PER_TERM * TERMS_PER_DRAFT
        model.check_room(
            prompt_tokens + self.options.max_tokens, "Lower --max-tokens, or shorten --about or --examples."
        )

    def _instruction(self, about: str, words: Sequence[str], examples: Sequence[Example]) -> str:
        """The request as a server's model gets it."""
        instruction = f"Write one short example of: {about}." if about else "Write one short text."
        if self.options.examples:
            instruction += " Its style is that of these: " + " ".join(f'"{example.text}"' for example in examples)
        if words:
            instruction += f" Use these words, and write in their language: {', '.join(words)}."
        return instruction

    def _pattern(self, about: str, words: Sequence[str], examples: Sequence[Example]) -> str:
        """The same request as a list of examples, for a small local model to continue."""
        opening = "".join(f"Words: {example.words}\nText: {example.text}\n" for example in examples)
        if about:
            heading = f"{about[:1].upper()}{about[1:]}. Each uses all its words.\n"
            # Our own examples are of another kind than the heading says, so they come before it.
            opening = heading + opening if self.options.examples else f"{opening}\n{heading}"
        return f"{opening}Words: {', '.join(words)}\nText:"

    def _prompt(self, terms: Sequence[str], examples: Sequence[Example]) -> Prompt:
        about = (self.options.about or "").rstrip(".")
        words = tuple(map(as_written, terms))
        instruction = self._instruction(about, words, examples)
        return Prompt(instruction, self.options.max_tokens, pattern=self._pattern(about, words, examples), words=words)

    def _is_fit(self, text: str) -> bool:
        if not is_whole(text) or len(words_of(text)) < MIN_WORDS:
            return False
        if not self.models.is_remote and text.rstrip("\"”') ")[-1:] not in STOPS:
            return False
        if _plain(text) in self._plain_examples or "Words:" in text or "Text:" in text:
            return False
        return self.screen.passes(text)

    def write(self, sets_of_terms: Sequence[Sequence[str]]) -> list[str]:
        """A text from each set of terms. It is empty unless it is whole, new and fit to release."""
        rng = random.Random(int(torch.randint(2**62, ())))
        examples = rng.sample(self._examples, min(EXAMPLES_PER_PROMPT, len(self._examples)))
        prompts = [self._prompt(terms, examples) for terms in sets_of_terms]
        texts = self.models.writer.write(prompts, self.options.temperature)
        return [text if self._is_fit(text) else "" for text in texts]

    def _requests(self, profiles: Profiles, counts: Sequence[int], round_number: int) -> list[_Request]:
        """The terms of so many drafts of each class. They follow from the seed, so a resumed run gets the same."""
        requests = []
        if not profiles.terms:
            for label, count in enumerate(counts):
                words = self._described_words[label] or content_words(as_words(self._classes[label]))
                requests += [_Request(label, words[:TERMS_PER_DRAFT])] * count
            return requests

        shares = contrasted(profiles.word_shares())
        with seeded(self._device, self._seed, "terms", round_number):
            drawn = {label: _draw_terms(shares[label], count) for label, count in enumerate(counts) if count}
        phrases = [term for term in profiles.terms if is_phrase(term)]
        wordless = set(profiles.wordless_classes())
        faint = set(profiles.faint_classes())
        rng = random.Random(f"{self._seed} {round_number}")
        for label, indices_by_draft in drawn.items():
            partner_of = partners(phrases, dict(zip(profiles.terms, shares[label].tolist(), strict=True)))
            for indices in indices_by_draft:
                words = [profiles.terms[index] for index in indices]
                words += [partner_of[word] for word in words if word in partner_of]
                if self._described_words[label]:
                    words = self._with_description(words, label, label in wordless, rng)
                elif label in faint and len(self._classes) > 1:
                    words = self._with_name(words, label, rng)
                requests.append(_Request(label, joined(words, phrases)))
        return requests

    def _with_description(self, words: list[str], label: int, are_guesses: bool, rng: random.Random) -> list[str]:
        """A draft's words with one from its class's description or, if they are guesses, with only such words."""
        described_words = self._described_words[label]
        if are_guesses:
            return rng.sample(described_words, min(TERMS_PER_DRAFT, len(described_words)))
        return [rng.choice(described_words), *words]

    def _with_name(self, words: list[str], label: int, rng: random.Random) -> list[str]:
        """A draft's words with one from its class's name, in place of the last. A code, such as C07, has none."""
        named_words = [word for word in content_words(as_words(self._classes[label])) if word.isalpha()]
        if not named_words:
            return words
        return [rng.choice(named_words), *words[: TERMS_PER_DRAFT - 1]]

    def _answer(self, requests: Sequence[_Request], drafts_before: int) -> list[Draft]:
        with seeded(self._device, self._seed, "draft", drafts_before):
            texts = self.write([request.terms for request in requests])
        drafts = []
        for request, text in zip(requests, texts, strict=True):
            drafts.append(
                Draft(request.label, str(text), text.negative_log_likelihood if isinstance(text, Line) else 0.0)
            )
        return drafts

    def draft(self, profiles: Profiles, quotas: Sequence[int], drafts: list[Draft]) -> Iterator[int]:
        """Add to `drafts` a batch at a time, going on after those that it has, and yield each batch's size."""
        round_start = 0
        for round_number in range(MAX_ROUNDS):
            earlier = distinct_drafts(drafts[:round_start], len(quotas))
            shortfalls = [max(0, quota - len(texts)) for quota, texts in zip(quotas, earlier, strict=True)]
            counts = [shortfall * (self.options.drafts + round_number) for shortfall in shortfalls]
            requests = self._requests(profiles, counts, round_number)
            batches = max(1, math.ceil(len(requests) / self.models.writer.batch))
            batch_size = math.ceil(len(requests) / batches)  # The batches are even, so the last is not tiny.
            while len(drafts) < round_start + len(requests):
                done = len(drafts) - round_start
                batch = requests[done : done + batch_size]
                drafts.extend(self._answer(batch, len(drafts)))
                yield len(batch)
            round_start += len(requests)

        if not any(draft.text for draft in drafts):
            drafts.clear()  # The caller saves this, so that a resumed run tries afresh.
            yield 0
            raise SilentModelError("the model gives no whole text that is fit to release")
