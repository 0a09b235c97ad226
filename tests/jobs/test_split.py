"""`split`: the guarantee holds from the user's own files, and the tables read back as the data did."""

import csv
import json
import random
import shlex
import stat
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from privateset.datasets.records.identity import contents, names_of, owners
from privateset.jobs import run as runs
from privateset.jobs import split as splitting
from privateset.jobs.sides import Sides
from privateset.system.run_options import RunOptions
from privateset.system.spreadsheets import as_cell, from_cell
from tests.support.data import dicom, picture, stripes, table, write_files


@dataclass(frozen=True)
class Row:
    """Rows with one `content` are copies."""

    content: int
    label: str
    person: str

    @property
    def pixels(self):
        return np.random.default_rng(self.content).integers(0, 255, (8, 8), np.uint8)


def as_table(folder, rows):
    cells = [[f"note {row.content}", row.label, row.person] for row in rows]
    return write_files(folder, {"a.csv": table([["text", "label", "patient"], *cells])}) / "a.csv"


def as_folders(folder, rows):
    return write_files(folder, {f"{r.label}/{r.person}/{n}.png": picture(r.pixels) for n, r in enumerate(rows)})


def as_dicom(folder, rows):
    return write_files(folder, {f"{r.label}/{n}.dcm": dicom(r.pixels, r.person) for n, r in enumerate(rows)})


def as_arrays(folder, rows):
    x = np.stack([row.pixels for row in rows])
    np.savez(folder / "a.npz", x=x, y=[row.label for row in rows], patient=[row.person for row in rows])
    return folder / "a.npz"


# How each is written, and the --unit that protects its people.
CONTAINERS = {
    "table": (as_table, "patient"),
    "folders": (as_folders, "folder"),
    "dicom": (as_dicom, None),
    "arrays": (as_arrays, "patient"),
}


def units_at_the_door(container, rows, by_person, drop_copies, through_split):
    """Each unit's records as a run would put them behind the door, or None for a refusal."""
    write, unit = CONTAINERS[container]
    flags = {"unit": unit if by_person else "record", "classes": "a,b"}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name) / "data").mkdir()
        data = write(folder, rows)
        try:
            if through_split:
                splitting.split(data, Path(name) / "split", test_fraction=0.3, drop_copies=drop_copies, **flags)
                data, flags = Path(name) / "split", {}
            records = runs.Run("distill", 1, RunOptions.of(flags)).read(data)
        except privateset.InputError:
            return None
    units = defaultdict(list)
    for owner, content, label in zip(owners(records).tolist(), contents(records), names_of(records), strict=True):
        units[owner].append((content, label))
    return Counter(tuple(sorted(own)) for own in units.values())


def check_neighbours(container, through_split=True):
    def check(chance, by_person, drop_copies):
        before = [Row(n, "ab"[n % 2], f"p{n // 2}") for n in range(30)]
        before += [before[0], before[5]]
        rows = list(before)
        for _ in range(chance.randint(1, 6) if by_person else 1):
            content = chance.choice([chance.randrange(30), chance.randrange(100, 200), chance.randrange(100, 200)])
            rows.insert(chance.randint(0, len(rows)), Row(content, chance.choice("ab"), "new"))
        fewer = units_at_the_door(container, before, by_person, drop_copies, through_split)
        more = units_at_the_door(container, rows, by_person, drop_copies, through_split)
        assert fewer
        if more is not None:
            accepted.append(more != fewer)
            assert fewer - more == Counter()
            assert (more - fewer).total() <= 1

    accepted = []
    for seed in range(20):
        check(random.Random(seed), by_person=seed % 2 == 0, drop_copies=seed % 4 < 2)
    assert sum(accepted) >= 3  # A command that refuses everything must not pass.


@pytest.mark.parametrize("through_split", [True, False], ids=["split", "run"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_one_more_unit_in_the_users_files_leaves_the_others_at_the_door_as_they_were(container, through_split):
    check_neighbours(container, through_split)


def sides_of_version_0_2(records, fraction, seed, drop_copies):
    """Units in a seeded order, each held out while its classes are short of their share."""
    owner, y = owners(records).numpy(), records.y.numpy()
    left = fraction * np.bincount(y)
    held_out = np.zeros(len(y), bool)
    for unit in np.random.default_rng(seed).permutation(records.units):
        own = np.bincount(y[owner == unit], minlength=len(left))
        if (own * (2 * left - own)).sum() > 0:
            held_out[owner == unit] = True
            left -= own
    return Sides(np.flatnonzero(~held_out).tolist(), np.flatnonzero(held_out).tolist(), 0)


def test_a_split_that_balances_the_classes_is_caught(monkeypatch):
    monkeypatch.setattr(splitting, "choose_sides", sides_of_version_0_2)
    with pytest.raises(AssertionError, match="Counter"):
        check_neighbours("table")


def test_dropping_the_copies_whose_labels_differ_is_caught(monkeypatch):
    def without_disagreement(records):
        counts = Counter(content for content, _ in set(zip(contents(records), names_of(records), strict=True)))
        rows = [row for row, content in enumerate(contents(records)) if counts[content] == 1]
        return records if records.owner is not None else records.select(rows)

    monkeypatch.setattr(runs, "without_copies", without_disagreement)
    with pytest.raises(AssertionError, match="Counter"):
        check_neighbours("table", through_split=False)


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("seed", range(3))
def test_each_person_is_held_out_with_the_chance_asked_for_and_whole(cli, tmp_path, seed):
    data = as_table(tmp_path, [Row(n, "ab"[n % 2], f"p{n // 2}") for n in range(4000)])
    out = tmp_path / "split"
    assert cli("split", data, "--unit", "patient", "--test-fraction", 0.25, "--seed", seed, "--out", out).status == 0
    train, test = (rows_of(out / name) for name in ("train.csv", "test.csv"))
    assert len({row["text"] for row in train + test}) == len(train + test) == 4000
    assert {row["patient"] for row in train}.isdisjoint(row["patient"] for row in test)
    assert abs(len(test) / 2 - 500) < 4 * (2000 * 0.25 * 0.75) ** 0.5
    assert stat.S_IMODE(out.stat().st_mode) == 0o700
    cli("split", data, "--unit", "patient", "--out", out).refused("already exists")


def test_a_record_that_several_people_have_stays_in_training_and_leaves_the_test_side(cli, tmp_path):
    rows = [Row(n, "ab"[n % 2], f"p{n}") for n in range(100)] + [Row(999, "a", f"p{n}") for n in range(100)]
    command = ["split", as_table(tmp_path, rows), "--unit", "patient", "--out", tmp_path / "split"]
    cli(*command, "--drop-copies").refused("several units", "one id")
    found = cli(*command, "--json").json
    train, test = (rows_of(tmp_path / "split" / name) for name in ("train.csv", "test.csv"))
    assert Counter(row["text"] for row in train)["note 999"] == found["train"]["units"]
    assert "note 999" not in {row["text"] for row in test}
    assert found["dropped"] == found["test"]["units"] == 100 - found["train"]["units"]


def test_dropping_copies_keeps_one_for_each_label_in_training_and_none_that_disagree_in_the_test(cli, tmp_path):
    rows = [Row(n, label, "") for n in range(100) for label in ("aab" if n % 2 else "aa")]
    cells = [[f"note {row.content}", row.label] for row in rows]
    write_files(tmp_path, {"a.csv": table([["text", "label"], *cells])})
    assert cli("split", tmp_path / "a.csv", "--drop-copies", "--out", tmp_path / "s").status == 0
    train, test = (
        [(row["text"], row["label"]) for row in rows_of(tmp_path / "s" / f"{n}.csv")] for n in ("train", "test")
    )
    in_training = {text for text, _ in train}
    assert sorted(train) == sorted({(text, label) for text, label in cells if text in in_training})
    assert sorted(test) == sorted((f"note {n}", "a") for n in range(0, 100, 2) if f"note {n}" not in in_training)


def assert_reads_back(cli, folder, data, *flags):
    """With the flags that it prints, and with none."""
    whole = cli("inspect", data, *flags, "--json").json
    printed = shlex.split(cli("split", data, *flags, "--out", folder / "s", "--json").json["flags"])
    train, test = folder / "s" / "train.csv", folder / "s" / "test.csv"
    train.write_bytes(train.read_bytes() + test.read_bytes().partition(b"\n")[2])
    for given_flags in (printed, []):
        found = cli("inspect", train, *given_flags, "--json").json
        assert (found["digest"], found["units"], found["questions"]) == (whole["digest"], whole["units"], [])
    return rows_of(train)


AWKWARD = ["=1+1", "a;=2+2;", "'quoted", 'say "hi', "list:\nfirst,a\nsecond,b\nend", "- one\n- two", "text", "胸", " x"]


@pytest.mark.parametrize("unit", ["@user", "path", "label", "text", "Image"])
def test_awkward_texts_and_columns_read_back_and_keep_their_columns(cli, tmp_path, unit):
    rows = [
        {"body": f"{AWKWARD[n % 9]} {n}", "topic": ["=a", "b"][n % 2], unit: f"'{n // 2}", "tags": ["x", n]}
        for n in range(90)
    ]
    write_files(tmp_path, {"a.jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode()})
    flags = ["--text-column", "body", "--label-column", "topic", "--unit", unit]
    written = assert_reads_back(cli, tmp_path, tmp_path / "a.jsonl", *flags)
    assert {from_cell(row["body"]): row["tags"] for row in written} == {
        row["body"]: json.dumps(["x", str(n)]) for n, row in enumerate(rows)
    }
    for delimiter in ",;":
        with (tmp_path / "s" / "train.csv").open(encoding="utf-8", newline="") as file:
            assert [cell for row in csv.reader(file, delimiter=delimiter) for cell in row if cell[:1] == "="] == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--labels", "a,b"],
        ["--label-column", "both", "--label-separator", "|"],
        ["--label-column", "a", "--label-column", "b"],
        ["--label-column", "a", "--classes", "0,1,rare"],
        ["--no-labels"],
        ["--label-column", "a", "--text-column", "both", "--text-column", "text"],
    ],
    ids=" ".join,
)
def test_every_kind_of_label_reads_back(cli, tmp_path, flags):
    rows = [[f"note {n}", n % 2, n // 2 % 2, ["x|path", "x", "path"][n % 3]] for n in range(120)]
    write_files(tmp_path, {"a.csv": table([["text", "a", "b", "both"], *rows])})
    assert_reads_back(cli, tmp_path, tmp_path / "a.csv", *flags)


@pytest.mark.parametrize("container", ["files", "arrays"])
def test_a_range_is_applied_once(cli, tmp_path, container):
    x, y = stripes(90)
    if container == "files":
        data = write_files(tmp_path / "a", {f"{y[n]}/{n}.png": picture(x[n].astype("u2") // 2) for n in range(90)})
    else:
        np.savez(data := tmp_path / "a.npz", x=x / 2, y=y)
    assert_reads_back(cli, tmp_path, data, "--range", "0,128", "--size", 12)


def test_a_class_that_had_enough_patients_before_the_split_needs_no_flag_after_it(cli, tmp_path):
    data = as_dicom(tmp_path / "scans", [Row(n, "ab"[n // 2 % 2], f"p{n // 2}") for n in range(80)])
    found = cli("split", data, "--out", tmp_path / "split", "--json").json
    assert found["train"]["units"] < 40
    model = privateset.publish(tmp_path / "split", 8, epochs=1, out=tmp_path / "model", progress=False)
    assert privateset.verify(tmp_path / "model")["unit"] == "PatientID"
    assert model.classes == ["a", "b"]


def test_a_split_from_an_earlier_version_can_be_read_and_not_spent_on(cli, tmp_path):
    rows = [[f"note {n}", "ab"[n % 2]] for n in range(60)]
    write_files(tmp_path, {"train.csv": table([["text", "label"], *rows]), "PRIVATE-split.md": b"# Private"})
    assert read_any(tmp_path, ReadOptions()).texts == [text for text, _ in rows]
    cli("count", tmp_path, "--eps", 1).refused("split again")


def test_too_few_people_to_split_are_refused(cli, tmp_path):
    data = as_table(tmp_path / "data", [Row(n, "ab"[n % 2], "one") for n in range(60)])
    cli("split", data, "--unit", "patient", "--classes", "a,b", "--out", tmp_path / "s").refused("too few")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@settings(max_examples=500)
@given(st.text("=+-@';\t\n\" a1", max_size=8))
def test_any_text_comes_back_from_its_cell(text):
    assert from_cell(as_cell(text)) == text
