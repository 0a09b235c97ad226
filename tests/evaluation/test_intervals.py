"""The coverage of a score's interval, by record and by unit, and the baseline on all the real records."""

import numpy as np
import pytest
import torch

import privateset
from privateset.evaluation.scoring import score, uncertainty
from privateset.models.training import protocol_for
from tests.support.data import stripes

PEOPLE = 60
RECORDS_PER_PERSON = 10
TRUE_ACCURACY = 80


def interval_of_answers(is_right, truth, owner=None):
    """The interval alone. A whole score, with its other figures, is too slow to make thousands of times."""
    return uncertainty(is_right[:, None], truth[:, None] == truth.unique(), owner).interval


def answers_by_person(seed):
    """Whether each record is right, its class and its person. A person's records are all right or all wrong."""
    owner = torch.arange(PEOPLE * RECORDS_PER_PERSON) // RECORDS_PER_PERSON
    person_is_right = np.random.default_rng(seed).random(PEOPLE) < TRUE_ACCURACY / 100
    return torch.tensor(person_is_right)[owner], owner % 2, owner


@pytest.mark.parametrize("by_unit", [False, True])
def test_a_score_has_the_interval_of_its_answers(by_unit):
    is_right, truth, owner = answers_by_person(0)
    owner = owner if by_unit else None
    logits = torch.eye(2)[torch.where(is_right, truth, 1 - truth)]
    assert score("any", "quick", [logits], truth, "ab", owner).interval == interval_of_answers(is_right, truth, owner)


@pytest.mark.parametrize(("sizes", "recalls"), [((200, 200), (0.7, 0.9)), ((300, 12, 30), (0.98, 0.6, 0.9))])
def test_the_interval_holds_the_true_balanced_accuracy_19_times_in_20(sizes, recalls):
    torch.manual_seed(0)
    truth = torch.repeat_interleave(torch.tensor(sizes))
    covered = 0
    for _ in range(1000):
        is_right = torch.rand(len(truth)) < torch.tensor(recalls)[truth]
        low, high = interval_of_answers(is_right, truth)
        covered += low <= 100 * np.mean(recalls) <= high
    assert 930 <= covered <= 975


def covers(seed, by_unit):
    is_right, truth, owner = answers_by_person(seed)
    low, high = interval_of_answers(is_right, truth, owner if by_unit else None)
    return low <= TRUE_ACCURACY <= high


def test_intervals_by_unit_cover_the_truth_where_those_by_record_do_not():
    assert 0.92 <= np.mean([covers(seed, by_unit=True) for seed in range(200)]) <= 0.995
    assert np.mean([covers(seed, by_unit=False) for seed in range(200)]) < 0.6


def test_a_published_model_has_an_interval_that_widens_with_people(tmp_path):
    model = privateset.publish(stripes(300, shape=(8, 8)), 4, arch="mlp", epochs=2, progress=False)
    x, y = stripes(30, seed=1, shape=(8, 8))
    np.savez(tmp_path / "test.npz", x=x.repeat(20, 0), y=y.repeat(20), patient=np.arange(600) // 20)
    [by_record] = privateset.evaluate(model, (x.repeat(20, 0), y.repeat(20)))
    [by_person] = privateset.evaluate(model, tmp_path / "test.npz", unit="patient")
    [of_thirty] = privateset.evaluate(model, (x, y))
    assert np.ptp(by_person.interval) > 2 * np.ptp(by_record.interval)
    assert np.ptp(by_person.interval) == pytest.approx(np.ptp(of_thirty.interval), rel=0.3)


def test_the_baseline_on_all_the_records_sees_each_twenty_times():
    protocol = protocol_for("quick", 1)
    assert protocol.updates(60_000) * 256 < 6 * 60_000
    assert protocol.for_real_data().updates(60_000) * 256 >= 20 * 60_000
