"""A plan survives the journal, and `finish` needs nothing but the plan and the state."""

import json
from dataclasses import replace

import pytest
import torch

from privateset.jobs import pipeline
from privateset.methods.plan import restore_plan
from privateset.methods.state import State
from tests.support.oracles import FAST, PAPER, PROBE


@pytest.mark.parametrize("plan", [FAST, PAPER, PROBE], ids=["fast", "paper", "probe"])
def test_a_stored_plan_is_restored_whole(plan):
    assert restore_plan(type(plan), json.loads(json.dumps(plan.to_json())), classes=3) == plan


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 1.5},
        {"steps": True},
        {"bound": "0.5"},
        {"bound": -1},
        {"ridge": float("nan")},
        {"ridge": 1e300},
        {"rigde": 1},
        {"spc": 10**9},
        {"steps": 0},
        {"start_share": 2.0},
        {"prior": "x"},
        {"class_weights": [1.0, 1.0]},
        {"class_shares": [0.5, 0.5, None]},
    ],
)
def test_a_damaged_plan_is_refused_with_the_field_at_fault(change):
    [name] = change
    with pytest.raises(ValueError, match=name):
        restore_plan(type(FAST), FAST.to_json() | change, classes=3)


def test_a_plan_that_lacks_a_field_gets_no_default():
    stored = FAST.to_json()
    del stored["blur"]
    with pytest.raises(ValueError, match="blur"):
        restore_plan(type(FAST), stored, classes=3)


def contents_of(output):
    """All of a method's output, as tensors and plain values."""
    weights = output.predictor.weights() if output.predictor else {}
    tensors = {"x": output.x, "y": output.y, **output.statistics, **output.teacher, **weights}
    return tensors, replace(output, x=None, y=None, predictor=None, statistics={}, teacher={})


IMAGE_COMMANDS = {
    "fast images": "distill --spc 1 --steps 2",
    "paper images": "distill --spc 1 --steps 2 --preset paper --arch mlp --prior generator",
    "pretrained": "distill --spc 1 --steps 2 --preset pretrained",
    "merf": "generate --method merf --samples 4",
    "scattering": "publish --epochs 2",
    "image probe": "publish --epochs 5 --arch probe",
}


@pytest.mark.parametrize("name", [*IMAGE_COMMANDS, "fast", "paper", "finetune", "evolve", "keywords", "lora"])
def test_a_method_that_never_ran_finishes_alike_from_the_plan_and_the_state(
    cli, brief, four, desk, flags, tiny_methods, tmp_path, monkeypatch, name
):
    plan_run_finish = pipeline._plan_run_finish
    outputs = []

    def finished_twice(spending, method):
        finish = method.finish

        def finish_on_both(plan, state):
            fresh = type(method)(method.setup, method.options)
            restored = restore_plan(method.plan_type, plan.to_json(), len(method.setup.schema.classes))
            copied = State({key: value.detach().clone() for key, value in state.items()})
            outputs.extend([fresh.finish(restored, copied), finish(plan, state)])
            return outputs[-1]

        method.finish = finish_on_both
        return plan_run_finish(spending, method)

    monkeypatch.setattr(pipeline, "_plan_run_finish", finished_twice)
    if name in IMAGE_COMMANDS:
        command = [*IMAGE_COMMANDS[name].split(), four]
        if name in ("pretrained", "image probe"):
            command += flags
    else:
        command = [*tiny_methods[name], desk]
    done = cli(*command, "--eps", "inf", "--out", tmp_path / "out")
    assert done.status == 0, done.err
    (fresh_tensors, fresh_rest), (tensors, rest) = map(contents_of, outputs)
    torch.testing.assert_close(fresh_tensors, tensors, rtol=0, atol=0)
    assert fresh_rest == rest
