"""Frozen public image encoders, which map images of any size to features of length 1.

A release's settings are JSON, so their values are annotated as `Any`.
"""

import copy
import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.classifiers import as_pixels
from privateset.models.encoders import ISOLATION_TOLERANCE, backbones
from privateset.models.encoders.onednn import on_onednn
from privateset.models.encoders.streamlining import streamlined, with_bfloat16_weights
from privateset.models.encoders.texture import texture
from privateset.models.hub import fingerprint_of_weights, named_by_release
from privateset.system.bar import bar
from privateset.system.devices import full_precision, has_bfloat16, scaled_to_memory, seeded, send
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.feature_cache import cached_rows
from privateset.system.files import StrPath
from privateset.system.logs import silenced
from privateset.system.options import ENCODER_SIZE, IMAGE_ENCODERS, MAX_ENCODERS

# What `--encoder`, or the keyword `encoder`, may be: one model, several between commas, or a list.
Sources = StrPath | Sequence[StrPath]

_CPU = torch.device("cpu")
# How many images of the default size go through an encoder at once. Gradients need far more memory for each image.
_CPU_MICRO_BATCH_SIZE = 40
_CPU_MICRO_BATCH_SIZE_WITH_GRADIENTS = 20
_GPU_MICRO_BATCH_SIZE = 160
# On a CPU no more small images than this go at once, since the blanks that fill the last micro-batch take time too.
_MAX_CPU_MICRO_BATCH_SIZE = 80


class ImageEncoder:
    """A frozen pretrained network that maps images (N, C, H, W) on 0..1 to features (N, width) of length 1.

    Attributes:
        name: A name that is fit to publish. Of a folder, it is only the last part.
        revision: The commit that was loaded from the hub, or None for a folder.
        fingerprint: A hash of the weights.
        side: The height and width to which images are resized for the network.
        width: The number of features.
    """

    _mean: Tensor
    _std: Tensor

    def __init__(self, source: StrPath, side: int, device: torch.device) -> None:
        """`source` is a folder, or a name on the hub that may end in `@revision`."""
        self.side = side
        # The encoder is loaded and checked on the CPU, and only then moves.
        self.device = _CPU
        self._load(source)
        self.fingerprint = fingerprint_of_weights(self.network)
        self.width = self._check_isolated()

        self.device = device
        self.network.to(device)
        self._mean = self._mean.to(device)
        self._std = self._std.to(device)

    def _load(self, source: StrPath) -> None:
        folder = Path(source).expanduser()
        fix = (
            "Give a timm or transformers image model's name on the Hugging Face hub, which needs the network the "
            "first time, or a folder with its files."
        )
        with (
            _wrapping_errors(f"Cannot load --encoder {source}", fix),
            silenced("huggingface_hub"),  # It tells of every download at a level that our log shows.
            seeded(_CPU, "encoder"),
        ):
            self.revision: str | None = None
            if folder.is_dir():
                self.name = folder.resolve().name
                self.network = backbones.from_folder(folder.resolve())
            else:
                self.name, _, wanted_revision = os.fspath(source).partition("@")
                self.network, self.revision = backbones.from_hub(self.name, wanted_revision or None)
            self._mean = torch.tensor(self.network.mean).view(-1, 1, 1)
            self._std = torch.tensor(self.network.std).view(-1, 1, 1)
            self.network.eval().requires_grad_(False).to(memory_format=torch.channels_last)

    def _check_isolated(self) -> int:
        """Refuse a network whose features for an image depend on the rest of its batch, or on the batches before it.

        The images are invented. Returns the number of features.
        """
        fix = f"Give the side that it was made for with --encoder-size, or use another, such as {IMAGE_ENCODERS[0]}."
        failure = f"--encoder {self.name} fails on images of {self.side} pixels"
        with _wrapping_errors(failure, fix), seeded(_CPU, "check"), _encoding(self.device):
            # The second image is darker, so that the batch's statistics differ from the first image's.
            images = torch.rand(2, 3, 8, 8) * torch.tensor([1, 0.2]).view(2, 1, 1, 1)
            images = images.to(self.device)
            in_company = self(images)[:1]
            alone = self(images[:1])
        if not (in_company - alone).norm() <= ISOLATION_TOLERANCE:  # A NaN is refused too.
            raise InputError(
                f"--encoder {self.name} cannot be shown private records: one image's features depend on the other "
                f"images, or on chance. Use another, such as {IMAGE_ENCODERS[0]}."
            )
        return alone.shape[1]

    def __call__(self, x: Tensor) -> Tensor:
        features, _ = self.with_stages(x)
        return features

    def with_stages(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the features, and also each stage's maps (N, channels, positions)."""
        features, stages = self.network(self._preprocess(x))
        return F.normalize(features.float()), stages

    def features(self, images: Tensor) -> Tensor:
        """Return the features (N, width), on the CPU, of any number of images that are bytes or floats on 0..1."""
        return self.features_and_texture(images)[:, : self.width]

    def features_and_texture(self, images: Tensor) -> Tensor:
        """Return the `features` with the `texture` after them. The cache keeps both, for every command."""
        return cached_rows(self._identity, images, len(self._example_row), self._encoded)

    def _encoded(self, images: Tensor) -> Tensor:
        return rows_of(self._features_and_texture_of, images, self)

    def _features_and_texture_of(self, pixels: Tensor) -> Tensor:
        features, stages = self._for_records.with_stages(pixels)
        return torch.cat([features, *texture(stages)], dim=1)

    @cached_property
    def _example_row(self) -> Tensor:
        with seeded(_CPU, "example"), _encoding(self.device):
            return self._features_and_texture_of(torch.rand(1, 3, 17, 17).to(self.device))[0].cpu()

    def _identity(self) -> str:
        """The weights, and all else that shows in an invented image's row, such as the normalisation."""
        return f"{self.fingerprint} {self.side} {hashlib.sha256(self._example_row.numpy().tobytes()).hexdigest()}"

    def _preprocess(self, x: Tensor) -> Tensor:
        in_colour = resized(x, (self.side, self.side)).expand(-1, 3, -1, -1)
        normalised = (in_colour - self._mean) / self._std
        return normalised.contiguous(memory_format=torch.channels_last)

    def _streamlined(self, for_gradients: bool) -> "ImageEncoder":
        encoder = copy.copy(self)
        with seeded(_CPU, "check"), full_precision(self.device):
            images = torch.rand(2, 3, 16, 16).to(self.device)
            encoder.network = streamlined(self.network, self._preprocess(images), for_gradients)
        return encoder

    @cached_property
    def _for_records(self) -> "ImageEncoder":
        """The same encoder, streamlined for features in float32. It sees records, so it too must be isolated."""
        encoder = self._streamlined(for_gradients=False)
        encoder._check_isolated()
        return encoder

    @cached_property
    def for_samples(self) -> "ImageEncoder":
        """The same encoder, streamlined for the gradients of public images under `quick_precision`.

        Records never go through it.
        """
        encoder = self._streamlined(for_gradients=True)
        if has_bfloat16(self.device):
            encoder.network = with_bfloat16_weights(encoder.network)
        return encoder

    @cached_property
    def label(self) -> str:
        """The name with the revision. A folder has no revision, so the hash of its weights stands in."""
        return f"{self.name}@{self.revision or self.fingerprint}"

    def settings(self) -> dict[str, Any]:
        """Return what `recipe.json` records of this encoder."""
        return {
            "name": self.name,
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "width": self.width,
            "mean": list(self.network.mean),
            "std": list(self.network.std),
            "output": self.network.output,
        }

    def is_like(self, recorded: Mapping[str, Any]) -> bool:
        """Whether this is the encoder whose `settings` a release recorded, by its weights or by its commit."""
        if self.fingerprint == recorded["fingerprint"]:
            return True
        return self.label == f"{recorded['name']}@{recorded['revision']}"


@contextmanager
def _encoding(device: torch.device) -> Iterator[None]:
    """The conditions in which records are encoded. The check of isolation meets the same."""
    with torch.no_grad(), full_precision(device), on_onednn(device):
        yield


@contextmanager
def _wrapping_errors(failure: str, fix: str) -> Iterator[None]:
    """Report an error in the block as bad input. The libraries raise many types for a model that does not suit."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{failure}: {reason(error)}. {fix}") from None


def resized(x: Tensor, sides: Sequence[int]) -> Tensor:
    """Resize images (N, C, H, W) to this height and width."""
    if x.shape[2:] == tuple(sides):
        return x
    shrinks = max(x.shape[2:]) > max(sides)
    return F.interpolate(x, tuple(sides), mode="bilinear", antialias=shrinks)


def filled_to(images: Tensor, count: int) -> Tensor:
    """Append black images, so that there are `count` in all."""
    filling = images.new_zeros(count - len(images), *images.shape[1:])
    return torch.cat([images, filling])


def micro_batch_size_of(side: int, device: torch.device, with_gradients: bool = False) -> int:
    """Return how many images go through an encoder at once, if it sees them at this side."""
    if device.type == "cpu":
        at_default_side = _CPU_MICRO_BATCH_SIZE_WITH_GRADIENTS if with_gradients else _CPU_MICRO_BATCH_SIZE
        size = min(_MAX_CPU_MICRO_BATCH_SIZE, at_default_side * ENCODER_SIZE**2 // side**2)
    else:
        size = scaled_to_memory(_GPU_MICRO_BATCH_SIZE, device) * ENCODER_SIZE**2 // side**2
    return max(1, size)


def rows_of(encode: Callable[[Tensor], Tensor], images: Tensor, like: ImageEncoder, title: str = "") -> Tensor:
    """Apply `encode` to images, which are bytes or floats on 0..1, and return its rows on the CPU.

    The last micro-batch is filled up. With batches of one shape, not even an image's round-off depends on the others.
    The encoder `like` sets the device and the micro-batch's size. With a `title`, a progress bar is shown.
    """
    device = like.device
    micro_batch_size = micro_batch_size_of(like.side, device)
    rows = []
    with _encoding(device), seeded(device, "encode"), bar(title, len(images), bool(title)) as progress:
        for micro_batch in images.split(micro_batch_size):
            pixels = as_pixels(send(filled_to(micro_batch, micro_batch_size), device))
            rows.append(encode(pixels)[: len(micro_batch)].cpu())
            progress.update(len(micro_batch))
    return torch.cat(rows)


def seconds_per_image(encode: Callable[[Tensor], Tensor], shape: Sequence[int], like: ImageEncoder) -> float:
    """Time `encode` on one micro-batch of black images of `shape`, and return the seconds per image."""
    micro_batch_size = micro_batch_size_of(like.side, like.device)
    start = time.perf_counter()
    encode(torch.zeros(micro_batch_size, *shape))
    return (time.perf_counter() - start) / micro_batch_size


def load_encoders(sources: Sources | None, side: int | None, device: torch.device) -> list[ImageEncoder]:
    """Load the encoders that `--encoder` names, to see images at `--encoder-size`. None stands for the default."""
    if sources is None:
        sources = IMAGE_ENCODERS
    names = split_sources(sources)
    if len(names) > MAX_ENCODERS:
        raise InputError(f"--encoder names {len(names)} models, and the limit is {MAX_ENCODERS}. Give fewer.")
    encoders = [ImageEncoder(source, side or ENCODER_SIZE, device) for source in names]
    if len({encoder.fingerprint for encoder in encoders}) < len(encoders):
        raise InputError("--encoder names one model twice. Give each once.")
    return encoders


def split_sources(sources: Sources) -> list[StrPath]:
    """Return the models that `--encoder` names."""
    items: list[object]
    if isinstance(sources, list | tuple):
        items = list(sources)
    elif isinstance(sources, str) and not Path(sources).expanduser().is_dir():  # A folder's name may have a comma.
        items = [name.strip() for name in sources.split(",")]
    else:
        items = [sources]

    valid = [item for item in items if isinstance(item, str | os.PathLike) and item]
    if not items or len(valid) < len(items):
        raise InputError(f"--encoder must be names or folders between commas, not {sources!r}.")
    return valid


def settings_of(encoders: Sequence[ImageEncoder]) -> dict[str, Any]:
    """Return what `recipe.json` records of these encoders."""
    return {"encoders": [encoder.settings() for encoder in encoders], "encoder_size": encoders[0].side}


def flags_of(encoders: Sequence[ImageEncoder]) -> dict[str, Any]:
    """Return what a resumed run must leave as it was."""
    return {"encoder": [encoder.label for encoder in encoders], "encoder_size": encoders[0].side}


def recorded_encoders(recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of each encoder that a release's samples were made with, once, with the `side` that it saw.

    The encoders of a continual release are recorded in its tasks, and those of a combined release in its parts.
    """
    settings = recipe.get("settings", {})
    encoders = [encoder | {"side": settings["encoder_size"]} for encoder in settings.get("encoders", ())]
    for task_settings in settings.get("tasks", ()):
        encoders += recorded_encoders({"settings": task_settings})
    for part_recipe in settings.get("parts", ()):
        encoders += recorded_encoders(part_recipe)
    by_fingerprint = {encoder["fingerprint"]: encoder for encoder in encoders}
    return list(by_fingerprint.values())


def recorded_sources(recorded: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return where on the hub to find the encoders that a release records. A release cannot have a folder read."""
    folders = [encoder["name"] for encoder in recorded if encoder["revision"] is None]
    if folders:
        names = ",".join(encoder["name"] for encoder in recorded)
        raise InputError(
            f"The release was made with an encoder in a folder, {folders[0]}. Give its encoders' paths or names, as "
            f"in --encoder {names}."
        )
    return [named_by_release(encoder["name"], encoder["revision"], "--encoder") for encoder in recorded]


def load_recorded(settings: Mapping[str, Any], sources: Sources | None, device: torch.device) -> list[ImageEncoder]:
    """Load the very encoders that a release was made with, in the release's order.

    `sources` is where the user says that they are. Without it, they come from the hub.
    """
    recorded = settings["encoders"]
    if sources is None:
        sources = recorded_sources(recorded)
    loaded = load_encoders(sources, settings["encoder_size"], device)
    in_order = [encoder for entry in recorded for encoder in loaded if encoder.is_like(entry)]
    if not len(in_order) == len(loaded) == len(recorded):
        names = ", ".join(entry["name"] for entry in recorded)
        raise InputError(f"The release was made with other encoders. Give {names} with --encoder, and no others.")
    return in_order
