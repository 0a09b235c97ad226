"""The command line as a whole: refusals, what it imports, its public names and its wheel."""

import json
import os
import re
import runpy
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
    inspection = cli("inspect", data, *flags).json
    plan = inspection["plan"]
    assert inspection["records"] == 600
    assert inspection["units"] == 150
    assert inspection["classes"] == dict.fromkeys("012", 200)
    assert plan["sample_rate"] == 0.2
    assert plan["seconds"] > 0
    assert list(tmp_path.iterdir()) == []
    assert cli("distill", data, "--out", "out", *flags).json["samples"] == plan["samples"] == 6
    event = json.loads((tmp_path / "out" / "privacy.json").read_text())["stages"][-1]["branches"][0][-1]
    assert event["noise_multiplier"] == pytest.approx(plan["noise_multiplier"], rel=0.01)


def test_too_little_signal_and_a_large_delta_are_called_out_before_spending(cli, data, tmp_path, monkeypatch):
    flags = ["--eps", 0.1, "--delta", 0.01, *SMALL]
    assert "too little signal" in cli("inspect", data, *flags).out
    assert "Warning" not in cli("inspect", data, "--eps", 10, *SMALL).out

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(private_data.PrivateData, "plan", interrupt)
    command = ["distill", data, *flags, "--records", 600, "--out", tmp_path / "out"]
    cli(*command).refused("Use --delta 0.0001")  # A mere warning would leave a guarantee that says little.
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


def test_the_public_names():
    assert dir(privateset) == [
        "Coreset",
        "Course",
        "InputError",
        "Model",
        "Score",
        "StoppedError",
        "__version__",
        "audit",
        "budget",
        "cache",
        "combine",
        "continual",
        "count",
        "distill",
        "evaluate",
        "expand",
        "export",
        "generate",
        "histogram",
        "inspect",
        "ledger",
        "load",
        "load_model",
        "predict",
        "publish",
        "report",
        "split",
        "synthesise",
        "verify",
    ]
    assert all(getattr(privateset, name) for name in privateset.__all__)


@pytest.mark.slow
def test_the_mnist_experiment_runs_on_the_real_digits(tmp_path, monkeypatch, capsys):
    script = str(ROOT / "experiments" / "mnist.py")
    monkeypatch.chdir(tmp_path)
    flags = "--eps 10 --steps 15 --batch-size 1000 --eval-arch mlp --json"
    monkeypatch.setattr(sys, "argv", [script, *flags.split()])
    with pytest.raises(SystemExit) as exited:
        runpy.run_path(script, run_name="__main__")
    assert exited.value.code == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["out"].startswith("runs/")
    assert len(privateset.load(tmp_path / printed["out"])) == 100
    assert printed["results"][0]["accuracy"] > 70


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the unpacked wheel, which is built from a copy of the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    python("-c", f"from setuptools import build_meta; build_meta.build_wheel({str(folder)!r})", cwd=source)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


IMPORT_THEN_RUN = """
import importlib, json, pathlib, sys
from privateset import *
import privateset.cli.main as cli

site = pathlib.Path(sys.path[1])
assert cli.__file__.startswith(str(site))
for path in site.glob("privateset/jobs/**/[a-z]*.py"):
    importlib.import_module(".".join(path.relative_to(site).with_suffix("").parts))
pathlib.Path("imported.json").write_text(json.dumps(list(sys.modules)))
sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def run_from_wheel(site, tmp_path_factory):
    """The folder in which a new interpreter imported every job of the wheel, listed its modules, and then distilled.

    Importing torch takes seconds, so two tests share that interpreter. An MLP needs no compiled kernels, which would
    be compiled again for this copy of the package.
    """
    folder = tmp_path_factory.mktemp("outside")
    x, y = stripes(90)
    np.savez(folder / "own.npz", x=x, y=y)
    arguments = ["distill", "own.npz", "--eps", 5, "--out", "out", "--arch", "mlp", *SMALL]
    python("-c", IMPORT_THEN_RUN, *arguments, cwd=folder, env={"PYTHONPATH": str(site)})
    return folder


@pytest.mark.slow
def test_the_wheel_holds_the_package_alone_and_works_outside_the_checkout(site, run_from_wheel):
    def sources(top):
        return {path.relative_to(top) for path in top.glob("privateset/**/*.py")}

    assert {path.name.split("-")[0] for path in site.iterdir()} == {"privateset"}
    assert sources(site) == sources(ROOT)
    assert len(privateset.load(run_from_wheel / "out")) == 6


@pytest.mark.slow
def test_the_jobs_do_not_import_numba(run_from_wheel):
    modules = set(json.loads((run_from_wheel / "imported.json").read_text()))
    assert "privateset.jobs.distill" in modules
    assert modules & {"torch", "numba", "llvmlite"} == {"torch"}
