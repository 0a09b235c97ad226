"""One DICOM volume: a series of files, or one file of several frames. Its geometry is that of PS3.3, C.7.6.2."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

import numpy as np

from privateset.datasets.convert import dicom
from privateset.datasets.convert.pixels import Array, Bytes, as_bytes, check_sides, fitted
from privateset.datasets.convert.slicing import FLAT_IMAGE, check_voxels, slices_of_body, slices_of_stack
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions

if TYPE_CHECKING:
    from pydicom import Dataset

# DICOM's axes lead to the patient's left, back and head, and NIfTI's to the right, front and head.
_TO_NIFTI_AXES = np.array([-1, -1, 1])
# In millimetres, and for the cosines of a direction.
_TOLERANCE = 1e-3

Files = Sequence[IO[bytes] | str]


@dataclass(frozen=True)
class DicomVolume:
    """The converted slices (N, C, H, W), with the PatientID and the value of the tag that `--unit` names."""

    x: Bytes
    patient: str
    unit: str


@dataclass(frozen=True)
class _Plane:
    """Where a frame lies, as far as its header says. `number` orders frames that have no position."""

    position: Array | None
    orientation: Array | None
    number: int | None


def _plane_of(header: "Dataset", frame: int) -> _Plane:
    position = dicom.frame_tags(header, "PlanePositionSequence", frame).get("ImagePositionPatient")
    orientation = dicom.frame_tags(header, "PlaneOrientationSequence", frame).get("ImageOrientationPatient")
    number = None
    if dicom.frame_count(header) > 1:
        if "PerFrameFunctionalGroupsSequence" not in header:  # A position is then that of the first frame alone.
            position = None
        number = frame
    elif header.get("InstanceNumber") is not None:
        number = int(header.InstanceNumber)
    if position is None or orientation is None:
        return _Plane(None, None, number)
    return _Plane(np.array(position, float), np.array(orientation, float), number)


def _arrangement(planes: Sequence[_Plane]) -> tuple[Array, Array | None]:
    """Each frame's place in the stack and, if the frames have positions, the stack's affine."""
    positions = [plane.position for plane in planes if plane.position is not None]
    orientations = np.array([plane.orientation for plane in planes if plane.orientation is not None])
    if len(positions) < len(planes):
        numbers = [plane.number for plane in planes if plane.number is not None]
        if len(set(numbers)) < len(planes):
            raise BadRecordError("The slices have neither positions nor numbers of their own, and so no order.")
        return np.argsort(numbers).argsort(), None

    if np.ptp(orientations, axis=0).max() > _TOLERANCE:
        raise BadRecordError("The slices of the series are not parallel. Move any overview out of it.")
    along_row, down_column = orientations[0].reshape(2, 3)
    normal = np.cross(along_row, down_column)
    distances = np.array(positions) @ normal
    if np.diff(np.sort(distances)).min() < _TOLERANCE:
        raise BadRecordError("Two slices of the series lie in one place. Keep one echo or time of it, and no copy.")
    affine = np.eye(4)
    affine[:3, :3] = np.stack([normal, down_column, along_row], axis=1) * _TO_NIFTI_AXES[:, None]
    return distances.argsort().argsort(), affine


def _opened(file: IO[bytes] | str, header_only: bool = False) -> "Dataset":
    if not isinstance(file, str):
        file.seek(0)
    return dicom.open_dataset(file, header_only)


def _frames(files: Files, options: ReadOptions, findings: Findings) -> Iterator[Bytes]:
    """Each frame as bytes (H, W, C), by its own rescale and window."""
    from pydicom.pixels.utils import iter_pixels

    for file in files:
        dataset = _opened(file)
        for frame, raw in enumerate(iter_pixels(dataset)):
            yield as_bytes(dicom.stored_frame(dataset, raw, frame, options, findings), options, findings)[0]


def _stacked(frames: Iterator[Bytes], places: Array) -> Bytes:
    first = next(frames)
    stack = np.empty((len(places), *first.shape), np.uint8)
    stack[places[0]] = first
    for place, frame in zip(places[1:], frames, strict=True):
        stack[place] = frame
    return stack


def read_dicom_volume(files: Files, options: ReadOptions, findings: Findings, unit_tag: str | None) -> DicomVolume:
    with dicom.decoding_dicom(findings.source):
        headers = [_opened(file, header_only=True) for file in files]
        first = headers[0]
        dicom.refuse_annotations(first)
        if len({(header.Rows, header.Columns, header.get("SeriesInstanceUID")) for header in headers}) > 1:
            raise BadRecordError("The files are of several series or sizes. Give each volume a folder of its own.")
        depth = sum(map(dicom.frame_count, headers))
        check_voxels((depth, first.Rows, first.Columns, first.SamplesPerPixel))
        if depth == 1 and not options.allows_flat:
            raise BadRecordError(FLAT_IMAGE)

        if depth == 1:
            slices = next(_frames(files, options, findings))[None]
        else:
            planes = [_plane_of(header, frame) for header in headers for frame in range(dicom.frame_count(header))]
            places, affine = _arrangement(planes)
            stack = _stacked(_frames(files, options, findings), places)
            slices = slices_of_stack(stack, options) if affine is None else slices_of_body(stack, affine, options)
        check_sides(slices.shape[1], slices.shape[2], options)
        return DicomVolume(fitted(slices, options), *dicom.ids_of(first, unit_tag))
