"""Data given in Python: a pair of arrays or lists, a torch Dataset or DataLoader, or a table."""

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset

from privateset.datasets import frames, tabular, texts
from privateset.datasets.arrays import Stream, check_counts, labels_of, read_arrays, unit_names
from privateset.datasets.class_names import ClassNames, source_of
from privateset.datasets.collector import Collector
from privateset.datasets.decoding import converted
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.items import Pair, items_of, origin_of
from privateset.datasets.loaders import ids_of_rows, sampled_rows
from privateset.datasets.options import FOR_FILES, ReadOptions
from privateset.datasets.result import ReadRecords
from privateset.datasets.units import Origin
from privateset.system.devices import generators_kept
from privateset.system.errors import InputError


def _file_of(dataset: Dataset[Any], index: int) -> str:
    """An item's path below its root, if it comes from torchvision's ImageFolder or its like."""
    from torchvision.datasets import DatasetFolder

    part, index = source_of(dataset, index)
    if not isinstance(part, DatasetFolder) or len(part.samples) != len(part):
        return ""
    return Path(os.path.relpath(part.samples[index][0], part.root)).as_posix()


def _pairs(dataset: Dataset[Any], options: ReadOptions) -> Iterator[Any]:
    names = ClassNames(dataset, options)
    for index, item in enumerate(items_of(dataset, not options.scoring, in_order=options.unit_ids is not None)):
        if isinstance(item, list | tuple) and len(item) == 2:
            origin = Origin(origin_of(item).cells, _file_of(dataset, index))
            yield Pair.of(item[0], names(item[1], index), origin)
        else:
            yield item


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | list) or getattr(value, "ndim", 0) > 0


def _of_one_kind(items: Iterable[Any]) -> tuple[bool, Iterator[Any]]:
    """Whether the items are texts, and the items. A mixture is refused: no record may decide what the others are."""
    rest, head = iter(items), []

    def kind(item: Any) -> bool | None:
        value = item[0] if isinstance(item, list | tuple) and item else None
        return True if isinstance(value, str) else False if _is_image(value) else None

    for item in rest:
        head.append(item)
        if kind(item) is not None:
            break
    is_text = bool(head and kind(head[-1]))

    def checked() -> Iterator[Any]:
        for index, item in enumerate(chain(head, rest)):
            if kind(item) not in (None, is_text):
                raise InputError(f"The data mixes texts and images, as at record {index}. Give one kind.")
            yield item

    return is_text, checked()


def _read_images(collector: Collector, items: Iterable[Any], count: int | None) -> ReadRecords:
    given = collector.options.unit_ids
    if given is not None and count is None:
        count = len(items := list(items))
    ids = None if given is None else Stream.of_values(given)
    check_counts(collector.findings.source, count or 0, units=ids)
    collector.expect(count or 0)
    for index, item in enumerate(items):
        with collector.record(f"record {index}"):
            if isinstance(item, BadRecordError):
                raise item
            if not isinstance(item, list | tuple) or len(item) != 2:
                raise InputError(f"The Dataset's record {index} is not a pair. Make it return (image, label).")
            image, label = item
            [name], x = labels_of([label], collector.options), converted(image, collector.options, collector.findings)
            unit = unit_names(ids.take(index, index + 1))[0] if ids else None
            collector.units.watch_columns(origin_of(item).cells, "key")
            collector.add_one(x, name, unit, f"record {index}", origin_of(item))
    return collector.finish()


def _read_dataset(dataset: Dataset[Any], options: ReadOptions, findings: Findings) -> ReadRecords:
    with generators_kept():
        is_text, items = _of_one_kind(_pairs(dataset, options))
        if is_text:
            return texts.read_items(items, True, options, findings)
        indexed = isinstance(dataset, Sized) and not isinstance(dataset, Iterable)
        return _read_images(Collector(options, findings), items, len(dataset) if indexed else None)  # type: ignore[arg-type]


def _read_pair(x: Any, y: Any, options: ReadOptions, findings: Findings) -> ReadRecords:
    listed = isinstance(x, Sized) and not isinstance(x, str) and getattr(x, "ndim", 1) == 1
    is_text, items = _of_one_kind((value,) for value in (x if listed else ()))
    values = [value for [value] in items]
    if is_text:
        if y is not None and not (isinstance(y, Sized) and len(y) == len(x)):
            raise InputError(f"There are {len(x):,} texts, but not as many labels. Give one label for each, or None.")
        given: Any = [None] * len(x) if y is None else getattr(y, "to_numpy", lambda: y)()
        return texts.read_items(zip(values, given, strict=True), y is not None, options, findings)
    collector, labels = Collector(options, findings), Stream.of_values(y)
    if isinstance(x, list | tuple):  # The images may differ in size, so they cannot be stacked.
        check_counts(findings.source, len(x), labels=labels)
        return _read_images(collector, zip(x, labels.take(0, len(x)), strict=True), len(x))
    ids = options.unit_ids
    read_arrays(collector, Stream.of(x), labels, None if ids is None else Stream.of_values(ids))
    return collector.finish()


def _is(data: object, library: str, *kinds: str) -> bool:
    """Without importing a library that the user has not."""
    return any(isinstance(data, getattr(sys.modules.get(library), kind, ())) for kind in kinds)


def _is_table(data: object) -> bool:
    return _is(data, "pandas", "DataFrame") or _is(data, "datasets", "Dataset", "DatasetDict")


def _read_table(data: Any, options: ReadOptions, findings: Findings) -> ReadRecords:
    if isinstance(data, dict):
        if (split := "test" if options.test else "train") not in data:
            raise InputError(f"The DatasetDict has {', '.join(data)}, and no {split}. Give the split that you mean.")
        data = data[split]
    grid = frames.of_frame(data) if _is(data, "pandas", "DataFrame") else frames.of_dataset(data)
    if options.unit_ids is not None:
        if len(ids := list(options.unit_ids)) != len(data):
            raise InputError(f"There are {len(data):,} rows and {len(ids):,} unit ids. Give one id for each row.")
        grid = frames.with_ids(grid, ids)
    options.refuse("a table that names its own columns", "columns")
    return tabular.read_tables({Path(findings.source): [grid]}, options, findings)


def _behind(loader: DataLoader[Any], options: ReadOptions, findings: Findings) -> tuple[Any, ReadOptions]:
    """A record that was drawn twice would be protected less, so a sampler counts only for what it leaves out."""
    findings.notice("The DataLoader's records were read once each, without its sampling and its collate_fn.")
    data: Any = loader.dataset
    rows = sampled_rows(loader)
    if rows is None:
        return data, options
    if not all(-len(data) <= row < len(data) for row in rows):
        raise InputError("The DataLoader's sampler has an index that its dataset lacks. Correct the sampler.")
    rows = [row % len(data) for row in rows]
    if options.unit_ids is not None:
        options = replace(options, unit_ids=ids_of_rows(options.unit_ids, rows, len(data)))
    rows = sorted(set(rows))
    if len(rows) == len(data):
        return data, options
    if _is(data, "datasets", "Dataset"):
        return data.select(rows), options
    return Subset(data, rows), options


def read(data: object, options: ReadOptions, findings: Findings) -> ReadRecords:
    if isinstance(data, DataLoader):
        data, options = _behind(data, options, findings)
    if _is_table(data):
        return _read_table(data, options, findings)
    options.refuse("arrays or a torch Dataset", *FOR_FILES)
    if options.unit and options.unit_ids is None:
        raise InputError("With arrays or a Dataset, unit must be a list with one id for each record.")
    if isinstance(data, Dataset):
        return _read_dataset(data, options, findings)
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise InputError(
            "The data must be a path, (x, y) arrays, a torch Dataset or DataLoader, a Hugging Face Dataset or a "
            f"DataFrame, not a {type(data).__name__}."
        )
    return _read_pair(data[0], data[1], options, findings)


def are_labels(data: object) -> bool:
    """Whether the data is a list of labels alone."""
    if isinstance(data, Dataset | DataLoader) or _is_table(data):
        return False
    return isinstance(data, Sized) and len(data) > 0 and all(map(np.isscalar, data))  # type: ignore[call-overload]
