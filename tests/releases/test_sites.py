"""Joining the teachers and the statistics of several sites, or of a course's tasks."""

import json
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import privateset
from privateset.methods.joining import Site, joined_head, weights_of
from privateset.methods.pretrained.joining import joined_statistics
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.teacher import teacher_weights
from privateset.privacy import private_data
from tests.support.data import SeededSource, stripes
from tests.support.tickets import tickets

NAMES = np.array(["ash", "birch", "cedar", "elm"])


def site(seed, labels, tiny, eps=8, count=800, **options):
    x, y = stripes(count, seed, shape=(8, 8), classes=4)
    kept = np.isin(y, labels)
    data = x[kept], NAMES[y[kept]]
    with patch.object(private_data, "Source", partial(SeededSource, seed)):
        return privateset.distill(data, eps, spc=1, steps=1, progress=False, **tiny | options)


def recalls(release, tiny):
    x, y = stripes(400, 99, shape=(8, 8), classes=4)
    answers = np.array(privateset.load_model(release, encoder=tiny["encoder"]).predict(x[:, None]))
    return [100 * np.mean(answers[y == label] == name) for label, name in enumerate(NAMES)]


@pytest.fixture(scope="module")
def sites(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    site(1, [0, 1, 2], tiny, out=folder / "north")
    site(2, [1, 2, 3], tiny, out=folder / "south")
    return folder / "north", folder / "south"


def test_heads_that_agree_are_joined_exactly_whatever_each_adds_to_all_its_classes():
    truth = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
    truth -= truth.mean(0)
    sites = [Site(torch.tensor([0, 1, 2]), torch.ones(3)), Site(torch.tensor([3, 1]), torch.tensor([5.0, 2.0]))]
    joined = joined_head(sites, [truth[[0, 1, 2]] + 7, truth[[3, 1]] - 3], by_means=truth)
    torch.testing.assert_close(joined, truth, atol=1e-3, rtol=0)
    assert weights_of(sites, 4)[:, 1].tolist() == pytest.approx([1 / 5, 4 / 5])


def test_the_joined_release_knows_every_class_and_serves_every_command(cli, sites, tiny, tmp_path):
    both = tmp_path / "both"
    assert cli("combine", *sites, "--disjoint", "--out", both, "--json").json["epsilon"] == 8
    assert min(recalls(both, tiny)) > 70
    assert recalls(sites[0], tiny)[3] == 0

    encoder = ["--encoder", tiny["encoder"], "--json"]
    assert cli("expand", both, "--samples", 20, "--out", tmp_path / "set", *encoder).json["samples"] == 20
    assert cli("synthesise", both, "--spc", 2, "--steps", 1, "--out", tmp_path / "new", *encoder).json["samples"] == 8
    for name in ("both", "set", "new"):
        assert cli("verify", tmp_path / name, "--json").json["epsilon"] == pytest.approx(8)
        assert "disjoint" in json.loads((tmp_path / name / "privacy.json").read_text())["public"]
    assert recalls(tmp_path / "new", tiny) == recalls(both, tiny)


def test_a_small_noisy_site_does_the_joined_teacher_no_harm(tiny):
    large = site(1, range(4), tiny)
    noisy = site(2, range(4), tiny, eps=0.2, count=120)
    joined = privateset.combine([noisy, large])
    assert joined.epsilon == pytest.approx(8.2)
    assert np.mean(recalls(noisy, tiny)) < np.mean(recalls(large, tiny)) - 15
    assert np.mean(recalls(joined, tiny)) > np.mean(recalls(large, tiny)) - 2


def test_people_add_up_unless_they_are_declared_disjoint(tiny):
    parts = [site(seed, range(4), tiny, eps=2, unit=(np.arange(800) // 2).tolist()) for seed in (1, 2)]
    assert privateset.combine(parts).epsilon == 4
    declared = privateset.combine(parts, disjoint=True)
    assert declared.epsilon == 2
    assert "no person went into two" in declared.guarantee


def test_other_encoders_and_a_release_in_disguise_are_refused(cli, sites, tiny, folders, tmp_path):
    north, south = sites
    remade = privateset.synthesise(north, 2, steps=1, encoder=tiny["encoder"], progress=False)
    transfer = privateset.expand(south, samples=10, encoder=tiny["encoder"], progress=False)
    for other, words in [
        (site(3, range(4), tiny, encoder=folders[0]), "encoder at 16 pixels, vit at 16 pixels, and the other encoder"),
        (site(3, range(4), tiny, encoder_size=24), "at 24 pixels"),
        (remade, "same release"),
        (privateset.combine(sites), "same release"),
        (transfer, "is a transfer set"),
    ]:
        with pytest.raises(privateset.InputError, match=words):
            privateset.combine([north, other])


@pytest.mark.parametrize("name", ["heads", "clusters", "widths", "centre"])
def test_a_strangers_misshapen_statistics_are_refused(sites, name):
    forged = privateset.load(sites[1])
    forged.statistics = {**forged.statistics, name: forged.statistics[name][..., :-1]}
    with pytest.raises(privateset.InputError, match=r"statistics\.npz does not fit"):
        privateset.combine([sites[0], forged])


def test_a_courses_teacher_tells_apart_classes_that_no_task_had_together(tiny, brief, tmp_path, source):
    x, y = stripes(1200, shape=(8, 8), classes=4)
    data = x, NAMES[y]
    options = {"tasks": 2, "spc": 1, "steps": 1, "eval_arch": "mlp", "progress": False, "out": tmp_path / "course"}
    privateset.continual(data, data, 8, **options, **tiny)
    assert np.mean(recalls(tmp_path / "course", tiny)) > 70


@pytest.mark.slow
def test_two_desks_with_different_topics_make_one_teacher(shallow, echo, tmp_path, source):
    options = {
        "method": "keywords",
        "samples": 4,
        "drafts": 1,
        "encoder": shallow,
        "endpoint": echo,
        "about": "tickets",
    }
    for seed, missing in enumerate(("k1", "k3")):
        texts, topics, *_ = zip(*(row for row in tickets(600, seed) if row[1] != missing), strict=True)
        privateset.generate((list(texts), list(topics)), 8, out=tmp_path / missing, progress=False, **options)
    both = privateset.combine([tmp_path / "k1", tmp_path / "k3"], disjoint=True, out=tmp_path / "both")

    texts, topics, *_ = zip(*tickets(90, seed=5), strict=True)
    answers = privateset.load_model(tmp_path / "both", encoder=shallow).predict(list(texts))
    assert np.mean(np.array(answers) == topics) > 0.9
    assert set(privateset.expand(both, samples=60, encoder=shallow, progress=False).y.tolist()) == {0, 1, 2}
    new = privateset.synthesise(both, 2, encoder=shallow, endpoint=echo, progress=False)
    assert new.y.tolist() == [0, 0, 1, 1, 2, 2]


def test_classes_that_never_met_are_told_apart_across_the_spread_within_them():
    """The means of 0 and 2 differ most along the first axis, along which every class is spread far wider."""
    means = torch.tensor([[0, 0, 0], [0, 0, 0.3], [0.5, 0.2, 0], [0.5, 0.2, 0.3]])
    clusters = means[:, None] + torch.tensor([[0.6, 0, 0], [-0.6, 0, 0]])
    head = torch.tensor([[0, 0, -30, 45], [0, 0, 30, -45.0]])
    labels = torch.arange(4).view(2, 2)
    by_site = [
        Statistics(torch.zeros(3), torch.ones(1), clusters[own], torch.ones(2, 2), head, torch.tensor([3]))
        for own in labels
    ]
    joined = joined_statistics([Site(own, torch.ones(2)) for own in labels], by_site, 4, 1)
    teacher = teacher_weights(joined, 1)
    answers = (clusters @ teacher["head.weight"].T + teacher["head.bias"]).argmax(2)
    assert answers.tolist() == [[0, 0], [1, 1], [2, 2], [3, 3]]
