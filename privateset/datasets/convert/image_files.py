"""One image file, which its own first bytes send to the right decoder."""

import io
import os
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

from privateset.datasets.convert.dicom import read_dicom
from privateset.datasets.convert.dicom_volumes import read_dicom_volume
from privateset.datasets.convert.nifti import NIFTI_EXTENSIONS, read_nifti, starts_as_nifti
from privateset.datasets.convert.pillow import read_with_pillow
from privateset.datasets.convert.pixels import Bytes, convert, from_array
from privateset.datasets.convert.slicing import FLAT_IMAGE, convert_array, convert_stack
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_IMAGE_PIXELS
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError, is_out_of_memory, reason

DICOM_EXTENSIONS = (".dcm", ".dicom")
EXTENSIONS = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".avif", ".jp2"),
    *(".heic", ".heif"),
    *DICOM_EXTENSIONS,
    *NIFTI_EXTENSIONS,
)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Without its preamble, a DICOM file starts with a low tag of group 2 or 8.
_FIRST_DICOM_GROUPS = (b"\x02\0", b"\x08\0")

# A file's path, its content, or the paths of a DICOM series.
ImageSource = str | bytes | tuple[str, ...]


@dataclass(frozen=True)
class Decoded:
    """A converted image (C, H, W), or a volume's slices (N, C, H, W). DICOM also has its PatientID and `--unit` tag."""

    x: Bytes
    patient: str | None = None
    unit: str | None = None


def _starts_as_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM" or (start[:2] in _FIRST_DICOM_GROUPS and start[3:4] == b"\0")


def is_dicom(path: str) -> bool:
    """Scanners often write no extension."""
    if path.lower().endswith(DICOM_EXTENSIONS):
        return True
    try:
        if os.path.basename(path).upper() == "DICOMDIR" or not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return _starts_as_dicom(file.read(132))
    except OSError:
        return False


def is_image(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS) or is_dicom(path)


def _slices_of_stack(file: IO[bytes], start: bytes, options: ReadOptions, findings: Findings) -> Bytes | None:
    """The slices of a TIFF's pages or of an array, or None if the file is a flat image."""
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return convert_array(np.load(file, allow_pickle=False), options, findings)
    if not start.startswith(_TIFF_SIGNATURES):
        return None
    from privateset.datasets.convert.tiff import read_tiff_stack

    stack = read_tiff_stack(file, options)
    return None if stack is None else convert_stack(stack, options, findings)


def _decode(file: IO[bytes], name: str, options: ReadOptions, findings: Findings, unit_tag: str | None) -> Decoded:
    start = file.read(132)
    file.seek(0)
    if _starts_as_dicom(start) or name.lower().endswith(DICOM_EXTENSIONS):
        if options.slices:
            volume = read_dicom_volume([file], options, findings, unit_tag)
            return Decoded(volume.x, volume.patient, volume.unit)
        image = read_dicom(file, options, findings, unit_tag)
        return Decoded(convert(image.stored, options, findings)[0], image.patient, image.unit)
    if unit_tag:
        raise BadRecordError(
            f"--unit {unit_tag} names a DICOM tag here, and the file is not DICOM. Use --unit folder with "
            "class/person/image, --unit-pattern, or a table with a column of ids.",
            skippable=False,
        )
    if starts_as_nifti(start):
        return Decoded(convert(read_nifti(file, options), options, findings))
    if options.slices:
        slices = _slices_of_stack(file, start, options, findings)
        if slices is not None:
            return Decoded(slices)
        if not options.allows_flat:
            raise BadRecordError(FLAT_IMAGE)
        file.seek(0)
    if start.startswith(_TIFF_SIGNATURES):
        from privateset.datasets.convert.tiff import read_tiff

        stored = read_tiff(file, options)
    elif start.startswith(np.lib.format.MAGIC_PREFIX):
        stored = from_array(np.load(file, allow_pickle=False)[None], options)
    else:
        stored = read_with_pillow(file, options)
    return Decoded(convert(stored, options, findings)[0])


def read_image(source: ImageSource, options: ReadOptions, findings: Findings, unit_tag: str | None = None) -> Decoded:
    """Decode and convert a regular file, or the files of one DICOM series."""
    try:
        if isinstance(source, tuple):
            volume = read_dicom_volume(source, options, findings, unit_tag)
            return Decoded(volume.x, volume.patient, volume.unit)
        if isinstance(source, bytes):
            return _decode(io.BytesIO(source), "", options, findings, unit_tag)
        with open(source, "rb") as file:
            return _decode(file, source, options, findings, unit_tag)
    except Image.DecompressionBombError:
        raise BadRecordError(f"The image has more than {MAX_IMAGE_PIXELS:,} pixels. Save it smaller.") from None
    except PermissionError as error:
        raise BadRecordError(f"The file cannot be opened: {reason(error)}. Allow reading it.") from None
    except Exception as error:  # The decoders raise errors of many kinds on damaged files.
        if isinstance(error, BadRecordError | InputError) or is_out_of_memory(error):
            raise
        raise BadRecordError("The file is empty, cut short or not an image. Replace it.") from None
