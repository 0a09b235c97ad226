"""Invented records, with which a method is tried and timed before anything is spent."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from privateset.system.labelling import Modality, Schema


def invented_pixels(shape: Sequence[int]) -> Tensor:
    """A fixed, varied pattern on 0..1."""
    return torch.arange(math.prod(shape)).mul(37).remainder(256).view(*shape) / 255


def invented_input(schema: Schema) -> Any:
    """A batch of one record, as an encoder takes it: a list of texts or, for images, bytes (1, C, H, W)."""
    if schema.modality == Modality.TEXT:
        return ["An invented text."]
    return (255 * invented_pixels(schema.shape)).round().byte()[None]
