"""Tests 2 and 3 of docs/privacy.md for text: neighbours and oracles."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from privateset.methods.text import finetune, tuning
from privateset.methods.text.evolution import vote_query
from privateset.methods.text.objectives import cnn_query, probe_query
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD
from privateset.models.probe import BIAS, Probe
from privateset.models.textcnn import Standardised, TextCnn
from privateset.privacy.query import Batch
from privateset.privacy.records import Records
from privateset.system.labelling import Labelling
from tests.support.data import CPU, noiseless
from tests.support.oracles import PEOPLE, PROBE, assert_close, by_record_and_person, owners, slow_sum

PROMPTS = ["One:", "A far longer prompt:", "Three of them:"]
# With this id the table below is not finite.
BROKEN = 39


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def features(count):
    return F.normalize(torch.randn(count, 8))


def tokens(count):
    return torch.randint(BROKEN, (count, 6)).where(torch.arange(6) <= torch.arange(count)[:, None] % 6, PAD).int()


def records(x, owner=None):
    return Records(x, torch.arange(len(x)) % 3, ("a", "b", "c"), owner)


def table():
    found = Standardised(torch.randn(BROKEN + 1, 5))
    found.table[BROKEN] = math.nan
    return found


def student_of(terse):
    tuned = tuning.TunedModel(
        LanguageModel(terse, CPU), Labelling({"label": "abc"}), PROMPTS, finetune.FinetuneOptions()
    )
    for weight in tuned.weights.parameters():
        nn.init.normal_(weight, std=0.1)
    return tuned


@pytest.fixture(scope="module")
def exact_student(terse):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("privateset.models.language.quick_type", lambda _: torch.float32)
        return student_of(terse)


def assert_bounded(query, x, extra, moves=True):
    """`extra` is one more unit, placed first so that every other record moves within its batch."""
    owner = None if len(extra) == 1 else PEOPLE[: len(x)]
    before = records(x, owner)
    joined = None if owner is None else torch.cat([torch.zeros(len(extra), dtype=torch.int64), owner + 1])
    after = Records(torch.cat([extra, x]), torch.cat([torch.arange(len(extra)) % 3, before.y]), before.classes, joined)
    for part, a, b in zip(query.parts, noiseless(before, query), noiseless(after, query), strict=True):
        assert 1e-3 * part.bound * moves <= (b - a).norm() <= part.bound


@pytest.mark.parametrize(("size", "copies"), [(1, 1), (1e30, 1), (math.nan, 1), (math.inf, 5), (1, 1000), (1e3, 5000)])
def test_one_more_unit_moves_the_probes_sums_and_the_votes_by_at_most_their_bounds(size, copies):
    probe = Probe(0.1 * torch.randn(8), torch.randn(9, 3))
    for query in (probe_query(probe, PROBE), vote_query(features(9), torch.arange(9) % 3)):
        assert_bounded(query, features(12), size * features(copies), moves=size == 1)


@pytest.mark.parametrize(("token", "copies"), [(3, 1), (BROKEN, 1), (PAD, 1), (3, 1000), (BROKEN, 5)])
def test_one_more_unit_moves_the_cnns_gradient_by_at_most_its_bound(token, copies):
    query = cnn_query(TextCnn(5, 3, 4), table(), 0.1)
    assert_bounded(query, tokens(12), torch.full((copies, 6), token).int(), moves=token == 3)


@pytest.mark.slow
@pytest.mark.parametrize(("token", "copies"), [(50_000, 1), (PAD, 1), (7, 4)])
def test_one_more_unit_moves_the_language_models_gradient_by_at_most_its_bound(terse, token, copies):
    """In the precision that real runs use here."""
    assert_bounded(
        replace(student_of(terse).query(1), micro_batch_size=3), tokens(4), torch.full((copies, 6), token).int()
    )


@pytest.mark.slow
def test_a_records_features_and_tokens_do_not_depend_on_the_others(encoder):
    texts = ["a short one", "[SEP] and [PAD] are only text", "drip " * 50_000, "\u200b", "one more here"]
    together = encoder.features(texts)
    torch.testing.assert_close(together, torch.cat([encoder.features([text]) for text in texts]), atol=1e-6, rtol=0)
    ids = encoder.tokens(texts, 20)
    assert ids.shape == (5, 20)
    assert not set(ids.flatten().tolist()) & set(encoder.tokenizer.all_special_ids)


@by_record_and_person
def test_the_probes_sums_equal_autograd_on_one_record_at_a_time(owner, micro_batch_size):
    held, probe = records(features(12), owner), Probe(0.1 * torch.randn(8), torch.randn(9, 3))
    people, gradients = owners(held), []
    for x, y, person in zip(held.x, held.y, people, strict=True):
        head = (3 * probe.head).requires_grad_()
        logits = torch.cat([x - probe.centre, torch.tensor([BIAS])]) @ head + torch.tensor([0.2, 0.3, 0.5]).log()
        gradients.append(torch.autograd.grad(F.cross_entropy(logits, y), head)[0].T / math.sqrt(people.count(person)))
    gradient, gap = noiseless(held, replace(probe_query(probe, PROBE), micro_batch_size=micro_batch_size))
    assert_close(gradient, slow_sum(gradients, people, 0.5))
    assert_close(gap, slow_sum(held.x - probe.centre, people, 1.0))


@by_record_and_person
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_cnns_gradients_equal_autograd_through_torchs_convolutions(owner, micro_batch_size):
    held, rows, network, gradients = records(tokens(12), owner), table(), TextCnn(5, 3, 4), []
    for ids, y in zip(held.x, held.y, strict=True):
        x = rows.table[ids[ids != PAD]].T
        pooled = torch.cat([F.conv1d(x, c.weight, c.bias, padding="same").relu().mean(1) for c in network.convolutions])
        parts = torch.autograd.grad(F.cross_entropy(network.last(pooled), y), network.parameters())
        gradients.append(torch.cat([part.flatten() for part in parts]))
    bound = torch.stack(gradients).norm(dim=1).median().item()
    [found] = noiseless(held, replace(cnn_query(network, rows, bound), micro_batch_size=micro_batch_size))
    assert_close(found, slow_sum(gradients, owners(held), bound))
    assert all(weight.grad is None for weight in network.parameters())


@by_record_and_person
def test_the_votes_equal_a_loop_over_the_records(owner, micro_batch_size):
    held, candidates, labels = records(features(12), owner), features(9), torch.arange(9) // 3
    nearest = [
        min(range(3 * y, 3 * y + 3), key=lambda c: (candidates[c] - x).norm())
        for x, y in zip(held.x, held.y, strict=True)
    ]
    [votes] = noiseless(held, replace(vote_query(candidates, labels), micro_batch_size=micro_batch_size))
    assert_close(votes, slow_sum(torch.eye(9)[nearest], owners(held), 1.0))


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "weight", "margin"), [(None, 0.5, 99), (PEOPLE[:6], 0.5, -99), (PEOPLE[:6], 0, 99)])
def test_the_prompt_variance_loss_equals_the_librarys_loss_on_one_document_at_a_time(
    exact_student, monkeypatch, owner, weight, margin
):
    """With a margin of -99, the wrong prompt is always too far behind to count."""
    tuned, held, gradients = exact_student, records(tokens(6), owner), []
    monkeypatch.setattr(tuned, "options", finetune.FinetuneOptions(prompt_variance=weight))
    monkeypatch.setattr(tuning, "MARGIN", margin)
    model, weights = tuned.model, list(tuned.weights.parameters())

    def nll(ids, label):
        prompt = model.tokenizer(PROMPTS[label] + "\n")["input_ids"]
        text = [*ids[ids != PAD].tolist(), model.tokenizer.eos_token_id][:6]  # A text that was cut has no end.
        with tuned.labels.steering([tuned.labels.by_class()[[label]]]):
            return model.network(torch.tensor([prompt + text]), labels=torch.tensor([[-100] * len(prompt) + text])).loss

    for ids, y in zip(held.x, held.y.tolist(), strict=True):
        own, *lora = torch.autograd.grad(nll(ids, y) - weight * (margin > 0) * nll(ids, (y + 2) % 3), weights)
        gradients.append([F.normalize(torch.cat([g.flatten() for g in part]), dim=0) for part in ([own], lora)])
    state = torch.get_rng_state()
    for found, slow in zip(noiseless(held, tuned.query(2)), zip(*gradients, strict=True), strict=True):
        assert_close(found, slow_sum(slow, owners(held), 1.0))
    assert torch.equal(state, torch.get_rng_state())
    assert all(weight.grad is None for weight in model.network.parameters())


def passes_of(tuned, monkeypatch):
    """Gains each pass's number of rows."""
    rows, losses = [], tuned.model.losses
    monkeypatch.setattr(tuned.model, "losses", lambda given: (rows.append(len(given)), losses(given))[1])
    return rows


@pytest.mark.parametrize(("apart", "tie", "passes"), [(True, 0, [12]), (False, 0, [2] * 6), (True, 99, [12] + [2] * 6)])
def test_documents_share_a_pass_only_in_a_plain_model_and_away_from_the_margin(
    exact_student, monkeypatch, apart, tie, passes
):
    batch = Batch(torch.randint(BROKEN, (6, 5)), torch.ones(6).long(), torch.ones(6))
    alone = [exact_student.query(2).vectors(Batch(x[None], batch.y[:1], batch.unit_size[:1])) for x in batch.x]
    monkeypatch.setattr(exact_student.model, "keeps_rows_apart", apart)
    monkeypatch.setattr(tuning, "NEAR_TIE", tie)
    found = passes_of(exact_student, monkeypatch)
    for part, together in enumerate(exact_student.query(2).vectors(batch)):
        assert (together.right - torch.cat([own[part].right for own in alone])).norm(dim=1).max() < 1e-4
    assert found == passes


def test_documents_never_share_a_pass_in_bfloat16(terse, exact_student, monkeypatch):
    monkeypatch.setattr("privateset.models.language.quick_type", lambda _: torch.bfloat16)
    assert exact_student.model.keeps_rows_apart
    assert not LanguageModel(terse, CPU).keeps_rows_apart
