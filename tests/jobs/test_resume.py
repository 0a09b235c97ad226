"""Test 6 of docs/privacy.md: after a kill or a full disk, the ledger covers every draw."""

import errno
import io
import json
import os
import resource
import shutil
import signal
from functools import reduce
from operator import getitem

import numpy as np
import pytest
import torch
from filelock import FileLock

import privateset
from privateset.jobs.checkpoint import RunFolder
from privateset.privacy.journal import Journal
from tests.support.crash import crash
from tests.support.data import FIXTURES, SMALL, contents
from tests.support.stopping import assert_covered, stop_at_checkpoint

FAST = ["--spc", 1, "--steps", 150, "--batch-size", 8]
BRIEF = [*FAST, "--steps", 4]
PAPER = [*FAST, "--preset", "paper", "--arch", "mlp", "--unit", "bed"]


# The fast preset draws twice for the size, then twice a query: 6 rounds, and 150 steps that are charged in threes.
# A kill before or after the steps needs only a few of them.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kills", "lost"),
    [
        (BRIEF, [("journal", 2)], 0),
        (BRIEF, [("reserved", 1)], 0),
        (BRIEF, [("draw", 1)], 0),
        (BRIEF, [("draw", 7)], 0.5),
        (FAST, [("draw", 42), ("archive", 5), ("draw", 4)], 2),
        (BRIEF, [("sealed", 1)], 0),
        (BRIEF, [("written", 1)], 0),
        (PAPER, [("draw", 32)], 2),
    ],
)
def test_kill_9_then_resume(cli, data, tmp_path, source, flags, kills, lost):
    out, ledger = tmp_path / "release", tmp_path / "ledger.json"
    command = ["distill", data, "--eps", 2, "--out", out, "--ledger", ledger, "--total-eps", 2, *flags]
    for attempt, (point, count) in enumerate(kills):
        killed = crash(tmp_path, signal.SIGKILL, point, count, command + ["--resume"] * bool(attempt))
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        assert out.exists() == (point == "written")
    before = contents(tmp_path)
    cli(*command).refused("--resume")
    cli(*command, "--overwrite").refused("--resume")
    cli(*command, "--resume", "--seed", 1).refused("--seed was 0 and is 1")
    assert contents(tmp_path) == before
    assert source.draws == []

    assert cli(*command, "--resume").status == 0
    draws = (tmp_path / "draws").read_text().split() + source.draws
    assert assert_covered(cli, out, draws, 1 if flags is PAPER else 2) == lost
    assert [entry["epsilon"] for entry in json.loads(ledger.read_text())["releases"]] == [2]
    cli(*command, "--resume").refused("no unfinished run")


# A course draws twice for the size, 2 × 15 times for replay, about 2 × 4 for DP-SGD and 2 × 8 for DP-MERF.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "kills"),
    [
        ("generate --method merf --samples 8", [5]),
        ("distill --prior generator --spc 1 --steps 4", [18]),
        ("continual --tasks 2 --spc 1 --steps 3 --eval-arch mlp --baselines dpsgd,merf", [22, 14, 12]),
    ],
)
def test_kill_9_then_resume_the_other_methods(cli, brief, four, tmp_path, source, monkeypatch, command, kills):
    (name, *flags), out, journals = command.split(), tmp_path / "release", []
    command = [name, four, "--eps", 2, "--out", out, *flags, *["--test", four] * (name == "continual")]
    for attempt, count in enumerate(kills):
        killed = crash(tmp_path, signal.SIGKILL, "draw", count, command + ["--resume"] * bool(attempt))
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    other = ["generate", "--method", "merf"] if name == "distill" else ["distill"]
    cli(*other, four, "--eps", 2, "--out", out, "--resume").refused(f"command was {name!r}")

    discard = RunFolder._discard
    monkeypatch.setattr(RunFolder, "_discard", lambda *a: (journals.append(Journal.read(a[0]._journal)), discard(*a)))
    assert cli(*command, "--resume").status == 0
    assert cli("verify", out, "--json").json["epsilon"] == pytest.approx(2)
    [journal], draws = journals, (tmp_path / "draws").read_text().split() + source.draws
    two_sums = [phase for phase in journal if phase.endswith("start") or phase == "steps"]
    paid = sum(journal.charged(phase) * (2 if phase in two_sums else 1) for phase in journal)
    assert paid - len(kills) <= len(draws) <= paid


@pytest.mark.slow
@pytest.mark.parametrize(("point", "count"), [("draw", 19), ("sealed", 1)])
def test_ctrl_c_leaves_no_half_written_release(cli, data, tmp_path, release, point, count):
    out = shutil.copytree(release, tmp_path / "release")
    command = ["distill", data, "--eps", 2, "--out", out, "--overwrite", *SMALL]
    stopped = crash(tmp_path, signal.SIGINT, point, count, command)
    assert stopped.returncode == 130
    assert "Traceback" not in stopped.stderr
    assert "--resume" in stopped.stderr
    assert contents(out) == contents(release)
    assert not list(tmp_path.rglob("*.partial"))
    assert cli(*command, "--resume", "--json").json["epsilon"] == privateset.load(out).epsilon == 2


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_never_leaves_a_draw_uncovered(cli, data, tmp_path, source, monkeypatch):
    sync, statuses = os.fsync, set()
    for allowed in [*range(0, 16, 2), 17, 38, 59, 71, 74, 77, 80]:
        out, left = tmp_path / f"release{allowed}", iter(range(allowed))

        def filling(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        source.draws.clear()
        command = ["distill", data, "--eps", 2, "--out", out, "--records", 600, "--batch-size", 60, *SMALL]
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling)
            stopped = cli(*command)
        statuses.add(stopped.status)
        if stopped.status:
            assert "No space left" in stopped.err
            assert stopped.status == 3 or not source.draws
            unfinished = out.with_name(f"{out.name}.unfinished").exists()
            assert ("--resume" in stopped.err) == unfinished
            assert cli(*command, *["--resume"] * unfinished).status == 0
        assert_covered(cli, out, source.draws, 2)
    assert statuses == {0, 2, 3}


def test_too_little_room_is_found_before_anything_is_spent(cli, data, tmp_path, source):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        stopped = cli("distill", data, "--eps", 2, "--out", tmp_path / "out", "--ledger", tmp_path / "ledger.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    stopped.refused("Free some space")
    assert list(tmp_path.iterdir()) == []
    assert source.draws == []


@pytest.mark.parametrize(("checkpoint", "prior"), [(4, "pixels"), (10, "pixels"), (13, "pixels"), (13, "generator")])
def test_without_noise_a_resumed_run_equals_an_unbroken_one(data, brief, tmp_path, monkeypatch, checkpoint, prior):
    options = {
        "eps": float("inf"),
        "prior": prior,
        "spc": 20,
        "channels": 3,
        "steps": 6,
        "batch_size": 600,
        "records": 600,
    }
    unbroken = privateset.distill(data, **options)
    stop_at_checkpoint(monkeypatch, checkpoint)
    with pytest.raises(KeyboardInterrupt):
        privateset.distill(data, out=tmp_path / "out", **options)
    assert torch.equal(privateset.distill(data, out=tmp_path / "out", resume=True, **options).x, unbroken.x)


@pytest.fixture
def stopped(data, tmp_path):
    """A run of format 1 that was stopped after its fourth step of ten, and the command that resumes it."""
    folder = shutil.copytree(FIXTURES / "stopped-1.unfinished", tmp_path / "out.unfinished")
    return folder, ["distill", data, "--eps", 2, "--spc", 2, "--steps", 10, "--out", tmp_path / "out", "--resume"]


def test_a_checkpoint_of_format_1_resumes_with_its_plan(cli, stopped, source, tmp_path):
    folder, command = stopped
    planned, saved = (
        json.loads((folder / "journal.json").read_text())["stages"],
        dict(np.load(folder / "checkpoint.npz")),
    )
    assert cli(*command).status == 0
    assert json.loads((tmp_path / "out" / "privacy.json").read_text())["stages"] == planned
    assert source.draws == ["gaussian"] * 12
    assert 0 < np.abs(privateset.load(tmp_path / "out").x.numpy() - saved["prior/values"]).max() < 0.15


def test_a_run_stopped_while_clearing_up_keeps_its_release(cli, stopped, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "_discard", lambda *_: (stopped[0] / "checkpoint.npz").unlink())
        assert cli(*stopped[1]).status == 0
    before = contents(tmp_path / "out")
    assert cli(*stopped[1]).status == 0
    assert contents(tmp_path / "out") == before
    assert not stopped[0].exists()


def test_a_second_run_cannot_join_one_that_is_going(cli, stopped):
    with FileLock(stopped[0] / "lock"):
        cli(*stopped[1]).refused("Another run")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("checkpoint.npz", lambda content: content[:100], "checkpoint.npz is damaged"),
        ("journal.json", lambda content: content[:100], "journal.json is damaged"),
        ("journal.json", lambda content: content.replace(b'"charged": 4', b'"charged": -4'), "do not fit"),
        ("journal.json", lambda content: content.replace(b'"format": 1', b'"format": 4'), "newer"),
        ("journal.json", None, "lost its journal"),
    ],
)
def test_a_damaged_run_is_refused_and_kept(cli, stopped, source, name, change, words):
    folder, command = stopped
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    cli(*command).refused(words)
    assert (folder / "checkpoint.npz").exists()
    assert source.draws == []


def test_deleting_the_checkpoint_refunds_nothing(cli, stopped, source):
    (stopped[0] / "checkpoint.npz").unlink()
    assert cli(*stopped[1]).status == 0
    assert source.draws == ["gaussian"] * 12


def without(name):
    def change(content):
        np.savez(buffer := io.BytesIO(), **{k: v for k, v in np.load(io.BytesIO(content)).items() if k != name})
        return buffer.getvalue()

    return change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("checkpoint.npz", lambda content: content.replace(b"{'descr'", b"{'dEscr(", 1)),
        ("checkpoint.npz", without("prior/values")),
        ("checkpoint.npz", without("optimiser/0/exp_avg")),
        *(
            ("journal.json", lambda content, key=key: content.replace(b'"%s":' % key, b'"%sx":' % key))
            for key in (b"recipe", b"size", b"units", b"bound", b"charged", b"settings", b"steps")
        ),
        ("journal.json", lambda content: content.replace(b'"bound": 0.5', b'"bound": "0.5"')),
    ],
)
def test_a_run_with_a_part_missing_or_misspelt_spends_no_more(cli, stopped, source, name, change):
    folder, command = stopped
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    cli(*command).refused("damaged", "elete")
    assert source.draws == []


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        (("facts", "size", "noise"), None, "histogram"),
        (("facts", "size", "by_class"), [200.0, 200.0], "histogram"),
        (("facts", "recipe", "spc"), 10**9, "--spc 2"),
        (("facts", "recipe", "steps"), 11, "--steps 10"),
        (("facts", "recipe", "start_rounds"), 10**9, "start_rounds"),
        (("facts", "recipe", "augmented"), 10**7, "augmented"),
        (("facts", "recipe", "jitter"), 10**7, "jitter"),
        (("stages", 1, "branches", 0, 1, "count"), 10**9, "cost more"),
        (("stages", 1, "branches", 0, 1, "noise_multiplier"), 1, "cost more"),
        (("stages", 1, "branches", 0, 1, "noise_multiplier"), 0, "cost more"),
        (("stages", 1, "epsilon"), None, "more than its budget"),
    ],
)
def test_a_journal_that_asks_for_more_work_or_less_noise_is_refused_at_once(cli, stopped, source, place, value, words):
    folder, command = stopped
    journal = json.loads((folder / "journal.json").read_text())
    reduce(getitem, place[:-1], journal)[place[-1]] = value
    (folder / "journal.json").write_text(json.dumps(journal))
    cli(*command).refused("damaged", words)
    assert source.draws == []


def test_a_second_start_is_told_that_the_first_is_going(cli, stopped):
    with FileLock(stopped[0] / "lock"):
        cli(*stopped[1][:-1]).refused("Another run is writing")


def test_a_run_resumes_where_its_folder_and_ledger_were_moved_to(cli, data, tmp_path, monkeypatch):
    def command(home, ledger="ledger.json"):
        return (
            "distill",
            data,
            "--eps",
            2,
            *SMALL,
            "--out",
            tmp_path / home / "out",
            "--ledger",
            tmp_path / home / ledger,
        )

    stop_at_checkpoint(monkeypatch, 3)
    assert cli(*command("old")).status == 130
    (tmp_path / "old").rename(tmp_path / "new")
    cli(*command("new", "another.json"), "--resume").refused("--ledger was")
    assert cli(*command("new"), "--resume").status == 0
    assert len(json.loads((tmp_path / "new" / "ledger.json").read_text())["releases"]) == 1


def test_what_a_finished_run_left_is_explained_or_cleared(cli, stopped, tmp_path, monkeypatch, source):
    folder, command = stopped
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "_discard", lambda *_: None)
        assert cli(*command).status == 0
    source.draws.clear()
    cli(*command[:-1]).refused("as it wrote its release", "spends nothing more")
    assert "--resume finishes and clears it" in cli("verify", tmp_path / "out").err
    assert cli(*command).status == 0
    assert not folder.exists()
    assert source.draws == []
    folder.mkdir()
    cli(*command[:-1]).refused("already exists")
    assert not folder.exists()
