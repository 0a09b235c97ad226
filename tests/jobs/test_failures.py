"""What would stop a run is found before it spends. What stops it later is exit 3, and the run can be finished."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import privateset
from privateset.methods import merf
from privateset.methods.matching import kmeans
from privateset.methods.matching.loop import MatchingLoop
from privateset.privacy import private_data
from privateset.system import files, memory
from tests.support.data import ROOT, SMALL, contents

RELEASE = ["README.md", "coreset.npz", "preview.png", "privacy.json", "recipe.json", "samples"]


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def exhaust(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.fixture
def command(data, tmp_path):
    return ["distill", data, "--eps", 8, "--ledger", tmp_path / "l.json", "--out", tmp_path / "out", *SMALL]


@pytest.mark.parametrize(
    ("flags", "owner", "name"),
    [
        ("distill", MatchingLoop, "_step"),
        ("distill", kmeans, "cluster_query"),
        ("generate --method merf", merf.Merf, "_draw"),
        ("publish --arch mlp", private_data.PrivateData, "_sum_micro_batches"),
    ],
)
def test_too_little_memory_is_found_in_the_rehearsal(cli, data, tmp_path, monkeypatch, flags, owner, name):
    monkeypatch.setattr(owner, name, exhaust)
    run = cli(*flags.split(), data, "--eps", 8, "--ledger", tmp_path / "l.json", "--out", tmp_path / "out")
    run.refused("more memory")
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_fit_is_refused_at_once_with_its_size(cli, command, data, tmp_path, monkeypatch):
    large = ["--size", 256, "--channels", 3]
    monkeypatch.setattr(MatchingLoop, "run", Mock(side_effect=AssertionError))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**10))
    cli(*command, *large, "--preset", "fast", "--spc", 3000).refused(
        "needs 56.6 GB", "10.0 GB are free"
    )  # 32 bytes a value.
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 100_000}.get)
    assert memory.memory_limit() == 10**8
    assert cli("inspect", data, *large).status == 0  # Records that do not fit, here 118 MB, go to a file.
    cli(*command, "--size", 64, "--preset", "fast", "--spc", 1000).refused(
        "at least 197 MB of memory"
    )  # 16 bytes a value.
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (exhaust, "ran out of memory"),
        (Mock(side_effect=RuntimeError("CUDA error: launch failure")), "launch failure"),
        (Mock(side_effect=privateset.InputError("A late refusal.")), "A late refusal"),
    ],
)
def test_any_failure_after_spending_is_exit_3_and_resumes(cli, command, tmp_path, monkeypatch, fault, words):
    step = MatchingLoop._step
    with monkeypatch.context() as patch:
        patch.setattr(MatchingLoop, "_step", lambda *arguments: (fault if arguments[-1] == 3 else step)(*arguments))
        stopped = cli(*command)
        assert stopped.status == 3
        assert words in stopped.err
        assert "--resume" in stopped.err
    assert cli(*command, "--resume").status == 0
    assert len(json.loads((tmp_path / "l.json").read_text())["releases"]) == 1


def mounted(monkeypatch, folder, told):
    """Make `folder` behave as a mount point does. Unless `told`, it is a bind mount, which `ismount` misses."""
    folder.mkdir(exist_ok=True)
    replace = Path.replace

    def across(source, target):
        if folder in (source, target):
            raise OSError(errno.EBUSY, "Device or resource busy")
        if source.is_relative_to(folder) != target.is_relative_to(folder):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", across)
    monkeypatch.setattr(os.path, "ismount", lambda path: told and path == folder)


@pytest.mark.parametrize("told", [True, False])
def test_a_mount_point_is_filled_and_overwritten(cli, command, release, tmp_path, monkeypatch, told):
    mounted(monkeypatch, out := tmp_path / "out", told)
    assert cli(*command, "--overwrite").status == 0
    assert listed(out) == RELEASE
    assert cli("verify", out).status == 0
    assert not (tmp_path / "out.unfinished").exists()
    privateset.load(release).save(out, overwrite=True)
    assert contents(out)["coreset.npz"] == contents(release)["coreset.npz"]


def test_a_run_stopped_while_it_fills_a_mount_point_resumes(cli, command, tmp_path, monkeypatch):
    mounted(monkeypatch, out := tmp_path / "out", told=True)
    rename = files._rename
    with monkeypatch.context() as patch:
        patch.setattr(files, "_rename", lambda a, b: exhaust() if b.name == "recipe.json" else rename(a, b))
        assert cli(*command).status == 3
    cli("verify", out).refused("not a release")
    assert cli(*command, "--resume").status == 0
    assert listed(out) == RELEASE


def can_mount():
    return shutil.which("unshare") and not subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode


@pytest.mark.slow
@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")
def test_a_real_mount_point_gets_a_release_and_a_read_only_one_is_refused_first(command, tmp_path):
    (out := tmp_path / "out").mkdir()
    script = f"""
        mount -t tmpfs -o ro none {out} || exit 77
        "$@"; echo "status $? $(ls {tmp_path})"
        mount -o remount,rw {out} && "$@" --json && ls -A {out}
    """
    words = ["unshare", "-rm", "sh", "-c", script, "-", sys.executable, "-m", "privateset", *map(str, command)]
    environment = os.environ | {"LC_ALL": "C", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=200, env=environment)
    if done.returncode == 77:
        pytest.skip("cannot mount")
    refused, report, *names = done.stdout.splitlines()
    assert refused == "status 2 out"
    assert "Read-only" in done.stderr
    assert json.loads(report)["samples"] == 6
    assert names == RELEASE


def test_a_rename_that_fails_for_a_moment_is_tried_again(cli, command, monkeypatch):
    replace, failed = Path.replace, set()

    def held_open(source, target):
        if source not in failed:
            failed.add(source)
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", held_open)
    assert cli(*command).status == 0
    assert len(failed) > 10
