import io
import sys

import numpy as np
import pydicom
import pytest

from tests.datasets.expected import COLOUR, GREY, NAMES, PEOPLE, assert_holds, read_as, tree
from tests.support import write_files


def dicom(pixels, patient="someone", kind="MONOCHROME2", bits=8, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient
    dataset.set_pixel_data(pixels, kind, bits)
    dataset.update(tags)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("x", "encode"),
    [
        (GREY, dicom),
        (GREY, lambda x: dicom(255 - x, kind="MONOCHROME1")),
        (GREY, lambda x: dicom(np.rint((255 - x) / 255 * 4095).astype("u2"), kind="MONOCHROME1", bits=12)),
        (GREY, lambda x: dicom((x.astype("i4") * 257 - 32768).astype("i2"), bits=16)),
        (GREY, lambda x: dicom(x.astype("u2") + 2, bits=16, RescaleSlope=257, RescaleIntercept=-514)),
        (COLOUR, lambda x: dicom(x, kind="RGB")),
    ],
)
def test_depth_rescale_and_inversion_are_applied(tmp_path, x, encode):
    assert_holds(read_as(write_files(tmp_path, tree(map(encode, x), name="a.dcm"))), x, NAMES)


def test_a_range_is_in_rescaled_units_whatever_each_scanner_stored(cli, tmp_path):
    def encode(index, x):
        slope, intercept = [(1, -1024), (2, -2000)][index % 2]
        stored = (4 * x.astype(int) - 1000 - intercept) // slope
        return dicom(stored.astype("u2"), bits=12, RescaleSlope=slope, RescaleIntercept=intercept)

    write_files(tmp_path, tree(map(encode, range(66), GREY), name="a.dcm"))
    cli("inspect", tmp_path).refused("--range")
    assert_holds(read_as(tmp_path, value_range=(-1000, 20)), GREY, NAMES)


def test_patient_id_is_the_unit_in_folders_and_in_manifests(cli, tmp_path):
    files = tree(map(dicom, GREY, PEOPLE), name="IM0001")
    rows = [f"{path},{name}" for path, name in zip(files, NAMES, strict=True)]
    write_files(tmp_path, files | {"index.csv": "\n".join(["path,label", *rows]).encode()})
    assert_holds(read_as(tmp_path, unit="PatientID"), GREY, NAMES, PEOPLE)
    assert_holds(read_as(tmp_path / "index.csv", unit="patientid"), GREY, NAMES, PEOPLE)
    assert "--unit PatientID" in cli("inspect", tmp_path).err
    cli("inspect", tmp_path, "--unit", "Patient").refused("not a DICOM keyword")


def test_bad_files_are_listed(cli, tmp_path):
    bad = {"oak/cut.dcm": dicom(GREY[0])[:-30], "oak/empty.dcm": b"", "ash/frames.dcm": dicom(GREY[:2])}
    bad |= {"elm/nobody.dcm": dicom(GREY[0], "")}
    write_files(tmp_path, tree(map(dicom, GREY, PEOPLE), name="a.dcm") | bad)
    cli("inspect", tmp_path, "--unit", "PatientID").refused(*bad)
    assert_holds(read_as(tmp_path, unit="PatientID", skip_bad=True), GREY, NAMES, PEOPLE)


def test_without_the_extra_the_message_says_what_to_install(cli, tmp_path, monkeypatch):
    write_files(tmp_path, {"oak/a.dcm": dicom(GREY[0])})
    monkeypatch.setitem(sys.modules, "pydicom", None)
    cli("inspect", tmp_path, "--skip-bad").refused("pip install", "pydicom")
