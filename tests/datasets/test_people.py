"""Data that names its people: they are the unit, or the user has said otherwise."""

import json
import random
import shlex

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torchvision.datasets import ImageFolder

import privateset
from tests.support.data import dicom, picture, stripes, table, write_files

X, Y = stripes(120, classes=2)
# 40 people with three records each, all of one class.
WHO = np.arange(120) // 6 * 2 + Y
TEXTS = [f"note {row}" for row in range(120)]


def with_column(folder, name, values=WHO):
    rows = zip(TEXTS, Y, values, strict=True)
    return write_files(folder, {"a.csv": table([["text", "label", name], *rows])}) / "a.csv"


def with_paths(folder, path):
    return write_files(folder, {path.format(y=Y[n], who=WHO[n], n=n): picture(X[n]) for n in range(120)})


def flag_in(question):
    return shlex.split(question.partition("Add ")[2].partition(" to protect")[0])


def assert_asks(cli, data, out):
    """`inspect` reads it, a run refuses it, and either answer settles it."""
    found = cli("inspect", data, "--json").json
    [question] = found["questions"]
    assert found["units"] == 120
    ledger = ["--ledger", out / "ledger.json"]
    cli("count", data, "--eps", 1, *ledger).refused("--unit record", "Nothing was spent")
    cli("publish", data, "--eps", 1, "--out", out / "model", *ledger).refused("--unit record")
    cli("split", data, "--out", out / "split").refused("--unit record")
    assert not out.exists()
    assert cli("count", data, "--eps", "inf", *flag_in(question), "--json").json["count"] == pytest.approx(40)
    assert cli("count", data, "--eps", "inf", "--unit", "record", "--json").json["count"] == pytest.approx(120)


@pytest.mark.parametrize(
    "name",
    ["patient_id", "Patient ID", "PatientID", "customer", "MRN", "hashed_user_id", "Author", "subject_id", "lesion_id"],
)
def test_a_column_that_names_people_stops_a_run(cli, tmp_path, name):
    assert_asks(cli, with_column(tmp_path, name), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_age", WHO),
        ("user_agent", WHO),
        ("is_customer", Y),
        ("ticket_id", range(120)),
        ("id", range(120)),
        ("study_id", range(120)),
        ("Subject", [f"About order {who}" for who in WHO]),
        ("group", Y),
    ],
)
def test_other_columns_do_not(tmp_path, name, values):
    assert privateset.inspect(with_column(tmp_path, name, values))["questions"] == []


@pytest.mark.parametrize(
    "path",
    ["{y}/anna{who}/{n}.png", "{y}/patient{who}_{n}.png", "{y}/{who:08}_{n}.png", "{y}/s{who}/visit/{n}.png"],
)
def test_paths_that_name_people_stop_a_run(cli, tmp_path, path):
    assert_asks(cli, with_paths(tmp_path / "scans", path), tmp_path / "out")


@pytest.mark.parametrize(
    "path", ["{y}/{n}.png", "{y}/img_{n:04}.png", "{y}/images/{y}_{n}.png", "train/{y}/scan {n}.png"]
)
def test_other_paths_do_not(tmp_path, path):
    assert privateset.inspect(with_paths(tmp_path, path))["questions"] == []


def test_a_counter_that_starts_again_in_each_class_is_no_id(tmp_path):
    write_files(tmp_path, {f"{['person', 'dog'][n % 2]}/{n // 2}_{n % 7}.png": picture(X[n]) for n in range(120)})
    assert privateset.inspect(tmp_path)["questions"] == []


@pytest.mark.parametrize("key", ["patient", "patient_train"])
def test_an_array_that_names_people_stops_a_run(cli, tmp_path, key):
    suffix = key.removeprefix("patient")
    np.savez(tmp_path / "a.npz", **{f"x{suffix}": X, f"y{suffix}": Y, key: WHO})
    assert_asks(cli, tmp_path / "a.npz", tmp_path / "out")


def test_a_table_beside_the_class_folders_that_names_people_stops_a_run(cli, tmp_path):
    with_paths(tmp_path, "{y}/{n}.png")
    rows = [[f"{Y[n]}/{n}.png", WHO[n]] for n in range(120)]
    write_files(tmp_path, {"metadata.csv": table([["file_name", "patient_id"], *rows])})
    cli("count", tmp_path, "--eps", 1).refused("metadata.csv", "--unit patient_id")


def test_python_objects_that_name_people_stop_a_run(tmp_path):
    import pandas as pd

    class Dicts(torch.utils.data.Dataset):
        def __len__(self):
            return 120

        def __getitem__(self, n):
            return {"image": X[n], "label": Y[n], "patient_id": WHO[n]}

    frame = pd.DataFrame({"text": TEXTS, "label": Y, "customer": WHO})
    for data in (frame, Dicts(), ImageFolder(with_paths(tmp_path, "{y}/patient{who}_{n}.png"))):
        with pytest.raises(privateset.InputError, match="--unit record"):
            privateset.count(data, 1)
        assert privateset.count(data, float("inf"), unit="record") == pytest.approx(120)


def test_the_patient_is_preferred_to_the_lesion(tmp_path):
    rows = [[TEXTS[n], Y[n], n // 2, WHO[n]] for n in range(120)]
    write_files(tmp_path, {"a.csv": table([["text", "label", "lesion_id", "patient_id"], *rows])})
    assert "--unit patient_id" in privateset.inspect(tmp_path / "a.csv")["questions"][0]


def scans(folder, patients, classes=Y, **tags):
    files = {f"{classes[n]}/{n}.dcm": dicom(X[n], str(patients[n]), StudyInstanceUID=f"1.{n // 2}") for n in range(120)}
    return write_files(folder, files)


def test_dicom_is_protected_by_patient_unasked(cli, tmp_path):
    data = scans(tmp_path / "scans", WHO)
    assert cli("count", data, "--eps", "inf", "--json").json["count"] == pytest.approx(40)
    model = privateset.publish(data, 8, epochs=1, out=tmp_path / "model", ledger=tmp_path / "ledger.json")
    assert 'one person with all their records, as told by "PatientID"' in model.guarantee
    assert json.loads((tmp_path / "ledger.json").read_text())["unit"] == "PatientID"
    assert "one record" in privateset.publish(data, 8, epochs=1, unit="record").guarantee


def test_a_study_is_not_called_a_person(tmp_path):
    guarantee = privateset.publish(scans(tmp_path, WHO), 8, epochs=1, unit="StudyInstanceUID").guarantee
    assert 'all the records that have one "StudyInstanceUID"' in guarantee
    assert "one person" not in guarantee


@pytest.mark.parametrize(
    "patients", [[""] * 120, ["anonymous"] * 120, ["", *WHO[1:]]], ids=["none", "one", "nearly all"]
)
def test_dicom_whose_ids_do_not_tell_people_apart_stops_a_run(cli, tmp_path, patients):
    assert privateset.inspect(scans(tmp_path, patients))["records"] == 120
    cli("count", tmp_path, "--eps", 1, "--skip-bad").refused("PatientID", "--unit record")


@pytest.mark.parametrize("unit", [[], ["--unit", "record"]])
def test_a_folder_for_each_patient_is_not_a_class(cli, tmp_path, unit):
    scans(tmp_path, np.arange(120) % 3, classes=["first", "second", "third"] * 40)
    cli("count", tmp_path, "--eps", 1, "--by-class", *unit).refused("one patient's files", "--classes")


@pytest.mark.parametrize("names", [["Adams_Ruth", "Tom Baker"], ["patient01", "patient02"]])
def test_classes_that_are_named_like_people_must_be_declared(names):
    data = (X, np.array(names)[Y])
    with pytest.raises(privateset.InputError, match="seem to be people"):
        privateset.histogram(data, 1)
    assert set(privateset.histogram(data, 1, classes=names)) == set(names)


DATASET = TensorDataset(torch.tensor(X), torch.tensor(Y))
CHOSEN = np.random.default_rng(0).permutation(120)[:100]


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(DATASET, sampler=CHOSEN.tolist()),
        DataLoader(DATASET, 7, sampler=SubsetRandomSampler(CHOSEN.tolist())),
        DataLoader(DATASET, batch_sampler=CHOSEN.reshape(10, 10).tolist()),
        DataLoader(DATASET, sampler=WeightedRandomSampler(np.isin(range(120), CHOSEN), 50)),
    ],
    ids=["list", "subset", "batches", "weights"],
)
def test_a_sampler_chooses_the_records_and_their_ids_stay_with_them(loader):
    found = privateset.inspect(loader, unit=WHO, classes="0,1")
    assert found["digest"] == privateset.inspect((X[CHOSEN], Y[CHOSEN]))["digest"]
    assert found["units_by_class"] == {str(y): len(set(WHO[CHOSEN][Y[CHOSEN] == y])) for y in (0, 1)}


def test_ids_that_may_be_in_the_samplers_order_are_refused():
    with pytest.raises(privateset.InputError, match="cannot be paired"):
        privateset.inspect(DataLoader(DATASET, sampler=CHOSEN.tolist()), unit=WHO[CHOSEN])


@pytest.mark.parametrize("shuffles", [False, True])
def test_ids_are_paired_only_with_a_stream_that_keeps_its_order(shuffles):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((X[n], int(Y[n])) for n in (random.sample(range(120), 120) if shuffles else range(120)))

    if shuffles:
        with pytest.raises(privateset.InputError, match="cannot be paired"):
            privateset.inspect(Stream(), unit=WHO)
    else:
        assert privateset.inspect(Stream(), unit=WHO)["units_by_class"] == {"0": 20, "1": 20}


@pytest.mark.parametrize("delimiter", [",", ", ", "\t"])
@pytest.mark.parametrize("opening", ['"never closed', '"well; never closed' + "\nanother line" * 40])
@pytest.mark.parametrize("column", ["label", "patient"])
def test_two_stray_quotes_never_swallow_rows(tmp_path, delimiter, opening, column):
    rows = [[f"note {n}", "ab"[n % 2] if column == "label" else f"p{n}"] for n in range(200)]
    rows[104][0] = 'a screen of 15"'
    rows.insert(100, [opening, "a"])
    content = "".join(delimiter.join(row) + "\n" for row in [["text", column], *rows])
    write_files(tmp_path, {"a.txt": content.encode()})
    with pytest.raises(privateset.InputError, match="look like rows"):
        privateset.inspect(tmp_path / "a.txt", unit="patient" if column == "patient" else None)


def test_one_json_records_key_does_not_choose_the_column_of_images(tmp_path):
    with_paths(tmp_path, "{n}.png")
    rows = [{"image": f"{n}.png", "label": int(Y[n])} for n in range(120)]
    rows[7]["path"] = "7.png"
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(privateset.InputError, match="--image-column image"):
        privateset.inspect(tmp_path / "a.jsonl", skip_bad=True)


@pytest.mark.parametrize(("others", "name"), [(1, "Cat"), (15, "Cat"), (16, "cat")])
def test_the_usual_spelling_stays_while_it_leads_by_20_units(others, name):
    labels = ["Cat"] * (50 - others) + ["CAT"] * others + ["Dog"] * 70
    assert set(privateset.inspect((TEXTS, labels))["classes"]) == {name, "Dog"}


def test_one_persons_many_records_do_not_choose_the_spelling():
    labels = ["Cat"] * 25 + ["CAT"] * 70 + ["Dog"] * 25
    units = [*range(25), *["one"] * 70, *range(25)]
    assert list(privateset.inspect((TEXTS, labels), unit=units)["classes"]) == ["Cat", "Dog"]


def test_text_columns_are_joined_in_order(cli, tmp_path):
    rows = [[f"body {n}", Y[n], f"title {n}" if n else ""] for n in range(120)]
    write_files(tmp_path, {"a.csv": table([["body", "label", "title"], *rows])})
    found = cli("inspect", tmp_path / "a.csv", "--text-column", "title", "--text-column", "body", "--json").json
    joined = [f"{title}\n{body}".strip() for body, _, title in rows]
    assert found["digest"] == privateset.inspect((joined, Y))["digest"]
