"""Decoding on several cores, and holding the records in a file."""

import os
import stat
import sys
import tempfile

import pytest

import privateset
from privateset.datasets.images import workers
from privateset.system import scratch
from tests.support.data import picture, write_files
from tests.support.expected import GREY, NAMES, PEOPLE, assert_holds, read_as, tree

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_BATCH_SIZE", 4)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    return write_files(tmp_path / "data", tree(map(picture, GREY), map("{}/{}".format, NAMES, PEOPLE)))


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_workers_give_the_records_their_problems_and_their_notices(folder, monkeypatch, caplog, platform):
    monkeypatch.setattr(sys, "platform", platform if sys.platform == "linux" else "darwin")
    (folder / "oak" / "p0" / "bad.png").write_bytes(b"")
    assert_holds(read_as(folder, unit="folder", skip_bad=True, range=(0, 4095)), GREY, NAMES, PEOPLE)
    assert "66 8-bit images" in caplog.text
    assert "oak/p0/bad.png" in caplog.text


@on_linux
def test_a_decoder_that_dies_is_a_refusal(cli, folder, monkeypatch):
    monkeypatch.setattr(workers, "read_image", lambda *_: os._exit(1))
    cli("inspect", folder).refused("A decoder died")


@on_linux
def test_records_on_disk_are_the_same_and_only_their_owner_can_reach_them(folder, four, tmp_path, monkeypatch, brief):
    (place := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(place))
    monkeypatch.setattr(scratch, "MAX_IN_MEMORY", 1000)

    def open_files():
        links = [entry.path for entry in os.scandir("/proc/self/fd")]
        return [os.stat(link) for link in links if os.path.exists(link) and str(place) in os.readlink(link)]  # noqa: PTH110, PTH115, PTH116

    records = read_as(folder)
    assert_holds(records, GREY, NAMES)
    [file] = open_files()
    assert (file.st_size, stat.S_IMODE(file.st_mode), file.st_nlink, list(place.iterdir())) == (GREY.size, 0o600, 0, [])
    assert_holds(records.of_classes([0, 2]), GREY[NAMES != "elm"], NAMES[NAMES != "elm"])
    del records
    assert open_files() == []
    assert len(privateset.distill(four, 4, spc=1, steps=2, progress=False)) == 4


def test_a_lack_of_disk_space_is_found_at_the_first_image(cli, folder, monkeypatch):
    monkeypatch.setattr(scratch, "MAX_IN_MEMORY", 1000)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 5000}))
    cli("inspect", folder).refused("TMPDIR", "needs 1 MB")
