"""DICOM files, through pydicom (the `dicom` extra): the pixels, the PatientID and the tag that `--unit` names."""

import os
import warnings
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from privateset.datasets.contrast import FAINT_LEVELS
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Array, Decoded, check_sides, conform, to_bytes
from privateset.system.errors import InputError, reason
from privateset.system.labelling import folded
from privateset.system.people import PATIENT_ID

EXTENSIONS = (".dcm", ".dicom")
# From air to the most that a scanner's usual 12 bits can hold.
HOUNSFIELD = (-1024.0, 3071.0)
# Anything less dense is the air or the padding around the body.
MIN_TISSUE_HOUNSFIELD = -950
# The key in `Findings.tallies` of CT images that need a window.
CT_WITHOUT_CONTRAST = "CT without contrast"
# Their signal starts at zero, even where it is stored in a signed type.
_UNSIGNED_MODALITIES = ("MR", "PT", "NM")


@dataclass(frozen=True)
class _Values:
    """Pixels, and the values that are black and white unless `--range` says. `cut` allows values beyond those."""

    pixels: Array
    limits: tuple[float, float] | None = None
    cut: bool = False


def has_signature(file: IO[bytes]) -> bool:
    """Scanners often write no extension."""
    start = file.read(132)
    file.seek(0)
    return start[128:] == b"DICM"


def is_dicom(path: str) -> bool:
    if path.lower().endswith(EXTENSIONS):
        return True
    try:
        if os.path.basename(path).upper() == "DICOMDIR" or not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return has_signature(file)
    except OSError:
        return False


def _frame_tags(dataset: Any, sequence: str) -> Any:
    """An enhanced image keeps its rescale and its window in a group, for its one frame or for all."""
    groups = [*dataset.get("PerFrameFunctionalGroupsSequence", ()), *dataset.get("SharedFunctionalGroupsSequence", ())]
    return next((item for group in groups for item in group.get(sequence, ())), dataset)


def _window(tags: Any) -> tuple[float, float] | None:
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


def _stored_limits(dataset: Any) -> tuple[int, int]:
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


def _values(dataset: Any, declared_range: bool) -> _Values:
    """The pixels after the modality's rescale, with the range that the file's own header gives them."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_voi

    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return _Values(apply_color_lut(stored, dataset))
    rescale = _frame_tags(dataset, "PixelValueTransformationSequence")
    pixels = apply_modality_lut(stored, rescale)
    if stored.ndim == 2 and not declared_range:
        if window := _window(_frame_tags(dataset, "FrameVOILUTSequence")):
            return _Values(pixels, window, cut=True)
        if dataset.get("VOILUTSequence"):
            depth = int(dataset.VOILUTSequence[0].LUTDescriptor[2])
            return _Values(apply_voi(np.rint(pixels).astype(np.int64), dataset), (0, 2**depth - 1), cut=True)
    if stored.dtype.kind == "f":
        return _Values(pixels)
    if dataset.get("Modality") == "CT" and stored.itemsize > 1:
        return _Values(pixels, HOUNSFIELD, cut=True)
    ends = apply_modality_lut(np.array(_stored_limits(dataset)), rescale)
    if not ends.min() < ends.max():
        raise BadRecordError("The header's rescale gives every pixel one value. Replace the file.")
    return _Values(pixels, (float(ends.min()), float(ends.max())), cut=True)


def _tissue_is_faint(hounsfield: Array) -> bool:
    """Whether the whole scale leaves most of the body under an eighth of the grey levels."""
    tissue = hounsfield[hounsfield > MIN_TISSUE_HOUNSFIELD]
    if not tissue.size:
        return True
    low, high = np.percentile(tissue, (20, 80))
    return bool(255 * (high - low) / (HOUNSFIELD[1] - HOUNSFIELD[0]) < FAINT_LEVELS)


def _keyword(unit_tag: str) -> str:
    from pydicom.datadict import keyword_dict

    if unit_tag in keyword_dict:
        return unit_tag
    for keyword in keyword_dict:
        if keyword.lower() == folded(unit_tag):
            return keyword
    raise InputError(f"--unit {unit_tag} is not a DICOM keyword. Use --unit {PATIENT_ID} or --unit folder.")


def read_dicom(file: IO[bytes], options: ReadOptions, findings: Findings, unit_tag: str | None) -> Decoded:
    try:
        import pydicom
    except ImportError:
        raise InputError(
            f"{findings.source} has DICOM files, which need pydicom. Install the extra with: pip install '.[dicom]'"
        ) from None
    keyword = _keyword(unit_tag) if unit_tag else None
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(file)
            if int(dataset.get("NumberOfFrames") or 1) > 1:
                raise BadRecordError("The file holds several frames. Save each as an image of its own.")
            check_sides(dataset.Rows, dataset.Columns, options)
            values = _values(dataset, options.range is not None)
            unit = str(dataset.get(keyword) or "") if keyword else ""
            patient = str(dataset.get(PATIENT_ID) or "")
    except BadRecordError:
        raise
    except Exception as error:  # pydicom raises errors of many kinds on damaged files.
        raise BadRecordError(
            f"The DICOM file cannot be decoded ({reason(error)}). Replace it or, if it is compressed, "
            "install the decoders with: pip install '.[dicom]'"
        ) from None
    x = to_bytes(np.atleast_3d(values.pixels)[None], options, findings, values.limits, values.cut)
    if values.limits == HOUNSFIELD and options.range is None and _tissue_is_faint(values.pixels):
        findings.tallies[CT_WITHOUT_CONTRAST] += 1
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        x = 255 - x
    return Decoded(conform(x, options, findings), unit, patient)
