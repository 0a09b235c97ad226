import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import pytest

from tests.support.data import dicom, write_files
from tests.support.expected import COLOUR, GREY, NAMES, PEOPLE, assert_holds, read_as, tree


@pytest.mark.parametrize(
    ("x", "encode"),
    [
        (GREY, dicom),
        (GREY, lambda x: dicom(255 - x, kind="MONOCHROME1")),
        (GREY, lambda x: dicom(np.rint((255 - x) / 255 * 4095).astype("u2"), kind="MONOCHROME1", bits=12)),
        (GREY, lambda x: dicom((x.astype("i4") * 257 - 32768).astype("i2"), bits=16)),
        # A rescale moves the file's whole range with its pixels. It was once read against the unscaled range.
        (GREY, lambda x: dicom(x.astype("u2") * 257, bits=16, RescaleSlope=0.01, RescaleIntercept=-514)),
        (COLOUR, lambda x: dicom(x, kind="RGB")),
    ],
)
def test_depth_rescale_and_inversion_are_applied(tmp_path, x, encode):
    assert_holds(read_as(write_files(tmp_path, tree(map(encode, x), name="a.dcm"))), x, NAMES)


def test_a_range_is_in_rescaled_units_whatever_each_scanner_stored(tmp_path):
    def encode(index, x):
        slope, intercept = [(1, -1024), (2, -2000)][index % 2]
        stored = (4 * x.astype(int) - 1000 - intercept) // slope
        return dicom(stored.astype("u2"), bits=12, RescaleSlope=slope, RescaleIntercept=intercept)

    write_files(tmp_path, tree(map(encode, range(66), GREY), name="a.dcm"))
    # With no flag this was once refused, as rescaled values were held against the range of the stored ones.
    stored = [(4 * x.astype(int) + (24, 1000)[index % 2]) // (1, 2)[index % 2] for index, x in enumerate(GREY)]
    assert_holds(read_as(tmp_path), np.rint(np.array(stored) * 255 / 4095), NAMES)
    assert_holds(read_as(tmp_path, range=(-1000, 20)), GREY, NAMES)


def test_patient_id_is_the_unit_in_folders_and_in_manifests(cli, tmp_path):
    files = tree(map(dicom, GREY, PEOPLE), name="IM0001")
    rows = [f"{path},{name}" for path, name in zip(files, NAMES, strict=True)]
    write_files(tmp_path, files | {"index.csv": "\n".join(["path,label", *rows]).encode()})
    assert_holds(read_as(tmp_path, unit="PatientID"), GREY, NAMES, PEOPLE)
    assert_holds(read_as(tmp_path / "index.csv", unit="patientid"), GREY, NAMES, PEOPLE)
    assert_holds(read_as(tmp_path), GREY, NAMES, PEOPLE)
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


HOUNSFIELD = 8 * GREY.astype("i2") - 1000
SOFT_TISSUE = np.rint(((HOUNSFIELD + 160) / 400).clip(0, 1) * 255)


def ct(x, syntax=None, enhanced=""):
    rescale = pydicom.Dataset()
    rescale.RescaleSlope, rescale.RescaleIntercept = 1, -1024
    group = pydicom.Dataset()
    group.PixelValueTransformationSequence = [rescale]
    tags = {enhanced: [group]} if enhanced else {element.keyword: element.value for element in rescale}
    content = dicom((x + 1024).astype("u2"), bits=12, Modality="CT", **tags)
    return compressed(content, syntax) if syntax else content


def compressed(content, syntax):
    import gdcm

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(file.name)
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(file.name)
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
        assert pydicom.dcmread(file.name).file_meta.TransferSyntaxUID.is_compressed
        return Path(file.name).read_bytes()


def test_ct_is_read_in_hounsfield_units_and_padding_is_black(cli, tmp_path):
    padded = np.where(GREY < 9, -3024, HOUNSFIELD).astype("i2")
    write_files(tmp_path, tree((dicom(x, bits=16, Modality="CT") for x in padded), name="a.dcm"))
    assert_holds(read_as(tmp_path), np.rint(((padded + 1024) / 4095).clip(0) * 255), NAMES)
    assert cli("inspect", tmp_path, "--window", "-600,1500", "--json").json["mean"] == pytest.approx(
        ((padded + 1350) / 1500).clip(0, 1).mean(), abs=1e-3
    )
    cli("inspect", tmp_path, "--window", "40,0").refused("CENTRE,WIDTH")
    cli("inspect", tmp_path, "--window", "40,400", "--range", "0,9").refused("do not go together")


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"enhanced": "SharedFunctionalGroupsSequence"},
        {"enhanced": "PerFrameFunctionalGroupsSequence"},
        {"syntax": "JPEGLosslessProcess14_1"},
        {"syntax": "JPEGLSLossless"},
        {"syntax": "JPEG2000Lossless"},
    ],
    ids=str,
)
def test_a_window_gives_one_result_however_a_slice_is_stored(tmp_path, stored):
    large = HOUNSFIELD.repeat(4, 1).repeat(4, 2)  # JPEG 2000 needs room for its levels.
    write_files(tmp_path, tree((ct(x, **stored) for x in large), name="a.dcm"))
    assert_holds(read_as(tmp_path, window=(40, 400)), SOFT_TISSUE.repeat(4, 1).repeat(4, 2), NAMES)


SIGNAL = GREY.astype("u2") * 3


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT"])
def test_each_files_own_window_is_applied_as_pydicom_applies_it(tmp_path, function):
    windows = [{"WindowCenter": [300 + index, 9], "WindowWidth": [500 + 2 * index, 9]} for index in range(66)]
    files = [
        dicom(x, bits=16, Modality="MR", VOILUTFunction=function, **window)
        for x, window in zip(SIGNAL, windows, strict=True)
    ]
    datasets = [pydicom.dcmread(io.BytesIO(file)) for file in files]
    expected = np.stack([pydicom.pixels.apply_windowing(own.pixel_array, own) / 257 for own in datasets])
    found = read_as(write_files(tmp_path, tree(files, name="a.dcm")), unit="record")
    by_class = np.argsort(NAMES, kind="stable")
    assert np.abs(found.x[:, 0].numpy() - expected[by_class]).max() <= 0.51
    assert not found.questions


def test_pet_is_read_against_the_range_that_its_slope_gives(tmp_path):
    stored = np.rint(GREY / 255 * 32767).astype("i2")
    files = (
        dicom(x, bits=16, Modality="PT", RescaleSlope=0.001 * (1 + n), RescaleIntercept=0) for n, x in enumerate(stored)
    )
    assert_holds(read_as(write_files(tmp_path, tree(files, name="a.dcm")), unit="record"), GREY, NAMES)


def test_12_bits_in_16_with_a_hot_pixel_are_not_spent_on(cli, tmp_path, source):
    deep = GREY.astype("u2") * 16
    deep[:, 0, 0] = 65535
    data = write_files(tmp_path / "data", tree(map(lambda x, who: dicom(x, who, bits=16), deep, PEOPLE), name="a.dcm"))
    cli("distill", data, "--eps", 1, "--out", tmp_path / "release").refused("Nothing was spent", "--range")
    assert source.draws == []
    assert not read_as(data, range=(0, 4095)).questions
