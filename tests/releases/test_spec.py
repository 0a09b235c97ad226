"""`Release.spec`, the typed form of a release's recipe."""

import json
import shutil

import pytest

import privateset
from privateset.releases import schema
from privateset.releases.method_traits import MethodTraits, traits_of
from tests.support.data import FIXTURES


@pytest.fixture
def coreset():
    return privateset.load(FIXTURES / "release-2")


@pytest.mark.parametrize(("name", "load"), [("release-2", privateset.load), ("model-1", privateset.load_model)])
def test_a_recipe_is_parsed_once_however_often_the_release_is_used(monkeypatch, tmp_path, name, load):
    parsed = []
    parse_recipe = schema.parse_recipe

    def counting(content):
        parsed.append(content)
        return parse_recipe(content)

    monkeypatch.setattr(schema, "parse_recipe", counting)
    released = load(FIXTURES / name)
    assert released.classes[0] == "0"
    assert not released.multi_label
    released.save(tmp_path / "again")
    assert len(parsed) == 1


def test_the_spec_follows_every_change_to_the_recipe(coreset):
    assert coreset.spec.provenance.get("purpose") != "Triage"
    coreset.recipe["trail"] = {"purpose": "Triage"}
    assert coreset.spec.provenance == {"purpose": "Triage"}
    coreset.recipe["trail"]["purpose"] = "Teaching"
    assert coreset.spec.provenance == {"purpose": "Teaching"}
    coreset.recipe = coreset.recipe | {"warnings": ("A tuple is stored as a list.",)}
    assert coreset.warnings == ["A tuple is stored as a list."]


def test_a_recipe_that_would_fail_verification_is_not_written(coreset, tmp_path):
    coreset.recipe["trail"] = "not a mapping"
    with pytest.raises(privateset.InputError, match="at trail"):
        coreset.save(tmp_path / "release")
    assert list(tmp_path.iterdir()) == []


def test_whole_numbers_in_a_manifest_are_saved_as_they_were_written(tmp_path):
    """As floats they would give the release another fingerprint."""
    folder = shutil.copytree(FIXTURES / "release-2", tmp_path / "release")
    manifest = json.loads((folder / "privacy.json").read_bytes())
    manifest["stages"][0]["delta"] = 0
    manifest["stages"][0]["branches"][0][0]["sample_rate"] = 1
    (folder / "privacy.json").write_text(json.dumps(manifest))

    privateset.load(folder).save(tmp_path / "again")
    saved = json.loads((tmp_path / "again" / "privacy.json").read_bytes())
    assert json.dumps(saved["stages"]) == json.dumps(manifest["stages"])


@pytest.mark.parametrize("method", ["distill", "publish", "combine", "finetune", "evolve", "keywords"])
def test_the_table_of_methods_names_only_settings_that_the_schema_has(method):
    traits = traits_of(method)
    assert traits != MethodTraits()
    named = {*traits.required_settings, traits.length_setting} - {None}
    assert named <= schema.Settings.model_fields.keys()
