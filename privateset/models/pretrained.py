"""Loading public models for text, by name or from a folder."""

import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from privateset.models.hub import fetch_config, safe_loading
from privateset.system.devices import has_bfloat16
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath

# Fills a row of token ids after its text.
PAD = -1
# No token is longer, so the rest of a text need not be tokenised.
_TOKEN_CHARACTERS = 100


def library(name: str) -> Any:
    """A library that is slow to import, or that only the `text` extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This needs the {name} package ({reason(error)}). "
            'In privateset\'s clone, run: pip install ".[text]" (the extra is privateset[text]).'
        ) from None


@contextmanager
def quietly(transformers: Any, loading: bool = False) -> Iterator[None]:
    """Without the library's messages and bars. About a record, a message could give away its length."""
    log = transformers.logging
    level, bars = log.get_verbosity(), loading and log.is_progress_bar_enabled()
    log.set_verbosity_error()
    if bars:
        log.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


def quick_type(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Its round-off is large, so it is never for a batch of several records."""
    native = torch.cuda.is_bf16_supported() if device.type == "cuda" else has_bfloat16(device)
    return torch.bfloat16 if native else torch.float32


class Pretrained:
    """A frozen network and its tokenizer. `name` is fit to publish: of a folder, only its last part.

    A name on the hub may end in `@revision`. Code that comes with a model is never run.
    """

    def __init__(self, source: StrPath, kind: str, flag: str, device: torch.device, dtype: torch.dtype) -> None:
        transformers, folder = library("transformers"), Path(source).expanduser()
        self.local, self.device, self.flag = folder.is_dir(), device, flag
        name, _, wanted_revision = os.fspath(source).partition("@")
        self.name = folder.resolve().name if self.local else name
        self._where = where = folder if self.local else name
        self.revision: str | None = None
        try:
            with quietly(transformers, loading=True), torch.random.fork_rng([]):
                if not self.local:
                    self.revision = fetch_config(name, wanted_revision or None).parent.name
                safely = safe_loading(where, self.revision)
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                    where, revision=self.revision, trust_remote_code=False
                )
                network, report = getattr(transformers, kind).from_pretrained(
                    where, dtype=dtype, output_loading_info=True, **safely
                )
        except Exception as error:
            raise InputError(
                f"Cannot load {flag} {source}: {reason(error)}. Give a model's name on the Hugging Face hub, which "
                "needs the network the first time, or a folder that transformers saved with its tokenizer."
            ) from None
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise InputError(
                f"{flag} {source} is not a model of the kind needed: it lacks {missing[0]}. Choose another."
            )
        if getattr(network.config, "attention_type", None) == "block_sparse":
            # BigBird would switch to this for good at the first short text, and so change the later ones.
            for module in network.modules():
                getattr(module, "set_attention_type", str)("original_full")
        self.network = network.eval().requires_grad_(False).to(device)

    def forward(self, **inputs: Any) -> Any:
        with quietly(library("transformers")):
            return self.network(**inputs)

    def check_room(self, tokens: int, fix: str) -> None:
        """Refuse more tokens than the model has positions."""
        room = min(getattr(self.network.config, "max_position_embeddings", 10**9), self.tokenizer.model_max_length)
        if tokens > room:
            raise InputError(f"{self.name} takes {room:,} tokens, and this needs {tokens:,}. {fix}")

    def encoded(self, texts: Sequence[str], most: int) -> Any:
        """Each text's first tokens. What looks like a special token in a text stays text."""
        cut = [text[: most * _TOKEN_CHARACTERS] for text in texts]
        options = {"add_special_tokens": False, "split_special_tokens": True, "truncation": True, "max_length": most}
        with quietly(library("transformers")):
            return self.tokenizer(cut, **options)

    def tokens(self, texts: Sequence[str], most: int) -> Tensor:
        """(N, most) token ids, filled with `PAD`."""
        found = torch.full((len(texts), most), PAD, dtype=torch.int32)
        for start in range(0, len(texts), 1024):
            for row, ids in enumerate(self.encoded(texts[start : start + 1024], most)["input_ids"], start):
                found[row, : len(ids)] = torch.tensor(ids, dtype=torch.int32)
        return found
