"""A local autoregressive language model: its loss on a text, and sampling from it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jinja2
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.causal import CausalNetwork, Continuation, LeftPadded
from privateset.models.pretrained import Pretrained, quick_type
from privateset.models.writing import STOPS, Line, Prompt, is_whole, tidy, without_reasoning
from privateset.system.devices import scaled_to_memory
from privateset.system.errors import InputError
from privateset.system.files import StrPath

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each token is drawn from this many of the likeliest.
TOP_K = 50
# A text cannot end before this share of its length, unless it follows a pattern.
MIN_SHARE = 0.4
# Past this share of its length, a text stops at the next end of a sentence.
LATE_SHARE = 0.65
# From there on, the logit of a sentence's end is raised, by this much at the text's full length.
SENTENCE_END_BONUS = 4.0
# This is added to the logit of a word that the prompt asks for, until the word is written.
WANTED_WORD_BONUS = 1.0

# The prompts' common start is read only once if it has at least this many tokens.
MIN_SHARED_TOKENS = 8
# Dropping finished rows copies the whole cache, so they stay in the batch while this share of its rows is unfinished.
_MIN_UNFINISHED_SHARE = 0.85
# Plain transformers, in which no row of a batch meets another. A mixture of experts, for one, may route rows together.
_FAMILIES_THAT_KEEP_ROWS_APART = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
# The target that `F.cross_entropy` leaves out.
_IGNORED_TARGET = -100

# The token ids of a prompt, and those of the text that follows it.
PromptAndText = tuple[Sequence[int], Sequence[int]]


@dataclass(frozen=True)
class _TokenMasks:
    """Masks over the vocabulary. A placeholder, such as [Name], {name} or a blank, is never written."""

    opens_placeholder: Tensor
    ends_sentence: Tensor
    ends_line: Tensor


@dataclass
class _Draft:
    """A text while it is being written.

    Attributes:
        word_starts: For each of the prompt's words, the tokens that can start it. The lower-case one comes first.
        ended: Whether the model itself ended the text.
        done: Whether the text has ended, or has had to stop for its length.
        negative_log_likelihood: The sum over the drawn tokens, in nats, by the model's unadjusted logits.
    """

    prompt: Prompt
    word_starts: list[tuple[int, ...]]
    ids: list[int] = field(default_factory=list)
    ended: bool = False
    done: bool = False
    negative_log_likelihood: float = 0.0

    def wanted_tokens(self) -> set[int]:
        """Return the first token of each of the prompt's words that the text still lacks."""
        return {starts[0] for starts in self.word_starts if starts and set(starts).isdisjoint(self.ids)}

    def add(self, token: int, log_probability: float, ends_text: bool, ends_sentence: bool, ends_line: bool) -> None:
        """Take the next token, and decide whether the text is done."""
        if not ends_text:
            self.ids.append(token)
        self.negative_log_likelihood -= log_probability
        # What follows a pattern is a single line.
        self.ended = ends_text or (ends_line and bool(self.prompt.pattern))
        share_allowed = LATE_SHARE if ends_sentence else 1
        self.done = self.ended or len(self.ids) >= share_allowed * self.prompt.tokens


class LanguageModel(Pretrained):
    """A frozen model that continues text.

    With `chat`, a prompt goes through the model's chat template if it has one. Otherwise it is the text's first line.
    With `trains`, adapters will be trained on it with records.

    Attributes:
        keeps_rows_apart: Whether several records may share a forward pass, because none changes another's result.
        batch: How many prompts `write` should be given at once.
        ends: The tokens at any of which a text ends.
        end: The token that ends a text in training.
    """

    def __init__(self, source: StrPath | None, device: torch.device, chat: bool = False, trains: bool = False) -> None:
        # Records can share a pass only in float32, and on a GPU that gains far more than bfloat16 would.
        dtype = torch.float32 if trains and device.type != "cpu" else quick_type(device)
        super().__init__(source or LANGUAGE_MODEL, "AutoModelForCausalLM", "--model", device, dtype)
        config = self.network.config
        if config.is_encoder_decoder or any("MaskedLM" in name for name in config.architectures or ()):
            raise InputError(f"--model {self.name} does not continue text. Use one that does, as {LANGUAGE_MODEL}.")

        # The round-off of bfloat16 varies with the batch by too much for records to share one.
        is_float32 = self.network.dtype == torch.float32
        self.keeps_rows_apart = is_float32 and config.model_type in _FAMILIES_THAT_KEEP_ROWS_APART
        self.batch = 128 if device.type == "cpu" else scaled_to_memory(256, device)
        self.ends = self._end_tokens()
        self.end = self.ends[0]
        self._chat = chat and bool(self.tokenizer.chat_template)
        self._causal = CausalNetwork(self.network)
        self.network.get_output_embeddings().register_forward_pre_hook(_contiguous_input)

    def _end_tokens(self) -> list[int]:
        declared = self.network.generation_config.eos_token_id
        if not isinstance(declared, list):
            declared = [declared]
        tokens = [token for token in (self.tokenizer.eos_token_id, *declared) if token is not None]
        if not tokens:
            raise InputError(f"--model {self.name} has no token that ends a text. Use another, as {LANGUAGE_MODEL}.")
        return list(dict.fromkeys(tokens))

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """Return the tokens that the model is to continue."""
        if prompt.pattern:
            return self.tokenizer(prompt.pattern)["input_ids"]
        if self._chat:
            # The quotation mark draws out the text itself, and not a reply about it.
            conversation = f'{self._chat_turn(prompt.text, self._sends_empty_system_message)}"{prompt.opening}'
            return self.tokenizer(conversation, add_special_tokens=False)["input_ids"]
        return self.tokenizer(f"{prompt.text}\n{prompt.opening}")["input_ids"]

    def _chat_turn(self, text: str, empty_system_message: bool) -> str:
        """Render a user's message in the chat template, up to where the reply begins."""
        messages = [{"role": "user", "content": text}]
        if empty_system_message:
            messages.insert(0, {"role": "system", "content": ""})
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    @cached_property
    def _sends_empty_system_message(self) -> bool:
        """Whether an empty system message shortens a prompt. Given none, many templates add a long one."""
        without_message = self._chat_turn("Hello.", empty_system_message=False)
        try:
            with_message = self._chat_turn("Hello.", empty_system_message=True)
        except jinja2.TemplateError:  # This is how a template says that it has no system role.
            return False
        return len(with_message) < len(without_message)

    def logits(self, rows: Sequence[PromptAndText]) -> Tensor:
        """Return the logits (rows, tokens, vocabulary) with which the model predicts each token of each text.

        The texts end together, so a shorter text's logits begin later.
        """
        batch = LeftPadded.of([[*prompt, *text[:-1]] for prompt, text in rows], self.device)
        longest_text = max(len(text) for _, text in rows)
        return self._causal.last_logits(batch, longest_text).float()

    def losses(self, rows: Sequence[PromptAndText]) -> Tensor:
        """Return each text's negative log-likelihood after its prompt (rows), in nats per token of that text."""
        logits = self.logits(rows)
        texts = LeftPadded.of([text for _, text in rows], self.device)
        targets = torch.where(texts.mask > 0, texts.ids, _IGNORED_TARGET)
        token_losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return token_losses.view_as(targets).sum(1) / texts.mask.sum(1)

    @torch.no_grad()
    def write(
        self, prompts: Sequence[Prompt], temperature: float, on_rows: Callable[[list[int]], object] | None = None
    ) -> list[str]:
        """Sample one text for each prompt.

        Unlike transformers' `generate`, this reads a repeated prompt once, and drops each row at its own length.

        `on_rows` is for a caller that steers each row. Before each forward pass, it is told the indices of the prompts
        that the pass holds. Different prompts then share no part of a pass, even if they start alike.
        """
        drafts = [_Draft(prompt, self._word_starts(prompt.words)) for prompt in prompts]
        continuation = self._read_prompts(prompts, on_rows)
        # The index of the prompt in each row of the batch.
        batch = list(range(len(prompts)))
        while True:
            batch_drafts = [drafts[index] for index in batch]
            tokens = self._extend(batch_drafts, continuation.logits, temperature)
            if all(draft.done for draft in batch_drafts):
                return [self._text_of(draft) for draft in drafts]

            rows = _rows_to_keep(batch_drafts)
            batch = [batch[row] for row in rows]
            continuation.select(rows)
            if on_rows is not None:
                on_rows(batch)
            continuation.append(tokens[rows])

    def _read_prompts(self, prompts: Sequence[Prompt], on_rows: Callable[[list[int]], object] | None) -> Continuation:
        """Read each distinct prompt once, and return a continuation that has a row for every prompt."""
        wordings = [(prompt.text, prompt.opening, prompt.pattern) for prompt in prompts]
        distinct_wordings = list(dict.fromkeys(wordings))
        distinct_indices = [wordings.index(wording) for wording in distinct_wordings]
        ids = [self.prompt_ids(prompts[index]) for index in distinct_indices]

        if on_rows is None:
            shared_tokens = _tokens_to_share(ids)
        else:
            shared_tokens = 0
            on_rows(distinct_indices)
        continuation = Continuation(self._causal, ids, shared_tokens, self.device)
        continuation.select([distinct_wordings.index(wording) for wording in wordings])
        return continuation

    def _word_starts(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """Return each word's first token as it would stand after a space, as it is spelt and then with a capital."""
        starts = []
        for word in words:
            spellings = self.encoded([f" {word}", f" {word.capitalize()}"], max_tokens=1)["input_ids"]
            starts.append(tuple(ids[0] for ids in spellings if ids))
        return starts

    def _extend(self, drafts: Sequence[_Draft], logits: Tensor, temperature: float) -> Tensor:
        """Draw the next token (N, 1) of each row, and add it to the row's draft unless that is done."""
        log_probabilities = logits.float().log_softmax(1)
        self._adjust_logits(logits, drafts)
        top_logits, top_tokens = logits.topk(min(TOP_K, logits.shape[1]))
        choices = (top_logits.float() / temperature).softmax(1).multinomial(1)
        tokens = top_tokens.gather(1, choices)

        # Each list is one transfer from the device.
        ids = tokens[:, 0].tolist()
        token_log_probabilities = log_probabilities.gather(1, tokens)[:, 0].tolist()
        ends_sentence = self._token_masks.ends_sentence[tokens[:, 0]].tolist()
        ends_line = self._token_masks.ends_line[tokens[:, 0]].tolist()
        for row, draft in enumerate(drafts):
            if not draft.done:
                ends_text = ids[row] in self.ends
                draft.add(ids[row], token_log_probabilities[row], ends_text, ends_sentence[row], ends_line[row])
        return tokens

    def _adjust_logits(self, logits: Tensor, drafts: Sequence[_Draft]) -> None:
        """Change `logits` in place, so that each text has about the length and the words that its prompt asks for."""
        shares_written = torch.tensor([len(draft.ids) / draft.prompt.tokens for draft in drafts], device=self.device)
        has_no_pattern = torch.tensor([not draft.prompt.pattern for draft in drafts], device=self.device)
        too_short_to_end = (shares_written < MIN_SHARE) & has_no_pattern
        logits[too_short_to_end.nonzero(), self.ends] = -torch.inf
        logits[:, self._token_masks.opens_placeholder] = -torch.inf

        sentence_end_bonus = SENTENCE_END_BONUS * (shares_written - LATE_SHARE).relu() / (1 - LATE_SHARE)
        logits[:, self._token_masks.ends_sentence] += sentence_end_bonus[:, None].to(logits.dtype)

        wanted = [(row, token) for row, draft in enumerate(drafts) for token in draft.wanted_tokens()]
        if wanted:
            rows, tokens = zip(*wanted, strict=True)
            logits[rows, tokens] += WANTED_WORD_BONUS

    @cached_property
    def _token_masks(self) -> _TokenMasks:
        # A network often has more outputs than its tokenizer has tokens.
        outputs = self.network.get_output_embeddings().weight.shape[0]
        spellings = self.tokenizer.batch_decode([[token] for token in range(min(outputs, len(self.tokenizer)))])

        def mask_of(pattern: str) -> Tensor:
            mask = torch.zeros(outputs, dtype=torch.bool)
            mask[: len(spellings)] = torch.tensor([bool(re.search(pattern, spelling)) for spelling in spellings])
            return mask.to(self.device)

        return _TokenMasks(
            opens_placeholder=mask_of(r"[\[{]|__"),
            ends_sentence=mask_of(rf"^ ?[{STOPS}]+\"?$"),
            ends_line=mask_of(r"\n"),
        )

    def _text_of(self, draft: _Draft) -> str:
        """Decode and tidy a finished draft."""
        reply = self.tokenizer.decode(draft.ids, skip_special_tokens=True)
        if draft.prompt.pattern:
            return _first_line(reply, draft)

        text = draft.prompt.opening + without_reasoning(reply)
        # A chat prompt ends by opening a quotation. What follows its closing mark is the model's own comment.
        closes_quotation = self._chat and text.count('"') % 2 == 1
        if closes_quotation:
            quoted = tidy(text.rpartition('"')[0], cut=False)
            if quoted:
                return quoted
        return tidy(text, cut=not draft.ended)


def _contiguous_input(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
    """A hook for the output layer. On a slice, its product would copy the vocabulary's matrix once for each row."""
    return (inputs[0].contiguous(),)


def _tokens_to_share(prompts: Sequence[Sequence[int]]) -> int:
    """Return the length of the prompts' common start, or 0 if reading it separately would not save time."""
    if len(prompts) == 1:
        return 0
    # Each prompt keeps its last token, from which its first logits come.
    limit = min(len(prompt) for prompt in prompts) - 1
    length = 0
    while length < limit and all(prompt[length] == prompts[0][length] for prompt in prompts):
        length += 1
    return length if length >= MIN_SHARED_TOKENS else 0


def _rows_to_keep(drafts: Sequence[_Draft]) -> list[int]:
    """Return the rows of a batch that its next pass is to have."""
    unfinished = [row for row, draft in enumerate(drafts) if not draft.done]
    if len(unfinished) < _MIN_UNFINISHED_SHARE * len(drafts):
        return unfinished
    return list(range(len(drafts)))


def _first_line(reply: str, draft: _Draft) -> str:
    """Return the line with which a reply continued a pattern. A whole line carries its negative log-likelihood."""
    text = tidy(reply.partition("\n")[0], cut=not draft.ended)
    if not is_whole(text):
        return text
    line = Line(text)
    line.negative_log_likelihood = draft.negative_log_likelihood / len(draft.ids)
    return line
