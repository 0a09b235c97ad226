import gzip
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Dataset

from privateset import InputError
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from privateset.datasets.tables import raw
from tests.support.data import table
from tests.support.tables import HEADER, as_parquet, workbook
from tests.support.tickets import HEADER as WIDE
from tests.support.tickets import tickets

TEXTS = ['Café "Zoë"; it’s €5, late', "null", "NA", "=1+1", "first\n\nthird", "007", "'quoted'", "a|b\tc"]
ROWS = [[text, label] for text in TEXTS * 3 for label in ("007", "7", "None")]


def json_lines(rows, header=HEADER):
    return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows).encode()


def read(data, **options):
    found = read_any(data, ReadOptions.of(options))
    return [[text, *found.labelling.rows[label]] for text, label in zip(found.texts, found.y, strict=True)]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


CLEAN = table([HEADER, *ROWS])
FILES = {
    "clean.csv": CLEAN,
    "packed.CSV.gz": gzip.compress(CLEAN),
    "windows.csv": CLEAN.replace(b"\n", b"\r\n").decode().encode("utf-8-sig"),
    "excel.csv": b"sep=;\r\n" + table([HEADER, *ROWS], ";", "\r\n", "cp1252"),
    "unicode.txt": table([HEADER, *ROWS], "\t", "\r\n", "utf-16"),
    "titled.tsv": table([["Export"], [], [" Text", "LABEL "], *ROWS[:9], ["", ""], HEADER, *ROWS[9:]], "\t"),
    "pasted.csv": CLEAN.replace(b" late", "\xa0late".encode()),
    "lines.jsonl": json_lines(ROWS),
    "packed.jsonl.gz": gzip.compress(b"\xef\xbb\xbf" + json_lines(ROWS).replace(b"\n", b"\r\n\r\n")),
    "nested.jsonl": json_lines([[*row, {"a": [1]}] for row in ROWS], ["TEXT", "Label", "meta"]),
    "list.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1).encode(),
    "columns.parquet": as_parquet(ROWS),
    "book.xlsx": workbook([["Notes"]], [["Export"], [], HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_records_and_digest(cli, saved, name):
    assert read(saved(FILES[name], name)) == ROWS
    found, turned = (
        cli("inspect", path, "--json").json for path in (saved(FILES[name], name), saved(table([HEADER, *ROWS[::-1]])))
    )
    assert (found["classes"], found["digest"]) == ({"007": 24, "7": 24, "None": 24}, turned["digest"])


def test_the_digest_sees_texts_and_labels(cli, saved):
    changed = [ROWS, [["other", "007"], *ROWS[1:]], [[ROWS[0][0], "7"], *ROWS[1:]]]
    assert len({cli("inspect", saved(table([HEADER, *rows])), "--json").json["digest"] for rows in changed}) == 3


@given(
    st.lists(st.text("a ,;|\t\"'\n=é{}", min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t")
)
def test_any_text_stays_as_typed(tmp_path_factory, texts, delimiter):
    path, rows = tmp_path_factory.getbasetemp() / "any.csv", [[text, "x"] for text in texts]
    path.write_bytes(table([HEADER, *rows], delimiter))
    assert read(path, classes="x,y") == rows


def test_typed_cells_read_as_they_are_shown(saved):
    def pad(sheet):
        sheet["B2"].number_format = "000"

    rows, options = [[12, 7], [1.5, 4.0]], {"classes": "007,7,4"}
    assert read(saved(workbook([HEADER, *rows], change=pad), "a.xlsx"), **options) == [["12", "007"], ["1.5", "4"]]
    assert read(saved(as_parquet(rows), "a.parquet"), **options) == [["12", "7"], ["1.5", "4"]]
    assert read(saved(b'{"text": 1.50, "label": 7}', "a.jsonl"), **options) == [["1.50", "7"]]


def test_tab_separated_text_may_have_bare_quotes(saved):
    rows = [['"Great" film, truly', "a"], ['"Never closed', "b"], ["plain", "a"]]
    assert read(saved("\n".join(map("\t".join, [HEADER, *rows])).encode(), "a.tsv"), classes="a,b") == rows


def test_a_long_cell_is_one_record(saved):
    rows = [["drip " * 60_000 + "drop", "7"], *ROWS]
    assert read(saved(table([HEADER, *rows]))) == rows


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("a.csv", CLEAN + b'one,too,many\nalone\nno label,\n" ",7\n', [74, 75, 76, 77]),
        (
            "a.jsonl",
            json_lines([*ROWS, [None, "7"], ["a", ["7"]], ["\ud800", "7"]]) + b"{cut\n3\n",
            [73, 74, 75, 76, 77],
        ),
        ("a.parquet", as_parquet([*ROWS, [None, "7"], ["a", None]]), [73, 74]),
        ("a.xlsx", workbook([HEADER, *ROWS, ["#NAME?", "7"], ["alone"]]), [74, 75]),
    ],
    ids=["csv", "jsonl", "parquet", "xlsx"],
)
def test_bad_rows_are_all_listed_or_skipped(cli, saved, name, content, rows):
    cli("inspect", saved(content, name)).refused(*(f"row {number}" for number in rows), "--skip-bad")
    assert read(saved(content, name), skip_bad=True) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "flags", "words"),
    [
        ("a.csv", table([["Export"], ["Enquiry", "Team"], *ROWS]), [], ["Enquiry, Team", "--text-column"]),
        ("a.csv", table([["text", "Team"], *ROWS]), [], ["Team", "--label-column", "--no-labels"]),
        ("a.csv", CLEAN, ["--unit", "folder"], ["folder", "text, label"]),
        ("a.csv", CLEAN, ["--unit", "label"], ["a column each"]),
        ("a.csv", CLEAN, ["--size", 8], ["--size"]),
        ("a.csv", CLEAN, ["--no-labels", "--classes", "a,b"], ["contradicts"]),
        ("a.csv", CLEAN + b"a,Ann Smith\n", [], ["Ann Smith", "row 74", "--classes"]),
        ("a.csv", CLEAN + b"\xff,7\n", [], ["UTF-8"]),
        ("a.csv", b"", [], ["none"]),
        ("a.csv", b"text,label\n", [], ["no usable text"]),
        ("a.csv.gz", gzip.compress(CLEAN)[:-20], [], ["Cannot read"]),
        ("a.json", b"// Exported\n[\n{\n}\n]", [], ["neither one JSON object"]),
        ("a.parquet", CLEAN, [], ["Cannot read"]),
        ("a.xlsx", CLEAN, [], ["Cannot read"]),
        ("a.xlsx", workbook([HEADER, *ROWS], [HEADER, *ROWS]), [], ["one sheet"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and value else "",
)
def test_what_is_ambiguous_or_damaged_is_refused(cli, saved, name, content, flags, words):
    cli("inspect", saved(content, name), *flags).refused(*words)


@pytest.mark.parametrize("name", ["packed.CSV.gz", "book.xlsx", "columns.parquet"])
def test_the_limit_is_on_the_unpacked_size(cli, saved, monkeypatch, name):
    rows = [[f"{n}{'a' * 2000}", "7"] for n in range(200)]
    content = {
        "gz": gzip.compress(table([HEADER, *rows])),
        "xlsx": workbook([HEADER, *rows]),
        "parquet": as_parquet(rows),
    }
    monkeypatch.setattr(raw, "MAX_TABLE_BYTES", 100_000)
    path = saved(content[name.rpartition(".")[2]], name)
    assert path.stat().st_size < 100_000
    cli("inspect", path).refused("unpacks")


def test_several_columns_give_every_combination_and_people_are_counted(cli, saved):
    rows = [row for row in tickets(300) if row[1:3] != ["k2", "m1"]]
    flags = ["--label-column", "MOOD", "--label-column", "label", "--unit", "seat", "--json"]
    found = cli("inspect", saved(table([WIDE, *rows])), *flags).json
    assert found["classes"] == {"m1 | k2": 0} | Counter(f"{mood} | {topic}" for _, topic, mood, _ in rows)
    assert (found["records"], found["units"]) == (250, 150)
    declared = cli(
        "inspect", saved(table([WIDE, *rows])), *flags, "--classes", "mood=m3,m2,M1", "--classes", "label=k1,k2,k3"
    )
    assert declared.json["labels"] == {"mood": ["M1", "m2", "m3"], "label": ["k1", "k2", "k3"]}
    assert len(declared.json["classes"]) == 9
    cli("inspect", saved(table([WIDE, *rows])), *flags, "--classes", "m1,m2").refused("MOOD=a,b")
    cli("inspect", saved(table([WIDE, *rows, ["a", "k1", "m9", "c"]])), *flags).refused("in mood", "--classes mood=")


@pytest.mark.parametrize(
    ("classes", "names"),
    [("label=a,b", ("a", "b")), ({"Label": [1, 2]}, ("1", "2")), ("label=0,label=1", ("label=0", "label=1"))],
)
def test_classes_may_name_their_column(classes, names):
    assert ReadOptions.of({"classes": classes}).classes == names


def test_text_may_have_no_labels(cli, saved, tmp_path):
    alone = [[text] for text in TEXTS]
    assert read(saved(table([["text"], *alone]))) == alone
    assert read(saved(b"text\none, two\n", "a.tsv")) == [["one, two"]]
    assert read(saved(CLEAN), no_labels=True) == [row[:1] for row in ROWS]
    cli("distill", saved(table([["text"], *alone])), "--eps", 1, "--out", tmp_path / "out").refused("generate")


def test_a_table_with_paths_is_text_only_if_that_is_said(cli, saved):
    path = saved(table([["path", *HEADER], *(["gone.png", *row] for row in ROWS)]))
    cli("inspect", path).refused("does not exist")
    assert read(path, text_column="text") == ROWS


def test_a_folder_gives_its_splits(desk):
    assert [len(read_any(desk, ReadOptions(classes=("k1", "k2", "k3"), test=test)).y) for test in (False, True)] == [
        600,
        60,
    ]


class Pairs(Dataset):
    classes = ("007", "7", "None")

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index][0], index % 3


def test_texts_can_be_given_in_python():
    texts, labels = map(list, zip(*ROWS, strict=True))
    assert read((texts, labels)) == read((np.array(texts), np.array(labels))) == read(Pairs()) == ROWS
    assert read((texts, None)) == [[text] for text in texts]
    both = read((texts, [(n % 2, label) for n, label in enumerate(labels)]), label_column=["odd", "kind"])
    assert both == [[text, str(n % 2), label] for n, (text, label) in enumerate(ROWS)]
    assert read_any((texts, labels), ReadOptions.of({"unit": np.arange(72) // 3})).owner.bincount().tolist() == [3] * 24
    for data, words in (((texts, labels[1:]), "not as many"), (([*texts[1:], None], labels), "record 71")):
        with pytest.raises(InputError, match=words):
            read(data)


def unquoted(rows, delimiter):
    return "".join(delimiter.join(row) + "\n" for row in rows).encode()


NOTES = [[f"note {n}", "ab"[n % 2]] for n in range(200)]
STRAY = [*NOTES[:9], ['"never closed', "b"], *NOTES[10:190], ['a screen of 15"', "a"], *NOTES[191:]]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
@pytest.mark.parametrize(("columns", "flags"), [(2, []), (2, ["--skip-bad"]), (2, ["--no-labels"]), (1, [])])
def test_two_stray_quotes_swallow_no_rows(cli, saved, name, delimiter, columns, flags):
    path = saved(unquoted([row[:columns] for row in (HEADER, *STRAY)], delimiter), name)
    cli("inspect", path, *flags).refused("line 11", "line 192", "look like rows")


def test_a_tsv_that_is_plainly_unquoted_keeps_every_row_and_every_person(saved):
    rows = [*STRAY, ['"Great" film', "a"]]
    people = [[*row, f'"p{n // 2}"' if n % 2 else f"p{n // 2}"] for n, row in enumerate(rows)]
    path = saved(unquoted([[*HEADER, "who"], *people], "\t"), "a.tsv")
    assert read(path) == rows
    assert read_any(path, ReadOptions.of({"unit": "who"})).units == 101


@pytest.mark.parametrize("options", [{}, {"no_labels": True}, {"skip_bad": True}])
def test_a_letter_with_commas_and_line_breaks_is_one_record(saved, options):
    rows = [["Hi, John\nmy card, the blue one\nRegards, Ann", "a"], ["Hello,\nthanks", "b"], *NOTES]
    assert [row[0] for row in read(saved(table([HEADER, *rows])), **options)] == [text for text, _ in rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_the_encoding_is_found_wherever_the_first_accent_is(saved, encoding):
    rows = [["<meta charset=koi8-r> " + "plain " * 50_000 + "text", "a"], *NOTES, ["Zoë’s café", "b"]]
    assert read(saved(table([HEADER, *rows], encoding=encoding))) == rows


def test_a_cell_at_the_limit_is_read_and_one_past_it_or_with_a_nul_is_named(cli, saved):
    longest = ["a" * 10**7, "a"]
    assert read(saved(table([HEADER, longest, *NOTES])))[0] == longest
    path = saved(unquoted([HEADER, ["a" * (10**7 + 1), "a"], ["n\0l", "a"], *NOTES], ","))
    cli("inspect", path).refused("more than 10,000,000", "row 2", "NUL", "row 3")
    assert read(path, skip_bad=True) == NOTES


def test_no_record_becomes_the_header_or_decides_the_kind(cli, saved):
    rows = [*NOTES[:5], ["path", "label"], *NOTES[5:]]
    assert read(saved(table([HEADER, *rows])), classes="a,b,label") == rows
    path = saved(json_lines(NOTES) + b'{"path": "a.png", "label": "a"}', "a.jsonl")
    cli("inspect", path, "--skip-bad").refused("Only some records", "--text-column")
    assert read(path, text_column="text", skip_bad=True) == NOTES


def test_the_first_record_does_not_choose_how_a_column_is_spelt(saved):
    odd, usual = json_lines(NOTES[:1], ["text", "LABEL"]), json_lines(NOTES, ["text", "Label"])
    first, last = (read_any(saved(both, "a.jsonl"), ReadOptions()).labelling for both in (odd + usual, usual + odd))
    assert list(first.columns) == list(last.columns) == ["label"]


def test_texts_may_have_several_labels(tmp_path):
    marks = [[1, 0], [1, 1], [0, 0]]
    names = [["a"], ["b", "a"], []]
    texts = ["one", "two", "three"]
    rows = [[text, "|".join(own), *row] for text, own, row in zip(texts, names, marks, strict=True)]
    (tmp_path / "a.csv").write_bytes(table([["text", "label", "a", "b"], *rows]))
    for data, flags in [
        (tmp_path / "a.csv", {"labels": "a,b"}),
        (tmp_path / "a.csv", {"label_separator": "|", "classes": "a,b"}),
        ((texts, marks), {"labels": "a,b"}),
        ((texts, names), {"label_separator": "|", "classes": "a,b"}),
    ]:
        records = read_any(data, ReadOptions.of(flags))
        assert records.classes == ("a", "b")
        assert records.y.tolist() == marks
