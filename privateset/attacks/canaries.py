"""The audit's invented records and models. Each canary has a class of its own, so their vectors barely overlap."""

import random
from pathlib import Path

import torch
from torch import Tensor

from privateset.models.pretrained import library, quietly

SIDE, WORDS, LENGTH = 8, 2000, 6
# Pixels are scaled past the range that a reader allows, so that an image's vector is far above any bound.
GAIN = 100.0
_WIDTH = 256


def images(count: int) -> Tensor:
    return 255 * torch.randint(2, (count, 1, SIDE, SIDE), dtype=torch.uint8)


def texts(count: int) -> list[str]:
    chance = random.Random(int(torch.randint(2**62, ())))
    return [" ".join(f"w{chance.randrange(WORDS)}" for _ in range(LENGTH)) for _ in range(count)]


def with_shared_words(texts: list[str]) -> list[str]:
    """One word that all have, and so is found and counted, and one of each text's own, which must never be."""
    return [f"shared own{index} {text}" for index, text in enumerate(texts)]


def invent_models(folder: Path) -> tuple[Path, Path]:
    """A small language model and an encoder with random weights, which know the canaries' words."""
    transformers, tokenizers = library("transformers"), library("tokenizers")
    words = ["<end>", "<unknown>", *(f"w{index}" for index in range(WORDS))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    sizes = {"vocab_size": len(words), "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": _WIDTH}
    with quietly(transformers):
        networks = {
            "writer": transformers.GPT2LMHeadModel(
                transformers.GPT2Config(**sizes, n_inner=_WIDTH, bos_token_id=0, eos_token_id=0)
            ),
            "encoder": transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=_WIDTH)),
        }
        for name, network in networks.items():
            network.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)
    return folder / "writer", folder / "encoder"


def invent_encoder(folder: Path) -> Path:
    """A small image encoder with random weights. Like the default's first, it has stages whose texture is measured."""
    transformers = library("transformers")
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, _WIDTH], depths=[1, 1], layer_type="basic")
    with quietly(transformers, loading=True):
        transformers.ResNetModel(config).save_pretrained(folder / "encoder")
        transformers.ConvNextImageProcessor().save_pretrained(folder / "encoder")
    return folder / "encoder"
