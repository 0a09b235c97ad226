"""DP-MERF (Harder, Adamczewski and Park, 2021): a generator fitted to each class's noised mean Fourier features."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.matching.kmeans import working_shape
from privateset.methods.method import State
from privateset.models.classifiers import Shape
from privateset.models.generator import CODE, Generator
from privateset.privacy.accounting import calibrate
from privateset.privacy.door import PrivateData
from privateset.privacy.ledger import Event
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import keep_freed_memory, seeded
from privateset.system.errors import InputError

EMBEDDING = "embedding"
# The embedding is released in blocks of frequencies. Together they cost what one query would, and a crash loses one.
BLOCKS = 8
FREQUENCIES = 256
# The kernel is exp(-d² / (2 × this)), where d² is the mean squared difference of two images' pixels.
KERNEL_VARIANCE = 0.04
UPDATES = 1000
BATCH_SIZE = 200
LEARNING_RATE = 0.01
# Codes are drawn this much narrower for the release than for fitting, as the outlying ones give malformed images.
TRUNCATION = 0.7
MAX_SAMPLES = 10**6
MAX_PIXELS = 2**29


def settings() -> dict[str, float]:
    """For `recipe.json`."""
    return {
        "frequencies": BLOCKS * FREQUENCIES,
        "kernel_variance": KERNEL_VARIANCE,
        "truncation": TRUNCATION,
        "updates": UPDATES,
        "learning_rate": LEARNING_RATE,
    }


def values(classes: int) -> int:
    """How many numbers a checkpoint holds."""
    return 2 * BLOCKS * FREQUENCIES * classes


def events(eps: float, delta: float) -> dict[str, Event]:
    return {EMBEDDING: calibrate(eps, delta, 1.0, BLOCKS)}


def check_samples(samples: int, shape: Shape, classes: int) -> None:
    most = min(MAX_SAMPLES, MAX_PIXELS // math.prod(shape))
    if not classes <= samples <= most:
        raise InputError(
            f"--samples must be from {classes:,}, which is one a class, to {most:,} for images of this size, "
            f"not {samples:,}."
        )


def apportion(samples: int, counts: Sequence[float]) -> Tensor:
    """`samples` labels in order: one of each class, and the rest in proportion to `counts`."""
    ends = torch.tensor([0, *counts], dtype=torch.float64).cumsum(0)
    return torch.repeat_interleave(1 + (ends / ends[-1] * (samples - len(counts))).round().long().diff())


def fourier_features(x: Tensor, frequencies: Tensor) -> Tensor:
    """Unit vectors whose inner products estimate the Gaussian kernel (Rahimi and Recht, 2007)."""
    angles = x.flatten(1) @ frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(frequencies.shape[1])


def embedding_query(frequencies: Tensor, shape: Shape, classes: int) -> Query:
    """Each record's features in its class's row. One query covers all classes, and a person's records are averaged."""

    def vectors(batch: Batch) -> list[Vectors]:
        x = F.adaptive_avg_pool2d(batch.x, working_shape(shape)[1:])
        return [Vectors(batch.y, fourier_features(x, frequencies) / batch.unit_size[:, None])]

    return Query((Part((classes, 2 * frequencies.shape[1]), 1.0),), vectors, tile=2**20 // math.prod(shape))


class Merf:
    """`data` must have `events` planned. Records are read only by `data.release`; `sample` reads none."""

    def __init__(self, data: PrivateData, seed: int, state: State) -> None:
        self._data, self._seed = data, seed
        self._sums = {name: value.to(data.device) for name, value in state.items()}

    def _frequencies(self, block: int) -> Tensor:
        pixels = math.prod(working_shape(self._data.shape))
        with seeded(self._data.device, self._seed, EMBEDDING, block):
            return (torch.randn(pixels, FREQUENCIES) / math.sqrt(KERNEL_VARIANCE * pixels)).to(self._data.device)

    def run(self) -> Iterator[str]:
        data = self._data
        while data.remaining(EMBEDDING):
            block = data.used(EMBEDDING)
            query = embedding_query(self._frequencies(block), data.shape, len(data.classes))
            self._sums[f"block {block}"] = data.release(query, EMBEDDING)[0].float()
            yield EMBEDDING

    def state(self) -> State:
        return self._sums

    def _fit(self, counts: Sequence[float], on_update: Callable[[], object], updates: int) -> Generator:
        data, classes = self._data, len(counts)
        keep_freed_memory()
        blocks = [block for block in range(BLOCKS) if f"block {block}" in self._sums]
        if not blocks:
            raise InputError(
                "This run's answers are all lost, and its budget is spent. Begin another with a new --out."
            )
        frequencies = torch.cat([self._frequencies(block) for block in blocks], dim=1)
        sums = torch.cat([self._sums[f"block {block}"].view(classes, 2, -1) for block in blocks], dim=2).flatten(1)
        target = sums / math.sqrt(len(blocks)) / sums.new_tensor(counts)[:, None]
        target /= target.norm(dim=1, keepdim=True).clamp(min=1)  # A mean of unit vectors is no longer than 1.

        generator = Generator(working_shape(data.shape), classes).to(data.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.Adam(generator.parameters(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
        each = max(4, min(BATCH_SIZE // classes, 32))
        for _ in range(updates):
            chosen = torch.randperm(classes)[: BATCH_SIZE // each].to(data.device)
            x = generator(torch.randn(len(chosen) * each, CODE).to(data.device), chosen.repeat_interleave(each))
            means = fourier_features(x, frequencies).view(len(chosen), each, -1).mean(1)
            # The squared distance without each sample's product with itself, which would favour a collapsed generator.
            loss = (means * (means * each / (each - 1) - 2 * target[chosen])).sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            on_update()
        return generator.eval()

    def sample(
        self, labels: Tensor, counts: Sequence[float], on_update: Callable[[], object], updates: int = 0
    ) -> Tensor:
        """Fit a generator and draw an image for each label, on the CPU. `counts` are the classes' noisy sizes."""
        device, shape = self._data.device, self._data.shape
        with seeded(device, self._seed, "generator"):
            with torch.enable_grad():
                generator = self._fit(counts, on_update, updates or UPDATES)
            codes = TRUNCATION * torch.randn(len(labels), CODE)
            with torch.no_grad():
                drawn = [
                    generator(z.to(device), y.to(device)).cpu()
                    for z, y in zip(codes.split(256), labels.split(256), strict=True)
                ]
        return F.interpolate(torch.cat(drawn), shape[1:], mode="bilinear").clamp_(0, 1).contiguous()
