"""Whether converted images show anything. This only ever refuses a run, and never changes a pixel."""

import numpy as np
from numpy.typing import NDArray

# An eighth of the range from black to white.
FAINT_LEVELS = 32
# Each image's brightest and darkest pixels are left out, since a marker or a hot pixel shows nothing.
TRIMMED_SHARE = 0.01
MAX_IMAGES_CHECKED = 1000


def _extents(images: NDArray[np.uint8], trim: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each image's darkest and brightest level, for images (N, C, H, W)."""
    count, channels, height, width = images.shape
    trimmed = channels * max(1, int(TRIMMED_SHARE * height * width)) if trim else 0
    values = np.sort(images.reshape(count, -1), axis=1, kind="stable")
    return values[:, trimmed].astype(np.int64), values[:, -1 - trimmed].astype(np.int64)


def faint_band(images: NDArray[np.uint8], trim: bool) -> tuple[int, int] | None:
    """A band of under `FAINT_LEVELS` grey levels that most of the images lie within, if there is one."""
    darkest, brightest = _extents(images[:: len(images) // MAX_IMAGES_CHECKED + 1], trim)
    starts = np.arange(256)[:, None]
    within = (darkest >= starts) & (brightest < starts + FAINT_LEVELS)
    inside = within[within.sum(1).argmax()]
    if 2 * inside.sum() <= len(inside):
        return None
    return int(darkest[inside].min()), int(brightest[inside].max())
