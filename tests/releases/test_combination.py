"""Joining releases, and the statement that covers them all."""

import json
import math
from dataclasses import replace

import pytest
import torch

import privateset
from privateset.privacy.stages import Event, Stage
from tests.support.data import FIXTURES, contents, stripes


def distilled(names, eps=2.0, shape=(8, 8), **options):
    x, y = stripes(120, classes=len(names), shape=shape)
    labels = [names[label] for label in y]
    return privateset.distill((x, labels), eps, spc=1, steps=2, arch="mlp", progress=False, **options)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """These two are subsampled. The other tests' releases take every record in each step, which is quicker to plan."""
    folder = tmp_path_factory.mktemp("parts")
    distilled(["dog", "10"], batch_size=20, out=folder / "early")
    distilled(["9", "Dog", "eel"], eps=1.0, delta=1e-6, batch_size=20, out=folder / "late")
    return folder / "early", folder / "late"


def test_classes_are_matched_by_name_and_the_budgets_add_up(cli, parts, tmp_path):
    run = cli("combine", *parts, "--out", tmp_path / "both", "--json")
    assert "--disjoint" in run.err
    verified = cli("verify", tmp_path / "both", "--json").json
    assert verified["epsilon"] == pytest.approx(3)
    assert verified["delta"] == pytest.approx(1.1e-5)
    both, early, late = map(privateset.load, (tmp_path / "both", *parts))
    assert both.epsilon == 3
    assert both.delta == 1.1e-5
    assert both.classes == ["9", "10", "dog", "eel"]
    assert both.y.tolist() == [0, 1, 2, 2, 3]
    assert torch.equal(both.x, torch.stack([late.x[0], early.x[0], early.x[1], late.x[1], late.x[2]]))


def test_releases_declared_disjoint_cost_the_largest_budget_and_say_what_that_rests_on(cli, parts, tmp_path):
    combined = cli("combine", *parts, "--disjoint", "--out", tmp_path / "both", "--json").json
    assert combined["epsilon"] == 2
    assert combined["delta"] == 1e-5
    assert "no record went into two" in combined["guarantee"]
    assert cli("verify", tmp_path / "both").status == 0
    stages = [json.loads((path / "privacy.json").read_text())["stages"] for path in (tmp_path / "both", *parts)]
    assert [stage["branches"] for stage in stages[0]] == [
        a["branches"] + b["branches"] for a, b in zip(stages[1], stages[2], strict=True)
    ]
    again = privateset.combine([tmp_path / "both", distilled(["a", "b"])])
    assert again.epsilon == 4
    assert again.statement.faults() == []
    assert "no record went into two" in again.guarantee


def test_stages_of_unequal_shares_each_take_the_larger():
    both = privateset.combine([distilled(["a", "b"]), distilled(["c", "d"], records=120)], disjoint=True)
    assert both.epsilon == pytest.approx(2 * (0.03 + 0.98))
    assert both.statement.faults() == []


@pytest.mark.parametrize("disjoint", [False, True])
def test_one_release_without_privacy_takes_the_guarantee_away(disjoint, tmp_path):
    both = privateset.combine([distilled(["a", "b"]), distilled(["c", "d"], eps=math.inf)], disjoint=disjoint)
    both.save(tmp_path / "both")
    assert privateset.load(tmp_path / "both").guarantee.startswith("NOT PRIVATE")


@pytest.mark.slow
def test_a_task_added_later_is_learnt_with_the_earlier_ones():
    x, y = stripes(2000, classes=4)
    test = stripes(200, 1, classes=4)
    early = x[y < 2], y[y < 2]
    late = x[y >= 2], y[y >= 2]
    added = privateset.continual(late, late, 8, tasks=1, spc=2, steps=3, eval_arch="mlp").coreset
    tasks = [privateset.distill(early, 8, spc=2, steps=3), added]
    [score] = privateset.evaluate(privateset.combine(tasks, disjoint=True), test, arch="mlp", augment="none")
    assert min(score.per_class.values()) > 90


def test_a_release_of_format_1_can_be_combined():
    old = privateset.load(FIXTURES / "release-1")
    new = distilled(["x", "y"], shape=tuple(old.x.shape[2:]))
    assert privateset.combine([old, new]).epsilon == old.epsilon + 2


def test_releases_that_do_not_fit_together_are_refused(cli, parts, tmp_path):
    early, _ = parts
    unit_ids = [index // 2 for index in range(120)]
    of_people = distilled(["a", "b"], unit=unit_ids)
    forged = distilled(["a", "b"])
    stage = Stage(2, 1e-5, "pld", ((Event("gaussian", 0.5, 1, 1),),))
    forged.statement = replace(forged.statement, stages=(stage,))
    for other, words in [
        (of_people, "same --unit"),
        (distilled(["a", "b"], shape=(8, 16)), "same --size"),
        (distilled(["a", "b"], range=(0, 200)), "same --range"),
        (early, "same release"),
        (forged, "not sound"),
    ]:
        with pytest.raises(privateset.InputError, match=words):
            privateset.combine([early, other])
    before = contents(early)
    cli("combine", early, "--out", tmp_path / "out").refused("two or more")
    cli("combine", early, tmp_path, "--out", tmp_path / "out").refused("not a release")
    cli("combine", *parts, "--out", early, "--overwrite").refused("one of the releases")
    assert contents(early) == before
    assert list(tmp_path.iterdir()) == []
