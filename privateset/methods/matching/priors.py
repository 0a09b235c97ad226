"""Priors: what is optimised, and how it becomes the samples."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.classifiers import Shape
from privateset.models.generator import CODE_LENGTH, Generator
from privateset.models.spectra import frequencies, image_of, spectrum_of

FITTING_UPDATES = 200  # For a generator to learn the samples that it starts from.
FITTING_LEARNING_RATE = 0.01


class Prior(nn.Module):
    """Calling a prior gives the samples, class by class. Images are (N, C, H, W), where 0 is black and 1 is white."""

    def project(self) -> None:
        """Restore the prior's constraints after an optimiser's step."""


class Pixels(Prior):
    """The samples themselves, as `offset + scale × parameter`.

    Args:
        bounded: Keep the samples on 0..1.
        colour: Scales the part of the gradient that differs between channels. Under a weak signal it is mostly noise.
        smoothing: Damps the gradient's fine detail, by half at 1 / `smoothing` half waves across the image.
    """

    def __init__(
        self,
        start: Tensor,
        offset: float = 0.0,
        scale: float = 1.0,
        bounded: bool = True,
        colour: float = 1.0,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self._offset = offset
        self._scale = scale
        self._bounded = bounded
        self.values = nn.Parameter((start - offset) / scale)
        if colour != 1:
            self.values.register_hook(lambda gradient: gradient.mean(1, keepdim=True).lerp(gradient, colour))
        if smoothing:
            frequency = frequencies(start.shape[2], start.shape[3], start.device)
            low_pass = 1 / (1 + (smoothing * frequency).square())
            self.values.register_hook(lambda gradient: image_of(low_pass * spectrum_of(gradient)))

    def forward(self) -> Tensor:
        return self._offset + self._scale * self.values

    def project(self) -> None:
        if self._bounded:
            black = -self._offset / self._scale
            white = (1 - self._offset) / self._scale
            self.values.data.clamp_(black, white)


class Tokens(Prior):
    """Token embeddings (N, tokens, D). They are learnt in units of `scale`, the deviation of the encoder's table."""

    def __init__(self, start: Tensor, scale: float) -> None:
        super().__init__()
        self._scale = scale
        self.values = nn.Parameter(start / scale)

    def forward(self) -> Tensor:
        return self._scale * self.values


class Generated(Prior):
    """A generator's images for one fixed code per sample. The generator's weights are what is optimised."""

    codes: Tensor
    labels: Tensor

    def __init__(self, shape: Shape, classes: int, spc: int) -> None:
        super().__init__()
        self.generator = Generator(shape, classes)
        self.register_buffer("codes", torch.randn(classes * spc, CODE_LENGTH))
        self.register_buffer("labels", torch.arange(classes).repeat_interleave(spc))

    def forward(self) -> Tensor:
        return self.generator(self.codes, self.labels)

    @torch.enable_grad()
    def fit(self, samples: Tensor, thoroughly: bool = True) -> Self:
        """Learn to draw `samples`. One update is enough for a rehearsal, or before a checkpoint is restored."""
        optimiser = torch.optim.Adam(self.parameters(), FITTING_LEARNING_RATE)
        for _ in range(FITTING_UPDATES if thoroughly else 1):
            F.mse_loss(self(), samples).backward()
            optimiser.step()
            optimiser.zero_grad()
        return self
