"""Accounting, against published values and formulas, with Opacus as a second opinion."""

import math

import dp_accounting
import pytest
from scipy.stats import norm

from privateset.privacy import accounting
from privateset.privacy.stages import Event, Stage
from tests.support.accountants import second_opinion

# σ, sampling rate, steps, ε at δ = 1e-5.
TABLE = [
    (1, 1, 1, 4.3772),
    (10, 1, 10, 1.1994),
    (10, 0.01, 1000, 0.0978),
    (1, 0.01, 1000, 1.8282),
    (1.1, 256 / 60000, 14063, 2.3818),
    (2, 0.02, 5000, 3.2088),
    (0.6, 0.01, 2000, 9.9535),
    (1, 256 / 60000, 100_000, 8.6740),
    (0.5, 0.02, 3000, 44.4216),
]


@pytest.mark.parametrize(("sigma", "rate", "steps", "expected"), TABLE)
def test_budget_gives_the_reference_values(cli, sigma, rate, steps, expected):
    answer = cli("budget", "--sigma", sigma, "--sample-rate", rate, "--steps", steps, "--json").json
    assert answer == {"epsilon": pytest.approx(expected, abs=1e-3), "delta": 1e-5, "sigma": sigma}


@pytest.mark.parametrize(("sigma", "rate", "steps", "eps"), [TABLE[0], TABLE[3], TABLE[6]])
def test_budget_finds_the_noise_for_an_epsilon(cli, sigma, rate, steps, eps):
    answer = cli("budget", "--eps", eps, "--sample-rate", rate, "--steps", steps, "--json").json
    assert answer["sigma"] == pytest.approx(sigma, rel=3e-3)
    assert 0.99 * eps < answer["epsilon"] <= eps


def test_an_unsampled_gaussian_meets_the_formula_of_balle_and_wang():
    eps = accounting.epsilon([Event("gaussian", 4, 1, 9)], 1e-6)
    mu = math.sqrt(9) / 4
    assert norm.cdf(mu / 2 - eps / mu) - math.exp(eps) * norm.cdf(-mu / 2 - eps / mu) == pytest.approx(1e-6, rel=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("eps", [1, 10])
def test_opacus_agrees_with_a_calibrated_plan_of_two_phases(eps):
    start = Event("gaussian", 30 / eps, 0.9, 10)
    steps = accounting.calibrate(eps, 1e-5, 0.02, 500, (start,))
    assert 0.99 * eps < second_opinion(start, steps) < eps + 0.015


@pytest.mark.slow
@pytest.mark.parametrize("eps", [0.01, 1e3, 1e300])
def test_extreme_budgets_calibrate(eps):
    event = accounting.calibrate(eps, 1e-10, 0.1, 20)
    assert event.noise_multiplier > 0
    assert accounting.within_budget(Stage(eps, 1e-10, "pld", ((event,),)))


@pytest.mark.parametrize(
    ("accountant", "branches", "expected"),
    [
        ("pure", [[Event("laplace", 10, 1, 3), Event("laplace", 4, 1, 1)]], 0.55),
        ("pure", [[Event("gaussian", 1000, 1, 1)]], math.inf),
        ("pld", [[Event("gaussian", 0, 0.1, 1)]], math.inf),
        ("pld", [[Event("gaussian", 10, 1, 10)], [Event("gaussian", 1, 1, 1)]], 4.3772),
        ("gaussian_filter", [[Event("gaussian", 10, 0.01, 10)]], 1.1994),
        # Canonne, Kamath and Steinke's conversion of the Rényi divergence 8 / (2 σ²), at order 8.
        ("renyi_filter", [[Event("gaussian", 2, 1, 1)]], 1 + math.log(7 / 8) - math.log(8e-5) / 7),
    ],
)
def test_a_stage_costs_its_dearest_branch(accountant, branches, expected):
    stage = Stage(1.0, 1e-5, accountant, tuple(map(tuple, branches)), 8 if accountant == "renyi_filter" else None)
    assert accounting.stage_epsilon(stage) == pytest.approx(expected, abs=1e-4)
    assert Stage.from_json(stage.to_json()) == stage


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--sigma 1 --steps 10", "--sample-rate"),
        ("--sigma 0 --sample-rate 0.1 --steps 10", "--sigma"),
        ("--sigma nan --sample-rate 0.1 --steps 10", "--sigma"),
        ("--sigma 1 --sample-rate 256 --steps 10", "--sample-rate"),
        ("--sigma 1 --sample-rate 0.1 --steps 0", "--steps"),
        ("--sigma 1 --eps 1 --sample-rate 0.1 --steps 10", "--eps"),
        ("--eps inf --sample-rate 0.1 --steps 10", "--eps"),
        ("--sigma 1 --batching shuffle --steps 10", "--epochs"),
        ("--sigma 1 --sample-rate 0.1 --steps 10 --delta 1", "--delta"),
    ],
)
def test_budget_refuses_a_plan_that_makes_no_sense(cli, arguments, named):
    cli("budget", *arguments.split()).refused(named)


@pytest.mark.parametrize("eps", [0.01, 0.1, 1, 4, 50])
def test_unsampled_noise_is_nearly_the_least_and_is_enough_on_the_librarys_grid(eps):
    beside = Event("gaussian", 4 * dp_accounting.get_sigma_gaussian(eps, 1e-5), 1.0, 2)
    event = accounting.calibrate(eps, 1e-5, 1.0, 30, (beside,))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=min(max(eps * 1e-4, 1e-5), 1e-3))
    for each in (beside, event):
        accountant.compose(dp_accounting.GaussianDpEvent(each.noise_multiplier), each.count)
    assert 0.995 * eps < accountant.get_epsilon(1e-5) <= eps
