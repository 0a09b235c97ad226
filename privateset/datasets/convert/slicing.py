"""Taking evenly spaced slices of one volume. They follow from that volume and from the flags alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from privateset.datasets.convert.pixels import Array, Bytes, Stored, convert
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_VOXELS
from privateset.datasets.options import ReadOptions

AXIAL = 2
FLAT_IMAGE = "The image is flat, and --slices is for volumes. Leave that out, or move the flat images away."


def check_voxels(shape: Sequence[int]) -> None:
    """Refuse a volume by its header, before any of it is unpacked."""
    if not 0 < math.prod(shape) <= MAX_VOXELS:
        raise BadRecordError(f"The volume is empty or has more than {MAX_VOXELS:,} values. Save it smaller.")


def _evenly_spaced(volume: Array, axis: int, options: ReadOptions) -> Array:
    """The middle slice of each of so many equal slabs, with the slices first."""
    assert options.slices is not None
    depth = volume.shape[axis]
    if depth < options.slices:
        raise BadRecordError(f"The volume has fewer than {options.slices} slices on that axis. Lower --slices.")
    positions = (2 * np.arange(options.slices) + 1) * depth // (2 * options.slices)
    return np.moveaxis(volume, axis, 0)[positions]


def slices_of_stack(volume: Array, options: ReadOptions) -> Array:
    """The slices (N, H, W, bands) of a volume (D, H, W, bands) that does not say how it lies in the body."""
    return _evenly_spaced(volume, 0 if options.converted else options.axis or 0, options)


def slices_of_body(volume: Array, affine: Array, options: ReadOptions) -> Array:
    """The slices (N, H, W, bands) of a volume (I, J, K, bands), however its axes are stored.

    `affine` leads from its indices to the patient's right, front and head. Slices follow each other in those
    directions. As for a radiologist, the front or the head is at the top, and the right or the front at the left.
    """
    from nibabel.orientations import apply_orientation, io_orientation  # It is slow to import.

    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise BadRecordError("The volume's header gives it no orientation. Replace it.")
    canonical = apply_orientation(volume, io_orientation(affine))
    slices = _evenly_spaced(canonical, AXIAL if options.axis is None else options.axis, options)
    return slices[:, ::-1, ::-1].swapaxes(1, 2)


def convert_stack(stored: Stored, options: ReadOptions, findings: Findings) -> Bytes:
    """The converted slices (N, C, H, W) of a stack of images."""
    return convert(replace(stored, values=slices_of_stack(stored.values, options)), options, findings)


def convert_array(volume: Array, options: ReadOptions, findings: Findings) -> Bytes:
    """The converted slices (N, C, H, W) of an array (D, H, W), which may have a first or last axis of 1 too."""
    if volume.ndim == 4 and 1 in (volume.shape[0], volume.shape[3]):
        volume = volume[0] if volume.shape[0] == 1 else volume[..., 0]
    if volume.ndim != 3:
        raise BadRecordError(f"A volume has the shape {volume.shape}. Reshape each to (D, H, W).", skippable=False)
    check_voxels(volume.shape)
    return convert_stack(Stored(volume[..., None]), options, findings)
