"""A new method is one class and one line in a table. Everything else here comes from the run."""

import json
import math

import numpy as np
import pytest
import torch

import privateset
from privateset.methods.method import Method, Result, apportion
from privateset.privacy.accounting import calibrate
from privateset.privacy.query import Part, Query, Vectors
from privateset.system.method_options import GENERATORS, GeneratorOptions
from tests.support.data import contents, stripes
from tests.support.every_method import PrivacyTests
from tests.support.stopping import stop_at_checkpoint

ROUNDS = 4


class ClassMeans(Method[GeneratorOptions]):
    """Each class's mean image, averaged over a few noised sums."""

    name, titles = "means", {"sums": "Averaging"}

    def plan(self, size, eps, delta):
        return {"sums": calibrate(eps, delta, 1.0, ROUNDS)}

    def run(self, private_data, state):
        pixels = math.prod(private_data.shape)
        part = Part((len(private_data.classes), pixels), bound=math.sqrt(pixels) / 2)
        query = Query((part,), lambda batch: [Vectors(batch.y, batch.x.flatten(1) - 0.5)])
        while private_data.remaining("sums"):
            [sums] = private_data.release(query, "sums")
            state[f"round {private_data.used('sums')}"] = sums
            yield "sums"

    def finish(self, state, size):
        means = 0.5 + torch.stack(list(state.values())).mean(0) / torch.tensor(size.by_class)[:, None]
        y = apportion(self.options.samples or len(means), size.by_class)
        return Result({"rounds": ROUNDS}, means[y].float().clamp(0, 1).view(-1, *self.setup.schema.shape), y)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(GENERATORS, "means", (f"{__name__}:ClassMeans", GeneratorOptions))


@pytest.fixture
def generate(cli, data, tmp_path):
    return lambda eps, *flags, out="out": cli(
        "generate", data, "--method", "means", "--eps", eps, "--out", tmp_path / out, *flags
    )


def test_without_noise_it_gives_the_class_means():
    x, y = stripes(60)
    coreset = privateset.generate((x, y), math.inf, method="means")
    np.testing.assert_allclose(coreset.x[:, 0], [x[y == label].mean(0) / 255 for label in range(3)], atol=1e-3)


def test_it_is_rehearsed_and_planned_and_its_statement_verifies(cli, generate, data, tmp_path):
    eps = 4.3772 / 0.97  # The size takes 3%, and one query at σ = 1 costs ε = 4.3772.
    done, out = generate(eps, "--samples", 6, "--json"), tmp_path / "out"
    assert done.json["samples"] == 6
    assert all(words in done.err for words in ("Estimated time", "4 steps on batches of", "Averaging"))
    [[event]] = json.loads((out / "privacy.json").read_text())["stages"][-1]["branches"]
    assert (event["count"], event["noise_multiplier"]) == (4, pytest.approx(2, rel=2e-3))
    assert cli("verify", out, "--json").json["epsilon"] == pytest.approx(eps)
    assert privateset.load(out).recipe["method"] == "means"
    assert sorted(contents(out)) == ["README.md", "coreset.npz", "preview.png", "privacy.json", "recipe.json"]


def test_the_ledger_adds_it_up_and_refuses_one_too_many(generate, tmp_path, source):
    flags = ["--ledger", tmp_path / "ledger.json", "--total-eps", 4]
    assert [generate(eps, *flags, out=f"at {eps}").status for eps in (1, 2)] == [0, 0]
    assert [entry["epsilon"] for entry in json.loads(flags[1].read_text())["releases"]] == [1, 2]
    before, drawn = contents(tmp_path), len(source.draws)
    generate(2, *flags).refused("cannot pay")
    assert (contents(tmp_path), len(source.draws)) == (before, drawn)


def test_a_stopped_run_keeps_its_answers_and_asks_only_for_the_rest(cli, generate, tmp_path, source, monkeypatch):
    ledger = ["--ledger", tmp_path / "ledger.json", "--total-eps", 2]
    stop_at_checkpoint(monkeypatch, 3)
    assert (generate(2, *ledger).status, source.draws.count("gaussian")) == (130, 3)
    generate(2, *ledger).refused("--resume")
    generate(2, *ledger, "--resume", "--samples", 9).refused("--samples was")
    assert (generate(2, *ledger, "--resume").status, source.draws.count("gaussian")) == (0, 4)
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] == pytest.approx(2)
    assert len(json.loads(ledger[1].read_text())["releases"]) == 1

    source.__init__()  # The same noise again.
    assert generate(2, out="unbroken").status == 0
    assert torch.equal(privateset.load(tmp_path / "out").x, privateset.load(tmp_path / "unbroken").x)


class TestPrivacy(PrivacyTests):
    @pytest.fixture
    def method(self):
        return "generate --method means"
