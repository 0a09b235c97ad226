"""Checking a release's arrays against its recipe, its statement and the limits.

Each check raises an error that says what is wrong. An archive's headers are checked before any array is unpacked, so
that a small file cannot take much memory.
"""

import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import safe_open

from privateset.releases.schema import MAX_FILE_BYTES, MAX_SAMPLE_SIDE, MAX_SAMPLES, Assumptions, Recipe
from privateset.system.labelling import Labelling
from privateset.system.options import MAX_CLUSTERS, MIN_SIDE

MAX_ARRAYS = 10_000
# privateset stores arrays uncompressed. A compressed archive may unpack to this many times its file's size.
MAX_COMPRESSION_RATIO = 50
# Any archive may unpack to this size, whatever its ratio.
MAX_SMALL_BYTES = 2**26
# The most token embeddings in one sample.
MAX_TOKENS = 256

# How the `dtype.str` of each kind of array may start. Torch cannot take big-endian arrays.
_FLOATS = ("<f2", "<f4", "<f8")
_INTEGERS = ("<i", "|u1", "|i1")
_STRINGS = ("<U",)

_MISFIT = "its samples, labels and classes do not fit together"


@dataclass(frozen=True)
class _Header:
    """What an archive says of one array before it is unpacked."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def unpacked_bytes(self) -> int:
        return math.prod(self.shape) * max(1, self.dtype.itemsize)


def _read_header(file: IO[bytes]) -> _Header:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return _Header(shape, dtype)


def _read_headers(path: Path) -> dict[str, _Header]:
    """The header of each array in an .npz file that is safe to unpack, apart from a control's `warning`."""
    headers = {}
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) > MAX_ARRAYS:
            raise ValueError(f"it has more than {MAX_ARRAYS:,} arrays")
        for member in members:
            name = member.filename.removesuffix(".npy")
            is_array = member.filename.endswith(".npy") and member.compress_type <= zipfile.ZIP_DEFLATED
            if not is_array or name in headers:
                raise ValueError("it holds something else than each array once")
            with archive.open(member) as file:
                header = _read_header(file)
            if any(side < 0 for side in header.shape):
                raise ValueError(f"{name} has a negative side")
            headers[name] = header

    allowed_bytes = max(MAX_SMALL_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    if sum(header.unpacked_bytes for header in headers.values()) > min(allowed_bytes, MAX_FILE_BYTES):
        raise ValueError("it would unpack to far more than its own size")
    headers.pop("warning", None)
    return headers


def _expect(header: _Header, shape: Sequence[int], dtypes: tuple[str, ...]) -> None:
    if header.shape != tuple(shape) or not header.dtype.str.startswith(dtypes):
        raise ValueError(_MISFIT)


def _image_shape(recipe: Recipe, public: Assumptions) -> tuple[int, ...]:
    """The shape (C, H, W) that a release's samples must have."""
    if not public.shape:
        raise ValueError("its statement gives no shape for its images")
    channels, *sides = public.shape
    # `synthesise` may give the samples another size than the records had. A combination states its samples' own.
    if recipe.preprocessing.size and not recipe.traits.has_parts:
        sides = recipe.preprocessing.size
    if channels not in (1, 3) or min(sides) < MIN_SIDE or max(sides) > MAX_SAMPLE_SIDE:
        raise ValueError(f"an image must have 1 or 3 channels, and sides of {MIN_SIDE} to {MAX_SAMPLE_SIDE:,}")
    return (channels, *sides)


def _check_embeddings_header(header: _Header, count: int) -> None:
    if len(header.shape) != 3:
        raise ValueError(_MISFIT)
    _, tokens, width = header.shape
    if not 1 <= tokens <= MAX_TOKENS or width < 1:
        raise ValueError(_MISFIT)
    _expect(header, (count, tokens, width), _FLOATS)


def _check_sample_headers(headers: Mapping[str, _Header], recipe: Recipe, public: Assumptions) -> None:
    classes = len(public.classes)
    count = headers["y"].shape[0]
    if not 1 <= count <= MAX_SAMPLES:
        raise ValueError(f"it must have 1 to {MAX_SAMPLES:,} samples")
    _expect(headers["y"], (count, classes) if recipe.multi_label else (count,), _INTEGERS)
    _expect(headers["classes"], (classes,), _STRINGS)

    expected_names = {"y", "classes"}
    if recipe.is_text:
        _expect(headers["texts"], (count,), _STRINGS)
        expected_names.add("texts")
    else:
        image_shape = _image_shape(recipe, public)
        _expect(headers["x"], (count, *image_shape), _FLOATS)
        expected_names.add("x")
    if recipe.has_embeddings:
        _check_embeddings_header(headers["embeddings"], count)
        expected_names.add("embeddings")
    if recipe.is_transfer_set:
        _expect(headers["logits"], (count, classes), _FLOATS)
        expected_names.add("logits")
    if headers.keys() != expected_names:
        raise ValueError(_MISFIT)


def check_samples(path: Path, recipe: Recipe, public: Assumptions) -> None:
    """Check `coreset.npz`."""
    headers = _read_headers(path)
    _check_sample_headers(headers, recipe, public)
    with np.load(path, allow_pickle=False) as arrays:
        y = arrays["y"]
        max_label = 1 if recipe.multi_label else len(public.classes) - 1
        if arrays["classes"].tolist() != public.classes or y.min() < 0 or y.max() > max_label:
            raise ValueError(_MISFIT)

        if recipe.is_text:
            if list(Labelling(recipe.labels).classes) != public.classes:
                raise ValueError(_MISFIT)
            # This fails for half of a surrogate pair, which could not be written again.
            "".join(arrays["texts"].tolist()).encode()

        for name in headers.keys() & {"x", "embeddings", "logits"}:
            # Samples are loaded as float32, in which a finite float64 may overflow.
            if not np.isfinite(arrays[name].astype(np.float32)).all():
                raise ValueError("a sample holds NaN or an infinite value")


def check_statistics(path: Path) -> None:
    """Check `statistics.npz`. The method that reads it checks that its arrays fit each other."""
    headers = _read_headers(path)
    for name, header in headers.items():
        # A name may have a task's number and "/" in front.
        statistic = name.rpartition("/")[2]
        dtype = "<i8" if statistic == "widths" else "<f4"
        if header.dtype.str != dtype or len(header.shape) > 3:
            raise ValueError(f"{name[:40]} is of the wrong type")
        if statistic in ("clusters", "sizes") and header.shape[1] > MAX_CLUSTERS:
            raise ValueError(f"it has more than {MAX_CLUSTERS} clusters for a class")
    with np.load(path, allow_pickle=False) as arrays:
        if not all(np.isfinite(arrays[name]).all() for name in headers):
            raise ValueError("a value is NaN or infinite")


def check_weights(path: Path) -> None:
    """Check `model.safetensors` or `teacher.safetensors`. The network that loads it checks that the weights fit."""
    with safe_open(path, "np") as weights:
        for name in weights.keys():  # noqa: SIM118 (it is not a dict)
            if not np.isfinite(weights.get_tensor(name)).all():
                raise ValueError("a weight is NaN or infinite")
