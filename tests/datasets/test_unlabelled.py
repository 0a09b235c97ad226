"""Unlabelled records are those that went in, in their order, whatever holds them."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import privateset
from privateset import InputError
from privateset.datasets.options import ReadOptions
from privateset.datasets.unlabelled.reading import open_unlabelled, read_unlabelled
from tests.support.data import dicom, picture, stripes, table, write_files
from tests.support.tables import as_parquet, workbook

SHAPE = (1, 16, 16)
# The last record is a copy of the first.
X = stripes(5)[0][[0, 1, 2, 3, 4, 0]]
TEXTS = ["café, please", "text", "two\nlines", "007", 'a 15" screen', "café, please"]
NAMES = [f"{number}.png" for number in range(6)]
PICTURES = dict(zip(NAMES, map(picture, X), strict=True))


def read(data, shape=SHAPE, **flags):
    return read_unlabelled(data, ReadOptions.of(flags), shape)


def file(root, name, content):
    return write_files(root, {name: content}) / name


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def listed(root, name, content):
    return file(write_files(root, PICTURES), name, content)


def pixel_table(root):
    rows = [["label", *(f"pixel{place}" for place in range(256))], *(["a", *image.ravel()] for image in X)]
    return file(root, "a.csv", table(rows))


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"image": image} for image in X)


IMAGES = {
    "flat folder": lambda root: write_files(root, PICTURES | {"notes.csv": b"a,b\n1,2\n"}),
    "nested folder": lambda root: write_files(
        root, dict(zip(["a/1.png", "a/z/0.png", "b.png", "c/0.png", "d.png", "e.png"], PICTURES.values(), strict=True))
    ),
    "splits": lambda root: write_files(write_files(root / "train", PICTURES).parent, {"test/0.png": picture(X[1])}),
    "DICOM": lambda root: write_files(root, {f"{number}": dicom(image) for number, image in enumerate(X)}),
    "zip": lambda root: shutil.make_archive(root / "a", "zip", write_files(root / "all", PICTURES)),
    "paths": lambda root: listed(root, "a.csv", table([["path"], *([name] for name in [*NAMES[:5], "0.png"])])),
    "paths and labels": lambda root: listed(root, "a.xlsx", workbook([["Label", "File_Name"], *enumerate(NAMES)])),
    "parquet": lambda root: file(root, "a.parquet", as_parquet([[png] for png in PICTURES.values()], ["image"])),
    "pixels": pixel_table,
    "npz": lambda root: file(root, "a.npz", saved(np.savez, x_train=X, y_train=np.zeros(2), x_test=X[:2])),
    "npz of one array": lambda root: file(root, "a.npz", saved(np.savez_compressed, X)),
    "npy": lambda root: file(root, "a.npy", saved(np.save, X[..., None] / 255)),
    "array": lambda _: X,
    "tensor": lambda _: torch.tensor(X)[:, None] / 255,
    "pair": lambda _: (X, ["a"] * 6),
    "Pillow": lambda _: [Image.fromarray(image).convert("RGB") for image in X],
    "list of paths": lambda root: [write_files(root, PICTURES) / name for name in NAMES],
    "DataFrame": lambda _: pd.DataFrame({"image": list(X)}),
    "Dataset": lambda _: torch.utils.data.TensorDataset(torch.tensor(X)),
    "DataLoader": lambda _: torch.utils.data.DataLoader([(image, 0) for image in X], 4, shuffle=True),
    "stream": lambda _: Streamed(),
}
ROWS = [["id", "Text", "label"], *([number, text, ""] for number, text in enumerate(TEXTS))]
TEXT = {
    "folder": lambda root: write_files(root, {f"{n}.txt": text.encode("utf-16") for n, text in enumerate(TEXTS)}),
    "one column": lambda root: file(root, "a.csv", table([["text"], *([text] for text in TEXTS)])),
    "one unquoted column": lambda root: file(root, "a.csv", table([["text"], [" "], *zip(TEXTS)], ";")),
    "semicolons": lambda root: file(root, "a.csv", table([["My notes"], [], *ROWS, ["", "", ""]], ";", "\r\n")),
    "folder of a table": lambda root: write_files(root, {"a.csv": table(ROWS), "notes.txt": b"About them."}),
    "xlsx": lambda root: file(root, "a.xlsx", workbook(ROWS)),
    "json": lambda root: file(root, "a.jsonl", "\n".join(json.dumps({"text": text}) for text in TEXTS).encode()),
    "npy": lambda root: file(root, "a.npy", saved(np.save, TEXTS)),
    "list": lambda _: TEXTS,
    "pair": lambda _: (TEXTS, None),
    "generator": lambda _: iter(TEXTS),
    "Series": lambda _: pd.Series(TEXTS, index=range(6, 0, -1)),
    "DataFrame": lambda _: pd.DataFrame({"text": TEXTS}),
}


@pytest.mark.parametrize("container", IMAGES)
def test_images_are_read_in_order_with_their_copies(container, tmp_path):
    assert np.array_equal(read(IMAGES[container](tmp_path)), X[:, None])


@pytest.mark.parametrize("container", TEXT)
def test_texts_are_read_in_order_with_their_copies(container, tmp_path):
    assert read(TEXT[container](tmp_path), ()) == TEXTS


@pytest.mark.parametrize("container", ["flat folder", "paths", "npy", "Pillow", "Dataset"])
def test_images_are_refused_for_a_model_of_text(container, tmp_path):
    with pytest.raises(InputError, match=r"classifies text, and .* holds images"):
        read(IMAGES[container](tmp_path), ())


@pytest.mark.parametrize("container", ["folder", "one column", "npy", "list", "DataFrame"])
def test_texts_are_refused_for_a_model_of_images(container, tmp_path):
    data = TEXT[container](tmp_path)
    with pytest.raises(InputError, match=r"classifies images, and .* holds text"):
        read(data)


def test_images_of_other_sizes_colours_and_depths_are_converted(tmp_path):
    colour = stripes(1, shape=(40, 24, 3))[0][0]
    write_files(tmp_path, {"a.png": picture(colour), "b.png": picture(X[0].astype(np.uint16) * 4)})
    resized = Image.fromarray(colour).resize((16, 16), Image.Resampling.BILINEAR)
    images = read(tmp_path, (3, 16, 16), range=(0, 1020)).permute(0, 2, 3, 1)
    assert np.array_equal(images[0], resized)
    assert np.array_equal(images[1], np.stack([X[0]] * 3, axis=2))


def test_a_folder_stands_for_its_table_if_a_flag_names_a_column(tmp_path):
    listed(tmp_path, "a.csv", table([["scan"], ["3.png"], ["1.png"]]))
    assert np.array_equal(read(tmp_path, image_column="scan")[:, 0], X[[3, 1]])


def test_one_file_is_one_record(tmp_path):
    assert np.array_equal(read(file(tmp_path, "a.png", picture(X[0]))), X[:1, None])
    letter = file(tmp_path, "a.txt", b"Dear bank,\nthis text is long.\n")
    assert read(letter, ()) == ["Dear bank,\nthis text is long."]
    assert read(letter, (), columns="text") == ["Dear bank,", "this text is long."]


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 3), (3, 16, 16)])
def test_one_image_without_a_first_axis_is_not_read_as_several(shape):
    with pytest.raises(InputError, match="N = 1 for one image"):
        read(np.zeros(shape, np.uint8), (3, 16, 16))


def test_a_split_is_read_by_its_own_settings(tmp_path):
    x, y = stripes(90)
    privateset.split((x.astype(np.uint16) // 2, y), tmp_path / "split", range=(0, 127.5))
    rows = [int(path[len("images/") : -len(".png")]) for path in pd.read_csv(tmp_path / "split" / "test.csv").path]
    assert np.array_equal(read(tmp_path / "split" / "test.csv", range=(0, 127.5))[:, 0], x[rows] // 2 * 2)
    assert len(read(tmp_path / "split")) == 90 - len(rows)


def test_labels_and_units_in_the_options_are_ignored(tmp_path):
    flags = {"label_column": "topic", "unit": "customer", "classes": "a,b", "text_column": "body"}
    assert read(TEXT["one column"](tmp_path), (), **flags) == TEXTS
    assert read(pd.DataFrame({"text": ["no"], "body": ["yes"]}), (), **flags) == ["yes"]


def test_a_bad_record_is_named_or_keeps_its_place(tmp_path):
    write_files(tmp_path, PICTURES | {"2.png": PICTURES["2.png"][:60]})
    (tmp_path / "9.png").symlink_to("gone.png")
    with pytest.raises(InputError, match=r"(?s)cut short.*2\.png.*broken link.*9\.png"):
        read(tmp_path)
    assert np.array_equal(read(tmp_path, skip_bad=True)[:, 0], X[[0, 1, 3, 4, 5]])
    with open_unlabelled(tmp_path, ReadOptions(skip_bad=True), SHAPE) as records:
        assert [record.cells[0] for record in records if record.content is None] == ["2.png", "9.png"]


@pytest.mark.parametrize("suffix", [None, "csv", "parquet"])
def test_an_empty_text_in_a_table_of_one_column_is_a_record(suffix, tmp_path):
    data = pd.DataFrame({"text": ["a", None, "b"]})
    if suffix:
        getattr(data, f"to_{suffix}")(tmp_path / f"a.{suffix}", index=False)
        data = tmp_path / f"a.{suffix}"
    with open_unlabelled(data, ReadOptions(skip_bad=True), ()) as records:
        assert [record.content for record in records] == ["a", None, "b"]


def test_data_with_no_record_is_refused(tmp_path):
    for data in (tmp_path, [], file(tmp_path / "other", "a.csv", b"text\n")):
        with pytest.raises(InputError, match=r"holds no (usable )?record"):
            read(data, ())
