"""Converting images to bytes of one shape, by declared or fixed settings and never by a statistic of other records."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_IMAGE_PIXELS
from privateset.datasets.options import ReadOptions
from privateset.system.options import MAX_SIDE, MIN_SIDE

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

_LUMA = np.array([299, 587, 114], np.float32)


class Decoded(NamedTuple):
    """A converted image (1, C, H, W). A DICOM file also has the tag that `--unit` names, and its PatientID."""

    x: Bytes
    unit: str = ""
    patient: str | None = None


def check_sides(height: int, width: int, options: ReadOptions) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        raise BadRecordError(f"The image is empty or has more than {MAX_IMAGE_PIXELS:,} pixels. Save it smaller.")
    if options.size is None and not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        cause = f"A side is outside {MIN_SIDE} to {MAX_SIDE} pixels. Resize with --size, as in --size 64."
        raise BadRecordError(cause, skippable=False)


def channels_last(x: Array) -> Array:
    """(N, H, W, C) from NHW, NHWC or NCHW."""
    if x.ndim == 3:
        return x[..., None]
    first, last = (x.ndim == 4 and x.shape[axis] in (1, 3, 4) for axis in (1, -1))
    if first == last:
        raise BadRecordError(
            f"An image has the shape {x.shape[1:]}. Reshape each to (H, W), (H, W, C) or (C, H, W), "
            "with 1, 3 or 4 channels and longer sides than that.",
            skippable=False,
        )
    return x if last else x.transpose(0, 2, 3, 1)


def _natural_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Signed and wide integers have no natural white, and most often hold bytes."""
    return 0, 1 if dtype.kind in "fb" else 65535 if (dtype.kind, dtype.itemsize) == ("u", 2) else 255


def to_bytes(
    x: Array, options: ReadOptions, findings: Findings, natural: tuple[float, float] | None = None, cut: bool = False
) -> Bytes:
    """Scale images (N, ...) to 0..255 by `--range`, or else by `natural`, or else by the range of their type.

    Values outside a range that was not declared are refused, unless they are to be `cut`.
    """
    if x.dtype.kind not in "buif":
        raise BadRecordError(f"The pixels are of type {x.dtype}. Store them as numbers.", skippable=False)
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise BadRecordError("A pixel is NaN or infinite. Replace it with a number.")
    declared = None if options.converted else options.range
    if declared and x.dtype == np.uint8 and (declared[0] < 0 or declared[1] > 255):
        findings.notice("--range does not fit in 8 bits, so {count} 8-bit images were read on 0..255.", len(x))
        declared = None
    low, high = declared or natural or _natural_range(x.dtype)
    if x.dtype == np.uint8 and (low, high) == (0, 255):
        return x
    values = (x.astype(np.float64) - low) / (high - low)
    outside = ((values < -1e-5) | (values > 1 + 1e-5)).reshape(len(x), -1).any(1)
    if outside.any() and not (declared or cut):
        raise BadRecordError(
            f"Pixels lie outside {low:g}..{high:g}. Say which values are black and white with --range LOW,HIGH, "
            "as in --range -1,1 or --range 0,4095.",
            skippable=False,
        )
    if declared:
        findings.notice(
            f"{{count}} images had pixels outside --range {low:g},{high:g}, which became black or white.",
            int(outside.sum()),
        )
    return np.rint(values.clip(0, 1) * 255).astype(np.uint8)


def conform(x: Bytes, options: ReadOptions, findings: Findings) -> Bytes:
    """(N, C, H, W) from (N, H, W, C): transparency laid over white, then `--channels`, then `--size`."""
    if x.shape[3] in (2, 4):
        x, alpha = x[..., :-1], x[..., -1:]
        if see_through := int((alpha < 255).any((1, 2, 3)).sum()):
            findings.notice("{count} images have transparent pixels, which were laid over white.", see_through)
            x = np.rint(255 - (255 - x) * (alpha / 255)).astype(np.uint8)
    if (options.channels, x.shape[3]) == (1, 3):  # The luma of ITU-R BT.601.
        thousandths = x.reshape(-1, 3).astype(np.float32) @ _LUMA  # Whole numbers, and exact.
        x = ((thousandths.astype(np.uint32) + 500) // 1000).astype(np.uint8).reshape(*x.shape[:3], 1)
    if options.size and x.shape[1:3] != options.size:
        images = map(Image.fromarray, x[..., 0] if x.shape[3] == 1 else x)
        resized = [np.asarray(image.resize(options.size[::-1], Image.Resampling.BILINEAR)) for image in images]
        x = np.stack(resized).reshape(len(x), *options.size, -1)
    x = x.transpose(0, 3, 1, 2)
    return x.repeat(3, axis=1) if (options.channels, x.shape[1]) == (3, 1) else x
