"""What a killed command leaves is cleared or restored by the next one."""

import os
import shutil
import signal
import tempfile
import zipfile

import numpy as np
import pytest
from PIL import Image

import privateset
from privateset.cli.main import main
from privateset.system import files
from privateset.system.workspaces import clear_abandoned, workspace
from tests.support.data import FIXTURES, contents, picture, stripes

X, Y = stripes(90)


def killed_at(owner, name, call, work):
    """Do `work` in a process that is killed after so many calls of a function."""
    child = os.fork()
    if child:
        _, status = os.waitpid(child, 0)
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
        return
    original = getattr(owner, name)
    calls = []

    def counted(*arguments, **keywords):
        calls.append(original(*arguments, **keywords))
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return calls[-1]

    try:
        setattr(owner, name, counted)
        work()
    finally:
        os._exit(0)


@pytest.mark.parametrize("command", ["split", "export"])
def test_the_next_run_removes_what_a_killed_one_wrote(cli, tmp_path, command):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    inputs = [tmp_path / "a.npz"] if command == "split" else [FIXTURES / "release-1", "--to", "images"]
    arguments = [command, *map(str, inputs), "--out", str(tmp_path / "work" / "out")]
    killed_at(Image.Image, "save", 3, lambda: main(arguments))
    [left] = (tmp_path / "work").iterdir()
    assert len(list(left.rglob("*.png"))) == 3
    assert f"Removed {left}" in cli(*arguments).err
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["out"]


def test_the_next_run_restores_a_release_that_a_killed_overwrite_moved_aside(cli, tmp_path):
    out = shutil.copytree(FIXTURES / "release-1", tmp_path / "out")
    new = privateset.load(FIXTURES / "pretrained-release-1")
    killed_at(files, "_set_aside", 1, lambda: new.save(out, overwrite=True))
    assert not out.exists()
    cli("synthesise", FIXTURES / "pretrained-release-1", "--out", out).refused("Restored", "already exists")
    assert contents(out) == contents(FIXTURES / "release-1")
    assert list(tmp_path.iterdir()) == [out]


def test_the_next_run_removes_an_archive_that_a_killed_one_unpacked(cli, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for n in range(90):
            archive.writestr(f"{Y[n]}/{n}.png", picture(X[n]))
    killed_at(shutil, "copyfileobj", 20, lambda: privateset.inspect(tmp_path / "a.zip"))
    assert len(list(scratch.rglob("*.png"))) == 20
    assert "Removed" in cli("inspect", tmp_path / "a.zip").err
    assert list(scratch.iterdir()) == []


def test_the_work_of_a_run_that_is_going_is_left_alone(tmp_path):
    with workspace(tmp_path) as folder:
        clear_abandoned(tmp_path)
        assert folder.exists()
    assert list(tmp_path.iterdir()) == []


def test_what_an_earlier_version_left_is_named(cli, tmp_path):
    left = tmp_path / ".0123456789abcdef.partial"
    (left / "images").mkdir(parents=True)
    assert str(left) in cli("export", FIXTURES / "release-1", "--to", "csv", "--out", tmp_path / "a.csv").err
