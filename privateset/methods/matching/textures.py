"""The `fast` preset's start for images with no common layout, such as tiles of land or tissue: random textures.

The class means of such images are flat, so k-means centres would hold little but noise, which a network then learns by
heart. Instead, a record is described by its mean colour and its contrast at each scale, and each class by a Gaussian
of those descriptions. A *tone* is a channel of an image's spectrum: first its brightness, and then its colours.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.state import Tensors, prefixed, under
from privateset.models.classifiers import Shape
from privateset.models.spectra import frequencies, image_of, spectrum_of
from privateset.privacy.query import Batch, Part, Query, Vectors

FLAT_DEVIATION = 0.035  # Class means that vary less than this over the image, on 0..1, show no layout.
COARSE_FREQUENCY = 4  # In half waves across the image. A layout shows under this.

MAX_WORKING_SIDE = 64  # Contrast is measured in the middle of a larger image.
OCTAVES = 5  # The bands of frequency in which the contrast of the brightness is measured.
COLOUR_BANDS = 2  # The bands for each colour.
MIN_CONTRAST = 1e-4  # Keeps the logarithm of a flat image's contrast finite.

# The first guess at a description, and at how it varies between images.
BRIGHTNESS_CONTRAST = 0.02
COLOUR_CONTRAST = 0.004
BRIGHTNESS_DEVIATION = 0.15
COLOUR_DEVIATION = 0.03
OWN_CONTRAST_DEVIATION = 0.35  # Of one band's log contrast on its own.
SHARED_CONTRAST_DEVIATION = 0.8  # Of all the bands together, as an image's contrasts mostly rise and fall as one.

RESIDUAL_BOUND = 1.25  # A whitened description is clipped to this root mean square.
MEAN_SHARE = 0.6  # The means' share of each event. The covariance has the rest.
MICRO_BATCH_PIXELS = 2**20
# Rounds are averaged from the first whose whitened move has less than this root mean square. Earlier ones only seek.
SETTLED_MOVE = 0.5
MAX_VARIANCE_CHANGE = 4  # No round changes a variance by more than this factor, whatever the noise.

_PREFIX = "textures/"


def lack_layout(means: Tensor, deviations: Tensor) -> bool:
    """Whether noised class means are surely flat at a coarse scale, and not clearly uneven at any other.

    `means` are (classes, C, H, W), and `deviations` (classes) are those of their noise.
    """
    values = means[0].numel()
    power = spectrum_of(means).square() / values
    noise_power = deviations.square() / values
    class_weights = F.normalize(1 / (noise_power + 1e-12), p=1, dim=0)
    frequency = frequencies(means.shape[2], means.shape[3], means.device)

    def power_beyond_noise(coefficients: Tensor, standard_errors: float) -> float:
        count = coefficients[0].numel()
        excess = class_weights @ (coefficients.flatten(1).sum(1) - count * noise_power)
        return float(excess + standard_errors * math.sqrt(2 * count) * (class_weights * noise_power).norm())

    coarse_brightness = power[:, 0, (frequency > 0) & (frequency < COARSE_FREQUENCY)]
    coarse_at_most = power_beyond_noise(coarse_brightness, standard_errors=2)
    overall_at_least = power_beyond_noise(power[..., frequency > 0], standard_errors=-4)
    return max(coarse_at_most, overall_at_least) < FLAT_DEVIATION**2


def _bands(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each coefficient's band (C, H, W), and its frequency (H, W)."""
    channels, height, width = shape
    frequency = frequencies(height, width, device, by_pixel=True)
    octave = (frequency.log2().floor() + OCTAVES).clamp(0, OCTAVES - 1).long()
    bands = [octave]
    for colour in range(channels - 1):
        bands.append(OCTAVES + COLOUR_BANDS * colour + octave * COLOUR_BANDS // OCTAVES)
    return torch.stack(bands), frequency


@functools.lru_cache(maxsize=4)
def _band_averaging(shape: Shape, device: torch.device) -> Tensor:
    """The matrix (coefficients, bands) from the coefficients' powers to each band's mean of power × frequency²."""
    bands, frequency = _bands(shape, device)
    band_count = OCTAVES + COLOUR_BANDS * (shape[0] - 1)
    members = F.one_hot(bands, band_count) * (frequency > 0)[..., None]
    return (members * frequency[..., None].square()).flatten(0, 2) / members.sum((0, 1, 2)).clamp(min=1)


def _mean_tones(spectrum: Tensor) -> Tensor:
    height, width = spectrum.shape[-2:]
    return spectrum[..., 0, 0] / math.sqrt(height * width)


def describe(x: Tensor) -> Tensor:
    """For each image alone: its mean in each tone, then the logarithm of amplitude × frequency in each band."""
    top = max(0, x.shape[2] - MAX_WORKING_SIDE) // 2
    left = max(0, x.shape[3] - MAX_WORKING_SIDE) // 2
    spectrum = spectrum_of(x[..., top : top + MAX_WORKING_SIDE, left : left + MAX_WORKING_SIDE])
    power = spectrum.square().flatten(1) @ _band_averaging(spectrum.shape[1:], x.device).to(x.dtype)
    log_contrasts = (power + MIN_CONTRAST**2).log() / 2
    return torch.cat([_mean_tones(spectrum), log_contrasts], dim=1)


@dataclass(frozen=True)
class Textures:
    """A Gaussian of descriptions for each class.

    Attributes:
        means: (classes, D), each class's mean description.
        root: (D, D), a square root of the covariance that the classes share.
        counts: (classes), their noisy numbers of units.
        rounds: How many answers are averaged in the means.
    """

    means: Tensor
    root: Tensor
    counts: Tensor
    rounds: Tensor

    @classmethod
    def guessed(cls, class_means: Tensor, counts: Tensor) -> "Textures":
        """The first guess, which takes only its tones from the noised `class_means` (classes, C, H, W)."""
        classes, channels = class_means.shape[:2]
        colours = channels - 1
        contrasts = [BRIGHTNESS_CONTRAST] * OCTAVES + [COLOUR_CONTRAST] * COLOUR_BANDS * colours
        log_contrasts = class_means.new_tensor(contrasts).log()
        means = torch.cat([_mean_tones(spectrum_of(class_means)), log_contrasts.expand(classes, -1)], dim=1)

        tone_root = class_means.new_tensor([BRIGHTNESS_DEVIATION] + [COLOUR_DEVIATION] * colours).diag()
        contrast_root = OWN_CONTRAST_DEVIATION * torch.eye(len(contrasts), device=class_means.device)
        contrast_root += SHARED_CONTRAST_DEVIATION / math.sqrt(len(contrasts))
        return cls(means, torch.block_diag(tone_root, contrast_root), counts, class_means.new_zeros(()))

    @classmethod
    def saved_in(cls, state: Mapping[str, Tensor]) -> "Textures | None":
        tensors = under(_PREFIX, state)
        return cls(**tensors) if tensors else None

    def state(self) -> Tensors:
        return prefixed(_PREFIX, vars(self))

    def query(self, shape: Shape) -> Query:
        """Each class's sum of whitened residuals, and the sum of their outer products. A person's are averaged."""
        classes, width = self.means.shape
        whitening = torch.linalg.inv(self.root).T
        bound = RESIDUAL_BOUND * math.sqrt(width)

        def vectors(batch: Batch) -> list[Vectors]:
            residual = (describe(batch.x) - self.means[batch.y]) @ whitening
            weighted = residual / batch.unit_size[:, None]
            return [Vectors(batch.y, weighted), Vectors(weighted, residual)]

        sums = Part((classes, width), bound, MEAN_SHARE)
        products = Part((width, width), bound**2, 1 - MEAN_SHARE)
        return Query((sums, products), vectors, micro_batch_size=max(1, MICRO_BATCH_PIXELS // math.prod(shape)))

    def moved(self, sums: Tensor, products: Tensor) -> "Textures":
        """The Gaussians after the answer to `query`.

        While the means still seek, the covariance is taken about the old means. It therefore widens where those are
        far off, and the moves grow. The choices are made with tensors, so that a GPU need not be waited for.
        """
        shifts = sums.to(self.means) / self.counts[:, None]
        class_shares = self.counts / self.counts.sum()
        has_settled = (self.rounds > 0) | (class_shares @ shifts.square().mean(1) < SETTLED_MOVE**2)
        rounds = self.rounds + has_settled
        means = self.means + shifts @ self.root.T / rounds.clamp(min=1)

        scatter = (products + products.T).to(self.means) / 2 / self.counts.sum()
        scatter_of_shifts = has_settled * shifts.T @ (shifts * class_shares[:, None])
        variances, axes = torch.linalg.eigh(scatter - scatter_of_shifts)
        variances = variances.clamp(1 / MAX_VARIANCE_CHANGE, MAX_VARIANCE_CHANGE)
        # The covariance needs one round more than the means to settle.
        root = self.root @ axes * (1 + (variances - 1) / (rounds - 1).clamp(min=1)).sqrt()
        return Textures(means, root, self.counts, rounds)

    def samples(self, spc: int, shape: Shape) -> Tensor:
        """Random images (classes, spc, C, H, W).

        The classes share their random draws, so that no chance pattern tells them apart.
        """
        device = self.means.device
        channels, height, width = shape
        draws = torch.randn(spc, self.means.shape[1]).to(device)
        descriptions = self.means[:, None] + (draws - draws.mean(0)) @ self.root.T
        contrasts = descriptions[..., channels:].clamp(max=0).exp()

        bands, frequency = _bands(shape, device)
        amplitudes = contrasts[..., bands] / frequency.clamp(min=1 / MAX_WORKING_SIDE)
        spectrum = amplitudes * torch.randn(spc, *shape).to(device)
        spectrum[..., 0, 0] = descriptions[..., :channels] * math.sqrt(height * width)
        return image_of(spectrum).clamp(0, 1)
