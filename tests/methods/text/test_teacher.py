"""The teacher of a release of text, and the transfer set that it labels."""

import csv
import math
import random
import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import privateset
from privateset.methods.text.screen import Screen
from privateset.methods.text.teacher import queries
from privateset.methods.text.teacher.balance import Balance
from privateset.methods.text.teacher.space import Space, Whitening
from privateset.methods.text.terms import FILLERS
from privateset.methods.text.word_lists import word_lists
from privateset.methods.text.word_pools import POOL_TOTAL, with_fillers
from tests.support.data import FIXTURES, contents, noiseless, random_records, table
from tests.support.oracles import assert_close, by_record_and_person, owners, slow_sum
from tests.support.readmes import run_readme
from tests.support.tickets import MOODS, TOPICS, tickets

slow = pytest.mark.slow
SPACE = Space(Whitening(torch.eye(64)[:2], torch.tensor([0.5, 0.25])), torch.full((64,), 0.4), torch.tensor(2.0))
GAINS = torch.tensor([0.5, 0.25] + [1.0] * 62)


def labelled(count, seed=0):
    texts, topics, *_ = zip(*tickets(count, seed), strict=True)
    return list(texts), list(topics)


@pytest.fixture(scope="module")
def keywords(shallow, echo):
    def generate(data, **options):
        given = {"samples": 6, "drafts": 1, "encoder": shallow, "endpoint": echo, "about": "tickets"}
        return privateset.generate(data, 8, method="keywords", progress=False, **given | options)

    return generate


@pytest.fixture(scope="module")
def taught(keywords, tmp_path_factory):
    out = tmp_path_factory.mktemp("taught") / "release"
    keywords(labelled(600), out=out)
    return out


@by_record_and_person
def test_the_teachers_sums_equal_loops_and_autograd_over_the_records(owner, micro_batch_size):
    records = random_records(12, owner)
    records = replace(records, x=records.x.flatten(1))
    people = owners(records)
    head = torch.randn(3, 65, generator=torch.Generator().manual_seed(0))
    balance = Balance.of_classes(torch.tensor([10.0, 40.0, 160.0]))

    centres, means, gradients = [], [], []
    for x, y, person in zip(records.x, records.y, people, strict=True):
        weight = 1 / math.sqrt(people.count(person))
        offset = (x * GAINS - 0.4) / 2
        centres.append(weight * torch.cat([offset, 0.3 * offset.norm()[None], torch.tensor([0.3])]))
        means.append(weight * torch.eye(3)[y].outer(F.pad(offset, (0, 1), value=0.3)))

        weights = head.clone().requires_grad_()
        logits = weights @ F.pad(offset, (0, 1), value=0.2) + torch.tensor([10, 40 / 4**0.75, 160 / 16**0.75]).log()
        gradient, error = torch.autograd.grad(F.cross_entropy(logits, y), [weights, logits])
        gradients.append(weight * gradient * min(1, 0.3 / error.norm()) / 4 ** (0.75 * y))

    for query, vectors, bound in (
        (queries.centre_query(SPACE), centres, 1.0),
        (queries.means_query(SPACE, 3, multi_label=False), means, 1.0),
        (queries.head_query(SPACE, head, balance, multi_label=False), gradients, 0.3),
    ):
        [found] = noiseless(records, replace(query, micro_batch_size=micro_batch_size))
        assert_close(found, slow_sum(vectors, people, bound))


@slow
def test_the_teacher_labels_new_texts_and_its_transfer_set(cli, taught, shallow, tmp_path):
    texts, topics = labelled(60, seed=1)
    teacher = privateset.load_model(taught, encoder=shallow)
    assert np.mean(np.array(teacher.predict(texts)) == topics) > 0.9

    assert cli("expand", taught, "--samples", 90, "--encoder", shallow, "--out", tmp_path / "set").status == 0
    transfer = privateset.load(tmp_path / "set")
    assert transfer.logits.shape == (90, 3)
    assert torch.equal(transfer.y, transfer.logits.argmax(1))
    torch.testing.assert_close(transfer.logits, teacher.logits(transfer.texts), atol=1e-3, rtol=0)
    assert transfer.guarantee == teacher.guarantee
    assert "no evidence" in (tmp_path / "set" / "README.md").read_text(encoding="utf-8")


@slow
def test_a_blocked_word_is_in_no_pool_and_no_list(keywords, shallow):
    assert "refund" in keywords(labelled(300)).recipe["settings"]["word_pools"][0]
    release = keywords(labelled(300), block=["refund"])
    transfer = privateset.expand(release, encoder=shallow, block=["parcel"], progress=False)
    assert "refund" not in str(release.recipe)
    assert {"invoice", "refund", "parcel"} & set(" ".join(transfer.texts).split()) == {"invoice"}


@slow
def test_a_class_with_4_percent_of_the_texts_is_still_predicted(keywords, shallow, source):
    pairs = [pair for row, pair in enumerate(zip(*labelled(1800), strict=True)) if pair[1] != "k3" or row < 150]
    release = keywords(([text for text, _ in pairs], [topic for _, topic in pairs]))
    [score] = privateset.evaluate(release, labelled(90, seed=1), routes="teacher", encoder=shallow, progress=False)
    assert len(pairs) == 25 * 50
    assert min(score.per_class.values()) > 80


@slow
def test_the_end_of_a_long_text_is_read(keywords, shallow, source):
    def padded(texts):
        return [f"{'and so it was, ' * 70}{f'{text}. ' * 3}" for text in texts]

    texts, topics = labelled(150)
    assert min(map(len, padded(texts))) > 1000
    assert set(keywords((padded(texts), topics)).recipe["settings"]["terms"]) & set(TOPICS["k1"])


@slow
def test_several_labels_of_a_text_are_each_predicted(keywords, shallow, source):
    rows = tickets(900)
    release = keywords(([row[0] for row in rows], [f"{row[1]}|{row[2]}" for row in rows]), label_separator="|")
    predicted = privateset.load_model(release, encoder=shallow).predict([row[0] for row in tickets(60, seed=1)])
    assert release.classes == [*TOPICS, *MOODS]
    assert np.mean([names == row[1:3] for names, row in zip(predicted, tickets(60, seed=1), strict=True)]) > 0.6


@slow
def test_descriptions_are_published_and_an_unused_one_is_not(keywords, tmp_path):
    path = tmp_path / "classes.csv"
    rows = [["Label", "Description"], ["K1", "money, bills"], ["k2", "parcels"], ["k9", "ZEBRAQUARTZ"]]
    path.write_bytes(table(rows, delimiter=";", encoding="utf-8-sig"))
    release = keywords(labelled(300), describe=path, out=tmp_path / "release")
    assert release.recipe["settings"]["describe"] == {"k1": "money, bills", "k2": "parcels"}
    assert not any(b"ZEBRAQUARTZ" in content for content in contents(tmp_path / "release").values())
    with pytest.raises(privateset.InputError, match="none is among the classes"):
        keywords(labelled(300), describe={"other": "words"})


@slow
@pytest.mark.parametrize("name", ["keywords-release-1", "embeddings-release-1", "keywords-release-3"])
def test_a_stored_release_has_a_teacher_and_passes_it_on(name):
    texts, topics = labelled(60, seed=1)
    teacher = privateset.load_model(FIXTURES / name)
    assert np.mean(np.array(teacher.predict(texts)) == topics) > 0.8
    transfer = privateset.expand(FIXTURES / name, 30, progress=False)
    torch.testing.assert_close(transfer.logits, teacher.logits(transfer.texts), atol=1e-3, rtol=0)


@slow
def test_the_readme_reaches_the_figures_of_evaluate_by_every_route(taught, shallow, tmp_path, monkeypatch):
    """Each test text also has another class's word, so that the routes score unalike and none is perfect."""
    texts, topics = labelled(120, seed=1)
    words = [word for of_topic in TOPICS.values() for word in of_topic]
    texts = [f"{text} {words[7 * row % len(words)]}" for row, text in enumerate(texts)]
    test, own = texts[:90], texts[90:]
    scores = privateset.evaluate(taught, (test, topics[:90]), unlabelled=own, encoder=shallow, model=shallow)
    printed = {(score.route, score.arch): score.accuracy for score in scores if not score.matched}
    [printed["teacher", ""]] = [score.accuracy for score in scores if score.route == "teacher"]

    out = shutil.copytree(taught, tmp_path / "sent")
    shutil.copytree(shallow, out / shallow.name)
    names = run_readme(out, monkeypatch)
    learn = names["learn"]
    students = {
        ("teacher", ""): names["teacher"],
        ("transfer", "tfidf"): learn(names["tfidf"]),
        ("unlabelled", "tfidf"): learn(names["tfidf"], own),
        ("transfer", "probe"): learn(names["e5"]),
    }
    assert len({printed[route] for route in students}) > 1
    for route, student in students.items():
        accuracy = 100 * np.mean(names["classes"][student(test).argmax(1)] == topics[:90])
        assert accuracy == pytest.approx(printed[route], abs=2.3), route  # The screen drops a few of the pools' pairs.


@pytest.mark.parametrize("method", ["keywords", "fast"])
def test_predict_and_expand_take_a_release_of_text(cli, desk, tiny_methods, tiny_encoder, tmp_path, source, method):
    command, *flags = tiny_methods[method]
    assert cli(command, desk, "--eps", 8, "--out", tmp_path / "out", *flags).status == 0
    where = ["--encoder" if method == "keywords" else "--model", tiny_encoder]
    found = cli("predict", tmp_path / "out", desk / "test.csv", "--out", tmp_path / "p.csv", *where, "--json").json
    assert found["label_column"] == "predicted_label"
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert np.mean([row["predicted_label"] == row["label"] for row in rows]) > 0.6
    assert cli("expand", tmp_path / "out", "--samples", 30, "--out", tmp_path / "set", *where).status == 0
    assert privateset.load(tmp_path / "set").logits.shape == (30, 3)


def test_a_quarter_of_the_words_of_the_lists_are_fillers_that_were_not_blocked():
    pools = with_fillers([{"refund": POOL_TOTAL}, {}], Screen(["the"]))
    words = " ".join(islice(word_lists(pools, random.Random(0)), 1000)).split()
    assert np.mean([word in FILLERS for word in words]) == pytest.approx(0.25, abs=0.02)
    assert "the" not in words
    assert pools[1] == {}
