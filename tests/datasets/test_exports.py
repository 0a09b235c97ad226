"""Files as common tools export them. Each right result comes from the source rows and arrays."""

import io
import json
import re
import shlex
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import privateset
from privateset import InputError
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from privateset.datasets.records.identity import names_of
from privateset.datasets.tables import raw
from privateset.system import patterns
from tests.support.data import dicom, picture, table, write_files
from tests.support.expected import GREY, NAMES, PEOPLE, Y, assert_holds, read_as, tree
from tests.support.tables import HEADER, workbook

PNG = [picture(x) for x in GREY]
TEXTS = [f"Note {n} is late, again" for n in range(66)]
ROWS = [[text, str(name)] for text, name in zip(TEXTS, NAMES, strict=True)]
TAGS = [("ash", "oak") if n % 2 else (str(name),) for n, name in enumerate(NAMES)]


def read(data, **options):
    records = read_any(data, ReadOptions.of(options))
    return [[text, name] for text, name in zip(records.texts, names_of(records), strict=True)]


def saved(folder, content, name="data.csv"):
    return write_files(folder, {name: content}) / name


LANGUAGES = {
    "gbk": {"账单": "我的订单{}被扣了两次款", "配送": "包裹{}还没有送到"},
    "cp949": {"배송": "주문 {} 배송이 늦어요", "결제": "환불 {} 요청합니다"},
    "cp1251": {"доставка": "Посылка {} не пришла", "оплата": "Верните деньги {}"},
    "cp1250": {"doručení": "Zásilka {} nedorazila včas", "účet": "Žádost o vrácení peněz {}"},
    "mac_roman": {"dégât": "Le colis {} est arrivé cassé", "facturé": "J'ai été débité {} fois"},
}


@pytest.mark.parametrize("encoding", LANGUAGES)
def test_a_code_page_is_detected(tmp_path, caplog, encoding):
    rows = [[text.format(n), label] for n in range(24) for label, text in LANGUAGES[encoding].items()]
    assert read(saved(tmp_path, table([HEADER, *rows], encoding=encoding))) == rows
    assert "--encoding" in caplog.text


def test_a_named_encoding_is_used_and_a_row_that_it_lacks_is_a_bad_record(cli, tmp_path):
    rows = [[f"Ψάρι {text}", label] for text, label in ROWS]
    assert read(saved(tmp_path, table([HEADER, *rows], encoding="cp737")), encoding="cp737") == rows
    path = saved(tmp_path, table([HEADER, *rows]) + b"caf\xe9,oak\n")
    cli("inspect", path).refused("--encoding")
    cli("inspect", path, "--encoding", "utf-8").refused("row 68", "--skip-bad")
    assert read(path, encoding="utf-8", skip_bad=True) == rows
    cli("inspect", path, "--encoding", "base64").refused("not a text encoding")


def zip_without_flag(names, encoding):
    """zipfile would flag such names, so they are put in afterwards, in place of ASCII ones of their length."""
    stand_ins = {
        name: letter * len(name.encode(encoding)) for name, letter in zip(sorted(set(names)), "QWZ", strict=True)
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for n, (name, content) in enumerate(zip(names, PNG, strict=True)):
            archive.writestr(f"{stand_ins[name]}/{n}.png", content)
    content = file.getvalue()
    for name, stand_in in stand_ins.items():
        content = content.replace(f"{stand_in}/".encode(), f"{name}/".encode(encoding))
    return content


def test_a_zips_names_are_utf8_or_need_their_encoding(cli, tmp_path):
    names = np.array(["chêne", "frêne", "Rüster"])[Y]
    assert_holds(read_as(saved(tmp_path, zip_without_flag(names, "utf-8"), "a.zip")), GREY, names)
    path = saved(tmp_path, zip_without_flag(names, "cp850"), "b.zip")
    cli("inspect", path).refused("--encoding")
    assert_holds(read_as(path, encoding="cp850"), GREY, names)


ALIGNED = {
    "label first": ("".join(f"{label} {text.replace(',', '')}\n" for text, label in ROWS), "label,text"),
    "label last": ("".join(f"{text.replace(',', ''):30}{label}\n" for text, label in ROWS), "text,label"),
    "a header": ("text      label\n" + "".join(f"{text.replace(',', ''):30}{label}\n" for text, label in ROWS), None),
}


@pytest.mark.parametrize("layout", ALIGNED)
def test_a_table_may_be_aligned_with_spaces_and_have_no_extension(tmp_path, layout):
    content, columns = ALIGNED[layout]
    expected = [[text.replace(",", ""), label] for text, label in ROWS]
    assert read(saved(tmp_path, content.encode(), "train"), columns=columns) == expected


def test_a_list_of_files_aligned_with_spaces_is_read(tmp_path):
    write_files(tmp_path, {f"img/{n}.png": content for n, content in enumerate(PNG)})
    listed = "".join(f"img/{n}.png {name}\n" for n, name in enumerate(NAMES))
    assert_holds(read_as(saved(tmp_path, listed.encode(), "list.txt"), columns="path,label"), GREY, NAMES)


LISTS = {
    "Python": (lambda tags: repr(list(tags)), ","),
    "JSON": (json.dumps, ","),
    "NumPy": (lambda tags: str(np.array(tags)), ","),
    "Label Studio": (lambda tags: json.dumps({"choices": tags}) if tags[1:] else tags[0], ","),
    "doccano": ("#".join, "#"),
}


@pytest.mark.parametrize("writer", LISTS)
def test_a_list_in_a_cell_is_several_labels_or_names_the_flag(cli, tmp_path, writer):
    write, separator = LISTS[writer]
    rows = [[f"{text} {copy}", tags] for text, tags in zip(TEXTS, TAGS, strict=True) for copy in "ab"]
    path = saved(tmp_path, table([HEADER, *([text, write(tags)] for text, tags in rows)]))
    cli("inspect", path).refused(f"--label-separator {shlex.quote(separator)}")
    assert read(path, label_separator=separator) == rows


def test_a_merged_cell_is_in_each_of_its_rows(tmp_path):
    rows = sorted(ROWS, key=lambda row: row[1])

    def merge(sheet):
        for span in ("A1:B1", "B3:B24", "B25:B46", "B47:B68"):
            sheet.merge_cells(span)

    assert read(saved(tmp_path, workbook([["Export"], HEADER, *rows], change=merge), "a.xlsx")) == rows


@pytest.mark.parametrize("masks", [{"name": "scan_mask.png"}, {"folders": [f"{name}/masks" for name in NAMES]}])
def test_masks_are_never_records(cli, tmp_path, masks):
    write_files(tmp_path, tree(PNG) | tree((picture(255 * (x > 99).astype("u1")) for x in GREY), **masks))
    cli("inspect", tmp_path).refused("a mask", "--skip-bad")
    assert_holds(read_as(tmp_path, skip_bad=True), GREY, NAMES)


def test_masks_are_no_class_but_a_class_may_be_of_face_masks(cli, tmp_path):
    write_files(tmp_path / "a", tree(PNG, ["images"] * 66) | tree(PNG, ["masks"] * 66))
    cli("inspect", tmp_path / "a").refused("masks", "--classes")
    names = np.array(["mask", "with_mask", "no_mask"])[Y]
    files = {f"{name}/{name}_{n}.png": content for n, (name, content) in enumerate(zip(names, PNG, strict=True))}
    assert_holds(read_as(write_files(tmp_path / "b", files)), GREY, names)


def test_roboflows_copies_get_a_pattern_that_joins_them(tmp_path):
    originals = [f"{name}{n // 9}_png" for n, name in enumerate(NAMES)]
    files = {f"{NAMES[n]}/{originals[n]}.rf.{n * 7919:032x}.png": content for n, content in enumerate(PNG)}
    [question] = privateset.inspect(write_files(tmp_path, files))["questions"]
    assert "Roboflow" in question
    [pattern] = shlex.split(re.search("--unit-pattern (.*) to protect", question)[1])
    assert_holds(read_as(tmp_path, unit_pattern=pattern, classes="oak,ash,elm"), GREY, NAMES, originals)


def test_cvats_folder_of_unlabelled_images_is_no_class(cli, tmp_path):
    write_files(tmp_path, tree(PNG) | tree((picture(255 - x) for x in GREY), ["no_label"] * 66))
    cli("inspect", tmp_path).refused("no_label", "--skip-bad")
    assert_holds(read_as(tmp_path, skip_bad=True), GREY, NAMES)


def test_the_rows_under_qualtrics_header_are_no_records(cli, tmp_path):
    above = [HEADER, ["What went wrong?", "oak"], ['{"ImportId":"QID1_TEXT"}', '{"ImportId":"QID2"}']]
    path = saved(tmp_path, table([*above, *ROWS]))
    cli("inspect", path).refused("Qualtrics", "row 2", "row 3", "--skip-bad")
    assert read(path, skip_bad=True) == ROWS


@pytest.mark.parametrize(
    "start", ["/data/upload/3/", "C:\\Users\\ann\\upload\\3\\", "/data/local-files/?d=scans%5C", "https://example.org/"]
)
def test_a_path_on_another_machine_is_found_by_its_end(tmp_path, start):
    write_files(tmp_path / "media", {f"3/leaf-{n}.png": content for n, content in enumerate(PNG)})
    path = saved(tmp_path, table([["image", "label"], *([f"{start}leaf-{n}.png", NAMES[n]] for n in range(66))]))
    assert_holds(read_as(path, images=tmp_path / "media"), GREY, NAMES)


def test_a_missing_file_is_not_replaced_by_its_namesake_in_another_folder(cli, tmp_path):
    write_files(tmp_path, {"dog/1.png": PNG[0], "a.csv": b"path,label\ncat/1.png,cat\n"})
    cli("inspect", tmp_path / "a.csv").refused("does not exist")


@pytest.mark.parametrize(("implicit", "name"), [(True, "a.dcm"), (False, "a.dcm"), (True, "IM")])
def test_dicom_needs_no_preamble(tmp_path, implicit, name):
    import pydicom

    def bare(x, person):
        dataset = pydicom.Dataset(pydicom.dcmread(io.BytesIO(dicom(x, person))))
        dataset.save_as(file := io.BytesIO(), implicit_vr=implicit, little_endian=True)
        assert b"DICM" not in file.getvalue()[:132]
        return file.getvalue()

    assert_holds(read_as(write_files(tmp_path, tree(map(bare, GREY, PEOPLE), name=name))), GREY, NAMES, PEOPLE)


def test_a_folder_from_save_to_disk_gives_its_splits_and_its_classes_names(tmp_path):
    import datasets

    label = datasets.ClassLabel(names=["oak", "ash", "elm"])
    train = datasets.Dataset.from_dict({"text": TEXTS, "label": Y}).cast_column("label", label)
    datasets.DatasetDict(train=train, test=train.select(range(3))).save_to_disk(tmp_path / "both")
    train.save_to_disk(tmp_path / "shards", num_shards=2)
    assert read(tmp_path / "both") == ROWS
    assert read(tmp_path / "shards") == ROWS


def task(text, *answers):
    results = [[{"from_name": "tree", "value": {"choices": [answer]}}] for answer in answers]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": result} for result in results]}


def test_label_studios_tasks_are_read(cli, tmp_path):
    tasks = [*(task(*row) for row in ROWS), task("Disputed", "oak", "ash"), task("Not yet labelled")]
    path = saved(tmp_path, json.dumps(tasks).encode(), "project.json")
    cli("inspect", path).refused("disagree", "row 67", "row 68")
    assert read(path, skip_bad=True) == ROWS


def test_coco_is_refused_by_name(cli, tmp_path):
    coco = json.dumps({"images": [{"id": 1}], "annotations": [], "categories": []}, indent=1).encode()
    write_files(tmp_path, {"_annotations.coco.json": coco, "1.png": PNG[0]})
    cli("inspect", tmp_path).refused("COCO")
    cli("inspect", tmp_path / "_annotations.coco.json").refused("COCO")


def test_whole_floats_are_one_class_in_any_container(tmp_path):
    path = saved(
        tmp_path, table([HEADER, *zip(TEXTS, (f"{y}.0" if n % 2 else y for n, y in enumerate(Y)), strict=True)])
    )
    expected = [[text, str(y)] for text, y in zip(TEXTS, Y, strict=True)]
    for data in (path, pd.read_csv(path), (TEXTS, Y.astype(float))):
        assert read(data) == expected
    for labels in (Y.astype("f4"), Y.astype(float).astype(str)):
        assert_holds(read_as((GREY, labels)), GREY, Y)
    assert read(path, classes="0.0,1.0,2.0") == [[text, f"{y}.0"] for text, y in expected]


def test_padded_ids_are_one_person_and_a_failed_formula_is_nobody(cli, tmp_path):
    rows = [[*row, f"{n // 2:05}" if n % 2 else n // 2] for n, row in enumerate(ROWS)]
    path = saved(tmp_path, table([[*HEADER, "who"], *rows, ["a", "oak", "n/a"], ["b", "oak", "#DIV/0!"]]))
    cli("inspect", path, "--unit", "who").refused("who is empty", "row 68", "row 69")
    assert privateset.inspect(path, unit="who", skip_bad=True)["units"] == 33


def test_a_text_that_parquet_stores_once_counts_each_time_towards_the_limit(cli, tmp_path, monkeypatch):
    parquet.write_table(pa.table({"text": ["word " * 2000] * 66, "label": NAMES}), tmp_path / "a.parquet")
    monkeypatch.setattr(raw, "MAX_TABLE_BYTES", 100_000)
    cli("inspect", tmp_path / "a.parquet").refused("unpacks")


def test_an_endless_sheet_and_endless_keys_are_refused_at_their_limits(cli, tmp_path):
    with (
        zipfile.ZipFile(io.BytesIO(workbook([HEADER, *ROWS]))) as sound,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as far,
    ):
        for name in sound.namelist():
            far.writestr(
                name, sound.read(name).replace(b"</row></sheetData>", b'</row><row r="2000000000"/></sheetData>')
            )
    cli("inspect", tmp_path / "a.xlsx").refused("1,048,576 rows")
    records = "\n".join(json.dumps({"text": "a", "label": "b", f"key {n}": 1}) for n in range(2000))
    cli("inspect", saved(tmp_path, records.encode(), "a.jsonl")).refused("2,000 different keys")


@pytest.mark.parametrize("pattern", ["(" * 400 + "p" + ")" * 400, r"\d{99999999999}", "((a{999}){999}){999}"])
def test_a_pattern_too_large_to_compile_is_refused(pattern):
    with pytest.raises(InputError, match="regular expression"):
        ReadOptions.of({"unit_pattern": pattern})


def test_a_pattern_that_backtracks_is_stopped(monkeypatch):
    monkeypatch.setattr(patterns, "SECONDS_FOR_A_PATH", 0.01)
    with pytest.raises(InputError, match="takes too long"):
        patterns.first_group("--unit-pattern", r"((?:a|aa)+)$", "a" * 90 + "!")
