"""DICOM files, through pydicom (the `dicom` extra). Only the pixels and the tag that `--unit` names are used."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError
from privateset.datasets.pixels import Array, Bytes, check_sides, conform, to_bytes
from privateset.system.errors import InputError, reason
from privateset.system.labelling import folded


def is_dicom(path: Path) -> bool:
    """By its extension or, since scanners often write none, by its signature."""
    if path.suffix.lower() in (".dcm", ".dicom"):
        return True
    try:
        if path.name.upper() == "DICOMDIR" or not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def _values(dataset: Any) -> tuple[Array, tuple[float, float] | None]:
    """The pixels after the modality's rescale, and the values that are black and white unless `--range` says."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, dataset), None
    if stored.dtype.kind == "f":
        return apply_modality_lut(stored, dataset), None
    bits = int(dataset.BitsStored)
    low = -(2 ** (bits - 1)) if dataset.PixelRepresentation else 0
    return apply_modality_lut(stored, dataset), (low, low + 2**bits - 1)


def read_dicom(path: Path, collector: Collector, unit_tag: str | None) -> tuple[Bytes, str]:
    try:
        import pydicom
    except ImportError:
        raise InputError(
            f"{path} is DICOM, which needs the dicom extra. Install it with: pip install 'pydicom>=3'"
        ) from None
    options, findings = collector.options, collector.findings
    keyword = None
    if unit_tag:
        keyword = unit_tag if unit_tag in pydicom.datadict.keyword_dict else None
        keyword = keyword or next((k for k in pydicom.datadict.keyword_dict if k.lower() == folded(unit_tag)), None)
        if keyword is None:
            raise InputError(f"--unit {unit_tag} is not a DICOM keyword. Use --unit PatientID or --unit folder.")
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path)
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
            "install a decoder such as pylibjpeg[all]."
        ) from None
    x = to_bytes(np.atleast_3d(values)[None], options, findings, natural)
    if not options.unit and not options.scoring:
        findings.notice("Each DICOM file is its own unit. To protect a patient's images together: --unit PatientID.")
    return conform(255 - x if dataset.PhotometricInterpretation == "MONOCHROME1" else x, options, findings), unit
