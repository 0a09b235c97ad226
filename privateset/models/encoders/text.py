"""A frozen public text encoder, which maps texts or token embeddings to features of length 1.

A release's settings are JSON, so their values are annotated as `Any`.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.encoders import ISOLATION_TOLERANCE
from privateset.models.encoders.onednn import on_onednn
from privateset.models.encoders.pooling import MEAN, POOLING_FILE, POOLINGS, declared_pooling
from privateset.models.hub import FINGERPRINT_LENGTH, fingerprint_of_weights, label_of, named_by_release
from privateset.models.pretrained import PAD, Pretrained, library, quick_type, quietly
from privateset.system.devices import full_precision, scaled_to_memory
from privateset.system.errors import InputError, reason
from privateset.system.feature_cache import cached_rows
from privateset.system.files import StrPath

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# How many tokens of a text are read, unless `--max-tokens` says otherwise.
READ_TOKENS = 128
# A longer text is read in windows of this many tokens, which is the length that sentence encoders are trained on.
WINDOW_TOKENS = 128
_TEXTS_WINDOWED_AT_ONCE = 4096

# How many tokens go through the encoder at once.
_CPU_MICRO_BATCH_TOKENS = 1024
_GPU_MICRO_BATCH_TOKENS = 32 * 1024
# In sizing a micro-batch, each text is taken to get this many special tokens, such as [CLS] and [SEP].
_USUAL_SPECIAL_TOKENS = 2
# Samples cannot be decoded into a vocabulary with fewer whole words.
_MIN_WHOLE_WORDS = 1000


def of_equal_length(tokens: Tensor, micro_batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Split padded rows of token ids (N, L) into batches that need no padding, of about `micro_batch_size` tokens.

    Yields each batch's row numbers and its ids. Without padding, no text's length affects another text's features.
    """
    lengths = (tokens != PAD).sum(1)
    for length in lengths.unique().tolist():
        rows_of_this_length = (lengths == length).nonzero()[:, 0]
        texts_at_once = max(1, micro_batch_size // (length + _USUAL_SPECIAL_TOKENS))
        for rows in rows_of_this_length.split(texts_at_once):
            yield rows, tokens[rows, :length].long()


def made_with(settings: Mapping[str, Any], model: StrPath | None) -> StrPath:
    """Return where to load a release's encoder from: the user's `model`, or else the hub model in its settings.

    A release cannot have a folder read.
    """
    if model is None and settings["model_is_folder"]:
        raise InputError(f"The release was made with a model in a folder, {settings['model']}. Give it with --model.")
    if model:
        return model
    return named_by_release(settings["model"], settings.get("revision"), "--model")


class TextEncoder(Pretrained):
    """A frozen transformer whose last layer is pooled into one vector of length 1 for each text.

    Attributes:
        table: The token embeddings (vocabulary, D).
        width: The number of features.
        micro_batch_size: How many tokens go through the network at once.
        specials: How many special tokens the tokenizer puts around a text.
        pooling: A key of `POOLINGS`.
        weights_fingerprint: A hash of all the weights as they were loaded.
        label: The name, with the revision if the model is from the hub.
    """

    def __init__(
        self, source: StrPath | None, device: torch.device, flag: str = "--model", pooling: str | None = None
    ) -> None:
        """`pooling` is given for a release or a stopped run, which keep theirs. Otherwise the model declares it."""
        super().__init__(source or ENCODER, "AutoModel", flag, device, torch.float32)
        if self.network.config.is_encoder_decoder:
            raise InputError(f"{flag} {self.name} has a decoder too. Use an encoder, such as {ENCODER}.")
        self.label = label_of(self.name, self.revision)
        self.table: Tensor = self.network.get_input_embeddings().weight
        self.width: int = self.network.config.hidden_size
        self.micro_batch_size = _CPU_MICRO_BATCH_TOKENS
        if device.type != "cpu":
            self.micro_batch_size = scaled_to_memory(_GPU_MICRO_BATCH_TOKENS, device)

        # A text of one letter shows which special tokens go before and after every text.
        example = self.tokenizer("a", return_special_tokens_mask=True)
        ids = torch.tensor(example["input_ids"])
        is_special = example["special_tokens_mask"]
        text_start = is_special.index(0)
        text_end = len(ids) - is_special[::-1].index(0)
        self._prefix = self.table[ids[:text_start]]
        self._suffix = self.table[ids[text_end:]]
        self.specials = sum(is_special)

        # It keeps the weights laid out, so it serves only while they are as loaded.
        self._on_onednn = on_onednn(device)
        self.pooling = pooling or self._declared_pooling()
        self._check_isolated()
        # This is taken now, since adapters may be added later.
        self.weights_fingerprint = fingerprint_of_weights(self.network)

    def _declared_pooling(self) -> str:
        try:
            path = self.optional_file(POOLING_FILE)
            if path is None:
                return MEAN
            return declared_pooling(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot use the {POOLING_FILE} of {self.flag} {self.name}: {reason(error)}.") from None

    def _check_isolated(self) -> None:
        """Refuse a network whose features for a text depend on the rest of its batch, or on the batches before it.

        The tokens are invented: three texts of six, spread over the vocabulary.
        """
        ids = torch.arange(3 * 6).view(3, 6).mul(37).remainder(len(self.table))
        try:
            in_company = self._encoded(ids)[:1]
            # Very short texts come in between, as some networks change their mode for good when they meet one.
            self._encoded(ids[1:, :1])
            alone = self._encoded(ids[:1])
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"{self.flag} {self.name} fails on a short text: {reason(error)}. Try {ENCODER}."
            ) from None
        if not (in_company - alone).norm() <= ISOLATION_TOLERANCE:  # A NaN is refused too.
            raise InputError(
                f"{self.flag} {self.name} cannot be shown private records: one text's features depend on the other "
                f"texts. Use another, such as {ENCODER}."
            )

    def settings(self) -> dict[str, Any]:
        """Return what `recipe.json` records of this encoder."""
        return {
            "model": self.name,
            "model_is_folder": self.local,
            "fingerprint": self.fingerprint,
            "revision": self.revision,
            "weights": self.weights_fingerprint,
            "pooling": self.pooling,
        }

    def is_like(self, settings: Mapping[str, Any], prefix: str = "") -> bool:
        """Whether this is the encoder whose keys in a release's settings start with `prefix`."""
        if f"{prefix}weights" in settings:
            return self.weights_fingerprint == settings[f"{prefix}weights"]
        # Older releases know only the token table.
        return self.fingerprint == settings.get(f"{prefix}fingerprint")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the token table. Released token embeddings mean something only beside their own table."""
        return hashlib.sha256(self.table.cpu().numpy().tobytes()).hexdigest()[:FINGERPRINT_LENGTH]

    def features(self, texts: Sequence[str], max_tokens: int = READ_TOKENS) -> Tensor:
        """Return the features (N, width) of the texts' first tokens, on the CPU."""
        return self.of_tokens(self.tokens(texts, max_tokens))

    def windowed_features(self, texts: Sequence[str], max_tokens: int, window: int = WINDOW_TOKENS) -> Tensor:
        """Return `features` of texts of any length: the mean over a text's windows by their lengths, scaled to 1."""
        features = torch.zeros(len(texts), self.width)
        for start in range(0, len(texts), _TEXTS_WINDOWED_AT_ONCE):
            tokens = self.tokens(texts[start : start + _TEXTS_WINDOWED_AT_ONCE], max_tokens)
            first_windows, *later_windows = tokens.split(window, dim=1)
            # A text without tokens still has one window.
            sums = self.of_tokens(first_windows) * (first_windows != PAD).sum(1, keepdim=True).clamp(min=1)
            for windows in later_windows:
                lengths = (windows != PAD).sum(1)
                is_used = lengths > 0
                sums[is_used] += self.of_tokens(windows[is_used]) * lengths[is_used, None]
            features[start : start + len(tokens)] = F.normalize(sums)
        return features

    def of_tokens(self, tokens: Tensor, quick: bool = False) -> Tensor:
        """Return the features (N, width) of padded rows of token ids, on the CPU. `quick` is as in `pooled`."""
        if quick or not self.is_as_loaded:
            return self._encoded(tokens, quick)
        return cached_rows(self._identity, tokens, self.width, self._encoded)

    def _identity(self) -> str:
        """The weights, and all else that shows in an invented text's features, such as the pooling."""
        example = self._encoded(torch.arange(6)[None])
        return f"{self.weights_fingerprint} {hashlib.sha256(example.numpy().tobytes()).hexdigest()}"

    @torch.no_grad()
    def _encoded(self, tokens: Tensor, quick: bool = False) -> Tensor:
        features = torch.empty(len(tokens), self.width)
        onednn_block = self._on_onednn if self.is_as_loaded else on_onednn(self.device)
        with onednn_block:
            for rows, ids in of_equal_length(tokens, self.micro_batch_size):
                features[rows] = self.pooled(self.table[ids.to(self.device)], quick).cpu()
        return features

    @torch.no_grad()
    def of_embeddings(self, samples: Tensor) -> Tensor:
        """Return the features (N, width) of token embeddings (N, L, D) without the special tokens, on the CPU."""
        micro_batches = samples.split(max(1, self.micro_batch_size // samples.shape[1]))
        return torch.cat([self.pooled(batch.to(self.device)).cpu() for batch in micro_batches])

    def pooled(self, embeddings: Tensor, quick: bool = False) -> Tensor:
        """Return the features (N, width) of token embeddings (N, L, D) without the special tokens, differentiably.

        `quick` allows bfloat16, whose round-off varies with the batch. It is for public input alone.
        """
        with self._precision(quick), quietly(library("transformers")):
            hidden = self.network(inputs_embeds=self.framed(embeddings)).last_hidden_state
        return self.pool(hidden)

    def _precision(self, quick: bool) -> AbstractContextManager[object]:
        if quick and quick_type(self.device) == torch.bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return full_precision(self.device)

    def pool(self, hidden: Tensor) -> Tensor:
        """Turn a last layer (N, L, width) with no padding into features (N, width) of length 1."""
        return F.normalize(POOLINGS[self.pooling].apply(hidden.float()))

    def framed(self, embeddings: Tensor) -> Tensor:
        """Put token embeddings (N, L, D) between those of the special tokens, such as [CLS] and [SEP]."""
        prefix = self._prefix.expand(len(embeddings), -1, -1)
        suffix = self._suffix.expand(len(embeddings), -1, -1)
        return torch.cat([prefix, embeddings, suffix], dim=1)

    def unframed(self, embeddings: Tensor) -> Tensor:
        """Undo `framed`."""
        return embeddings[:, len(self._prefix) : embeddings.shape[1] - len(self._suffix)]

    @cached_property
    def words(self) -> tuple[Tensor, list[str]]:
        """The ids of the tokens that are whole words, and their spellings.

        A text of these words, joined by spaces, is tokenised into the same tokens again.
        """
        ids = sorted(self.tokenizer.get_vocab().values())
        spellings = [text.strip() for text in self.tokenizer.batch_decode([[token] for token in ids])]
        candidates = {
            token: spelling
            for token, spelling in zip(ids, spellings, strict=True)
            if spelling.isalpha() and len(spelling) > 1
        }

        if not candidates:
            return torch.zeros(0, dtype=torch.int64), []

        # Two tokens are enough to see whether a spelling is read back as its one token.
        read_back = self.encoded([f" {spelling}" for spelling in candidates.values()], max_tokens=2)["input_ids"]
        word_ids = [token for token, tokens_read in zip(candidates, read_back, strict=True) if tokens_read == [token]]
        return torch.tensor(word_ids, dtype=torch.int64), [candidates[token] for token in word_ids]

    def check_has_words(self) -> None:
        """Refuse an encoder that samples could not be decoded into."""
        _, spellings = self.words
        if len(spellings) < _MIN_WHOLE_WORDS:
            raise InputError(f"{self.flag} {self.name} has too few whole words to decode into. Try {ENCODER}.")
