"""DP-MERF (Harder, Adamczewski and Park, 2021): a generator fitted to each class's noised mean Fourier features."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.matching.kmeans import working_shape
from privateset.methods.method import Method, Result, Setup, apportion
from privateset.methods.state import State
from privateset.models.classifiers import Shape
from privateset.models.generator import CODE, Generator
from privateset.privacy.accounting import calibrate
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.errors import InputError
from privateset.system.method_options import GeneratorOptions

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
SAMPLES, MAX_SAMPLES = 5000, 10**6
MAX_PIXELS = 2**29


def fourier_features(x: Tensor, frequencies: Tensor) -> Tensor:
    """Unit vectors whose inner products estimate the Gaussian kernel (Rahimi and Recht, 2007)."""
    angles = x.flatten(1) @ frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(frequencies.shape[1])


def embedding_query(frequencies: Tensor, shape: Shape, classes: int) -> Query:
    """Each record's features in its class's row. One query covers all classes, and a person's records are averaged."""

    def vectors(batch: Batch) -> list[Vectors]:
        x = F.adaptive_avg_pool2d(batch.x, working_shape(shape)[1:])
        return [Vectors(batch.y, fourier_features(x, frequencies) / batch.unit_size[:, None])]

    return Query((Part((classes, 2 * frequencies.shape[1]), 1.0),), vectors, micro_batch_size=2**20 // math.prod(shape))


class Merf(Method[GeneratorOptions]):
    name, titles = "merf", {EMBEDDING: "Embedding"}

    def __init__(self, setup: Setup, options: GeneratorOptions) -> None:
        super().__init__(setup, options)
        classes, pixels = len(setup.schema.classes), math.prod(setup.schema.shape)
        self.samples, most = options.samples or SAMPLES, min(MAX_SAMPLES, MAX_PIXELS // pixels)
        if not classes <= self.samples <= most:
            raise InputError(
                f"--samples must be from {classes:,}, which is one a class, to {most:,} for images of this size, "
                f"not {self.samples:,}."
            )
        # The samples are written once and never checkpointed, so they need a quarter of the room of learnt values.
        self.values = 2 * BLOCKS * FREQUENCIES * classes + self.samples * pixels // 4

    def flags(self) -> dict[str, Any]:
        return super().flags() | {"samples": self.samples}

    def plan(self, size: PublicSize, eps: float, delta: float) -> dict[str, Event]:
        return {EMBEDDING: calibrate(eps, delta, 1.0, BLOCKS)}

    def _frequencies(self, block: int) -> Tensor:
        pixels = math.prod(working_shape(self.setup.schema.shape))
        with seeded(self.setup.device, self.setup.seed, EMBEDDING, block):
            return (torch.randn(pixels, FREQUENCIES) / math.sqrt(KERNEL_VARIANCE * pixels)).to(self.setup.device)

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        while private_data.remaining(EMBEDDING):
            block = private_data.used(EMBEDDING)
            query = embedding_query(self._frequencies(block), private_data.shape, len(private_data.classes))
            state[f"block {block}"] = private_data.release(query, EMBEDDING)[0].float()
            yield EMBEDDING

    def _fit(self, state: State, counts: Sequence[float], updates: int, on_update: Callable[[], object]) -> Generator:
        device, classes = self.setup.device, len(counts)
        if not (blocks := [block for block in range(BLOCKS) if f"block {block}" in state]):
            raise InputError(
                "This run's answers are all lost, and its budget is spent. Begin another with a new --out."
            )
        frequencies = torch.cat([self._frequencies(block) for block in blocks], dim=1)
        sums = torch.cat([state[f"block {block}"].to(device).view(classes, 2, -1) for block in blocks], dim=2).flatten(
            1
        )
        target = sums / math.sqrt(len(blocks)) / sums.new_tensor(counts)[:, None]
        target /= target.norm(dim=1, keepdim=True).clamp(min=1)  # A mean of unit vectors is no longer than 1.

        generator = Generator(working_shape(self.setup.schema.shape), classes).to(
            device, memory_format=torch.channels_last
        )  # type: ignore[call-overload]
        optimiser = torch.optim.Adam(generator.parameters(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
        each = max(4, min(BATCH_SIZE // classes, 32))
        for _ in range(updates):
            chosen = torch.randperm(classes)[: BATCH_SIZE // each].to(device)
            x = generator(torch.randn(len(chosen) * each, CODE).to(device), chosen.repeat_interleave(each))
            means = fourier_features(x, frequencies).view(len(chosen), each, -1).mean(1)
            # The squared distance without each sample's product with itself, which would favour a collapsed generator.
            loss = (means * (means * each / (each - 1) - 2 * target[chosen])).sum()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            on_update()
        return generator.eval()

    def sample(self, state: State, labels: Tensor, counts: Sequence[float], updates: int = 0) -> Tensor:
        """Fit a generator and draw an image for each label, on the CPU. `counts` are the classes' noisy sizes."""
        setup, device = self.setup, self.setup.device
        with seeded(device, setup.seed, "generator"):
            with bar("Fitting the generator", UPDATES, setup.progress and not updates) as progress, torch.enable_grad():
                generator = self._fit(state, counts, updates or UPDATES, progress.update)
            parts = zip((TRUNCATION * torch.randn(len(labels), CODE)).split(256), labels.split(256), strict=True)
            with torch.no_grad():
                drawn = [generator(z.to(device), y.to(device)).cpu() for z, y in parts]
        return F.interpolate(torch.cat(drawn), setup.schema.shape[1:], mode="bilinear").clamp_(0, 1).contiguous()

    def rehearse(self) -> tuple[float, str]:
        state, counts = dict[str, Tensor](), self.setup.assumed_size.by_class
        next(self.run(self.setup.stand_in(2, embedding=1), state))
        self.sample(state, apportion(self.samples, counts), counts, updates=1)
        with seeded(self.setup.device, "rehearsal"), torch.enable_grad():
            seconds = seconds_of(lambda: next(self._fit(state, counts, 2, int).parameters()))
        return UPDATES * seconds / 2, f"the generator on {self.setup.device}"

    def finish(self, state: State, size: PublicSize) -> Result:
        labels = apportion(self.samples, size.by_class)
        settings = {"frequencies": BLOCKS * FREQUENCIES, "kernel_variance": KERNEL_VARIANCE, "truncation": TRUNCATION}
        settings |= {"updates": UPDATES, "learning_rate": LEARNING_RATE, "samples": self.samples}
        return Result(settings, self.sample(state, labels, size.by_class), labels)
