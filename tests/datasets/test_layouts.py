"""Datasets laid out as they are published. Each right result comes from the source arrays."""

import io
import json
import re
import shlex
import tarfile
import tempfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import privateset
from privateset.datasets import archives
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from tests.support.data import picture, table, write_files
from tests.support.expected import GREY, NAMES, PEOPLE, Y, assert_holds, read_as, tree

PNG = list(map(picture, GREY))
IDS = [f"scan.{n:03}" for n in range(66)]
TEXTS = [f"Note {n} is about a café" for n in range(66)]


def digest(data, **options):
    return privateset.inspect(data, **options)["digest"]


IMAGES, OF_TEXTS = (GREY, NAMES), (TEXTS, list(NAMES))


def rows(header, *columns):
    return table([header.split(","), *zip(*columns, strict=True)])


def files(names):
    return dict(zip(names, PNG, strict=True))


def parquet(columns, features=None):
    notes = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=notes), buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


IN_PARTS = files(f"part_{n // 40}/deep/{name}.PNG" for n, name in enumerate(IDS))
BY_ID = IN_PARTS | {"meta.csv": rows("Scan,Patient ID,Diagnosis", IDS, PEOPLE, NAMES), f"{IDS[0]}.json": b"{}"}
STUDIES = [f"set/train/patient{person[1:]}/study{n}/view.png" for n, person in enumerate(PEOPLE)]
FLAT = [f"{n}.png" for n in range(66)]
HUB = files(FLAT) | {"metadata.csv": rows("file_name,text,label", FLAT, TEXTS, NAMES)}
LABEL = {"label": {"_type": "ClassLabel", "names": ["oak", "ash", "elm"]}}
BYTES = {"photo": [{"bytes": content, "path": None} for content in PNG], "label": Y, "who": PEOPLE}
ONE_HOT = np.eye(3)[Y].T
# The files, the path that is given, its flags, and whether they name the people.
LAYOUTS = {
    "ids in parts": (BY_ID, "meta.csv --image-column scan --label-column diagnosis --unit 'Patient ID'"),
    "the table's folder": (BY_ID, ". --image-column scan --label-column diagnosis --unit 'Patient ID'"),
    "paths from above the table": (
        files(STUDIES) | {"set/train.csv": rows("Path,label", STUDIES, NAMES)},
        r"set/train.csv --unit-pattern 'patient(\d+)'",
    ),
    "one-hot, apart": (
        IN_PARTS | {"truth/t.csv": rows("image,oak,ash,elm", IDS, *ONE_HOT)},
        "truth/t.csv --images . --labels oak,ash,elm --one-hot",
    ),
    "a row for each box": (
        IN_PARTS | {"t.csv": rows("filename,label,who", IDS * 2, [*NAMES] * 2, PEOPLE * 2)},
        "t.csv --unit who",
    ),
    "ids as floats": (
        IN_PARTS
        | {"t.csv": rows("image,label,who", IDS, NAMES, [p[1:] + ".0" * (n % 2) for n, p in enumerate(PEOPLE)])},
        "t.csv --unit who",
    ),
    "all in the name": (
        files(f"train/{p}-{name}-{n}.png" for n, (p, name) in enumerate(zip(PEOPLE, NAMES, strict=True)))
        | {"test/p0-oak-0.png": PNG[0]},
        r". --label-pattern '-(\w+)-' --unit-pattern '^(p\d+)'",
    ),
    "no header": (files(FLAT) | {"l.txt": table(zip(FLAT, NAMES, strict=True), "\t")}, "l.txt --columns path,label"),
    "metadata": (HUB, "."),
    "metadata in a split": ({f"train/{k}": v for k, v in HUB.items()} | {"test/0.png": PNG[0]}, "."),
    "metadata above the splits": (
        files(f"train/{name}" for name in FLAT)
        | {"test/0.png": PNG[0]}
        | {"metadata.csv": rows("file_name,label", ["test/0.png", *(f"train/{n}" for n in FLAT)], ["oak", *NAMES])},
        ".",
    ),
    "captions beside class folders": (
        tree(PNG) | {"metadata.csv": rows("file_name,text", tree(PNG), TEXTS)},
        ".",
    ),
    "image bytes": ({"a.parquet": parquet(BYTES, LABEL)}, "a.parquet --unit who"),
    "plain bytes": ({"a.parquet": parquet({"raw": PNG, "label": NAMES})}, "a.parquet --image-column raw"),
    "shards": (
        {
            f"data/train-0000{n}-of-00002-9f.parquet": parquet({k: v[n::2] for k, v in BYTES.items()}, LABEL)
            for n in range(2)
        }
        | {"data/test-00000-of-00001.parquet": parquet(BYTES), "README.md": b""},
        ". --unit who",
    ),
    "zip": ({"a.zip": zipped(tree(PNG, under="all/train/") | {"__MACOSX/._a": b"", "README": b""})}, "a.zip"),
    "zip from Windows": ({"a.zip": zipped({k.replace("/", "\\"): v for k, v in tree(PNG).items()})}, "a.zip"),
    "a table in a zip": ({"a.zip": zipped(BY_ID)}, "a.zip/meta.csv --image-column scan --label-column diagnosis"),
    "tar": ({"a.tar.gz": tarred(tree(PNG, under="./"))}, "a.tar.gz"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_source_arrays(cli, tmp_path, monkeypatch, layout):
    content, command = LAYOUTS[layout]
    monkeypatch.chdir(write_files(tmp_path, content))
    found = cli("inspect", *shlex.split(command), "--json").json
    assert (found["digest"], found["units"]) == (digest(IMAGES), 24 if "--unit" in command else 66)


SUGGESTED = {
    "a folder of parts": (BY_ID, ".", r"as the data: (.*)\. If they"),
    "other columns": (BY_ID, "meta.csv", r"Try (.*?)\. Name"),
    "one-hot columns": (IN_PARTS | {"t.csv": rows("scan,oak,ash,elm", IDS, *ONE_HOT)}, "t.csv", r"Try (.*?)\. Name"),
    "one flat folder": (files(f"{name}_{n}.png" for n, name in enumerate(NAMES)), ".", r"name with (.*')\."),
    "names taken for texts": (
        files(FLAT) | {"t.csv": rows("text,label", FLAT, NAMES)},
        "t.csv",
        r"images with (.*)\.",
    ),
    "no header": (files(FLAT) | {"t.csv": table(zip(NAMES, Y, FLAT, strict=True))}, "t.csv", r"Try (.*?)\. Name"),
}


@pytest.mark.parametrize("case", SUGGESTED)
def test_the_flags_that_a_refusal_suggests_settle_it(cli, tmp_path, monkeypatch, case):
    content, path, pattern = SUGGESTED[case]
    monkeypatch.chdir(write_files(tmp_path, content))
    (refusal := cli("inspect", path)).refused()
    flags = shlex.split(re.search(pattern, refusal.err)[1])
    assert len(refusal.err.splitlines()) <= 24
    assert cli("inspect", *[path] * flags[0].startswith("--"), *flags, "--json").json["digest"] == digest(IMAGES)


@pytest.mark.parametrize("name", ["person{p}_virus_{n}.png", "IM-{p:04}-{n}.png", "{p:08}_{n}.png", "{p:x}fe0_{n}.png"])
def test_names_that_repeat_an_id_get_a_pattern_that_finds_it(cli, tmp_path, name):
    pairs = enumerate(zip(NAMES, PEOPLE, strict=True))
    write_files(tmp_path, files(f"{label}/{name.format(p=int(p[1:]) * 4099, n=n)}" for n, (label, p) in pairs))
    [question] = cli("inspect", tmp_path, "--json").json["questions"]
    [_, pattern] = shlex.split(re.search("(--unit-pattern .*) to protect", question)[1])
    assert_holds(read_as(tmp_path, unit_pattern=pattern), GREY, NAMES, PEOPLE)


@pytest.mark.parametrize("name", ["{n}.png", "img_{n}.png", "{label}_{n}.png", "{n}_small.png"])
def test_names_that_only_count_get_none(cli, tmp_path, name):
    write_files(
        tmp_path,
        files(f"{label}/{name.format(label=label, n=n // 3)}".replace("_s", f"{n}_s") for n, label in enumerate(NAMES)),
    )
    assert "--unit-pattern" not in cli("inspect", tmp_path).err


REFUSED = {
    "parts with no table": (IN_PARTS, ".", "look like parts"),
    "two files for an id": (BY_ID | {f"x/{IDS[5]}.jpg": PNG[0]}, LAYOUTS["ids in parts"][1] + " --skip-bad", IDS[5]),
    "a name outside the pattern": (tree(PNG), r". --unit-pattern '(\d[0-8])-'", "09-scan"),
    "several labels as a class": (
        files(FLAT) | {"t.csv": rows("path,label", FLAT, [n.replace("elm", "oak|ash") for n in NAMES])},
        "t.csv",
        "--label-separator '|'",
    ),
    "a missing label": (
        files(FLAT) | {"t.csv": rows("path,label", FLAT, [n.replace("elm", "NaN") for n in NAMES])},
        "t.csv",
        "'NaN' stands for a missing one",
    ),
    "a lost shard": ({"train-00000-of-00002.parquet": parquet(BYTES)}, ".", "their names say 2"),
    "no expression": (tree(PNG), ". --label-pattern (", "not a regular expression"),
    "two units": (tree(PNG), ". --unit folder --unit-pattern a", "do not go together"),
    "a flag for tables": (tree(PNG), ". --image-column a", "--image-column does not apply"),
    "texts and images": ({"a/1.txt": b"One", "b/2.txt": b"Two", "b/3.png": PNG[0]}, ".", "--text-column text"),
    "a member above": ({"a.zip": zipped({"../out.png": PNG[0]})}, "a.zip", "outside"),
    "a member at the root": ({"a.tar.gz": tarred({"/out.png": PNG[0]})}, "a.tar.gz", "outside"),
    "a member twice": ({"a.zip": zipped({"a/b.png": PNG[0], "a//b.png": PNG[1]})}, "a.zip", "twice"),
    "a cut archive": ({"a.zip": zipped(tree(PNG))[:-50]}, "a.zip", "Cannot unpack"),
    "a bad file in an archive": ({"a.zip": zipped(tree(PNG) | {"oak/bad.png": b""})}, "a.zip", "oak/bad.png"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_unclear_is_refused_and_leaves_nothing_in_scratch(cli, tmp_path, monkeypatch, case):
    content, command, words = REFUSED[case]
    (scratch := tmp_path / "scratch" / "inner").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(write_files(tmp_path / "data", content))
    cli("inspect", *shlex.split(command)).refused(words)
    assert list(scratch.parent.rglob("*")) == [scratch]


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_ARCHIVE_BYTES"])
@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tgz", tarred)])
def test_an_archive_past_a_limit_is_refused(cli, tmp_path, monkeypatch, limit, name, pack):
    monkeypatch.setattr(archives, limit, 65)
    cli("inspect", write_files(tmp_path, {name: pack(tree(PNG))}) / name).refused("more than the limit")


def test_a_link_to_a_file_is_that_record_or_is_refused(cli, tmp_path):
    write_files(tmp_path, tree(PNG))
    (tmp_path / "oak" / "again.png").symlink_to("00-scan.png")
    assert_holds(read_as(tmp_path), GREY, NAMES)
    (tmp_path / "elm" / "other.png").hardlink_to(tmp_path / "oak" / "00-scan.png")
    cli("inspect", tmp_path, "--skip-bad").refused("elm/other.png", "another label")


STRAY = [{0: '"{}', 2: '{} by 12"'}.get(n % 5, "{}").format(text) for n, text in enumerate(TEXTS[:65])] + TEXTS[65:]
TEXT_LAYOUTS = {
    "files": (
        {f"train/{name}/{n}_7.txt": t.encode() for n, (name, t) in enumerate(zip(NAMES, TEXTS, strict=True))}
        | {"train/urls.txt": b"a", "test/oak/1.txt": b"Held out", "README": b"About"},
        {},
    ),
    "files in any encoding": (
        {
            f"{name}/{n}": f"{t}\r\n".encode(["utf-8", "cp1252", "utf-16", "utf-8-sig"][n % 4])
            for n, (name, t) in enumerate(zip(NAMES, TEXTS, strict=True))
        },
        {},
    ),
    "no header": ({"a.csv": table(zip(NAMES, Y, TEXTS, strict=True), ";")}, {"columns": "label,n,text"}),
    "numbered labels": ({"train/0000.parquet": parquet({"text": TEXTS, "label": Y}, LABEL)}, {}),
    "the names of files that are not images": ({"a.csv": rows("text,label,filename", TEXTS, NAMES, FLAT)}, {}),
    "one-hot": ({"a.csv": rows("text,oak,ash,elm", TEXTS, *ONE_HOT)}, {"labels": "oak,ash,elm", "one_hot": True}),
}


@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_a_layout_of_texts_gives_the_source_texts(tmp_path, layout):
    content, options = TEXT_LAYOUTS[layout]
    assert digest(write_files(tmp_path, content), **options) == digest(OF_TEXTS)


def test_stray_quotes_that_pair_up_in_many_places_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text(
        "".join(f"{t}\t{n}\n" for t, n in [("text", "label"), *zip(STRAY, NAMES, strict=True)])
    )
    assert digest(tmp_path / "a.tsv") == digest((STRAY, list(NAMES)))


def test_classes_that_were_declared_by_number_keep_their_numbers(tmp_path):
    write_files(tmp_path, {"a.parquet": parquet({"text": TEXTS, "label": Y}, LABEL)})
    assert read_any(tmp_path / "a.parquet", ReadOptions.of({"classes": "0,1,2"})).y.tolist() == Y.tolist()
