"""Loading a public model of text, from the hub or from a folder, and tokenising texts for it.

transformers is imported only when it is needed, and its models share no useful type, so they are annotated as `Any`.
"""

import importlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from privateset.models.hub import essential_weights, fetch_config, fetch_optional_file, safe_loading
from privateset.system.devices import has_bfloat16
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath

# Fills a row of token ids after its text has ended.
PAD = -1
# No token is longer than this, so the rest of a long text need not be tokenised.
_MAX_TOKEN_CHARACTERS = 100
# The texts that are tokenised at once, which bounds the memory of the tokenizer's lists.
_TOKENISING_BATCH_SIZE = 1024


def library(name: str) -> Any:
    """Import a library that is slow to import, or that only the `text` extra installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"This needs the {name} package ({reason(error)}). "
            'In privateset\'s clone, run: pip install ".[text]" (the extra is privateset[text]).'
        ) from None


@contextmanager
def quietly(transformers: Any, loading: bool = False) -> Iterator[None]:
    """Silence the messages and warnings of transformers in the block, and with `loading` its progress bars too.

    A message about a record could give away the record's length.
    """
    log = transformers.logging
    verbosity = log.get_verbosity()
    hides_bars = loading and log.is_progress_bar_enabled()
    log.set_verbosity_error()
    if hides_bars:
        log.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.set_verbosity(verbosity)
        if hides_bars:
            log.enable_progress_bar()


def quick_type(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware has instructions for it, and otherwise float32.

    The round-off of bfloat16 is large and varies with the batch, so it is never for a batch of several records.
    """
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


class Pretrained:
    """A frozen transformers network in evaluation mode, with its tokenizer. Code that comes with it is never run.

    Attributes:
        name: A name that is fit to publish. Of a folder, it is only the last part.
        local: Whether the model came from a folder.
        revision: The commit that was loaded from the hub, or None for a folder.
        flag: The flag that named the model, for messages.
        is_as_loaded: Whether the weights are unchanged, so that features may be cached under their fingerprint.
    """

    def __init__(self, source: StrPath, kind: str, flag: str, device: torch.device, dtype: torch.dtype) -> None:
        """`source` is a folder, or a name on the hub that may end in `@revision`. `kind` names an `Auto` class."""
        transformers = library("transformers")
        folder = Path(source).expanduser()
        hub_name, _, wanted_revision = os.fspath(source).partition("@")
        self.device = device
        self.flag = flag
        self.is_as_loaded = True
        self.local = folder.is_dir()
        self.name = folder.resolve().name if self.local else hub_name
        self.revision: str | None = None
        self._location: str | Path = folder if self.local else hub_name

        try:
            # Weights that the files lack are drawn at random, which must not advance the caller's generator.
            with quietly(transformers, loading=True), torch.random.fork_rng([]):
                if not self.local:
                    self.revision = fetch_config(hub_name, wanted_revision or None).parent.name
                options = safe_loading(self._location, self.revision)
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self._location, revision=self.revision, trust_remote_code=False
                )
                network, loading_info = getattr(transformers, kind).from_pretrained(
                    self._location, dtype=dtype, output_loading_info=True, **options
                )
        except Exception as error:  # The libraries raise errors of many types for a model that they cannot load.
            raise InputError(
                f"Cannot load {flag} {source}: {reason(error)}. Give a model's name on the Hugging Face hub, which "
                "needs the network the first time, or a folder that transformers saved with its tokenizer."
            ) from None

        missing = essential_weights(loading_info["missing_keys"])
        if missing:
            raise InputError(
                f"{flag} {source} is not a model of the kind needed: it lacks {missing[0]}. Choose another."
            )
        _turn_off_sparse_attention(network)
        self.network = network.eval().requires_grad_(False).to(device)

    def optional_file(self, filename: str) -> Path | None:
        """Return the path of another of the model's files, or None if the model has no such file."""
        if not self.local:
            return fetch_optional_file(self.name, self.revision, filename)
        path = Path(self._location, filename)
        return path if path.is_file() else None

    def check_room(self, tokens: int, fix: str) -> None:
        """Refuse more tokens than the model has positions. `fix` tells the user how to need fewer."""
        positions = getattr(self.network.config, "max_position_embeddings", 10**9)
        room = min(positions, self.tokenizer.model_max_length)
        if tokens > room:
            raise InputError(f"{self.name} takes {room:,} tokens, and this needs {tokens:,}. {fix}")

    def encoded(self, texts: Sequence[str], max_tokens: int) -> Any:
        """Tokenise the start of each text, and return the tokenizer's own result, whose `input_ids` are lists.

        No special token is added, and what looks like one in a text stays text.
        """
        starts = [text[: max_tokens * _MAX_TOKEN_CHARACTERS] for text in texts]
        with quietly(library("transformers")):
            return self.tokenizer(
                starts, add_special_tokens=False, split_special_tokens=True, truncation=True, max_length=max_tokens
            )

    def tokens(self, texts: Sequence[str], max_tokens: int) -> Tensor:
        """Return the texts' first token ids (N, max_tokens), with `PAD` after the end of each text."""
        tokens = torch.full((len(texts), max_tokens), PAD, dtype=torch.int32)
        for start in range(0, len(texts), _TOKENISING_BATCH_SIZE):
            batch = self.encoded(texts[start : start + _TOKENISING_BATCH_SIZE], max_tokens)
            for row, ids in enumerate(batch["input_ids"], start):
                tokens[row, : len(ids)] = torch.tensor(ids, dtype=torch.int32)
        return tokens


def _turn_off_sparse_attention(network: Any) -> None:
    """Give BigBird full attention from the start.

    It would switch to full attention for good at the first short text, so one record would change all later ones.
    """
    if getattr(network.config, "attention_type", None) != "block_sparse":
        return
    for module in network.modules():
        if hasattr(module, "set_attention_type"):
            module.set_attention_type("original_full")
