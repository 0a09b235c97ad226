"""The start for images with no common layout, against scipy's transform and data whose statistics are known."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn

import privateset
from privateset.methods.matching.images import image_loop
from privateset.methods.matching.plans import START, STEPS
from privateset.methods.matching.textures import Textures, describe, lack_layout
from privateset.models.architecture import CONVNET
from privateset.models.spectra import image_of, spectrum_of
from privateset.privacy import private_data
from privateset.privacy.records import Records
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget, Event
from privateset.system.method_options import MatchingOptions
from privateset.system.processes import Team
from tests.support.data import CPU, FIXTURES, SeededSource, grains, noiseless, random_records, stripes
from tests.support.oracles import assert_close, by_record_and_person, owners, planned_fast, slow_sum


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(private_data, "Source", SeededSource)


def test_the_transform_is_scipys():
    x = torch.rand(2, 3, 5, 8)
    np.testing.assert_allclose(spectrum_of(x), dctn(x.numpy(), axes=(1, 2, 3), norm="ortho"), atol=1e-5)
    np.testing.assert_allclose(image_of(x), idctn(x.numpy(), axes=(1, 2, 3), norm="ortho"), atol=1e-5)


def test_an_image_whose_amplitude_falls_with_frequency_has_one_contrast_in_every_band():
    waves = np.hypot(*np.meshgrid(np.arange(32) / 32, np.arange(48) / 48, indexing="ij"))
    spectrum = np.array([0.02, 0.005, 0.003])[:, None, None] / np.maximum(waves, 1e-9)
    spectrum[:, 0, 0] = np.array([0.8, 0.1, -0.2]) * math.sqrt(32 * 48)
    [found] = describe(torch.tensor(idctn(spectrum, norm="ortho")).float()[None])
    np.testing.assert_allclose(found, [0.8, 0.1, -0.2, *np.log([0.02] * 5 + [0.005] * 2 + [0.003] * 2)], atol=2e-3)


@by_record_and_person
def test_the_sums_equal_a_loop_over_the_records(owner, micro_batch_size):
    records = random_records(12, owner, (3, 8, 8))
    described, people = describe(records.x), owners(records)
    root = 0.1 * torch.eye(12) + 0.01 * torch.randn(12, 12)
    textures = Textures(described[:3], root, torch.ones(3), torch.zeros(()))
    sums, products = torch.zeros(12, 3, 12), torch.zeros(12, 12, 12)
    for index, (x, y) in enumerate(zip(records.x, records.y, strict=True)):
        residual, share = torch.linalg.solve(root, describe(x[None])[0] - described[y]), people.count(people[index])
        sums[index, y], products[index] = residual / share, residual.outer(residual) / share
    query = replace(textures.query((3, 8, 8)), micro_batch_size=micro_batch_size)
    for fast, slow, part in zip(noiseless(records, query), (sums, products), query.parts, strict=True):
        assert_close(fast, slow_sum(slow, people, part.bound))


@pytest.mark.parametrize(
    ("pattern", "deviation", "expected"),
    [("none", 0, True), ("none", 0.2, True), ("none", 5, False), ("halves", 0.2, False), ("lines", 0.2, False)],
)
def test_only_means_that_are_surely_flat_lack_a_layout(pattern, deviation, expected):
    means = torch.rand(10, 3, 1, 1) + deviation * torch.randn(10, 3, 32, 32)
    means[..., {"none": slice(0), "halves": slice(16), "lines": slice(0, 32, 2)}[pattern]] += 0.15
    assert lack_layout(means, torch.full((10,), float(deviation))) == expected


def started(images, labels, state=None, rounds=6):
    """A noiseless run of one step."""
    x = torch.from_numpy(images).view(*images.shape[:3], -1).permute(0, 3, 1, 2)
    data = private_data.PrivateData(Records(x, torch.from_numpy(labels), ("a", "b", "c")), Budget(math.inf, 1e-5), CPU)
    data.plan(math.inf, 1e-5, {START: Event("gaussian", 0, 1, rounds), STEPS: Event("gaussian", 0, 0.01, 1)})
    plan = planned_fast(MatchingOptions(spc=4, steps=1), PublicSize(len(x)), data.shape, 3, 1)
    return image_loop(plan, data, [CONVNET], checkpoint=state), x / 255


def test_the_rounds_find_each_classs_mean_and_the_spread_around_it():
    images, labels = grains(1500, shape=(32, 32, 3))
    matching, x = started(images, labels, rounds=8)
    list(matching.run())
    found, described = Textures.saved_in(matching.state()), describe(x)
    means = torch.stack([described[labels == label].mean(0) for label in range(3)])
    spread = (described - means[labels]).std(0)
    assert ((found.means - means).abs() / spread).max() < 0.2
    np.testing.assert_allclose(found.root.norm(dim=1), spread, rtol=0.25)


def test_samples_have_their_classs_description_and_share_their_patterns():
    means = torch.tensor([[0.4, *[math.log(0.01)] * 5], [0.6, *[math.log(0.02)] * 5]])
    samples = Textures(means, torch.zeros(6, 6), torch.ones(2), torch.zeros(())).samples(50, (1, 64, 64))
    for own, mean in zip(samples, means, strict=True):
        np.testing.assert_allclose(describe(own).mean(0), mean, atol=0.1)
    torch.testing.assert_close(2 * (samples[0] - 0.4), samples[1] - 0.6, atol=1e-4, rtol=0)


def test_a_checkpoint_in_the_start_goes_on_as_the_whole_run_would():
    whole, part = (started(*grains(600))[0] for _ in range(2))
    list(whole.run())
    list(zip(range(3), part.run(), strict=False))
    rest, _ = started(*grains(600), part.state(), rounds=3)
    list(rest.run())
    torch.testing.assert_close(Textures.saved_in(rest.state()).means, Textures.saved_in(whole.state()).means)
    torch.testing.assert_close(rest.samples(), whole.samples(), atol=0.02, rtol=0)


def test_a_checkpoint_of_format_1_with_textures_resumes_from_them(tmp_path):
    folder = shutil.copytree(FIXTURES / "textures-1.unfinished", tmp_path / "out.unfinished")
    saved = np.load(folder / "checkpoint.npz")["textures/means"]
    given = {"spc": 2, "steps": 1, "progress": False, "out": tmp_path / "out", "resume": True}
    coreset = privateset.distill(grains(900, shape=(8, 8)), 10, **given)
    assert coreset.recipe["settings"]["textures"] is True
    np.testing.assert_allclose(coreset.x.view(3, -1).mean(1), saved[:, 0], atol=0.02)


@pytest.mark.parametrize(("make", "leaders"), [(grains, False), (stripes, True)])
def test_a_process_takes_the_leaders_start_and_not_its_own(monkeypatch, make, leaders):
    monkeypatch.setattr(Team, "gather", lambda _, own: [leaders, own])
    matching, _ = started(*make(900))
    next(matching.run())
    assert (Textures.saved_in(matching.state()) is not None) is leaders


@pytest.mark.parametrize("shape", [(8, 8), (70, 20, 3)])
@pytest.mark.parametrize(("make", "textured"), [(grains, True), (stripes, False)])
def test_the_release_says_which_start_it_had(make, textured, shape):
    coreset = privateset.distill(make(900, shape=shape), 10, preset="fast", spc=2, steps=1, progress=False)
    assert coreset.recipe["settings"]["textures"] is textured
    assert 0 <= coreset.x.min() < coreset.x.max() <= 1


@pytest.mark.slow
def test_a_network_learns_textures_from_the_release():
    coreset = privateset.distill(grains(1500), 2, steps=5, progress=False)
    assert privateset.evaluate(coreset, grains(300, 1), augment="none", progress=False)[0].accuracy > 80
