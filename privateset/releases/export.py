"""Writing a release's samples in other formats."""

import io
import json
import logging
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from privateset.releases.coreset import Coreset, labelling_of, load, text_column_of, write_table
from privateset.releases.release import README, check_outside_releases
from privateset.releases.sample_files import CLASSES_FILE, as_bytes, folder_name, image_name
from privateset.rendering.readme import dataset_card
from privateset.system.errors import InputError, check_choice
from privateset.system.files import StrPath, resolve, to_json, writing
from privateset.system.labelling import Modality, folded
from privateset.system.options import EXPORTS
from privateset.system.spreadsheets import as_cell, unused_name, write_rows
from privateset.system.workspaces import recover, staged_output

_log = logging.getLogger("privateset")

_TEXT_FORMATS = ("csv", "pt", "parquet")
# Where Hugging Face keeps the one table of a dataset's training split.
_PARQUET_FILE = "data/train-00000-of-00001.parquet"

# The IDX format's codes for the type of its values.
_IDX_BYTE = 0x08
_IDX_INT32 = 0x0C


def export(release: Coreset | StrPath, to: str, out: StrPath) -> None:
    """Write a release's samples to `out`: a file for "csv" and "pt", and a folder for "images", "idx" and "parquet".

    The output appears complete or not at all.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    coreset = release if isinstance(release, Coreset) else load(release)
    check_choice("--to", to, EXPORTS)
    if coreset.modality == Modality.TEXT and to not in _TEXT_FORMATS:
        raise InputError(f"The release is text, and --to {to} is for images. Use --to csv, pt or parquet.")
    path = resolve(out)
    recover(path)
    if path.exists():
        raise InputError(f"{out} already exists. Remove it or choose another --out.")
    check_outside_releases(path, "--out")
    with writing(path), staged_output(path) as draft:
        _WRITERS[to](coreset, draft)
    if not coreset.statement.private:
        _log.warning(coreset.guarantee)


def _images_as_bytes(coreset: Coreset) -> NDArray[np.uint8]:
    """The images in 8 bits, as (N, H, W) for grey or (N, H, W, 3) for colour."""
    if coreset.x.min() < 0 or coreset.x.max() > 1:
        _log.warning("Pixels outside 0..1 were cut to fit 8 bits. --to pt and --to csv keep them.")
    return as_bytes(coreset.x)


def _make_folder_with_guarantee(coreset: Coreset, out: Path) -> None:
    out.mkdir()
    (out / README).write_text(coreset.readme_opening(), encoding="utf-8")


# --to images


def _write_images(coreset: Coreset, out: Path) -> None:
    _make_folder_with_guarantee(coreset, out)
    if coreset.multi_label:
        _write_images_with_table(coreset, out)
    else:
        _write_class_folders(coreset, out)


def _write_class_folders(coreset: Coreset, out: Path) -> None:
    folder_names = [folder_name(name, label) for label, name in enumerate(coreset.classes)]
    class_by_folder = dict(zip(folder_names, coreset.classes, strict=True))
    (out / CLASSES_FILE).write_text(to_json(class_by_folder), encoding="utf-8")
    labels = coreset.y.tolist()
    for index, pixels in enumerate(_images_as_bytes(coreset)):
        folder = out / folder_names[labels[index]]
        folder.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / image_name(index))


def _write_images_with_table(coreset: Coreset, out: Path) -> None:
    """An image with several labels belongs in no one class's folder, so a table has the labels."""
    has_class_named_path = any(folded(name) == "path" for name in coreset.classes)
    path_column = unused_name("file_name" if has_class_named_path else "path", coreset.classes)
    rows = [[path_column, *map(as_cell, coreset.classes)]]
    multi_hot_rows = coreset.y.tolist()
    for index, pixels in enumerate(_images_as_bytes(coreset)):
        Image.fromarray(pixels).save(out / image_name(index))
        rows.append([image_name(index), *map(str, multi_hot_rows[index])])
    write_rows(out / "metadata.csv", rows)


# --to idx


def _write_idx(coreset: Coreset, out: Path) -> None:
    _make_folder_with_guarantee(coreset, out)
    label_type = "u1" if len(coreset.classes) <= 256 else ">i4"
    _write_idx_file(out, "images", _images_as_bytes(coreset))
    _write_idx_file(out, "labels", coreset.y.numpy().astype(label_type))
    (out / CLASSES_FILE).write_text(to_json(coreset.classes), encoding="utf-8")


def _write_idx_file(folder: Path, role: str, array: NDArray[np.generic]) -> None:
    """Write an array of bytes or of big-endian int32, under the name that MNIST's file of that role has."""
    type_code = _IDX_BYTE if array.itemsize == 1 else _IDX_INT32
    header = struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape)
    (folder / f"train-{role}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())


# --to csv and --to pt


def _write_csv(coreset: Coreset, out: Path) -> None:
    if coreset.modality == Modality.TEXT:
        write_table(coreset, out)
    else:
        write_rows(out, _pixel_rows(coreset))


def _pixel_rows(coreset: Coreset) -> Iterator[list[str]]:
    """Yield a header, and then each image's labels and pixels."""
    images = coreset.x.flatten(1).numpy()
    class_names = [as_cell(name) for name in coreset.classes]
    if coreset.multi_label:
        label_columns = class_names
        label_cells = [list(map(str, row)) for row in coreset.y.tolist()]
    else:
        label_columns = ["label"]
        label_cells = [[class_names[label]] for label in coreset.y.tolist()]

    # A label may itself be named like a column of pixels.
    prefix = "pixel"
    while any(re.fullmatch(rf"{prefix}\d+", folded(name)) for name in label_columns):
        prefix += "_"
    yield label_columns + [f"{prefix}{index}" for index in range(images.shape[1])]
    for labels, pixels in zip(label_cells, images, strict=True):
        yield labels + list(map(str, pixels))


def _write_pt(coreset: Coreset, out: Path) -> None:
    content = {"x": coreset.x, "y": coreset.y, "classes": coreset.classes, "guarantee": coreset.guarantee}
    if coreset.texts is not None:
        content["texts"] = coreset.texts
    if coreset.logits is not None:
        content["logits"] = coreset.logits
    # Writing to the file itself, torch would report a full disk as a fault of its own.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    out.write_bytes(buffer.getbuffer())


# --to parquet


@dataclass(frozen=True)
class _ParquetColumn:
    """A column's values, and its type as Hugging Face's `datasets` describes it."""

    values: Sequence[object]
    feature: dict[str, object]


def _class_label_feature(names: Sequence[str]) -> dict[str, object]:
    return {"_type": "ClassLabel", "names": list(names)}


def _label_lists(coreset: Coreset) -> _ParquetColumn:
    """Each sample's labels, where it may have several."""
    label_lists = [np.flatnonzero(row).tolist() for row in coreset.y.numpy()]
    return _ParquetColumn(label_lists, {"_type": "Sequence", "feature": _class_label_feature(coreset.classes)})


def _text_columns(coreset: Coreset) -> dict[str, _ParquetColumn]:
    labelling = labelling_of(coreset)
    columns = {text_column_of(labelling): _ParquetColumn(coreset.texts or [], {"_type": "Value", "dtype": "string"})}
    if coreset.multi_label:
        [name] = labelling.columns
        return columns | {name: _label_lists(coreset)}
    for name, values in labelling.columns.items():
        code_by_label = labelling.codes(name)
        codes = [code_by_label[label] for label in coreset.y.tolist()]
        columns[name] = _ParquetColumn(codes, _class_label_feature(values))
    return columns


def _image_columns(coreset: Coreset) -> dict[str, _ParquetColumn]:
    files = []
    for index, pixels in enumerate(_images_as_bytes(coreset)):
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "PNG")
        files.append({"bytes": png.getvalue(), "path": image_name(index)})

    if coreset.multi_label:
        labels = _label_lists(coreset)
    else:
        labels = _ParquetColumn(coreset.y.tolist(), _class_label_feature(coreset.classes))
    return {"image": _ParquetColumn(files, {"_type": "Image"}), "label": labels}


def _write_parquet(coreset: Coreset, out: Path) -> None:
    """Write a Hugging Face dataset. The class names are in the table's metadata, and the README is its card."""
    import pyarrow as pa  # It is slow to import, and no other format needs it.
    import pyarrow.parquet as pq

    is_text = coreset.modality == Modality.TEXT
    columns = _text_columns(coreset) if is_text else _image_columns(coreset)
    features = {name: column.feature for name, column in columns.items()}
    table = pa.table(
        {name: column.values for name, column in columns.items()},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    (out / _PARQUET_FILE).parent.mkdir(parents=True)
    pq.write_table(table, out / _PARQUET_FILE)
    (out / README).write_text(dataset_card(coreset.readme_opening(), _PARQUET_FILE, is_text), encoding="utf-8")


_WRITERS: dict[str, Callable[[Coreset, Path], None]] = {
    "images": _write_images,
    "csv": _write_csv,
    "idx": _write_idx,
    "pt": _write_pt,
    "parquet": _write_parquet,
}
