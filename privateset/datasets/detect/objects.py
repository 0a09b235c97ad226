"""From data that is given in Python to a `ReadSpec`: arrays or lists, a torch Dataset or DataLoader, or a table."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from privateset.datasets.detect.class_names import class_names_of
from privateset.datasets.detect.paths import checked_spec
from privateset.datasets.detect.previews import NumberedRow, Preview, arrow_preview, frame_preview
from privateset.datasets.detect.table_files import wanted_split
from privateset.datasets.detect.tables import detect_table
from privateset.datasets.findings import Findings
from privateset.datasets.images.arrays import Stream, check_count
from privateset.datasets.options import FOR_FILES, ReadOptions
from privateset.datasets.python.items import Pair
from privateset.datasets.python.loaders import behind_loader, is_instance_of
from privateset.datasets.python.named_items import named_items
from privateset.datasets.python.pairs import modality_of_item
from privateset.datasets.spec import Arrays, InMemory, Items, Layout, ReadSpec
from privateset.system.errors import InputError
from privateset.system.labelling import Modality
from privateset.system.people import PERSON

_TABLES = (("pandas", "DataFrame"), ("datasets", "Dataset"), ("datasets", "DatasetDict"))


def is_table_object(data: object) -> bool:
    return any(is_instance_of(data, library, name) for library, name in _TABLES)


def are_labels(data: Any) -> bool:
    """Whether the data is a list of labels alone."""
    if isinstance(data, Dataset | DataLoader) or is_table_object(data):
        return False
    return len(data) > 0 and all(map(np.isscalar, data))


def _with_unit_column(preview: Preview) -> Preview:
    """Ids that are given beside a table become its last column."""

    def rows() -> Iterator[NumberedRow]:
        for position, (number, cells) in enumerate(preview.rows()):
            yield number, [*cells, "" if position else PERSON]

    return replace(preview, rows=rows)


def wanted_table(table: Any, options: ReadOptions) -> Any:
    """The table itself, or the wanted split of a DatasetDict."""
    if not isinstance(table, dict):
        return table
    split = wanted_split(options)
    if split not in table:
        raise InputError(f"The DatasetDict has {', '.join(table)}, and no {split}. Give the split that you mean.")
    return table[split]


def preview_of_object(table: Any, source: str) -> Preview:
    if is_instance_of(table, "pandas", "DataFrame"):
        return frame_preview(Path(source), table)
    if table.format["type"] == "custom":
        raise InputError("The Dataset has a transform, which would not be applied. Use map, or with_format(None).")
    return arrow_preview(Path(source), InMemory(table, is_frame=False))


def _table_layout(table: Any, options: ReadOptions, findings: Findings) -> Layout:
    options.refuse("a table that names its own columns", "columns")
    table = wanted_table(table, options)
    preview = preview_of_object(table, findings.source)
    if options.unit_ids is not None:
        ids = len(options.unit_ids)
        if ids != len(table):
            raise InputError(f"There are {len(table):,} rows and {ids:,} unit ids. Give one id for each row.")
        preview = _with_unit_column(preview)
    return detect_table([[preview]], options, findings)


def _dataset_layout(dataset: Dataset[Any], options: ReadOptions) -> Items:
    """The first sound item says whether they are texts or images. A stream may be read only once, so it is kept."""
    items = named_items(dataset, class_names_of(dataset, options), options)
    fetched = []
    modality = None
    for item in items:
        fetched.append(item)
        modality = modality_of_item(item)
        if modality is not None:
            break
    count = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, Iterable) else None
    return Items(chain(fetched, items), modality or Modality.IMAGE, count)


def _pair_layout(x: Any, y: Any, source: str) -> Layout:
    is_list = isinstance(x, Sized) and not isinstance(x, str) and getattr(x, "ndim", 1) == 1
    modalities = (modality_of_item(Pair(content, None)) for content in (x if is_list else ()))
    if next(filter(None, modalities), None) == Modality.TEXT:
        if y is not None and not (hasattr(y, "__len__") and len(y) == len(x)):
            raise InputError(f"There are {len(x):,} texts, but not as many labels. Give one label for each, or None.")
        labels = [None] * len(x) if y is None else y
        if is_instance_of(y, "pandas", "DataFrame"):
            labels = y.to_numpy()
        return Items(map(Pair, x, labels), Modality.TEXT, len(x), labelled=y is not None)
    if isinstance(x, list | tuple):  # The images may differ in size, so they cannot be stacked.
        stream = Stream.of_values(y)
        check_count(source, len(x), stream, "labels")
        return Items(map(Pair, x, stream.take(0, len(x))), Modality.IMAGE, len(x))
    return Arrays(x, y)


def _layout_of(data: object, options: ReadOptions, findings: Findings) -> Layout:
    if is_table_object(data):
        return _table_layout(data, options, findings)
    options.refuse("arrays or a torch Dataset", *FOR_FILES)
    if options.unit and options.unit_ids is None:
        raise InputError("With arrays or a Dataset, unit must be a list with one id for each record.")
    if isinstance(data, Dataset):
        return _dataset_layout(data, options)
    if isinstance(data, tuple | list) and len(data) == 2:
        return _pair_layout(data[0], data[1], findings.source)
    raise InputError(
        "The data must be a path, (x, y) arrays, a torch Dataset or DataLoader, a Hugging Face Dataset or a "
        f"DataFrame, not a {type(data).__name__}."
    )


def detect_object(data: object, options: ReadOptions, findings: Findings) -> ReadSpec:
    if isinstance(data, DataLoader):
        findings.notice("The DataLoader's records were read once each, without its sampling and its collate_fn.")
        data, options = behind_loader(data, options)
    return checked_spec(_layout_of(data, options, findings), options, findings.source)
