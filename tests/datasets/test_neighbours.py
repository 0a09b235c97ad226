"""With one awkward unit added anywhere, the others are read as before, or the input is refused.

Every reader has a way to write its input in `CONTAINERS`, and a test below fails for a new one that has none.
"""

import functools
import gzip
import json
import re
import struct
import tempfile
import zipfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from privateset import InputError
from privateset.datasets import copies, read, reading
from privateset.datasets.detect import previews, quoting
from privateset.datasets.images import arrays
from privateset.datasets.options import ReadOptions
from tests.support.data import dicom, picture, table, write_files
from tests.support.tables import as_parquet, workbook


@dataclass(frozen=True)
class Row:
    """`number` gives the image. `odd` says how a container should make the record awkward, if it can."""

    number: int
    text: str
    label: object
    unit: object
    odd: str = ""

    @property
    def pixels(self):
        side = 12 if self.odd == "size" else 8
        return np.random.default_rng(self.number).integers(0, 255, (side, side), np.uint8)

    @property
    def cells(self):
        return [self.text, str(self.label), str(self.unit)]


HEADER = ["text", "label", "patient"]
ORDINARY = ["plain", "café", 'a screen of 15"', "another"]
AWKWARD = ['"never closed', '"', 'ends in "', '"quoted" word', "path", "text", "\0", "", "胸", "[", "sep=;", "x" * 2000]
# What only a writer that quotes, or a format with types, can keep in one cell.
BREAKING = ["two\nlines", "x,a,p0\ny,b,p1\nz", "x\ta\tp0\ny\tb\tp1\nz", "text,label,patient", "a\rb"]
ODD = ["", "", "size", "broken", "copy", "deep", "kind", "bytes", "key"]


def others(typed):
    """Ids that differ beyond a float's precision, or only in type."""
    ids = (
        [2**60 + n // 2 for n in range(8)] if typed == "long" else [kind(n) for n in range(4) for kind in (int, float)]
    )
    return [Row(n, ORDINARY[n % 4] * (1 + n // 4), "ab"[n % 2], ids[n]) for n in range(8)]


def lines(rows, write):
    """Each row encoded on its own, as when files are joined."""
    return b"".join(write(row).encode("cp1252" if row.odd == "bytes" else "utf-8", "replace") for row in rows)


def unquoted(delimiter, name, order=(0, 1, 2)):
    def write(folder, rows):
        def line(row):
            cells = [re.sub(f"[\r\n{delimiter}]", " ", row.cells[place]) for place in order]
            return delimiter.join(cells) + "\n"

        return write_files(folder, {name: lines([Row(0, *HEADER), *rows], line)}) / name

    return write


def quoted(delimiter, name):
    def write(folder, rows):
        content = lines([Row(0, *HEADER), *rows], lambda row: table([row.cells], delimiter, "\r\n").decode())
        return write_files(folder, {name: gzip.compress(content) if name.endswith("gz") else content}) / name

    return write


def as_json(name, whole):
    def write(folder, rows):
        (folder / "0.png").write_bytes(picture(rows[0].pixels))

        def record(row):
            found = {"text": row.text, "label": row.label, "patient": row.unit} | {"path": "0.png"}
            text = json.dumps(found if row.odd == "key" else dict(list(found.items())[:3]))
            return text[:-2] if row.odd == "broken" else text

        content = "[\n" + ",\n".join(map(record, rows)) + "\n]" if whole else "\n".join(map(record, rows))
        return write_files(folder, {name: content.encode()}) / name

    return write


def typed_table(name, encode):
    def write(folder, rows):
        cells = [[re.sub("[\0\r]", "", cell) for cell in row.cells] for row in rows]
        return write_files(folder, {name: encode(cells)}) / name

    return write


def image_file(row):
    return picture(row.pixels)[: 40 if row.odd == "broken" else None]


def as_folder(folder, rows):
    for row in rows:
        person = folder / str(row.label) / str(row.unit)
        if row.odd == "copy" and not (person.exists() or person.is_symlink()):
            person.parent.mkdir(exist_ok=True)
            person.symlink_to(next(folder / "a" / str(other.unit) for other in rows if other.number == 0))
        elif not person.is_symlink():
            write_files(person, {f"{'study/' * (row.odd == 'deep')}{row.number}.png": image_file(row)})
    return folder


@functools.cache
def dicom_of(number, odd, patient):
    return dicom(Row(number, "", "", patient, odd).pixels, patient)


def as_dicom(folder, rows):
    return write_files(folder, {f"{r.label}/{r.number}.dcm": dicom_of(r.number, r.odd, str(r.unit)) for r in rows})


def as_manifest(folder, rows):
    paths = {row: f"{row.unit}/{'study/' * (row.odd == 'deep')}{row.number}.png" for row in rows}
    write_files(folder, {path: image_file(row) for row, path in paths.items()})
    first = next(path for row, path in paths.items() if row.number == 0)
    listed = [[first if row.odd == "copy" else paths[row], *row.cells[1:], row.text] for row in rows]
    return (
        write_files(folder, {"index.csv": table([["path", "label", "patient", "note"], *listed], end="\r\n")})
        / "index.csv"
    )


def stacked(rows):
    x = np.stack([row.pixels[:8, :8] / 255 for row in rows])
    x[[row.odd == "broken" for row in rows], 0, 0] = np.nan
    return x


def as_npz(folder, rows):
    np.savez(folder / "a.npz", x=stacked(rows), y=[r.cells[1] for r in rows], patient=[r.cells[2] for r in rows])
    return folder / "a.npz"


def as_idx(folder, rows):
    images = struct.pack(">4I", 0xE03, len(rows), 8, 8) + stacked(rows).astype(">f8").tobytes()
    labels = struct.pack(">2I", 0x801, len(rows)) + bytes("ab".find(str(row.label)) % 256 for row in rows)
    return write_files(folder, {"train-images-idx3-ubyte": images, "train-labels-idx1-ubyte": labels})


def values(rows, text):
    return [row.text if text != (row.odd == "kind") else row.pixels for row in rows]


class Listed(torch.utils.data.Dataset):
    def __init__(self, rows, text):
        self.rows, self.values = rows, values(rows, text)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.rows[index].odd == "broken":
            raise OSError("cannot be read")
        return self.values[index], self.rows[index].label


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.items = list(zip(values(rows, False), [row.label for row in rows], strict=True))

    def __iter__(self):
        return iter(self.items)


def as_named_files(folder, rows):
    return write_files(folder, {f"{r.label}_{r.unit}_{r.number}.png": image_file(r) for r in rows})


def as_text_files(folder, rows):
    def file(row):
        return picture(row.pixels) if row.odd == "kind" else lines([row], lambda row: row.text)

    return write_files(folder, {f"{r.label}/{r.unit}/{r.number}{'.png' * (r.odd == 'kind')}": file(r) for r in rows})


def as_zip(folder, rows):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for row in rows:
            archive.writestr(f"all/{row.label}/{row.unit}/{row.number}.png", image_file(row))
    return folder / "a.zip"


def as_ids(folder, rows):
    """A copy is a second file with the first record's id. Labels are marks, or stand between bars."""
    ids = [f"id{0 if row.odd == 'copy' else row.number}" for row in rows]
    write_files(folder, {f"part{r.number}/{name}.png": image_file(r) for r, name in zip(rows, ids, strict=True)})
    listed = [
        [name, r.unit, r.label, f"{r.label}|b", int(r.label == "a"), -1 if r.odd == "key" else r.text[:1] == "c"]
        for r, name in zip(rows, ids, strict=True)
    ]
    return write_files(folder, {"a.csv": table([["image", "patient", "label", "both", "a", "b"], *listed])}) / "a.csv"


def as_captions(folder, rows):
    """Texts, with a column that would make them images if its files existed."""
    (folder / "there.png").write_bytes(picture(rows[0].pixels))
    listed = [[*row.cells, "there.png" if row.odd == "key" else f"{row.number}.png"] for row in rows]
    return write_files(folder, {"a.csv": table([[*HEADER, "filename"], *listed], end="\r\n")}) / "a.csv"


def columns_of(rows):
    images = [{"bytes": None if row.odd == "kind" else image_file(row), "path": "a.png"} for row in rows]
    return {"image": images, "label": [row.cells[1] for row in rows], "patient": [row.cells[2] for row in rows]}


def as_shards(folder, rows):
    for index, some in enumerate((rows[:4], rows[4:])):
        pq.write_table(pa.table(columns_of(some)), folder / f"train-0000{index}-of-00002.parquet")
    return folder


def as_frame(_, rows):
    import pandas as pd

    return pd.DataFrame([[row.text, row.label, row.cells[2]] for row in rows], columns=HEADER)


def as_hugging_face(_, rows):
    import datasets

    return datasets.Dataset(pa.table(columns_of(rows)))


def without_header(folder, rows):
    return write_files(folder, {"a.csv": table([row.cells for row in rows], end="\r\n")}) / "a.csv"


IDS, IN_NAME = "ids", "_(.+)_"
# Further keywords for some containers.
KEYWORDS = {
    "labels in names": {"label_pattern": "^([a-z]+)_"},
    "marks": {"labels": "a,b"},
    "labels between bars": {"label_separator": "|", "label_column": "both"},
    "no header": {"columns": HEADER},
}
# How the input is written, and what says whose a record is.
CONTAINERS = {
    "unquoted csv": (unquoted(",", "a.csv"), "patient"),
    "unquoted tsv": (unquoted("\t", "a.tsv"), "patient"),
    "unquoted tsv, text last": (unquoted("\t", "a.tsv", (1, 2, 0)), "patient"),
    "quoted csv": (quoted(",", "a.csv.gz"), "patient"),
    "quoted tsv": (quoted("\t", "a.tsv"), "patient"),
    "json lines": (as_json("a.jsonl", False), "patient"),
    "json list": (as_json("a.json", True), "patient"),
    "parquet": (typed_table("a.parquet", lambda rows: as_parquet(rows, HEADER)), "patient"),
    "xlsx": (typed_table("a.xlsx", lambda rows: workbook([HEADER, *rows])), "patient"),
    "folder": (as_folder, "folder"),
    "dicom": (as_dicom, "PatientID"),
    "manifest": (as_manifest, "patient"),
    "manifest by folder": (as_manifest, "folder"),
    "labels in names": (as_named_files, IN_NAME),
    "text files": (as_text_files, "folder"),
    "zip": (as_zip, "folder"),
    "ids": (as_ids, "patient"),
    "marks": (as_ids, "patient"),
    "labels between bars": (as_ids, "patient"),
    "texts beside file names": (as_captions, "patient"),
    "no header": (without_header, "patient"),
    "shards of images": (as_shards, "patient"),
    "DataFrame": (as_frame, "patient"),
    "Hugging Face": (as_hugging_face, "patient"),
    "DataLoader": (lambda _, rows: torch.utils.data.DataLoader(Listed(rows, False), 3, True), IDS),
    "npz": (as_npz, "patient"),
    "idx": (as_idx, None),
    "arrays": (lambda _, rows: (stacked(rows), [row.label for row in rows]), IDS),
    "list of images": (lambda _, rows: (values(rows, False), [row.label for row in rows]), IDS),
    "list of texts": (lambda _, rows: (values(rows, True), [row.label for row in rows]), IDS),
    "Dataset of images": (lambda _, rows: Listed(rows, False), IDS),
    "Dataset of texts": (lambda _, rows: Listed(rows, True), IDS),
    "IterableDataset": (lambda _, rows: Streamed(rows), IDS),
}


def units_read(container, rows, by_person, skip_bad):
    """Each unit's converted records with their labels, or None for a refusal."""
    write, unit = CONTAINERS[container]
    unit = None if not by_person else [row.unit for row in rows] if unit == IDS else unit
    given = KEYWORDS.get(container, {}) | {"unit_pattern" if unit == IN_NAME else "unit": unit}
    options = ReadOptions.of({"classes": "0,1" if container == "idx" else "a,b", "skip_bad": skip_bad, **given})
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = reading.read_any(write(Path(folder), rows), options)
        except InputError:
            return None
    contents = found.texts or [row.numpy().tobytes() for row in found.x]
    units = defaultdict(list)
    for index, (content, label) in enumerate(zip(contents, copies.names_of(found), strict=True)):
        units[index if found.owner is None else int(found.owner[index])].append((content, label))
    return Counter(tuple(sorted(records)) for records in units.values())


ADDED = st.lists(
    st.tuples(st.integers(0, 8), st.sampled_from(AWKWARD + BREAKING), st.sampled_from("aaabz"), st.sampled_from(ODD)),
    min_size=1,
    max_size=2,
)


def check_neighbours(container):
    @functools.cache
    def read_before(typed, by_person, skip_bad):
        return units_read(container, others(typed), by_person, skip_bad)

    @settings(max_examples=60, phases=[Phase.generate])
    @given(
        ADDED,
        st.sampled_from(["!new", "~new", 7.0, 0.5]),
        st.sampled_from(["long", "mixed"]),
        st.booleans(),
        st.booleans(),
    )
    def check(added, new, typed, by_person, skip_bad):
        before, by_person = others(typed), by_person and CONTAINERS[container][1] is not None
        rows = list(before)
        for number, (place, text, label, odd) in enumerate(added[: 1 + by_person], 100):
            rows.insert(place, Row(number, text + "é" * (odd == "bytes"), label, new, odd))
        fewer = read_before(typed, by_person, skip_bad)
        more = units_read(container, rows, by_person, skip_bad)
        assert fewer is not None
        if more is not None:
            accepted.append(more != fewer)
            assert (fewer - more, (more - fewer).total() <= 1) == (Counter(), True)

    accepted = []
    check()
    assert sum(accepted) >= 5  # A reader that refuses everything must not pass.


@pytest.mark.parametrize("container", CONTAINERS)
def test_one_more_unit_leaves_the_others_as_they_were_read(container):
    check_neighbours(container)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_checks_change_no_record(container, monkeypatch):
    by_person = CONTAINERS[container][1] is not None
    checked = units_read(container, others("long"), by_person, skip_bad=False)
    for check in ("sign_of_people", "check_collected", "check_records"):
        monkeypatch.setattr(read, check, lambda *_: None)
    assert checked
    assert units_read(container, others("long"), by_person, skip_bad=False) == checked


def test_every_reader_is_tested(monkeypatch):
    met = set()

    def read_by(spec, findings):
        met.add(type(spec.layout))
        return read.read_by(spec, findings)

    monkeypatch.setattr(reading, "read_by", read_by)
    for container in CONTAINERS:
        units_read(container, others("long"), by_person=False, skip_bad=False)
    assert {layout.__name__ for layout in read.READERS.keys() - met} == set()


@pytest.mark.parametrize(
    ("container", "owner", "name", "fault"),
    [
        ("unquoted tsv", quoting._Quotes, "holds_rows", lambda *_: False),
        ("arrays", arrays.Stream, "of_values", arrays.Stream.of),
        ("quoted csv", previews, "_refuse_mixed_encodings", lambda *_: None),
    ],
    ids=["a stray quote swallows rows", "one id decides the type of all", "one row decides the encoding"],
)
def test_a_planted_fault_is_caught(monkeypatch, container, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match="Counter"):
        check_neighbours(container)
