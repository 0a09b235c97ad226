"""A local autoregressive language model: its loss on a text, and sampling from it."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.pretrained import Pretrained, quick_type
from privateset.models.writing import STOPS, Line, Prompt, is_whole, tidy, without_reasoning
from privateset.system.errors import InputError
from privateset.system.files import StrPath

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP_K = 50
# A text cannot end before this share of its length.
MIN_SHARE = 0.4
# Past this share it stops at the end of a sentence, whose logit is raised by up to `HURRY`.
LATE_SHARE, HURRY = 0.65, 4.0
# Added to the logit of a word that is asked for and not yet written.
NUDGE = 1.0
_WORTH_SHARING = 8
# Plain transformers, in which no row of a batch meets another. A mixture of experts, for one, may route them together.
_PLAIN = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")


class LanguageModel(Pretrained):
    """With `chat`, prompts go through the model's chat template if it has one. Otherwise they are a first line."""

    def __init__(self, source: StrPath | None, device: torch.device, chat: bool = False) -> None:
        super().__init__(source or LANGUAGE_MODEL, "AutoModelForCausalLM", "--model", device, quick_type(device))
        config = self.network.config
        if config.is_encoder_decoder or any("MaskedLM" in name for name in config.architectures or ()):
            raise InputError(f"--model {self.name} does not continue text. Use one that does, as {LANGUAGE_MODEL}.")
        self._chat = chat and bool(self.tokenizer.chat_template)
        # Whether several records may share a pass. bfloat16's round-off is too large for that.
        self.keeps_rows_apart = config.model_type in _PLAIN and self.network.dtype == torch.float32
        self.batch = 128 if device.type == "cpu" else 256
        declared = self.network.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        # A text stops at any of these. In training, it ends with the first.
        self.ends: list[int] = [token for token in dict.fromkeys(ends) if token is not None]
        if not self.ends:
            raise InputError(f"--model {self.name} has no token that ends a text. Use another, as {LANGUAGE_MODEL}.")
        self.end = self.ends[0]
        accepted = inspect.signature(self.network.forward).parameters
        self._cache = "cache" if "cache" in accepted else "past_key_values"  # Renamed during transformers 5.
        # On a slice, the largest product of all would copy the vocabulary's matrix once for each row.
        self.network.get_output_embeddings().register_forward_pre_hook(lambda _, given: (given[0].contiguous(),))

    def _turn(self, text: str) -> str:
        def render(*messages: dict[str, str]) -> str:
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            return self.tokenizer.apply_chat_template(list(messages), **options)

        asked = {"role": "user", "content": text}
        try:  # Without a system message, many templates put in a long one of their own.
            return min(render(asked), render({"role": "system", "content": ""}, asked), key=len)
        except Exception:
            return render(asked)

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        if prompt.pattern:
            return self.tokenizer(prompt.pattern)["input_ids"]
        if self._chat:  # The quotation mark draws the text itself, and not a reply about it.
            return self.tokenizer(f'{self._turn(prompt.text)}"{prompt.opening}', add_special_tokens=False)["input_ids"]
        return self.tokenizer(f"{prompt.text}\n{prompt.opening}")["input_ids"]

    def logits(self, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Tensor:
        """(rows, tokens, vocabulary): for each prompt and text, the guess at each of the text's tokens.

        The texts end together, so a shorter one's guesses begin later.
        """
        ids, mask = self._aligned([[*prompt, *text[:-1]] for prompt, text in rows])
        longest = max(len(text) for _, text in rows)
        return self._forward(ids, mask, use_cache=False, logits_to_keep=longest).logits.float()

    def losses(self, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Tensor:
        """For each prompt and text, the text's negative log-likelihood in nats a token."""
        logits, (targets, scored) = self.logits(rows), self._aligned([text for _, text in rows])
        each = F.cross_entropy(logits.flatten(0, 1), targets.where(scored > 0, -100).flatten(), reduction="none")
        return each.view_as(targets).sum(1) / scored.sum(1)

    def _aligned(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Ids that end together, and the mask of those that are not padding."""
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows], device=self.device)
        return ids.clamp(min=0), (ids >= 0).long()

    def _forward(self, ids: Tensor, mask: Tensor, **options: Any) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self.forward(input_ids=ids, attention_mask=mask, position_ids=positions, **options)

    @cached_property
    def _kinds(self) -> tuple[Tensor, Tensor, Tensor]:
        """Masks of the tokens that open a placeholder, that end a sentence, and that end a line."""
        size = self.network.get_output_embeddings().weight.shape[0]
        spelt = self.tokenizer.batch_decode([[token] for token in range(min(size, len(self.tokenizer)))])
        masks = torch.zeros(3, size, dtype=torch.bool)
        for mask, pattern in zip(masks, (r"[\[{]|__", rf"^ ?[{STOPS}]+\"?$", r"\n"), strict=True):
            mask[: len(spelt)] = torch.tensor([bool(re.search(pattern, token)) for token in spelt])
        opening, stops, breaks = masks.to(self.device)
        return opening, stops, breaks

    def _begin(self, rows: Sequence[Sequence[int]], sharing: bool) -> tuple[Any, Tensor, Tensor]:
        """The cache, the mask and the next token's logits. With `sharing`, a long common start is read once."""
        shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(*(row[:-1] for row in rows), strict=False))))
        shared *= sharing and shared >= _WORTH_SHARING and len(rows) > 1
        (ids, mask), given = self._aligned([row[shared:] for row in rows]), {}
        if shared:
            output = self._forward(*self._aligned([rows[0][:shared]]), use_cache=True, logits_to_keep=1)
            given[self._cache] = getattr(output, self._cache, None) or output.past_key_values
            given[self._cache].reorder_cache(ids.new_zeros(len(rows)))
        mask = F.pad(mask, (shared, 0), value=1)
        output = self._forward(ids, mask, use_cache=True, logits_to_keep=1, **given)
        return getattr(output, self._cache, None) or output.past_key_values, mask, output.logits[:, -1]

    def _next(self, logits: Tensor, drafts: Sequence["_Draft"], temperature: float) -> Tensor:
        """From the likeliest `TOP_K` tokens."""
        opening, stops, _ = self._kinds
        used = torch.tensor([len(draft.ids) / draft.prompt.tokens for draft in drafts], device=self.device)
        early = (used < MIN_SHARE) & torch.tensor([not draft.prompt.pattern for draft in drafts], device=self.device)
        logits[early.nonzero(), self.ends] = -torch.inf
        logits[:, opening] = -torch.inf
        logits[:, stops] += (HURRY * (used - LATE_SHARE).relu() / (1 - LATE_SHARE))[:, None].to(logits.dtype)
        if wanted := [(row, token) for row, draft in enumerate(drafts) for token in draft.wanted()]:
            logits[tuple(zip(*wanted, strict=True))] += NUDGE
        best, among = logits.topk(min(TOP_K, logits.shape[1]))
        return among.gather(1, (best.float() / temperature).softmax(1).multinomial(1))

    @torch.no_grad()
    def write(
        self, prompts: Sequence[Prompt], temperature: float, on_rows: Callable[[list[int]], object] = len
    ) -> list[str]:
        """`on_rows` learns which prompts the next pass has, and is for prompts that must each be read apart.

        Unlike transformers' `generate`, it reads a repeated prompt once, and drops each row at its own length.
        """
        first: dict[tuple[str, str, str], int] = {}
        shared = [first.setdefault((p.text, p.opening, p.pattern), row) for row, p in enumerate(prompts)]
        distinct, drafts = list(first.values()), [_Draft(prompt, self._starts(prompt.words)) for prompt in prompts]
        on_rows(distinct)
        cache, mask, logits = self._begin([self.prompt_ids(prompts[row]) for row in distinct], on_rows is len)
        rows, kept = (
            list(range(len(prompts))),
            torch.tensor([distinct.index(row) for row in shared], device=self.device),
        )
        logits, (_, stops, breaks) = logits[kept], self._kinds
        while True:
            chances = logits.float().log_softmax(1)
            tokens = self._next(logits, [drafts[row] for row in rows], temperature)
            facts = tokens, stops[tokens], breaks[tokens], -chances.gather(1, tokens)
            for row, token, *rest in zip(rows, *(fact[:, 0].tolist() for fact in facts), strict=True):
                drafts[row].add(token, token in self.ends, *rest)
            going = [index for index, row in enumerate(rows) if not drafts[row].done]
            if not going:
                return [self._text(draft) for draft in drafts]
            # Dropping rows copies the whole cache, so a few that are done stay.
            going = going if len(going) < 0.85 * len(rows) else list(range(len(rows)))
            if len(kept := kept[going]) != len(mask) or len(drafts[rows[going[0]]].ids) == 1:
                cache.reorder_cache(kept)
                mask = mask[kept]
            rows, kept = [rows[i] for i in going], torch.arange(len(going), device=self.device)
            mask = F.pad(mask, (0, 1), value=1)
            on_rows(rows)
            logits = self._forward(tokens[going], mask, use_cache=True, **{self._cache: cache}).logits[:, -1]

    def _starts(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """The first token of each, as it would stand after a space, in lower case and with a capital."""
        forms = ([f" {word}", f" {word.capitalize()}"] for word in words)
        return [tuple(ids[0] for ids in self.encoded(both, 1)["input_ids"] if ids) for both in forms]

    def _text(self, draft: "_Draft") -> str:
        reply = self.tokenizer.decode(draft.ids, skip_special_tokens=True)
        if draft.prompt.pattern:
            if not is_whole(line := tidy(reply.partition("\n")[0], cut=not draft.ended)):
                return line
            found = Line(line)
            found.surprise = draft.surprise / len(draft.ids)
            return found
        text = draft.prompt.opening + without_reasoning(reply)
        if self._chat and text.count('"') % 2 and (quoted := tidy(text.rpartition('"')[0], cut=False)):
            return quoted
        return tidy(text, cut=not draft.ended)


@dataclass
class _Draft:
    """A text as it is written. It has `ended` if the model ended it, and is `done` also when it must stop."""

    prompt: Prompt
    starts: list[tuple[int, ...]]
    ids: list[int] = field(default_factory=list)
    ended: bool = False
    done: bool = False
    surprise: float = 0.0

    def wanted(self) -> set[int]:
        return {tokens[0] for tokens in self.starts if tokens and not set(tokens).intersection(self.ids)}

    def add(self, token: int, ends_text: bool, ends_sentence: bool, ends_line: bool, surprise: float) -> None:
        if not self.done:
            self.ids += [token] * (not ends_text)
            self.surprise += surprise
            self.ended = ends_text or (ends_line and bool(self.prompt.pattern))
            share = LATE_SHARE if ends_sentence else 1
            self.done = self.ended or len(self.ids) >= share * self.prompt.tokens
