"""The audit's invented records and models. Each canary has a class of its own, so their vectors barely overlap."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from privateset.methods.auditing import CANARY_WORDS
from privateset.models.classifiers import as_pixels
from privateset.models.pretrained import library, quietly

SIDE = 8
VOCABULARY = 2000
GAIN = 100.0  # Pixels are scaled past the range that a reader allows, so that an image's vector is far above any bound.
MODEL_WIDTH = 256


def images(count: int) -> Tensor:
    """Random black and white images, as bytes (count, 1, `SIDE`, `SIDE`)."""
    return 255 * torch.randint(2, (count, 1, SIDE, SIDE), dtype=torch.uint8)


def amplified(x: Tensor) -> Tensor:
    """Images with black at −`GAIN` and white at `GAIN`."""
    return GAIN * (2 * as_pixels(x) - 1)


def texts(count: int) -> list[str]:
    """Texts of random words, which the invented models know."""
    rng = random.Random(int(torch.randint(2**62, ())))
    return [" ".join(f"w{rng.randrange(VOCABULARY)}" for _ in range(CANARY_WORDS)) for _ in range(count)]


def with_shared_words(canaries: list[str]) -> list[str]:
    """The texts with one word that all have, and so is found and counted, and one of their own, which must never be."""
    return [f"shared own{index} {text}" for index, text in enumerate(canaries)]


def invent_models(folder: Path) -> tuple[Path, Path]:
    """Save a small language model and a text encoder with random weights, and return their folders."""
    transformers = library("transformers")
    tokenizers = library("tokenizers")
    words = ["<end>", "<unknown>", *(f"w{index}" for index in range(VOCABULARY))]
    ids = {word: index for index, word in enumerate(words)}
    word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unknown>"))
    word_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, eos_token="<end>")

    sizes = {"vocab_size": len(words), "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": MODEL_WIDTH}
    with quietly(transformers):
        writer_config = transformers.GPT2Config(**sizes, n_inner=MODEL_WIDTH, bos_token_id=0, eos_token_id=0)
        encoder_config = transformers.BertConfig(**sizes, intermediate_size=MODEL_WIDTH)
        networks = {
            "writer": transformers.GPT2LMHeadModel(writer_config),
            "encoder": transformers.BertModel(encoder_config),
        }
        for name, network in networks.items():
            network.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)
    return folder / "writer", folder / "encoder"


def invent_encoder(folder: Path) -> Path:
    """Save a small image encoder with random weights, and return its folder.

    Like the first of the default encoders, it has stages whose texture is measured.
    """
    transformers = library("transformers")
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, MODEL_WIDTH], depths=[1, 1], layer_type="basic"
    )
    with quietly(transformers, loading=True):
        transformers.ResNetModel(config).save_pretrained(folder / "encoder")
        transformers.ConvNextImageProcessor().save_pretrained(folder / "encoder")
    return folder / "encoder"


@dataclass(frozen=True)
class Kit:
    """The `AuditKit` that a method is offered. Its models are saved in `folder` when they are asked for."""

    canaries: int
    folder: Path

    def text_models(self) -> tuple[Path, Path]:
        return invent_models(self.folder)

    def image_encoder(self) -> Path:
        return invent_encoder(self.folder)
