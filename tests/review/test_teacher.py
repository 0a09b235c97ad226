"""`report` and `audit` on a release that has a teacher."""

import math
import re

import numpy as np
import pytest
import torch

import privateset
from privateset.attacks import one_run
from privateset.methods.pretrained.plan import HEAD
from privateset.privacy import private_data
from privateset.privacy.private_data import PrivateData
from privateset.review.contents import describe_contents
from tests.review.test_report import words
from tests.support.data import FIXTURES, SeededSource, stripes

from harness.faults import planted

# Random images with random labels can only be memorised.
NOISE = np.random.default_rng(0).integers(0, 256, (700, 16, 16), np.uint8), np.arange(700) % 10
MEMBERS = NOISE[0][:200], NOISE[1][:200]
OTHERS = NOISE[0][200:], NOISE[1][200:]


def with_blank_samples(eps, folders):
    """A release of which only the teacher can tell anything."""
    given = {"spc": 1, "steps": 1, "records": 200, "encoder": folders[0], "encoder_size": 16, "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private_data, "Source", SeededSource)
        release = privateset.distill(MEMBERS, eps, preset="pretrained", **given)
    release.x = torch.zeros_like(release.x)
    return release


@pytest.fixture(scope="module")
def memorising(folders):
    return with_blank_samples(math.inf, folders)


@pytest.fixture(scope="module")
def private(folders):
    return with_blank_samples(0.5, folders)


def test_the_audit_catches_a_teacher_that_has_memorised_and_not_a_private_one(private, memorising, folders):
    found = privateset.audit(private, members=MEMBERS, non_members=OTHERS, control=memorising, encoder=folders[0])
    assert {attack["target"] for attack in found["attacks"]} == {"samples", "teacher"}
    assert found["auc"] == max(attack["auc"] for attack in found["attacks"])
    assert found["control"]["target"] == "teacher"
    assert found["auc"] < 0.6 < 0.7 < found["control"]["auc"]


@pytest.mark.slow
def test_the_verdict_follows_the_attack_on_the_teacher(private, memorising, folders, tmp_path):
    def findings(release):
        given = {"train": MEMBERS, "test": OTHERS, "encoder": folders[0], "overwrite": True, "progress": False}
        result = privateset.report(release, tmp_path / "page.html", **given)
        return result["level"], " ".join(result["findings"])

    level, text = findings(private)
    assert level != "stop"
    assert "could not tell which records were used" in text

    # This is what a teacher whose noise was left out would look like, under a claim of ε = 0.5.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(private, "teacher_weights", memorising.teacher_weights)
        level, text = findings(private)
    assert level == "stop"
    assert "An attack on the teacher found more members than ε allows" in text


def test_a_teacher_that_cannot_be_loaded_is_never_passed_in_silence(cli, made, data, folders, tmp_path):
    flags = ["--train", data, "--test", data, "--encoder", folders[0], "--out", tmp_path / "page.html", "--json"]
    result = cli("report", made, *flags).json
    assert result["level"] == "look"
    assert "could be neither scored nor attacked" in " ".join(result["findings"])
    printed = cli("audit", made, "--members", data, "--non-members", data, "--plot", tmp_path / "roc.png").out
    assert "teacher was NOT attacked" in " ".join(printed.split())


def test_both_pages_say_that_a_model_is_sent_and_the_holders_scores_it(made, data, folders, tmp_path):
    privateset.report(made, tmp_path / "public.html")
    privateset.report(made, tmp_path / "holder.html", train=data, test=data, encoder=folders)
    for page in ("public.html", "holder.html"):
        said = words(tmp_path / page)
        assert "A model is sent, as well as samples." in said
        assert "teacher.safetensors A model" in said
        assert "samples/ The same images, as 9 PNG files." in said
        assert "because they go by ε and δ alone" in said

    x, y = stripes(90, seed=1)
    predicted = privateset.load_model(made, encoder=folders).logits(x[:, None]).argmax(1).numpy()
    accuracy = 100 * np.mean(predicted == y)
    assert re.search(rf"The teacher, which is sent Trained on .*? The records, with noise {accuracy:.1f} ", said)


def test_a_transfer_set_is_called_one_and_scored_with_and_without_its_logits(made, data, folders, tmp_path):
    transfer = privateset.expand(made, 30, encoder=folders, progress=False)
    privateset.report(transfer, tmp_path / "page.html", train=data, test=data, encoder=folders)
    said = words(tmp_path / "page.html")
    for text in ("A transfer set of", "with the teacher's answer for each", "The same, with hard labels"):
        assert text in said
    assert "used the teacher to tell" in said


@pytest.mark.slow
def test_the_holders_page_is_made_without_notices_about_the_models_that_it_loads(cli, data, tmp_path):
    release = FIXTURES / "probe-model-1"
    assert "names the model" in cli("evaluate", release, "--test", data).err
    outcome = cli("report", release, "--train", data, "--test", data, "--out", tmp_path / "page.html")
    assert "Wrote" in outcome.out
    assert "names the model" not in outcome.err


def test_thousands_of_pictures_take_one_line():
    files = ["coreset.npz", "samples/metadata.csv", *(f"samples/a/{number}.png" for number in range(5000))]
    lines = describe_contents(files, is_transfer_set=False)
    assert [line.name for line in lines] == ["coreset.npz", "samples/", "privacy.json"]
    assert "5,000 PNG files" in lines[1].description


@pytest.mark.slow
def test_the_one_run_audit_fails_if_only_the_heads_lose_their_noise(source, monkeypatch):
    release = PrivateData.release

    def with_exact_heads(self, query, phase):
        with planted("no noise" if phase == HEAD else None):
            return release(self, query, phase)

    monkeypatch.setattr(PrivateData, "release", with_exact_heads)
    monkeypatch.setattr(one_run, "Source", lambda: SeededSource(1))
    assert one_run.audit("distill", 1, preset="pretrained", count=200).verdict == "failed"
