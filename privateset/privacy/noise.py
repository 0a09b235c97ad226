"""Noise and sampling, from a cipher that the operating system keys. No seed reaches this module."""

import math
import ssl
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from privateset.system.devices import send

# An exponential draw past this would have few significant bits left.
_TAIL_START = 20.0
# The tail is drawn afresh this many times over, each time `_TAIL_START` further out.
_TAIL_REDRAWS = 3
# A noised sum is rounded to a grid that is this many powers of two below the noise's scale.
# `accounting.threshold_delta` allows for half a step of this grid.
_GRID_BITS = 10


class Source:
    """Secure randomness, on the CPU. It has no state to save. Tests replace it with a subclass; no flag does."""

    def _bytes(self, count: int) -> bytes:
        return ssl.RAND_bytes(count)

    def _uniform(self, count: int) -> Tensor:
        """Float64 on (0, 1): the odd multiples of 2⁻⁵³, which are exact and symmetric about a half."""
        mantissas = np.frombuffer(self._bytes(8 * count), np.uint64) >> np.uint64(12)
        # With the sign and the exponent of 1.0 above them, 52 random bits are a float on [1, 2).
        mantissas |= np.float64(1).view(np.uint64)
        return torch.from_numpy(mantissas.view(np.float64)).sub_(1 - 2.0**-53)

    def _exponential(self, count: int) -> Tensor:
        """Exponential draws of scale 1.

        The law has no memory, so its far tail can be drawn afresh. That fills the tail's gaps, and carries it past 96.
        """
        draws = self._uniform(count).log_().neg_()
        for redraw in range(1, _TAIL_REDRAWS + 1):
            start = redraw * _TAIL_START
            if draws.max() <= start:
                break
            is_in_tail = draws > start
            draws[is_in_tail] = start - self._uniform(int(is_in_tail.sum())).log_()
        return draws

    def gaussian(self, count: int) -> Tensor:
        """Standard normal draws, by Box and Muller's method. They reach 13.9 deviations."""
        pairs = (count + 1) // 2
        radius = self._exponential(pairs).mul_(2).sqrt_()
        angle = self._uniform(pairs).mul_(2 * math.pi)
        cosine = angle.cos()
        sine = angle.sin_()
        return torch.stack([cosine, sine]).mul_(radius).view(-1)[:count]

    def laplace(self, count: int) -> Tensor:
        """Laplace draws of scale 1, each the difference of two exponential draws."""
        first, second = self._exponential(2 * count).view(2, count)
        return first - second

    def partition(self, units: int, batches: int) -> list[Tensor]:
        """The sorted units of each batch. Each of range(units) joins one batch at random, whatever the others do."""
        batch_of_unit = self._uniform(units).mul_(batches).long().clamp_(max=batches - 1)
        batch_sizes = batch_of_unit.bincount(minlength=batches).tolist()
        return list(batch_of_unit.argsort(stable=True).split(batch_sizes))

    def poisson(self, units: int, rate: float) -> Tensor:
        """A Poisson sample, sorted: each of range(units) is in it independently, with probability `rate`.

        The gaps between sampled units are geometric, and it is those that are drawn. The time therefore follows the
        size of the batch, and not that of the dataset.
        """
        if rate >= 1:
            return torch.arange(units)
        pieces = [torch.zeros(0, dtype=torch.int64)]
        last_unit = -1
        while rate > 0 and last_unit < units - 1:
            # These are a few more gaps than the rest of the units are expected to need.
            gap_count = int(1.1 * rate * (units - last_unit)) + 32
            skipped = self._uniform(gap_count).log() / math.log1p(-rate)
            gaps = skipped.clamp(max=units).long() + 1
            pieces.append(last_unit + gaps.cumsum(0))
            last_unit = int(pieces[-1][-1])
        sampled = torch.cat(pieces)
        return sampled[sampled < units]


class PrefetchingSource(Source):
    """A source that prepares the next draw of each size on another thread, so that a GPU need not wait.

    Each draw is served once. One that is prepared and never asked for is never seen.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._prepared: dict[tuple[object, ...], Future[Tensor]] = {}

    def _serve(self, key: tuple[object, ...], draw: Callable[[], Tensor]) -> Tensor:
        def prepare() -> Tensor:
            values = draw()
            return values.pin_memory() if torch.cuda.is_available() else values

        current = self._prepared.pop(key, None)
        if current is None:
            current = self._thread.submit(prepare)
        self._prepared[key] = self._thread.submit(prepare)
        return current.result()

    def gaussian(self, count: int) -> Tensor:
        return self._serve(("gaussian", count), partial(super().gaussian, count))

    def poisson(self, units: int, rate: float) -> Tensor:
        return self._serve(("poisson", units, rate), partial(super().poisson, units, rate))


def add_noise(exact: Tensor, mechanism: str, scale: float, source: Source) -> Tensor:
    """An exact float64 sum plus fresh noise. `scale` is the Gaussian deviation or the Laplace scale, and is public.

    The result is rounded to a public power-of-two grid, at most 1/1024 of the scale. Rounding the sum discards the low
    bits, whose pattern can betray the exact value (Mironov, 2012). A scale of 0 is the non-private control.
    """
    if scale == 0:
        return exact
    draw = source.gaussian if mechanism == "gaussian" else source.laplace
    noise = send(draw(exact.numel()), exact.device).view(exact.shape)
    noised = exact.add(noise, alpha=scale)

    grid = 2.0 ** (math.floor(math.log2(scale)) - _GRID_BITS)
    rounded = noised.mul_(1 / grid).round_().mul_(grid)
    return rounded.add_(0.0)  # Adding zero erases the sign of -0.0.
