"""Masks, boxes and entity spans are refused by name, and never taken for records or classes."""

import json

import numpy as np
import pytest

from tests.support.data import picture, table, write_files
from tests.support.volumes import body, nifti

IMAGES = {f"images/{n}.png": picture(np.full((8, 8), n, np.uint8)) for n in range(4)}
BOX = "<annotation><object><name>cat</name><bndbox><xmin>1</xmin></bndbox></object></annotation>"
SPANS = json.dumps({"text": "Ada is in Rome", "label": [[0, 3, "PER"], [10, 14, "LOC"]]})
CASES = {
    "yolo": (IMAGES | {f"labels/{n}.txt": b"0 0.5 0.5 0.2 0.2\n" for n in range(4)}, "", "boxes"),
    "voc": (IMAGES | {f"Annotations/{n}.xml": BOX.encode() for n in range(4)}, "", "boxes"),
    "masks": (IMAGES | {name.replace("images", "masks"): image for name, image in IMAGES.items()}, "", "mask"),
    "a table of boxes": (
        IMAGES | {"a.csv": table([["path", "label", "xmin", "ymin", "xmax", "ymax"], ["0.png", "cat", 1, 1, 4, 4]])},
        "a.csv",
        "boxes",
    ),
    "a table of masks": (IMAGES | {"a.csv": table([["image", "mask"], ["0.png", "1.png"]])}, "a.csv", "masks"),
    "doccano": ({"a.jsonl": "\n".join([SPANS] * 3).encode()}, "a.jsonl", "entity spans"),
    "tokens": ({"a.jsonl": b'{"tokens": ["Ada", "is"], "ner_tags": [1, 0]}\n' * 3}, "a.jsonl", "entity spans"),
    "conll": ({"a.txt": b"Ada B-PER\nis O\nin O\nRome B-LOC\n\n" * 3}, "a.txt", "entity spans"),
}


@pytest.mark.parametrize(("files", "name", "words"), CASES.values(), ids=CASES)
def test_annotations_are_refused_by_name(cli, tmp_path, files, name, words):
    data = write_files(tmp_path / "data", files) / name
    cli("distill", data, "--eps", 1, "--out", tmp_path / "out").refused(words)


def test_a_volumes_mask_is_no_record(cli, tmp_path):
    files = {f"{label}/scan{end}.nii.gz": nifti(body(0), zipped=True) for label in "ab" for end in ("", "_seg")}
    cli("inspect", write_files(tmp_path, files), "--slices", 2, "--classes", "a,b").refused("is a mask")
