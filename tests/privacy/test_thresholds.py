"""The histogram over keys that no public list holds."""

import json
import math
from dataclasses import replace

import pytest
import torch
from scipy.stats import norm

from privateset.privacy import accounting
from privateset.privacy.clipping import key_weights
from privateset.privacy.private_data import OverspendError, PrivateData
from privateset.privacy.query import KeyQuery, unpacked
from privateset.privacy.records import Records
from privateset.privacy.size import histogram_query
from privateset.privacy.stages import Budget, Event, Stage
from tests.support.data import CPU, SeededSource

WORDS = KeyQuery(str.split)


def released(texts, event, owner=None, query=WORDS, seed=0):
    records = Records(torch.zeros(len(texts), 1), torch.zeros(len(texts)).long(), ("a",), owner, "text", texts)
    private_data = PrivateData(records, Budget(math.inf, 0.9), CPU, source=SeededSource(seed))
    private_data.plan(math.inf, 0.9, {"words": event})
    keys, weights = private_data.release(query, "words")
    return dict(zip(unpacked(keys), weights.tolist(), strict=True))


def test_without_noise_the_weights_are_those_worked_by_hand_and_come_sorted():
    texts = ["d c", "c b a z", "c", "c d", "d d d e"]
    event = Event("gaussian", 0.0, 1.0, 1, most_keys=3, threshold=0.6)
    half = 2**-0.5
    third = 3**-0.5
    by_record = released(texts, event)
    assert by_record == pytest.approx({"c": 2 * half + third + 1, "d": 3 * half, "e": half}, rel=2e-4)
    assert list(by_record) == ["c", "d", "e"]
    by_person = released(texts, event, torch.tensor([0, 1, 1, 0, 2]))
    assert by_person == pytest.approx({"c": half + third, "d": 2 * half, "e": half}, rel=2e-4)


@pytest.mark.parametrize("unit", [["new"], [f"w{n % 700}" for n in range(5000)], ["a"] * 1000, []], ids=range(4))
def test_one_more_unit_moves_the_weights_by_at_most_1(unit):
    others = [["a", "b"], ["w1", "a"], ["c"]]
    before = key_weights(others, 24)
    after = key_weights([others[0], unit, *others[1:]], 24)
    assert math.dist([before.get(key, 0) for key in after], list(after.values())) <= 1
    assert len(after.keys() - before.keys()) <= 24


def test_the_noise_has_the_events_deviation_and_two_runs_differ():
    texts = [f"w{n}" for n in range(150_000)]
    event = Event("gaussian", 0.1, 1.0, 1, most_keys=5, threshold=0.1)
    noise = torch.tensor(list(released(texts, event).values())) - 1
    assert len(noise) == 150_000
    assert noise.std().item() == pytest.approx(0.1, rel=0.005)
    assert released(texts[:9], event, seed=1) != released(texts[:9], event, seed=2)


@pytest.mark.parametrize("sigma", [0.05, 1.4, 30])
def test_the_threshold_is_that_of_gopi_and_others(sigma):
    event = accounting.thresholded(sigma, 12, 5e-6)
    theirs = max(t**-0.5 + sigma * norm.ppf((1 - 5e-6) ** (1 / t)) for t in range(1, 13))
    assert theirs <= event.threshold == pytest.approx(theirs, rel=1e-3)
    assert 4.9e-6 < accounting.threshold_delta([event]) <= 5e-6


def test_the_keys_of_one_unit_alone_pass_about_as_often_as_delta_says():
    texts = [f"a{n} b{n} c{n}" for n in range(20_000)]
    event = accounting.thresholded(2, 3, 0.02)
    assert 0.017 < len({key[1:] for key in released(texts, event)}) / len(texts) < 0.023


def test_a_stage_pays_for_its_thresholds_from_its_delta():
    event = accounting.thresholded(1, 10, 9e-5)
    stage = Stage(5, 1e-5 + accounting.threshold_delta([event]), "pld", ((event,),))
    assert accounting.stage_epsilon(stage) == pytest.approx(4.3772, abs=1e-3)
    assert Stage.from_json(json.loads(json.dumps(stage.to_json()))) == stage
    assert "threshold" not in Event("gaussian", 1, 1, 1).to_json()
    for unsound in ({"delta": 8e-5}, {"branches": ((replace(event, count=2),),)}, {"accountant": "gaussian_filter"}):
        assert accounting.stage_epsilon(replace(stage, **unsound)) == math.inf


def test_a_query_for_keys_needs_a_threshold_and_no_other_may_have_one():
    with pytest.raises(OverspendError, match="threshold"):
        released(["a"], Event("gaussian", 1, 1, 1))
    with pytest.raises(OverspendError, match="threshold"):
        released(["a"], accounting.thresholded(1, 3, 0.1), query=replace(histogram_query(1, 9), mechanism="gaussian"))
