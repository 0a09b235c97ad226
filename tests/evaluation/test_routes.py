"""`evaluate` on a release with a teacher: the samples, the transfer set, unlabelled records and the teacher itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import confusion_matrix, roc_auc_score

import privateset
from privateset.evaluation import encoder_students, text, text_models
from privateset.evaluation.advice import advise
from privateset.evaluation.scoring import Score
from privateset.models import training
from privateset.models.encoders import images
from privateset.models.encoders.images import ImageEncoder
from privateset.models.probe import Probe
from privateset.models.targets import TEMPERATURE, UNLABELLED_WEIGHT, Targets
from privateset.releases import expansion
from tests.support.data import CPU, stripes
from tests.support.image_encoders import tiny_vit
from tests.support.tickets import tickets


@pytest.fixture(autouse=True)
def small_transfer_sets(monkeypatch):
    """Whatever `evaluate` and `expand` ask for, both get the same few samples."""
    for name in ("image_transfer_set", "text_transfer_set"):
        make = getattr(expansion, name)
        monkeypatch.setattr(expansion, name, lambda t, request, make=make: make(t, replace(request, samples=60)))


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return tiny_vit(tmp_path_factory.mktemp("students") / "unseen", seed=1)


def faint(count, seed):
    """Stripes under so much noise that the routes' scores differ."""
    x, y = stripes(count, seed)
    noise = np.random.default_rng(seed).normal(0, 90, x.shape)
    return (x + noise).clip(0, 255).astype(np.uint8), y


def pixels(x):
    return torch.tensor(x)[:, None] / 255


def assert_scores_these(score, logits, y):
    probabilities = torch.as_tensor(logits).double().softmax(1).numpy()
    assert score.confusion == confusion_matrix(y, probabilities.argmax(1)).tolist()
    assert score.auc == pytest.approx(roc_auc_score(y, probabilities, multi_class="ovr"), abs=2e-4)


def test_each_route_scores_what_a_receiver_gets_with_scikit_learn(made, folders, unseen):
    test, own = faint(150, seed=1), faint(40, seed=2)[0]
    written = privateset.expand(made, encoder=folders, seed=3)
    scores = privateset.evaluate(made, test, unlabelled=own, real=stripes(60), encoder=[*folders, unseen], seed=3)
    assert [(score.route, score.encoder, score.size) for score in scores] == [
        ("samples", "encoder", 9),
        ("samples", "vit", 9),
        ("samples", "unseen", 9),
        ("transfer", "unseen", len(written)),
        ("unlabelled", "unseen", 40),
        ("teacher", "encoder,vit", None),
    ]
    *_, samples, transfer, unlabelled, itself = scores
    assert samples.real == transfer.real == unlabelled.real is not None
    assert [score.hard_labels is not None for score in scores] == [False, False, False, True, True, False]

    teacher = privateset.load_model(made, encoder=folders)
    encode = ImageEncoder(unseen, 16, CPU)
    test_z = encode(pixels(test[0]))

    def student(x, logits, weights):
        z = encode(x)
        mean = z.mean(0)
        spread = (z - mean).norm(dim=1).mean()
        return Ridge(0.3).fit((z - mean) / spread, logits, weights).predict((test_z - mean) / spread)

    assert_scores_these(itself, teacher.logits(pixels(test[0])), test[1])
    assert_scores_these(transfer, student(written.x, written.logits, None), test[1])
    both = torch.cat([pixels(own), written.x])
    weights = [UNLABELLED_WEIGHT] * 40 + [1] * len(written)
    assert_scores_these(unlabelled, student(both, teacher.logits(both), weights), test[1])
    assert unlabelled.auc != transfer.auc != transfer.hard_labels.auc


def test_the_table_fits_a_terminal_and_its_last_line_names_the_best_route(cli, made, data, tiny, unseen, tmp_path):
    np.save(tmp_path / "own.npy", stripes(30, seed=5)[0])
    command = ["evaluate", made, "--test", data, "--real", data, "--unlabelled", tmp_path / "own.npy"]
    command += ["--encoder", f"{tiny['encoder']},{unseen}"]
    printed = cli(*command, "--json").json
    lines = cli(*command, "--confusion", tmp_path / "confusion.png").out.splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[-1] == printed["advice"]
    by_route = {result["route"]: result for result in printed["results"]}
    assert by_route[printed["best_route"]]["balanced_accuracy"] == max(
        result["balanced_accuracy"] for result in by_route.values()
    )
    [row] = [line.split() for line in lines if "30 unlabelled records" in line]
    own = by_route["unlabelled"]
    assert row[4] == f"{own['balanced_accuracy']:.1f}"
    assert row[8] == f"{own['hard_labels']['balanced_accuracy']:.1f}"
    assert sum("all real records" in line for line in lines) == 3


def test_no_image_is_encoded_twice_by_one_encoder(made, folders, monkeypatch):
    encoded = []
    rows_of = images.rows_of
    monkeypatch.setattr(images, "rows_of", lambda e, x, *rest: encoded.append(len(x)) or rows_of(e, x, *rest))
    scores = privateset.evaluate(made, stripes(50, 1), unlabelled=stripes(20, 2)[0], encoder=folders)
    assert [score.route for score in scores].count("unlabelled") == 2
    assert 0 < sum(encoded) <= len(folders) * (50 + 20 + 9 + 60)


def test_unlabelled_records_that_are_tested_on_are_left_out(made, folders, caplog):
    test, own = faint(60, seed=1), faint(20, seed=2)[0]
    given = {"encoder": folders, "routes": "unlabelled"}
    mixed = privateset.evaluate(made, test, unlabelled=np.concatenate([test[0][:50], own]), **given)
    assert "50 records of --unlabelled are also in --test" in caplog.text
    assert mixed == privateset.evaluate(made, test, unlabelled=own, **given)
    with pytest.raises(privateset.InputError, match="Every record of --unlabelled is also in --test"):
        privateset.evaluate(made, test, unlabelled=test[0], **given)


def test_a_transfer_set_teaches_by_its_own_logits_without_its_teacher(made, folders, data):
    written = privateset.expand(made, encoder=folders)
    [right] = privateset.evaluate(written, data, encoder=folders[0])
    written.logits = written.logits.roll(1, dims=1)
    [wrong] = privateset.evaluate(written, data, encoder=folders[0])
    assert right.route == wrong.route == "transfer"
    assert wrong.accuracy < 20 < 80 < right.accuracy


def test_a_teacher_whose_folder_is_not_given_is_left_out_unless_it_is_asked_for(cli, made, data, folders):
    command = ["evaluate", made, "--test", data, "--encoder", folders[0]]
    outcome = cli(*command, "--json")
    assert [result["route"] for result in outcome.json["results"]] == ["samples"]
    assert "The teacher is not scored" in outcome.err
    cli(*command, "--routes", "all").refused("in a folder, vit")
    cli(*command, "--unlabelled", data).refused("in a folder, vit")


def test_a_network_from_scratch_gets_the_samples_alone_unless_more_is_asked_for(made, data, folders, monkeypatch):
    monkeypatch.setattr(training.Protocol, "updates", lambda *_: 40)
    monkeypatch.setattr(encoder_students, "MAX_TAUGHT_UPDATES", 5)
    [alone] = privateset.evaluate(made, data, arch="mlp")
    assert alone.route == "samples"
    given = {"encoder": folders, "unlabelled": stripes(60, 2)[0], "routes": "unlabelled"}
    scores = privateset.evaluate(made, data, arch="finetune,mlp", **given)
    assert [score.arch for score in scores] == ["finetune", "finetune", "mlp"]
    for score in scores:
        assert min(score.accuracy, score.hard_labels.accuracy) > 70


def test_a_loaded_teacher_is_scored_as_a_model(made, data, folders):
    teacher = privateset.load_model(made, encoder=folders)
    [score] = privateset.evaluate(teacher, data)
    x, y = stripes(90, seed=1)
    assert score.route == "teacher"
    assert_scores_these(score, teacher.logits(pixels(x)), y)


def test_routes_that_a_release_lacks_are_refused(cli, release, made, data):
    cli("evaluate", release, "--test", data, "--unlabelled", data).refused("no teacher", "--unlabelled")
    cli("evaluate", release, "--test", data, "--routes", "teacher").refused("no teacher", "--routes")
    cli("evaluate", made, "--test", data, "--routes", "unlabelled").refused("go together")
    cli("evaluate", made, "--test", data, "--routes", "views").refused("--routes must be")


def test_the_routes_of_text_score_what_a_receiver_gets(cli, tiny_methods, tiny_encoder, desk, tmp_path):
    name, *flags = tiny_methods["keywords"]
    assert cli(name, desk, "--eps", 8, "--out", tmp_path / "out", *flags).status == 0
    texts, topics, *_ = zip(*tickets(60, seed=1), strict=True)
    own = [row[0] for row in tickets(30, seed=2) if row[0] not in texts]
    given = {"unlabelled": [*own, texts[0].upper()], "arch": "tfidf", "encoder": tiny_encoder}
    scores = privateset.evaluate(tmp_path / "out", (texts, topics), **given)
    assert [score.route for score in scores] == ["samples", "transfer", "unlabelled", "teacher"]
    _, _, unlabelled, itself = scores

    teacher = privateset.load_model(tmp_path / "out", encoder=tiny_encoder)
    written = privateset.expand(tmp_path / "out", encoder=tiny_encoder)
    y = [teacher.classes.index(topic) for topic in topics]
    assert_scores_these(itself, teacher.logits(texts), y)

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    z = words.fit_transform(own + written.texts)
    logits = torch.cat([teacher.logits(own), written.logits]).numpy()
    weights = [UNLABELLED_WEIGHT] * len(own) + [1] * len(written)
    assert_scores_these(unlabelled, Ridge(0.3).fit(z, logits, weights).predict(words.transform(texts)), y)
    hard = LogisticRegression(C=10, class_weight="balanced").fit(z, logits.argmax(1), weights)
    predicted = hard.predict(words.transform(texts))
    assert unlabelled.hard_labels.confusion == confusion_matrix(y, predicted).tolist()


@pytest.mark.slow
def test_texts_with_several_labels_are_scored_by_each_route_and_reported(tiny_encoder, echo, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "UNSEEN_ENCODERS", (str(tiny_encoder),))
    monkeypatch.setitem(text_models.SCHEDULES, "textcnn", (16, 1, 3))
    names = ["k1", "m1"]

    def marked(count, seed):
        rows = tickets(count, seed)
        return [row[0] for row in rows], np.array([[name in row for name in names] for row in rows], int)

    train, test = marked(300, 0), marked(60, 1)
    release = privateset.generate(
        train, 8, method="keywords", labels=names, endpoint=echo, encoder=tiny_encoder, samples=6
    )
    given = {"labels": names, "model": tiny_encoder}
    scores = privateset.evaluate(release, test, real=train, unlabelled=marked(30, 2)[0], **given)
    scores += privateset.evaluate(release, test, arch="textcnn", routes="transfer", **given)
    assert {score.route for score in scores} == {"samples", "transfer", "unlabelled", "teacher"}
    assert all(list(score.auc_by_class) == names for score in scores)

    logits = privateset.load_model(release, encoder=tiny_encoder).logits(test[0])
    [itself] = [score for score in scores if score.route == "teacher"]
    assert itself.auc == pytest.approx(roc_auc_score(test[1], logits), abs=2e-3)
    assert min(score.real.auc for score in scores if score.arch == "tfidf") > 0.95
    result = privateset.report(release, tmp_path / "page.html", train=train, test=test, arch="tfidf", **given)
    assert f"{itself.balanced_accuracy:.1f}%" in " ".join(result["findings"])


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_gradient_of_the_loss_on_logits_is_the_difference_of_softened_probabilities(multi_label):
    torch.manual_seed(0)
    logits = 3 * torch.randn(6, 4)
    student = torch.randn(3, 4, requires_grad=True)
    rows = torch.tensor([5, 0, 2])
    y = (logits > 0).long() if multi_label else logits.argmax(1)
    Targets(y, logits).loss(student, rows).backward()
    soften = torch.sigmoid if multi_label else lambda values: values.softmax(1)
    expected = TEMPERATURE * (soften(student / TEMPERATURE) - soften(logits[rows] / TEMPERATURE))
    torch.testing.assert_close(student.grad, expected)


def test_batches_have_the_classes_alike_and_follow_the_weights_within_each():
    torch.manual_seed(0)
    targets = Targets(torch.tensor([0, 0, 0, 2]), weights=torch.tensor([3.0, 1, 1, 1]))
    shares = next(targets.batches(20_000)).bincount() / 20_000
    torch.testing.assert_close(shares, torch.tensor([0.3, 0.1, 0.1, 0.5]), atol=0.015, rtol=0)


@pytest.mark.parametrize("y", [torch.arange(12) % 3, (torch.arange(36).view(12, 3) % 4 == 0).long()])
def test_a_probes_record_of_weight_2_counts_as_two_records(y):
    torch.manual_seed(0)
    z = torch.randn(12, 5)
    # The last two records have no weight, so that both fits have as many, and so the same penalty.
    weights = torch.tensor([2.0, 2, *[1] * 8, 0, 0])
    repeated = [0, 1, *range(10)]
    weighted = Probe.trained(z, Targets(y, weights=weights), 3)
    plain = Probe.fitted(z[repeated], y[repeated], 3)
    assert torch.equal(weighted(z[:10]).argmax(1), plain(z[:10]).argmax(1))
    if y.ndim == 1:
        torch.testing.assert_close(weighted(z), plain(z), atol=0.01, rtol=0)


def invented(route, balanced_accuracy, **fields):
    """A score on two classes, with an interval of 2 points to each side."""
    interval = (balanced_accuracy - 2, balanced_accuracy + 2)
    score = Score("probe", "probe", 0, balanced_accuracy, 0, [0], 50, {"a": 0, "b": 0}, [[1]], interval=interval)
    hard_labels = score if route in ("transfer", "unlabelled") else None
    return replace(score, route=route, hard_labels=hard_labels, **fields)


@pytest.mark.parametrize(
    ("figures", "route", "conclusion"),
    [
        ((60, 70, 80, 90), "teacher", "Use the teacher. For your own model, use unlabelled records."),
        (
            (60, 78, 80, 90),
            "teacher",
            "Use the teacher. For your own model, use unlabelled records or the transfer set.",
        ),
        ((60, 70, 91, 90), "unlabelled", "Use unlabelled records or the teacher."),
        ((95, 70, 80, 90), "samples", "Use the samples."),
        ((48, 50, 51, 51), None, "Use no route yet: on this test set, none surely beats guessing."),
    ],
)
def test_the_advice_names_every_route_that_the_intervals_cannot_tell_from_the_best(figures, route, conclusion):
    scores = list(map(invented, ("samples", "transfer", "unlabelled", "teacher"), figures))
    flattered = invented("samples", 99, encoder="own", matched=True)
    advice = advise([flattered, *scores])
    assert (advice.route, advice.conclusion) == (route, conclusion)
