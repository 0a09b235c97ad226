"""A release is input from a stranger, who can edit any file and bring its hash up to date."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import privateset
from privateset.attacks.canaries import invent_encoder, invent_models
from privateset.models import hub
from privateset.models.encoders import backbones
from privateset.models.encoders.images import ImageEncoder
from privateset.models.encoders.text import TextEncoder
from privateset.privacy import accounting
from privateset.privacy.stages import Event
from tests.support.data import CPU, FIXTURES, ROOT

PRETRAINED = "pretrained-release-1"
COMMIT = "a" * 40


def edited(folder, fixture, edits):
    release = shutil.copytree(FIXTURES / fixture, folder / "release")
    for name, edit in edits.items():
        if name.endswith(".json"):
            value = json.loads((release / name).read_bytes())
            edit(value)
            (release / name).write_text(json.dumps(value))
        else:
            value = dict(np.load(release / name))
            edit(value)
            np.savez_compressed(release / name, **value)
    manifest = json.loads((release / "privacy.json").read_bytes())
    manifest["files"] = {name: hashlib.sha256((release / name).read_bytes()).hexdigest() for name in manifest["files"]}
    (release / "privacy.json").write_text(json.dumps(manifest))
    return release


def settings(**new):
    return lambda recipe: recipe["settings"].update(new)


def first_encoder(**new):
    return lambda recipe: recipe["settings"]["encoders"][0].update(new)


def listing(*models):
    return lambda manifest: manifest["public"].update(models=list(models))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def many_clusters(arrays):
    arrays.update(clusters=arrays["clusters"].repeat(33, 1), sizes=arrays["sizes"].repeat(33, 1))


def add_parts(recipe):
    part = json.loads(json.dumps(recipe))
    recipe["settings"].update(parts=[part, part], disjoint=True)


BILLION = {f"c{n}": list("0123456789") for n in range(9)}
FAULTS = {
    "no version": (PRETRAINED, "recipe.json", lambda recipe: recipe.pop("version"), "version"),
    "a trail that is text": (PRETRAINED, "recipe.json", lambda recipe: recipe.update(trail="x"), "trail"),
    "a huge encoder": (PRETRAINED, "recipe.json", settings(encoder_size=4000), "encoder_size"),
    "a branch for a revision": (PRETRAINED, "recipe.json", first_encoder(revision="main"), "revision"),
    "another model": (PRETRAINED, "recipe.json", first_encoder(name="stranger/model"), "stranger/model"),
    "another text model": ("embeddings-release-1", "recipe.json", settings(model="stranger/model"), "stranger/model"),
    "a deep recipe": (PRETRAINED, "recipe.json", settings(seed=nested(100)), "nested"),
    "a billion classes": (
        "text-release-1",
        "recipe.json",
        lambda recipe: recipe.update(labels=BILLION),
        "combinations",
    ),
    "settings that are text": (PRETRAINED, "recipe.json", lambda recipe: recipe.update(settings="x"), "settings"),
    "a null pooling": ("embeddings-release-1", "recipe.json", settings(pooling=None), "pooling"),
    "parts of no combination": ("release-1", "recipe.json", add_parts, "only a combination has parts"),
    "no stated shape": (PRETRAINED, "privacy.json", lambda manifest: manifest["public"].pop("shape"), "no shape"),
    "a huge network": ("model-1", "recipe.json", lambda recipe: recipe.update(shape=[3, 999, 999]), "pixels a side"),
    "many clusters": (PRETRAINED, "statistics.npz", many_clusters, "clusters"),
    "big-endian": (PRETRAINED, "coreset.npz", lambda arrays: arrays.update(x=arrays["x"].astype(">f4")), "fit"),
    "another size": (PRETRAINED, "coreset.npz", lambda arrays: arrays.update(x=arrays["x"][..., :9]), "fit"),
    "a bomb": (PRETRAINED, "coreset.npz", lambda arrays: arrays.update(x=np.zeros((3, 1, 3000, 3000), "f4")), "unpack"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_release_outside_the_schema_fails_and_no_command_opens_it(cli, tmp_path, fault):
    fixture, name, edit, word = FAULTS[fault]
    release = edited(tmp_path, fixture, {name: edit})
    verified = cli("verify", release)
    assert verified.status == 1
    assert word in verified.out
    out = ["--out", tmp_path / "out.html"]
    cli("report", release, *out).refused(word)
    cli("synthesise", release, *out).refused(word)
    cli("export", release, "--to", "csv", *out).refused(word)
    cli("combine", release, FIXTURES / "release-1", *out).refused(word)
    cli("evaluate", release, "--test", "mnist").refused(word)
    cli("audit", release, "--members", "mnist", "--non-members", "mnist").refused(word)


def test_a_network_that_is_not_built_in_gets_a_refusal_and_no_page(cli, tmp_path):
    release = edited(tmp_path, "model-1", {"recipe.json": settings(arch="unheard-of")})
    cli("report", release, "--out", tmp_path / "page.html").refused("unheard-of", "unknown")


def test_only_a_length_of_zero_in_the_methods_own_setting_excuses_the_gaussian_stage(tmp_path):
    def without_main_stage(manifest):
        manifest["stages"].pop()

    def faults(folder, **new_settings):
        edits = {"privacy.json": without_main_stage, "recipe.json": settings(**new_settings)}
        return privateset.verify(edited(tmp_path / folder, "text-release-1", edits))["faults"]

    assert faults("no rounds", rounds=0) == []
    [fault] = faults("no epochs", epochs=0)
    assert "no event for the method" in fault


@pytest.mark.parametrize("name", ["preview.png", "recipe.json", "privacy.json"])
@pytest.mark.parametrize("kind", ["pipe", "link"])
def test_a_pipe_or_a_link_is_never_opened(cli, tmp_path, name, kind):
    release = edited(tmp_path, PRETRAINED, {})
    (release / name).rename(tmp_path / name)
    if kind == "pipe":
        os.mkfifo(release / name)
    else:
        (release / name).symlink_to(tmp_path / name)
    assert cli("verify", release).status == (2 if name == "privacy.json" else 1)


def test_a_false_claim_is_refuted_without_the_fine_grid(monkeypatch):
    grids, on_grid = [], accounting.distributions.epsilon_on_grid
    monkeypatch.setattr(
        accounting.distributions, "epsilon_on_grid", lambda *given: grids.append(given[2]) or on_grid(*given)
    )
    events = [Event("gaussian", multiplier, 1e-3, 1) for multiplier in np.linspace(0.3, 0.5, 50).tolist()]
    assert accounting.epsilon(events, 1e-5, scale=0.01) > 1
    assert min(grids) > 1e-3


@pytest.mark.parametrize("event", [Event("gaussian", 0.1, 1e-9, 1), Event("gaussian", 2, 0.01, 1)], ids=str)
def test_the_range_of_an_events_losses_is_about_the_librarys(event):
    from dp_accounting.pld import privacy_loss_mechanism

    loss = privacy_loss_mechanism.GaussianPrivacyLoss(event.noise_multiplier, sampling_prob=event.sample_rate)
    bounds = loss.connect_dots_bounds()
    assert accounting.loss_range(event) == pytest.approx(bounds.epsilon_upper - bounds.epsilon_lower, rel=0.2)


def test_a_model_is_named_before_it_is_fetched(cli, tmp_path, monkeypatch, capsys):
    said_before = []

    def fetch(name, revision):
        said_before.append(capsys.readouterr().err)
        raise OSError("nothing is fetched")

    monkeypatch.setattr(backbones, "fetch_config", fetch)
    edits = {"recipe.json": first_encoder(name="stranger/model", revision=COMMIT)}
    release = edited(tmp_path, PRETRAINED, edits | {"privacy.json": listing(f"stranger/model@{COMMIT}")})
    assert cli("synthesise", release, "--out", tmp_path / "more").status == 2
    assert f"stranger/model@{COMMIT}" in said_before[0]


@pytest.mark.parametrize("name", ["release/model", "../model", "/tmp", "~"])
def test_a_release_cannot_have_a_folder_read(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    release = edited(
        tmp_path, "embeddings-release-1", {"recipe.json": settings(model=name), "privacy.json": listing(name)}
    )
    (release / "model").mkdir()
    (tmp_path / "a.csv").write_text("text,label\nhello,k1\n")
    cli("evaluate", release, "--test", "a.csv").refused("from this machine", "--model")


@pytest.mark.parametrize(
    "entry",
    [
        {"attn_implementation": "stranger/kernel"},
        {"_attn_implementation_internal": "stranger/kernel"},
        {"attn_implementation": {"": "flash_attention_2"}},
        {"text_config": {"experts_implementation": "stranger/kernel"}},
        {"quantization_config": {"quant_method": "mxfp4"}},
    ],
    ids=str,
)
def test_a_models_config_cannot_ask_for_code(tmp_path, entry):
    for folder, load in (
        (invent_models(tmp_path / "text")[1], lambda folder: TextEncoder(folder, CPU)),
        (invent_encoder(tmp_path / "images"), lambda folder: ImageEncoder(folder, 16, CPU)),
    ):
        assert hub.safe_loading(folder, None)["use_kernels"] is False
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | entry))
        with pytest.raises(privateset.InputError, match="could fetch code"):
            load(folder)


def test_a_published_head_is_not_put_on_a_text_encoder_whose_layers_have_changed(tmp_path):
    from safetensors.torch import load_file, save_file

    _, encoder = invent_models(tmp_path)
    texts = [f"w{n} w{n + 1}" for n in range(60)]
    privateset.publish((texts, [0, 1] * 30), 8, model=encoder, epochs=1, out=tmp_path / "model", progress=False)
    assert privateset.load_model(tmp_path / "model", model=encoder).classes == ["0", "1"]
    weights = load_file(encoder / "model.safetensors")
    changed = {name: -value if "layer.1" in name else value.clone() for name, value in weights.items()}
    other = shutil.copytree(encoder, tmp_path / "other")
    save_file(changed, other / "model.safetensors", {"format": "pt"})
    with pytest.raises(privateset.InputError, match="another encoder"):
        privateset.load_model(tmp_path / "model", model=other)


@pytest.mark.slow
def test_edited_releases_give_a_result_or_a_refusal():
    command = [sys.executable, ROOT / "scripts" / "fuzz_releases.py", "--cases", "60"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["opened"] >= 5
    assert outcomes["refused"] >= 20
