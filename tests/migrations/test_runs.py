"""The facts and checkpoints of stopped runs of earlier versions, against what this version writes."""

import copy
import json
import shutil

import numpy as np
import pytest

from privateset.methods.dpsgd.epochs import EpochPlan
from privateset.methods.matching.plans import FastPlan, ImagePaperPlan
from privateset.methods.merf import MerfPlan
from privateset.methods.plan import restore_plan
from privateset.methods.pretrained.plan import PretrainedPlan
from privateset.methods.text.evolution import EvolutionPlan
from privateset.methods.text.finetune import FinetunePlan
from privateset.methods.text.keywords.plan import KeywordPlan
from privateset.methods.text.objectives import CnnPlan, ProbePlan
from privateset.migrations.runs import upgraded_checkpoint, upgraded_facts
from tests.support.data import FIXTURES

SIZE = {"units": 90.0, "by_class": [20.0, 30.0, 40.0], "noise": 1.0}


def stored_facts(name):
    return json.loads((FIXTURES / f"{name}.unfinished" / "journal.json").read_text())["facts"]


@pytest.mark.parametrize(
    ("name", "key", "plan_type"),
    [("stopped-1", "recipe", FastPlan), ("stopped-2", "recipe", FastPlan), ("publish-1", "timetable", EpochPlan)],
)
def test_a_stored_plan_keeps_its_values_and_is_upgraded_only_once(name, key, plan_type):
    stored = stored_facts(name)
    upgraded = upgraded_facts(copy.deepcopy(stored))
    plan = restore_plan(plan_type, upgraded["recipe"], len(stored["settings"]["classes"])).to_json()
    for field in plan.keys() & stored[key].keys():
        assert plan[field] == stored[key][field]
    assert upgraded_facts(copy.deepcopy(upgraded)) == upgraded


def test_the_first_version_gets_its_command_and_no_setting_that_it_lacked_is_turned_on():
    facts = upgraded_facts(stored_facts("stopped-1"))
    assert facts["settings"]["command"] == "distill"
    for name in ("textures", "trained", "jitter", "blur", "pooled", "whitening", "smoothing", "mlp_weight"):
        assert not facts["recipe"][name]


@pytest.mark.parametrize(
    ("preset", "tokens", "plan_type"), [("paper", 0, ImagePaperPlan), ("fast", 3, ProbePlan), ("paper", 3, CnnPlan)]
)
def test_the_flat_recipe_becomes_the_plan_of_its_own_preset(preset, tokens, plan_type):
    facts = stored_facts("stopped-2")
    facts["recipe"] |= {"preset": preset, "tokens": tokens}
    assert restore_plan(plan_type, upgraded_facts(facts)["recipe"], classes=3).steps == 10


@pytest.mark.parametrize(
    ("settings", "plan"),
    [
        ({"--method": "merf"}, MerfPlan((20, 30, 40))),
        ({"--method": "keywords"}, KeywordPlan({"common words": 0.08, "words": 0.38, "phrases": 0.08}, 0.28, 0, None)),
        ({"--method": "evolve", "--rounds": 2}, EvolutionPlan(2, (20, 30, 40))),
        ({"--method": "finetune", "--epochs": None, "--batch-size": 7}, FinetunePlan(90, None, 7, (20, 30, 40))),
    ],
)
def test_a_generator_that_stored_no_plan_gets_the_one_that_it_had(settings, plan):
    facts = upgraded_facts({"settings": {"command": "generate", **settings}, "size": SIZE})
    assert restore_plan(type(plan), facts["recipe"], classes=3) == plan


def test_the_pretrained_preset_gets_its_steps_of_synthesis():
    recipe = {"clusters": 1, "centre_share": 0.3, "head_share": 0.4, "head_rate": 6.0, "units": 90.0}
    facts = {"settings": {"--preset": "pretrained", "--steps": 17}, "recipe": recipe | {"class_shares": [0.5, 0.5]}}
    plan = restore_plan(PretrainedPlan, upgraded_facts(facts)["recipe"], classes=2)
    assert plan.synthesis_steps == 17
    assert not plan.is_multi_label


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        ({"command": "publish", "--model": "m"}, "mean"),
        ({"command": "distill", "--model": "m", "--pooling": "cls"}, "cls"),
        ({"command": "distill"}, None),
        ({"command": "generate", "--model": "m"}, None),
    ],
)
def test_a_text_encoder_whose_pooling_was_not_stored_took_the_mean(settings, pooling):
    assert upgraded_facts({"settings": settings})["settings"].get("--pooling") == pooling


def test_a_pool_of_texts_without_marks_has_no_fragment():
    pool = {"kept": [[0, "A text."]], "young": [], "voted": True}
    arrays = {"texts": np.frombuffer(json.dumps(pool).encode(), dtype=np.uint8)}
    upgraded = upgraded_checkpoint(arrays, {"settings": {"--method": "evolve"}})
    assert json.loads(upgraded["texts"].tobytes()) == pool | {"cut": []}


def test_a_journal_that_has_lost_its_plan_spends_no_more(cli, data, tmp_path, source):
    path = shutil.copytree(FIXTURES / "stopped-1.unfinished", tmp_path / "out.unfinished") / "journal.json"
    journal = json.loads(path.read_text())
    del journal["facts"]["recipe"]
    path.write_text(json.dumps(journal))
    flags = ["--eps", 2, "--spc", 2, "--steps", 10, "--out", tmp_path / "out", "--resume"]
    cli("distill", data, *flags).refused("damaged", "not the plan")
    assert source.draws == []
