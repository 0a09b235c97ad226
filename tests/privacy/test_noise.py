"""Test 4 of docs/privacy.md: the noise."""

import math

import pytest
import torch
from scipy import stats

import privateset
from privateset.privacy.journal import Journal
from privateset.privacy.noise import PrefetchingSource, Source, add_noise
from privateset.privacy.query import Part
from tests.support.data import SeededSource, private_data, random_records
from tests.support.queries import zeros_query


@pytest.mark.parametrize("rate", [1.0, 1e-12], ids=["everyone", "empty batch"])
@pytest.mark.parametrize(
    ("mechanism", "shares", "deviations"),
    [
        ("gaussian", [1.0], [6.0]),
        ("gaussian", [0.8, 0.2], [6 / math.sqrt(0.8), 6 / math.sqrt(0.2)]),
        ("laplace", [1.0], [6 * math.sqrt(2)]),
        ("laplace", [0.75, 0.25], [8 * math.sqrt(2), 24 * math.sqrt(2)]),
    ],
)
def test_the_deviation_is_the_multiplier_times_the_bound(mechanism, shares, deviations, rate):
    """With the real source. Two million draws put 0.5% at over six standard errors."""
    query = zeros_query(tuple(Part((1, 2_000_000), 3.0, share) for share in shares), mechanism)
    data = private_data(random_records(1), mechanism, multiplier=2.0, rate=rate)
    for noise, deviation in zip(data.release(query, "query"), deviations, strict=True):
        assert noise.std().item() == pytest.approx(deviation, rel=0.005)
        assert abs(noise.mean()) < 0.005 * deviation
    assert data.journal.charged("query") == 1


@pytest.mark.parametrize(("name", "law"), [("gaussian", stats.norm), ("laplace", stats.laplace)])
def test_draws_follow_their_law_and_no_neighbouring_scale(name, law):
    draws = getattr(SeededSource(), name)(400_000).numpy()
    assert stats.kstest(draws, law(scale=1).cdf).pvalue > 0.001
    assert stats.kstest(draws, law(scale=0.97).cdf).pvalue <= 0.001
    assert stats.kstest(draws, law(scale=1.03).cdf).pvalue <= 0.001
    assert abs(stats.pearsonr(draws[:-1], draws[1:]).statistic) < 0.01


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_the_extreme_bytes_give_finite_noise(byte, monkeypatch):
    monkeypatch.setattr(Source, "_bytes", lambda _, count: byte * count)
    assert torch.cat([Source().gaussian(2), Source().laplace(2)]).isfinite().all()


def test_the_tail_that_is_drawn_afresh_keeps_the_law(monkeypatch):
    monkeypatch.setattr("privateset.privacy.noise._TAIL_START", 0.5)
    assert stats.kstest(SeededSource().gaussian(400_000).numpy(), stats.norm.cdf).pvalue > 0.001


def test_the_two_draws_of_a_pair_are_independent():
    first, second = SeededSource().gaussian(400_000).view(2, -1).square().numpy()
    assert abs(stats.pearsonr(first, second).statistic) < 0.01


def test_draws_that_are_prepared_ahead_are_each_served_once():
    source = PrefetchingSource()
    noise = torch.cat([source.gaussian(count) for count in (5000, 7000) * 20])
    assert len(noise.unique()) == 240_000
    assert noise.std().item() == pytest.approx(1, rel=0.01)
    assert len({tuple(source.poisson(200, 0.5).tolist()) for _ in range(20)}) == 20


def test_the_noised_sum_lies_on_a_public_grid():
    noised = add_noise(torch.full((10_000,), math.pi, dtype=torch.float64), "gaussian", 3.0, Source())
    assert torch.equal(noised * 2**9, (noised * 2**9).round())
    assert not torch.equal(noised * 2**8, (noised * 2**8).round())


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
def test_each_unit_is_sampled_independently_at_the_rate(rate):
    source = SeededSource()
    units = 60
    trials = 6000
    chosen = torch.stack([source.poisson(units, rate).bincount(minlength=units) for _ in range(trials)]).double()
    assert chosen.max() == 1
    assert (chosen.mean(0) - rate).abs().max() < 4.5 * math.sqrt(rate * (1 - rate) / trials)
    assert chosen.sum(1).var().item() == pytest.approx(units * rate * (1 - rate), rel=0.08)


def test_sampling_takes_no_time_for_the_units_left_out():
    assert 800 < len(Source().poisson(10**12, 1e-9)) < 1200


@pytest.mark.parametrize(("preset", "sums_per_query"), [("fast", 2), ("paper", 1)])
def test_the_draws_equal_the_stated_events(data, source, preset, sums_per_query):
    coreset = privateset.distill(data, eps=1, spc=1, steps=7, batch_size=4, preset=preset, arch="mlp")
    events = [event for stage in coreset.statement.stages for event in stage.branches[0]]
    charged = {kind: sum(e.count for e in events if e.mechanism == kind) for kind in ("laplace", "gaussian")}
    assert source.draws.count("laplace") == charged["laplace"] > 0
    assert source.draws.count("gaussian") == sums_per_query * charged["gaussian"]
    assert events[-1].count == 7


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_one_seed_gives_two_noises(data, preset):
    """Every unit is in every batch, so only the noise can tell the runs apart; without noise, nothing does."""

    def run(eps):
        torch.manual_seed(0)
        options = {"spc": 1, "steps": 2, "records": 600, "batch_size": 600, "arch": "lenet", "seed": 5}
        return privateset.distill(data, eps=eps, preset=preset, **options).x

    assert not torch.equal(run(1), run(1))
    assert torch.equal(run(math.inf), run(math.inf))


@pytest.mark.slow
@pytest.mark.parametrize("unit", [None, "bed"])
def test_the_draws_of_a_course_and_its_baselines_equal_its_journal(four, brief, source, monkeypatch, unit):
    journals = []

    def new_journal():
        journals.append(Journal())
        return journals[-1]

    monkeypatch.setattr("privateset.privacy.private_data.Journal", new_journal)
    options = {"tasks": 2, "spc": 1, "steps": 3, "eval_arch": "mlp", "baselines": "dpsgd,merf", "unit": unit}
    privateset.continual(four, four, 1, **options)
    journal = journals[-1]  # The others are the rehearsal's.
    size, replay, descent, merf = (sum(event.count for event in stage.events) for stage in journal.charged_stages())
    assert size == 2
    assert replay == 2 * (6 + 3)
    assert merf == 2 * 8
    assert source.draws.count("laplace") == size
    assert source.draws.count("gaussian") == 2 * (2 * 6 + 3) + descent + merf
    assert [stage.epsilon for stage in journal.stages] == pytest.approx([0.03, 0.97, 1, 1])


def test_merfs_blocks_together_are_one_gaussian_query_with_fresh_noise(data, brief):
    first, second = (privateset.generate(data, 4.3772 / 0.98, method="merf", samples=6, records=600) for _ in range(2))
    assert not torch.equal(first.x, second.x)
    [[event]] = first.statement.stages[-1].branches
    assert event.noise_multiplier / math.sqrt(event.count) == pytest.approx(1, rel=2e-3)  # σ = 1 costs ε = 4.3772.
