"""A release in other formats."""

import io
import json
import logging
import re
import struct
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from privateset.releases.coreset import Coreset, describe, labelling_of, load, text_column_of, write_table
from privateset.releases.release import README, check_outside_releases
from privateset.rendering.readme import dataset_card
from privateset.system.errors import InputError, check_choice
from privateset.system.files import StrPath, is_clutter, resolve, to_json, writing
from privateset.system.labelling import Modality, folded
from privateset.system.options import EXPORTS
from privateset.system.spreadsheets import as_cell, unused_name, write_rows
from privateset.system.workspaces import recover, staged_output

_log = logging.getLogger("privateset")

# What some file system forbids, hides or trims in a name; and %, so that two classes never share a folder.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^[. ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).', re.I)
_MAX_BYTES, _CLASSES = 255, "classes.json"
_SHARD = "data/train-00000-of-00001.parquet"


def _as_bytes(coreset: Coreset) -> NDArray[np.uint8]:
    """(N, H, W) or (N, H, W, 3), in 8 bits."""
    if coreset.x.min() < 0 or coreset.x.max() > 1:
        _log.warning("Pixels outside 0..1 were cut to fit 8 bits. --to pt and --to csv keep them.")
    return (coreset.x.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()


def _png(pixels: NDArray[np.uint8]) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _begin_folder(coreset: Coreset, out: Path) -> None:
    out.mkdir()
    (out / README).write_text(describe(coreset), encoding="utf-8")


def _folder_name(name: str, label: int) -> str:
    """A class's name, as far as a file system allows. No escaped name has `%%`, so a shortened one is like no other."""
    safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    if len(safe.encode()) > _MAX_BYTES or safe.lower() in (README.lower(), _CLASSES) or is_clutter(safe):
        return f"{safe.encode()[: _MAX_BYTES - 8].decode(errors='ignore')}%%{label}"
    return safe


def _listed_images(coreset: Coreset, out: Path) -> None:
    """An image with several labels has no one folder."""
    path_column = "file_name" if "path" in map(folded, coreset.classes) else "path"
    rows = [[unused_name(path_column, coreset.classes), *map(as_cell, coreset.classes)]]
    for index, (pixels, marks) in enumerate(zip(_as_bytes(coreset), coreset.y.tolist(), strict=True)):
        rows.append([f"{index:05}.png", *map(str, marks)])
        Image.fromarray(pixels).save(out / rows[-1][0])
    write_rows(out / "metadata.csv", rows)


def _images(coreset: Coreset, out: Path) -> None:
    _begin_folder(coreset, out)
    if coreset.multi_label:
        _listed_images(coreset, out)
        return
    folders = [_folder_name(name, label) for label, name in enumerate(coreset.classes)]
    (out / _CLASSES).write_text(to_json(dict(zip(folders, coreset.classes, strict=True))), encoding="utf-8")
    for index, (pixels, label) in enumerate(zip(_as_bytes(coreset), coreset.y.tolist(), strict=True)):
        folder = out / folders[label]
        folder.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index:05}.png")


def _idx(coreset: Coreset, out: Path) -> None:
    _begin_folder(coreset, out)
    labels = coreset.y.numpy().astype("u1" if len(coreset.classes) <= 256 else ">i4")
    for name, array in (("images", _as_bytes(coreset)), ("labels", labels)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 0x08 if array.itemsize == 1 else 0x0C, array.ndim, *array.shape)
        (out / f"train-{name}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    (out / _CLASSES).write_text(to_json(coreset.classes), encoding="utf-8")


def _csv(coreset: Coreset, out: Path) -> None:
    if coreset.modality == Modality.TEXT:
        write_table(coreset, out)
        return
    x, names, multi_label = coreset.x.flatten(1).numpy(), list(map(as_cell, coreset.classes)), coreset.multi_label
    labels = (label if multi_label else [names[label]] for label in coreset.y.tolist())
    rows = (list(map(str, (*label, *pixels))) for label, pixels in zip(labels, x, strict=True))
    label_columns = names if multi_label else ["label"]
    prefix = "pixel"
    while any(re.fullmatch(rf"{prefix}\d+", folded(name)) for name in label_columns):
        prefix += "_"
    write_rows(out, chain([[*label_columns, *(f"{prefix}{index}" for index in range(x.shape[1]))]], rows))


def _pt(coreset: Coreset, out: Path) -> None:
    content = {"x": coreset.x, "y": coreset.y, "classes": coreset.classes, "guarantee": coreset.guarantee}
    buffer = io.BytesIO()  # Torch would report a full disk as a fault of its own.
    torch.save(content if coreset.texts is None else content | {"texts": coreset.texts}, buffer)
    out.write_bytes(buffer.getbuffer())


def _parquet(coreset: Coreset, out: Path) -> None:
    """As a Hugging Face dataset: the class names are in the table's own notes, and the README is its card."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def named(values: Sequence[str]) -> dict[str, Any]:
        return {"_type": "ClassLabel", "names": list(values)}

    y, columns = coreset.y.tolist(), dict[str, tuple[Any, Any]]()
    if coreset.modality == Modality.TEXT:
        labelling = labelling_of(coreset)
        columns[text_column_of(labelling)] = coreset.texts, {"_type": "Value", "dtype": "string"}
        for name, values in labelling.columns.items():
            columns[name] = np.array(labelling.codes(name))[y], named(values)
    else:
        files = [{"bytes": _png(pixels), "path": f"{index:05}.png"} for index, pixels in enumerate(_as_bytes(coreset))]
        columns["image"], columns["label"] = (files, {"_type": "Image"}), (y, named(coreset.classes))
        if coreset.multi_label:
            listed = [np.flatnonzero(marks).tolist() for marks in y]
            columns["label"] = listed, {"_type": "Sequence", "feature": named(coreset.classes)}
    about = json.dumps({"info": {"features": {name: feature for name, (_, feature) in columns.items()}}})
    (out / _SHARD).parent.mkdir(parents=True)
    table = pa.table({name: values for name, (values, _) in columns.items()}, metadata={"huggingface": about})
    pq.write_table(table, out / _SHARD)
    card = dataset_card(describe(coreset), _SHARD, coreset.modality == Modality.TEXT)
    (out / README).write_text(card, encoding="utf-8")


_WRITERS: dict[str, Callable[[Coreset, Path], None]] = {
    "images": _images,
    "csv": _csv,
    "idx": _idx,
    "pt": _pt,
    "parquet": _parquet,
}


def export(release: Coreset | StrPath, to: str, out: StrPath) -> None:
    """Write `out`: a file for "csv" and "pt", and a folder for "images", "idx" and "parquet".

    It appears complete or not at all.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    coreset = release if isinstance(release, Coreset) else load(release)
    check_choice("--to", to, EXPORTS)
    if coreset.modality == Modality.TEXT and to not in ("csv", "pt", "parquet"):
        raise InputError(f"The release is text, and --to {to} is for images. Use --to csv, pt or parquet.")
    path = resolve(out)
    recover(path)
    if path.exists():
        raise InputError(f"{out} already exists. Remove it or choose another --out.")
    check_outside_releases(path, "--out")
    with writing(path), staged_output(path) as draft:
        _WRITERS[to](coreset, draft)
    if coreset.epsilon == float("inf"):
        _log.warning(coreset.guarantee)
