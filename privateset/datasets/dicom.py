"""DICOM files, through pydicom (the `dicom` extra). Only the pixels and the tag that `--unit` names are used."""

import os
import warnings
from typing import IO, Any

import numpy as np

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Array, Bytes, check_sides, conform, to_bytes
from privateset.system.errors import InputError, reason
from privateset.system.labelling import folded

EXTENSIONS = (".dcm", ".dicom")
# From air to the most that a scanner's usual 12 bits can hold.
HOUNSFIELD = (-1024, 3071)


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


def _rescale(dataset: Any) -> Any:
    """An enhanced image keeps its slope and intercept in a group, for its one frame or for all."""
    groups = [*dataset.get("PerFrameFunctionalGroupsSequence", ()), *dataset.get("SharedFunctionalGroupsSequence", ())]
    return next((item for group in groups for item in group.get("PixelValueTransformationSequence", ())), dataset)


def _values(dataset: Any) -> tuple[Array, tuple[float, float] | None]:
    """The pixels after the modality's rescale, and the values that are black and white unless `--range` says."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, dataset), None
    if stored.dtype.kind == "f":
        return apply_modality_lut(stored, _rescale(dataset)), None
    if dataset.get("Modality") == "CT" and stored.itemsize > 1:
        return apply_modality_lut(stored, _rescale(dataset)), HOUNSFIELD
    bits = int(dataset.BitsStored)
    low = -(2 ** (bits - 1)) if dataset.PixelRepresentation else 0
    return apply_modality_lut(stored, _rescale(dataset)), (low, low + 2**bits - 1)


def read_dicom(file: IO[bytes], options: ReadOptions, findings: Findings, unit_tag: str | None) -> tuple[Bytes, str]:
    try:
        import pydicom
    except ImportError:
        raise InputError(
            f"{findings.source} has DICOM files, which need pydicom. Install the extra with: pip install '.[dicom]'"
        ) from None
    keyword = None
    if unit_tag:
        keyword = unit_tag if unit_tag in pydicom.datadict.keyword_dict else None
        keyword = keyword or next((k for k in pydicom.datadict.keyword_dict if k.lower() == folded(unit_tag)), None)
        if keyword is None:
            raise InputError(f"--unit {unit_tag} is not a DICOM keyword. Use --unit PatientID or --unit folder.")
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(file)
            if int(dataset.get("NumberOfFrames") or 1) > 1:
                raise BadRecordError("The file holds several frames. Save each as an image of its own.")
            check_sides(dataset.Rows, dataset.Columns, options)
            values, natural = _values(dataset)
            unit = str(dataset.get(keyword) or "") if keyword else ""
    except BadRecordError:
        raise
    except Exception as error:  # pydicom raises errors of many kinds on damaged files.
        raise BadRecordError(
            f"The DICOM file cannot be decoded ({reason(error)}). Replace it or, if it is compressed, "
            "install the decoders with: pip install '.[dicom]'"
        ) from None
    x = to_bytes(np.atleast_3d(values)[None], options, findings, natural, cut=natural == HOUNSFIELD)
    if natural == HOUNSFIELD and not options.value_range:
        findings.notice("{count} CT images were read on -1024..3071. Soft tissue shows better with --window 40,400.")
    if not options.unit and not options.scoring:
        findings.notice("Each DICOM file is its own unit. To protect a patient's images together: --unit PatientID.")
    return conform(255 - x if dataset.PhotometricInterpretation == "MONOCHROME1" else x, options, findings), unit
