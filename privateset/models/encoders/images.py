"""Frozen public image encoders, from images of any size to features of length 1."""

import copy
import logging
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
from privateset.models.encoders import backbones
from privateset.models.encoders.streamlining import streamlined
from privateset.models.hub import fingerprint_of_weights, named_by_release
from privateset.models.linear import quicken
from privateset.system.bar import bar
from privateset.system.devices import full_precision, seeded, send
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import StrPath
from privateset.system.options import ENCODER_SIZE, IMAGE_ENCODERS

Sources = StrPath | Sequence[StrPath]
_CPU = torch.device("cpu")


@contextmanager
def _blamed(what: str, fix: str) -> Iterator[None]:
    """The libraries raise errors of many types, and tell of every download at the level that our log shows."""
    hub = logging.getLogger("huggingface_hub")
    level = hub.level
    hub.setLevel(logging.ERROR)
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{what}: {reason(error)}. {fix}") from None
    finally:
        hub.setLevel(level)


def resized(x: Tensor, sides: Sequence[int]) -> Tensor:
    if x.shape[2:] == tuple(sides):
        return x
    return F.interpolate(x, tuple(sides), mode="bilinear", antialias=max(x.shape[2:]) > max(sides))


class ImageEncoder:
    """`source` is a folder, or a name on the hub with `@revision` if wanted. It sees images at `side` × `side`.

    `name` is fit to publish: of a folder, only its last part. `width` is the length of the features.
    """

    def __init__(self, source: StrPath, side: int, device: torch.device) -> None:
        folder, (name, _, revision) = Path(source).expanduser(), os.fspath(source).partition("@")
        self.side, self.device, self.revision = side, _CPU, None
        fix = (
            "Give a timm or transformers image model's name on the Hugging Face hub, which needs the network the "
            "first time, or a folder with its files."
        )
        with _blamed(f"Cannot load --encoder {source}", fix), seeded(_CPU, "encoder"):
            if folder.is_dir():
                self.name, self.network = folder.resolve().name, backbones.from_folder(folder.resolve())
            else:
                self.name, (self.network, self.revision) = name, backbones.from_hub(name, revision or None)
            self._mean, self._std = (torch.tensor(v).view(-1, 1, 1) for v in (self.network.mean, self.network.std))
            self.network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
            quicken(self.network)
        self.fingerprint = fingerprint_of_weights(self.network)
        self.width = self._check_isolated()
        self.device, self._mean, self._std = device, self._mean.to(device), self._std.to(device)
        self.network.to(device)

    def _check_isolated(self) -> int:
        """On invented images: one's features must not depend on the others in its batch, or on those before it."""
        fix = f"Give the side that it was made for with --encoder-size, or use another, such as {IMAGE_ENCODERS[0]}."
        with _blamed(f"--encoder {self.name} fails on images of {self.side} pixels", fix), seeded(_CPU, "check"):
            x = torch.rand(2, 3, 8, 8) * torch.tensor([1, 0.2]).view(2, 1, 1, 1)
            with full_precision(_CPU), torch.no_grad():
                together, alone = self(x)[:1], self(x[:1])
        if not (together - alone).norm() <= 1e-4:
            raise InputError(
                f"--encoder {self.name} cannot be shown private records: one image's features depend on the other "
                f"images, or on chance. Use another, such as {IMAGE_ENCODERS[0]}."
            )
        return alone.shape[1]

    @cached_property
    def label(self) -> str:
        """Its name with its revision, which for a folder is the hash of its weights."""
        return f"{self.name}@{self.revision or self.fingerprint}"

    def settings(self) -> dict[str, Any]:
        """For `recipe.json`. A folder has no revision."""
        found = {"name": self.name, "revision": self.revision, "fingerprint": self.fingerprint, "width": self.width}
        return found | {"mean": list(self.network.mean), "std": list(self.network.std), "output": self.network.output}

    def is_like(self, recorded: Mapping[str, Any]) -> bool:
        return self.fingerprint == recorded["fingerprint"] or self.label == f"{recorded['name']}@{recorded['revision']}"

    @cached_property
    def for_samples(self) -> "ImageEncoder":
        """The same encoder, streamlined for the gradients of public images."""
        found = copy.copy(self)
        if self.device.type == "cpu":
            with seeded(_CPU, "check"), full_precision(_CPU):
                found.network = streamlined(self.network, self._prepared(torch.rand(2, 3, 16, 16)))
        return found

    def _prepared(self, x: Tensor) -> Tensor:
        x = (resized(x, (self.side, self.side)).expand(-1, 3, -1, -1) - self._mean) / self._std
        return x.contiguous(memory_format=torch.channels_last)

    def with_stages(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """For images on 0..1: the features, and each stage's maps."""
        features, stages = self.network(self._prepared(x))
        return F.normalize(features.float()), stages

    def __call__(self, x: Tensor) -> Tensor:
        return self.with_stages(x)[0]


def micro_batch_size_of(side: int, device: torch.device) -> int:
    """How many images go through an encoder at once."""
    return max(1, (10 if device.type == "cpu" else 160) * ENCODER_SIZE**2 // side**2)


@torch.no_grad()
def rows_of(encode: Callable[[Tensor], Tensor], images: Tensor, like: ImageEncoder, title: str = "") -> Tensor:
    """`encode` on images, as bytes or on 0..1, with rows on the CPU. With a `title` there is a bar.

    The last tile is filled up. With batches of one shape, not even an image's round-off depends on the others.
    """
    micro_batch_size, device, rows = micro_batch_size_of(like.side, like.device), like.device, []
    with full_precision(device), seeded(device, "encode"), bar(title, len(images), bool(title)) as progress:
        for part in images.split(micro_batch_size):
            whole = torch.cat([part, part.new_zeros(micro_batch_size - len(part), *part.shape[1:])])
            rows.append(encode(as_pixels(send(whole, device)))[: len(part)].cpu())
            progress.update(len(part))
    return torch.cat(rows)


def seconds_an_image(encode: Callable[[Tensor], Tensor], shape: Sequence[int], like: ImageEncoder) -> float:
    micro_batch_size, began = micro_batch_size_of(like.side, like.device), time.perf_counter()
    encode(torch.zeros(micro_batch_size, *shape))
    return (time.perf_counter() - began) / micro_batch_size


def sources_of(given: Sources) -> list[StrPath]:
    """From names between commas, or a list."""
    listed = isinstance(given, str) and not Path(given).expanduser().is_dir()
    found = [name.strip() for name in str(given).split(",")] if listed else given
    found = list(found) if isinstance(found, list | tuple) else [found]  # type: ignore[list-item]
    if not found or not all(isinstance(name, str | os.PathLike) and name for name in found):
        raise InputError(f"--encoder must be names or folders between commas, not {given!r}.")
    return found


def load_encoders(given: Sources | None, side: int | None, device: torch.device) -> list[ImageEncoder]:
    sources = sources_of(IMAGE_ENCODERS if given is None else given)
    found = [ImageEncoder(source, side or ENCODER_SIZE, device) for source in sources]
    if len({encoder.fingerprint for encoder in found}) < len(found):
        raise InputError("--encoder names one model twice. Give each once.")
    return found


def settings_of(encoders: Sequence[ImageEncoder]) -> dict[str, Any]:
    return {"encoders": [encoder.settings() for encoder in encoders], "encoder_size": encoders[0].side}


def flags_of(encoders: Sequence[ImageEncoder]) -> dict[str, Any]:
    return {"encoder": [encoder.label for encoder in encoders], "encoder_size": encoders[0].side}


def recorded_encoders(recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those that the samples were made with, each once and with the `side` that it saw."""
    settings = recipe.get("settings", {})
    found = [known | {"side": settings["encoder_size"]} for known in settings.get("encoders", ())]
    for part in (*({"settings": task} for task in settings.get("tasks", ())), *settings.get("parts", ())):
        found += recorded_encoders(part)
    return list({known["fingerprint"]: known for known in found}.values())


def recorded_sources(recorded: Sequence[Mapping[str, Any]]) -> list[str]:
    """The encoders in a release's settings. A release cannot name a folder to be read."""
    if folders := [known["name"] for known in recorded if known["revision"] is None]:
        names = ",".join(known["name"] for known in recorded)
        raise InputError(
            f"The release was made with an encoder in a folder, {folders[0]}. Give its encoders' paths or names, as "
            f"in --encoder {names}."
        )
    return [named_by_release(known["name"], known["revision"], "--encoder") for known in recorded]


def load_recorded(settings: Mapping[str, Any], given: Sources | None, device: torch.device) -> list[ImageEncoder]:
    """The very encoders that a release was made with, in its order. `given` says where they are."""
    recorded = settings["encoders"]
    found = load_encoders(recorded_sources(recorded) if given is None else given, settings["encoder_size"], device)
    ordered = [encoder for known in recorded for encoder in found if encoder.is_like(known)]
    if not len(ordered) == len(found) == len(recorded):
        names = ", ".join(known["name"] for known in recorded)
        raise InputError(f"The release was made with other encoders. Give {names} with --encoder, and no others.")
    return ordered
