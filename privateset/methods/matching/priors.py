"""What is optimised, and how it becomes samples."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.classifiers import Shape
from privateset.models.generator import CODE, Generator
from privateset.models.spectra import frequencies, image_of, spectrum_of

FITTING_UPDATES = 200


class Prior(nn.Module):
    """Calling a prior gives the samples, class by class. Images are (N, C, H, W), where 0 is black and 1 is white."""

    def project(self) -> None:
        """Restore the prior's constraints after an optimiser's step."""


class Pixels(Prior):
    """The samples themselves, as `offset + scale × parameter`. `bounded` keeps them on 0..1.

    `colour` scales the part of the gradient that differs between channels, which under a weak signal is mostly noise.
    `smoothing` damps its fine detail, by half at 1 / `smoothing` half waves across the image.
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
        self.values = nn.Parameter((start - offset) / scale)
        if colour != 1:
            self.values.register_hook(lambda gradient: gradient.mean(1, keepdim=True).lerp(gradient, colour))
        if smoothing:
            kept = 1 / (1 + (smoothing * frequencies(start.shape[2], start.shape[3], start.device)).square())
            self.values.register_hook(lambda gradient: image_of(kept * spectrum_of(gradient)))
        self._offset, self._scale, self._bounded = offset, scale, bounded

    def forward(self) -> Tensor:
        return self._offset + self._scale * self.values

    def project(self) -> None:
        if self._bounded:
            self.values.data.clamp_(-self._offset / self._scale, (1 - self._offset) / self._scale)


class Tokens(Prior):
    """Token embeddings (N, tokens, D), learnt in units of the table's deviation `scale`."""

    def __init__(self, start: Tensor, scale: float) -> None:
        super().__init__()
        self.values, self._scale = nn.Parameter(start / scale), scale

    def forward(self) -> Tensor:
        return self._scale * self.values


class Generated(Prior):
    """A generator's images for one fixed code a sample. Its weights are what is optimised."""

    codes: Tensor
    labels: Tensor

    def __init__(self, shape: Shape, classes: int, spc: int) -> None:
        super().__init__()
        self.generator = Generator(shape, classes)
        self.register_buffer("codes", torch.randn(classes * spc, CODE))
        self.register_buffer("labels", torch.arange(classes).repeat_interleave(spc))

    def forward(self) -> Tensor:
        return self.generator(self.codes, self.labels)

    @torch.enable_grad()
    def fit(self, samples: Tensor, whole: bool = True) -> Self:
        """Learn to draw `samples`. Unless `whole`, as when a checkpoint will replace the weights, only begin to."""
        optimiser = torch.optim.Adam(self.parameters(), 0.01)
        for _ in range(FITTING_UPDATES if whole else 1):
            F.mse_loss(self(), samples).backward()
            optimiser.step()
            optimiser.zero_grad()
        return self
