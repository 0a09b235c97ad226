"""TIFF of any depth, byte order and number of bands, through tifffile."""

import logging
import math
from dataclasses import replace
from itertools import islice
from typing import IO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from privateset.datasets.convert.pillow import SEVERAL_FRAMES, read_with_pillow
from privateset.datasets.convert.pixels import Array, Stored, check_sides
from privateset.datasets.convert.slicing import check_voxels
from privateset.datasets.findings import BadRecordError
from privateset.datasets.limits import MAX_IMAGE_VALUES
from privateset.datasets.options import ReadOptions

# A scanner's pyramid has a page for each level and a few more. A file with many is a stack.
_MAX_PAGES = 256

# A damaged file is reported as a bad record, so tifffile's own account of it is not printed.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_IMAGE_VALUES:
        raise BadRecordError(f"The image's bands have more than {MAX_IMAGE_VALUES:,} values. Save it smaller.")


def _bands_of_page(page: TiffPage) -> Array:
    """(H, W, bands), whether the bands are stored together or one plane after another."""
    _check_size(page.shape)
    planes, depth, height, width, samples = page.shaped
    if depth > 1:
        raise BadRecordError(SEVERAL_FRAMES)
    values = page.asarray(maxworkers=1).reshape(planes, height, width, samples)
    return values.transpose(1, 2, 0, 3).reshape(height, width, planes * samples)


def _bands_of_pages(tiff: TiffFile, options: ReadOptions) -> Array:
    """Pages are bands if the file says that they are channels, as ImageJ's and OME's do, or if `--bands` does."""
    series = tiff.series[0]
    if len(series.shape) != 3 or not series.axes.endswith("YX") or not (series.axes == "CYX" or options.bands):
        raise BadRecordError(f"{SEVERAL_FRAMES} If they are bands, choose among them with --bands.")
    _check_size(series.shape)
    return series.asarray(maxworkers=1).transpose(1, 2, 0)


def _upright(values: Array, orientation: int) -> Array:
    """Apply the Orientation tag (TIFF 6.0, section 8), which says where the first row and the first column belong."""
    if orientation in (5, 6, 7, 8):
        values = values.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    return values


def _without_premultiplication(values: Array, white: float) -> Array:
    alpha = values[..., -1:].astype(np.float64)
    colour = np.minimum(values[..., :-1] / np.where(alpha > 0, alpha, white) * white, white)
    return np.concatenate([colour, alpha], axis=2)


def _stored(values: Array, page: TiffPage, options: ReadOptions) -> Stored:
    """The values with what the page's tags say of them."""
    scale = None
    if values.dtype.kind == "u" and page.bitspersample <= 16:
        scale = (0, 2**page.bitspersample - 1)
    has_alpha = page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    if not options.bands:
        if page.photometric == PHOTOMETRIC.RGB and not has_alpha:
            values = values[..., :3]
        if scale and page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
            values = np.rint(_without_premultiplication(values, scale[1])).astype(values.dtype)
    values = _upright(values, int(page.tags.valueof("Orientation", 1)))
    return Stored(values[None], has_alpha, scale, inverted=page.photometric == PHOTOMETRIC.MINISWHITE)


def _holds_plain_bands(page: TiffPage) -> bool:
    """Whether tifffile gives grey or RGB values. For a palette, CMYK and the like it gives what is stored."""
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression == COMPRESSION.JPEG
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def read_tiff(file: IO[bytes], options: ReadOptions) -> Stored:
    """The file's one image. Its overviews, thumbnails and masks say what they are, and are passed over."""
    with TiffFile(file) as tiff:
        pages = [page.aspage() for page in islice(tiff.pages, _MAX_PAGES)]
        page, *others = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        check_sides(page.imagelength, page.imagewidth, options)
        if others:
            return _stored(_bands_of_pages(tiff, options), page, options)
        if _holds_plain_bands(page):
            return _stored(_bands_of_page(page), page, options)
    file.seek(0)
    return read_with_pillow(file, options)


def read_tiff_stack(file: IO[bytes], options: ReadOptions) -> Stored | None:
    """The file's pages as a volume (D, H, W, bands), or None if it has only one. A split's own file may have one."""
    with TiffFile(file) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        plane = "".join(axis for axis in series.axes if axis in "YXS")
        stack_axes = series.axes.removesuffix(plane)
        if not (stack_axes or options.converted):
            return None
        if plane not in ("YX", "YXS") or len(stack_axes) > 1 or stack_axes == "C" or not _holds_plain_bands(page):
            raise BadRecordError(
                f"The file's axes are {series.axes}, and not those of one volume. Save one stack of it."
            )
        check_voxels(series.shape)
        pages = series.asarray(maxworkers=1).reshape(-1, page.imagelength, page.imagewidth, page.samplesperpixel)
        stored = [_stored(values, page, options) for values in pages]
    return replace(stored[0], values=np.concatenate([of_page.values for of_page in stored]))
