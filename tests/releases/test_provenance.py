"""Fingerprints, the ledger's account, settings files, and what a receiver does with a release."""

import hashlib
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import privateset
from tests.support.data import FIXTURES, SMALL, contents, stripes
from tests.support.readmes import run_readme
from tests.support.stopping import stop_at_checkpoint


def fingerprint(folder):
    return hashlib.sha256((folder / "privacy.json").read_bytes()).hexdigest()


def test_verify_prints_the_fingerprint_and_can_demand_it(cli, release):
    expected = fingerprint(release)
    assert expected in cli("verify", release).out
    pasted = f" {expected.upper()}\n"
    assert cli("verify", release, "--fingerprint", pasted, "--json").json == privateset.verify(release)
    failed = cli("verify", release, "--fingerprint", "0" * 64)
    assert failed.status == 1
    assert "another release" in failed.out
    for short in (expected[:12], ""):
        cli("verify", release, "--fingerprint", short).refused("64")


def test_the_ledger_ties_each_run_to_its_release_and_keeps_older_entries(cli, data, tmp_path, monkeypatch):
    ledger = shutil.copy(FIXTURES / "ledger-1.json", tmp_path / "ledger.json")
    before = cli("ledger", ledger, "--json").json
    assert ledger.read_bytes() == (FIXTURES / "ledger-1.json").read_bytes()
    provenance = {"owner": "St Mary's & Co", "recipient": "<b>A_vendor</b>\n## The guarantee", "purpose": "```python"}
    flags = [part for name, text in provenance.items() for part in (f"--{name}", text)]
    command = ["distill", data, *SMALL, "--eps", 0.25, "--ledger", ledger, "--out", tmp_path / "a", *flags]
    with monkeypatch.context() as patch:
        stop_at_checkpoint(patch, 1)
        assert cli(*command).status == 130
    assert cli("ledger", ledger, "--json").json["releases"][-1]["fingerprint"] is None
    assert cli(*command, "--resume").status == 0
    privateset.publish(data, 0.5, epochs=1, ledger=ledger).save(tmp_path / "b")
    after = cli("ledger", ledger, "--json").json
    *old, first, second = after["releases"]
    assert old == before["releases"]
    assert after["epsilon"] == before["epsilon"] + 0.75
    assert after["left"] == before["left"] - 0.75
    assert [(e["method"], e["fingerprint"], e["owner"]) for e in (first, second)] == [
        ("distill", fingerprint(tmp_path / "a"), provenance["owner"]),
        ("publish", fingerprint(tmp_path / "b"), None),
    ]
    assert all(text in cli("ledger", ledger).out for text in (first["fingerprint"], first["time"][:10], "is left"))
    readme = (tmp_path / "a" / "README.md").read_text(encoding="utf-8")
    assert (
        "- Owner: St Mary's & Co\n- Recipient: \\<b\\>A_vendor\\</b\\> ## The guarantee\n- Purpose: \\`\\`\\`python"
        in readme
    )
    assert privateset.verify(tmp_path / "a")["verified"]
    cli("ledger", tmp_path / "none.json").refused("not a file")


def test_settings_are_flags_and_a_flag_beats_them(cli, data, tmp_path):
    file = tmp_path / "a.toml"
    lines = [
        "eps = 2",
        "size = [8, 12]",
        "range = [-0, 255]",
        "skip_bad = true",
        'classes = [0, 1, "2"]',
        "spc = 3",
        "json = true",
    ]
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    inspected = cli("inspect", data, "--settings", file, "--spc", 1, "--steps", 1).json
    assert inspected["shape"] == [1, 8, 12]
    assert inspected["plan"]["epsilon"] == 2
    assert inspected["plan"]["samples"] == 3
    file.write_text("sigma = 1\nsample-rate = 1\nsteps = 1")
    assert cli("budget", f"--settings={file}", "--json").json["epsilon"] == pytest.approx(4.3772, abs=1e-3)
    table = tmp_path / "a.csv"
    table.write_text("text,a,b,c\nOne,x,p,m\nTwo,y,q,n\n")
    file.write_text('label-column = ["a", "b"]\n[classes]\na = ["x", "y"]\nb = "p,q"')
    assert len(cli("inspect", table, "--settings", file, "--json").json["classes"]) == 4
    overruled = cli("inspect", table, "--settings", file, "--label-column", "c", "--classes", "m,n", "--json").json
    assert list(overruled["classes"]) == ["m", "n"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ledgr = 'a.json'", "The nearest is ledger"),
        ("[distil]\nspc = 1", "The nearest is distill"),
        ("resume = 'no'", "true or false"),
        ("spc = true", "must be text, a number"),
        ("spc = 1.5", "--spc"),
        ("total_eps = 1\ntotal-eps = 2", "twice"),
        ('ledger = "C:\\data"', "single quotes"),
    ],
)
def test_bad_settings_are_refused_with_nothing_spent(cli, data, tmp_path, line, words):
    (tmp_path / "a.toml").write_text(line)
    cli("distill", data, "--eps", 1, "--out", tmp_path / "r", "--settings", tmp_path / "a.toml").refused(words)
    assert list(contents(tmp_path)) == ["a.toml"]


def test_the_readme_trains_a_convnet_without_this_package(release, monkeypatch):
    torch.manual_seed(0)
    x, y = stripes(90, seed=1)
    assert (run_readme(release, monkeypatch)["predict"](x[:, None] / np.float32(255)).numpy() == y).mean() > 0.9
    readme = (release / "README.md").read_text(encoding="utf-8")
    assert "import privateset" not in readme
    assert "not for diagnosis" in readme


@pytest.mark.parametrize("name", ["release-1", "text-release-1", "multi-label-release-1"])
def test_hugging_face_opens_the_parquet_export_with_its_class_names(tmp_path, name):
    import datasets
    from huggingface_hub import DatasetCard

    coreset = privateset.load(FIXTURES / name)
    out = tmp_path / "export"
    privateset.export(FIXTURES / name, "parquet", out)
    dataset = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    card = DatasetCard.load(out / "README.md")
    assert "synthetic" in card.data.tags
    assert coreset.guarantee in card.text
    if coreset.texts:
        labels = [" | ".join(dataset.features[c].int2str(row[c]) for c in ("label", "mood")) for row in dataset]
        assert list(dataset["text"]) == coreset.texts
        assert labels == [coreset.classes[y] for y in coreset.y]
        return
    assert np.array_equal([np.array(image) for image in dataset["image"]], (coreset.x[:, 0] * 255).round())
    label = dataset.features["label"]
    assert getattr(label, "feature", label).names == coreset.classes
    assert list(dataset["label"]) == [y.nonzero()[:, 0].tolist() if y.ndim else y for y in coreset.y]


def test_a_coreset_shows_its_preview_in_a_notebook(release):
    preview = privateset.load(release)._repr_png_()
    assert preview == (release / "preview.png").read_bytes()
    assert Image.open(io.BytesIO(preview)).width > 100
    written = privateset.load(FIXTURES / "text-release-1")
    written.texts[0] = "<b>"
    assert written._repr_png_() is None
    assert "&lt;b&gt;" in written._repr_html_()
