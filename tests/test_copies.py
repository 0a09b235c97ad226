"""Copies, overlap and `split`."""

import csv
import shlex
import stat

import numpy as np
import pytest

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from tests.support import picture, stripes, table, write_files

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
@pytest.mark.parametrize("people", [["--unit-pattern", r"patient(\d+)"], []], ids=["people", "records"])
def test_a_split_has_every_record_once_and_nothing_on_both_sides(cli, scans, tmp_path, people, seed):
    out = tmp_path / "split"
    flags = shlex.split(cli("split", scans, *people, "--out", out, "--seed", seed, "--json").json["flags"])
    found = cli("inspect", out, "--test", out, *flags, "--json").json
    assert (found["overlap"], found.get("unit_overlap", 0), found["records"] + found["test_records"]) == (0, 0, 304)
    assert all(78 <= count <= 84 for count in found["classes"].values())
    listed = [row for side in ("train", "test") for row in csv.DictReader((out / f"{side}.csv").open())]
    assert sorted((out / row["path"]).resolve() for row in listed) == sorted(scans.rglob("*.png"))
    assert all(f"/{row['label']}/patient{row.get('person', '')}" in row["path"] for row in listed)
    assert stat.S_IMODE(out.stat().st_mode) == 0o700
    cli("split", scans, "--out", out).refused("already exists")


def test_dropping_copies_keeps_one_or_if_they_disagree_none(cli, tmp_path):
    np.savez(tmp_path / "a.npz", x=X[ROWS], y=LABELS)
    assert cli("split", tmp_path / "a.npz", "--drop-copies", "--out", tmp_path / "s", "--json").json["dropped"] == 5
    both = [read_any(tmp_path / "s", ReadOptions(test=test)).x.numpy() for test in (False, True)]
    assert sorted(x.tobytes() for x in np.concatenate(both)) == sorted(x.tobytes() for x in np.delete(X, 2, 0))


def test_a_split_of_texts_is_safe_in_a_spreadsheet_and_reads_back_unchanged(cli, tmp_path):
    rows = [[f"{'=+-@ '[n % 5]}'text\n{n}", ["=a", "b"][n % 2], f"'{n // 2}"] for n in range(200)]
    write_files(tmp_path, {"a.csv": table([["Body", "Topic", "who"], *rows])})
    given = ["--text-column", "body", "--label-column", "topic", "--unit", "who", "--test-fraction", 0.25]
    assert cli("split", tmp_path / "a.csv", *given, "--out", tmp_path / "s").status == 0
    sides = [read_any(tmp_path / "s", ReadOptions(unit="who", test=test)) for test in (False, True)]
    found = [[t, s.classes[y], s.unit_ids[o]] for s in sides for t, y, o in zip(s.texts, s.y, s.owner, strict=True)]
    assert (sorted(found), sides[1].units) == (sorted([text.strip(), *rest] for text, *rest in rows), 25)
    assert not any(cell[0] in "=+-@" for row in csv.reader((tmp_path / "s" / "train.csv").open()) for cell in row)


def test_too_few_people_to_split_are_refused(cli, scans, tmp_path):
    given = ["--unit-pattern", "(patient)", "--classes", "0,1,2", "--out", tmp_path / "s"]
    cli("split", scans, *given).refused("too few")
    assert privateset.inspect(scans)["units"] == 304
    assert not list(tmp_path.iterdir())
