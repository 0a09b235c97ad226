"""`privateset.audit` in Python, in both its forms."""

import math
import shutil
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

import privateset
from privateset.attacks import one_run
from privateset.attacks.membership import exposure
from privateset.system.command_options import MachineOptions, MethodAuditOptions, ReleaseAuditOptions
from privateset.system.reading_flags import PEOPLE, READING
from tests.support.data import SeededSource


def test_the_audit_of_a_method_returns_what_the_command_prints(cli, monkeypatch):
    """The control has no noise, so with repeatable coins two audits agree."""
    monkeypatch.setattr(one_run, "Source", lambda: SeededSource(1))
    flags = ["--method", "publish", "--eps", "inf", "--canaries", 40, "--delta", 1e-9]
    result = privateset.audit(method="publish", eps=math.inf, canaries=40, delta=1e-9)
    assert result == cli("audit", *flags, "--json").json
    assert result["epsilon_claimed"] is None
    assert result["canaries"] == result["guesses"] == 40
    # With a negligible δ, n perfect guesses rule out every ε at which randomised response has a 5% chance of them.
    chance = 0.05 ** (1 / 40)
    assert result["best_possible"] == pytest.approx(math.log(chance / (1 - chance)), abs=1e-3)
    assert "This is the control" in cli("audit", *flags).out


def test_the_attack_on_a_release_returns_what_the_command_prints(cli, release, data, tmp_path):
    folder = shutil.copytree(release, tmp_path / "release")
    result = privateset.audit(folder, members=data, non_members=data)
    assert result["plot"] == str(tmp_path / "release.membership.png")
    assert result["members"] == 600
    assert result["non_members"] == 90
    # The bound on a test at a false positive rate of 10%, for (8, 1e-5)-differential privacy.
    [point] = result["points"]
    assert point["bound"] == pytest.approx(1 - (0.9 - 1e-5) / math.exp(8))

    printed = cli("audit", folder, "--members", data, "--non-members", data, "--json").json
    assert printed == result | {"plot": str(tmp_path / "release.membership-2.png")}


def test_models_and_arrays_in_memory_are_attacked_without_a_file(tmp_path, monkeypatch, source):
    """Random images with random labels can only be memorised, and only the control may do so."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8)
    y = np.arange(200) % 4
    members = (x[:100], y[:100])
    settings = {"arch": "mlp", "epochs": 60, "records": 100, "learning_rate": 0.01, "progress": False}
    model = privateset.publish(members, 0.5, **settings)
    control = privateset.publish(members, math.inf, **settings)

    result = privateset.audit(model, members=members, non_members=(x[100:], y[100:]), control=control)
    assert result["auc"] < 0.65
    assert result["control"]["auc"] > 0.75
    assert result["control"]["epsilon"] is None
    assert result["plot"] is None
    assert list(tmp_path.iterdir()) == []


def test_scores_that_are_not_finite_are_ranked_too():
    members = torch.tensor([math.inf] * 10)
    non_members = torch.tensor([-math.inf] * 5 + [math.nan] * 5)
    assert exposure(members, non_members, 1, 1e-5).auc == 1


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"method": "merf"},
        {"method": "merf", "eps": 1, "size": 8},
        {"method": "merf", "eps": 1, "members": "unread"},
        {"release": "unread", "members": "unread"},
        {"release": "unread", "members": "unread", "non_members": "unread", "delta": 1e-5},
    ],
)
def test_an_incomplete_form_or_a_mix_of_both_is_refused(keywords):
    with pytest.raises(privateset.InputError, match="Their flags do not mix"):
        privateset.audit(**keywords)


def test_the_keywords_are_exactly_the_options():
    [keywords] = get_args(get_type_hints(privateset.audit)["keywords"])
    options = {*MethodAuditOptions.names(), *ReleaseAuditOptions.names(), *MachineOptions.names()}
    assert set(keywords.__annotations__) == {*options, *READING, *PEOPLE}
    with pytest.raises(TypeError, match="unexpected keyword argument 'count'"):
        privateset.audit(method="merf", eps=1, count=100)
