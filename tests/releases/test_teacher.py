"""The teacher of a release of images, and the transfer set that it labels."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import privateset
from privateset.models import views
from privateset.models.encoders.images import load_encoders
from privateset.releases import transfer_size
from privateset.releases.release import seal
from tests.support.data import CPU, FIXTURES, contents, stripes
from tests.support.readmes import run_readme

CLOSE = {"atol": 2e-3, "rtol": 1e-3}


def pixels(count, seed=1):
    x, y = stripes(count, seed=seed)
    return torch.tensor(x)[:, None] / 255, torch.tensor(y)


def mean_of_heads(release, encoders, x):
    """The logits from the documented arrays of `statistics.npz`, one head at a time."""
    stored = {name: torch.tensor(value) for name, value in np.load(release / "statistics.npz").items()}
    centres = stored["centre"].split(stored["widths"].tolist())
    heads = stored["heads"].split([encoder.width + 1 for encoder in encoders], dim=1)
    total = 0
    for encoder, centre, radius, head in zip(encoders, centres, stored["radii"], heads, strict=False):
        total = total + (encoder(x) - centre) / radius @ head[:, :-1].T + 0.1 * head[:, -1]
    return (total - total.mean(1, keepdim=True)) / len(heads)


@pytest.fixture(scope="module")
def transfer(made, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("transfer") / "set"
    privateset.expand(made, 150, encoder=tiny["encoder"], out=out, progress=False)
    return out


def test_the_teacher_is_the_mean_of_the_heads_under_the_same_statement(made, folders):
    x, y = pixels(60)
    teacher = privateset.load_model(made, encoder=folders)
    torch.testing.assert_close(teacher.logits(x), mean_of_heads(made, load_encoders(folders, 16, CPU), x), **CLOSE)
    assert np.mean(np.array(teacher.predict(x)) == y.numpy().astype(str)) > 0.9
    assert teacher.guarantee == privateset.load(made).guarantee
    assert "teacher.safetensors" in json.loads((made / "privacy.json").read_text())["files"]


def test_saving_a_teacher_writes_its_whole_release(made, folders, tmp_path):
    privateset.load_model(made, encoder=folders).save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(made)


@pytest.mark.parametrize("people", [False, True])
def test_a_class_with_4_percent_of_the_records_is_still_predicted(tiny, source, people):
    x, y = stripes(3600)
    kept = (y != 2) | (np.arange(3600) < 300)
    unit = {"unit": (np.arange(3600) // 6)[kept].tolist()} if people else {}
    assert np.mean(y[kept] == 2) == 0.04
    release = privateset.distill((x[kept], y[kept]), 4, preset="pretrained", spc=1, steps=1, **unit, **tiny)
    test_x, test_y = pixels(150)
    predicted = privateset.load_model(release, encoder=tiny["encoder"]).logits(test_x).argmax(1)
    assert (predicted[test_y == 2] == 2).float().mean() > 0.8
    assert (predicted[test_y != 2] == test_y[test_y != 2]).float().mean() > 0.8


@pytest.mark.slow
def test_a_release_that_was_stored_without_a_teacher_has_one_and_passes_it_on(tmp_path):
    stored = FIXTURES / "pretrained-release-1"
    assert not (stored / "teacher.safetensors").exists()
    x, y = pixels(30)
    teacher = privateset.load_model(stored)
    encoders = teacher.predictor(None, None, None).encoders
    torch.testing.assert_close(teacher.logits(x), mean_of_heads(stored, encoders, x), **CLOSE)
    assert (teacher.logits(x).argmax(1) == y).float().mean() > 0.9

    privateset.expand(stored, 20, out=tmp_path / "set", progress=False)
    assert privateset.verify(tmp_path / "set")["questions"] == privateset.verify(stored)["questions"]
    torch.testing.assert_close(privateset.load_model(tmp_path / "set").logits(x), teacher.logits(x), **CLOSE)


def test_a_release_without_a_teacher_or_with_a_misfit_one_is_refused(cli, release, made, folders, tmp_path):
    with pytest.raises(privateset.InputError, match="--preset pretrained"):
        privateset.load_model(release)
    with pytest.raises(privateset.InputError, match="in a folder"):
        privateset.load_model(made)
    with pytest.raises(privateset.InputError, match="Leave out --arch"):
        privateset.load_model(made, arch="mlp", encoder=folders)

    damaged = shutil.copytree(made, tmp_path / "damaged")
    weights = load_file(made / "teacher.safetensors")
    for bias, words in ((torch.zeros(2), "does not fit"), (torch.full((3,), torch.nan), "NaN")):
        save_file(weights | {"head.bias": bias}, damaged / "teacher.safetensors")
        (damaged / "privacy.json").unlink()
        seal(damaged, privateset.load(made).statement)
        with pytest.raises(privateset.InputError, match=words):
            privateset.load_model(damaged, encoder=folders)


def test_a_transfer_set_is_a_release_of_the_samples_and_their_views_with_the_teachers_logits(transfer, made, folders):
    assert privateset.verify(transfer)["verified"]
    before, after = (json.loads((folder / "privacy.json").read_text()) | {"files": 0} for folder in (made, transfer))
    assert before == after
    with np.load(transfer / "coreset.npz") as arrays:
        x = torch.tensor(arrays["x"])
        logits = arrays["logits"]
        assert np.array_equal(arrays["y"], logits.argmax(1))
    assert logits.dtype == np.float32
    assert torch.equal(x[:9], privateset.load(made).x)
    assert len(x.unique(dim=0)) == 150
    torch.testing.assert_close(torch.tensor(logits), mean_of_heads(made, load_encoders(folders, 16, CPU), x), **CLOSE)
    assert torch.equal(privateset.load(transfer).logits, torch.tensor(logits))


def test_expand_follows_its_seed_and_spends_nothing(cli, transfer, made, tiny, tmp_path, source):
    command = ["expand", made, "--samples", 150, "--encoder", tiny["encoder"], "--json"]
    assert cli(*command, "--out", tmp_path / "same").json["samples"] == 150
    assert contents(tmp_path / "same") == contents(transfer)
    assert cli(*command, "--seed", 1, "--out", tmp_path / "other").status == 0
    assert not torch.equal(privateset.load(tmp_path / "other").x[9:], privateset.load(transfer).x[9:])
    assert source.draws == []


def test_expand_refuses_what_it_cannot_use(cli, transfer, made, release, tiny, tmp_path):
    own = ["--encoder", tiny["encoder"]]
    out = ["--out", tmp_path / "set"]
    cli("expand", release, *out).refused("no model", "--preset pretrained")
    cli("expand", FIXTURES / "model-1", *out).refused("privateset predict")
    cli("expand", transfer, *own, *out).refused("transfer set already")
    cli("expand", made, *own, *out, "--samples", 8).refused("from 9")
    cli("expand", made, *own, *out, "--samples", 10**6).refused("--samples")
    cli("expand", made, *own, *out, "--block", "words.txt").refused("--block")
    cli("expand", made, *own, "--out", made, "--overwrite").refused("the release itself")
    cli("expand", made, *own, "--out", made / "set").refused("inside the release")
    cli("synthesise", transfer, *own, *out).refused("transfer set")
    cli("combine", transfer, made, *out).refused("transfer set")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("shape", "side", "expected"),
    [
        ((40, 1, 112, 112), 112, 2000),
        ((40, 3, 32, 32), 32, 2000),
        ((40, 3, 112, 112), 224, 500),
        ((40, 3, 256, 256), 112, 1365),
        ((3000, 1, 8, 8), 112, 3000),
    ],
)
def test_the_default_size_falls_with_the_work_and_keeps_every_sample(shape, side, expected):
    assert transfer_size.default_images(torch.zeros(()).expand(shape), side) == expected


def test_a_pose_of_no_strength_only_zooms():
    ramp = torch.linspace(-1, 1, 129)[1::2]  # Each pixel holds its own centre's position.
    x = torch.stack([ramp.expand(64, 64), ramp[:, None].expand(64, 64)])[None]
    inner = (..., slice(4, -4), slice(4, -4))
    torch.testing.assert_close(views.posed(x, torch.zeros(1))[inner], 0.95 * x[inner], atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("is_expanded", [False, True])
def test_the_readme_reaches_the_figures_of_evaluate_by_every_route(
    made, data, folders, tiny, tmp_path, monkeypatch, is_expanded
):
    """Noise drowns most of each test image, so that the routes score unalike and none is perfect."""
    monkeypatch.setattr(transfer_size, "DEFAULT_IMAGES", 120)
    monkeypatch.setattr(transfer_size, "MIN_DEFAULT_IMAGES", 120)
    expanded = privateset.expand(made, encoder=folders, progress=False)
    out = tmp_path / "sent"
    (expanded if is_expanded else privateset.load(made)).save(out)

    x, y = pixels(120)
    x = (255 * (0.3 * x + 0.7 * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)))).byte()
    test, own = x[:90], x[90:]
    scores = privateset.evaluate(
        out, (test, y[:90]), unlabelled=own, encoder=[*folders, "timm/resnet50.a1_in1k"], progress=False
    )
    printed = {score.route: score.accuracy for score in scores if score.route == "teacher" or not score.matched}

    for folder in folders:
        shutil.copytree(folder, out / folder.name)
    names = run_readme(out, monkeypatch)
    predictions = {
        "teacher": names["teacher"](test / 255).argmax(1),
        "transfer": names["from_transfer_set"](test / 255),
        "unlabelled": names["from_unlabelled"](own / 255)(test / 255),
    }
    if not is_expanded:
        torch.testing.assert_close(names["transfer_images"], expanded.x, atol=1.01 / 255, rtol=0)
        predictions["samples"] = names["predict"](test / 255)
    assert predictions.keys() == printed.keys()
    assert len(set(printed.values())) > 1
    for route, predicted in predictions.items():
        tolerance = 5 if route == "samples" else 1.2  # That probe has another optimiser. Round-off may tip one image.
        assert 100 * float((predicted == y[:90]).float().mean()) == pytest.approx(printed[route], abs=tolerance), route
    torch.testing.assert_close(F.softmax(names["transfer_logits"], 1), expanded.logits.softmax(1), atol=0.02, rtol=0)
