"""Differentiable augmentation of normalised images. Pixels that come in from outside are zero, which is the mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from kornia.geometry.transform import crop_by_transform_mat, warp_affine
from torch import Tensor

from privateset.system.devices import send
from privateset.system.errors import InputError

OPERATIONS = ("colour", "shift", "cutout", "scale", "rotate", "flip")
_SPELLINGS = {"color": "colour", "crop": "shift", "turn": "rotate"}


def _between(count: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(count)


@dataclass(frozen=True)
class Augmentation:
    """Gives each image one of `operations`, chosen for each image or for the whole batch, at a strength of its own.

    `shift` is in pixels, or under 1 a fraction of the side. `scale` is each axis's range; `degrees` is the most turn.
    """

    operations: tuple[str, ...]
    per_image: bool
    shift: float
    scale: tuple[float, float]
    degrees: float

    def __call__(self, x: Tensor, shared: bool = False) -> Tensor:
        """With `shared`, all images change alike, and the draws do not depend on how many there are."""
        if not self.operations:
            return x
        count = 1 if shared else len(x)
        drawn = torch.randint(len(self.operations), (count if self.per_image else 1,)).expand(count)
        chosen = {name: drawn == index for index, name in enumerate(self.operations) if (drawn == index).any()}
        if chosen.keys() - {"colour", "cutout"}:
            x = self._warp(x, chosen, count)
        for name, change in (("colour", _colour), ("cutout", _cutout)):
            if name in chosen:
                x = torch.where(send(chosen[name], x.device).view(-1, 1, 1, 1), change(x, count), x)
        return x

    def _warp(self, x: Tensor, chosen: dict[str, Tensor], count: int) -> Tensor:
        """The draws are ours, as kornia's random crop and flip would make a GPU wait."""
        height, width = x.shape[2:]
        angle, stretch, shift = torch.zeros(count), torch.ones(count, 2), torch.zeros(count, 2)
        if "rotate" in chosen:
            angle = chosen["rotate"] * _between(count, -1, 1) * math.radians(self.degrees)
        for axis, side in enumerate((width, height)):
            if "scale" in chosen:
                stretch[:, axis] = _between(count, *self.scale).where(chosen["scale"], 1)
            if "shift" in chosen:
                most = int(self.shift if self.shift >= 1 else self.shift * side + 0.5)
                shift[:, axis] = chosen["shift"] * torch.randint(-most, most + 1, (count,))
        if "flip" in chosen:
            stretch[chosen["flip"] & (torch.rand(count) < 0.5), 0] = -1
        cos, sin, centre = angle.cos(), angle.sin(), torch.tensor([width - 1, height - 1]) / 2
        linear = torch.stack([cos, -sin, sin, cos], dim=1).view(count, 2, 2) * stretch[:, None]
        maps = torch.cat([linear, (centre + shift - linear @ centre)[..., None]], dim=2)
        return warp_affine(x, send(maps.to(x.dtype), x.device), (height, width))


def _colour(x: Tensor, count: int) -> Tensor:
    """Brightness, saturation and contrast. Kornia's would clamp normalised images to 0..1."""
    brightness, saturation, contrast = send(torch.rand(3, count, 1, 1, 1, dtype=x.dtype), x.device)
    x = x + brightness - 0.5
    x = torch.lerp(x.mean(1, keepdim=True), x, 2 * saturation)
    return torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast + 0.5)


def _cutout(x: Tensor, count: int) -> Tensor:
    """Blank a box of half the height and half the width, centred anywhere."""
    rows, columns = (
        (torch.arange(side) - torch.randint(side, (count, 1)) + 0.5).abs() < side / 4 for side in x.shape[2:]
    )
    return x.masked_fill(send(rows[:, None, :, None] & columns[:, None, None, :], x.device), 0)


def paper_augmentation(channels: int) -> Augmentation:
    """That of Chen, Kerkouche and Fritz (2022), who leave colour images as they are."""
    return Augmentation(("shift", "scale", "rotate") if channels == 1 else (), True, 4, (0.8, 1.2), 45)


DSA = Augmentation(("colour", "shift", "cutout", "scale", "rotate"), False, 1 / 8, (1 / 1.2, 1.2), 15)


def parse_operations(names: str | Sequence[str]) -> tuple[str, ...]:
    """The operations that `--augment` lists."""
    listed = [name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)]
    found = tuple(dict.fromkeys(_SPELLINGS.get(name, name) for name in listed if listed != ["none"]))
    if not set(found) <= set(OPERATIONS):
        raise InputError(f"--augment must be none or a list from {','.join(OPERATIONS)}, not {names!r}.")
    return found


def random_crops(x: Tensor, least: float = 0.8, draws: Tensor | None = None) -> Tensor:
    """A random part of each image, at least this share of its sides, enlarged. Never mirrored: left may be a class.

    `draws` (N, 3) are uniform on 0..1.
    """
    draws, (height, width) = torch.rand(len(x), 3) if draws is None else draws, x.shape[2:]
    share, centre = least + (1 - least) * draws[:, :1], torch.tensor([width - 1, height - 1]) / 2
    middle = centre * (1 + (2 * draws[:, 1:] - 1) * (1.04 - share))
    maps = torch.cat([torch.eye(2) / share[..., None], (centre - middle / share)[..., None]], dim=2)
    return crop_by_transform_mat(x, send(maps, x.device), (height, width), padding_mode="reflection")
