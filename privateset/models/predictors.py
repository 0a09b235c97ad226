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
from privateset.models.encoders.images import ImageEncoder, flags_of, rows_of, settings_of
from privateset.models.encoders.scattering import Scattering
from privateset.models.encoders.text import ENCODER, TextEncoder
from privateset.models.training import FIXED, images_at_once
from privateset.system.devices import full_precision
from privateset.system.errors import InputError

SCATTERING, PROBE, LORA = "scattering", "probe", "lora"
# Features have this length, so that a head's bias takes little of the bound and nearly every gradient is clipped.
LENGTH = 10


@dataclass(frozen=True)
class Defaults:
    """Adam's rate is `learning_rate_scale` over the root of the steps, so noise moves a weight alike in any run."""

    epochs: int
    batch_size: int
    learning_rate_scale: float


def _head(width: int, classes: int, device: torch.device) -> nn.Linear:
    head = nn.utils.skip_init(nn.Linear, width, classes, device=device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head


class Predictor:
    """`convert` turns images or texts into rows, each from its own record alone, and `network` classifies those."""

    name: str
    network: nn.Module
    defaults: Defaults
    layout: tuple[int, ...]
    built_in = True
    # The public models that it stands on, and how many tokens of a text it reads.
    models: Sequence[str] = ()
    read: int | None = None

    @property
    def label(self) -> str:
        """Its name, with what tells one version of a user's file from another."""
        return self.name

    def wrapping_errors(self) -> AbstractContextManager[None]:
        """Reports a failure in a user's network as bad input."""
        return nullcontext()

    def convert(self, records: Any) -> Tensor:
        return records

    def prepare(self, rows: Tensor) -> Tensor:
        return rows.float()

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Tensor:
        """On the CPU, for what `convert` gave."""
        device, micro_batch_size = (
            next(self.network.eval().parameters()).device,
            1024 if rows.ndim == 2 else images_at_once(rows),
        )
        return torch.cat([self.network(self.prepare(part.to(device))).cpu() for part in rows.split(micro_batch_size)])

    def _parts(self) -> nn.Module:
        """All that a release holds."""
        return nn.ModuleDict({"head": self.network})

    def weights(self) -> dict[str, Tensor]:
        return {name: value.detach().cpu().contiguous().clone() for name, value in self._parts().state_dict().items()}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._parts().load_state_dict(weights)

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name}

    def flags(self) -> dict[str, Any]:
        """What a resumed run must leave as it was."""
        return self.settings()


class Network(Predictor):
    """A built-in or a user's network, trained from scratch."""

    defaults = Defaults(epochs=15, batch_size=512, learning_rate_scale=0.15)

    def __init__(self, arch: Architecture, shape: Shape, classes: int, device: torch.device) -> None:
        self.name, self.arch, self.layout = arch.name, arch, shape
        self.network, self.built_in = arch.build(shape, classes).to(device), arch.factory is None

    @property
    def label(self) -> str:
        return self.arch.label

    def wrapping_errors(self) -> AbstractContextManager[None]:
        return self.arch.wrapping_errors()

    def prepare(self, rows: Tensor) -> Tensor:
        return FIXED(rows)

    def _parts(self) -> nn.Module:
        return self.network

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name, "arch_is_yours": self.arch.factory is not None}


class ScatteringHead(Predictor):
    name, defaults = SCATTERING, Defaults(epochs=40, batch_size=4096, learning_rate_scale=0.35)

    def __init__(self, shape: Shape, classes: int, device: torch.device) -> None:
        self._scattering = Scattering(shape).to(device)
        self.layout, self.network = (self._scattering.width,), _head(self._scattering.width, classes, device)

    def convert(self, records: Tensor) -> Tensor:
        """In two bytes a feature, as there are five or more for each pixel.

        The last batch is filled up. Torch chooses its convolution by the batch's size, and the normalisation would
        magnify a flat image's round-off into its features.
        """
        rows, micro_batch_size = (
            torch.empty(len(records), *self.layout, dtype=torch.float16),
            2 * images_at_once(records),
        )
        for start in range(0, len(records), micro_batch_size):
            part = records[start : start + micro_batch_size].to(self._scattering.rows.device)
            whole = torch.cat([part, part.new_zeros(micro_batch_size - len(part), *part.shape[1:])])
            with full_precision(part.device):
                features = self._scattering(whole if whole.is_floating_point() else whole / 255)
            rows[start : start + micro_batch_size].copy_(LENGTH * features[: len(part)])
        return rows

    def _parts(self) -> nn.Module:
        return nn.ModuleDict({SCATTERING: self._scattering, "head": self.network})


class ImageHead(Predictor):
    """On the features of several image encoders, end to end. It trains on their offsets from a centre."""

    name, defaults = PROBE, Defaults(epochs=40, batch_size=4096, learning_rate_scale=0.2)

    def __init__(self, encoders: Sequence[ImageEncoder], classes: int) -> None:
        self.encoders, self.models = encoders, [encoder.label for encoder in encoders]
        width, device = sum(encoder.width for encoder in encoders), encoders[0].device
        self.layout, self.network = (width,), _head(width, classes, device)
        self._centre, self._scale = torch.zeros(width, device=device), 1.0

    def convert(self, records: Tensor) -> Tensor:
        """Rows of length 1."""
        rows = rows_of(lambda x: torch.cat([encoder(x) for encoder in self.encoders], 1), records, self.encoders[0])
        return rows.div_(len(self.encoders) ** 0.5)

    def centre_on(self, centre: Tensor) -> None:
        self._centre = centre.to(self._centre.device)
        self._scale = LENGTH / max(0.05, 1 - float(centre.square().sum())) ** 0.5

    def prepare(self, rows: Tensor) -> Tensor:
        return (rows - self._centre) * self._scale

    def weights(self) -> dict[str, Tensor]:
        """With the centre and the scale folded in, so that the head applies to the rows as they are."""
        found = super().weights()
        weight = found["head.weight"] * self._scale
        return {"head.weight": weight, "head.bias": found["head.bias"] - weight @ self._centre.cpu()}

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name, **settings_of(self.encoders)}

    def flags(self) -> dict[str, Any]:
        return flags_of(self.encoders)


class EncoderHead(Predictor):
    read: int
    name, defaults = PROBE, Defaults(epochs=40, batch_size=4096, learning_rate_scale=0.2)

    def __init__(self, encoder: TextEncoder, read: int, classes: int) -> None:
        encoder.check_room(read + encoder.specials, "Lower --max-tokens.")
        self.encoder, self.read, self.models = encoder, read, [encoder.label]
        self.layout, self.network = (encoder.width,), _head(encoder.width, classes, encoder.device)

    def convert(self, records: list[str]) -> Tensor:
        return LENGTH * self.encoder.features(records, self.read)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        own = {name.removeprefix("encoder."): value for name, value in weights.items() if name.startswith("encoder.")}
        if unknown := self.encoder.network.load_state_dict(own, strict=False).unexpected_keys:
            raise InputError(f"--model {self.encoder.name} has no weight {unknown[0]}. Give the release's own encoder.")
        super().load({name: value for name, value in weights.items() if not name.startswith("encoder.")})

    def settings(self) -> dict[str, Any]:
        return {"arch": self.name, **self.encoder.settings()}


class Adapted(nn.Module):
    """From token ids of one length to logits."""

    def __init__(self, encoder: TextEncoder, head: nn.Module) -> None:
        super().__init__()
        self._encoder, self.encoder, self.head = encoder, encoder.network, head

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(LENGTH * self._encoder.pooled(self._encoder.table[ids]))


class AdaptedEncoder(EncoderHead):
    """LoRA on the encoder's upper half, beside the head. The release has the adapted matrices, whole."""

    name, defaults = LORA, Defaults(epochs=8, batch_size=1024, learning_rate_scale=0.2)

    def __init__(self, encoder: TextEncoder, read: int, classes: int) -> None:
        super().__init__(encoder, read, classes)
        add_lora(encoder, ENCODER)
        self._head, self.layout = self.network, (read,)
        self.network = Adapted(encoder, self._head)

    def convert(self, records: list[str]) -> Tensor:
        return self.encoder.tokens(records, self.read)

    @torch.no_grad()
    def logits(self, rows: Tensor) -> Tensor:
        return self._head(LENGTH * self.encoder.of_tokens(rows).to(self.encoder.device)).cpu()

    def weights(self) -> dict[str, Tensor]:
        adapted: dict[str, Any] = {n: m for n, m in self.encoder.network.named_modules() if hasattr(m, "lora_B")}
        found = {f"encoder.{n}.weight": m.weight + m.get_delta_weight("default") for n, m in adapted.items()}
        found |= self._head.state_dict(prefix="head.")
        return {name: value.detach().cpu().contiguous().clone() for name, value in found.items()}
