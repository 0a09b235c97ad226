"""Decoding one image file."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from privateset.datasets.collector import Collector
from privateset.datasets.dicom import is_dicom, read_dicom
from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import MAX_IMAGE_PIXELS
from privateset.datasets.pixels import Bytes, check_sides, conform, to_bytes
from privateset.system.errors import reason

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_EXTENSIONS = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")


def is_image(path: Path) -> bool:
    return path.name.lower().endswith(_EXTENSIONS) or is_dicom(path)


def from_pillow(image: Image.Image, collector: Collector) -> Bytes:
    """(1, C, H, W). Deep grey images keep their depth until they are scaled: Pillow would cut them at 255."""
    options, findings = collector.options, collector.findings
    check_sides(image.height, image.width, options)
    if not image.mode.startswith(("I", "F")):
        grey, see_through = image.mode in ("1", "L", "LA"), image.has_transparency_data
        image = image.convert(("L" if grey else "RGB") + "A" * see_through)
    x = np.atleast_3d(np.asarray(image))[None]
    if x.shape[3] in (2, 4):  # --range is about colours, not transparency.
        return conform(np.concatenate([to_bytes(x[..., :-1], options, findings), x[..., -1:]], 3), options, findings)
    return conform(to_bytes(x, options, findings), options, findings)


def _decode(path: Path, ranged: bool) -> Image.Image:
    # Given a name and not a file, Pillow maps a grey TIFF into memory, and scrambles it if it is stored turned.
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        # A camera's MPO file is one photograph and its previews.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise BadRecordError("The file holds several frames. Save each as an image of its own.")
        if ranged and not image.mode.startswith(("I", "F")) and any(";16" in str(tile[3]) for tile in image.tile):
            raise BadRecordError(
                "Only the upper 8 bits of a 16-bit colour image can be read, so --range cannot apply. "
                "Save the images as grey, or as arrays in an .npz file.",
                skippable=False,
            )
        image.load()
        return ImageOps.exif_transpose(image)


def read_image(path: Path, collector: Collector, unit_tag: str | None = None) -> tuple[Bytes, str]:
    """The converted image (1, C, H, W) and, from DICOM, the value of `unit_tag`."""
    if not path.is_file():
        raise BadRecordError("It is a broken link or not a regular file. Replace it.")
    if not path.name.lower().endswith(_EXTENSIONS) and is_dicom(path):
        return read_dicom(path, collector, unit_tag)
    if unit_tag:
        raise BadRecordError(
            f"--unit {unit_tag} names a DICOM tag here, and the file is not DICOM. Use --unit folder with "
            "class/person/image, or a CSV with the columns path, label and a unit.",
            skippable=False,
        )
    try:
        image = _decode(path, collector.options.value_range is not None)
    except BadRecordError:
        raise
    except Image.DecompressionBombError:
        raise BadRecordError(f"The image has more than {MAX_IMAGE_PIXELS:,} pixels. Save it smaller.") from None
    except PermissionError as error:
        raise BadRecordError(f"The file cannot be opened: {reason(error)}. Allow reading it.") from None
    except Exception:  # Pillow's decoders raise errors of many kinds on damaged files.
        raise BadRecordError("The file is empty, cut short or not an image. Replace it.") from None
    return from_pillow(image, collector), ""
