"""What is kept of an image: one row of blocks, each of which follows from that image alone."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.models.classifiers import Shape, as_pixels
from privateset.models.encoders.images import ImageEncoder
from privateset.models.encoders.texture import texture
from privateset.system.devices import seeded

THUMBNAIL_SIDES = {1: 14, 3: 5}  # For each number of channels.

# The first guess at where rows lie. Features have a length of 1, so their guess is the origin with a radius of 1.
CLOUD_IMAGES = 8
TEXTURE_RADIUS = 0.5  # As a share of the length of the invented images' mean texture.
THUMBNAIL_GREY = 0.4
THUMBNAIL_DEVIATION = 0.3


def _clouds(shape: Shape) -> Tensor:
    """Invented images of varied brightness and contrast, with detail at every scale as photographs have."""
    brightness, contrast = torch.rand(2, CLOUD_IMAGES, 1, 1, 1)
    detail = torch.zeros(())
    for level in range(1, 7):
        noise = torch.randn(CLOUD_IMAGES, 1, 2**level, 2**level)
        detail = detail + F.interpolate(noise, shape[1:], mode="bilinear")
    return (0.2 + 0.5 * brightness + 0.1 * contrast * detail).clamp(0, 1).expand(-1, *shape)


class Describer:
    """Maps images to rows. A row's blocks are each encoder's features, the first one's `texture`, and a thumbnail.

    Attributes:
        thumbnail: The shape of the last block.
        widths: The length of each block.
        centre: A first guess at the mean row. It comes from invented images, and so is public.
        radii: A first guess at how far each block lies from its part of the centre.
    """

    def __init__(self, encoders: Sequence[ImageEncoder], shape: Shape) -> None:
        channels, height, width = shape
        side = THUMBNAIL_SIDES[channels]
        self.encoders = encoders
        self.thumbnail = (channels, min(height, side), min(width, side))

        device = encoders[0].device
        with seeded(torch.device("cpu"), "clouds"), torch.no_grad():
            blocks = self._blocks(_clouds(shape).to(device))
        self.widths = [block.shape[1] for block in blocks]

        feature_centre = blocks[0].new_zeros(sum(self.widths[: len(encoders)]))
        texture_centres = [block.mean(0) for block in blocks[len(encoders) : -1]]
        thumbnail_centre = torch.full_like(blocks[-1][0], THUMBNAIL_GREY)
        self.centre = torch.cat([feature_centre, *texture_centres, thumbnail_centre])

        feature_radii = [blocks[0].new_ones(())] * len(encoders)
        texture_radii = [TEXTURE_RADIUS * centre.norm() for centre in texture_centres]
        thumbnail_radius = blocks[0].new_full((), THUMBNAIL_DEVIATION * math.sqrt(self.widths[-1]))
        self.radii = torch.stack([*feature_radii, *texture_radii, thumbnail_radius])

    def _blocks(self, x: Tensor) -> list[Tensor]:
        first_features, stages = self.encoders[0].with_stages(x)
        other_features = [encoder(x) for encoder in self.encoders[1:]]
        thumbnail = F.adaptive_avg_pool2d(x, self.thumbnail[1:]).flatten(1)
        return [first_features, *other_features, *texture(stages), thumbnail]

    def __call__(self, images: Tensor) -> Tensor:
        """The rows, on the CPU, of images that are bytes or floats on 0..1."""
        first, *others = self.encoders
        first_features, textures = first.features_and_texture(images).tensor_split([first.width], dim=1)
        other_features = [encoder.features(images) for encoder in others]
        thumbnail = F.adaptive_avg_pool2d(as_pixels(images.cpu()), self.thumbnail[1:]).flatten(1)
        return torch.cat([first_features, *other_features, textures, thumbnail], dim=1)
