"""Random views of images (N, C, H, W) on 0..1: other poses, and blends of two images.

A release's README repeats this code with the same draws in the same order, so that it makes the very same views.
"""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

# The largest changes of a pose at a strength of 1. Lengths are in half sides of the image.
TURN = 0.25  # In radians.
STRETCH = 0.12
SHIFT = 0.08
BEND = 0.035  # A standard deviation.
BEND_POINTS = 5  # So many points along each side move on their own.
ZOOM = 0.95  # A view shows this much of each side on average, so that less of it lies beyond the image's edge.

# Strong poses teach a student more than weak ones. Changes of lighting and blur teach it less, and are left out.
MIN_STRENGTH = 0.8
MAX_STRENGTH = 2.2
# The shares of the views in which patches of another image are set, and through which another image shows.
PATCHED_SHARE = 0.25
FADED_SHARE = 0.25
PATCH_POINTS = 4
PATCH_SHARPNESS = 6
NOISE = 0.04  # The largest standard deviation. Noise hides the fine patterns that only the teacher's encoders see.


def _either_way(shape: tuple[int, ...], generator: Generator | None) -> Tensor:
    return 2 * torch.rand(shape, generator=generator) - 1


def _smooth_noise(shape: tuple[int, int], points: int, like: Tensor, generator: Generator | None) -> Tensor:
    coarse = torch.randn((*shape, points, points), generator=generator)
    return F.interpolate(coarse, like.shape[2:], mode="bicubic")


def posed(x: Tensor, strength: Tensor, generator: Generator | None = None) -> Tensor:
    """Turn, stretch, shift and bend each image at random, by its own `strength` (N). Nothing is mirrored."""
    draws = strength[:, None] * _either_way((len(x), 5), generator)
    angle = TURN * draws[:, 0]
    scale = ZOOM + STRETCH * draws[:, 1:3]
    shift = SHIFT * draws[:, 3:]
    across = torch.stack([scale[:, 0] * angle.cos(), -angle.sin(), shift[:, 0]], dim=1)
    down = torch.stack([angle.sin(), scale[:, 1] * angle.cos(), shift[:, 1]], dim=1)
    grid = F.affine_grid(torch.stack([across, down], dim=1), list(x.shape), align_corners=False)

    bend = BEND * strength.view(-1, 1, 1, 1) * _smooth_noise((len(x), 2), BEND_POINTS, x, generator)
    grid = grid + bend.permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, mode="bicubic", padding_mode="reflection", align_corners=False)


def random_views(samples: Tensor, rows: Tensor, generator: Generator) -> Tensor:
    """A view of the sample at each of the `rows`, rounded as an image file would be.

    Half the views hold some of another sample, of any class, and half are mirrored. So a view need not be of its
    sample's class, and must be labelled afresh.
    """
    count = len(rows)
    kind, fade, mirror, strength, noise = torch.rand((5, count, 1, 1, 1), generator=generator)
    others = torch.randint(len(samples), (count,), generator=generator)
    patches = (PATCH_SHARPNESS * _smooth_noise((count, 1), PATCH_POINTS, samples, generator)).sigmoid()

    share_of_other = torch.where(kind < PATCHED_SHARE, patches, 0)
    share_of_other = torch.where(kind > 1 - FADED_SHARE, fade / 2, share_of_other)
    x = samples[rows].lerp(samples[others], share_of_other)
    x = torch.where(mirror < 0.5, x.flip(3), x)
    x = posed(x, MIN_STRENGTH + (MAX_STRENGTH - MIN_STRENGTH) * strength.flatten(), generator)
    x = x + NOISE * noise * torch.randn((count, 1, *x.shape[2:]), generator=generator)
    return (255 * x.clamp(0, 1)).round() / 255
