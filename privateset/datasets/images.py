"""Decoding one image."""

import io
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from privateset.datasets import dicom
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_IMAGE_PIXELS
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Array, Bytes, Decoded, check_sides, conform, to_bytes
from privateset.system.errors import InputError, is_out_of_memory, reason

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_HEIC = (".heic", ".heif")
EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".avif", ".jp2"),
    *_HEIC,
    *dicom.EXTENSIONS,
)
_BITS, _PHOTOMETRIC = 258, 262  # TIFF's tags.


def is_image(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS) or dicom.is_dicom(path)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _pixels(image: Image.Image, options: ReadOptions) -> Array:
    """(1, H, W, C). Deep grey images keep their depth until they are scaled: Pillow would cut them at 255."""
    check_sides(image.height, image.width, options)
    if not _is_deep(image):
        mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
        image = image if mode == image.mode else image.convert(mode)
    return np.atleast_3d(np.asarray(image))[None]


def _converted(x: Array, options: ReadOptions, findings: Findings) -> Bytes:
    if x.shape[3] in (2, 4):  # --range is about colours, not transparency.
        return conform(np.concatenate([to_bytes(x[..., :-1], options, findings), x[..., -1:]], 3), options, findings)
    return conform(to_bytes(x, options, findings), options, findings)


def from_pillow(image: Image.Image, options: ReadOptions, findings: Findings) -> Bytes:
    """(1, C, H, W)."""
    return _converted(_pixels(image, options), options, findings)


def _open(file: IO[bytes]) -> Any:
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


def _stated_white(image: Any) -> int | None:
    """The stored value that is white in a deep image, if the header says. It must be asked before loading."""
    if image.format == "PPM" and image.mode != "F":
        arguments = image.tile[0][3]
        white = arguments[1] if image.tile[0][0].startswith("ppm") and image.mode != "1" else 65535 * _is_deep(image)
        return white if white > 255 else None
    return 4095 if image.format == "TIFF" and image.tag_v2.get(_BITS) == (12,) else None


def _decode(file: IO[bytes], options: ReadOptions, findings: Findings) -> Bytes:
    # Given a name and not a file, Pillow maps a grey TIFF into memory, and scrambles it if it is stored turned.
    with _open(file) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        # A camera's MPO file is one photograph and its previews.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise BadRecordError("The file holds several frames. Save each as an image of its own.")
        white, deep = _stated_white(image), _is_deep(image)
        if options.range and not deep and (white or any(";16" in str(tile[3]) for tile in image.tile)):
            raise BadRecordError(
                "Only the upper 8 bits of a 16-bit colour image can be read, so --range cannot apply. "
                "Save the images as grey, or as arrays in an .npz file.",
                skippable=False,
            )
        inverted = image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == 0  # Pillow inverts only 8 bits.
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        x = _pixels(image, options)
    if not deep:
        return _converted(x, options, findings)
    if white and image.format == "PPM":  # Pillow has stretched it to 16 bits.
        x = np.rint(x * (white / 65535))
    x = to_bytes(x, options, findings, (0, white) if white else None)
    return conform(255 - x if inverted else x, options, findings)


def read_image(source: str | bytes, options: ReadOptions, findings: Findings, unit_tag: str | None = None) -> Decoded:
    """Decode and convert a regular file, given by its path or its content."""
    try:
        with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
            if dicom.has_signature(file) or (isinstance(source, str) and source.lower().endswith(dicom.EXTENSIONS)):
                return dicom.read_dicom(file, options, findings, unit_tag)
            if unit_tag:
                raise BadRecordError(
                    f"--unit {unit_tag} names a DICOM tag here, and the file is not DICOM. Use --unit folder with "
                    "class/person/image, --unit-pattern, or a table with a column of ids.",
                    skippable=False,
                )
            return Decoded(_decode(file, options, findings))
    except (BadRecordError, InputError):
        raise
    except Image.DecompressionBombError:
        raise BadRecordError(f"The image has more than {MAX_IMAGE_PIXELS:,} pixels. Save it smaller.") from None
    except PermissionError as error:
        raise BadRecordError(f"The file cannot be opened: {reason(error)}. Allow reading it.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files.
        if is_out_of_memory(error):
            raise
        raise BadRecordError("The file is empty, cut short or not an image. Replace it.") from None
