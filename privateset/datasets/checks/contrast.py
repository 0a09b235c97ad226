"""Whether converted images show anything. This only ever refuses a run, and never changes a pixel."""

import numpy as np
from numpy.typing import NDArray

from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions

# An eighth of the range from black to white.
FAINT_LEVELS = 32
# Each image's brightest and darkest pixels are left out, since a marker or a hot pixel shows nothing.
TRIMMED_SHARE = 0.01
MAX_IMAGES_CHECKED = 1000
# The key in `Findings.tallies` of the CT images that need a window.
CT_WITHOUT_CONTRAST = "CT without contrast"
# Anything less dense is the air or the padding around the body.
MIN_TISSUE_HOUNSFIELD = -950


def _extents(images: NDArray[np.uint8], trim: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each image's darkest and brightest level, for images (N, C, H, W)."""
    count, channels, height, width = images.shape
    trimmed = channels * max(1, int(TRIMMED_SHARE * height * width)) if trim else 0
    values = np.sort(images.reshape(count, -1), axis=1, kind="stable")
    return values[:, trimmed].astype(np.int64), values[:, -1 - trimmed].astype(np.int64)


def _faint_band(images: NDArray[np.uint8], trim: bool) -> tuple[int, int] | None:
    """A band of under `FAINT_LEVELS` grey levels that most of the images lie within, if there is one."""
    darkest, brightest = _extents(images[:: len(images) // MAX_IMAGES_CHECKED + 1], trim)
    starts = np.arange(256)[:, None]
    within = (darkest >= starts) & (brightest < starts + FAINT_LEVELS)
    inside = within[within.sum(1).argmax()]
    if 2 * inside.sum() <= len(inside):
        return None
    return int(darkest[inside].min()), int(brightest[inside].max())


def tissue_is_faint(hounsfield: NDArray[np.number], scale: tuple[float, float]) -> bool:
    """Whether this scale from black to white leaves most of a CT image's body under `FAINT_LEVELS` grey levels."""
    tissue = hounsfield[hounsfield > MIN_TISSUE_HOUNSFIELD].astype(np.float64)
    if not tissue.size:
        return True
    low, high = np.percentile(tissue, (20, 80))
    return bool(255 * (high - low) / (scale[1] - scale[0]) < FAINT_LEVELS)


def check_contrast(images: NDArray[np.uint8], options: ReadOptions, findings: Findings) -> None:
    """Ask for a range if most images (N, C, H, W) are faint. With one declared, a few bright pixels are enough."""
    if options.scoring:
        return
    if 2 * findings.tallies[CT_WITHOUT_CONTRAST] > len(images):
        findings.ask(
            "Most of the CT images have no window in their header, and their tissue would get only a few grey "
            "levels. Choose one with --window, as in --window 40,400 for soft tissue, or with --range LOW,HIGH."
        )
        return
    band = _faint_band(images, trim=options.range is None)
    if band is not None:
        findings.ask(
            f"Most of the images use under an eighth of the range from black to white (grey levels {band[0]} to "
            f"{band[1]} of 255), so the budget would buy next to nothing. Say which values are black and white "
            "with --range LOW,HIGH, as in --range 0,4095 for 12-bit data."
        )
