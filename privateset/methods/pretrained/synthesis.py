"""Making images whose rows are near their targets. This is post-processing, and reads no record."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from kornia.losses import total_variation
from torch import Tensor, nn

from privateset.methods.matching.priors import Generated, Prior
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.targets import targets_of
from privateset.methods.state import Tensors, restore, snapshot
from privateset.models.augment import random_crops
from privateset.models.classifiers import Shape
from privateset.models.encoders.images import ImageEncoder, micro_batch_size_of, resized
from privateset.models.encoders.texture import texture
from privateset.models.generator import max_weights
from privateset.models.views import posed
from privateset.system.devices import quick_precision, seconds_of, seeded
from privateset.system.processes import Team

DEFAULT_STEPS = 120
LEARNING_RATES = {"pixels": 0.01, "generator": 0.003}
MAX_LEARNING_RATE_SCALE = 2  # Fewer steps on pixels are larger, by the square root of the ratio and up to this factor.
ADAM_BETAS = (0.5, 0.95)

TEXTURE_WEIGHT = 3.5  # Relative to the first encoder's feature loss.
TOTAL_VARIATION_WEIGHT = 0.15  # Relative to an encoder's gradient, which is normalised.
OUT_OF_RANGE_WEIGHT = 3.0  # Likewise, for pixels that have left 0..1.
# The share of colour in the finest level. It doubles with each coarser one, as real images have little fine colour.
FINEST_COLOUR = 0.1
MIN_CROP = 0.85
POSE_STRENGTH = 0.7  # Samples of one cluster start in different poses, and would otherwise end much alike.
START_MARGIN = 0.02  # The start keeps this far inside 0..1.


class Pyramid(Prior):
    """A fixed start plus levels of detail, each half as fine as the last. Coarse shapes then move as fast as pixels."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        count, channels, height, width = start.shape
        levels = max(1, min(height, width).bit_length() - 2)
        self._start = start
        self.levels = nn.ParameterList(
            start.new_zeros(count, channels, height >> level, width >> level) for level in range(levels)
        )

    def forward(self) -> Tensor:
        x = self._start
        for index, level in enumerate(self.levels):
            grey = level.mean(1, keepdim=True)
            muted = grey.lerp(level, min(1, FINEST_COLOUR * 2**index))
            x = x + F.interpolate(muted, x.shape[2:], mode="bilinear")
        return x


@dataclass(frozen=True)
class SynthesisConfig:
    """What is to be made. `shape` is that of a sample, and `thumbnail` that of a row's last block."""

    shape: Shape
    thumbnail: Shape
    spc: int
    steps: int
    prior: str
    seed: int

    def learnt_values(self, classes: int) -> int:
        """At most how many numbers are learnt. A pyramid has a third more than its images have pixels."""
        values = self.spc * classes * math.prod(self.shape) * 4 // 3
        if self.prior == "generator":
            values += max_weights(classes)
        return values

    def learning_rate(self) -> float:
        if self.prior != "pixels":
            return LEARNING_RATES[self.prior]
        scale = min(max(1, math.sqrt(DEFAULT_STEPS / self.steps)), MAX_LEARNING_RATE_SCALE)
        return scale * LEARNING_RATES[self.prior]

    def settings(self) -> dict[str, Any]:
        """For `recipe.json`."""
        return {"spc": self.spc, "steps": self.steps, "prior": self.prior, "thumbnail": list(self.thumbnail)}


class Synthesis:
    """Each step follows the first encoder and one of the others, on a random crop of each image.

    Crops and several encoders keep the images from fitting one network's quirks. `checkpoint` is an earlier `state()`
    to go on from, or is empty.
    """

    def __init__(
        self,
        statistics: Statistics,
        encoders: Sequence[ImageEncoder],
        config: SynthesisConfig,
        checkpoint: Mapping[str, Tensor],
    ) -> None:
        self._encoders = [encoder.for_samples for encoder in encoders]
        self._config = config
        self._device = encoders[0].device
        self._radii = statistics.radii.tolist()
        self._micro_batch_size = micro_batch_size_of(encoders[0].side, self._device, with_gradients=True)

        with seeded(self._device, config.seed, "targets"):
            targets = targets_of(statistics, len(encoders), config.spc)
            *blocks, thumbnails = targets.blocks
            self._targets = [block.to(self._device) for block in blocks]
            self.labels = targets.labels
            # For each encoder and sample, the three random numbers that place its crop. Each step draws new ones.
            self._crop_draws = torch.rand(len(encoders), len(thumbnails), 3)
            start = self._start(thumbnails, targets.shares_cluster)
            self._prior = self._initial_prior(start, len(statistics.sizes), is_resumed=bool(checkpoint))
        self._optimiser = torch.optim.Adam(self._prior.parameters(), betas=ADAM_BETAS, eps=1e-12)
        restore("prior", self._prior, self._optimiser, checkpoint)
        self.steps_done = int(checkpoint["done"]) if checkpoint else 0

    def _start(self, thumbnails: Tensor, shares_cluster: Tensor) -> Tensor:
        """The enlarged thumbnails. They are no larger than what the encoders see, which is all that can be learnt."""
        config = self._config
        _, height, width = config.shape
        height = min(height, self._encoders[0].side)
        width = min(width, self._encoders[0].side)
        start = F.interpolate(thumbnails.view(-1, *config.thumbnail), (height, width), mode="bicubic")
        in_other_pose = posed(start, torch.full((len(start),), POSE_STRENGTH))
        start = torch.where(shares_cluster.view(-1, 1, 1, 1), in_other_pose, start)
        return start.clamp(START_MARGIN, 1 - START_MARGIN).to(self._device)

    def _initial_prior(self, start: Tensor, classes: int, is_resumed: bool) -> Prior:
        config = self._config
        if config.prior == "generator":
            _, channels, height, width = start.shape
            generated = Generated((channels, height, width), classes, config.spc).to(self._device)
            return generated.fit(start, thoroughly=not is_resumed)
        return Pyramid(start)

    def _at_full_size(self, x: Tensor) -> Tensor:
        return resized(x.clamp(0, 1), self._config.shape[1:])

    def _mismatch(self, encoder: int, x: Tensor, rows: slice) -> Tensor:
        """The squared distance, in radii, of the samples `rows` from their targets under one encoder."""
        crops = random_crops(self._at_full_size(x), MIN_CROP, self._crop_draws[encoder, rows])
        with quick_precision(self._device):
            features, stages = self._encoders[encoder].with_stages(crops)
        target_features = F.normalize(self._targets[encoder][rows])
        loss = (features - target_features).square().sum() / self._radii[encoder] ** 2

        textures = texture(stages) if encoder == 0 else []
        for block, values in enumerate(textures, start=len(self._encoders)):
            gap = (values - self._targets[block][rows]).square().sum() / self._radii[block] ** 2
            loss = loss + TEXTURE_WEIGHT / len(textures) * gap
        return loss

    def _encoders_of_step(self, step: int) -> list[int]:
        others = len(self._encoders) - 1
        return [0, 1 + step % others] if others else [0]

    def _gradient(self, x: Tensor, rows: slice, step: int) -> Tensor:
        """The gradient for `x`, which are the samples `rows`.

        Some encoders' gradients are far larger than others', and vary widely between images, so each is normalised.
        """
        x = x.requires_grad_()
        in_range = x.detach().clamp(0, 1).requires_grad_()
        roughness = total_variation(x, "mean").mean(1)
        overshoot = (x - in_range.detach()).square().mean((1, 2, 3))
        penalty = TOTAL_VARIATION_WEIGHT * roughness + OUT_OF_RANGE_WEIGHT * overshoot
        [total] = torch.autograd.grad(penalty.sum() * math.sqrt(x[0].numel()), x)
        for encoder in self._encoders_of_step(step):
            [gradient] = torch.autograd.grad(self._mismatch(encoder, in_range, rows), in_range)
            total = total + F.normalize(gradient.flatten(1)).view(x.shape).nan_to_num(0, 0, 0)
        return total

    def _micro_batches(self, team: Team) -> list[slice]:
        own_rows = team.own(len(self.labels))
        starts = range(own_rows.start, own_rows.stop, self._micro_batch_size)
        return [slice(start, min(start + self._micro_batch_size, own_rows.stop)) for start in starts]

    def _step(self, team: Team) -> None:
        config = self._config
        step = self.steps_done
        with seeded(self._device, config.seed, "synthesis", step), torch.enable_grad():
            x = self._prior()
            # Drawn for all the samples, so that a crop does not depend on how they are shared out.
            self._crop_draws = torch.rand_like(self._crop_draws)
            gradients = [self._gradient(x[rows].detach(), rows, step) for rows in self._micro_batches(team)]
            own_gradient = torch.cat([x[:0].detach(), *gradients])  # A process may have no sample at all.
            x.backward(team.joined(own_gradient, len(x)))
        decay = (1 + math.cos(math.pi * step / config.steps)) / 2
        self._optimiser.param_groups[0]["lr"] = config.learning_rate() * decay
        self._optimiser.step()
        self._optimiser.zero_grad()

    def run(self, team: Team | None = None) -> Iterator[int]:
        """Take the remaining steps, and yield how many are done. The processes of a `team` share out the samples."""
        while self.steps_done < self._config.steps:
            self._step(team or Team())
            self.steps_done += 1
            yield self.steps_done

    def estimated_seconds(self) -> float:
        """The time of all the steps, from each encoder's turn on one micro-batch, with all the samples in memory."""
        rows = slice(self._micro_batch_size)
        turns = range(max(1, len(self._encoders) - 1))
        with seeded(self._device, "rehearsal"), torch.enable_grad():
            x = self._prior()
            x.sum().backward()
            seconds = [seconds_of(partial(self._gradient, x[rows].detach(), rows, turn)) for turn in turns]
        return self._config.steps * sum(seconds) / len(seconds) * len(x) / len(x[rows])

    def state(self) -> Tensors:
        return snapshot("prior", self._prior, self._optimiser) | {"done": torch.tensor(self.steps_done)}

    @torch.no_grad()
    def samples(self) -> Tensor:
        """The images class by class, on the CPU, and rounded as an image file would be."""
        return (self._at_full_size(self._prior().cpu()) * 255).round().contiguous() / 255
