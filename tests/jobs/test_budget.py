"""`privateset.budget` in Python. The reference values were computed apart from this package."""

from typing import get_args, get_type_hints

import pytest
from PIL import Image

import privateset
from privateset.system.command_options import BudgetOptions


@pytest.mark.parametrize(
    ("sigma", "sample_rate", "steps", "epsilon"),
    [(1, 1, 1, 4.3772), (10, 1, 10, 1.1994), (10, 0.01, 1000, 0.0978), (1, 0.01, 1000, 1.8282)],
)
def test_noise_and_steps_give_the_reference_epsilon(sigma, sample_rate, steps, epsilon):
    result = privateset.budget(sigma=sigma, sample_rate=sample_rate, steps=steps)
    assert result == {"epsilon": pytest.approx(epsilon, abs=1e-3), "delta": 1e-5, "sigma": sigma}


def test_a_shuffled_run_has_the_reference_epsilon_and_rho():
    result = privateset.budget(sigma=6, epochs=400, batching="shuffle")
    assert result["epsilon"] == pytest.approx(19.1308, abs=1e-3)
    assert result["rho"] == pytest.approx(5.5556, abs=1e-4)
    assert result["epsilon_from_rho"] == pytest.approx(21.5506, abs=1e-3)


def test_the_reference_budgets_give_back_their_noise_and_length():
    assert privateset.budget(eps=1.1994, sample_rate=1, steps=10)["sigma"] == pytest.approx(10, rel=2e-3)
    assert privateset.budget(eps=19.131, sigma=6, batching="shuffle")["epochs"] == 400
    assert privateset.budget(rho=5.5556, sigma=6, batching="shuffle")["epochs"] == 400


def test_the_call_returns_what_the_command_prints_and_draws_its_plot(cli, tmp_path):
    printed = cli("budget", "--sigma", 20, "--epochs", 2, "--batching", "shuffle", "--sample-rate", 0.5, "--json").json
    plot = tmp_path / "cost.png"
    result = privateset.budget(sigma=20, epochs=2, batching="shuffle", sample_rate=0.5, plot=plot)
    assert result == printed | {"plot": str(plot)}
    assert result["epsilon_if_sampled"] < result["epsilon"]
    with Image.open(plot) as picture:
        assert picture.width > 500


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"eps": 1, "rho": 1}, "--eps and --rho do not go together"),
        ({"sigma": "6"}, "--sigma must be a number"),
        ({"sigma": True}, "--sigma must be a number"),
        ({"sigma": 6, "epochs": 2.5}, "--epochs must be a whole number"),
        ({"sigma": 6, "batching": "random"}, "--batching must be one of"),
        ({"sigma": 6, "schedule": "cosine"}, "--schedule must be one of"),
        ({"sigma": 6, "delta": "small"}, "--delta must be"),
        ({"sigma": 6, "epochs": None}, "Give two of"),
    ],
)
def test_what_a_parser_would_refuse_is_refused_in_python_too(keywords, words):
    with pytest.raises(privateset.InputError, match=words):
        privateset.budget(**{"batching": "shuffle", "epochs": 3} | keywords)


def test_the_keywords_are_exactly_the_options():
    [keywords] = get_args(get_type_hints(privateset.budget)["keywords"])
    assert set(keywords.__annotations__) == set(BudgetOptions.names())
    with pytest.raises(TypeError, match="unexpected keyword argument 'epsilon'"):
        privateset.budget(epsilon=1)
