"""`inspect`: the forecast, each method's plan, the settings file and near copies."""

import math
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import privateset
from privateset.evaluation import forecast
from tests.support.accountants import second_opinion
from tests.support.data import grains, picture, stripes, table, write_files
from tests.support.tickets import tickets


@pytest.fixture
def two_rounds(monkeypatch):
    monkeypatch.setattr(forecast, "ROUNDS_SECONDS", 0)


def faint(count, seed=0):
    """Stripes that noise mostly drowns, so that ε matters."""
    x, y = stripes(count, seed, shape=(8, 8))
    noise = np.random.default_rng(seed + 9).integers(0, 256, x.shape)
    return (0.35 * x + 0.65 * noise).astype(np.uint8), y


@pytest.mark.slow
@pytest.mark.parametrize("people", [False, True])
def test_the_forecast_is_near_real_runs(tiny, source, monkeypatch, people):
    """The trials have a third of the records, so their noise must be scaled."""
    monkeypatch.setattr(forecast, "MAX_TRIAL_RECORDS", 600)
    monkeypatch.setattr(forecast, "ROUNDS_SECONDS", math.inf)
    given = {"encoder": tiny["encoder"].split(",")[0], "encoder_size": 16, "progress": False}
    if people:
        given["unit"] = (np.arange(1800) // 2).tolist()
    x, y = faint(1800)
    test_x, test_y = faint(900, seed=1)
    found = privateset.inspect((x, y), [0.1, 4], forecast=True, **given)

    real = []
    for eps in (0.1, 4):
        releases = [privateset.distill((x, y), eps, spc=1, steps=1, **given) for _ in range(3)]
        teachers = [privateset.load_model(release, encoder=given["encoder"]) for release in releases]
        real.append(
            100 * np.mean([teacher.logits(test_x[:, None]).argmax(1).numpy() == test_y for teacher in teachers])
        )
    weak, strong = found["forecast"]
    assert real[1] > real[0] + 15
    assert strong["teacher"] == pytest.approx(real[1], abs=4)
    assert weak["teacher"] == pytest.approx(real[0], abs=4 + 1.5 * weak["spread"])
    assert strong["teacher"] == pytest.approx(np.mean(list(strong["per_class"].values())))
    assert found["majority"] == pytest.approx(100 / 3)


def test_a_failing_class_is_named_with_what_would_mend_it(cli, flags, tmp_path, monkeypatch, source, two_rounds):
    monkeypatch.chdir(tmp_path)
    x, y = stripes(900)
    np.savez("data.npz", x=x, y=y)
    found = cli("inspect", "data.npz", *flags, "--forecast", "--eps", "0.01,4", "--json").json
    weak, strong = found["forecast"]
    assert strong["failing"] == []
    assert {remedy["class"] for remedy in weak["failing"]} == {name for name in "012" if weak["per_class"][name] < 50}
    # μ is 0.0040 at ε = 0.0097 and 0.90 at ε = 3.88, which is what the size leaves of each.
    assert weak["failing"][0]["epsilon"] == 4
    assert weak["failing"][0]["units"] == pytest.approx(900 * 0.90 / 0.0040, rel=0.1)
    assert found["private"] is False
    assert sorted(path.name for path in tmp_path.iterdir()) == ["PRIVATE.forecast.png", "data.npz"]
    assert Image.open(found["plot"]).width > 500


def test_a_forecast_of_text_says_that_it_is_private_and_sets_no_epsilon(cli, desk, tiny_encoder, tmp_path, two_rounds):
    flags = ["--encoder", tiny_encoder, "--plot", tmp_path / "a.png", "--write-settings", tmp_path / "a.toml"]
    said = " ".join(cli("inspect", desk, "--forecast", "--eps", "1,4", "--unit", "seat", *flags).out.split())
    for words in ("ε = 1 ε = 4", "k2", "as private as the data", "not covered by the guarantee"):
        assert words in said
    assert "eps" not in tomllib.loads((tmp_path / "a.toml").read_text(encoding="utf-8"))
    cli("inspect", desk, "--eps", "1,4").refused("--forecast")


@pytest.mark.parametrize("method", ["distill", "paper", "publish", "merf"])
def test_each_plan_for_images_has_noise_that_spends_its_epsilon(cli, data, method, brief):
    more = ["--steps", 20] if method in ("distill", "paper") else []
    plan = cli("inspect", data, "--method", method, "--eps", 2, *more, "--json").json["plan"]
    noise = [SimpleNamespace(**event) for event in plan["noise"]]
    left = 1.98 if method == "paper" else 1.94
    assert second_opinion(*noise) == pytest.approx(left, abs=0.03)
    assert plan["seconds"] > 0
    assert plan["memory_bytes"] > 10**8
    assert plan["downloads"] == []


@pytest.mark.slow
def test_a_plan_for_text_lists_its_downloads_and_refuses_another_methods_flags(cli, desk, data, echo):
    plan = cli("inspect", desk, "--method", "evolve", "--endpoint", echo, "--json").json["plan"]
    [download] = plan["downloads"]
    assert download["model"] == "sentence-transformers/all-MiniLM-L6-v2"
    assert download["bytes"] >= 4 * 22_700_000  # Its card gives 22.7 million weights.
    cli("inspect", desk, "--method", "evolve", "--spc", 3).refused("--spc does not apply")
    cli("inspect", data, "--method", "keywords").refused("not for image data")


def test_one_settings_file_serves_the_data_its_split_and_the_release(cli, tmp_path, monkeypatch, brief):
    monkeypatch.chdir(tmp_path)
    x, y = stripes(300)
    write_files(tmp_path, {f"in/{row}_who{row // 2}.png": picture(x[row]) for row in range(300)})
    rows = [[f"{row}_who{row // 2}.png", f"é{y[row]}"] for row in range(300)]
    (tmp_path / "in" / "list.csv").write_bytes(table([["File", "Finding"], *rows], encoding="cp1252"))
    reading = ["--image-column", "File", "--label-column", "Finding", "--unit-pattern", r"who(\d+)"]
    run = ["--encoding", "cp1252", "--eps", 3, "--spc", 2, "--steps", 2, "--arch", "lenet", "--ledger", "ledger.json"]
    first = cli("inspect", "in/list.csv", *reading, *run, "--write-settings", "a.toml", "--json").json
    cli("inspect", "in/list.csv", *reading, "--write-settings", "a.toml").refused("must be a new file")

    settings = ["--settings", "a.toml", "--json"]
    again = cli("inspect", "in/list.csv", *settings).json
    assert (again["digest"], again["units"], again["plan"]["samples"]) == (first["digest"], 150, 6)
    assert cli("split", "in/list.csv", "--out", "split", *settings).status == 0
    made = cli("distill", "split", "--out", "release", *settings).json
    assert (made["epsilon"], made["samples"], made["classes"]) == (3, 6, ["é0", "é1", "é2"])
    assert cli("verify", "release", *settings).json["unit"] == "person"
    assert cli("evaluate", "release", "--test", "split", *settings).json["results"][0]["arch"] == "convnet"
    assert cli("report", "release", "--out", "page.html", *settings).json["safe_to_send"]
    assert cli("ledger", "ledger.json", *settings).json["epsilon"] == 3


def test_a_unit_in_the_file_that_the_split_was_not_made_with_is_obeyed(cli, desk, tmp_path):
    assert cli("split", desk, "--out", tmp_path / "split").status == 0
    (tmp_path / "a.toml").write_text('unit = "seat"')
    assert cli("inspect", tmp_path / "split", "--settings", tmp_path / "a.toml", "--json").json["unit"] == "seat"


def test_what_was_detected_is_written_and_what_would_turn_off_a_check_is_not(desk, tmp_path):
    privateset.inspect(desk, write_settings=tmp_path / "a.toml", owner='St "Mary"', method=None)
    written = tomllib.loads((tmp_path / "a.toml").read_text(encoding="utf-8"))
    assert written == {"text-column": "text", "label-column": "label", "owner": 'St "Mary"'}


@pytest.mark.parametrize(
    ("text", "words"), [("epss = 1", "The nearest is eps"), ("[distill]\nspcc = 1", "The nearest is spc")]
)
def test_a_misspelt_key_is_refused_by_any_command(cli, release, tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    cli("verify", release, "--settings", tmp_path / "a.toml").refused(words)


def test_altered_copies_of_images_are_counted_unless_they_are_in_one_unit(tmp_path):
    x, y = grains(600, shape=(32, 32))
    altered = (0.8 * x[:30] + 20 + np.random.default_rng(1).normal(0, 1, x[:30].shape)).astype(np.uint8)
    data = np.r_[x, altered, x[50:55]], np.r_[y, y[:30], y[50:55]]
    assert privateset.inspect((x, y))["near_copies"] == 0
    found = privateset.inspect(data, pairs=tmp_path / "pairs.png")
    assert (found["near_copies"], found["duplicates"]) == (30, 5)
    for pair in found["near_copy_pairs"]:
        assert int(pair["second"].split()[1]) == 600 + int(pair["first"].split()[1])
    assert Image.open(tmp_path / "pairs.png").width > 500
    assert privateset.inspect(data, unit=[*range(600), *range(20), *range(600, 615)])["near_copies"] == 10


def test_texts_that_differ_in_a_word_or_in_their_marks_are_counted():
    chance = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in chance.integers(0, 3000, 20)) for _ in range(900)]
    edited = [f"{text} thanks" for text in texts[:10]] + [f"{text.upper()}!" for text in texts[10:20]]
    found = privateset.inspect((texts + edited, [row[1] for row in tickets(920)]))
    assert found["near_copies"] == 20
    assert all(pair["second"].lower().startswith(pair["first"][:50]) for pair in found["near_copy_pairs"])
