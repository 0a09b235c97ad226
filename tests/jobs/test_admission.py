"""What a run settles before it spends: it does the right thing, or it is refused with the flag."""

import io
import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import privateset
from privateset.jobs.checkpoint import RunFolder
from privateset.system.labelling import Modality, Schema
from privateset.system.method_options import MatchingOptions
from tests.support.data import dicom, picture, stripes, write_files

X, Y = stripes(120, classes=2)
BRIEF = {"epochs": 1, "progress": False}


def test_copies_with_one_label_count_once():
    x, y = np.r_[X, X[[0] * 50], X[:1]], np.r_[Y, [0] * 50, 1]
    # At this ε the noise is far under one record. An exact count, at ε = ∞, promises nothing and so keeps copies.
    assert privateset.histogram((x, y), 100) == pytest.approx({"0": 60, "1": 61}, abs=0.9)
    assert privateset.histogram((x, y), math.inf) == pytest.approx({"0": 110, "1": 61})
    assert privateset.publish((x, y), math.inf, **BRIEF).recipe["units"] == 121
    assert privateset.inspect((x, y))["counted_units"] == 121


def test_a_class_that_is_only_copies_of_a_few_records_must_be_declared():
    with pytest.raises(privateset.InputError, match="--classes"):
        privateset.publish((X[[0, 1] * 50], Y[:100]), 1, **BRIEF)


@pytest.mark.parametrize("given", [{"delta": 0.01}, {"records": 100_000}], ids=str)
def test_a_delta_that_is_not_under_one_over_the_units_is_refused_with_one_that_fits(tmp_path, given):
    with pytest.raises(privateset.InputError, match="Use --delta") as refusal:
        privateset.publish((X, Y), 1, ledger=tmp_path / "ledger.json", **given, **BRIEF)
    assert not (tmp_path / "ledger.json").exists()
    fitting = float(str(refusal.value).partition("--delta ")[2].split()[0])
    assert privateset.publish((X, Y), 1, **given | {"delta": fitting}, **BRIEF).delta == fitting


def dark_scans(folder, container):
    """12-bit values in 16 bits, with one hot pixel."""
    x = X.astype("u2") * 16
    x[:, 0, 0] = 65535
    if container == "png":
        return write_files(folder, {f"{Y[n]}/{n}.png": picture(x[n]) for n in range(120)})
    return write_files(folder, {f"{Y[n]}/{n}.dcm": dicom(x[n], f"p{n}", bits=16) for n in range(120)})


@pytest.mark.parametrize("container", ["png", "dicom"])
def test_images_that_would_be_black_stop_a_run_until_their_range_is_given(cli, tmp_path, container):
    data = dark_scans(tmp_path / "scans", container)
    command = ["publish", data, "--eps", 8, "--epochs", 1, "--out", tmp_path / "model"]
    assert "--range" in cli("inspect", data).out
    cli(*command).refused("--range", "Nothing was spent")
    assert cli(*command, "--range", "0,4095").status == 0


def test_ct_with_no_window_stops_a_run_if_its_tissue_would_be_flat(cli, tmp_path):
    hounsfield = (X // 2).astype("i2") - 50
    hounsfield[:, :4], hounsfield[:, -1] = -1000, 1500  # Air and bone span over half of the scale.
    write_files(
        tmp_path, {f"{Y[n]}/{n}.dcm": dicom(hounsfield[n], f"p{n}", bits=16, Modality="CT") for n in range(120)}
    )
    assert "--window 40,400" in privateset.inspect(tmp_path)["questions"][0]
    assert privateset.inspect(tmp_path, window=(40, 400))["questions"] == []


def test_flat_images_of_many_tones_are_not_black():
    x = np.arange(10, 250, 2, dtype="u1").repeat(64).reshape(120, 8, 8)
    assert privateset.inspect((x, Y))["questions"] == []


def test_a_flat_images_scattering_does_not_depend_on_the_others(monkeypatch):
    """Without oneDNN, torch convolves a batch of 16 or more by another algorithm."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x = np.arange(10, 250, 2, dtype="u1").repeat(28 * 28).reshape(120, 1, 28, 28)
    model = privateset.publish((x, Y), math.inf, **BRIEF)
    assert torch.allclose(model.logits(x[:3]), model.logits(np.r_[x[50:99], x[:3]])[-3:], atol=1e-5)


@pytest.mark.parametrize(
    ("schema", "given", "preset"),
    [
        (Schema(Modality.IMAGE, ("a", "b"), (1, 32, 32)), {}, "fast"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 20, 33)), {}, "pretrained"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 64, 64)), {"steps": 5, "prior": "generator"}, "pretrained"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 64, 64)), {"arch": "convnet"}, "fast"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 64, 64)), {"batch_size": 64}, "fast"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 64, 64)), {"preset": "paper"}, "paper"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 16, 16)), {"encoder_size": 32}, "pretrained"),
        (Schema(Modality.IMAGE, ("a", "b"), (1, 16, 16), multi_label=True), {}, "pretrained"),
        (Schema(Modality.TEXT, ("a", "b")), {}, "fast"),
    ],
)
def test_the_default_preset_suits_the_images_and_the_flags(schema, given, preset):
    assert MatchingOptions.of(given).preset_for(schema) == preset


UNEVEN = stripes(1200, classes=2)[0], np.array(["common"] * 1170 + ["scarce"] * 30)


def test_python_names_a_small_class_before_anything_is_spent(tmp_path):
    np.savez(tmp_path / "a.npz", x=UNEVEN[0], y=UNEVEN[1])
    program = (
        "import os, privateset\n"
        "from privateset.privacy.ledger import Ledger\n"
        "Ledger.reserve = lambda *_: os._exit(0)\n"
        "privateset.publish('a.npz', 4, epochs=1, ledger='ledger.json', progress=False)\n"
        "raise SystemExit(1)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "scarce (30)" in done.stderr
    assert "common" not in done.stderr


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("answer", ["y\n", "\n", "no\n", ""])
def test_at_a_terminal_a_run_with_a_small_class_asks_whether_to_go_on(monkeypatch, tmp_path, answer):
    monkeypatch.setattr(sys, "stdin", Terminal(answer))
    monkeypatch.setattr(sys, "stderr", Terminal())
    ledger = tmp_path / "ledger.json"
    if answer == "y\n":
        privateset.publish(UNEVEN, 4, ledger=ledger, **BRIEF)
    else:
        with pytest.raises(privateset.InputError, match="nothing was spent"):
            privateset.publish(UNEVEN, 4, ledger=ledger, **BRIEF)
    assert "[y/N]" in sys.stderr.getvalue()
    assert ledger.exists() == (answer == "y\n")


@pytest.mark.parametrize("shared", ["a record", "a patient"])
def test_public_validation_may_hold_no_training_unit(tmp_path, shared):
    x, y = stripes(60, seed=1, classes=2)
    people = np.arange(1000, 1060)
    np.savez(tmp_path / "train.npz", x=X, y=Y, patient=np.arange(120))
    np.savez(tmp_path / "apart.npz", x=x, y=y, patient=people)
    if shared == "a record":
        x[0] = X[0]
    else:
        people[0] = 7
    np.savez(tmp_path / "shared.npz", x=x, y=y, patient=people)
    given = {"unit": "patient", "schedule": "validation", "batching": "shuffle", **BRIEF}
    with pytest.raises(privateset.InputError, match=r"^1 .* --public-validation"):
        privateset.publish(tmp_path / "train.npz", 8, public_validation=tmp_path / "shared.npz", **given)
    model = privateset.publish(tmp_path / "train.npz", 8, public_validation=tmp_path / "apart.npz", **given)
    assert "--public-validation steered the training, and is not protected" in model.guarantee


def test_a_combination_states_what_its_parts_assume():
    given = {"arch": "mlp", "spc": 1, "steps": 1, "progress": False}
    declared = privateset.distill((X, Y), 1, records=120, classes="0,1", **given)
    measured = privateset.distill((X, Y), 1, **given)
    assert ["--records" in part.guarantee for part in (declared, measured)] == [True, False]
    assert ["spelling" in part.guarantee for part in (declared, measured)] == [False, True]
    both = privateset.combine([declared, measured]).guarantee
    assert "--records" in both
    assert "spelling" in both


@pytest.fixture
def stopped(cli, tmp_path, monkeypatch):
    """A run in `work`, stopped at its first checkpoint, and the flags that resume it."""
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    np.savez("a.npz", x=X, y=Y)
    flags = ["--eps", 8, "--epochs", 4, "--ledger", "ledger.json", "--total-eps", 8]
    interrupt(cli, monkeypatch, "publish", "a.npz", *flags, "--out", "first")
    return [*flags, "--resume"]


def interrupt(cli, monkeypatch, *command):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", stop)
        assert cli(*command).status == 130


def test_a_run_is_resumed_only_on_its_own_data(cli, stopped):
    shutil.copy("a.npz", "b.npz")
    cli("publish", "b.npz", *stopped, "--out", "first").refused("other data", "--data-moved")
    assert cli("publish", "b.npz", *stopped, "--out", "first", "--data-moved").status == 0


def test_a_run_that_moved_with_its_data_and_its_ledger_resumes(cli, stopped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.move(tmp_path / "work", tmp_path / "moved"))
    assert cli("publish", "a.npz", *stopped, "--out", "first").status == 0


@pytest.mark.parametrize("first_finishes", [True, False])
def test_a_ledger_lets_only_one_copy_of_a_stopped_run_go_on(cli, stopped, monkeypatch, first_finishes):
    shutil.copytree("first.unfinished", "second.unfinished")
    first = ["publish", "a.npz", *stopped, "--out", "first"]
    if first_finishes:
        assert cli(*first).status == 0
    else:
        interrupt(cli, monkeypatch, *first)
    cli("publish", "a.npz", *stopped, "--out", "second").refused("another copy")
    if not first_finishes:
        assert cli(*first).status == 0
    with open("ledger.json") as file:  # noqa: PTH123
        assert [entry["epsilon"] for entry in json.load(file)["releases"]] == [8]


def test_a_copy_that_is_resumed_while_the_first_is_going_leaves_one_release(cli, stopped, monkeypatch, tmp_path):
    check_again = RunFolder.check_again

    def finish_a_copy_first(folder, journal):
        monkeypatch.setattr(RunFolder, "check_again", check_again)
        shutil.copytree("first.unfinished", "second.unfinished")
        privateset.publish("a.npz", 8, epochs=4, ledger="ledger.json", out="second", resume=True, progress=False)

    monkeypatch.setattr(RunFolder, "check_again", finish_a_copy_first)
    assert cli("publish", "a.npz", *stopped, "--out", "first").status == 3
    assert [(tmp_path / "work" / name).exists() for name in ("first", "second")] == [False, True]


def test_what_a_release_could_not_hold_is_refused_before_anything_is_spent(source):
    x, y = stripes(60)
    with pytest.raises(privateset.InputError, match="more than 1,000 characters"):
        privateset.distill((x, ["a" * 1001 + str(label) for label in y]), 1)
    with pytest.raises(privateset.InputError, match="the limit is 16"):
        privateset.distill((x, y), 1, encoder=[f"nobody/model-{n}" for n in range(17)])
    assert source.draws == []


def test_copies_count_once_in_a_private_count_and_each_time_in_an_exact_one():
    x, y = stripes(60)
    twice = np.concatenate([x, x]), np.concatenate([y, y])
    assert privateset.count(twice, 1000) == pytest.approx(60, abs=0.1)
    assert privateset.count(twice, float("inf")) == pytest.approx(120)
