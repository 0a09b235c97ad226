"""A run can end with its teacher, in a release that `synthesise` completes."""

import pytest
import torch

import privateset
from privateset.methods.pretrained.synthesis import Synthesis


def test_a_run_stopped_after_its_teacher_gives_a_release_that_synthesise_completes(
    cli, data, flags, tiny, tmp_path, source, monkeypatch
):
    command = ["distill", data, "--eps", 8, "--spc", 2, "--steps", 3, *flags, "--out", tmp_path / "early"]

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Synthesis, "_step", interrupted)
        stopped = cli(*command)
        assert stopped.status == 130
        assert "The teacher is ready" in stopped.err
        draws = len(source.draws)
        [warning] = cli(*command, "--resume", "--teacher-only", "--json").json["warnings"]
    assert "placeholders" in warning
    assert len(source.draws) == draws
    assert cli("verify", tmp_path / "early", "--json").json["epsilon"] == pytest.approx(8)

    completed = privateset.synthesise(tmp_path / "early", 2, steps=3, encoder=tiny["encoder"], progress=False)
    source.__init__()
    unbroken = privateset.distill(data, 8, spc=2, steps=3, progress=False, **tiny)
    assert completed.warnings == []
    torch.testing.assert_close(completed.x, unbroken.x)
    torch.testing.assert_close(privateset.load(tmp_path / "early").teacher_weights, unbroken.teacher_weights)


def test_a_teacher_of_text_needs_no_word_from_the_writer(
    desk, shallow, tiny_writer, echo, tmp_path, monkeypatch, source
):
    monkeypatch.delattr("privateset.models.language.LanguageModel.write")
    options = {"samples": 6, "encoder": shallow, "model": tiny_writer, "about": "tickets", "progress": False}
    privateset.generate(desk, 8, method="keywords", teacher_only=True, out=tmp_path / "early", **options)
    assert privateset.load_model(tmp_path / "early", encoder=shallow).predict(["The parcel was awful"]) == ["k2"]
    assert "placeholders" in (tmp_path / "early" / "README.md").read_text(encoding="utf-8")
    completed = privateset.synthesise(tmp_path / "early", 2, encoder=shallow, endpoint=echo, progress=False)
    assert completed.warnings == []
    assert [text.startswith("It is about") for text in completed.texts] == [True] * 6


def test_a_method_with_no_teacher_refuses_to_end_with_one(cli, data, tmp_path):
    cli("distill", data, "--eps", 1, "--teacher-only", "--out", tmp_path / "out").refused("--preset pretrained")
