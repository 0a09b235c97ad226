"""The fast preset's start for images with no common layout, such as tiles of land or tissue: random textures.

Their class means are flat, so k-means centres would hold little but noise, which a network then learns by heart. A
record is described by its mean colour and its contrast at each scale, and each class by a Gaussian of those.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.state import State, prefixed, under
from privateset.models.classifiers import Shape
from privateset.models.spectra import frequencies, image_of, spectrum_of
from privateset.privacy.query import Batch, Part, Query, Vectors

# Class means that vary less than this over the image, as a deviation on 0..1, show no layout.
FLAT = 0.035
# Contrast is measured in the middle of a larger image, in so many octaves of brightness and bands of each colour.
MAX_WORKING_SIDE, OCTAVES, COLOUR_BANDS = 64, 5, 2
MIN_CONTRAST = 1e-4
# The first guess, for brightness and for colour: the contrast, and the deviation of the images' means.
CONTRAST, TONE_DEVIATION = (0.02, 0.004), (0.15, 0.03)
# A whitened description is clipped to this root mean square.
RESIDUAL = 1.25
MEAN_SHARE = 0.6
# Rounds are averaged from the first whose whitened move has less than this root mean square. Earlier ones only seek.
SETTLED = 0.5
_PREFIX = "textures/"


def lack_layout(means: Tensor, deviations: Tensor) -> bool:
    """Whether noised class means (classes, C, H, W) are surely flat at a coarse scale, and not clearly so at any other.

    `deviations` (classes) are those of their noise.
    """
    power, variance = spectrum_of(means).square() / means[0].numel(), deviations.square() / means[0].numel()
    weights = F.normalize(1 / (variance + 1e-12), p=1, dim=0)
    waves = frequencies(means.shape[2], means.shape[3], means.device)

    def estimate(chosen: Tensor, errors: float) -> float:
        """The power of these coefficients beyond the noise's, and so many standard errors."""
        count = chosen[0].numel()
        excess = weights @ (chosen.flatten(1).sum(1) - count * variance)
        return float(excess + errors * math.sqrt(2 * count) * (weights * variance).norm())

    return max(estimate(power[:, 0, (waves > 0) & (waves < 4)], 2), estimate(power[..., waves > 0], -4)) < FLAT**2


def _bands(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each coefficient's band (C, H, W), and its frequency (H, W)."""
    waves = frequencies(shape[1], shape[2], device, by_pixel=True)
    octave = (waves.log2().floor() + OCTAVES).clamp(0, OCTAVES - 1).long()
    colours = (OCTAVES + COLOUR_BANDS * tone + octave * COLOUR_BANDS // OCTAVES for tone in range(shape[0] - 1))
    return torch.stack([octave, *colours]), waves


@functools.lru_cache(maxsize=4)
def _band_means(shape: Shape, device: torch.device) -> Tensor:
    """(coefficients, bands): from the coefficients' powers to each band's mean of power × frequency²."""
    bands, waves = _bands(shape, device)
    members = F.one_hot(bands, OCTAVES + COLOUR_BANDS * (shape[0] - 1)) * (waves > 0)[..., None]
    return (members * waves[..., None].square()).flatten(0, 2) / members.sum((0, 1, 2)).clamp(min=1)


def _tones(spectrum: Tensor) -> Tensor:
    return spectrum[..., 0, 0] / math.sqrt(spectrum.shape[-2] * spectrum.shape[-1])


def describe(x: Tensor) -> Tensor:
    """For each image alone: its mean in each tone, then the logarithm of amplitude × frequency in each band."""
    top, left = (max(0, side - MAX_WORKING_SIDE) // 2 for side in x.shape[2:])
    spectrum = spectrum_of(x[..., top : top + MAX_WORKING_SIDE, left : left + MAX_WORKING_SIDE])
    power = spectrum.square().flatten(1) @ _band_means(spectrum.shape[1:], x.device).to(x.dtype)
    return torch.cat([_tones(spectrum), (power + MIN_CONTRAST**2).log() / 2], dim=1)


@dataclass(frozen=True)
class Textures:
    """Each class's mean description, a square `root` of the covariance that they share, and their noisy `counts`.

    `rounds` says how many answers are averaged in them.
    """

    means: Tensor
    root: Tensor
    counts: Tensor
    rounds: Tensor

    @classmethod
    def guessed(cls, means: Tensor, counts: Tensor) -> "Textures":
        """From the noised class means (classes, C, H, W). An image's contrasts mostly rise and fall together."""
        colours = means.shape[1] - 1
        contrasts = means.new_tensor([CONTRAST[0]] * OCTAVES + [CONTRAST[1]] * COLOUR_BANDS * colours).log()
        tones = means.new_tensor([TONE_DEVIATION[0]] + [TONE_DEVIATION[1]] * colours)
        together = 0.35 * torch.eye(len(contrasts), device=means.device) + 0.8 / math.sqrt(len(contrasts))
        described = torch.cat([_tones(spectrum_of(means)), contrasts.expand(len(means), -1)], dim=1)
        return cls(described, torch.block_diag(tones.diag(), together), counts, means.new_zeros(()))

    @classmethod
    def saved_in(cls, state: State) -> "Textures | None":
        return cls(**found) if (found := under(_PREFIX, state)) else None

    def state(self) -> State:
        return prefixed(_PREFIX, vars(self))

    def query(self, shape: Shape) -> Query:
        """Each class's sum of whitened residuals, and the sum of their outer products. A person's are averaged."""
        (classes, width), whitening = self.means.shape, torch.linalg.inv(self.root).T
        bound = RESIDUAL * math.sqrt(width)

        def vectors(batch: Batch) -> list[Vectors]:
            residual = (describe(batch.x) - self.means[batch.y]) @ whitening
            shared = residual / batch.unit_size[:, None]
            return [Vectors(batch.y, shared), Vectors(shared, residual)]

        parts = Part((classes, width), bound, MEAN_SHARE), Part((width, width), bound**2, 1 - MEAN_SHARE)
        return Query(parts, vectors, micro_batch_size=max(1, 2**20 // math.prod(shape)))

    def moved(self, sums: Tensor, products: Tensor) -> "Textures":
        """After the answer to `query`. No variance changes by more than fourfold, whatever the noise.

        While it seeks, the covariance is about the old means. So it widens where they are far off, and moves grow.
        """
        shifts, shares = sums.to(self.means) / self.counts[:, None], self.counts / self.counts.sum()
        rounds = self.rounds + ((self.rounds > 0) | (shares @ shifts.square().mean(1) < SETTLED**2))
        scatter = (products + products.T).to(self.means) / 2 / self.counts.sum()
        variances, axes = torch.linalg.eigh(scatter - (rounds > 0) * shifts.T @ (shifts * shares[:, None]))
        # The covariance needs a round more than the means to settle.
        root = self.root @ axes * (1 + (variances.clamp(1 / 4, 4) - 1) / (rounds - 1).clamp(min=1)).sqrt()
        return Textures(self.means + shifts @ self.root.T / rounds.clamp(min=1), root, self.counts, rounds)

    def samples(self, spc: int, shape: Shape) -> Tensor:
        """(classes, spc, C, H, W). The classes share their random draws, so that no chance pattern tells them apart."""
        device, channels = self.means.device, shape[0]
        draws = torch.randn(spc, self.means.shape[1]).to(device)
        described = self.means[:, None] + (draws - draws.mean(0)) @ self.root.T
        bands, waves = _bands(shape, device)
        amplitudes = described[..., channels:].clamp(max=0).exp()[..., bands] / waves.clamp(min=1 / MAX_WORKING_SIDE)
        spectrum = amplitudes * torch.randn(spc, *shape).to(device)
        spectrum[..., 0, 0] = described[..., :channels] * math.sqrt(shape[1] * shape[2])
        return image_of(spectrum).clamp(0, 1)
