import json

import numpy as np
import pytest
import reproduce
from PIL import Image

import privateset
from tests.support.stopping import stop_at_checkpoint

from harness import command
from harness.measure import read_results
from harness.plots import panels
from harness.tables import Cell, Release, Table, distilled, published

CELL = Cell(distilled("mnist", 3, spc=1, steps=2), arch="mlp", releases=2)
LARGE = Cell(distilled("mnist"), heavy=True)
COURSE = Release("continual", "mnist", 3, (("spc", 1), ("steps", 2), ("tasks", 2)))
TABLE = Table(
    "small",
    ["", "Ours", "Theirs"],
    [
        ["one", CELL, 81.4],
        ["large", LARGE, None],
        ["course", Cell(COURSE, learner="replay")],
    ],
    plot=panels({"Title": {"Ours": [(1, CELL)], "Theirs": [(1, 81.4)]}}, "x", "y"),
)


def run(*arguments):
    with pytest.raises(SystemExit) as stopped:
        command.main([TABLE], list(map(str, arguments)))
    return stopped.value.code


def test_the_docs_show_what_the_results_hold():
    page = command.PAGE.read_text(encoding="utf-8")
    assert command.rendered(page, reproduce.TABLES, read_results(command.RESULTS)) == page
    assert command.rendered(page, reproduce.TABLES, {}) != page


def test_figures_name_their_protocol_and_missing_ones_their_command():
    results = {CELL.key: [{"accuracy": 90.0}, {"accuracy": 91.0}]}
    assert TABLE.markdown(results).splitlines()[2:] == [
        "| one | **90.5** (90.0, 91.0) | 81.4 |",
        "",
        "Bold figures use the `quick` protocol. "
        "Not measured: 2 figures for “large” and “course”, which `scripts/reproduce small --full` would add.",
    ]
    mixed = TABLE.markdown({CELL.in_full().key: [{"accuracy": 95.0}], LARGE.key: [{"accuracy": 80.0}]})
    assert "| **95.0** (95.0), `paper` protocol |" in mixed
    assert "| **80.0**, `quick` protocol |" in mixed
    assert mixed.endswith("|\n\nNot measured: 1 figure for “course”, which `scripts/reproduce small` would add.")


def test_a_row_keeps_to_one_protocol():
    table = Table("small", ["", "A", "B"], [["row", CELL, LARGE]])
    results = {cell.key: [{"accuracy": 90.0}] for cell in (CELL, LARGE, LARGE.in_full())}
    assert table.markdown(results).endswith("use the `quick` protocol.")
    assert table.markdown(results | {CELL.in_full().key: [{"accuracy": 95.0}]}).endswith("use the `paper` protocol.")


def test_rows_and_columns_with_no_result_are_left_out_and_headings_are_kept():
    done, missing = (published(Release("publish", "imdb", eps)) for eps in (1, 2))
    rows = [["first", "a", missing, missing], [None, "b", done, missing], ["second", "a", missing, None]]
    table = Table("text: grid", ["Group", "Row", "1", "2"], rows)
    assert table.markdown({done.key: [{"figures": {"accuracy": 70.0}}]}).splitlines() == [
        "| Group | Row | 1 |",
        "|---|---|---|",
        "| first | b | 70.0 |",
        "",
        "Not measured: 4 figures for “a” and “b”, which `scripts/reproduce text --data imdb=FOLDER` would add.",
    ]
    assert table.markdown({}).startswith("Not measured: 5 figures")


@pytest.mark.slow
def test_a_stopped_table_goes_on_and_measures_nothing_twice(brief, four, tmp_path, monkeypatch, capsys):
    path = tmp_path / "results.json"
    flags = ["--results", path, "--data", f"mnist={four}"]
    assert run(*flags, "--only", "mlp quick 0") == 0
    [first] = json.loads(path.read_text())[CELL.key]
    [release] = tmp_path.glob("results.runs/distill*")
    [score] = privateset.evaluate(release, four, arch="mlp")
    assert first["accuracy"] == np.round(score.accuracy, 2)

    with monkeypatch.context() as patch:
        stop_at_checkpoint(patch, 3)
        assert run(*flags) == 130
    assert list(tmp_path.glob("results.runs/*.unfinished"))
    assert run(*flags) == 0
    results = json.loads(path.read_text())
    assert results[CELL.key][0] == first
    assert [len(rows) for rows in results.values()] == [1, 2]
    assert not list(tmp_path.glob("results.runs/*.unfinished"))
    assert "Not measured: 1 figure for “large”," in capsys.readouterr().out
    assert Image.open(tmp_path / "small.png").width > 300


@pytest.mark.parametrize("flags", ["large", "--data svhn=here", "--data mnist", "--only ("])
def test_bad_flags_are_refused(tmp_path, flags):
    assert run("--results", tmp_path / "results.json", *flags.split()) == 2
    assert list(tmp_path.iterdir()) == []
