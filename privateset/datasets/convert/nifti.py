"""NIfTI-1 and NIfTI-2 volumes, gzipped or not, through nibabel."""

import gzip
from typing import IO

import numpy as np

from privateset.datasets.convert.pixels import Stored
from privateset.datasets.convert.slicing import check_voxels, slices_of_body
from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions
from privateset.system.logs import silenced

NIFTI_EXTENSIONS = (".nii", ".nii.gz")
_GZIP_SIGNATURE = b"\x1f\x8b"
# A header starts with its own size, in either byte order.
_NIFTI_1_STARTS = ((348).to_bytes(4, "little"), (348).to_bytes(4, "big"))
_NIFTI_2_STARTS = ((540).to_bytes(4, "little"), (540).to_bytes(4, "big"))


def starts_as_nifti(start: bytes) -> bool:
    """No other image that can be read is gzipped."""
    return start.startswith((_GZIP_SIGNATURE, *_NIFTI_1_STARTS, *_NIFTI_2_STARTS))


def read_nifti(file: IO[bytes], options: ReadOptions) -> Stored:
    """The volume's slices, after its own slope and intercept, with any range for display that its header has."""
    import nibabel  # It is slow to import.

    is_gzipped = file.read(2) == _GZIP_SIGNATURE
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
    kind = nibabel.Nifti2Image if stream.read(4) in _NIFTI_2_STARTS else nibabel.Nifti1Image
    stream.seek(0)
    with silenced("nibabel.global"):
        image = kind.from_stream(stream)
    if not options.slices:
        raise BadRecordError("The file is a volume. Say how many slices to take of each, as in --slices 8.", False)
    if len(image.shape) < 3 or any(side != 1 for side in image.shape[3:]):
        raise BadRecordError("The file is not one volume of three dimensions. Save each time or channel on its own.")
    check_voxels(image.shape)

    proxy = image.dataobj
    slices = slices_of_body(proxy.get_unscaled().reshape(*image.shape[:3], 1), image.affine, options)
    if (proxy.slope, proxy.inter) != (1, 0):
        slices = slices.astype(np.float64) * proxy.slope + proxy.inter
    low, high = float(image.header["cal_min"]), float(image.header["cal_max"])
    if np.isfinite([low, high]).all() and low < high:
        return Stored(slices, scale=(low, high), may_exceed=True)
    return Stored(slices)
