"""Writing, verifying and exporting a release."""

import csv
import hashlib
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import privateset
from tests.support.data import FIXTURES, SMALL, contents, stripes, write_files
from tests.support.expected import assert_holds, read_as


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "copy")


def edit(folder, change):
    value = json.loads((folder / "privacy.json").read_text())
    change(value)
    (folder / "privacy.json").write_text(json.dumps(value))


def test_a_release_is_read_with_numpy_and_json_alone(release, monkeypatch):
    files = contents(release)
    privacy = json.loads(files.pop("privacy.json"))
    pictures = {f"samples/{row // 2}/{row:05}.png" for row in range(6)}
    assert set(files) == {"coreset.npz", "recipe.json", "README.md", "preview.png", *pictures}
    assert privacy["files"] == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert privacy["format"] == 3
    assert privacy["epsilon"] == 8
    assert privacy["delta"] == 1e-5
    assert privacy["unit"] == "record"
    assert [stage["accountant"] for stage in privacy["stages"]] == ["pure", "pld"]
    assert privacy["public"]["classes"] == ["0", "1", "2"]
    monkeypatch.chdir(release)
    code = re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.S)[1]
    variables = {}
    exec(code, variables)
    x = variables["x"]
    assert x.dtype == np.float32
    assert x.shape == (6, 1, 16, 16)
    assert 0 <= x.min() < x.max() <= 1
    assert variables["y"].dtype == np.int64
    assert variables["names"].tolist() == list("001122")


def last_event(value):
    return value["stages"][-1]["branches"][0][-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda v: last_event(v).update(noise_multiplier=last_event(v)["noise_multiplier"] * 0.98), "stage 2"),
        (lambda v: last_event(v).update(count=last_event(v)["count"] + 1), "stage 2"),
        (lambda v: last_event(v).update(noise_multiplier=0), "stage 2"),
        (lambda v: v["stages"][0].update(epsilon=0.2), "stage 1"),
        (lambda v: v["stages"][1].update(accountant="pure"), "stage 2"),
        (lambda v: v.update(epsilon=7.9), "add up to ε = 8"),
        (lambda v: v.update(delta=1e-6), "add up to δ"),
        (lambda v: v.update(stages=[]), "no event"),
        (lambda v: v["files"].pop("coreset.npz"), "coreset.npz is not listed"),
    ],
)
def test_verify_fails_a_claim_that_the_events_do_not_support(cli, copy, change, words):
    edit(copy, change)
    result = cli("verify", copy, "--json")
    assert result.status == 1
    assert json.loads(result.out)["verified"] is False
    assert words in result.err


def test_verify_fails_changed_missing_and_added_files(cli, copy):
    (copy / ".DS_Store").touch()
    assert cli("verify", copy).status == 0
    (copy / "coreset.npz").write_bytes(b"other")
    (copy / "preview.png").unlink()
    (copy / "patients.csv").touch()
    result = cli("verify", copy)
    assert result.status == 1
    assert all(name in result.out for name in ("coreset.npz", "preview.png", "patients.csv"))
    cli("export", copy, "--to", "pt", "--out", copy.parent / "a.pt").refused("coreset.npz is damaged")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda v: v.update(format=4), "Upgrade"),
        (lambda v: v.update(wording=5), "may need a newer privateset"),
        (lambda v: v.update(wording=0), "wording 0 is unknown"),
        (lambda v: v.pop("stages"), "damaged"),
        (lambda v: v.update(epsilon="small"), "damaged"),
        (lambda v: v.update(epsilon=float("nan")), "damaged"),
        (lambda v: last_event(v).update(count=-1), "damaged"),
        (lambda v: v.update(unit=float("nan")), "damaged"),
        (lambda v: v["files"].update({"../other": "0"}), "damaged"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused_by_every_command(cli, copy, data, change, words):
    edit(copy, change)
    cli("verify", copy).refused(words)
    cli("evaluate", copy, "--test", data).refused(words)
    cli("export", copy, "--to", "csv", "--out", copy.parent / "a.csv").refused(words)


def test_the_non_private_control_says_so_in_every_file(cli, data, tmp_path):
    run = cli("distill", data, "--eps", "inf", "--out", tmp_path / "out", *SMALL)
    assert "NOT PRIVATE" in run.out
    files = contents(tmp_path / "out")
    assert all(b"NOT PRIVATE" in content or "NOT PRIVATE".encode("utf-32-le") in content for content in files.values())
    assert json.loads(files["privacy.json"])["epsilon"] is None
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] is None
    assert "NOT PRIVATE" in cli("export", tmp_path / "out", "--to", "csv", "--out", tmp_path / "a.csv").err


@pytest.mark.parametrize(("eps", "weak"), [(9.9, False), (10, True)])
def test_the_statement_calls_a_large_epsilon_weak(data, eps, weak):
    words = privateset.distill(data, eps, spc=1, steps=1).guarantee
    assert ("is weak" in words) == weak
    assert "anonym" not in words


NAMES = ["../up", "=1+1", "$\\bad{$", "CON", "-1", "胸部 <b>"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    x, y = stripes(180, shape=(10, 14, 3), classes=6)
    out = tmp_path_factory.mktemp("awkward") / "release"
    return privateset.distill((x, np.array(NAMES)[y]), 5, spc=2, steps=2, out=out), out


@pytest.mark.parametrize("to", ["images", "csv", "idx", "pt"])
def test_exports_hold_the_same_samples_and_class_names_stay_text(cli, awkward, tmp_path, to):
    coreset, folder = awkward
    out = tmp_path / "export"
    names = [coreset.classes[label] for label in coreset.y]
    pixels = np.rint(coreset.x.permute(0, 2, 3, 1).numpy() * 255)
    assert cli("export", folder, "--to", to, "--out", out).status == 0
    assert list(tmp_path.iterdir()) == [out]
    cli("export", folder, "--to", to, "--out", out).refused("already exists")
    cli("export", folder, "--to", to, "--out", folder / "export").refused("inside the release")
    if to == "images":
        folders = {"../up": "%2E.%2Fup", "$\\bad{$": "$%5Cbad{$", "CON": "%43ON", "胸部 <b>": "胸部 %3Cb%3E"}
        for index, name in enumerate(names):
            assert np.array_equal(Image.open(out / folders.get(name, name) / f"{index:05}.png"), pixels[index])
    elif to == "idx":
        assert_holds(read_as(out, classes=range(6)), pixels, coreset.y.tolist())
        assert json.loads((out / "classes.json").read_text()) == coreset.classes
    elif to == "csv":
        _, *rows = csv.reader(out.read_text().splitlines())
        assert [row[0] for row in rows] == ["'=1+1" if name == "=1+1" else name for name in names]
        assert np.array_equal(np.array([row[1:] for row in rows], np.float32), coreset.x.flatten(1))
    else:
        saved = torch.load(out, weights_only=True)
        assert torch.equal(saved["x"], coreset.x)
        assert [saved["classes"][label] for label in saved["y"]] == names


def test_overwrite_replaces_a_release_and_nothing_else(cli, copy, data, tmp_path):
    coreset = privateset.load(FIXTURES / "release-1")
    with pytest.raises(privateset.InputError, match="already exists"):
        coreset.save(copy)
    coreset.save(copy, overwrite=True)
    assert torch.equal(privateset.load(copy).x, coreset.x)
    (copy / "notes.txt").touch()
    before = contents(tmp_path)
    for out, words in [(copy, "notes.txt"), (tmp_path, "not a release"), (copy / "README.md", "inside the release")]:
        cli("distill", data, "--eps", 1, "--out", out, "--overwrite").refused(words)
    assert contents(tmp_path) == before


def reseal(folder):
    """As someone would who knows that the files are hashed."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents(folder).items()}
    edit(folder, lambda v: v.update(files={name: hashes[name] for name in v["files"] if name in hashes}))


def with_nan(folder):
    arrays = dict(np.load(folder / "coreset.npz"))
    np.savez(folder / "coreset.npz", **arrays | {"x": arrays["x"] * np.nan})


def edited(change):
    return lambda folder: edit(folder, change)


FALSE_CLAIMS = {
    "another unit": (edited(lambda v: v.update(unit="patient")), "README.md"),
    "a smaller ε": (edited(lambda v: v.update(epsilon=0.1)), "add up to ε = 8"),
    "other classes": (edited(lambda v: v["public"].update(classes=["a", "b", "c"])), "do not fit"),
    "no samples": (lambda folder: (folder / "coreset.npz").unlink(), "coreset.npz"),
    "no README": (lambda folder: (folder / "README.md").unlink(), "README.md"),
    "NaN": (with_nan, "NaN"),
    "no branches": (edited(lambda v: v["stages"][1].update(branches=[])), "no event"),
    "no main stage": (edited(lambda v: v["stages"].pop()), "no event"),
    "repeated branches": (
        edited(lambda v: v["stages"][1]["branches"].extend(v["stages"][1]["branches"])),
        "2 branches",
    ),
    "countless steps": (edited(lambda v: last_event(v).update(count=10**9)), "stage 2"),
}


@pytest.mark.parametrize("name", FALSE_CLAIMS)
def test_whatever_reads_a_release_refuses_one_that_says_more_than_is_true(cli, copy, data, name):
    change, words = FALSE_CLAIMS[name]
    change(copy)
    reseal(copy)
    out = copy.parent / "new"
    failed = cli("verify", copy)
    assert failed.status == 1
    assert words in failed.out
    cli("export", copy, "--to", "images", "--out", out).refused(words)
    cli("evaluate", copy, "--test", data).refused(words)
    cli("combine", FIXTURES / "release-1", copy, "--out", out).refused(words)
    with pytest.raises(privateset.InputError, match="fails verification"):
        privateset.load(copy)


def test_a_person_cannot_have_parallel_branches(release):
    statement = privateset.load(release).statement
    stages = tuple(replace(stage, branches=stage.branches * 5) for stage in statement.stages)
    assert replace(statement, stages=stages).faults() == []
    assert "a person may be in all" in replace(statement, stages=stages, unit="patient").faults()[0]


@pytest.mark.parametrize(
    ("name", "excused"),
    [
        *((name, True) for name in ("Thumbs.db", "._README.md", "__MACOSX/._coreset.npz", "@eaDir/preview.png/a.jpg")),
        *((name, False) for name in (".patients.csv", ".backup/a.csv", "._patients.csv", "__MACOSX/patients.csv")),
    ],
)
def test_only_a_systems_own_files_are_excused(cli, copy, name, excused):
    write_files(copy, {name: b"name,diagnosis"})
    assert cli("verify", copy).status == (0 if excused else 1)
    assert len(privateset.load(copy)) == 6


def test_any_class_name_can_be_exported_as_a_folder(cli, tmp_path):
    names = ["a" * 300, "a" * 300 + "b", "胸" * 86, "README.md", "classes.json", "Thumbs.db"]
    x, y = stripes(120, classes=6)
    out = tmp_path / "export"
    coreset = privateset.distill((x, np.array(names)[y]), 5, spc=1, steps=1, out=tmp_path / "release")
    assert cli("export", tmp_path / "release", "--to", "images", "--out", out).status == 0
    folders = json.loads((out / "classes.json").read_text(encoding="utf-8"))
    images = {name: [int(file.stem) for file in (out / folder).iterdir()] for folder, name in folders.items()}
    assert images == {name: [coreset.classes.index(name)] for name in names}


@pytest.mark.parametrize("command", ["distill --spc 1 --steps 1", "publish --epochs 1 --batching shuffle"])
def test_a_weak_signal_is_in_the_release(cli, data, release, tmp_path, command):
    # Between the thresholds for text and for images, whatever features the images become.
    run = cli(*command.split(), data, "--eps", 1, "--records", 600, "--out", tmp_path / "out")
    files = contents(tmp_path / "out")
    assert "too little signal" in json.loads(files["recipe.json"])["warnings"][0]
    assert files["README.md"].index(b"too little signal") < files["README.md"].index(b"The guarantee")
    assert run.out.startswith("Warning: There is too little signal")
    assert cli("inspect", data, "--eps", 1, *SMALL).out.startswith("Warning: There is too little signal")
    assert "warnings" not in privateset.load(release).recipe


def test_the_spelling_of_classes_is_public_unless_they_are_declared(cli, tmp_path):
    x, y = stripes(60, classes=2)
    path = tmp_path / "a.npz"
    np.savez(path, x=x, y=["CAT", *np.array(["Cat", "Dog"])[y[1:]]])
    assert "were read as one class, 'Cat'" in cli("inspect", path).err

    from_data = privateset.distill(path, 8, spc=1, steps=1)
    assert from_data.classes == ["Cat", "Dog"]  # One CAT changes nothing.
    assert "their spelling" in from_data.guarantee

    declared = privateset.distill(path, 8, spc=1, steps=1, classes="Cat,Dog")
    assert declared.classes == ["Cat", "Dog"]
    assert "their spelling" not in declared.guarantee


@pytest.mark.parametrize(
    ("arch", "used"), [("convnet", {"blur", "life", "mlp_weight"}), ("convnet,mlp", {"blur", "life"}), ("mlp", set())]
)
def test_the_recipe_lists_only_settings_that_were_used(data, arch, used):
    settings = privateset.distill(data, 8, arch=arch, spc=1, steps=1).recipe["settings"]
    assert settings.keys() & {"blur", "life", "mlp_weight"} == used
