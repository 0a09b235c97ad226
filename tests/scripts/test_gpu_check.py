"""`scripts/gpu-check`, run small on the CPU."""

import json
import os
import subprocess
import sys
import time

import pytest
from gpu_check import guarantee
from gpu_check.__main__ import CHECKS, outcome_of
from gpu_check.inputs import Inputs

from tests.support.data import ROOT

from harness.faults import planted

pytestmark = pytest.mark.slow


def test_every_check_passes_with_no_network(tmp_path):
    command = [ROOT / "scripts" / "gpu-check", "--device", "cpu", "--out", tmp_path / "found.json"]
    environment = os.environ | {"PYTHON": sys.executable, "HF_HOME": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stdout
    found = json.loads((tmp_path / "found.json").read_text())
    assert list(found) == ["machine", "models", *CHECKS]
    assert all(0.1 < found[name]["largest_move"] <= 1 for name in guarantee.JOBS)


@pytest.mark.parametrize(("fault", "words"), [("no clipping", "its bound"), ("a quarter of the noise", "stated size")])
def test_a_planted_fault_is_found(tmp_path, fault, words):
    with planted(fault):
        assert words in " ".join(guarantee.check("paper", Inputs(tmp_path, "cpu"))["faults"])


@pytest.mark.parametrize(
    ("check", "words"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: os._exit(1), "died"), (lambda _: time.sleep(99), "took over")],
)
def test_a_check_that_fails_dies_or_hangs_is_reported(tmp_path, check, words):
    assert words in outcome_of(check, Inputs(tmp_path, "cpu"), 1)["faults"][0]
