"""Invented volumes, as NIfTI and as DICOM. Their axes lead to the patient's right, front and head."""

import gzip

import nibabel
import numpy as np

from tests.support.data import dicom


def body(seed, shape=(10, 12, 14)):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(np.int16)


def nifti(volume, affine=None, zipped=False, kind=nibabel.Nifti1Image):
    content = kind(volume, np.eye(4) if affine is None else affine).to_bytes()
    return gzip.compress(content) if zipped else content


def series(volume, patient="someone", number=1, flipped=False, **tags):
    """Axial slices, whose names and numbers are shuffled. With `flipped`, rows run the other way."""
    files = {}
    across = -1 if flipped else 1
    for name, level in enumerate(np.random.default_rng(0).permutation(volume.shape[2])):
        # A row runs to the patient's left, and a column to their back.
        pixels = np.ascontiguousarray(volume[::-1, ::-1, level].T[:, ::across])
        geometry = {"ImageOrientationPatient": [across, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, 2.5 * level]}
        ids = {"SeriesInstanceUID": f"1.2.{number}", "InstanceNumber": name}
        files[f"{number}-{name}.dcm"] = dicom(pixels, patient, bits=16, **geometry, **ids, **tags)
    return files
