"""Tests 1 and 5 of docs/privacy.md: nothing goes round `PrivateData.release`."""

import json

import numpy as np
import pytest

from privateset.methods.matching import kmeans
from tests.support.data import ROOT, grains, stripes
from tests.support.leaks import by_folder_and_manifest, check_marker, check_replay, command, replay, replayed

EXAMPLE = ROOT / "models" / "small_cnn.py"
DISTILL = "distill --spc 2 --steps 5"
CONTINUAL = "continual --tasks 2 --spc 1 --steps 2 --eval-arch mlp --baselines dpsgd,merf"
PUBLISH = "publish --epochs 3"
METHODS = {
    "fast": DISTILL,
    "fast by person": f"{DISTILL} --unit bed",
    "fast, declared": f"{DISTILL} --records 200 --classes 0,1,2,3",
    "fast, user's network": f"{DISTILL} --arch {EXAMPLE},mlp",
    "fast, with the MLP": f"{DISTILL} --spc 13 --records 99999",
    "fast, many": f"{DISTILL} --spc 125 --records 99999",
    "fast, generator": f"{DISTILL} --prior generator",
    "paper": f"{DISTILL} --preset paper --arch lenet --batch-size 16 --steps 12 --shared-augment",
    "paper by person, user's network": f"{DISTILL} --preset paper --batch-size 4 --unit bed --arch {EXAMPLE}",
    "paper, generator": f"{DISTILL} --preset paper --prior generator --arch convnet-4 --batch-size 8",
    "continual": CONTINUAL,
    "continual by person": f"{CONTINUAL} --unit bed",
    "publish": PUBLISH,
    "publish by person, shuffled": f"{PUBLISH} --unit bed --batching shuffle --batch-size 30 --schedule time",
    "publish, several labels": f"{PUBLISH} --labels a,b,c,d --unit bed",
    "publish, user's network": f"{PUBLISH} --arch {EXAMPLE} --schedule exponential",
    "publish, validation": "publish --arch mlp --batching shuffle --epochs 11 --schedule validation",
}
# The replays of the quick tier: one for each method.
QUICK = ("fast by person", "paper", "continual", "publish")


def test_a_start_from_textures_replays(cli, tmp_path, monkeypatch):
    """The second dataset has a layout, so its own answers would have led to k-means."""

    def prepare(seed, count, out):
        x, y = (stripes if seed else grains)(8 * count, seed, (8, 8), 4)
        np.savez(tmp_path / "data.npz", x=x, y=y)
        return command(DISTILL, tmp_path / "data.npz", out, None)

    first, second = replayed(cli, tmp_path, monkeypatch, prepare)
    assert first == second
    assert json.loads(first[0]["recipe.json"])["settings"]["textures"]


@pytest.mark.parametrize(
    "method", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in METHODS]
)
def test_other_data_with_the_same_answers_gives_identical_files_and_logs(cli, brief, tmp_path, monkeypatch, method):
    check_replay(cli, tmp_path, monkeypatch, METHODS[method])


def test_the_replay_catches_a_method_that_starts_from_the_records(cli, tmp_path, monkeypatch):
    honest = kmeans.first_centres
    monkeypatch.setattr(
        kmeans, "first_centres", lambda *a: honest(*a) + np.load(tmp_path / "data.npz")["x"].mean() / 999
    )
    first, second = replay(cli, tmp_path, monkeypatch, DISTILL)
    assert first[0]["coreset.npz"] != second[0]["coreset.npz"]


@pytest.mark.parametrize(
    "method", [f"{DISTILL} --arch mlp", f"{DISTILL} --arch mlp --preset paper", CONTINUAL, PUBLISH]
)
@by_folder_and_manifest
def test_a_planted_string_is_in_no_file_of_the_release(cli, brief, tmp_path, method, path, unit):
    check_marker(cli, tmp_path, method, path, unit)
