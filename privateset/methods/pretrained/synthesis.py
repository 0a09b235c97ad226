"""Images whose rows are near their targets. This is post-processing: it has no door, and reads no record."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from kornia.losses import total_variation
from torch import Tensor, nn

from privateset.methods.matching.priors import Generated, Prior
from privateset.methods.pretrained.rows import texture
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.targets import targets_of
from privateset.methods.state import State, restore, snapshot
from privateset.models.augment import random_crops
from privateset.models.classifiers import Shape
from privateset.models.encoders.images import ImageEncoder, micro_batch_size_of, resized
from privateset.models.generator import most_weights
from privateset.system.devices import quick_precision, seconds_of, seeded
from privateset.system.processes import Team

STEPS = 120
LEARNING_RATES = {"pixels": 0.01, "generator": 0.003}
# A run of fewer steps takes larger ones, by the square root of the ratio and up to so many times.
MAX_HASTE = 2
# Beside the first encoder's features, and beside an encoder's gradient, whose length is made 1.
TEXTURE, ROUGHNESS, OUTSIDE = 3.5, 0.15, 3.0
# The share of colour in the finest level. It doubles with each coarser one, as real images have little fine colour.
COLOUR = 0.1
MIN_CROP = 0.85
# Winograd's kernels are large, so a CPU takes so many tiles for each reading of them.
CPU_TILES = 2


class Pyramid(Prior):
    """A fixed start plus levels of detail, each half as fine as the last. Coarse shapes then move as fast as pixels."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self._start, (count, channels, height, width) = start, start.shape
        halvings = range(max(1, min(height, width).bit_length() - 2))
        self.levels = nn.ParameterList(start.new_zeros(count, channels, height >> i, width >> i) for i in halvings)

    def forward(self) -> Tensor:
        x = self._start
        for index, level in enumerate(self.levels):
            muted = level.mean(1, keepdim=True).lerp(level, min(1, COLOUR * 2**index))
            x = x + F.interpolate(muted, x.shape[2:], mode="bilinear")
        return x


@dataclass(frozen=True)
class SynthesisConfig:
    """What is to be made. `thumbnail` is the shape of a row's last block."""

    shape: Shape
    thumbnail: Shape
    spc: int
    steps: int
    prior: str
    seed: int

    def values(self, classes: int) -> int:
        """At most how many numbers are learnt."""
        return self.spc * classes * math.prod(self.shape) * 4 // 3 + most_weights(classes) * (self.prior == "generator")

    def learning_rate(self) -> float:
        haste = min(max(1, math.sqrt(STEPS / self.steps)), MAX_HASTE) if self.prior == "pixels" else 1
        return haste * LEARNING_RATES[self.prior]

    def settings(self) -> dict[str, Any]:
        return {"spc": self.spc, "steps": self.steps, "prior": self.prior, "thumbnail": list(self.thumbnail)}


class Synthesis:
    """Each step follows the first encoder and one of the others, on a random crop of each image.

    Crops and several encoders keep the images from fitting one network's quirks. `state` is a checkpoint to go on from.
    """

    def __init__(
        self, statistics: Statistics, encoders: Sequence[ImageEncoder], order: SynthesisConfig, state: State
    ) -> None:
        self._encoders = [encoder.for_samples for encoder in encoders]
        self._order, self._device = order, encoders[0].device
        self._tile = micro_batch_size_of(encoders[0].side, self._device) * (
            CPU_TILES if self._device.type == "cpu" else 1
        )
        self._radii, (channels, *sides) = statistics.radii.tolist(), order.shape
        # The encoders cannot see finer detail than this.
        height, width = (min(side, encoders[0].side) for side in sides)
        with seeded(self._device, order.seed, "targets"):
            (*targets, thumbnails), self.labels = targets_of(statistics, len(encoders), order.spc)
            self._targets = [target.to(self._device) for target in targets]
            start = F.interpolate(thumbnails.view(-1, *order.thumbnail), (height, width), mode="bicubic")
            start = start.clamp(0.02, 0.98).to(self._device)
            self._prior: Prior = Pyramid(start)
            self._draws = torch.rand(len(encoders), len(start), 3)
            if order.prior == "generator":
                generated = Generated((channels, height, width), len(statistics.sizes), order.spc)
                self._prior = generated.to(self._device).fit(start, whole=not state)
        self._optimiser = torch.optim.Adam(self._prior.parameters(), betas=(0.5, 0.95), eps=1e-12)
        restore("prior", self._prior, self._optimiser, state)
        self.done = int(state["done"]) if state else 0

    def _whole(self, x: Tensor) -> Tensor:
        return resized(x.clamp(0, 1), self._order.shape[1:])

    def _mismatch(self, index: int, x: Tensor, rows: slice) -> Tensor:
        crops = random_crops(self._whole(x), MIN_CROP, self._draws[index, rows])
        with quick_precision(self._device):
            features, stages = self._encoders[index].with_stages(crops)
        loss = (features - F.normalize(self._targets[index][rows])).square().sum() / self._radii[index] ** 2
        textures = texture(stages) if index == 0 else []
        for block, found in enumerate(textures, len(self._encoders)):
            gap = (found - self._targets[block][rows]).square().sum() / self._radii[block] ** 2
            loss = loss + TEXTURE / len(textures) * gap
        return loss

    def _gradient(self, x: Tensor, rows: slice, step: int) -> Tensor:
        """Some encoders' gradients are far larger than others', and vary widely between images, so each is scaled."""
        x, inside, others = x.requires_grad_(), x.detach().clamp(0, 1).requires_grad_(), len(self._encoders) - 1
        penalty = ROUGHNESS * total_variation(x, "mean").mean(1) + OUTSIDE * (x - inside.detach()).square().mean(
            (1, 2, 3)
        )
        [total] = torch.autograd.grad(penalty.sum() * math.sqrt(x[0].numel()), x)
        for index in (0, 1 + step % others) if others else (0,):
            [gradient] = torch.autograd.grad(self._mismatch(index, inside, rows), inside)
            total = total + F.normalize(gradient.flatten(1)).view(x.shape).nan_to_num(0, 0, 0)
        return total

    def run(self, team: Team | None = None) -> Iterator[None]:
        """Yields after each step. The processes of a `team` each take some of the samples."""
        order, micro_batch_size, team = self._order, self._tile, team or Team()
        own = team.own(len(self.labels))
        micro_batches = [
            slice(start, min(start + micro_batch_size, own.stop))
            for start in range(own.start, own.stop, micro_batch_size)
        ]
        while self.done < order.steps:
            with seeded(self._device, order.seed, "synthesis", self.done), torch.enable_grad():
                # For all the samples, so that a crop does not depend on how they are shared out.
                x, self._draws = self._prior(), torch.rand_like(self._draws)
                gradients = [self._gradient(x[rows].detach(), rows, self.done) for rows in micro_batches]
                x.backward(team.joined(torch.cat([x[:0].detach(), *gradients]), len(x)))
            cooled = (1 + math.cos(math.pi * self.done / order.steps)) / 2
            self._optimiser.param_groups[0]["lr"] = order.learning_rate() * cooled
            self._optimiser.step()
            self._optimiser.zero_grad()
            self.done += 1
            yield

    def seconds_a_step(self) -> float:
        """From a turn of each encoder on one tile, with all the samples in memory."""
        turns, micro_batch_size = max(1, len(self._encoders) - 1), slice(self._tile)
        with seeded(self._device, "rehearsal"), torch.enable_grad():
            x = self._prior()
            x.sum().backward()
            seconds = [
                seconds_of(partial(self._gradient, x[micro_batch_size].detach(), micro_batch_size, turn))
                for turn in range(turns)
            ]
        return sum(seconds) / turns * len(x) / len(x[micro_batch_size])

    def state(self) -> State:
        return snapshot("prior", self._prior, self._optimiser) | {"done": torch.tensor(self.done)}

    @torch.no_grad()
    def samples(self) -> Tensor:
        """Class by class, on the CPU, and rounded as an image file would be."""
        return (self._whole(self._prior().cpu()) * 255).round().contiguous() / 255


def seconds_for(statistics: Statistics, encoders: Sequence[ImageEncoder], order: SynthesisConfig) -> float:
    return order.steps * Synthesis(statistics, encoders, order, {}).seconds_a_step()
