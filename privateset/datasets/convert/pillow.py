"""The common image formats, through Pillow."""

from dataclasses import replace
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps

from privateset.datasets.convert.pixels import Stored, check_sides
from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError

SEVERAL_FRAMES = "The file holds several frames. If it is a volume, add --slices N. Otherwise save each as an image."
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")


def is_deep(image: Image.Image) -> bool:
    """Whether Pillow holds more than 8 bits for each pixel, which it does only for grey images."""
    return image.mode.startswith(("I", "F"))


def in_plain_mode(image: Image.Image) -> Image.Image:
    """The image as grey or RGB, with any transparency. A deep one stays as it is: Pillow would cut it at 255."""
    if is_deep(image):
        return image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def from_pillow(image: Image.Image) -> Stored:
    return Stored(np.atleast_3d(np.asarray(in_plain_mode(image)))[None], has_alpha=True)


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    start = file.read(12)
    file.seek(0)
    if start[4:8] != b"ftyp" or start[8:11] == b"avi":
        return Image.open(file, formats=_FORMATS)
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise InputError("HEIC images need pillow-heif. Install the extra with: pip install '.[heic]'") from None
    register_heif_opener()
    return Image.open(file, formats=("HEIF", "AVIF"))


def _deep_pgm_white(image: ImageFile.ImageFile) -> int | None:
    """The stored value that is white, if the file is a PGM or a PPM of over 8 bits. Loading forgets it."""
    if image.format != "PPM" or image.mode in ("1", "F"):
        return None
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm") and isinstance(arguments, tuple) and arguments[1] > 255:
        return int(arguments[1])
    return 65535 if is_deep(image) else None


def read_with_pillow(file: IO[bytes], options: ReadOptions) -> Stored:
    with _open(file) as image:
        check_sides(image.height, image.width, options)
        # A camera's MPO file is one photograph and its previews. A TIFF's pages have been counted already.
        if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
            raise BadRecordError(SEVERAL_FRAMES)
        white = _deep_pgm_white(image)
        if options.range and not is_deep(image) and (white or any(";16" in str(tile.args) for tile in image.tile)):
            raise BadRecordError(
                "Only the upper 8 bits of a 16-bit colour image can be read, so --range cannot apply. "
                "Save the images as TIFF, or as arrays in an .npz file.",
                skippable=False,
            )
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        stored = from_pillow(image)
        if white and is_deep(image):  # Pillow has stretched it to 16 bits.
            return replace(stored, values=np.rint(stored.values * (white / 65535)), scale=(0, white))
    return stored
