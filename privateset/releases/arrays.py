"""Checking a release's arrays against its statement and the limits. Headers are checked before anything is unpacked."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from privateset.releases.release import MULTI_LABEL, modality_of
from privateset.releases.schema import MAX_FILE_BYTES, MAX_SAMPLE_SIDE, MAX_SAMPLES
from privateset.system.labelling import Labelling, Modality
from privateset.system.options import MAX_CLUSTERS

MAX_ARRAYS = 10_000
# privateset stores arrays as they are. Packed ones may unpack to this many times their file's size, or to this size.
MAX_PACKING_RATIO = 50
MAX_SMALL_BYTES = 2**26
MAX_TOKENS = 256
_FLOATS = ("<f2", "<f4", "<f8")


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _headers(path: Path) -> dict[str, _Header]:
    headers = {}
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) > MAX_ARRAYS:
            raise ValueError(f"it has more than {MAX_ARRAYS:,} arrays")
        for member in members:
            name = member.filename.removesuffix(".npy")
            if name in headers or name == member.filename or member.compress_type > zipfile.ZIP_DEFLATED:
                raise ValueError("it holds something else than each array once")
            with archive.open(member) as file:
                old = np.lib.format.read_magic(file) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                shape, _, dtype = read_header(file)
            if min(shape, default=0) < 0:
                raise ValueError(f"{name} has a negative side")
            headers[name] = _Header(shape, dtype)
    unpacked = sum(math.prod(header.shape) * max(1, header.dtype.itemsize) for header in headers.values())
    if unpacked > min(MAX_FILE_BYTES, max(MAX_SMALL_BYTES, MAX_PACKING_RATIO * path.stat().st_size)):
        raise ValueError("it would unpack to far more than its own size")
    headers.pop("warning", None)
    return headers


def _expect(headers: Mapping[str, _Header], name: str, shape: Sequence[int], types: Sequence[str]) -> None:
    header = headers[name]
    if header.shape != tuple(shape) or not header.dtype.str.startswith(tuple(types)):
        raise ValueError("its samples, labels and classes do not fit together")


def _check_sample_headers(headers: Mapping[str, _Header], recipe: Mapping[str, Any], public: Mapping[str, Any]) -> None:
    classes = len(public["classes"])
    count = headers["y"].shape[0]
    if not 1 <= count <= MAX_SAMPLES:
        raise ValueError(f"it must have 1 to {MAX_SAMPLES:,} samples")
    _expect(headers, "y", (count, classes) if recipe.get(MULTI_LABEL) else (count,), ("<i", "|u1", "|i1"))
    _expect(headers, "classes", (classes,), ("<U",))
    names = {"y", "classes"}
    if modality_of(recipe) == Modality.TEXT:
        _expect(headers, "texts", (count,), ("<U",))
        names.add("texts")
        if recipe["method"] == "distill":
            _, tokens, width = headers["embeddings"].shape
            _expect(headers, "embeddings", (count, min(max(1, tokens), MAX_TOKENS), max(1, width)), _FLOATS)
            names.add("embeddings")
    else:
        # `synthesise` may give the samples another size than the records had.
        channels, *sides = public["shape"]
        sides = recipe["preprocessing"].get("size") or sides
        if recipe["method"] == "combine":
            sides = public["shape"][1:]
        if channels not in (1, 3) or not 8 <= min(sides) <= max(sides) <= MAX_SAMPLE_SIDE:
            raise ValueError(f"an image must have 1 or 3 channels, and sides of 8 to {MAX_SAMPLE_SIDE:,}")
        _expect(headers, "x", (count, channels, *sides), _FLOATS)
        names.add("x")
    if headers.keys() != names:
        raise ValueError("its samples, labels and classes do not fit together")


def check_samples(path: Path, recipe: Mapping[str, Any], public: Mapping[str, Any]) -> None:
    """Raises an error that says what is wrong with `coreset.npz`."""
    headers = _headers(path)
    _check_sample_headers(headers, recipe, public)
    classes = public["classes"]
    with np.load(path, allow_pickle=False) as arrays:
        y = arrays["y"]
        fits = arrays["classes"].tolist() == classes and 0 <= y.min() <= y.max() < (2 if y.ndim == 2 else len(classes))
        if modality_of(recipe) == Modality.TEXT:
            fits = fits and list(Labelling(recipe["labels"]).classes) == classes and y.ndim == 1
            "".join(arrays["texts"].tolist()).encode()  # Half of a surrogate pair could not be written again.
        if not fits:
            raise ValueError("its samples, labels and classes do not fit together")
        if not all(np.isfinite(arrays[name].astype(np.float32)).all() for name in {"x", "embeddings"} & headers.keys()):
            raise ValueError("a sample holds NaN or an infinite value")


def check_statistics(path: Path) -> None:
    """Raises an error that says what is wrong with `statistics.npz`. Its method checks that the arrays fit."""
    headers = _headers(path)
    for name, header in headers.items():
        own_name = name.rpartition("/")[2]
        if header.dtype.str != ("<i8" if own_name == "widths" else "<f4") or len(header.shape) > 3:
            raise ValueError(f"{name[:40]} is of the wrong type")
        if own_name in ("clusters", "sizes") and header.shape[1] > MAX_CLUSTERS:
            raise ValueError(f"it has more than {MAX_CLUSTERS} clusters for a class")
    with np.load(path, allow_pickle=False) as arrays:
        if not all(np.isfinite(arrays[name]).all() for name in headers):
            raise ValueError("a value is NaN or infinite")


def check_weights(path: Path) -> None:
    """Raises an error that says what is wrong with `model.safetensors`. Its network checks that the weights fit."""
    with safe_open(path, "np") as weights:
        for name in weights.keys():  # noqa: SIM118 (it is not a dict)
            if not np.isfinite(weights.get_tensor(name)).all():
                raise ValueError("a weight is NaN or infinite")
