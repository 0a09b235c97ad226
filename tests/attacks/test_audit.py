import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from privateset.attacks import one_run
from privateset.attacks.bounds import lower_bound
from privateset.attacks.membership import exposure
from privateset.privacy.limits import most_found
from tests.support.data import SeededSource

from harness.faults import FAULTS, planted


@pytest.fixture
def audit(cli, source, monkeypatch):
    """With repeatable coins and noise, so that no test fails by chance."""
    monkeypatch.setattr(one_run, "Source", lambda: SeededSource(1))
    return lambda method, eps, *flags: cli("audit", "--method", method, "--eps", eps, "--json", *flags)


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [((100, 100, 75, 0), 0.702), ((1000, 100, 75, 1e-4), 0.673), ((1000, 100, 100, 1e-5), 3.465), ((9, 8, 0, 0), 0)],
)
def test_the_lower_bound_has_the_reference_values(outcome, expected):
    assert lower_bound(*outcome) == pytest.approx(expected, abs=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["distill", "publish", "merf", "finetune", "evolve"])
def test_each_method_passes_and_its_control_is_seen_through(audit, method):
    fewer = ["--canaries", 100] * (method in ("finetune", "evolve"))
    found, control = (audit(method, eps, *fewer).json for eps in (1, "inf"))
    assert found["epsilon_claimed"] == 1
    assert found["verdict"] == "passed"
    assert found["epsilon_lower_bound"] < 1
    assert control["epsilon_claimed"] is None
    assert control["verdict"] == "no power"
    assert control["epsilon_lower_bound"] > 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("method", ["distill", "publish"])
def test_a_planted_fault_fails_the_audit(audit, method, fault):
    with planted(fault):
        outcome = audit(method, 1)
    assert outcome.status == 1
    assert "FAILED" in outcome.err
    assert '"verdict": "failed"' in outcome.out


def test_a_claim_beyond_perfect_guesses_is_not_passed(audit):
    found = audit("merf", 8).json
    assert found["verdict"] == "no power"
    assert found["best_possible"] == pytest.approx(5.78, abs=0.005)


@pytest.mark.parametrize(
    "flags",
    ["", "--method merf", "--method merf --eps 1 --members x", "x --members x", "--method merf --eps 1 --preset paper"],
)
def test_flags_that_do_not_go_together_are_refused(cli, flags):
    cli("audit", *flags.split()).refused("--method")


def test_intervals_cover_the_rate_when_members_look_like_the_rest():
    torch.manual_seed(0)
    points = [p for _ in range(40) for p in exposure(torch.rand(5000), torch.rand(1000), 1, 1e-5).points]
    assert sum(not p.interval[0] <= p.false_positive_rate <= p.interval[1] for p in points) <= 0.05 * len(points)
    assert all(p.interval[1] - p.interval[0] < 0.08 for p in points)


def test_the_curve_agrees_with_mann_and_whitney_and_with_counting():
    inside, outside = torch.arange(100.0) + 50, torch.arange(200.0) // 2
    found = exposure(inside, outside, 1, 1e-5)
    assert found.auc == pytest.approx(stats.mannwhitneyu(inside, outside).statistic / 20_000)
    assert [(point.false_positive_rate, point.true_positive_rate) for point in found.points] == [
        (0.01, 0.51),
        (0.1, 0.6),
    ]
    assert found.points[0].bound == pytest.approx(0.01 * math.e + 1e-5)
    # Randomised response meets the bound at its corner.
    assert most_found([1 / 4, 1 / 2], math.log(3), 0).tolist() == pytest.approx([3 / 4, 5 / 6])


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Random images with random labels, which can only be memorised.

    With under 368 non-members, a rate of 1% may well mean no false alarm, and its interval then starts at 0.
    """
    path, random = tmp_path_factory.mktemp("noise") / "noise.npz", np.random.default_rng(0)
    x, y = random.integers(0, 256, (800, 16, 16), np.uint8), np.arange(800) % 10
    np.savez(path, x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    return path


@pytest.mark.slow
@pytest.mark.parametrize("command", ["publish --arch mlp --epochs 40", "distill --spc 20 --steps 1"])
def test_members_are_found_in_the_control_and_not_in_the_release(cli, noise, tmp_path, source, command):
    name, *flags = command.split()
    for out, eps in (("release", 0.5), ("control", "inf")):
        assert cli(name, noise, "--eps", eps, "--out", tmp_path / out, "--records", 200, *flags).status == 0
    sides = ["--members", noise, "--non-members", noise]
    found = cli("audit", tmp_path / "release", *sides, "--control", tmp_path / "control", "--json").json
    assert found["auc"] < 0.6 < 0.7 < found["control"]["auc"]
    assert all(point["interval"][0] <= point["bound"] for point in found["points"])
    assert [point["false_positive_rate"] for point in found["points"]] == [0.01, 0.1]
    for control, point in zip(found["control"]["points"], found["points"], strict=True):
        assert control["interval"][0] > point["bound"]
    assert Image.open(tmp_path / "release.membership.png").width > 500
    cli("audit", tmp_path / "control", *sides, "--control", tmp_path / "release").refused("--eps inf")
