"""`evaluate` on releases of images, and the training that it rests on."""

import copy
from dataclasses import replace
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import privateset
from privateset.models import training
from privateset.system.command_options import EvaluationOptions
from privateset.system.reading_flags import PEOPLE, READING
from tests.support.data import stripes


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(training.Protocol, "updates", lambda *_: 2)


@pytest.mark.parametrize(
    ("name", "channels", "epochs", "narrow"),
    [("quick", 1, 300, True), ("paper", 1, 1000, False), ("paper", 3, 300, False), ("dsa", 3, 1000, False)],
)
def test_the_protocols(name, channels, epochs, narrow):
    protocol = training.protocol_for(name, channels)
    assert protocol.narrow == narrow
    assert [protocol.updates(size) / epochs for size in (100, 500, 60_000)] == [1, 2, 4]


def test_training_is_the_protocols_sgd_written_out():
    torch.manual_seed(0)
    x = torch.rand(70, 3, 28, 28)
    y = torch.arange(70) % 3
    network = nn.Sequential(nn.Flatten(), nn.Linear(2352, 3))
    slow = copy.deepcopy(network)
    protocol = replace(training.protocol_for("paper", 3), epochs=4)
    training.train(network, x, y, protocol, training.Normaliser.of(x), True, lambda: None)
    x = (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True)
    speeds = [0, 0]
    for rate in (0.01, 0.01, 0.001, 0.001):
        for index, gradient in enumerate(torch.autograd.grad(F.cross_entropy(slow(x), y), slow.parameters())):
            weight = list(slow.parameters())[index].data
            speeds[index] = 0.9 * speeds[index] + gradient + 5e-4 * weight
            weight -= rate * speeds[index]
    torch.testing.assert_close(network.state_dict(), slow.state_dict(), atol=2e-7, rtol=1e-4)


@pytest.mark.slow
def test_one_command_prints_the_cross_architecture_table(cli, release, data, short):
    names = ["convnet", "lenet", "alexnet", "vgg11", "resnet18", "mlp"]
    printed = cli("evaluate", release, "--test", data, "--arch", "all", "--runs", 2, "--json").json
    assert [(result["arch"], len(result["accuracies"])) for result in printed["results"]] == [(n, 2) for n in names]
    text = cli("evaluate", release, "--test", data, "--arch", "all", "--runs", 2).out
    for result in printed["results"]:
        assert f"{result['arch']} {result['accuracy']:.1f} ± {result['std']:.1f}" in " ".join(text.split())
    assert all(words in text for words in ("quick protocol", "majority class", "not private"))


def test_a_test_set_is_matched_by_class_name(release):
    x, y = stripes(90, seed=2)
    [score] = privateset.evaluate(release, (x[y > 0], y[y > 0]), arch="mlp", augment="none")
    assert list(score.per_class) == ["1", "2"]
    assert score.accuracy > 90
    with pytest.raises(privateset.InputError, match="'3' is not a class of the release"):
        privateset.evaluate(release, (x, y + 1))


@pytest.mark.slow
def test_the_real_baseline_trains_on_the_real_labels_and_both_are_drawn(cli, release, data, tmp_path):
    x, y = stripes(60)
    np.savez(tmp_path / "wrong.npz", x=x, y=(y + 1) % 3)
    flags = ["--real", tmp_path / "wrong.npz", "--confusion", tmp_path / "c.png", "--arch", "mlp", "--augment", "none"]
    printed = cli("evaluate", release, "--test", data, *flags, "--json").json
    [result] = printed["results"]
    assert result["real"]["accuracy"] < 10 < 90 < result["accuracy"]
    assert printed["private"] is False
    assert printed["majority"] == pytest.approx(100 / 3)
    with Image.open(tmp_path / "c.png") as picture:
        assert picture.width > 1.5 * picture.height


def test_test_images_are_converted_as_the_records_were():
    x, y = stripes(300, shape=(24, 24, 3))
    coreset = privateset.distill((x * 8.0, y), 8, spc=1, steps=1, size=12, channels=1, range=(0, 2040))
    x, y = stripes(60, 1, shape=(30, 30, 3))
    assert privateset.evaluate(coreset, (x * 8.0, y), arch="mlp", augment="none")[0].accuracy > 90


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--runs 0", "--runs"),
        ("--augment blur", "--augment"),
        ("--normalise 0.5,0", "--normalise"),
        ("--normalise 0.5", "--normalise"),
        ("--size 20", "--size 16x16"),
        ("--real nowhere", "nowhere"),
        ("--confusion {release}/c.png", "inside the release"),
        ("--confusion c.jpg", ".png"),
    ],
)
def test_bad_flags_are_refused(cli, release, data, flags, words):
    cli("evaluate", release, "--test", data, *flags.format(release=release).split()).refused(words)


def test_the_release_may_be_named_and_an_unknown_keyword_is_a_type_error(release, data, short):
    [score] = privateset.evaluate(release=release, test=data, arch="mlp", progress=False)
    assert score.arch == "mlp"
    with pytest.raises(TypeError, match="unexpected keyword argument 'run'"):
        privateset.evaluate(release, data, run=2)


def test_a_type_checker_is_shown_exactly_the_options():
    [keywords] = get_args(get_type_hints(privateset.evaluate)["keywords"])
    assert set(keywords.__annotations__) == {*EvaluationOptions.names(), *READING, *PEOPLE}
