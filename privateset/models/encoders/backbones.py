"""Pretrained image networks from timm or transformers, behind one interface. Code that comes with one is never run."""

import inspect
import json
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from privateset.models.hub import essential_weights, fetch_config, safe_loading
from privateset.models.pretrained import library, quietly

# The values of `Backbone.output`, which releases store.
_TIMM = "timm"
_CLASS_TOKEN = "class token"
_POOLER = "pooler"


class Backbone(nn.Module):
    """Maps normalised images (N, 3, H, W) to pooled features (N, D) and to each stage's maps (N, channels, positions).

    Attributes:
        output: Which features these are: "timm", or for a transformers model "class token" or "pooler".
        mean: The mean by which the model's makers normalised each channel.
        std: The standard deviation by which they did.
        model: The library's own network. The two libraries' networks share no useful type.
    """

    output = _TIMM
    mean: Sequence[float]
    std: Sequence[float]
    model: Any


class _TimmBackbone(Backbone):
    def __init__(self, source: str, architecture: str) -> None:
        super().__init__()
        timm = library("timm")
        if _needs_dynamic_size(architecture):
            self.model = timm.create_model(
                source, pretrained=True, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True
            )
        else:
            self.model = timm.create_model(source, pretrained=True, num_classes=0)
        data_config = timm.data.resolve_model_data_config(self.model)
        self.mean = data_config["mean"]
        self.std = data_config["std"]

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        if not hasattr(self.model, "forward_intermediates"):  # Not every family shows its stages.
            return self.model(x), []
        last, stages = self.model.forward_intermediates(x)
        return self.model.forward_head(last), [stage.flatten(2) for stage in stages]


def _needs_dynamic_size(architecture: str) -> bool:
    """Whether a timm architecture must be told that images will have another size than it was trained on.

    Vision transformers must, and other families refuse the keywords for it. So this reads the constructor of the class
    that the architecture's function is declared to return.
    """
    timm = library("timm")
    architecture = timm.models.get_deprecated_models().get(architecture, architecture)
    if not timm.is_model(architecture):
        return False  # `create_model` will say that it is unknown.
    model_class = typing.get_type_hints(timm.model_entrypoint(architecture)).get("return", nn.Module)
    # A subclass may pass its keywords on to a base.
    keywords = {name for base in model_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    return {"dynamic_img_size", "dynamic_img_pad"} <= keywords


class _TransformersBackbone(Backbone):
    def __init__(self, source: str, revision: str | None) -> None:
        super().__init__()
        transformers = library("transformers")
        with quietly(transformers, loading=True):
            options = safe_loading(source, revision)
            processor = transformers.AutoImageProcessor.from_pretrained(
                source, revision=revision, trust_remote_code=False
            )
            model, loading_info = transformers.AutoModel.from_pretrained(
                source, dtype=torch.float32, output_loading_info=True, **options
            )
        missing = essential_weights(loading_info["missing_keys"])
        if missing:
            raise ValueError(f"it lacks {missing[0]}")

        # Of a model of images and text, such as CLIP, only the half for images is kept.
        self.model = getattr(model, "vision_model", model)
        self._interpolates_positions = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        if processor.do_normalize:
            self.mean = processor.image_mean
            self.std = processor.image_std
        else:
            self.mean = [0.0]
            self.std = [1.0]

        if any(name.endswith("cls_token") for name, _ in self.model.named_parameters()):
            self.output = _CLASS_TOKEN
        elif loading_info["missing_keys"]:
            raise ValueError("its pooler is untrained")
        else:
            self.output = _POOLER

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        if self._interpolates_positions:
            outputs = self.model(pixel_values=x, output_hidden_states=True, interpolate_pos_encoding=True)
        else:
            outputs = self.model(pixel_values=x, output_hidden_states=True)

        stages = [_channels_by_position(stage) for stage in outputs.hidden_states]
        if self.output == _POOLER:
            return outputs.pooler_output.flatten(1), stages
        return outputs.last_hidden_state[:, 0], stages


def _channels_by_position(stage: Tensor) -> Tensor:
    """Turn a convolution's maps (N, C, H, W), or a transformer's tokens (N, tokens, C), into (N, C, positions)."""
    if stage.ndim == 4:
        return stage.flatten(2)
    return stage.mT


def _timm_architecture(config_path: Path) -> str | None:
    """Return the architecture that a config.json names if timm wrote it, and None if transformers did."""
    config = json.loads(config_path.read_bytes())
    if "architecture" in config:
        return config["architecture"]
    return None


def from_folder(folder: Path) -> Backbone:
    """Load the model that either library saved in `folder`."""
    architecture = _timm_architecture(folder / "config.json")
    if architecture is None:
        return _TransformersBackbone(str(folder), revision=None)
    return _TimmBackbone(f"local-dir:{folder}", architecture)


def from_hub(name: str, revision: str | None) -> tuple[Backbone, str]:
    """Load a model from the hub. Return it and the commit that was loaded."""
    config_path = fetch_config(name, revision)
    commit = config_path.parent.name
    architecture = _timm_architecture(config_path)
    if architecture is None:
        return _TransformersBackbone(name, commit), commit
    return _TimmBackbone(f"hf-hub:{name}@{commit}", architecture), commit
