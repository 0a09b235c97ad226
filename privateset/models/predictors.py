"""The kinds of classifier that can be published: how each reads a record, what it trains, and what it releases."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from privateset.models.adapters import add_lora
from privateset.models.architecture import Architecture
from privateset.models.classifiers import Shape
from privateset.models.encoders.images import ImageEncoder, filled_to, flags_of, settings_of
from privateset.models.encoders.scattering import Scattering
from privateset.models.encoders.text import ENCODER, TextEncoder
from privateset.models.training import FIXED, images_at_once
from privateset.system.devices import full_precision
from privateset.system.errors import InputError

# The values of `--arch` that are not networks trained from scratch.
SCATTERING = "scattering"
PROBE = "probe"
LORA = "lora"

# Features are scaled to this length, so that a head's bias takes little of the clipping bound and nearly every gradient
# is clipped.
LENGTH = 10
# How many rows of features go through a linear head at once.
_FEATURE_MICRO_BATCH_SIZE = 1024
# A noised centre can be as long as the features, or longer. This floor keeps the scale of their offsets finite.
_MIN_OFFSET_VARIANCE = 0.05
# In a release's weights, the names of a text encoder's adapted matrices start with this.
_ENCODER_PREFIX = "encoder."


@dataclass(frozen=True)
class Defaults:
    """How a predictor is trained unless flags say otherwise.

    Adam's learning rate is `learning_rate_scale` over the square root of the number of steps, so that noise moves a
    weight about as far in a run of any length.
    """

    epochs: int
    batch_size: int
    learning_rate_scale: float


class Predictor:
    """A classifier in three stages, of which only the last is trained.

    `convert` turns images or texts into rows, once, and each row comes from its own record alone. `prepare` turns a
    batch of rows into the input of `network`, which gives the logits.

    Attributes:
        name: The value of `--arch`.
        layout: The shape of one row.
        built_in: Whether the network is ours, and so is known to keep the records of a batch apart.
        models: The labels of the public models that it stands on.
        read: How many tokens of a text it reads, or None for images.
    """

    name: str
    network: nn.Module
    defaults: Defaults
    layout: tuple[int, ...]
    built_in = True
    models: Sequence[str] = ()
    read: int | None = None

    @property
    def label(self) -> str:
        """The name, with whatever tells one version of a user's file from another."""
        return self.name

    def wrapping_errors(self) -> AbstractContextManager[None]:
        """Return a context that reports a failure in a user's network as bad input."""
        return nullcontext()

    def convert(self, records: Any) -> Tensor:
        """Return one row for each record. A subclass takes either a tensor of images or a list of texts."""
        return records

    def prepare(self, rows: Tensor) -> Tensor:
        """Return the network's input for a batch of rows."""
        return rows.float()

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Tensor:
        """Return the logits (N, classes) on the CPU, for rows that `convert` gave."""
        self.network.eval()
        device = next(self.network.parameters()).device
        micro_batches = rows.split(self._micro_batch_size(rows))
        return torch.cat([self.network(self.prepare(batch.to(device))).cpu() for batch in micro_batches])

    def _micro_batch_size(self, rows: Tensor) -> int:
        return _FEATURE_MICRO_BATCH_SIZE

    def _released_module(self) -> nn.Module:
        """Return the module whose state is all that a release holds."""
        return nn.ModuleDict({"head": self.network})

    def weights(self) -> dict[str, Tensor]:
        """Return a copy of the weights to release, on the CPU."""
        return _copied_to_cpu(self._released_module().state_dict())

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take on a release's weights."""
        self._released_module().load_state_dict(weights)

    def settings(self) -> dict[str, Any]:
        """Return the JSON values from which the predictor can be built again, for `recipe.json`."""
        return {"arch": self.name}

    def flags(self) -> dict[str, Any]:
        """Return the JSON values that a resumed run must leave as they were."""
        return self.settings()


class Network(Predictor):
    """A built-in or a user's image network, trained from scratch."""

    defaults = Defaults(epochs=15, batch_size=512, learning_rate_scale=0.15)

    def __init__(self, arch: Architecture, shape: Shape, classes: int, device: torch.device) -> None:
        self.arch = arch
        self.name = arch.name
        self.built_in = arch.factory is None
        self.layout = shape
        self.network = arch.build(shape, classes).to(device)

    @property
    def label(self) -> str:
        return self.arch.label

    def wrapping_errors(self) -> AbstractContextManager[None]:
        return self.arch.wrapping_errors()

    def prepare(self, rows: Tensor) -> Tensor:
        return FIXED(rows)

    def _micro_batch_size(self, rows: Tensor) -> int:
        return images_at_once(rows)

    def _released_module(self) -> nn.Module:
        return self.network

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name, "arch_is_yours": not self.built_in}


class ScatteringHead(Predictor):
    """A linear head on an image's fixed wavelet features."""

    name = SCATTERING
    defaults = Defaults(epochs=40, batch_size=4096, learning_rate_scale=0.35)

    def __init__(self, shape: Shape, classes: int, device: torch.device) -> None:
        self._scattering = Scattering(shape).to(device)
        self.layout = (self._scattering.width,)
        self.network = _zero_head(self._scattering.width, classes, device)

    def convert(self, records: Tensor) -> Tensor:
        """Return the images' features in float16, as there are five or more of them for each pixel.

        The last micro-batch is filled up, so that no image's features depend on the number of records. Torch chooses
        its convolution by the batch's size, and the normalisation would magnify a flat image's round-off.
        """
        device = self._scattering.rows.device
        micro_batch_size = 2 * images_at_once(records)
        rows = torch.empty(len(records), *self.layout, dtype=torch.float16)
        for start in range(0, len(records), micro_batch_size):
            images = records[start : start + micro_batch_size].to(device)
            filled = filled_to(images, micro_batch_size)
            if not filled.is_floating_point():
                filled = filled / 255
            with full_precision(device):
                features = self._scattering(filled)[: len(images)]
            rows[start : start + micro_batch_size].copy_(LENGTH * features)
        return rows

    def _released_module(self) -> nn.Module:
        return nn.ModuleDict({SCATTERING: self._scattering, "head": self.network})


class ImageHead(Predictor):
    """A linear head on the joined features of frozen image encoders. It is trained on their offsets from a centre."""

    name = PROBE
    defaults = Defaults(epochs=40, batch_size=4096, learning_rate_scale=0.2)

    def __init__(self, encoders: Sequence[ImageEncoder], classes: int) -> None:
        width = sum(encoder.width for encoder in encoders)
        device = encoders[0].device
        self.encoders = encoders
        self.models = [encoder.label for encoder in encoders]
        self.layout = (width,)
        self.network = _zero_head(width, classes, device)
        self._centre = torch.zeros(width, device=device)
        self._scale = 1.0

    def convert(self, records: Tensor) -> Tensor:
        """Return the images' joined features, scaled to length 1."""
        rows = torch.cat([encoder.features(records) for encoder in self.encoders], dim=1)
        return rows.div_(len(self.encoders) ** 0.5)

    def centre_on(self, centre: Tensor) -> None:
        """Train on offsets from `centre`, scaled to about `LENGTH`. The centre is released, so it must be noised."""
        self._centre = centre.to(self._centre.device)
        # Rows of length 1 lie at this mean squared distance from their mean.
        offset_variance = 1 - float(centre.square().sum())
        self._scale = LENGTH / max(_MIN_OFFSET_VARIANCE, offset_variance) ** 0.5

    def prepare(self, rows: Tensor) -> Tensor:
        return (rows - self._centre) * self._scale

    def weights(self) -> dict[str, Tensor]:
        """Return the head with the centre and the scale folded in, so that it applies to the rows as they are."""
        trained = super().weights()
        weight = trained["head.weight"] * self._scale
        bias = trained["head.bias"] - weight @ self._centre.cpu()
        return {"head.weight": weight, "head.bias": bias}

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name, **settings_of(self.encoders)}

    def flags(self) -> dict[str, Any]:
        return flags_of(self.encoders)


class EncoderHead(Predictor):
    """A linear head on a frozen text encoder's features."""

    name = PROBE
    defaults = Defaults(epochs=40, batch_size=4096, learning_rate_scale=0.2)
    read: int

    def __init__(self, encoder: TextEncoder, read: int, classes: int) -> None:
        encoder.check_room(read + encoder.specials, "Lower --max-tokens.")
        self.encoder = encoder
        self.read = read
        self.models = [encoder.label]
        self.layout = (encoder.width,)
        self.network = _zero_head(encoder.width, classes, encoder.device)

    def convert(self, records: list[str]) -> Tensor:
        return LENGTH * self.encoder.features(records, self.read)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take on a release's head. If it was trained with LoRA, its matrices replace the encoder's."""
        encoder_weights = {}
        head_weights = {}
        for name, value in weights.items():
            if name.startswith(_ENCODER_PREFIX):
                encoder_weights[name.removeprefix(_ENCODER_PREFIX)] = value
            else:
                head_weights[name] = value

        if encoder_weights:
            self.encoder.is_as_loaded = False
        unknown = self.encoder.network.load_state_dict(encoder_weights, strict=False).unexpected_keys
        if unknown:
            raise InputError(f"--model {self.encoder.name} has no weight {unknown[0]}. Give the release's own encoder.")
        super().load(head_weights)

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name, **self.encoder.settings()}


class Adapted(nn.Module):
    """A text encoder and a head as one network, from token ids (N, L) with no padding to logits (N, classes)."""

    def __init__(self, encoder: TextEncoder, head: nn.Module) -> None:
        super().__init__()
        self._text_encoder = encoder
        # As an attribute, the encoder's network adds its LoRA weights to this module's parameters.
        self.encoder = encoder.network
        self.head = head

    def forward(self, ids: Tensor) -> Tensor:
        features = self._text_encoder.pooled(self._text_encoder.table[ids])
        return self.head(LENGTH * features)


class AdaptedEncoder(EncoderHead):
    """A linear head that is trained together with LoRA on the text encoder's upper half. Its rows are token ids."""

    name = LORA
    defaults = Defaults(epochs=8, batch_size=1024, learning_rate_scale=0.2)

    def __init__(self, encoder: TextEncoder, read: int, classes: int) -> None:
        super().__init__(encoder, read, classes)
        add_lora(encoder, suggestion=ENCODER)
        self.layout = (read,)
        self._head = self.network
        self.network = Adapted(encoder, self._head)

    def convert(self, records: list[str]) -> Tensor:
        return self.encoder.tokens(records, self.read)

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Tensor:
        features = self.encoder.of_tokens(rows).to(self.encoder.device)
        return self._head(LENGTH * features).cpu()

    def weights(self) -> dict[str, Tensor]:
        """Return the head and each adapted matrix, whole, with its LoRA update added."""
        weights = {}
        for name, layer in self.encoder.network.named_modules():
            if hasattr(layer, "lora_B"):
                weights[f"{_ENCODER_PREFIX}{name}.weight"] = layer.weight + layer.get_delta_weight("default")
        weights.update(self._head.state_dict(prefix="head."))
        return _copied_to_cpu(weights)


def _zero_head(width: int, classes: int, device: torch.device) -> nn.Linear:
    """Return a linear layer of zeros. Making it draws no random number."""
    head = nn.utils.skip_init(nn.Linear, width, classes, device=device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head


def _copied_to_cpu(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().cpu().contiguous().clone() for name, value in weights.items()}
