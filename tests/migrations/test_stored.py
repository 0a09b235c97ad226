"""What version 0.3.0 stored. The files of earlier formats are tested beside the features that wrote them."""

import json
import shutil

import numpy as np

import privateset
from tests.support.data import FIXTURES, SMALL, stripes


def test_a_release_of_format_2_opens_whole():
    folder = FIXTURES / "release-2"
    found = privateset.verify(folder)
    assert [found[key] for key in ("verified", "epsilon", "unit", "questions")] == [True, 8, "patient", []]
    coreset = privateset.load(folder)
    assert np.array_equal(coreset.x, np.load(folder / "coreset.npz")["x"])
    assert coreset.recipe == json.loads((folder / "recipe.json").read_text())


def test_a_ledger_of_format_2_keeps_its_entry_and_its_total(cli, tmp_path):
    ledger = shutil.copy(FIXTURES / "ledger-2.json", tmp_path / "ledger.json")
    [entry] = json.loads(ledger.read_text())["releases"]
    assert entry["fingerprint"] == privateset.verify(FIXTURES / "release-2")["fingerprint"]
    command = ["distill", patients(tmp_path), "--unit", "patient", *SMALL, "--ledger", ledger, "--out", tmp_path / "a"]
    cli(*command, "--eps", 12.5).refused("20")
    assert cli(*command, "--eps", 12).status == 0
    assert json.loads(ledger.read_text())["releases"][0] == entry


def patients(folder):
    x, y = stripes(240, shape=(8, 8))
    np.savez(folder / "data.npz", x=x, y=y, patient=np.arange(240) // 2)
    return folder / "data.npz"


def test_a_stopped_run_of_format_2_takes_the_steps_that_were_left(cli, tmp_path, source):
    folder = shutil.copytree(FIXTURES / "stopped-2.unfinished", tmp_path / "out.unfinished")
    planned = json.loads((folder / "journal.json").read_text())["stages"]
    flags = ["--unit", "patient", "--eps", 8, "--spc", 2, "--steps", 10, "--out", tmp_path / "out", "--resume"]
    assert cli("distill", patients(tmp_path), *flags).status == 0
    assert json.loads((tmp_path / "out" / "privacy.json").read_text())["stages"] == planned
    assert source.draws == ["gaussian"] * 12  # Six steps of two sums.


def test_a_split_of_format_1_keeps_its_unit_and_its_small_class():
    found = privateset.inspect(FIXTURES / "split-1")
    assert found["unit"] == "customer"
    assert found["classes"] == {"a": 21, "b": 15}
    assert found["questions"] == []


def test_a_transfer_set_of_format_3_opens_whole_and_its_teacher_gives_its_logits():
    folder = FIXTURES / "transfer-set-3"
    assert privateset.verify(folder)["verified"]
    coreset = privateset.load(folder)
    assert np.array_equal(coreset.logits, np.load(folder / "coreset.npz")["logits"])
    assert np.allclose(privateset.load_model(folder).logits(coreset.x), coreset.logits, atol=1e-3)


def test_a_stopped_run_of_format_3_takes_the_steps_that_were_left(cli, tmp_path, source):
    folder = shutil.copytree(FIXTURES / "stopped-3.unfinished", tmp_path / "out.unfinished")
    planned = json.loads((folder / "journal.json").read_text())["stages"]
    flags = ["--unit", "patient", "--eps", 8, "--spc", 2, "--steps", 10, "--out", tmp_path / "out", "--resume"]
    assert cli("distill", patients(tmp_path), *flags, "--data-moved").status == 0
    assert json.loads((tmp_path / "out" / "privacy.json").read_text())["stages"] == planned
    assert source.draws == ["gaussian"] * 24  # Two rounds of the start and ten steps, of two sums each.


def test_a_split_of_format_2_keeps_its_unit_and_passes_over_the_flags_of_its_source():
    found = privateset.inspect(FIXTURES / "split-2", text_column="Message")
    assert found["unit"] == "customer"
    assert list(found["classes"]) == ["k1", "k2", "k3"]
