"""Noise schedules, against the figures of their paper."""

import math

import pytest
from PIL import Image

from privateset.privacy.schedules import Schedule, largest_that_fits
from tests.support.accountants import second_opinion

# Yu and others (2019): each schedule's σ at epoch t, and the epochs that ρ = 0.78125 buys.
PAPER = {
    "uniform": (lambda t: 8, 100),
    "time": (lambda t: 10 / (1 + t / 20), 38),
    "step": (lambda t: 10 * 0.6 ** math.floor(t / 10), 31),
    "exponential": (lambda t: 10 / math.exp(t / 100), 71),
    "polynomial": (lambda t: 8 * (1 - t / 100) ** 3 + 2, 44),
}


@pytest.mark.parametrize("limit", [0, 1, 7, 20])
def test_the_search_finds_the_largest_number_that_fits(limit):
    for largest in range(25):
        assert largest_that_fits(largest.__ge__, limit) == min(largest, limit)


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_budget_buys_the_papers_epochs(cli, name):
    sigma, epochs = PAPER[name]
    answer = cli("budget", "--batching", "shuffle", "--schedule", name, "--rho", 0.78125, "--json").json
    assert answer["epochs"] == epochs
    assert answer["last_sigma"] == pytest.approx(sigma(epochs - 1))
    assert answer["rho"] == pytest.approx(sum(0.5 / sigma(t) ** 2 for t in range(epochs)))


@pytest.mark.slow
def test_shuffled_batches_get_no_amplification(cli, tmp_path):
    flags = ["--sigma", 6, "--batching", "shuffle", "--epochs", 400, "--sample-rate", 0.01]
    answer = cli("budget", *flags, "--plot", tmp_path / "cost.png", "--json").json
    assert answer["epsilon"] == pytest.approx(19.1308, abs=1e-4)
    assert answer["rho"] == pytest.approx(5.5556, abs=1e-4)
    assert answer["epsilon_from_rho"] == pytest.approx(21.5506, abs=1e-4)
    assert answer["epsilon_if_sampled"] == pytest.approx(
        second_opinion(*Schedule("uniform", 6, 0.01, 100).events(400)), abs=0.015
    )
    assert Image.open(tmp_path / "cost.png").width > 500
    cli("budget", *flags, "--plot", tmp_path / "cost.png").refused("new file")


@pytest.mark.parametrize("name", [*PAPER, "validation"])
def test_a_scaled_schedule_spends_the_budget(cli, name):
    answer = cli("budget", "--batching", "shuffle", "--schedule", name, "--eps", 4.3772, "--epochs", 25, "--json").json
    shape = PAPER[name][0] if name in PAPER else lambda t: 0.8 ** (t // 10)
    # ε = 4.3772 is one query at σ = 1.
    assert 0.99 < sum((shape(0) / shape(t) / answer["sigma"]) ** 2 for t in range(25)) < 1.00001


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_opacus_agrees_with_a_scaled_schedule_of_poisson_batches():
    events = Schedule("step", 1, 0.05, 20).calibrated(25, 2, 1e-5).events(25)
    assert [event.count for event in events] == [200, 200, 100]
    assert 1.98 < second_opinion(*events) < 2.015


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--batching shuffle --sigma 1 --eps 1", "one epoch costs ε = 4.38"),
        ("--batching shuffle --epochs 5", "two of"),
        ("--batching shuffle --sigma 5 --eps 1 --epochs 5", "two of"),
        ("--batching shuffle --sigma 5 --rho -1", "--rho"),
        ("--batching shuffle --schedule time --epochs 5000", "--epochs"),
        ("--sample-rate 0.1 --sigma 5 --rho 1", "--batching shuffle"),
        ("--sample-rate 0.1 --steps 10 --sigma 5 --schedule time", "--epochs"),
    ],
)
def test_budget_refuses_a_schedule_that_makes_no_sense(cli, arguments, words):
    cli("budget", *arguments.split()).refused(words)
