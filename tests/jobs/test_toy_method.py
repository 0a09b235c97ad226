"""The method in docs/development.md is one file and one line in a table. All else here comes from the job."""

import json
import math
import re
import sys
from types import ModuleType

import numpy as np
import pytest
import torch

import privateset
from privateset.attacks import one_run
from privateset.system import method_options
from tests.support.data import ROOT, SeededSource, contents, stripes
from tests.support.every_method import PrivacyTests
from tests.support.stopping import stop_at_checkpoint

PAGE = (ROOT / "docs" / "development.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    section = PAGE[PAGE.index("## A new method") :]
    module = ModuleType("privateset.methods.means")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], vars(module))
    line = re.search(r'`"means": (.*?)`', section)[1]
    monkeypatch.setitem(method_options.GENERATORS, "means", eval(line, vars(method_options)))


@pytest.fixture
def generate(cli, data, tmp_path):
    return lambda eps, *flags, out="out": cli(
        "generate", data, "--method", "means", "--eps", eps, "--out", tmp_path / out, *flags
    )


def test_without_noise_it_gives_the_class_means():
    x, y = stripes(60)
    coreset = privateset.generate((x, y), math.inf, method="means")
    np.testing.assert_allclose(coreset.x[:, 0], [x[y == label].mean(0) / 255 for label in range(3)], atol=1e-3)


def test_it_is_rehearsed_and_planned_and_its_statement_verifies(cli, generate, data, tmp_path):
    eps = 4.3772 / 0.97  # The size takes 3%, and one query at σ = 1 costs ε = 4.3772.
    done, out = generate(eps, "--samples", 6, "--json"), tmp_path / "out"
    assert done.json["samples"] == 6
    assert all(words in done.err for words in ("Estimated time", "4 steps on batches of", "Averaging"))
    [[event]] = json.loads((out / "privacy.json").read_text())["stages"][-1]["branches"]
    assert event["count"] == 4
    assert event["noise_multiplier"] == pytest.approx(2, rel=2e-3)
    assert cli("verify", out, "--json").json["epsilon"] == pytest.approx(eps)
    assert privateset.load(out).recipe["method"] == "means"
    names = sorted(path.name for path in out.iterdir())
    assert names == ["README.md", "coreset.npz", "preview.png", "privacy.json", "recipe.json", "samples"]


def test_the_ledger_adds_it_up_and_refuses_one_too_many(generate, tmp_path, source):
    flags = ["--ledger", tmp_path / "ledger.json", "--total-eps", 4]
    assert [generate(eps, *flags, out=f"at {eps}").status for eps in (1, 2)] == [0, 0]
    assert [entry["epsilon"] for entry in json.loads(flags[1].read_text())["releases"]] == [1, 2]
    before, drawn = contents(tmp_path), len(source.draws)
    generate(2, *flags).refused("cannot pay")
    assert contents(tmp_path) == before
    assert len(source.draws) == drawn


def test_a_stopped_run_keeps_its_answers_and_asks_only_for_the_rest(cli, generate, tmp_path, source, monkeypatch):
    ledger = ["--ledger", tmp_path / "ledger.json", "--total-eps", 2]
    stop_at_checkpoint(monkeypatch, 3)
    assert generate(2, *ledger).status == 130
    assert source.draws.count("gaussian") == 3
    generate(2, *ledger).refused("--resume")
    generate(2, *ledger, "--resume", "--samples", 9).refused("--samples was")
    assert generate(2, *ledger, "--resume").status == 0
    assert source.draws.count("gaussian") == 4
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] == pytest.approx(2)
    assert len(json.loads(ledger[1].read_text())["releases"]) == 1

    source.__init__()  # The same noise again.
    assert generate(2, out="unbroken").status == 0
    assert torch.equal(privateset.load(tmp_path / "out").x, privateset.load(tmp_path / "unbroken").x)


def test_the_audit_runs_it_and_sees_through_its_control(monkeypatch):
    monkeypatch.setattr(one_run, "Source", SeededSource)
    finding = one_run.audit("means", math.inf, count=100)
    assert finding.answers == 2 + 4  # Two for the size, and one for each round.
    assert finding.epsilon_lower_bound > 2


class TestPrivacy(PrivacyTests):
    @pytest.fixture
    def method(self):
        return "generate --method means"
