"""A frozen public text encoder, from texts or from token embeddings to features of unit length."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.encoders.pooling import CONFIG, MEAN, POOLINGS, declared_pooling
from privateset.models.hub import fingerprint_of_weights, label_of, named_by_release
from privateset.models.pretrained import PAD, Pretrained, library, quick_type
from privateset.system.devices import full_precision
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
READ_TOKENS = 128
# Tokens in one forward pass, on a CPU.
_TILE = 1024


def of_equal_length(tokens: Tensor, micro_batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of `tokens` in batches that need no padding, as (their positions, their ids)."""
    lengths = (tokens != PAD).sum(1)
    for length in lengths.unique().tolist():
        for rows in (lengths == length).nonzero()[:, 0].split(max(1, micro_batch_size // (length + 2))):
            yield rows, tokens[rows, :length].long()


def made_with(settings: Mapping[str, Any], model: StrPath | None) -> StrPath:
    """The user's `model`, or else the one in a release's settings. A release cannot name a folder to be read."""
    if model is None and settings["model_is_folder"]:
        raise InputError(f"The release was made with a model in a folder, {settings['model']}. Give it with --model.")
    return model or named_by_release(settings["model"], settings.get("revision"), "--model")


class TextEncoder(Pretrained):
    """`table` is its token embeddings (vocabulary, D), and `width` the length of its features.

    `pooling` is given for a release or a stopped run, which keep theirs. Otherwise it is as the model declares.
    """

    def __init__(
        self, source: StrPath | None, device: torch.device, flag: str = "--model", pooling: str | None = None
    ) -> None:
        super().__init__(source or ENCODER, "AutoModel", flag, device, torch.float32)
        if self.network.config.is_encoder_decoder:
            raise InputError(f"{flag} {self.name} has a decoder too. Use an encoder, such as {ENCODER}.")
        self.table: Tensor = self.network.get_input_embeddings().weight
        self.width: int = self.network.config.hidden_size
        self.micro_batch_size = _TILE if device.type == "cpu" else 32 * _TILE
        framed = self.tokenizer("a", return_special_tokens_mask=True)
        ids, special = torch.tensor(framed["input_ids"]), framed["special_tokens_mask"]
        self._ends = self.table[ids[: special.index(0)]], self.table[ids[len(ids) - special[::-1].index(0) :]]
        self.specials = sum(special)
        self.pooling = pooling or self._declared_pooling()
        self._pool = POOLINGS[self.pooling].apply
        self._check_isolated()
        # Taken now, since adapters may be added later.
        self.weights_fingerprint = fingerprint_of_weights(self.network)
        self.label = label_of(self.name, self.revision)

    def _declared_pooling(self) -> str:
        find = library("transformers").utils.cached_file
        try:
            path = find(self._where, CONFIG, revision=self.revision, _raise_exceptions_for_missing_entries=False)
            return declared_pooling(json.loads(Path(path).read_bytes())) if path else MEAN
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot use the {CONFIG} of {self.flag} {self.name}: {reason(error)}.") from None

    def _check_isolated(self) -> None:
        """On invented tokens: a text's features must not depend on the others in its batch, or on those before it."""
        ids = torch.arange(3 * 6).view(3, 6).mul(37).remainder(len(self.table))
        try:
            together, _, alone = self.of_tokens(ids)[:1], self.of_tokens(ids[1:, :1]), self.of_tokens(ids[:1])
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"{self.flag} {self.name} fails on a short text: {reason(error)}. Try {ENCODER}."
            ) from None
        if not (together - alone).norm() <= 1e-4:
            raise InputError(
                f"{self.flag} {self.name} cannot be shown private records: one text's features depend on the other "
                f"texts. Use another, such as {ENCODER}."
            )

    def settings(self) -> dict[str, Any]:
        """For `recipe.json`."""
        found = {"model": self.name, "model_is_folder": self.local, "fingerprint": self.fingerprint}
        return found | {"revision": self.revision, "weights": self.weights_fingerprint, "pooling": self.pooling}

    def is_like(self, settings: Mapping[str, Any], prefix: str = "") -> bool:
        """Whether it is the encoder whose keys in a release's settings start with `prefix`."""
        if f"{prefix}weights" in settings:
            return self.weights_fingerprint == settings[f"{prefix}weights"]
        return self.fingerprint == settings.get(f"{prefix}fingerprint")  # Older releases know only the token table.

    @cached_property
    def fingerprint(self) -> str:
        """Token embeddings mean something only to the table that they were made for."""
        return hashlib.sha256(self.table.cpu().numpy().tobytes()).hexdigest()[:16]

    def framed(self, embeddings: Tensor) -> Tensor:
        """(N, L, D) between the tokens that the tokenizer puts round every text, such as [CLS] and [SEP]."""
        head, tail = (end.expand(len(embeddings), -1, -1) for end in self._ends)
        return torch.cat([head, embeddings, tail], dim=1)

    def unframed(self, embeddings: Tensor) -> Tensor:
        return embeddings[:, len(self._ends[0]) : embeddings.shape[1] - len(self._ends[1])]

    def pooled(self, embeddings: Tensor, quick: bool = False) -> Tensor:
        """The last layer pooled over the framed tokens, with unit length. `quick` is for public input alone."""
        reduced = quick and quick_type(self.device) == torch.bfloat16
        with torch.autocast(self.device.type, torch.bfloat16) if reduced else full_precision(self.device):
            hidden = self.forward(inputs_embeds=self.framed(embeddings)).last_hidden_state
        return self.pool(hidden)

    def pool(self, hidden: Tensor) -> Tensor:
        """Features from a last layer (N, L, D) with no padding."""
        return F.normalize(self._pool(hidden.float()))

    @torch.no_grad()
    def of_tokens(self, tokens: Tensor, quick: bool = False) -> Tensor:
        """Features (N, width) on the CPU, for rows of ids."""
        found = torch.empty(len(tokens), self.width)
        for rows, ids in of_equal_length(tokens, self.micro_batch_size):
            found[rows] = self.pooled(self.table[ids.to(self.device)], quick).cpu()
        return found

    @torch.no_grad()
    def of_embeddings(self, samples: Tensor) -> Tensor:
        """Features (N, width) on the CPU, for token embeddings (N, L, D) without the special tokens."""
        parts = samples.split(max(1, self.micro_batch_size // samples.shape[1]))
        return torch.cat([self.pooled(part.to(self.device)).cpu() for part in parts])

    def features(self, texts: Sequence[str], most: int = READ_TOKENS) -> Tensor:
        return self.of_tokens(self.tokens(texts, most))

    @cached_property
    def words(self) -> tuple[Tensor, list[str]]:
        """The tokens that are whole words, and their spellings. Joined by spaces, they are read as themselves."""
        ids = sorted(self.tokenizer.get_vocab().values())
        spelt = zip(ids, (text.strip() for text in self.tokenizer.batch_decode([[i] for i in ids])), strict=True)
        words = [(i, word) for i, word in spelt if word.isalpha() and len(word) > 1]
        again = self.encoded([f" {word}" for _, word in words], 2)["input_ids"]
        words = [pair for pair, read in zip(words, again, strict=True) if read == [pair[0]]]
        if len(words) < 1000:
            raise InputError(f"{self.flag} {self.name} has too few whole words to decode into. Try {ENCODER}.")
        return torch.tensor([i for i, _ in words]), [word for _, word in words]
