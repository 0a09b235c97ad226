import numpy as np
import pytest
import torch

import privateset
from privateset.methods import merf
from privateset.methods.labels import proportional_labels
from privateset.privacy import private_data
from tests.support.data import SeededSource, stripes


def test_the_features_are_unit_vectors_that_estimate_the_gaussian_kernel():
    torch.manual_seed(0)
    x = torch.rand(5, 1, 4, 4)
    features = merf.fourier_features(x, torch.randn(16, 50_000) / 1.5)
    kernel = torch.exp(-torch.cdist(x.flatten(1), x.flatten(1)).square() / (2 * 1.5**2))
    torch.testing.assert_close(features @ features.T, kernel, atol=0.015, rtol=0)
    torch.testing.assert_close(features.norm(dim=1), torch.ones(5))


def test_samples_follow_the_shares_and_no_class_is_left_out():
    assert proportional_labels(103, [900, 100, 1e-3]).bincount().tolist() == [91, 11, 1]
    assert proportional_labels(3, [900, 100, 1]).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_the_generator_learns_each_class_and_their_noisy_shares(monkeypatch):
    monkeypatch.setattr(private_data, "Source", SeededSource)
    monkeypatch.setattr(merf, "UPDATES", 120)
    x, y = stripes(6000, shape=(8, 8), classes=2)
    keep = (y == 0) | (np.arange(6000) < 2000)
    coreset = privateset.generate((x[keep], y[keep]), 5, method="merf", samples=200)
    assert coreset.y.bincount().tolist() == pytest.approx([150, 50], abs=3)
    for label in range(2):
        assert np.abs(coreset.x[coreset.y == label].mean(0)[0].numpy() - x[y == label].mean(0) / 255).mean() < 0.06


@pytest.mark.parametrize("shape", [(9, 13), (40, 70, 3)])
def test_any_shape_gives_a_release_that_verifies(cli, brief, tmp_path, shape):
    x, y = stripes(90, shape=shape)
    np.savez(tmp_path / "own.npz", x=x, y=y)
    command = ["generate", tmp_path / "own.npz", "--method", "merf", "--eps", 1, "--samples", 70]
    assert cli(*command, "--out", tmp_path / "out", "--json").json["samples"] == 70
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] == pytest.approx(1)
    found = privateset.load(tmp_path / "out").x
    assert found.shape == (70, 3 if shape[2:] else 1, *shape[:2])
    assert 0 <= found.min() < found.max() <= 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--method"),
        ("--method gan", "--method"),
        ("--method merf --samples 0", "--samples"),
        ("--method merf --samples 2", "one a class"),
        ("--method merf --samples 2000000", "1,000,000"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(cli, data, tmp_path, flags, named):
    cli("generate", data, "--eps", 1, "--out", tmp_path / "out", *flags.split()).refused(named)
    assert list(tmp_path.iterdir()) == []
