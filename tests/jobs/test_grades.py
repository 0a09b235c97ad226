"""`--ordered` and `--bins`."""

import csv
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import cohen_kappa_score

import privateset
from privateset.methods.pretrained import queries
from privateset.methods.text.teacher import queries as text_queries
from privateset.methods.text.teacher.balance import Balance
from privateset.methods.text.teacher.space import Space, Whitening
from privateset.models.order import smoother
from tests.support.data import noiseless, picture, random_records, table, write_files
from tests.support.leaks import check_replay
from tests.support.oracles import assert_close, by_record_and_person, owners, slow_sum


def discs(grades, seed=0):
    """Bytes (N, 8, 8) with a disc whose radius rises with the grade."""
    random = np.random.default_rng(seed)
    distance = np.hypot(*np.meshgrid(np.arange(8) - 3.5, np.arange(8) - 3.5))
    radii = 0.8 + 0.8 * np.asarray(grades) + random.normal(0, 0.2, len(grades))
    return (150 * (radii[:, None, None] - distance).clip(0, 1) + random.integers(0, 60, (len(grades), 8, 8))).astype(
        "u1"
    )


def test_the_smoother_keeps_a_straight_line_and_is_the_penalised_least_squares():
    weights = torch.tensor([1.0, 4, 2, 2, 1])
    line = torch.arange(5.0)
    torch.testing.assert_close(smoother(weights) @ line, line, atol=1e-5, rtol=0)
    values = torch.tensor([0.0, 3, -1, 2, 5])
    smooth = (smoother(weights) @ values).requires_grad_()
    loss = (weights / weights.mean() * (smooth - values) ** 2).sum() + 2 * smooth.diff(n=2).square().sum()
    assert torch.autograd.grad(loss, smooth)[0].abs().max() < 1e-4


@by_record_and_person
def test_the_ordered_heads_sums_equal_autograd_on_one_record_at_a_time(owner, micro_batch_size):
    records = random_records(12, owner)
    records = replace(records, x=records.x.flatten(1)[:, :10] - 0.5)
    people = owners(records)
    head = torch.randn(3, 11, generator=torch.Generator().manual_seed(0)).requires_grad_()
    matrix = smoother(torch.ones(3))
    of_images = []
    of_texts = []
    for x, y, person in zip(records.x, records.y, people, strict=True):
        for rows, bias in ((of_images, 0.1), (of_texts, text_queries.BIAS)):
            inputs = F.pad(x, (0, 1), value=bias)
            gradient = matrix.T @ torch.autograd.grad(F.cross_entropy(head @ inputs, y), head)[0]
            if rows is of_texts:
                gradient *= min(1, 0.3 * inputs.norm() / gradient.norm())
            rows.append(gradient.flatten() / math.sqrt(people.count(person)))

    space = Space(Whitening(torch.eye(10)[:1], torch.ones(1)), torch.zeros(10), torch.ones(()))
    balance = replace(Balance.of_classes(torch.ones(3)), weights=torch.ones(3), smoother=matrix)
    for query, rows in (
        (queries.head_query([head.detach()], torch.zeros(3), lambda x: [x], matrix), of_images),
        (text_queries.head_query(space, head.detach(), balance, False), of_texts),
    ):
        [total] = noiseless(records, replace(query, micro_batch_size=micro_batch_size))
        assert_close(total.view(1, -1), slow_sum(torch.stack(rows), people, query.parts[0].bound))


@pytest.mark.slow
def test_the_replay_of_ordered_classes(cli, tmp_path, monkeypatch, flags):
    check_replay(cli, tmp_path, monkeypatch, " ".join(["distill --spc 1 --steps 1 --ordered", *map(str, flags)]))


def test_a_rare_grade_is_predicted_and_every_route_has_kappa_and_the_mean_error(tiny, source):
    names = np.array(["none", "mild", "bad", "worst"])
    y = np.repeat([0, 1, 2, 3], [1000, 800, 600, 100])
    test_y = np.arange(200) % 4
    test = discs(test_y, seed=1), names[test_y]
    options = {"spc": 1, "steps": 1, "progress": False, **tiny}
    release = privateset.distill((discs(y), names[y]), 4, ordered=True, classes=names.tolist(), **options)
    assert release.classes == names.tolist()

    teacher = privateset.load_model(release, encoder=tiny["encoder"])
    answers = teacher.logits(test[0][:, None]).argmax(1).numpy()
    assert np.mean(answers[test_y == 3] == 3) > 0.5
    scores = privateset.evaluate(release, test, routes="samples,teacher", encoder=tiny["encoder"], progress=False)
    assert all(0 < score.kappa <= 1 for score in scores)
    [score] = [score for score in scores if score.route == "teacher"]
    assert score.kappa == pytest.approx(cohen_kappa_score(test_y, answers, weights="quadratic"))
    assert score.mae == pytest.approx(np.abs(answers - test_y).mean())


def test_numbers_are_ordered_by_value_and_names_need_their_order():
    x = discs(np.arange(120) % 3)
    assert list(privateset.inspect((x, ["10", "-1", "2.5"] * 40), ordered=True)["classes"]) == ["-1", "2.5", "10"]
    with pytest.raises(privateset.InputError, match="--ordered needs --classes"):
        privateset.inspect((x, ["low", "mid", "high"] * 40), ordered=True)


def test_a_measurement_is_refused_without_bins_and_with_them_predicted_as_a_value(cli, flags, tiny, tmp_path, source):
    ages = np.random.default_rng(0).uniform(0, 60, 600).round(1)
    ages[:2] = 20, 40
    write_files(tmp_path / "in", {f"{row}.png": picture(x) for row, x in enumerate(discs(ages / 15))})
    listing = tmp_path / "in" / "list.csv"
    listing.write_bytes(table([["path", "label"], *([f"{row}.png", age] for row, age in enumerate(ages))]))
    run = ["--eps", 8, "--spc", 1, "--steps", 1, "--out", tmp_path / "out", *flags]
    cli("distill", listing, *run).refused("--bins")
    cli("distill", listing, "--bins", "40,20", *run).refused("rising numbers")

    counts = cli("inspect", listing, "--bins", "20,40", "--json").json["classes"]
    assert list(counts) == ["under 20", "20 to under 40", "40 and over"]
    assert list(counts.values()) == np.bincount(np.digitize(ages, [20, 40])).tolist()
    assert cli("distill", listing, "--bins", "20,40", *run).status == 0
    encoder = ["--encoder", tiny["encoder"]]
    assert cli("predict", tmp_path / "out", listing, "--out", tmp_path / "p.csv", *encoder).status == 0
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text(encoding="utf-8-sig").splitlines()))
    values = [float(row["value"]) for row in rows]
    assert values[0] == pytest.approx(np.dot([float(rows[0][f"p_{name}"]) for name in counts], [10, 30, 50]), rel=1e-4)
    assert np.abs(values - ages).mean() < np.abs(30 - ages).mean() / 1.5
    scores = cli("evaluate", tmp_path / "out", "--test", listing, "--routes", "teacher", *encoder, "--json").json
    assert scores["results"][0]["kappa"] > 0.6


@pytest.mark.parametrize(
    ("last_row", "words"),
    [(["Total", 812], "sum up"), (["late", "1,5"], "has a comma"), (["late", "n/a"], "not a number")],
)
def test_a_row_with_no_plain_measurement_is_named(cli, tmp_path, last_row, words):
    (tmp_path / "a.csv").write_bytes(table([["text", "label"], *([f"note {n}", n] for n in range(40)), last_row]))
    cli("inspect", tmp_path / "a.csv", "--bins", 20).refused(words, "42")
