"""Unlabelled data that is given in Python: an array, a table, a list, or a torch Dataset or DataLoader."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from privateset.datasets.convert.cells import other_cell
from privateset.datasets.convert.image_files import EXTENSIONS, read_image
from privateset.datasets.convert.pixels import Bytes, convert
from privateset.datasets.convert.texts import checked_text
from privateset.datasets.convert.values import stored_image
from privateset.datasets.detect.objects import is_table_object, preview_of_object, wanted_table
from privateset.datasets.files import status_of_regular
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.python.items import INPUT_KEYS, Pair, items_of
from privateset.datasets.python.loaders import behind_loader
from privateset.datasets.python.pairs import modality_of_item
from privateset.datasets.unlabelled.arrays import array_source, in_memory
from privateset.datasets.unlabelled.source import Record, Source, Wanted, converted, other_modality
from privateset.datasets.unlabelled.tables import table_source
from privateset.system.errors import InputError
from privateset.system.labelling import Modality


def _without_labels(data: Any) -> Any:
    """The records of a pair (x, y). Anything else, such as a tuple of two images, stays as it is."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return data
    x, y = data
    holds_records = isinstance(x, list | tuple) or getattr(x, "ndim", 2) not in (0, 2)
    may_be_labels = y is None or (isinstance(y, Sized) and getattr(y, "ndim", 1) <= 2)
    return x if holds_records and may_be_labels else data


def _content_of(item: object) -> object:
    """An item's image or text, without whatever comes with it."""
    if isinstance(item, Pair):
        return item.content
    if isinstance(item, tuple) and item:
        return item[0]
    if isinstance(item, Mapping):
        return next((item[key] for key in INPUT_KEYS if key in item), None)
    return item


def _text_of(content: object, options: ReadOptions, findings: Findings) -> str:
    if isinstance(content, BadRecordError):
        raise content
    if modality_of_item(Pair(content, None)) == Modality.IMAGE:
        raise other_modality(findings.source, options)
    if not isinstance(content, str):
        raise BadRecordError("The record is not a text. Give each as a str.")
    return checked_text(content)


def _image_of(content: object, options: ReadOptions, findings: Findings) -> Bytes:
    """The image that is given as Pillow's, as an array, or by its file's path."""
    if isinstance(content, BadRecordError):
        raise content
    if isinstance(content, str) and not (content.lower().endswith(EXTENSIONS) or os.path.isfile(content)):
        raise other_modality(findings.source, options)
    if isinstance(content, str | os.PathLike):
        status_of_regular(os.fspath(content))
        return read_image(os.fspath(content), options, findings).x
    if modality_of_item(Pair(content, None)) != Modality.IMAGE:
        raise BadRecordError("The record is not an image. Give each as an array, a Pillow image or a path.")
    try:
        stored = stored_image(content, options)
    except (OSError, ValueError):
        raise BadRecordError("The image is damaged, or its pixels are not numbers. Replace it.") from None
    return convert(stored, options, findings)[0]


def _items_source(items: Callable[[], Iterable[object]], count: int | None, options: ReadOptions) -> Source:
    """Records are numbered from 0."""

    def records(findings: Findings) -> Iterator[Record]:
        for number, content in enumerate(map(_content_of, items())):
            place = f"record {number}"
            if options.text_only:
                text = other_cell(content) if isinstance(content, str) else ""
                yield converted(place, [text], partial(_text_of, content, options, findings), findings)
            else:
                yield converted(place, [str(number)], partial(_image_of, content, options, findings), findings)

    return Source(["text" if options.text_only else "record"], count, records)


def object_source(data: Any, wanted: Wanted, findings: Findings) -> Source:
    """Settle how the object is read. It may be of any type, since its libraries are not requirements."""
    options = wanted.options
    if isinstance(data, DataLoader):
        findings.notice("The DataLoader's records were read in its dataset's order, once each.")
        data, _ = behind_loader(data, options)
    data = _without_labels(data)
    if is_table_object(data):
        return table_source([[preview_of_object(wanted_table(data, options), findings.source)]], wanted, findings)
    if isinstance(data, Dataset):
        count = len(data) if isinstance(data, Sized) and not isinstance(data, IterableDataset) else None
        items = partial(items_of, data, private=False, in_order=False)
        return _items_source(items, count, options)
    if isinstance(data, torch.Tensor) or (isinstance(data, np.ndarray) and data.dtype != np.object_):
        return array_source(in_memory(data), wanted, findings.source)
    if isinstance(data, Image.Image):
        data = [data]
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes | set):
        return _items_source(lambda: data, len(data) if isinstance(data, Sized) else None, options)
    raise InputError(
        "The data must be a path, an array, a list of texts or images, a torch Dataset or DataLoader, a Hugging Face "
        f"Dataset or a DataFrame, not a {type(data).__name__}."
    )
