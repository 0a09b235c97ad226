"""The checks' records and models. The models have random weights, and on a GPU the shapes of the default ones."""

import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import baselines
import torch
from torch import Tensor

from privateset.models.pretrained import library, quietly

CLASSES = 4
WORDS = ("water", "garden", "letter", "train", "music", "window", "table", "river", "bread", "paper", "light", "stone")
TINY_TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
# The shapes of DINOv2-small, all-MiniLM-L6-v2 and SmolLM2-135M.
DINO = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
SMOLLM = {
    "hidden_size": 576,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "intermediate_size": 1536,
    "vocab_size": 49_152,
}


@dataclass(frozen=True)
class Inputs:
    """`folder` holds the models, once `invent_models` has run. `device` is as `--device` names it."""

    folder: Path
    device: str

    @property
    def is_tiny(self) -> bool:
        return self.device == "cpu"

    @property
    def image_encoders(self) -> list[Path]:
        names = ("resnet", "dino") if self.is_tiny else ("resnet", "dino", "vit")
        return [self.folder / name for name in names]

    @property
    def encoder_size(self) -> int:
        return 28 if self.is_tiny else 112

    @property
    def text_encoder(self) -> Path:
        return self.folder / "encoder"

    @property
    def writer(self) -> Path:
        return self.folder / "writer"


def digits(count: int) -> tuple[Tensor, Tensor]:
    """The first images of the first digits of MNIST, as bytes, and their labels."""
    x, y = baselines.digits()
    rows = (y < CLASSES).nonzero()[:count, 0]
    return (255 * (x[rows] * baselines.STD + baselines.MEAN)).round().byte(), y[rows]


def texts(count: int) -> tuple[list[str], list[int]]:
    """Texts of ten words, most of which are their class's own."""
    chance = random.Random(0)
    labels = [index % CLASSES for index in range(count)]
    return [" ".join(chance.choices([*WORDS, *WORDS[label::CLASSES] * 9], k=10)) for label in labels], labels


def _save_image_encoders(inputs: Inputs) -> None:
    timm = library("timm")
    transformers = library("transformers")
    architectures = {"resnet": "resnet18", "vit": "vit_tiny_patch16_224"}
    if inputs.is_tiny:
        architectures = {"resnet": "test_resnet"}
    for name, architecture in architectures.items():
        timm.models._hub.save_for_hf(timm.create_model(architecture), inputs.folder / name, safe_serialization=True)
    config = transformers.Dinov2Config(**(TINY_TRANSFORMER if inputs.is_tiny else DINO), patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(inputs.folder / "dino")
    transformers.BitImageProcessor().save_pretrained(inputs.folder / "dino")


def _save_text_models(inputs: Inputs) -> None:
    transformers = library("transformers")
    tokenizers = library("tokenizers")
    invented = ["q" + "".join(letters) for letters in product("bdghjlmnrtv", repeat=3)]  # To decode embeddings into.
    ids = {word: index for index, word in enumerate(("<end>", "<unknown>", *WORDS, *invented))}
    word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unknown>"))
    word_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, eos_token="<end>")

    tiny = TINY_TRANSFORMER | {"vocab_size": len(ids)}
    encoder_config = transformers.BertConfig(**(tiny if inputs.is_tiny else MINILM))
    writer_config = transformers.LlamaConfig(**(tiny if inputs.is_tiny else SMOLLM), bos_token_id=0, eos_token_id=0)
    networks = {
        inputs.text_encoder: transformers.BertModel(encoder_config),
        inputs.writer: transformers.LlamaForCausalLM(writer_config),
    }
    for folder, network in networks.items():
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def invent_models(inputs: Inputs) -> dict[str, Any]:
    torch.manual_seed(0)
    with quietly(library("transformers"), loading=True):
        _save_image_encoders(inputs)
        _save_text_models(inputs)
    return {"megabytes": sum(path.stat().st_size for path in inputs.folder.rglob("*.safetensors")) // 10**6}
