import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import privateset
from privateset.privacy import private_data
from privateset.system import devices
from tests.support.data import ROOT, SMALL, stripes


def python(*arguments, **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--eps"),
        *((f"--eps {value}", "--eps") for value in ("0", "-1", "-1e-3", "-inf", "nan", "0.009", "ten")),
        *((f"--eps 1 --delta {value}", "--delta") for value in ("0", "1", "-0.1", "nan", "1e-11")),
        *((f"--eps 1 {flag} 0", flag) for flag in ("--spc", "--steps", "--batch-size", "--records", "--size")),
        ("--eps 1 --spc 5000", "--spc 3333 or less"),
        ("--eps 1 --label-column a --label-column b", "only once"),
        ("--eps 1 --seed -1", "--seed"),
        ("--eps 1 --device tpu", "--device"),
        ("--eps 1 --device cuda:99", "--device cpu"),
        ("--eps 1 --preset slow", "--preset"),
        ("--eps 1 --distance cosine", "--preset paper"),
        ("--eps 1 --arch transformer", "--arch"),
        ("--eps 1 --arch missing.py", "missing.py"),
        ("--eps 1 --range 1,0", "--range"),
        ("--eps 1 --classes a", "--classes"),
        ("--eps 1 --classes a,A", "twice"),
        ("--eps 1 --unit nobody", "nobody"),
        ("--eps 1 --total-eps 3", "--ledger"),
        ("--eps 1 --ledger ledger.json --total-eps nan", "--total-eps"),
        ("--eps 1 --ledger ledger.json --total-eps 0.5", "cannot pay"),
        ("--eps 1 --ledger out/ledger.json", "inside the release"),
        ("--eps 1 --resume", "no unfinished run"),
        ("--eps 1 --out .", "already exists"),
        ("--eps 1 --out /dev/null/out", "Cannot write"),
    ],
)
def test_bad_input_exits_2_with_nothing_spent_or_written(cli, data, tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(private_data.PrivateData, "release", lambda *_: pytest.fail("a query was made"))
    cli("distill", data, "--out", "out", *flags.split()).refused(named)
    assert list(tmp_path.iterdir()) == []


def test_cuda_is_refused_without_a_gpu_and_chosen_with_one(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cli("distill", data, "--eps", 1, "--out", tmp_path / "out", "--device", "cuda").refused("--device cpu")
    for name, value in [("is_available", True), ("device_count", 1), ("current_device", 0)]:
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "ones", Mock(side_effect=RuntimeError("CUDA error: no kernel image is available")))
        cli("distill", data, "--eps", 1, "--out", tmp_path / "out").refused("no kernel image", "--device cpu")
    monkeypatch.setattr(devices, "_check_runs", lambda _: None)
    assert devices.choose_device("auto") == torch.device("cuda:0")


def test_missing_and_unknown_inputs_are_named(cli, tmp_path):
    (tmp_path / "scans.zip").touch()
    (tmp_path / "empty.npz").touch()
    for name in ("nothing", "scans.zip", "empty.npz"):
        cli("distill", tmp_path / name, "--eps", 1, "--out", tmp_path / "out").refused(name)
    cli("verify", tmp_path).refused("not a release")
    cli().refused("--help")


def test_inspect_shows_the_plan_that_distill_follows_and_spends_nothing(cli, data, tmp_path, monkeypatch):
    flags = ["--eps", 4, "--records", 150, "--unit", "bed", "--batch-size", 30, *SMALL, "--json"]
    monkeypatch.chdir(tmp_path)
    found = cli("inspect", data, *flags).json
    assert (found["records"], found["units"], found["classes"]) == (600, 150, dict.fromkeys("012", 200))
    assert (found["plan"]["sample_rate"], list(tmp_path.iterdir())) == (0.2, [])
    assert found["plan"]["seconds"] > 0
    assert cli("distill", data, "--out", "out", *flags).json["samples"] == found["plan"]["samples"] == 6
    event = json.loads((tmp_path / "out" / "privacy.json").read_text())["stages"][-1]["branches"][0][-1]
    assert event["noise_multiplier"] == pytest.approx(found["plan"]["noise_multiplier"], rel=0.01)


def test_too_little_signal_and_a_large_delta_are_called_out_before_spending(cli, data, tmp_path, monkeypatch):
    flags = ["--eps", 0.1, "--delta", 0.01, *SMALL]
    assert "too little signal" in cli("inspect", data, *flags).out
    assert "Warning" not in cli("inspect", data, "--eps", 10, *SMALL).out

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(private_data.PrivateData, "plan", interrupt)
    command = ["distill", data, *flags, "--records", 600, "--out", tmp_path / "out"]
    cli(*command).refused("Use --delta 0.0001")  # A warning let the run go on, with a guarantee that said little.
    warned = cli(*command, "--delta", 0.0001).err
    assert all(words in warned for words in ("too little signal", "What would help"))


@pytest.mark.parametrize(
    ("command", "work"),
    [
        ("distill --preset paper --arch mlp", "100,000 steps"),
        ("distill --steps 1000000", "1,000,000 steps"),
        ("generate --method merf --samples 6", "the generator"),
        ("publish --epochs 900", "900 epochs"),
    ],
)
def test_a_run_gives_its_time_before_it_reserves_anything(cli, data, tmp_path, monkeypatch, command, work):
    monkeypatch.setattr("privateset.jobs.run.Run._reserve", Mock(side_effect=KeyboardInterrupt))
    stopped = cli(*command.split(), data, "--eps", 1, "--out", tmp_path / "out", "--ledger", tmp_path / "l.json")
    assert re.search(f"Estimated time: about .* for {work}", stopped.err)
    assert list(tmp_path.iterdir()) == []


def importing(*arguments):
    """What a new interpreter prints, and the packages that it imports."""
    done = python("-X", "importtime", *arguments, env={"PYTHONIOENCODING": "ascii"})
    return done.stdout, set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("command", "shown"),
    [("--help", "distill"), ("generate --help", "--rounds"), ("budget --sigma 1 --sample-rate 1 --steps 1", "4.3772")],
)
def test_help_and_budget_do_not_import_torch(command, shown):
    printed, packages = importing("-m", "privateset", *command.split())
    assert shown in printed
    assert packages & {"privateset", "torch"} == {"privateset"}


@pytest.mark.slow
def test_the_jobs_do_not_import_numba():
    jobs = (path.relative_to(ROOT).with_suffix("").parts for path in ROOT.glob("privateset/jobs/**/[a-z]*.py"))
    _, packages = importing("-c", f"from privateset import *; import {', '.join(map('.'.join, jobs))}")
    assert packages & {"torch", "numba", "llvmlite"} == {"torch"}


def test_the_public_names():
    assert dir(privateset) == [
        "Coreset",
        "Course",
        "InputError",
        "Model",
        "Score",
        "StoppedError",
        "__version__",
        "combine",
        "continual",
        "count",
        "distill",
        "evaluate",
        "export",
        "generate",
        "histogram",
        "inspect",
        "load",
        "load_model",
        "publish",
        "report",
        "synthesise",
        "verify",
    ]
    assert all(getattr(privateset, name) for name in privateset.__all__)


@pytest.mark.slow
def test_the_mnist_experiment_runs_on_the_real_digits(tmp_path):
    script = ROOT / "experiments" / "mnist.py"
    found = json.loads(python(script, "--eps", 10, "--steps", 15, "--eval-arch", "mlp", "--json", cwd=tmp_path).stdout)
    assert found["out"].startswith("runs/")
    assert len(privateset.load(tmp_path / found["out"])) == 100
    assert found["results"][0]["accuracy"] > 70


@pytest.mark.slow
def test_the_wheel_holds_the_package_alone_and_works_outside_the_checkout(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    python("-c", f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"privateset"}
    packed, kept = (
        {path.relative_to(top) for path in top.glob("privateset/**/*.py")} for top in (tmp_path / "site", ROOT)
    )
    assert packed == kept
    x, y = stripes(90)
    np.savez(tmp_path / "own.npz", x=x, y=y)
    script = "import sys, privateset.cli.main as cli; assert cli.__file__.startswith(sys.path[1]); sys.exit(cli.main())"
    arguments = ["distill", "own.npz", "--eps", 5, "--out", "out", *SMALL]
    python("-c", script, *arguments, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert len(privateset.load(tmp_path / "out")) == 6
