import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from privateset import InputError
from tests.support.data import picture, table, write_files
from tests.support.expected import GREY, NAMES, PEOPLE, Y, assert_holds, read_as, tree

FILES = tree(map(picture, GREY), ["scans"] * 66, name="é, 1.png")
HEADER = ["path", "label", "patient"]
ROWS = [list(row) for row in zip(FILES, NAMES, PEOPLE, strict=True)]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("manifest"), FILES) / "index.csv"


VARIANTS = {
    "clean": table([HEADER, *ROWS]),
    "excel": table([HEADER, *ROWS], ";", "\r\n", "cp1252"),
    "byte-order mark": table([HEADER, *ROWS], encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "unicode text": table([HEADER, *ROWS], "\t", "\r\n", "utf-16"),
    "old mac": table([HEADER, *ROWS], end="\r"),
    "sep line": b"sep=|\r\n" + table([HEADER, *ROWS], "|"),
    "titles and gaps": table([["Export, December"], [], HEADER, *ROWS[:9], [], ["", "", ""], HEADER, *ROWS[9:]]),
    "untidy header": table([[" Path", "LABEL ", "Patient"], *ROWS]),
    "other columns": table([["", *HEADER[::-1], "note"], *([n, *row[::-1], "a\nb"] for n, row in enumerate(ROWS))]),
    "windows paths": table([HEADER, *([" " + path.replace("/", "\\") + " ", *rest] for path, *rest in ROWS)]),
    "trailing commas": table([HEADER, *([*row, ""] for row in ROWS)]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_manifest_reads_the_same_however_it_was_saved(index, variant):
    index.write_bytes(VARIANTS[variant])
    assert_holds(read_as(index, unit="patient"), GREY, NAMES, PEOPLE)


@given(
    st.lists(
        st.text("0aN7 ,;\"'=é\n", min_size=1).map(str.strip).filter(bool),
        min_size=3,
        max_size=3,
        unique_by=str.casefold,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_any_label_stays_as_typed(index, names, delimiter, encoding):
    labels = [names[label] for label in Y]
    index.write_bytes(table([["path", "Finding"], *zip(FILES, labels, strict=True)], delimiter, encoding=encoding))
    # A name that looks like others joined, as 0;7 does, is refused unless it is declared.
    declared = names if any(mark in name for name in names for mark in ",;") else None
    try:
        records = read_as(index, label_column="finding", classes=declared)
    except InputError as refusal:  # A label such as éaé is a word in several code pages, so asking is right.
        assert encoding == "cp1252"
        assert "too few letters" in str(refusal)
        records = read_as(index, label_column="finding", classes=declared, encoding=encoding)
    assert_holds(records, GREY, labels)


def test_bad_rows_are_all_listed_with_their_numbers(cli, index):
    rows = [list(row) for row in ROWS]
    rows[0][0], rows[1][1], rows[2][2], rows[3][0] = "scans/gone.png", "", " ", "x" * 5000
    rows[4].append("extra")
    rows[5].pop()
    index.write_bytes(table([HEADER, *rows, ROWS[-1]]))  # A row that only repeats another is that record, and no fault.
    flags = [index, "--unit", "patient", "--json"]
    cli("inspect", *flags).refused(*(f"row {number}:" for number in range(2, 8)), "It was read once")
    assert cli("inspect", *flags, "--skip-bad").json["records"] == 60


@pytest.mark.parametrize(
    ("header", "flags", "words"),
    [
        (["File", "Finding", "who"], [], ["File, Finding, who", "--label-column"]),
        (HEADER, ["--unit", "person"], ["person", "patient"]),
        (["path", "label", "Label"], [], ["two columns"]),
        (HEADER, ["--unit", "PatientID"], ["not DICOM"]),
    ],
)
def test_a_missing_or_doubled_column_is_refused(cli, index, header, flags, words):
    index.write_bytes(table([header, *ROWS]))
    cli("inspect", index, *flags).refused(*words)


def test_inspect_says_that_a_run_will_ask_about_a_column_of_people(cli, index):
    index.write_bytes(VARIANTS["clean"])
    assert "Add --unit patient to protect people, or --unit record" in " ".join(cli("inspect", index).out.split())


def test_an_unclosed_quote_cannot_swallow_rows(cli, index):
    rows = table([[*HEADER, "note"], *([*row, "ok"] for row in ROWS)], ";").splitlines(keepends=True)
    index.write_bytes(b"".join([*rows[:64], rows[64].replace(b"ok", b'"ok'), *rows[65:]]))
    cli("inspect", index, "--skip-bad").refused("row 65", "quote")


def test_a_stray_nul_is_one_bad_row_and_not_another_encoding(cli, index):
    index.write_bytes(table([HEADER, *ROWS]).replace(b"oak", b"o\0k", 1))
    cli("inspect", index).refused("row 2:", "not valid Unicode")


def test_ids_that_look_alike_are_one_person(index):
    forms = ["p", "P", " p", "ｐ", "\u200bp"]
    rows = [[path, label, forms[n % 5] + person[1:]] for n, (path, label, person) in enumerate(ROWS)]
    index.write_bytes(table([HEADER, *rows]))
    assert_holds(read_as(index, unit="patient"), GREY, NAMES, PEOPLE)


@pytest.mark.parametrize("column", [1, 2], ids=["label", "unit"])
def test_rows_that_claim_one_image_differently_cannot_be_skipped(cli, index, column):
    claim = [*ROWS[0][:column], ROWS[1][column], *ROWS[0][column + 1 :]]
    index.write_bytes(table([HEADER, claim, *ROWS]))
    cli("inspect", index, "--unit", "patient", "--skip-bad").refused("row 3:", "another label or unit")


@pytest.mark.parametrize(
    ("layout", "sound"),
    [
        ("{person}", True),
        ("images/{person}", True),
        ("{split}/class-{label}/{person}", True),
        ("{person}/study{n}", False),
        ("{label}/{person}/study1", False),
    ],
)
def test_the_unit_folder_must_be_the_person(cli, tmp_path, layout, sound):
    pairs = enumerate(zip(NAMES, PEOPLE, strict=True))
    folders = [layout.format(person=p, label=name, n=n, split=("train", "val")[n % 2]) for n, (name, p) in pairs]
    files = tree(map(picture, GREY), folders)
    write_files(tmp_path, files | {"index.csv": table([HEADER[:2], *zip(files, NAMES, strict=True)])})
    if sound:
        assert_holds(read_as(tmp_path / "index.csv", unit="folder"), GREY, NAMES, PEOPLE)
    else:
        cli("inspect", tmp_path / "index.csv", "--unit", "folder", "--skip-bad").refused("which folder", "column")
