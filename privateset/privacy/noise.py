"""Noise and sampling, from a cipher that the operating system keys. No seed reaches this module."""

import math
import ssl
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from privateset.system.devices import send

# Past this, an exponential draw would have few significant bits left.
_TAIL = 20.0


class Source:
    """Secure randomness. It has no state to save. Tests replace it with a subclass; no flag does."""

    def _bytes(self, count: int) -> bytes:
        return ssl.RAND_bytes(count)

    def _uniform(self, count: int) -> Tensor:
        """Float64 on (0, 1): the odd multiples of 2⁻⁵³, which are exact and symmetric about a half."""
        words = np.frombuffer(self._bytes(8 * count), np.uint64) >> np.uint64(12)
        words |= np.float64(1).view(np.uint64)  # As floats, these lie on [1, 2).
        return torch.from_numpy(words.view(np.float64)).sub_(1 - 2.0**-53)

    def _exponential(self, count: int) -> Tensor:
        """The law has no memory, so its far tail is drawn afresh. That fills its gaps, and carries it past 96."""
        draws = self._uniform(count).log_().neg_()
        for start in (_TAIL, 2 * _TAIL, 3 * _TAIL):
            if draws.max() <= start:
                break
            far = draws > start
            draws[far] = start - self._uniform(int(far.sum())).log_()
        return draws

    def gaussian(self, count: int) -> Tensor:
        """Standard normal draws, by Box and Muller's method. They reach 13.9 deviations."""
        pairs = (count + 1) // 2
        radius, angle = self._exponential(pairs).mul_(2).sqrt_(), self._uniform(pairs).mul_(2 * math.pi)
        return torch.stack([angle.cos(), angle.sin_()]).mul_(radius).view(-1)[:count]

    def laplace(self, count: int) -> Tensor:
        """Laplace draws of scale 1, as the difference of two exponential ones."""
        first, second = self._exponential(2 * count).view(2, count)
        return first - second

    def partition(self, units: int, batches: int) -> list[Tensor]:
        """Sorted indices for each batch. Each of range(units) joins one, whatever the others do."""
        chosen = self._uniform(units).mul_(batches).long().clamp_(max=batches - 1)
        return list(chosen.argsort(stable=True).split(chosen.bincount(minlength=batches).tolist()))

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


class Ahead(Source):
    """Prepares the next draw of each size on another thread, so that a GPU need not wait. Each is served once."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._next: dict[tuple[object, ...], Future[Tensor]] = {}

    def _served(self, draw: Callable[..., Tensor], *arguments: object) -> Tensor:
        def prepare() -> Tensor:
            return draw(*arguments).pin_memory() if torch.cuda.is_available() else draw(*arguments)

        ready = self._next.pop(arguments, None) or self._thread.submit(prepare)
        self._next[arguments] = self._thread.submit(prepare)
        return ready.result()

    def gaussian(self, count: int) -> Tensor:
        return self._served(super().gaussian, count)

    def poisson(self, units: int, rate: float) -> Tensor:
        return self._served(super().poisson, units, rate)


def add_noise(exact: Tensor, mechanism: str, scale: float, source: Source) -> Tensor:
    """`exact` (float64) plus noise, rounded to a public power-of-two grid at most 1/1024 of the noise's scale.

    Rounding the sum discards the low bits, whose pattern can betray the exact value (Mironov, 2012).
    """
    if scale == 0:
        return exact
    draw = source.gaussian if mechanism == "gaussian" else source.laplace
    noised = exact.add(send(draw(exact.numel()), exact.device).view(exact.shape), alpha=scale)
    grid = 2.0 ** (math.floor(math.log2(scale)) - 10)
    return noised.mul_(1 / grid).round_().mul_(grid).add_(0.0)  # Adding zero erases the sign of -0.0.
