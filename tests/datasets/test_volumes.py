"""Volumes are sliced as their formats say, and each is at least one unit."""

import io
import struct
from collections import Counter

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from tests.support.data import dicom, picture, write_files
from tests.support.volumes import body, nifti, series

LEVELS = [2, 7, 11]  # The middles of the thirds of 14.


def records_of(path, **flags):
    return read(path, ReadOptions.of({"slices": 3, "classes": ["a", "b"], "range": (0, 255)} | flags))


def first_slices(tmp_path, files, **flags):
    """The slices of a volume of class a. Class b has the same."""
    folder = tmp_path / str(len(list(tmp_path.iterdir())))
    write_files(folder, {f"{label}/{name}": content for label in "ab" for name, content in files.items()})
    records = records_of(folder, **flags)
    return records.x[records.y == 0, 0].numpy()


def as_shown(volume, axis=2, levels=LEVELS):
    """As a radiologist sees it: the front or the head at the top, and the right or the front at the left."""
    return np.stack([np.rot90(volume.take(level, axis))[:, ::-1] for level in levels])


@pytest.mark.parametrize("codes", ["RAS", "LPS", "LAI", "SRP", "AIL"])
def test_nifti_gives_the_same_slices_however_its_axes_are_stored(tmp_path, codes):
    change = nibabel.orientations.ornt_transform(*(nibabel.orientations.axcodes2ornt(c) for c in ("RAS", codes)))
    stored = nibabel.Nifti1Image(body(0), np.eye(4)).as_reoriented(change)
    assert "".join(nibabel.aff2axcodes(stored.affine)) == codes
    files = {"scan.nii.gz": nifti(np.asarray(stored.dataobj), stored.affine, zipped=True)}
    assert np.array_equal(first_slices(tmp_path, files), as_shown(body(0)))
    assert np.array_equal(first_slices(tmp_path, files, axis=0), as_shown(body(0), 0, [1, 5, 8]))


def test_niftis_slope_and_intercept_are_applied_as_by_nibabel(tmp_path):
    content = bytearray(nifti(body(0)))
    content[112:120] = struct.pack("<ff", 2, -100)
    values = nibabel.Nifti1Image.from_bytes(bytes(content)).get_fdata()
    found = first_slices(tmp_path, {"scan.nii": bytes(content)}, range=(0, 200))
    assert np.abs(found - (255 * as_shown(values) / 200).clip(0, 255)).max() <= 0.5


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_shuffled_dicom_series_gives_the_slices_of_the_same_nifti(tmp_path, flipped, axis):
    stored = series(2 * body(0) + 20, flipped=flipped, RescaleSlope=0.5, RescaleIntercept=-10)
    expected = first_slices(tmp_path, {"scan.nii": nifti(body(0), kind=nibabel.Nifti2Image)}, axis=axis)
    assert np.array_equal(first_slices(tmp_path, stored, axis=axis), expected)


def test_a_series_has_its_own_window_as_pydicom_applies_it(tmp_path):
    files = series(body(0), WindowCenter=100, WindowWidth=80)
    slices = sorted((pydicom.dcmread(io.BytesIO(f)) for f in files.values()), key=lambda s: s.ImagePositionPatient[2])
    windowed = np.stack([pydicom.pixels.apply_windowing(slices[k].pixel_array, slices[k]) for k in LEVELS])
    assert np.abs(first_slices(tmp_path, files, range=None) - 255 * (windowed + 2**15) / (2**16 - 1)).max() <= 0.51


def test_frames_pages_and_arrays_are_sliced_in_their_stored_order(tmp_path):
    stack = body(0, (14, 10, 12)).astype(np.uint8)
    tifffile.imwrite(tiff := io.BytesIO(), stack, photometric="minisblack")
    assert np.array_equal(first_slices(tmp_path, {"scan.tif": tiff.getvalue()}), stack[LEVELS])
    assert np.array_equal(first_slices(tmp_path, {"scan.dcm": dicom(stack)}), stack[LEVELS])
    np.savez(tmp_path / "data.npz", x=np.stack([stack, stack[::-1]]), y=["a", "b"])
    records = records_of(tmp_path / "data.npz", axis=1)
    assert np.array_equal(records.x[:3, 0], stack[:, [1, 5, 8]].swapaxes(0, 1))
    assert records.owner.tolist() in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])


def units_of(records):
    slices = {}
    for unit, x, y in zip(records.owner.tolist(), records.x, records.y.tolist(), strict=True):
        slices.setdefault(unit, []).append((y, x.numpy().tobytes()))
    return Counter(tuple(sorted(own)) for own in slices.values())


def patients():
    files = {}
    for number in range(6):
        own = series(body(number), f"p{number // 2}", number)
        files |= {f"{'ab'[number % 2]}/{name}": content for name, content in own.items()}
    return files


@pytest.mark.parametrize(
    "added",
    [
        series(body(9), "new", 9),
        {f"x{name}": content for name, content in series(body(9), "new", 0).items()},  # It claims another's series.
        {"x.dcm": series(body(9), "new", 0)["0-3.dcm"]},
        {"x.dcm": b"broken"},
    ],
    ids=["a patient", "with another's series id", "one stray slice", "a broken file"],
)
def test_a_patients_volumes_are_one_unit_which_no_other_patient_changes(tmp_path, added):
    before = units_of(records_of(write_files(tmp_path, patients())))
    assert [len(unit) for unit in before.elements()] == [6, 6, 6]
    after = units_of(records_of(write_files(tmp_path / "a", added).parent, skip_bad=True))
    assert before - after == Counter()
    assert (after - before).total() <= 1


@pytest.mark.parametrize("added", [nifti(body(9)), nifti(body(0)), nifti(body(9, (9, 9, 2))), nifti(body(9))[:500]])
def test_one_more_nifti_leaves_the_others_as_they_were(tmp_path, added):
    write_files(tmp_path, {f"{'ab'[number % 2]}/{number}.nii": nifti(body(number)) for number in range(4)})
    before = records_of(tmp_path)
    after = records_of(write_files(tmp_path, {"a/00.nii": added}), skip_bad=True)
    assert before.units == 4
    assert (units_of(before) - units_of(after)).total() <= 1  # A copy joins its original's unit.
    assert after.units in (4, 5)


def test_what_is_no_whole_volume_is_refused_by_its_cause(tmp_path):
    huge = bytearray(nifti(body(0)))
    huge[42:48] = struct.pack("<hhh", 2000, 2000, 2000)
    twice = series(body(0))
    for files, flags, words in [
        ({"scan.nii": nifti(body(0))}, {"slices": None}, "--slices"),
        ({"scan.nii": nifti(body(0))}, {"slices": 15}, "fewer than 15 slices"),
        ({"scan.nii": bytes(huge)}, {}, "536,870,912"),
        ({"scan.nii": nifti(body(0, (9, 9, 9, 2)))}, {}, "not one volume"),
        ({"scan.png": picture(np.zeros((8, 8), np.uint8))}, {}, "is flat"),
        (twice | {"again.dcm": twice["1-0.dcm"]}, {}, "in one place"),
    ]:
        with pytest.raises(privateset.InputError, match=words):
            first_slices(tmp_path, files, **flags)


@pytest.mark.slow
def test_every_command_answers_for_each_volume(cli, flags, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    volumes = {f"{'ab'[n % 2]}/scan-{chr(97 + n // 26)}{chr(97 + n % 26)}.nii": body(n) for n in range(150)}
    write_files(tmp_path / "in", {name: nifti(v // 2 + 120 * (name[0] == "b")) for name, v in volumes.items()})
    made = cli("split", "in", "--slices", 3, "--out", "split", "--json").json
    held_out = made["test"]["units"]
    assert held_out + made["train"]["units"] == 150
    assert len((tmp_path / "split" / "test.csv").read_text().splitlines()) == 1 + held_out
    assert cli("distill", "split", "--eps", 8, "--spc", 1, "--steps", 1, "--out", "out", *flags).status == 0
    assert cli("verify", "out", "--json").json["unit"] == "volume"

    encoder = ["--encoder", tiny["encoder"], "--json"]
    [score] = cli("evaluate", "out", "--test", "split", "--routes", "teacher", *encoder).json["results"]
    assert np.sum(score["confusion"]) == held_out
    assert score["accuracy"] > 90
    predicted = cli("predict", "out", "in/b", "--out", "b.csv", *encoder).json
    assert predicted["records"] == 75
    assert predicted["counts"]["b"] > 67
    assert cli("report", "out", "--train", "split", "--test", "split", "--out", "page.html", *encoder).json["level"]
    assert f"{held_out} " in (tmp_path / "page.html").read_text(encoding="utf-8")
