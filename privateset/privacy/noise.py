"""Noise and sampling, from the operating system's secure source. No seed reaches this module."""

import math
import os

import numpy as np
import torch
from torch import Tensor


class Source:
    """Secure randomness. It has no state to save. Tests replace it with a subclass; no flag does."""

    def _bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def _uniform(self, count: int) -> Tensor:
        """Float64 on (0, 1): the odd multiples of 2⁻⁵³, which are exact and symmetric about a half."""
        words = np.frombuffer(self._bytes(8 * count), np.uint64)
        return torch.from_numpy(((words >> np.uint64(11)) | np.uint64(1)) * 2.0**-53)

    def gaussian(self, count: int) -> Tensor:
        """Standard normal draws. Adding two fills the gaps in one's far tail, and carries it past 8.2 deviations."""
        return torch.special.ndtri(self._uniform(2 * count)).view(2, count).sum(0) / math.sqrt(2)

    def laplace(self, count: int) -> Tensor:
        """Laplace draws of scale 1, as the difference of two exponential ones."""
        first, second = self._uniform(2 * count).log().view(2, count)
        return first - second

    def poisson(self, units: int, rate: float) -> Tensor:
        """Sorted indices: each of range(units) independently, with probability `rate`.

        The gaps between them are geometric, so the time follows the batch and not the dataset.
        """
        if rate >= 1:
            return torch.arange(units)
        found, last = [torch.zeros(0, dtype=torch.int64)], -1
        while rate > 0 and last < units - 1:
            gaps = self._uniform(int(1.1 * rate * (units - last)) + 32).log() / math.log1p(-rate)
            found.append(last + (gaps.clamp(max=units).long() + 1).cumsum(0))
            last = int(found[-1][-1])
        chosen = torch.cat(found)
        return chosen[chosen < units]


def add_noise(exact: Tensor, mechanism: str, scale: float, source: Source) -> Tensor:
    """`exact` (float64) plus noise, rounded to a public power-of-two grid at most 1/1024 of the noise's scale.

    Rounding the sum discards the low bits, whose pattern can betray the exact value (Mironov, 2012).
    """
    if scale == 0:
        return exact
    draw = source.gaussian if mechanism == "gaussian" else source.laplace
    noised = exact + scale * draw(exact.numel()).to(exact.device).view(exact.shape)
    grid = 2.0 ** (math.floor(math.log2(scale)) - 10)
    return (noised / grid).round() * grid + 0.0  # Adding zero erases the sign of -0.0.
