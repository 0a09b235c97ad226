"""Pretrained image networks from timm or transformers, behind one interface. Code that comes with one is never run."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from privateset.models.hub import fetch_config, safe_loading
from privateset.models.pretrained import library, quietly


class Backbone(nn.Module):
    """From images normalised by `mean` and `std` to pooled features, and each stage's maps (N, channels, places).

    `output` says which features: "timm", or from transformers "class token" or "pooler".
    """

    output = "timm"
    mean: Sequence[float]
    std: Sequence[float]
    model: Any


class _Timm(Backbone):
    def __init__(self, source: str) -> None:
        super().__init__()
        timm = library("timm")
        try:
            self.model = timm.create_model(source, True, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True)
        except TypeError:  # Only a transformer must be told that the side will differ.
            self.model = timm.create_model(source, True, num_classes=0)
        config = timm.data.resolve_model_data_config(self.model)
        self.mean, self.std = config["mean"], config["std"]

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        if not hasattr(self.model, "forward_intermediates"):  # Not every family has it.
            return self.model(x), []
        last, stages = self.model.forward_intermediates(x)
        return self.model.forward_head(last), [stage.flatten(2) for stage in stages]


class _Transformers(Backbone):
    def __init__(self, source: str, revision: str | None) -> None:
        super().__init__()
        transformers = library("transformers")
        with quietly(transformers, loading=True):
            safely = safe_loading(source, revision)
            processor = transformers.AutoImageProcessor.from_pretrained(
                source, revision=revision, trust_remote_code=False
            )
            model, report = transformers.AutoModel.from_pretrained(
                source, dtype=torch.float32, output_loading_info=True, **safely
            )
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise ValueError(f"it lacks {missing[0]}")
        self.model = getattr(model, "vision_model", model)
        self.mean, self.std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        has_token = any(name.endswith("cls_token") for name, _ in self.model.named_parameters())
        self.output = "class token" if has_token else "pooler"
        if not has_token and report["missing_keys"]:
            raise ValueError("its pooler is untrained")

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        found = self.model(pixel_values=x, output_hidden_states=True, **self._options)
        features = found.pooler_output.flatten(1) if self.output == "pooler" else found.last_hidden_state[:, 0]
        return features, [stage.flatten(2) if stage.ndim == 4 else stage.mT for stage in found.hidden_states]


def _is_timms(config: Path) -> bool:
    return "architecture" in json.loads(config.read_bytes())


def from_folder(folder: Path) -> Backbone:
    return _Timm(f"local-dir:{folder}") if _is_timms(folder / "config.json") else _Transformers(str(folder), None)


def from_hub(name: str, revision: str | None) -> tuple[Backbone, str]:
    """Also gives the commit that was loaded."""
    config = fetch_config(name, revision)
    commit = config.parent.name
    return _Timm(f"hf-hub:{name}@{commit}") if _is_timms(config) else _Transformers(name, commit), commit
