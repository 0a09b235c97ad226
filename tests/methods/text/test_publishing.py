from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import privateset
from privateset.methods.dpsgd.queries import predictor_query
from privateset.models.encoders.text import TextEncoder
from privateset.models.predictors import AdaptedEncoder
from privateset.models.pretrained import PAD
from privateset.privacy.gradients import trainable
from privateset.privacy.records import Records
from tests.support.cards import run_card
from tests.support.data import CPU, noiseless
from tests.support.oracles import PEOPLE, assert_close, by_record_and_person, owners, slow_sum
from tests.support.tickets import tickets, write_tickets

pytestmark = pytest.mark.slow

TEXTS = [row[0] for row in tickets(12)]


@pytest.mark.parametrize("arch", ["probe", "lora"])
def test_a_text_model_learns_each_column_and_loads_from_its_card(cli, desk, shallow, tmp_path, monkeypatch, arch):
    out, options = tmp_path / "model", {"label_column": ["label", "mood"], "epochs": 6, "records": 600}
    model = privateset.publish(desk, 8, arch=arch, model=shallow, out=out, **options)
    assert any(name.startswith("encoder.") for name in model.weights) == (arch == "lora")
    cli("evaluate", out, "--test", desk).refused("--model")
    results = cli("evaluate", out, "--test", desk, "--model", shallow, "--json").json["results"]
    assert [(found["column"], found["accuracy"] > 80) for found in results] == [("label", True), ("mood", True)]
    loaded = privateset.load_model(out, model=shallow)
    (out / "shallow").symlink_to(shallow)
    for logits in (run_card(out, monkeypatch)["logits"], loaded.logits):
        torch.testing.assert_close(logits(TEXTS), model.logits(TEXTS), rtol=1e-3, atol=1e-3)


def test_the_validation_schedule_reads_public_texts(cli, desk, tiny_encoder, tmp_path):
    (public := tmp_path / "public.csv").write_text("text,label\nWhere is my refund?,k1\nThe courier is late,K2\n")
    command = ["publish", desk, "--eps", 4, "--model", tiny_encoder, "--schedule", "validation", "--unit", "seat"]
    assert cli(*command, "--public-validation", public, "--epochs", 2, "--out", tmp_path / "a").status == 0
    again = write_tickets(tmp_path / "again.csv", 40)
    cli(*command, "--public-validation", again, "--out", tmp_path / "b").refused("40 of the 40")
    cli(*command[:6], "--arch", "mlp", "--out", tmp_path / "b").refused("probe or lora")


@pytest.fixture(scope="module")
def adapted(shallow):
    learner = AdaptedEncoder(TextEncoder(shallow, CPU), 8, 3)
    for weight in trainable(learner.network).values():
        torch.nn.init.normal_(weight, std=0.1)
    return learner


def records_of(learner, texts, owner):
    return Records(learner.convert(texts), torch.arange(len(texts)) % 3, tuple("abc"), owner)


@by_record_and_person
def test_lora_sums_equal_autograd_on_one_text_at_a_time(adapted, owner, micro_batch_size):
    records, weights = records_of(adapted, TEXTS, owner), list(trainable(adapted.network).values())
    losses = (
        F.cross_entropy(adapted.network(x[x != PAD][None].long()), y[None])
        for x, y in zip(records.x, records.y, strict=True)
    )
    slow = [torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]) for loss in losses]
    assert_close(
        noiseless(records, replace(predictor_query(adapted), micro_batch_size=micro_batch_size))[0],
        slow_sum(slow, owners(records), 1.0),
    )


@pytest.mark.parametrize("extra", [["\u200b"], ["[SEP] " * 999], ["the fee"] * 1100], ids=["no tokens", "long", "many"])
def test_one_more_person_moves_loras_sum_by_at_most_its_bound(adapted, extra):
    more = records_of(adapted, TEXTS + extra, torch.cat([PEOPLE, torch.full((len(extra),), 5)]))
    [before], [after] = (
        noiseless(records, predictor_query(adapted)) for records in (records_of(adapted, TEXTS, PEOPLE), more)
    )
    assert 0.01 < (after - before).norm() <= 1


@pytest.mark.parametrize("name", ["probe", "fast", "evolve"])
def test_membership_is_attacked_in_each_kind_of_release(cli, tiny_methods, desk, tiny_encoder, tmp_path, source, name):
    command, *flags = tiny_methods[name]
    assert cli(command, desk, "--eps", 1, "--out", tmp_path / "out", *flags).status == 0
    found = cli(
        "audit", tmp_path / "out", "--members", desk, "--non-members", desk, "--model", tiny_encoder, "--json"
    ).json
    assert found["members"] == 600
    assert found["non_members"] == 60
    assert found["auc"] == pytest.approx(0.5, abs=0.15)
