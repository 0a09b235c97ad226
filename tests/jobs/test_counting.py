import json
import math

import numpy as np
import pytest
from scipy import stats

import privateset
from tests.support.data import table

VISITS = [["ward", "patient"], *(["ab"[i % 4 == 3], f"p{i // 4}"] for i in range(120))]


def test_counts_have_laplace_noise_of_scale_one_over_epsilon(source):
    names = [str(label) for label in range(1000)]
    noise = [v - 2 for _ in range(8) for v in privateset.histogram(2 * names, 0.5, classes=names).values()]
    assert [stats.kstest(noise, stats.laplace(scale=scale).cdf).pvalue > 0.001 for scale in (1.6, 2, 2.5)] == [
        False,
        True,
        False,
    ]
    assert source.draws == ["laplace"] * 8


def test_a_person_counts_once_in_any_container(cli, data, tmp_path):
    (path := tmp_path / "visits.csv").write_bytes(table(VISITS))
    options = {"eps": math.inf, "label_column": "ward"}
    assert privateset.histogram(path, unit="record", **options) == pytest.approx({"a": 90, "b": 30})
    assert privateset.histogram(path, unit="patient", **options) == pytest.approx({"a": 22.5, "b": 7.5})
    assert privateset.count(path, unit="patient", **options) == pytest.approx(30)
    assert privateset.histogram(np.arange(60) % 2, math.inf) == pytest.approx({"0": 30, "1": 30})
    assert privateset.count(["x", "y"], math.inf, unit=[7, 7]) == pytest.approx(1)
    assert cli("count", data, "--eps", "inf", "--unit", "bed", "--json").json["count"] == pytest.approx(150)
    assert privateset.count(data, 1) != privateset.count(data, 1)


def test_counts_and_releases_share_one_ledger(cli, data, tmp_path, source):
    ledger = ["--ledger", tmp_path / "ledger.json", "--total-eps", 1]
    assert set(cli("count", data, "--eps", 0.1, "--by-class", *ledger, "--json").json["counts"]) == {"0", "1", "2"}
    assert cli("publish", data, "--eps", 0.7, "--epochs", 1, "--out", tmp_path / "model", *ledger).status == 0
    source.draws.clear()
    cli("count", data, "--eps", 0.3, *ledger).refused("--eps 0.2 or less")
    cli("count", data, "--eps", 0.1, "--unit", "bed", *ledger).refused("same --unit")
    assert source.draws == []
    privateset.count(data, 0.2, ledger=ledger[1])
    spent = [(entry["epsilon"], entry["delta"]) for entry in json.loads(ledger[1].read_text())["releases"]]
    assert spent == [(0.1, 0), (0.7, 1e-5), (0.2, 0)]


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (["a"] * 30 + ["Jo Smith"], {}, "--classes"),
        ((["a"], None), {}, "labels"),
    ],
)
def test_a_histogram_refuses_what_it_cannot_protect(source, data, options, words):
    with pytest.raises(privateset.InputError, match=words):
        privateset.histogram(data, 1, **options)
    assert source.draws == []


@pytest.mark.parametrize("call", ["count", "histogram"])
def test_a_keyword_of_another_call_is_a_type_error_as_it_is_for_every_call(source, call):
    with pytest.raises(TypeError, match=rf"{call}\(\) got an unexpected keyword argument 'out'"):
        getattr(privateset, call)(["a", "b"], 1, out="x")
    assert source.draws == []
