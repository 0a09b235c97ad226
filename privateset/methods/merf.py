"""DP-MERF (Harder, Adamczewski and Park, 2021): a generator fitted to each class's noised mean Fourier features."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.matching.kmeans import working_shape
from privateset.methods.method import Estimate, Method, MethodOutput, Setup
from privateset.methods.plan import PerClass, Plan
from privateset.methods.state import AnswersLostError, State
from privateset.models.classifiers import Shape
from privateset.models.generator import CODE_LENGTH, Generator
from privateset.privacy.accounting import calibrate
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.errors import InputError
from privateset.system.method_options import GeneratorOptions

EMBEDDING = "embedding"  # The only phase.
# The embedding is released in blocks of frequencies. Together they cost what one query would, and a crash loses one.
BLOCKS = 8
FREQUENCIES_PER_BLOCK = 256
# The kernel is exp(-d² / (2 × this)), where d² is the mean squared difference of two images' pixels.
KERNEL_VARIANCE = 0.04
MICRO_BATCH_PIXELS = 2**20

UPDATES = 1000
REHEARSAL_UPDATES = 2
BATCH_SIZE = 200
LEARNING_RATE = 0.01
# An update draws this many images of each class that it takes. With many classes it takes only some of them.
MIN_IMAGES_PER_CLASS = 4
MAX_IMAGES_PER_CLASS = 32
# Codes are drawn this much narrower for the release than for fitting, as the outlying ones give malformed images.
TRUNCATION = 0.7
SAMPLING_BATCH_SIZE = 256

DEFAULT_SAMPLES = 5000
MAX_SAMPLES = 10**6
MAX_PIXELS = 2**29  # In all the samples together, which are 2 GB as float32.


def fourier_features(x: Tensor, frequencies: Tensor) -> Tensor:
    """Unit vectors (N, 2 × frequencies) whose inner products estimate the Gaussian kernel (Rahimi and Recht, 2007)."""
    angles = x.flatten(1) @ frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(frequencies.shape[1])


def embedding_query(frequencies: Tensor, shape: Shape, classes: int) -> Query:
    """The sum of each class's Fourier features, with a bound of 1.

    One query covers all the classes, since a person may be in several. A person's records are averaged.
    """

    def vectors(batch: Batch) -> list[Vectors]:
        x = F.adaptive_avg_pool2d(batch.x, working_shape(shape)[1:])
        return [Vectors(batch.y, fourier_features(x, frequencies) / batch.unit_size[:, None])]

    part = Part((classes, 2 * frequencies.shape[1]), bound=1.0)
    return Query((part,), vectors, micro_batch_size=MICRO_BATCH_PIXELS // math.prod(shape))


@dataclass(frozen=True)
class MerfPlan(Plan):
    """`class_sizes` are the classes' noisy numbers of units."""

    class_sizes: PerClass

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        return {EMBEDDING: calibrate(eps, delta, 1.0, BLOCKS)}


class Merf(Method[GeneratorOptions, MerfPlan]):
    """The state holds each block's noised sums. Fitting the generator to them is post-processing."""

    name = "merf"
    plan_type = MerfPlan
    titles: ClassVar = {EMBEDDING: "Embedding"}

    def __init__(self, setup: Setup, options: GeneratorOptions) -> None:
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        pixels = math.prod(setup.schema.shape)
        max_samples = min(MAX_SAMPLES, MAX_PIXELS // pixels)
        self.samples = options.samples or DEFAULT_SAMPLES
        if not classes <= self.samples <= max_samples:
            raise InputError(
                f"--samples must be from {classes:,}, which is one a class, to {max_samples:,} for images of this "
                f"size, not {self.samples:,}."
            )
        # The samples are written once and never checkpointed, so they need a quarter of the room of learnt values.
        self.learnt_values = 2 * BLOCKS * FREQUENCIES_PER_BLOCK * classes + self.samples * pixels // 4

    def flags(self) -> dict[str, Any]:
        return super().flags() | {"samples": self.samples}

    def plan(self, size: PublicSize, eps: float, delta: float) -> MerfPlan:
        return MerfPlan(size.by_class)

    def run(self, plan: MerfPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        while private_data.remaining(EMBEDDING):
            block = private_data.used(EMBEDDING)
            query = embedding_query(self._frequencies(block), private_data.shape, len(private_data.classes))
            [sums] = private_data.release(query, EMBEDDING)
            state[f"block {block}"] = sums.float()
            yield EMBEDDING

    def finish(self, plan: MerfPlan, state: State) -> MethodOutput:
        labels = self.labels_by_share(self.samples, plan.class_sizes)
        settings = {
            "frequencies": BLOCKS * FREQUENCIES_PER_BLOCK,
            "kernel_variance": KERNEL_VARIANCE,
            "truncation": TRUNCATION,
            "updates": UPDATES,
            "learning_rate": LEARNING_RATE,
            "samples": self.samples,
        }
        return MethodOutput(settings, self.sample(plan, state, labels), labels)

    def sample(self, plan: MerfPlan, state: State, labels: Tensor) -> Tensor:
        """Fit a generator to the state, and draw an image for each label. The images are on the CPU."""
        with seeded(self.setup.device, self.setup.seed, "generator"):
            generator = self._fit(plan, state, UPDATES, self.setup.progress)
            return self._draw(generator, labels)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Time the fitting, which takes far longer than the queries."""
        setup = self.setup
        plan = MerfPlan(size.by_class)
        state = State()
        next(self.run(plan, setup.stand_in(2, {EMBEDDING: 1}), state))
        with seeded(setup.device, "rehearsal"):
            generator = self._fit(plan, state, updates=1)
            self._draw(generator, self.labels_by_share(self.samples, plan.class_sizes))
            seconds = seconds_of(lambda: next(self._fit(plan, state, REHEARSAL_UPDATES).parameters()))
        return Estimate(UPDATES * seconds / REHEARSAL_UPDATES, f"the generator on {setup.device}")

    def _frequencies(self, block: int) -> Tensor:
        """One block's random frequencies (pixels, frequencies). They follow from the seed, and are public."""
        setup = self.setup
        pixels = math.prod(working_shape(setup.schema.shape))
        with seeded(setup.device, setup.seed, EMBEDDING, block):
            frequencies = torch.randn(pixels, FREQUENCIES_PER_BLOCK) / math.sqrt(KERNEL_VARIANCE * pixels)
        return frequencies.to(setup.device)

    def _class_means(self, class_sizes: Sequence[float], state: State, blocks: Sequence[int]) -> Tensor:
        """Each class's noised mean features, laid out as `fourier_features` does for all the blocks' frequencies."""
        cosines_and_sines = [state[f"block {block}"].view(len(class_sizes), 2, -1) for block in blocks]
        sums = torch.cat([part.to(self.setup.device) for part in cosines_and_sines], dim=2).flatten(1)
        means = sums / math.sqrt(len(blocks)) / sums.new_tensor(class_sizes)[:, None]
        return means / means.norm(dim=1, keepdim=True).clamp(min=1)  # A mean of unit vectors is no longer than 1.

    @torch.enable_grad()
    def _fit(self, plan: MerfPlan, state: State, updates: int, show_progress: bool = False) -> Generator:
        """A generator whose images have the noised class means, in the blocks that no crash has lost."""
        device = self.setup.device
        classes = len(plan.class_sizes)
        blocks = [block for block in range(BLOCKS) if f"block {block}" in state]
        if not blocks:
            raise AnswersLostError
        frequencies = torch.cat([self._frequencies(block) for block in blocks], dim=1)
        targets = self._class_means(plan.class_sizes, state, blocks)

        generator = Generator(working_shape(self.setup.schema.shape), classes)
        generator.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.Adam(generator.parameters(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
        per_class = max(MIN_IMAGES_PER_CLASS, min(BATCH_SIZE // classes, MAX_IMAGES_PER_CLASS))
        with bar("Fitting the generator", updates, show_progress) as progress:
            for _ in range(updates):
                labels = torch.randperm(classes)[: BATCH_SIZE // per_class].to(device)
                codes = torch.randn(len(labels) * per_class, CODE_LENGTH).to(device)
                x = generator(codes, labels.repeat_interleave(per_class))
                means = fourier_features(x, frequencies).view(len(labels), per_class, -1).mean(1)
                # The squared distance, less each image's product with itself, which would favour a collapsed generator.
                loss = (means * (means * per_class / (per_class - 1) - 2 * targets[labels])).sum()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
                progress.update()
        return generator.eval()

    @torch.no_grad()
    def _draw(self, generator: Generator, labels: Tensor) -> Tensor:
        device = self.setup.device
        codes = TRUNCATION * torch.randn(len(labels), CODE_LENGTH)
        batches = zip(codes.split(SAMPLING_BATCH_SIZE), labels.split(SAMPLING_BATCH_SIZE), strict=True)
        images = torch.cat([generator(z.to(device), y.to(device)).cpu() for z, y in batches])
        return F.interpolate(images, self.setup.schema.shape[1:], mode="bilinear").clamp_(0, 1).contiguous()
