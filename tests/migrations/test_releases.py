"""Releases of earlier versions: they verify, keep their fingerprint, and say no more than is true of them."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch

import privateset
from privateset.migrations import releases as migrations
from privateset.releases.loading import open_release
from tests.support.data import FIXTURES

STORED = sorted(path.parent.name for path in FIXTURES.glob("*/privacy.json"))


def read(folder, name):
    return json.loads((folder / name).read_bytes())


@pytest.mark.parametrize("name", STORED)
def test_every_stored_release_verifies_with_its_own_fingerprint_and_words(cli, name):
    folder = FIXTURES / name
    verified = cli("verify", folder, "--json").json
    assert verified["faults"] == []
    assert verified["fingerprint"] == hashlib.sha256((folder / "privacy.json").read_bytes()).hexdigest()
    assert open_release(folder).guarantee in (folder / "README.md").read_text(encoding="utf-8")


def test_a_release_of_format_1_opens_whole(cli, tmp_path):
    fixture = FIXTURES / "release-1"
    assert cli("verify", fixture, "--json").json["epsilon"] == 8
    coreset = privateset.load(fixture)
    images, labels = next(iter(torch.utils.data.DataLoader(coreset, batch_size=6)))
    assert np.array_equal(images, np.load(fixture / "coreset.npz")["x"])
    assert labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert coreset.classes == ["0", "1", "2"]
    assert coreset.epsilon == 8

    coreset.save(tmp_path / "again")
    may_differ = {"files": None, "format": None}
    for name in ("privacy.json", "recipe.json"):
        assert read(tmp_path / "again", name) | may_differ == read(fixture, name) | may_differ


@pytest.mark.parametrize(
    ("name", "filled_in"),
    [
        ("release-1", {}),
        ("probe-model-1", {}),
        ("embeddings-release-1", {"pooling": "mean", "revision": None}),
        ("text-release-1", {"encoder_revision": None}),
        ("keywords-release-1", {"encoder_revision": None}),
    ],
)
def test_only_what_is_known_of_an_old_release_is_filled_in(name, filled_in):
    stored = read(FIXTURES / name, "recipe.json")
    expected = stored | {"settings": stored["settings"] | filled_in}
    assert open_release(FIXTURES / name).recipe == expected


def test_a_stored_pooling_and_revision_are_kept():
    settings = {"fingerprint": "0" * 16, "pooling": "cls", "revision": "a" * 40}
    recipe = {"settings": settings, "units": 598}
    assert migrations.upgrade_recipe(recipe, declared_units=600) == recipe


def test_the_size_of_an_old_run_is_known_only_where_it_was_declared():
    assert privateset.load(FIXTURES / "pretrained-release-1").spec.units == 600
    assert not privateset.load(FIXTURES / "release-1").spec.has("units")


@pytest.mark.parametrize(("manifest_format", "verified"), [(1, True), (2, False)])
def test_only_format_1_may_name_a_writer_that_its_statement_does_not_list(tmp_path, manifest_format, verified):
    folder = shutil.copytree(FIXTURES / "keywords-release-1", tmp_path / "release")
    manifest = read(folder, "privacy.json")
    manifest["format"] = manifest_format
    manifest["public"]["models"][0] = "the-first-writer"
    (folder / "privacy.json").write_text(json.dumps(manifest))
    assert privateset.verify(folder)["verified"] is verified


@pytest.mark.parametrize(
    ("fixture", "asked", "not_asked"),
    [
        ("release-1", "torchrun", "--block"),
        ("pretrained-release-1", "split", "torchrun"),
        ("keywords-release-1", "--block", "PET"),
        ("model-1", "oneDNN", "--public-validation"),
    ],
)
def test_verify_says_what_to_ask_the_maker_of_an_earlier_release(cli, fixture, asked, not_asked):
    said = cli("verify", FIXTURES / fixture)
    assert said.status == 0
    assert asked in said.out
    assert not_asked not in said.out


def test_the_questions_follow_a_release_through_combine_and_a_new_one_has_none(release, tmp_path):
    assert privateset.verify(release)["questions"] == []
    privateset.combine([release, FIXTURES / "release-1"]).save(tmp_path / "both")
    assert privateset.verify(tmp_path / "both")["questions"] == privateset.verify(FIXTURES / "release-1")["questions"]


def test_names_have_been_withheld_since_version_0_3():
    assert not migrations.withheld_names("0.2.0")
    assert migrations.withheld_names("0.3.0")
    assert migrations.withheld_names("0.10.0")


def test_a_release_whose_writer_was_changed_under_format_1_can_be_saved_again(tmp_path):
    old = shutil.copytree(FIXTURES / "keywords-release-1", tmp_path / "old")
    recipe = json.loads((old / "recipe.json").read_text())
    recipe["settings"]["model"] = "someone/another-writer"
    (old / "recipe.json").write_text(json.dumps(recipe))
    manifest = json.loads((old / "privacy.json").read_text())
    manifest["files"]["recipe.json"] = hashlib.sha256((old / "recipe.json").read_bytes()).hexdigest()
    (old / "privacy.json").write_text(json.dumps(manifest))
    privateset.load(old).save(tmp_path / "new")
    assert privateset.verify(tmp_path / "new")["faults"] == []
