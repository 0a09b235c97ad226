"""Intervals for test records that come in units, and the baseline on all the real records."""

import numpy as np
import pytest
import torch

import privateset
from privateset.evaluation.scoring import score
from privateset.models.training import protocol_for
from tests.support.data import stripes

PEOPLE, EACH, TRUE_ACCURACY = 60, 10, 80


def covers(seed, by_unit):
    """Each person's records are all right or all wrong."""
    owner = torch.arange(PEOPLE * EACH) // EACH
    truth = owner % 2
    right = torch.tensor(np.random.default_rng(seed).random(PEOPLE) < TRUE_ACCURACY / 100)[owner]
    logits = torch.eye(2)[torch.where(right, truth, 1 - truth)]
    low, high = score("any", "quick", [logits], truth, ["a", "b"], owner if by_unit else None).interval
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
