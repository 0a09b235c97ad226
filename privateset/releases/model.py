"""A published classifier with its privacy statement, and its form as a release folder."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor

from privateset.models.architecture import Arch, Architecture, one_architecture
from privateset.models.encoders.images import Sources, load_recorded
from privateset.models.encoders.text import TextEncoder, made_with
from privateset.models.label_tasks import MultiLabel, SingleLabel
from privateset.models.predictors import EncoderHead, ImageHead, Network, Predictor, ScatteringHead
from privateset.privacy.statement import Statement
from privateset.releases.card import card_instructions, card_opening, kind_of_model
from privateset.releases.release import GET_ANOTHER, WEIGHTS, Release
from privateset.releases.schema import Recipe
from privateset.releases.verification import StoredRelease
from privateset.rendering.readme import ModelKind
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath

# Texts, or images as an array of any numeric type.
ModelInput = Sequence[str] | Tensor | NDArray[Any]


class Model(Release):
    """A classifier trained with DP-SGD. `publish` and `load_model` make one.

    Attributes:
        weights: The content of `model.safetensors`.
        recipe: The content of `recipe.json`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        statement: Statement,
        recipe: Mapping[str, Any],
        predictor: Predictor | None = None,
    ) -> None:
        """With the `predictor` that has these weights, the model need not be told again where its encoders are."""
        super().__init__(statement, recipe)
        self.weights = dict(weights)
        self._predictor = predictor

    def __repr__(self) -> str:
        return f"<Model {self.spec.settings.arch} for {len(self.classes)} classes, ε = {self.epsilon:g}>"

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        return list(self.spec.classes)

    @property
    def image_shape(self) -> list[int]:
        """The shape (C, H, W) of the images that the model takes. It is empty for text."""
        return self.spec.shape

    def logits(self, records: ModelInput) -> Tensor:
        """The logits (N, classes), on the CPU, for a list of texts or for images (N, C, H, W) as bytes or on 0..1."""
        inputs = _check_texts(records) if self.spec.is_text else _check_images(records, self.image_shape)
        predictor = self.predictor(None, None, None)
        return predictor.logits(predictor.convert(inputs))

    def predict(self, records: ModelInput) -> list[Any]:
        """Each record's likeliest class name or, for a multi-label model, a list of names. See `logits`."""
        logits = self.logits(records)
        classes = self.classes
        if self.multi_label:
            return [list(compress(classes, row)) for row in MultiLabel().predictions(logits).tolist()]
        return [classes[label] for label in SingleLabel().predictions(logits).tolist()]

    def predictor(
        self, arch: Arch | None, model: StrPath | None, device: torch.device | None, encoders: Sources | None = None
    ) -> Predictor:
        """The classifier with its weights loaded. The arguments are those of `load_model`.

        The classifier is kept, so a user need say only once where its network or its encoders are.
        """
        names_no_source = arch is None and model is None and encoders is None
        if self._predictor is not None and names_no_source:
            kept_device = next(self._predictor.network.parameters()).device
            if device is None or device == kept_device:
                return self._predictor

        self._predictor = self._loaded_predictor(arch, model, encoders, device or choose_device("auto"))
        return self._predictor

    def _loaded_predictor(
        self, arch: Arch | None, model: StrPath | None, encoders: Sources | None, device: torch.device
    ) -> Predictor:
        try:
            with seeded(device, "load"):
                predictor = _build_predictor(self.spec, arch, model, encoders, device)
            predictor.load(self.weights)
        except (KeyError, TypeError, RuntimeError) as error:
            # A network's name that is not built in gives a KeyError, and torch gives the others for misfit weights.
            fix = GET_ANOTHER if arch is None else "Give the --arch that it was made with."
            raise InputError(f"The release's weights do not fit their network: {reason(error)}. {fix}") from None
        return predictor

    def write_contents(self, folder: Path, warning: Mapping[str, str]) -> None:
        (folder / WEIGHTS).write_bytes(save(self.weights, metadata=dict(warning) or None))

    def readme_opening(self) -> str:
        return card_opening(self.spec, self.guarantee)

    def readme_instructions(self) -> str:
        return card_instructions(self.spec)


def _check_texts(records: ModelInput) -> Sequence[str]:
    is_list = isinstance(records, Sequence) and not isinstance(records, str)
    if not is_list or len(records) == 0 or not all(isinstance(text, str) for text in records):
        raise InputError("This model classifies text. Give a list of strings.")
    return list(map(str, records))


def _check_images(records: ModelInput, shape: list[int]) -> Tensor:
    """Return the images as bytes, or as float32 on 0..1."""
    if hasattr(records, "shape") and list(records.shape[1:]) == shape and len(records) > 0:
        images = torch.as_tensor(records)
        if images.dtype == torch.uint8:
            return images
        if images.min() >= 0 and images.max() <= 1:
            return images.float()
    sides = ", ".join(map(str, shape))
    raise InputError(f"This model classifies images. Give an array (N, {sides}) of bytes, or on 0..1.")


def _build_predictor(
    recipe: Recipe, arch: Arch | None, model: StrPath | None, encoders: Sources | None, device: torch.device
) -> Predictor:
    """Build the classifier that a recipe describes, without its trained weights."""
    settings = recipe.settings
    if arch is not None and not settings.arch_is_yours and arch != settings.arch:
        raise InputError(
            f"The release is a trained {settings.arch} model, so no other can be chosen. Leave out --arch."
        )
    if encoders is not None and not settings.encoders:
        raise InputError("The release is a trained model, and has no image encoders. Leave out --encoder.")
    if recipe.is_text:
        return _build_text_predictor(recipe, model, device)
    if model is not None:
        raise InputError("The release is for images, and --model is for text. Leave it out.")
    return _build_image_predictor(recipe, arch, encoders, device)


def _build_text_predictor(recipe: Recipe, model: StrPath | None, device: torch.device) -> Predictor:
    """A release holds adapted matrices whole, so an adapted encoder is loaded like a frozen one."""
    recorded = recipe.settings.to_json()
    encoder = TextEncoder(made_with(recorded, model), device, pooling=recipe.settings.pooling)
    if not encoder.is_like(recorded):
        raise InputError(f"The release was made with another encoder. Give {recipe.settings.model} with --model.")
    max_tokens = recipe.preprocessing.max_tokens
    assert max_tokens is not None  # The schema demands it of a model for text.
    return EncoderHead(encoder, max_tokens, len(recipe.classes))


def _build_image_predictor(
    recipe: Recipe, arch: Arch | None, encoders: Sources | None, device: torch.device
) -> Predictor:
    kind = kind_of_model(recipe)
    classes = len(recipe.classes)
    if kind is ModelKind.IMAGE_PROBE:
        return ImageHead(load_recorded(recipe.settings.to_json(), encoders, device), classes)

    channels, height, width = recipe.shape
    if kind is ModelKind.SCATTERING:
        return ScatteringHead((channels, height, width), classes, device)

    name = str(recipe.settings.arch)
    if arch is not None:
        architecture = one_architecture(arch)
    elif kind is ModelKind.CUSTOM_NETWORK:
        raise InputError(f"The weights are for the network {name}, and a release holds no code. Give its --arch.")
    else:
        # The recipe's name is never taken for a file: a release must not be able to run code.
        architecture = Architecture(name)
    with architecture.wrapping_errors():
        return Network(architecture, (channels, height, width), classes, device)


def read_model(stored: StoredRelease) -> Model:
    """Read the weights of a published model that has passed verification."""
    manifest = stored.manifest
    released = Model(load_file(manifest.folder / WEIGHTS), manifest.statement, stored.recipe)
    released.keep_spec(stored.spec)
    return released
