"""Converting images to bytes of one shape, by declared or fixed settings and never by a statistic of other records."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_IMAGE_PIXELS
from privateset.datasets.options import ReadOptions
from privateset.system.options import MAX_SIDE, MIN_SIDE

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

# The luma of ITU-R BT.601, in thousandths.
_LUMA = np.array([299, 587, 114], np.float32)


@dataclass(frozen=True)
class Stored:
    """Images (N, H, W, bands) as a file or an array holds them, with what its own header says of their values.

    Attributes:
        has_alpha: Whether the last band is transparency.
        scale: The values that are black and white unless `--range` says. By default they follow from the type.
        may_exceed: Whether values outside `scale` are cut, as a DICOM window's are, and not refused.
        inverted: Whether the least value is white.
    """

    values: Array
    has_alpha: bool = False
    scale: tuple[float, float] | None = None
    may_exceed: bool = False
    inverted: bool = False


def check_sides(height: int, width: int, options: ReadOptions) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        raise BadRecordError(f"The image is empty or has more than {MAX_IMAGE_PIXELS:,} pixels. Save it smaller.")
    if options.size is None and not MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
        cause = f"A side is outside {MIN_SIDE} to {MAX_SIDE} pixels. Resize with --size, as in --size 64."
        raise BadRecordError(cause, skippable=False)


def _colour_and_alpha(stored: Stored, options: ReadOptions) -> tuple[Array, Array | None]:
    """One band or three, and the transparency. With `--bands`, no band is transparency."""
    count = stored.values.shape[3]
    if options.bands and not options.converted:
        if max(options.bands) > count:
            raise BadRecordError(f"The image has {count} bands, and --bands asks for band {max(options.bands)}.", False)
        return stored.values[..., [band - 1 for band in options.bands]], None
    if count in (1, 3):
        return stored.values, None
    if count in (2, 4) and stored.has_alpha:
        return stored.values[..., :-1], stored.values[..., -1:]
    raise BadRecordError(f"The image has {count} bands. Choose one or three, as in --bands 4,3,2.", skippable=False)


def _scale_of_type(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Signed and wide integers have no natural white, and most often hold bytes."""
    if dtype.kind in "fb":
        return 0, 1
    if dtype.kind == "u" and dtype.itemsize == 2:
        return 0, 65535
    return 0, 255


def _to_bytes(x: Array, stored: Stored, declared: tuple[float, float] | None, findings: Findings) -> Bytes:
    """Scale to 0..255 by the `declared` range, or else by the header's, or else by the type's."""
    if x.dtype.kind not in "buif":
        raise BadRecordError(f"The pixels are of type {x.dtype}. Store them as numbers.", skippable=False)
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise BadRecordError("A pixel is NaN or infinite. Replace it with a number.")
    if declared and x.dtype == np.uint8 and (declared[0] < 0 or declared[1] > 255):
        findings.notice("--range does not fit in 8 bits, so {count} 8-bit images were read on 0..255.", len(x))
        declared = None
    low, high = declared or stored.scale or _scale_of_type(x.dtype)
    if x.dtype == np.uint8 and (low, high) == (0, 255):
        return x
    scaled = (x.astype(np.float64) - low) / (high - low)
    outside = ((scaled < -1e-5) | (scaled > 1 + 1e-5)).reshape(len(x), -1).any(1)
    if declared:
        notice = f"{{count}} images had pixels outside --range {low:g},{high:g}, which became black or white."
        findings.notice(notice, int(outside.sum()))
    elif outside.any() and not stored.may_exceed:
        raise BadRecordError(
            f"Pixels lie outside {low:g}..{high:g}. Say which values are black and white with --range LOW,HIGH, "
            "as in --range -1,1 or --range 0,4095.",
            skippable=False,
        )
    return np.rint(scaled.clip(0, 1) * 255).astype(np.uint8)


def _over_white(x: Bytes, alpha: Bytes, findings: Findings) -> Bytes:
    transparent = int((alpha < 255).any((1, 2, 3)).sum())
    if not transparent:
        return x
    findings.notice(
        "{count} images have transparent pixels, which were laid over white. If their last band is not transparency, "
        "choose the bands with --bands.",
        transparent,
    )
    return np.rint(255 - (255 - x) * (alpha / 255)).astype(np.uint8)


def _grey(x: Bytes) -> Bytes:
    thousandths = x.reshape(-1, 3).astype(np.float32) @ _LUMA  # These are whole numbers, and so exact.
    return ((thousandths.astype(np.uint32) + 500) // 1000).astype(np.uint8).reshape(*x.shape[:3], 1)


def _resized(x: Bytes, height: int, width: int) -> Bytes:
    images = map(Image.fromarray, x[..., 0] if x.shape[3] == 1 else x)
    resized = [np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images]
    return np.stack(resized).reshape(len(x), height, width, -1)


def as_bytes(stored: Stored, options: ReadOptions, findings: Findings) -> Bytes:
    """Images as bytes (N, H, W, C), after `--bands`, the scale and transparency, in turn."""
    colour, alpha = _colour_and_alpha(stored, options)
    x = _to_bytes(colour, stored, None if options.converted else options.range, findings)
    if stored.inverted:
        x = 255 - x
    if alpha is not None:
        # The range is about colours. Only where the type has no scale for transparency does it serve for that too.
        alpha_range = None if alpha.dtype.kind == "u" else options.range
        x = _over_white(x, _to_bytes(alpha, stored, alpha_range, Findings()), findings)
    return x


def convert(stored: Stored, options: ReadOptions, findings: Findings) -> Bytes:
    """Images as bytes (N, C, H, W): those of `as_bytes`, after `--channels` and then `--size`."""
    check_sides(stored.values.shape[1], stored.values.shape[2], options)
    return fitted(as_bytes(stored, options, findings), options)


def fitted(x: Bytes, options: ReadOptions) -> Bytes:
    """From bytes (N, H, W, C) to (N, C, H, W), with the `--channels` and the `--size` that are asked for."""
    if options.channels == 1 and x.shape[3] == 3:
        x = _grey(x)
    if options.size and x.shape[1:3] != options.size:
        x = _resized(x, *options.size)
    if options.channels == 3 and x.shape[3] == 1:
        x = x.repeat(3, axis=3)
    return x.transpose(0, 3, 1, 2)


def from_array(x: Array, options: ReadOptions) -> Stored:
    """Images as NHW, NHWC or NCHW. The shape, which all of an array's images share, says which."""
    if x.ndim == 3:
        return Stored(x[..., None])
    bands_first = False
    bands_last = False
    if x.ndim == 4 and options.bands:
        bands_first = x.shape[1] < min(x.shape[2:])
        bands_last = x.shape[3] < min(x.shape[1:3])
    elif x.ndim == 4:
        bands_first = x.shape[1] in (1, 3, 4)
        bands_last = x.shape[3] in (1, 3, 4)
    if bands_first == bands_last:
        raise BadRecordError(
            f"An image has the shape {x.shape[1:]}. Reshape each to (H, W), (H, W, C) or (C, H, W), "
            "with 1, 3 or 4 channels and longer sides than that. Choose among more channels with --bands or, if these "
            "are volumes, add --slices N.",
            skippable=False,
        )
    return Stored(x if bands_last else x.transpose(0, 2, 3, 1), has_alpha=True)
