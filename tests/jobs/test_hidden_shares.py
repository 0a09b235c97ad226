"""`--hide-shares`: nothing in a release gives the classes' shares."""

import json
import typing
from dataclasses import fields, is_dataclass

import numpy as np
import pytest
import torch

import privateset
from privateset.jobs.catalogue import generator_class, preset_class
from privateset.methods.dpsgd.epochs import EpochPlan
from privateset.methods.shares import PER_CLASS_FIELDS
from privateset.methods.text.objectives import CnnPlan, ProbePlan
from privateset.methods.text.teacher.plan import TeacherPlan
from privateset.system.method_options import GENERATORS, PRESETS
from tests.review.test_report import words
from tests.support.data import stripes, table
from tests.support.tickets import HEADER, tickets


def uneven(large):
    """600 images, of which the class `large` has two thirds."""
    x, y = stripes(1200, shape=(8, 8))
    kept = (y == large) | (np.arange(1200) < 300)
    return x[kept], y[kept]


def test_every_field_of_a_plan_that_has_a_value_for_each_class_is_known():
    plans = [preset_class(name).plan_type for name in PRESETS] + [
        generator_class(name).plan_type for name in GENERATORS
    ]
    names = set()
    for plan in filter(is_dataclass, [*plans, EpochPlan, CnnPlan, ProbePlan, TeacherPlan]):
        hints = typing.get_type_hints(plan)
        names |= {field.name for field in fields(plan) if typing.get_origin(hints[field.name]) is tuple}
    assert names - {"multipliers", "levels"} == set(PER_CLASS_FIELDS)


@pytest.mark.parametrize("name", ["fast", "pretrained", "merf", "publish"])
def test_even_and_uneven_data_give_the_same_recipe_statement_and_labels(name, tiny, brief, tmp_path):
    def made(data, out):
        given = {"records": 600, "hide_shares": True, "out": out, "progress": False}
        if name == "merf":
            return privateset.generate(data, 8, method="merf", samples=30, **given)
        if name == "publish":
            return privateset.publish(data, 8, arch="mlp", epochs=1, **given)
        return privateset.distill(
            data, 8, preset=name, spc=1, steps=2, **given, **(tiny if name == "pretrained" else {})
        )

    even = made(stripes(600, shape=(8, 8)), tmp_path / "even")
    skewed = made(uneven(0), tmp_path / "skewed")
    assert (tmp_path / "even" / "recipe.json").read_text() == (tmp_path / "skewed" / "recipe.json").read_text()
    assert even.statement.stages == skewed.statement.stages
    if name != "publish":
        assert len(set(skewed.y.bincount().tolist())) == 1


def test_the_statistics_give_even_shares_and_the_teacher_is_unchanged(tiny, folders, source, tmp_path):
    def shares_from_centre(release):
        """The weights under which the classes' means add up to the centre."""
        sizes = release.statistics["sizes"]
        means = (release.statistics["clusters"] * (sizes / sizes.sum(1, keepdim=True))[..., None]).sum(1).double()
        weights = torch.linalg.solve(means @ means.T + 1e-6 * torch.eye(3), torch.ones(3).double())
        return (weights / weights.sum()).tolist()

    def made(hide):
        source.__init__()
        return privateset.distill(uneven(0), 1000, spc=1, steps=1, hide_shares=hide, progress=False, **tiny)

    shown, hidden = made(False), made(True)
    assert shares_from_centre(shown) == pytest.approx([4 / 6, 1 / 6, 1 / 6], abs=0.05)
    assert shares_from_centre(hidden) == pytest.approx([1 / 3] * 3, abs=1e-3)
    assert hidden.statistics["sizes"].sum(1).tolist() == pytest.approx([1] * 3)
    x, _ = stripes(90, seed=1, shape=(8, 8))
    logits = [privateset.load_model(release, encoder=folders).logits(x[:, None]) for release in (shown, hidden)]
    torch.testing.assert_close(*logits, atol=0.5, rtol=0)

    privateset.report(shown, tmp_path / "shown.html")
    privateset.report(hidden, tmp_path / "hidden.html")
    assert "0 : 66.7% 1 : 16.7%" in words(tmp_path / "shown.html")
    assert "left out of every file" in words(tmp_path / "hidden.html")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keywords", "evolve", "fast"])
def test_a_release_of_text_has_no_shares(cli, tiny_methods, tmp_path, name):
    rows = [row for number, row in enumerate(tickets(1200)) if row[1] == "k1" or number < 300]
    (tmp_path / "a.csv").write_bytes(table([HEADER, *rows]))
    command, *flags = tiny_methods[name]
    assert cli(command, tmp_path / "a.csv", *flags, "--eps", 8, "--hide-shares", "--out", tmp_path / "out").status == 0
    release = privateset.load(tmp_path / "out")
    assert not any(field in json.dumps(release.recipe) for field in PER_CLASS_FIELDS)
    assert len(set(release.y.bincount().tolist())) == 1
    if name == "keywords":
        totals = release.statistics["counts"].sum(1)
        assert totals.tolist() == pytest.approx([float(totals[0])] * 3)


def test_several_labels_are_refused(tiny):
    x, y = stripes(300)
    with pytest.raises(privateset.InputError, match="Leave out --hide-shares"):
        privateset.distill((x, np.eye(3, dtype=int)[y]), 4, labels="a,b,c", hide_shares=True, **tiny)
