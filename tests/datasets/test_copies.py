"""Copies, overlap and `split`."""

import csv
import shlex
import stat

import numpy as np
import pytest

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from tests.support.data import picture, stripes, table, write_files

X, Y = stripes(300)
PEOPLE = np.arange(300) // 3
# A copy within a person and class, one in another person, and two in another person and class.
ROWS, LABELS, OWNERS = [*range(300), 0, 1, 2, 2], [*Y, 0, 1, 0, 0], [*PEOPLE, 0, 50, 60, 60]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    names = (f"{y}/patient{who}_{n}.png" for n, (y, who) in enumerate(zip(LABELS, OWNERS, strict=True)))
    return write_files(tmp_path_factory.mktemp("scans"), dict(zip(names, map(picture, X[ROWS]), strict=True)))


def test_inspect_counts_copies_people_and_overlap(cli, scans, tmp_path):
    other = {"0/patient7_a.png": X[9], "1/patient900_a.png": X[4], "1/patient901_a.png": 255 - X[0]}
    write_files(tmp_path, {name: picture(x) for name, x in other.items()})
    command = ["inspect", scans, "--unit-pattern", r"patient(\d+)", "--test", tmp_path]
    found = cli(*command, "--json").json
    counts = [found[f"duplicates{kind}"] for kind in ("", "_across_classes", "_across_units")]
    assert (counts, found["overlap"], found["unit_overlap"]) == ([4, 1, 2], 2, 1)
    assert found["units_by_class"] == {"0": 100, "1": 100, "2": 100}
    assert found["records_a_unit"] == {"least": 3, "median": 3, "most": 5}
    said = " ".join(cli(*command).out.split())
    assert "weakens the guarantee" in said
    assert "2 of the 3 records and 1 of the 3 units of --test" in said


def test_evaluate_and_audit_warn_of_overlap_and_only_then(cli, release, data, scans, brief, tmp_path):
    warning = "304 of the 304 records"
    assert warning in cli("evaluate", release, "--test", scans, "--real", scans, "--arch", "mlp").err
    assert "overlap" not in cli("evaluate", release, "--test", data, "--real", data, "--arch", "mlp").err
    sides = ["--members", scans, "--non-members", scans, "--plot", tmp_path / "a.png", "--unit-pattern", r"t(\d+)"]
    assert f"{warning} and 100 of the 100 units" in cli("audit", release, *sides).err


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("unit", [["--unit-pattern", r"patient(\d+)"], ["--unit", "record"]], ids=["people", "records"])
def test_a_split_has_every_record_once_and_nothing_on_both_sides(cli, scans, tmp_path, unit, seed):
    """The classes' shares are not exact, since balancing them let one unit move others between the sides."""
    out = tmp_path / "split"
    made = cli("split", scans, *unit, "--out", out, "--seed", seed, "--json").json
    found = cli("inspect", out, "--test", out, *shlex.split(made["flags"]), "--json").json
    assert (found["overlap"], found.get("unit_overlap", 0)) == (0, 0)
    assert found["records"] + found["test_records"] + made["dropped"] == 304
    listed = [row for side in ("train", "test") for row in csv.DictReader((out / f"{side}.csv").open())]
    files = [(out / row["path"]).resolve() for row in listed]
    assert len(set(files)) == 304 - made["dropped"]
    assert {file.read_bytes() for file in files} == {file.read_bytes() for file in scans.rglob("*.png")}
    assert all(
        f"/{row['label']}/patient{row.get('person', '').removeprefix('patient')}_" in row["path"] for row in listed
    )
    assert stat.S_IMODE(out.stat().st_mode) == 0o700
    cli("split", scans, "--out", out).refused("already exists")


def test_scores_and_attacks_leave_out_what_was_trained_on(cli, release, brief, tmp_path):
    x, y = stripes(400)
    np.savez(train := tmp_path / "train.npz", x=x[:300], y=y[:300], patient=np.arange(300) // 2)
    # Ten records are copies, and twenty more are of training patients.
    rows, patients = np.r_[:10, 300:400], np.r_[1000:1010, :20, 2000:2080]
    np.savez(test := tmp_path / "test.npz", x=x[rows], y=y[rows], patient=patients)
    [score] = privateset.evaluate(release, test, real=train, arch="mlp", unit="patient")
    assert np.sum(score.confusion, axis=1).tolist() == np.bincount(y[320:]).tolist()
    sides = ["--members", train, "--non-members", test, "--unit", "patient", "--plot", tmp_path / "a.png"]
    assert cli("audit", release, *sides, "--json").json["non_members"] == 80


def test_a_split_of_texts_is_safe_in_a_spreadsheet_and_reads_back_unchanged(cli, tmp_path):
    rows = [[f"{'=+-@ '[n % 5]}'text\n{n}", ["=a", "b"][n % 2], f"'{n // 2}"] for n in range(200)]
    write_files(tmp_path, {"a.csv": table([["Body", "Topic", "who"], *rows])})
    given = ["--text-column", "body", "--label-column", "topic", "--unit", "who", "--test-fraction", 0.25]
    assert cli("split", tmp_path / "a.csv", *given, "--out", tmp_path / "s").status == 0
    sides = [read_any(tmp_path / "s", ReadOptions(unit="who", test=test)) for test in (False, True)]
    found = [[t, s.classes[y], s.unit_ids[o]] for s in sides for t, y, o in zip(s.texts, s.y, s.owner, strict=True)]
    assert sorted(found) == sorted([text.strip(), *rest] for text, *rest in rows)
    assert sides[1].units == pytest.approx(25, abs=13)  # Three deviations: each is held out by its own hash.
    assert not any(cell[0] in "=+-@" for row in csv.reader((tmp_path / "s" / "train.csv").open()) for cell in row)


def test_too_few_people_to_split_are_refused(cli, scans, tmp_path):
    given = ["--unit-pattern", "(patient)", "--classes", "0,1,2", "--out", tmp_path / "s"]
    cli("split", scans, *given).refused("too few")
    assert privateset.inspect(scans)["units"] == 304
    assert not list(tmp_path.iterdir())
