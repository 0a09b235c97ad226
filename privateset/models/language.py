"""A local autoregressive language model: its loss on a text, and sampling from it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.pretrained import Pretrained, quick_type
from privateset.models.writing import Prompt, tidy, without_reasoning
from privateset.system.errors import InputError
from privateset.system.files import StrPath

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOP_K = 50
# A text cannot end before this share of its length.
LEAST_SHARE = 0.4


class LanguageModel(Pretrained):
    """With `chat`, prompts go through the model's chat template if it has one. Otherwise they are a first line."""

    def __init__(self, source: StrPath | None, device: torch.device, chat: bool = False) -> None:
        super().__init__(source or LANGUAGE_MODEL, "AutoModelForCausalLM", "--model", device, quick_type(device))
        config = self.network.config
        if config.is_encoder_decoder or any("MaskedLM" in name for name in config.architectures or ()):
            raise InputError(f"--model {self.name} does not continue text. Use one that does, as {LANGUAGE_MODEL}.")
        self._chat = chat and bool(self.tokenizer.chat_template)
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
        if self._chat:  # The quotation mark draws the text itself, and not a reply about it.
            return self.tokenizer(f'{self._turn(prompt.text)}"{prompt.opening}', add_special_tokens=False)["input_ids"]
        return self.tokenizer(f"{prompt.text}\n{prompt.opening}")["input_ids"]

    def logits(self, prompts: Sequence[Sequence[int]], text: Tensor) -> Tensor:
        """(prompts, tokens, vocabulary): the model's guess at each token of one `text`, after each prompt."""
        ids, mask = self._aligned([[*prompt, *text[:-1].tolist()] for prompt in prompts])
        return self._forward(ids, mask, use_cache=False, logits_to_keep=len(text)).logits.float()

    def _aligned(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Ids that end together, and the mask of those that are not padding."""
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows], device=self.device)
        return ids.clamp(min=0), (ids >= 0).long()

    def _forward(self, ids: Tensor, mask: Tensor, **options: Any) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self.forward(input_ids=ids, attention_mask=mask, position_ids=positions, **options)

    @torch.no_grad()
    def write(
        self, prompts: Sequence[Prompt], temperature: float, on_rows: Callable[[list[int]], object] = len
    ) -> list[str]:
        """Sample from the likeliest `TOP_K` tokens. `on_rows` learns which prompts the next pass has.

        Unlike transformers' `generate`, it reads a repeated prompt once, and drops each row at its own length.
        """
        first: dict[tuple[str, str], int] = {}
        shared = [first.setdefault((prompt.text, prompt.opening), row) for row, prompt in enumerate(prompts)]
        distinct = list(first.values())
        ids, mask = self._aligned([self.prompt_ids(prompts[row]) for row in distinct])
        on_rows(distinct)
        output = self._forward(ids, mask, use_cache=True, logits_to_keep=1)
        cache = getattr(output, self._cache, None) or output.past_key_values
        rows, written = list(range(len(prompts))), [list[int]() for _ in prompts]
        kept = torch.tensor([distinct.index(row) for row in shared], device=self.device)
        logits = output.logits[kept, -1]
        while True:
            early = [len(written[row]) < LEAST_SHARE * prompts[row].tokens for row in rows]
            logits[torch.tensor(early, device=self.device).nonzero(), self.ends] = -torch.inf
            best, among = logits.topk(TOP_K)
            tokens = among.gather(1, (best.float() / temperature).softmax(1).multinomial(1))
            for row, token in zip(rows, tokens[:, 0].tolist(), strict=True):
                written[row].append(token)
            going = [
                i for i, r in enumerate(rows) if written[r][-1] not in self.ends and len(written[r]) < prompts[r].tokens
            ]
            if not going:
                return [self._text(prompt, ids) for prompt, ids in zip(prompts, written, strict=True)]
            if len(kept := kept[going]) != len(mask) or len(written[rows[0]]) == 1:
                cache.reorder_cache(kept)
                mask = mask[kept]
            rows, kept = [rows[i] for i in going], torch.arange(len(going), device=self.device)
            mask = F.pad(mask, (0, 1), value=1)
            on_rows(rows)
            logits = self._forward(tokens[going], mask, use_cache=True, **{self._cache: cache}).logits[:, -1]

    def _text(self, prompt: Prompt, ids: list[int]) -> str:
        ended = ids[-1] in self.ends
        reply = self.tokenizer.decode(ids[: len(ids) - ended], skip_special_tokens=True)
        text = prompt.opening + without_reasoning(reply)
        if self._chat and text.count('"') % 2 and (quoted := tidy(text.rpartition('"')[0], cut=False)):
            return quoted
        return tidy(text, cut=not ended)
