"""Differentiable augmentation of images (N, C, H, W).

The random draws are made here, on the CPU, because kornia's random crop and flip would make a GPU wait.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from kornia.geometry.transform import crop_by_transform_mat, warp_affine
from torch import Tensor

from privateset.system.devices import send
from privateset.system.errors import InputError

OPERATIONS = ("colour", "shift", "cutout", "scale", "rotate", "flip")
# These operations move pixels, and are done together as one affine map.
_WARPS = ("shift", "scale", "rotate", "flip")
_OTHER_SPELLINGS = {"color": "colour", "crop": "shift", "turn": "rotate"}
# A random crop can lie anywhere in this multiple of the image's sides, so it may reach a little past an edge.
_CROP_REACH = 1.04


@dataclass(frozen=True)
class Augmentation:
    """Applies one of `operations` to each normalised image, at a random strength of the image's own.

    Pixels that come in from outside an image are zero, which is the mean after normalisation.

    Attributes:
        operations: Some of `OPERATIONS`. With none, images are left as they are.
        per_image: Whether the operation is chosen for each image, or once for the whole batch.
        shift: The largest shift, in pixels. A value under 1 is a fraction of the side.
        scale: The range of the factor by which each axis is stretched.
        degrees: The largest rotation.
    """

    operations: tuple[str, ...]
    per_image: bool
    shift: float
    scale: tuple[float, float]
    degrees: float

    def __call__(self, x: Tensor, shared: bool = False) -> Tensor:
        """Augment a batch. With `shared`, all images change alike, and the draws do not depend on their number."""
        if not self.operations:
            return x
        count = 1 if shared else len(x)
        masks = self._choose_operations(count)
        if any(operation in masks for operation in _WARPS):
            x = self._warp(x, masks, count)
        if "colour" in masks:
            x = _where(masks["colour"], _change_colour(x, count), x)
        if "cutout" in masks:
            x = _where(masks["cutout"], _cut_out(x, count), x)
        return x

    def _choose_operations(self, count: int) -> dict[str, Tensor]:
        """Return, for each operation that some image gets, the mask (count) of those images."""
        draws = count if self.per_image else 1
        choices = torch.randint(len(self.operations), (draws,)).expand(count)
        masks = {operation: choices == index for index, operation in enumerate(self.operations)}
        return {operation: mask for operation, mask in masks.items() if mask.any()}

    def _warp(self, x: Tensor, masks: Mapping[str, Tensor], count: int) -> Tensor:
        height, width = x.shape[2:]
        angles = torch.zeros(count)
        stretches = torch.ones(count, 2)
        shifts = torch.zeros(count, 2)

        if "rotate" in masks:
            angles = masks["rotate"] * _uniform(count, -1, 1) * math.radians(self.degrees)
        for axis, side in enumerate((width, height)):
            if "scale" in masks:
                stretches[:, axis] = torch.where(masks["scale"], _uniform(count, *self.scale), 1)
            if "shift" in masks:
                max_shift = self._max_shift(side)
                shifts[:, axis] = masks["shift"] * torch.randint(-max_shift, max_shift + 1, (count,))
        if "flip" in masks:
            flipped = masks["flip"] & (torch.rand(count) < 0.5)
            stretches[flipped, 0] = -1

        maps = _affine_maps(angles, stretches, shifts, _centre_of(x))
        return warp_affine(x, send(maps.to(x.dtype), x.device), (height, width))

    def _max_shift(self, side: int) -> int:
        """Return the largest shift along a side, in whole pixels."""
        if self.shift >= 1:
            return int(self.shift)
        return int(self.shift * side + 0.5)


def _uniform(count: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(count)


def _where(mask: Tensor, changed: Tensor, unchanged: Tensor) -> Tensor:
    """Take the images of `mask` from `changed`, and the others from `unchanged`."""
    return torch.where(send(mask, changed.device).view(-1, 1, 1, 1), changed, unchanged)


def _centre_of(x: Tensor) -> Tensor:
    """Return the images' centre in kornia's coordinates, which are (column, row)."""
    height, width = x.shape[2:]
    return torch.tensor([width - 1, height - 1]) / 2


def _affine_maps(angles: Tensor, stretches: Tensor, shifts: Tensor, centre: Tensor) -> Tensor:
    """Return the matrices (N, 2, 3) that stretch and rotate about `centre`, and then shift."""
    cos = angles.cos()
    sin = angles.sin()
    rotations = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)
    linear = rotations * stretches[:, None]
    translations = centre + shifts - linear @ centre
    return torch.cat([linear, translations[..., None]], dim=2)


def _change_colour(x: Tensor, count: int) -> Tensor:
    """Change brightness, saturation and contrast. Kornia's functions would clamp normalised images to 0..1."""
    brightness, saturation, contrast = send(torch.rand(3, count, 1, 1, 1, dtype=x.dtype), x.device)
    x = x + brightness - 0.5
    x = torch.lerp(x.mean(1, keepdim=True), x, 2 * saturation)
    return torch.lerp(x.mean((1, 2, 3), keepdim=True), x, contrast + 0.5)


def _cut_out(x: Tensor, count: int) -> Tensor:
    """Blank a box of half the height and half the width, centred anywhere."""
    rows = _random_half(x.shape[2], count)
    columns = _random_half(x.shape[3], count)
    boxes = rows[:, None, :, None] & columns[:, None, None, :]
    return x.masked_fill(send(boxes, x.device), 0)


def _random_half(side: int, count: int) -> Tensor:
    """Return masks (count, side) of the pixels that lie within a quarter of the side of a random centre."""
    centres = torch.randint(side, (count, 1))
    return (torch.arange(side) - centres + 0.5).abs() < side / 4


def paper_augmentation(channels: int) -> Augmentation:
    """Return the augmentation of Chen, Kerkouche and Fritz (2022), who leave colour images as they are."""
    operations = ("shift", "scale", "rotate") if channels == 1 else ()
    return Augmentation(operations, per_image=True, shift=4, scale=(0.8, 1.2), degrees=45)


# Differentiable Siamese augmentation, as the `dsa` protocol uses it.
DSA = Augmentation(
    operations=("colour", "shift", "cutout", "scale", "rotate"),
    per_image=False,
    shift=1 / 8,
    scale=(1 / 1.2, 1.2),
    degrees=15,
)


def parse_operations(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return the operations that `--augment` lists, each once and in its order."""
    items = names.split(",") if isinstance(names, str) else names
    spellings = [item.strip().lower() for item in items]
    if spellings == ["none"]:
        return ()
    operations = [_OTHER_SPELLINGS.get(spelling, spelling) for spelling in spellings]
    if any(operation not in OPERATIONS for operation in operations):
        raise InputError(f"--augment must be none or a list from {','.join(OPERATIONS)}, not {names!r}.")
    return tuple(dict.fromkeys(operations))


def random_crops(x: Tensor, min_share: float = 0.8, draws: Tensor | None = None) -> Tensor:
    """Enlarge a random part of each image to the whole image's size.

    A part has at least `min_share` of each side. It is never mirrored, because left and right may be classes.
    `draws` (N, 3) are uniform on 0..1, and set each part's size and its position across and down.
    """
    if draws is None:
        draws = torch.rand(len(x), 3)
    height, width = x.shape[2:]
    centre = _centre_of(x)

    shares = min_share + (1 - min_share) * draws[:, :1]
    crop_centres = centre * (1 + (2 * draws[:, 1:] - 1) * (_CROP_REACH - shares))
    linear = torch.eye(2) / shares[..., None]
    translations = centre - crop_centres / shares
    maps = torch.cat([linear, translations[..., None]], dim=2)
    return crop_by_transform_mat(x, send(maps, x.device), (height, width), padding_mode="reflection")
