"""Two real processes on torch.distributed, linked over the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import privateset
from privateset.attacks.canaries import invent_encoder
from privateset.cli.main import main
from privateset.datasets.images import workers
from privateset.methods.matching import planning
from privateset.privacy import private_data
from privateset.system import processes
from privateset.system.errors import InputError
from privateset.system.processes import joined
from tests.support.crash import FORKS, started
from tests.support.data import ROOT, SeededSource, picture, stripes, write_files
from tests.support.stopping import assert_covered
from tests.support.tickets import write_tickets

pytestmark = pytest.mark.slow


def environments():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        link = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    return [link | {"WORLD_SIZE": "2", "RANK": str(rank)} for rank in range(2)]


def watched(environment, report, arguments):
    """Run the command line with an injected source, and save what `PrivateData` released."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    source, release, read_image = SeededSource(), private_data.PrivateData.release, workers.read_image
    seen = {"answers": [], "opened": [], "draws": source.draws, "held": None}
    source.partition = SeededSource(1).partition  # It takes a draw for each unit of the shard.
    private_data.Source = lambda: source

    def watch(self, query, phase):
        answers = release(self, query, phase)
        if self.budget.private:
            seen["held"] = len(self._records.y), self._records.units
            seen["answers"] += answers
            seen["records"] = [row.numpy().tobytes() for row in self._records.x]
        return answers

    private_data.PrivateData.release = watch
    workers.read_image = lambda file, *more: (seen["opened"].append(str(file)), read_image(file, *more))[1]
    with report.with_suffix(".log").open("w") as sys.stderr, report.with_suffix(".out").open("w") as sys.stdout:
        try:
            seen["status"] = main([str(word).format(rank=environment.get("RANK")) for word in arguments])
        except SystemExit as stopped:
            seen["status"] = stopped.code
    torch.save(seen, report)
    os._exit(0)


def run_together(target, calls):
    processes = [FORKS.Process(target=target, args=arguments) for arguments in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
        process.kill()


def run(folder, arguments, given):
    """`{rank}` in an argument stands for each process's own."""
    reports = [folder / f"report{len(given)}-{rank}.pt" for rank in range(len(given))]
    run_together(watched, [(*pair, arguments) for pair in zip(given, reports, strict=True)])
    return [torch.load(path) | {k: path.with_suffix(f".{k}").read_text() for k in ("log", "out")} for path in reports]


@pytest.fixture
def scans(tmp_path):
    """Each person has an image of every class, and spells their id in two ways."""
    x, y = stripes(90, shape=(8, 8))
    return write_files(tmp_path / "scans", {f"{y[i]}/{'Pp'[i % 2]}{i // 3}/{i}.png": picture(x[i]) for i in range(90)})


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("distill --spc 2 --steps 3 --unit folder", "scans"),
        ("publish --arch mlp --epochs 2 --schedule time --batching shuffle", "arrays"),
        ("publish --epochs 2 --unit seat --label-column label --label-column mood", "table"),
    ],
)
def test_two_processes_release_what_one_would(scans, data, tiny_encoder, tmp_path, command, kind):
    path = {"scans": scans, "arrays": data, "table": write_tickets(tmp_path / "tickets.csv", 160)}[kind]
    name, *flags = command.split()
    if kind == "table":
        flags += ["--model", tiny_encoder]
    [one], two = (
        run(tmp_path, [name, path, "--eps", 8, "--batch-size", 10**4, "--out", tmp_path / out, "--json", *flags], given)
        for out, given in (("one", [{}]), ("two", environments()))
    )
    assert [found["status"] for found in (one, *two)] == [0, 0, 0], two[0]["log"]
    torch.testing.assert_close(two[0]["answers"], one["answers"], rtol=0, atol=0.02)  # The grid is a thousandth of σ.
    torch.testing.assert_close(two[1]["answers"], two[0]["answers"], rtol=0, atol=0)
    assert two[0]["draws"] == one["draws"]
    assert two[1]["draws"] == []
    assert two[1]["out"] == ""
    assert two[1]["log"] == ""
    assert tuple(np.add(two[0]["held"], two[1]["held"])) == one["held"]
    assert min(two[0]["held"][0], two[1]["held"][0]) > one["held"][0] / 4
    # Shards are taken once the units are known, so each process opens every file, once.
    assert two[0]["opened"] == two[1]["opened"] == one["opened"]
    ledgers = [json.loads((tmp_path / out / "privacy.json").read_text())["stages"] for out in ("one", "two")]
    assert ledgers[0] == ledgers[1]


@pytest.mark.parametrize("preset", ["fast", "pretrained"])
def test_two_processes_that_share_the_samples_make_those_of_one(data, tmp_path, preset):
    flags = ["--eps", "inf", "--preset", preset, "--spc", 3, "--steps", 4, "--batch-size", 10**4]
    if preset == "pretrained":
        flags[-2:] = "--encoder", invent_encoder(tmp_path), "--encoder-size", 16
    for out, given in (("one", [{}]), ("two", environments()), ("start", [{}])):
        steps = ["--steps", 1] * (out == "start")
        assert run(tmp_path, ["distill", data, *flags, *steps, "--out", tmp_path / out], given)[0]["status"] == 0
    one, two, start = (privateset.load(tmp_path / out).x for out in ("one", "two", "start"))
    # The pretrained preset rounds to bytes, and may synthesise in bfloat16.
    near = 0.02 if preset == "fast" else 0.2
    assert ((two - one).flatten(1).norm(dim=1) < near * (one - start).flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize("problem", ["files", "ledger"])
def test_a_refusal_in_one_process_is_one_message_and_spends_nothing(scans, tmp_path, problem):
    broken = {f"0/P0/broken{i}.png": b"\x89PNG\r\n\x1a\n" for i in range(6)} if problem == "files" else {}
    write_files(scans, broken)
    flags = ["--out", tmp_path / "out", "--ledger", tmp_path / "l.json", "--total-eps", 9 if broken else 1]
    first, second = run(tmp_path, ["publish", scans, "--eps", 2, *flags], environments())
    assert first["status"] == 2
    assert second["status"] == 2
    assert first["log"].count("Error: ") == 1
    assert second["log"] == ""
    assert all(words in first["log"] for words in broken or ["cannot pay"])
    assert first["draws"] == []
    assert list(tmp_path.glob("out*")) == []
    assert not (tmp_path / "l.json").exists()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_process_stops_the_other_and_the_run_resumes(cli, data, tmp_path, victim):
    out = tmp_path / "release"
    command = ["distill", data, "--eps", 2, "--out", out, "--spc", 1, "--steps", 20]
    running = [
        started(tmp_path, signal.SIGKILL, "answer", 12 if rank == victim else 0, command, environment)
        for rank, environment in enumerate(environments())
    ]
    ended = [finish() for finish in running]
    assert ended[victim].returncode == -signal.SIGKILL
    assert ended[1 - victim].returncode == 3
    assert not out.exists()
    assert "--resume" in ended[1 - victim].stderr
    assert "Traceback" not in ended[1 - victim].stderr
    leader, _ = run(tmp_path, [*command, "--resume"], environments())
    assert 0 <= assert_covered(cli, out, (tmp_path / "draws").read_text().split() + leader["draws"], 2) <= 1
    # Whichever dies, the other notices as they exchange the samples, before a further step is charged.
    assert len(leader["draws"]) == 2 * (6 + 20 - 10)


def test_other_commands_that_spend_refuse_several_processes(cli, data, tmp_path, monkeypatch):
    for name, value in environments()[0].items():
        monkeypatch.setenv(name, value)
    cli("generate", data, "--method", "merf", "--eps", 1, "--out", tmp_path / "out").refused("without torchrun")
    cli("count", data, "--eps", 1).refused("without torchrun")


def test_torchrun_starts_a_run(data, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", environments()[0]["MASTER_PORT"]]
    command = [
        sys.executable,
        *launch,
        "-m",
        "privateset",
        "publish",
        data,
        "--eps",
        8,
        "--out",
        tmp_path / "out",
        "--json",
    ]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["epsilon"] == 8, done.stderr
    assert privateset.evaluate(tmp_path / "out", data)[0].accuracy > 95


def count_threads_that_end(environment, refuses, report):
    os.environ.update(environment)
    with suppress(InputError, SystemExit), joined("cpu") as team:
        kept = torch.distributed.group.WORLD  # As importing torch.distributed.nn does.
        team.gather(kept.rank())
        threads = list(Path("/proc/self/task").iterdir())
        if refuses:
            raise InputError("Refused.")
    time.sleep(0.2)  # The system lists a thread for a moment after it is joined.
    report.write_text(str(sum(not thread.exists() for thread in threads)))
    os._exit(0)


@pytest.mark.skipif(sys.platform != "linux", reason="The threads are read from /proc.")
@pytest.mark.parametrize("refuses", [False, True])
def test_the_links_threads_end_with_the_run(tmp_path, refuses):
    """If they are left, one now and then aborts the process as Python exits."""
    reports = [tmp_path / f"{rank}.txt" for rank in range(2)]
    run_together(count_threads_that_end, zip(environments(), (refuses, False), reports, strict=True))
    assert min(int(report.read_text()) for report in reports) >= 2  # Gloo gives a group two workers.


def test_a_records_process_follows_from_the_record_and_not_from_the_order(tmp_path):
    x, y = stripes(61, shape=(8, 8))

    def shards(*copies):
        for rank, rows in enumerate(copies):
            np.savez(tmp_path / f"{rank}.npz", x=x[rows], y=y[rows])
        flags = ["--eps", 8, "--spc", 1, "--steps", 1, "--out", tmp_path / "out", "--overwrite"]
        return run(tmp_path, ["distill", tmp_path / "{rank}.npz", *flags], environments())

    fewer, more = (
        [set(found["records"]) for found in shards(rows, rows[::-1])] for rows in (np.arange(1, 61), np.arange(61))
    )
    assert len(fewer[0] | fewer[1]) == 60
    assert fewer[0] & fewer[1] == set()
    assert fewer[0] - more[0] == set()
    assert fewer[1] - more[1] == set()
    first, second = shards(np.arange(61), np.arange(1, 61))
    assert first["status"] == 2
    assert second["status"] == 2
    assert "same records" in first["log"]


def with_its_own_plan(environment, report, arguments):
    """The second process would plan more steps, as one with a GPU does."""
    planning._fast_steps = lambda *_: 2 + 3 * int(environment["RANK"])
    watched(environment, report, arguments)


def test_every_process_follows_the_leaders_plan(data, tmp_path):
    arguments = ["distill", data, "--eps", 8, "--spc", 1, "--arch", "mlp", "--out", tmp_path / "out"]
    reports = [tmp_path / f"{rank}.pt" for rank in range(2)]
    run_together(with_its_own_plan, [(*pair, arguments) for pair in zip(environments(), reports, strict=True)])
    assert [torch.load(path)["status"] for path in reports] == [0, 0]
    assert privateset.load(tmp_path / "out").recipe["settings"]["steps"] == 2


def with_a_gpu_if_first(environment, report):
    os.environ.update(environment)
    processes._takes_own_gpu = lambda _: environment["RANK"] == "0"
    with joined("auto") as team:
        report.write_text(f"{torch.distributed.get_backend(team._group)} {team.gather(team.rank)}")
    os._exit(0)


def test_processes_that_see_different_devices_agree_on_their_backend(tmp_path):
    reports = [tmp_path / str(rank) for rank in range(2)]
    run_together(with_a_gpu_if_first, zip(environments(), reports, strict=True))
    assert [path.read_text() for path in reports] == ["gloo [0, 1]"] * 2
