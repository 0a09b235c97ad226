"""DICOM files, through pydicom (the `dicom` extra): the pixels, the PatientID and the tag that `--unit` names."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, TYPE_CHECKING

import numpy as np

from privateset.datasets.checks.contrast import CT_WITHOUT_CONTRAST, tissue_is_faint
from privateset.datasets.convert.pillow import SEVERAL_FRAMES
from privateset.datasets.convert.pixels import Array, Stored, check_sides
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.labelling import folded
from privateset.system.people import PATIENT_ID

if TYPE_CHECKING:
    from pydicom import Dataset

# From air to the most that a scanner's usual 12 bits can hold.
HOUNSFIELD = (-1024.0, 3071.0)
# Their signal starts at zero, even where it is stored in a signed type.
_UNSIGNED_MODALITIES = ("MR", "PT", "NM")
_ANNOTATIONS = {"SEG": "a mask", "RTSTRUCT": "outlines of structures"}


@dataclass(frozen=True)
class DicomImage:
    """`unit` is the value of the tag that `--unit` names."""

    stored: Stored
    patient: str
    unit: str


def frame_tags(dataset: "Dataset", sequence: str, frame: int) -> "Dataset":
    """An enhanced image keeps its rescale, its window and its place in a group, for one frame or for all."""
    of_frames = dataset.get("PerFrameFunctionalGroupsSequence", ())
    groups = [*of_frames[frame : frame + 1], *dataset.get("SharedFunctionalGroupsSequence", ())]
    for group in groups:
        if group.get(sequence):
            return group.get(sequence)[0]
    return dataset


def _window(tags: "Dataset") -> tuple[float, float] | None:
    """Black and white by the header's first window (DICOM PS3.3, C.11.2). A sigmoid is taken by its tangent."""
    if tags.get("WindowCenter") is None or tags.get("WindowWidth") is None:
        return None
    centre = float(np.ravel(tags.WindowCenter)[0])
    width = float(np.ravel(tags.WindowWidth)[0])
    if not (np.isfinite(centre) and 0 < width < np.inf):
        return None
    if (tags.get("VOILUTFunction") or "LINEAR") == "LINEAR" and width >= 2:
        return centre - width / 2, centre + width / 2 - 1
    return centre - width / 2, centre + width / 2


def _stored_limits(dataset: "Dataset") -> tuple[int, int]:
    """The least and the most stored value: those that the header states, or else all that its bits can hold."""
    bits = int(dataset.BitsStored)
    low = -(2 ** (bits - 1)) if dataset.PixelRepresentation else 0
    high = low + 2**bits - 1
    if dataset.get("Modality") in _UNSIGNED_MODALITIES:
        low = 0
    largest = dataset.get("LargestImagePixelValue")
    if bits > 8 and isinstance(largest, int) and low < largest < high:
        high = largest
    return low, high


def _on_scale(pixels: Array, scale: tuple[float, float] | None) -> Stored:
    return Stored(np.atleast_3d(pixels)[None], scale=scale, may_exceed=scale is not None)


def stored_frame(dataset: "Dataset", raw: Array, frame: int, options: ReadOptions, findings: Findings) -> Stored:
    """One frame, from its `raw` pixels."""
    stored = _rescaled(dataset, raw, frame, options, findings)
    return replace(stored, inverted=dataset.PhotometricInterpretation == "MONOCHROME1")


def _rescaled(dataset: "Dataset", raw: Array, frame: int, options: ReadOptions, findings: Findings) -> Stored:
    """The pixels after the modality's rescale, with the scale that the file's own header gives them."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_voi

    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return replace(_on_scale(apply_color_lut(raw, dataset), None), has_alpha=True)
    rescale = frame_tags(dataset, "PixelValueTransformationSequence", frame)
    pixels = apply_modality_lut(raw, rescale)
    if raw.ndim == 2 and options.range is None:
        window = _window(frame_tags(dataset, "FrameVOILUTSequence", frame))
        if window:
            return _on_scale(pixels, window)
        if dataset.get("VOILUTSequence"):
            depth = int(dataset.VOILUTSequence[0].LUTDescriptor[2])
            return _on_scale(apply_voi(np.rint(pixels).astype(np.int64), dataset), (0, 2**depth - 1))
    if raw.dtype.kind == "f":
        return _on_scale(pixels, None)
    if dataset.get("Modality") == "CT" and raw.itemsize > 1:
        if options.range is None and tissue_is_faint(pixels, HOUNSFIELD):
            findings.tallies[CT_WITHOUT_CONTRAST] += 1
        return _on_scale(pixels, HOUNSFIELD)
    ends = apply_modality_lut(np.array(_stored_limits(dataset)), rescale)
    if not ends.min() < ends.max():
        raise BadRecordError("The header's rescale gives every pixel one value. Replace the file.")
    return _on_scale(pixels, (float(ends.min()), float(ends.max())))


def keyword_of(unit_tag: str) -> str:
    from pydicom.datadict import keyword_dict

    if unit_tag in keyword_dict:
        return unit_tag
    for keyword in keyword_dict:
        if keyword.lower() == folded(unit_tag):
            return keyword
    raise InputError(f"--unit {unit_tag} is not a DICOM keyword. Use --unit {PATIENT_ID} or --unit folder.")


def open_dataset(file: IO[bytes] | str, header_only: bool = False) -> "Dataset":
    """Older scanners write the data set alone, with no preamble and no transfer syntax."""
    from pydicom import dcmread, uid

    dataset = dcmread(file, force=True, stop_before_pixels=header_only)
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, is_little_endian = dataset.original_encoding
        if is_implicit:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        elif is_little_endian:
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        else:
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    return dataset


@contextmanager
def decoding_dicom(source: str) -> Iterator[None]:
    """Report any failure of pydicom in the block as a bad record. `source` names the data."""
    try:
        import pydicom  # noqa: F401
    except ImportError:
        raise InputError(
            f"{source} has DICOM files, which need pydicom. Install the extra with: pip install '.[dicom]'"
        ) from None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # pydicom raises errors of many kinds on damaged files.
        if isinstance(error, BadRecordError | InputError) or is_out_of_memory(error):
            raise
        raise BadRecordError(
            f"The DICOM file cannot be decoded ({reason(error)}). Replace it or, if it is compressed, "
            "install the decoders with: pip install '.[dicom]'"
        ) from None


def ids_of(dataset: "Dataset", unit_tag: str | None) -> tuple[str, str]:
    """The PatientID, and the value of the tag that `--unit` names."""
    return str(dataset.get(PATIENT_ID) or ""), str(dataset.get(keyword_of(unit_tag or PATIENT_ID)) or "")


def frame_count(dataset: "Dataset") -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def refuse_annotations(dataset: "Dataset") -> None:
    if dataset.get("Modality") in _ANNOTATIONS:
        raise BadRecordError(
            f"The file holds {_ANNOTATIONS[dataset.Modality]}, and not an image. Only a label for each whole image or "
            "volume is read, so move such files away."
        )


def read_dicom(file: IO[bytes], options: ReadOptions, findings: Findings, unit_tag: str | None) -> DicomImage:
    with decoding_dicom(findings.source):
        dataset = open_dataset(file)
        patient, unit = ids_of(dataset, unit_tag)
        refuse_annotations(dataset)
        if frame_count(dataset) > 1:
            raise BadRecordError(SEVERAL_FRAMES)
        check_sides(dataset.Rows, dataset.Columns, options)
        return DicomImage(stored_frame(dataset, dataset.pixel_array, 0, options, findings), patient, unit)
