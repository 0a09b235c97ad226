"""A published classifier with its privacy statement, and its form as a release folder."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from privateset.models.architecture import Arch, Architecture, one_architecture
from privateset.models.encoders.images import Sources, load_recorded
from privateset.models.encoders.pooling import pooling_of
from privateset.models.encoders.text import TextEncoder, made_with
from privateset.models.predictors import SCATTERING, EncoderHead, ImageHead, Network, Predictor, ScatteringHead
from privateset.privacy.statement import Statement
from privateset.releases.card import card
from privateset.releases.coreset import Coreset, read_coreset
from privateset.releases.release import GET_ANOTHER, WEIGHTS, Release
from privateset.releases.verification import checked
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath
from privateset.system.labelling import Modality


class Model(Release):
    """A classifier trained with DP-SGD. `publish` and `load_model` make one.

    Attributes:
        weights: The content of `model.safetensors`.
        classes: The class names, in the order of its outputs.
        recipe: The content of `recipe.json`.
    """

    def __init__(self, weights: Mapping[str, Tensor], statement: Statement, recipe: Mapping[str, Any]) -> None:
        super().__init__(statement, recipe)
        self.weights, self.classes = dict(weights), [str(name) for name in recipe["classes"]]
        self._kept: Predictor | None = None

    def __repr__(self) -> str:
        return f"<Model {self.recipe['settings']['arch']} for {len(self.classes)} classes, ε = {self.epsilon:g}>"

    def _untrained(
        self, arch: Arch | None, model: StrPath | None, device: torch.device, encoders: Sources | None
    ) -> Predictor:
        settings, classes = self.recipe["settings"], len(self.classes)
        name, yours = settings["arch"], settings.get("arch_is_yours")
        if arch is not None and not yours and arch != name:
            raise InputError(f"The release is a trained {name} model, so no other can be chosen. Leave out --arch.")
        if encoders is not None and "encoders" not in settings:
            raise InputError("The release is a trained model, and has no image encoders. Leave out --encoder.")
        if self.modality == Modality.TEXT:
            encoder = TextEncoder(made_with(settings, model), device, pooling=pooling_of(settings))
            if not encoder.is_like(settings):
                raise InputError(f"The release was made with another encoder. Give {settings['model']} with --model.")
            return EncoderHead(encoder, self.recipe["preprocessing"]["max_tokens"], classes)
        if model is not None:
            raise InputError("The release is for images, and --model is for text. Leave it out.")
        if "encoders" in settings:
            return ImageHead(load_recorded(settings, encoders, device), classes)
        channels, height, width = self.recipe["shape"]
        if not yours and name == SCATTERING:
            return ScatteringHead((channels, height, width), classes, device)
        if yours and arch is None:
            raise InputError(f"The weights are for the network {name}, and a release holds no code. Give its --arch.")
        # The recipe's name is never taken for a file: a release must not be able to run code.
        chosen = Architecture(name) if arch is None else one_architecture(arch)
        with chosen.wrapping_errors():
            return Network(chosen, (channels, height, width), classes, device)

    def _ready(
        self, arch: Arch | None, model: StrPath | None, device: torch.device | None, encoders: Sources | None = None
    ) -> Predictor:
        """The classifier with its weights. It is kept, so that where its parts are needs giving only once."""
        if (
            self._kept
            and (arch, model, encoders) == (None, None, None)
            and device in (None, next(self._kept.network.parameters()).device)
        ):
            return self._kept
        device = device or choose_device("auto")
        try:
            with seeded(device, "load"):
                predictor = self._untrained(arch, model, device, encoders)
            predictor.load(self.weights)
        except (KeyError, TypeError, RuntimeError) as error:
            fix = GET_ANOTHER if arch is None else "Give the --arch that it was made with."
            raise InputError(f"The release's weights do not fit their network: {reason(error)}. {fix}") from None
        self._kept = predictor
        return predictor

    def logits(self, records: Any) -> Tensor:
        """(N, classes) on the CPU, for a list of texts, or for images (N, C, H, W) as bytes or on 0..1."""
        if self.modality == Modality.TEXT:
            sound = isinstance(records, Sequence) and not isinstance(records, str)
            if not (sound and records and all(isinstance(text, str) for text in records)):
                raise InputError("This model classifies text. Give a list of strings.")
        else:
            sound = hasattr(records, "shape") and list(records.shape[1:]) == self.recipe["shape"] and len(records) > 0
            records = torch.as_tensor(records) if sound else None
            if not sound or not (records.dtype == torch.uint8 or 0 <= records.min() <= records.max() <= 1):
                shape = ", ".join(map(str, self.recipe["shape"]))
                raise InputError(f"This model classifies images. Give an array (N, {shape}) of bytes, or on 0..1.")
            records = records if records.dtype == torch.uint8 else records.float()
        predictor = self._ready(None, None, None)
        return predictor.logits(predictor.convert(records))

    def predict(self, records: Any) -> list[Any]:
        """For records given as for `logits`: each one's likeliest class or, with several labels, a list of them."""
        if self.multi_label:
            return [list(compress(self.classes, row)) for row in (self.logits(records) > 0).tolist()]
        return [self.classes[label] for label in self.logits(records).argmax(1).tolist()]

    def _fill(self, folder: Path, warning: Mapping[str, Any]) -> None:
        (folder / WEIGHTS).write_bytes(save(self.weights, dict(warning) or None))

    def _readme(self) -> tuple[str, str]:
        return card(self.recipe, self.guarantee)


def load_model(
    path: StrPath,
    *,
    arch: Arch | None = None,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    device: str | torch.device | None = None,
) -> Model:
    """Read the release of `publish`, once it has passed the checks of `privateset verify`.

    `arch` is needed for your own network, `model` for a text encoder that was given as a folder, and `encoder` for
    such image encoders.
    """
    manifest, recipe = checked(path)
    if recipe["method"] != "publish":
        raise InputError(f"{path} holds samples and no model. Read it with privateset.load.")
    found = Model(load_file(manifest.folder / WEIGHTS), manifest.statement, recipe)
    if (arch, model, encoder, device) != (None,) * 4:
        found._ready(arch, model, choose_device(device or "auto"), encoder)
    return found


def open_release(path: StrPath) -> Coreset | Model:
    manifest, recipe = checked(path)
    if recipe["method"] == "publish":
        return Model(load_file(manifest.folder / WEIGHTS), manifest.statement, recipe)
    return read_coreset(manifest, recipe)
