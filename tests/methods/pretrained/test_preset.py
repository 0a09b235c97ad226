"""The pretrained preset, `synthesise` and the probes, as a holder and a receiver use them."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import privateset
from privateset.evaluation import encoder_students
from privateset.evaluation.baselines import as_many
from privateset.methods.pretrained.statistics import Statistics, denoised
from privateset.methods.pretrained.synthesis import Synthesis, SynthesisConfig
from privateset.models.encoders.images import ImageEncoder, load_encoders
from privateset.releases.release import seal
from tests.support.cards import run_card
from tests.support.data import CPU, FIXTURES, contents, stripes
from tests.support.image_encoders import RESNET, tiny_vit

PRESET = ["--preset", "pretrained", "--eps", 4, "--spc", 1, "--steps", 1]


def test_a_release_names_its_encoders_and_trains_a_probe_on_each(cli, made, data, folders, tiny, tmp_path):
    assert "statistics.npz" in json.loads((made / "privacy.json").read_text())["files"]
    models = json.loads((made / "privacy.json").read_text())["public"]["models"]
    assert models == [f"{folder.name}@{ImageEncoder(folder, 16, CPU).fingerprint}" for folder in folders]
    copy, other = shutil.copytree(folders[0], tmp_path / "copy"), tiny_vit(tmp_path / "vit", seed=1)
    command = ["evaluate", made, "--test", data, "--real", data, "--encoder", f"{copy},{other}"]
    own, unseen = cli(*command, "--json").json["results"]
    assert [(r["arch"], r["encoder"], r["matched"]) for r in (own, unseen)] == [
        ("probe", "copy", True),
        ("probe", "vit", False),
    ]
    assert 80 < own["interval"][0] <= own["balanced_accuracy"] <= own["interval"][1] <= 100
    assert own["auc"] > 0.95
    assert len(own["real_subset"]["accuracies"]) == 8
    assert own["real"]["accuracy"] > 95
    assert "probe on vit, unseen" in cli(*command, "--confusion", tmp_path / "confusion.png").out
    cli("evaluate", made, "--test", data).refused("in a folder", "--encoder encoder,vit")


def test_without_noise_the_statistics_are_those_of_the_records(tiny, folders):
    x, y = stripes(300)
    found = privateset.distill((x, y), math.inf, preset="pretrained", spc=1, steps=1, **tiny).statistics
    rows = found["centre"] + found["clusters"] * found["radii"].repeat_interleave(found["widths"])
    means = (F.normalize(found["sizes"], p=1)[..., None] * rows).sum(1).split(found["widths"].tolist(), 1)
    pixels = torch.tensor(x)[:, None] / 255
    blocks = *(encoder(pixels) for encoder in load_encoders(folders, 16, CPU)), F.adaptive_avg_pool2d(pixels, 14)
    for ours, block in zip((*means[:2], means[-1]), blocks, strict=True):
        true = torch.stack([block[y == label].flatten(1).mean(0) for label in range(3)])
        assert (ours - true).norm() < 0.1 * (true - true.mean(0)).norm()  # Clipping weights the records a little.


def test_denoising_recovers_rows_of_low_rank_and_makes_nothing_of_noise():
    torch.manual_seed(0)
    rows, deviations = torch.randn(40, 3) @ torch.randn(3, 900), torch.linspace(1, 2, 40)[:, None]
    noise = deviations * torch.randn(40, 900)
    assert (denoised(rows + noise, deviations) - rows).norm() < 1.1 * math.sqrt(3 / 40) * noise.norm()
    assert denoised(noise, deviations).norm() < 0.03 * noise.norm()
    torch.testing.assert_close(denoised(rows, 1e-6 * deviations), rows, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("shape", "classes", "count", "eps"),
    [((32, 32, 3), 100, 2000, 8), ((224, 100), 2, 40, 1), ((8, 9, 3), 2, 40, 0.01), ((16, 16), 3, 60, 1e4)],
)
def test_any_shape_number_of_classes_and_budget_gives_images(tiny, shape, classes, count, eps):
    given = stripes(count, shape=shape, classes=classes)
    x = privateset.distill(given, eps, preset="pretrained", spc=2, steps=1, **tiny).x
    assert x.shape == (2 * classes, 3 if len(shape) == 3 else 1, *shape[:2])
    assert 0 <= x.min() < x.max() <= 1


def test_people_with_uneven_classes_give_a_probe_that_treats_the_classes_alike(data, tiny, source):
    x, y = stripes(3000)
    kept = (y == 0) | (np.arange(3000) < 600)
    people = [f"{label} {index // 15}" for index, label in enumerate(y)]
    given = {"unit": np.array(people)[kept].tolist(), "preset": "pretrained", "spc": 2, "steps": 30, **tiny}
    found = privateset.distill((x[kept], y[kept]), 8, **given)
    assert min(privateset.evaluate(found, data, encoder=tiny["encoder"])[0].per_class.values()) > 70


def test_synthesise_repeats_a_run_and_makes_more_under_the_same_statement(cli, made, tiny, data, tmp_path):
    first, out = privateset.load(made), tmp_path / "more"
    assert torch.equal(privateset.synthesise(made, 3, steps=30, encoder=tiny["encoder"]).x, first.x)
    command = ["synthesise", made, "--spc", 7, "--steps", 20, "--size", 24, "--encoder", tiny["encoder"], "--out", out]
    assert cli(*command, "--json").json["samples"] == 21
    before, after = (json.loads((folder / "privacy.json").read_text()) | {"files": 0} for folder in (made, out))
    assert before == after
    assert cli("verify", out).status == 0
    assert privateset.load(out).x.shape == (21, 1, 24, 24)
    assert contents(out)["statistics.npz"] == contents(made)["statistics.npz"]
    assert privateset.evaluate(out, data, encoder=tiny["encoder"])[0].accuracy > 80
    cli(*command).refused("already exists")


@pytest.mark.parametrize(("steps", "rate"), [(480, 0.01), (120, 0.01), (60, 0.01 * math.sqrt(2)), (1, 0.02)])
def test_a_shorter_run_takes_larger_steps_up_to_twice_as_large(made, folders, steps, rate):
    """Adam's first step moves each value by its learning rate."""
    coreset = privateset.load(made)
    settings = coreset.recipe["settings"]
    config = SynthesisConfig((1, 16, 16), tuple(settings["thumbnail"]), 1, steps, "pixels", 0)
    synthesis = Synthesis(Statistics.of(coreset.statistics, settings, 3), load_encoders(folders, 16, CPU), config, {})
    next(synthesis.run())
    assert synthesis._prior.levels[0].abs().median().item() == pytest.approx(rate, rel=1e-3)


def test_synthesise_refuses_what_it_cannot_use(cli, made, release, folders, tiny, tmp_path):
    out, own = ["--out", tmp_path / "more"], ["--encoder", tiny["encoder"]]
    cli("synthesise", release, *out).refused("keeps no statistics")
    cli("synthesise", made, *out, "--encoder", folders[0]).refused("other encoders")
    cli("synthesise", made, *out, *own, "--spc", 0).refused("--spc")
    cli("synthesise", made, *own, "--out", made, "--overwrite").refused("the release itself")
    damaged, arrays = shutil.copytree(made, tmp_path / "damaged"), dict(np.load(made / "statistics.npz"))
    for change, words in (
        ({"radii": arrays["radii"][1:]}, "does not fit"),
        ({"radii": arrays["radii"] * np.nan}, "NaN"),
    ):
        np.savez(damaged / "statistics.npz", **arrays | change)
        (damaged / "privacy.json").unlink()
        seal(damaged, privateset.load(made).statement)
        cli("synthesise", damaged, *out, *own).refused(words)
    assert not (tmp_path / "more").exists()


def test_a_course_keeps_each_tasks_statistics(four, tiny, brief):
    given = {"preset": "pretrained", "spc": 2, "steps": 2, "eval_arch": "mlp", "order": "3,0,2,1", **tiny}
    coreset = privateset.continual(four, four, 8, tasks=2, baselines="dpsgd", **given).coreset
    assert torch.equal(privateset.synthesise(coreset, 2, steps=2, encoder=tiny["encoder"]).x, coreset.x)
    scores = privateset.evaluate(coreset, four, encoder=tiny["encoder"], routes="samples")
    assert [found.matched for found in scores] == [True, True]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("--encoder MISSING", "Cannot load --encoder"),
        ("--encoder EMPTY", "Cannot load --encoder"),
        ("--encoder FIRST,FIRST", "twice"),
        ("--encoder FIRST,", "between commas"),
        ("--encoder-size 4", "--encoder-size"),
        ("--arch mlp", "Leave out --arch"),
        ("--batch-size 9", "Leave out --batch-size"),
        ("--preset fast --encoder FIRST", "--preset pretrained"),
    ],
)
def test_a_refusal_spends_and_leaves_nothing(cli, data, folders, tmp_path, source, given, words):
    for name, path in (("MISSING", tmp_path / "missing"), ("EMPTY", tmp_path), ("FIRST", folders[0])):
        given = given.replace(name, str(path))
    files = ["--out", tmp_path / "release", "--ledger", tmp_path / "ledger.json"]
    cli("distill", data, *PRESET, *files, *given.split()).refused(words)
    assert contents(tmp_path) == {}
    assert source.draws == []


def test_a_network_of_timm_that_shows_no_stages_serves_too(data, tmp_path, monkeypatch):
    import timm

    monkeypatch.delattr(timm.models.DenseNet, "forward_intermediates", raising=False)
    given = {"growth_rate": 4, "block_config": (1, 1)}
    model = timm.create_model("densenet121", **given)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=given, safe_serialization=True)
    found = privateset.distill(data, 8, preset="pretrained", spc=1, steps=1, encoder=tmp_path, encoder_size=16)
    assert found.statistics["widths"].tolist() == [model.num_features, 14 * 14]


def test_an_encoder_that_mixes_images_is_refused(folders, monkeypatch):
    monkeypatch.setattr(torch.nn.BatchNorm2d, "train", lambda self, mode: self)
    monkeypatch.setattr(torch.nn.BatchNorm2d, "forward", lambda self, x: x - x.mean((0, 2, 3), keepdim=True))
    with pytest.raises(privateset.InputError, match="cannot be shown private records"):
        ImageEncoder(folders[0], 16, CPU)


def test_flags_for_other_data_or_networks_are_refused(cli, data, release, folders, tmp_path):
    (table := tmp_path / "t.csv").write_text("text,label\n" + "".join(f"thing {n},{'ab'[n % 2]}\n" for n in range(60)))
    out, encoder = ["--out", tmp_path / "release"], ["--encoder", folders[0]]
    cli("distill", table, *PRESET, *out).refused("The data is text")
    cli("publish", table, "--eps", 1, *out, *encoder).refused("The data is text")
    cli("publish", data, "--eps", 1, *out, "--arch", "mlp", *encoder).refused("--arch probe")
    cli("evaluate", release, "--test", data, "--arch", "mlp", *encoder).refused("--arch probe")
    cli("evaluate", release, "--test", data, "--protocol", "dsa", *encoder).refused("from scratch")


def test_large_images_get_the_preset_unasked(cli, data, release, made, flags, tmp_path):
    """A notice once pointed to it, and the run went on with the other."""
    plans = [
        cli("inspect", data, "--size", 33, "--eps", 4, *preset, *flags, "--json").json["plan"]
        for preset in (PRESET[2:], PRESET)
    ]
    measured = {"seconds": 0, "memory_bytes": 0}  # These differ from one rehearsal to the next.
    assert plans[0] | measured == plans[1] | measured
    assert plans[0]["samples"] == 3
    assert plans[0]["seconds"] > 0
    said = [
        "do not suit pretrained networks" in (out / "README.md").read_text(encoding="utf-8") for out in (release, made)
    ]
    assert said == [True, False]


def test_fine_tuning_changes_a_copy_and_scratch_networks_get_both_baselines(made, data, folders, brief, monkeypatch):
    monkeypatch.setattr(encoder_students, "MIN_UPDATES", 20)
    monkeypatch.setattr(encoder_students, "EPOCHS", 1)
    given = {"encoder": folders[0], "real": data}
    tuned, probe, scratch = privateset.evaluate(made, data, arch="finetune,probe,mlp", routes="samples", **given)
    assert tuned.arch == "finetune"
    assert tuned.accuracy > 80
    assert tuned.real.accuracy > 90
    assert probe == privateset.evaluate(made, data, **given)[0]
    assert scratch.encoder is None
    assert not scratch.matched
    assert scratch.real_subset.arch == "mlp"
    y = torch.tensor([0, 0, 0, 0, 1, 2, 2])
    assert y[as_many(y, torch.tensor([0, 0, 1, 1, 2]))].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("given", [{}, {"batching": "shuffle", "schedule": "time"}])
def test_a_published_probe_loads_and_its_cards_code_gives_its_logits(
    cli, data, folders, tiny, tmp_path, monkeypatch, given
):
    out, x = tmp_path / "model", torch.tensor(stripes(9, seed=3)[0])[:, None] / 255
    model = privateset.publish(data, 8, arch="probe", out=out, **tiny, **given)
    [found] = cli("evaluate", out, "--test", data, "--encoder", tiny["encoder"], "--json").json["results"]
    assert found["accuracy"] > 90
    assert found["encoder"] == "encoder,vit"
    assert found["matched"]
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(privateset.load_model(out, encoder=folders[::-1]).logits(x), model.logits(x), **close)
    cli("evaluate", out, "--test", data).refused("in a folder")
    sides = ["--members", data, "--non-members", data, "--encoder", tiny["encoder"]]
    assert cli("audit", out, *sides, "--json").json["members"] == 600
    for folder in folders:
        shutil.copytree(folder, out / folder.name)
    torch.testing.assert_close(run_card(out, monkeypatch)["logits"](x), model.logits(x), **close)


@pytest.mark.slow
@pytest.mark.parametrize("name", [RESNET, "facebook/dinov2-small"])
def test_features_are_those_of_the_librarys_own_recipe(name):
    import timm
    import transformers

    x = torch.rand(2, 3, 56, 56)
    normalised = (x - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
        3, 1, 1
    )
    if name == RESNET:
        theirs = timm.create_model(f"hf-hub:{name}", True, num_classes=0).eval()(normalised)
    else:
        theirs = transformers.AutoModel.from_pretrained(name)(normalised).pooler_output
    encoder = ImageEncoder(name, 56, CPU)
    torch.testing.assert_close(encoder(x), F.normalize(theirs), atol=1e-4, rtol=0)
    assert len(encoder.revision) == 40
    assert encoder.label == f"{name}@{encoder.revision}"


@pytest.mark.slow
def test_on_a_real_encoder_the_samples_train_one_that_they_never_saw(cli, data, tmp_path, monkeypatch, source):
    out = tmp_path / "release"
    given = ["--eps", 8, "--spc", 3, "--steps", 20, "--encoder", RESNET, "--encoder-size", 32, "--out", out]
    assert cli("distill", data, "--preset", "pretrained", *given).status == 0
    own, unseen = privateset.evaluate(out, data, routes="samples")
    assert [(s.encoder, s.matched) for s in (own, unseen)] == [(RESNET, True), ("timm/resnet50.a1_in1k", False)]
    assert own.accuracy > 80
    assert unseen.accuracy > 60
    x, y = stripes(90, seed=1)
    names, text = {}, (out / "README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(out)
    exec("\n".join(block.split("```")[0] for block in text.split("```python")[1:]), names)
    right = names["predict"](torch.tensor(x)[:, None] / 255).numpy() == y
    assert 100 * right.mean() == pytest.approx(unseen.accuracy, abs=5)


@pytest.mark.slow
def test_releases_with_encoders_from_earlier_versions_still_work(data):
    assert (
        privateset.evaluate(
            privateset.synthesise(FIXTURES / "pretrained-release-1", 2, steps=20), data, encoder=RESNET
        )[0].accuracy
        > 70
    )
    assert privateset.evaluate(FIXTURES / "probe-model-1", data)[0].accuracy > 90


@pytest.mark.parametrize(("eps", "warned"), [(1, True), (1.7, False)])
def test_the_warning_about_signal_has_a_threshold_of_its_own(cli, data, flags, eps, warned):
    given = [*PRESET, "--eps", eps, *flags]  # Signals of about 50 and 85, both weak for pixels.
    assert bool(cli("inspect", data, *given, "--json").json["plan"]["warnings"]) == warned
