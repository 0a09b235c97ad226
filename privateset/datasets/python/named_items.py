"""What a torch Dataset says of its items beside their values: its classes' names, and its files."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions
from privateset.datasets.python.items import Pair, items_of
from privateset.datasets.records.values import label_name
from privateset.system.errors import InputError
from privateset.system.labelling import folded

# Datasets are the user's own classes, whose attributes are known only by convention.
AnyDataset = Any


def _passes_on(dataset: AnyDataset, wrapper: Any) -> bool:
    """Whether it gives another Dataset's items unchanged. A subclass that fetches its own may renumber them."""
    return isinstance(dataset, wrapper) and type(dataset).__getitem__ is wrapper.__getitem__


def _parts(dataset: AnyDataset) -> list[AnyDataset]:
    """The Datasets behind any Subset and ConcatDataset."""
    if _passes_on(dataset, ConcatDataset):
        return [part for joined in dataset.datasets for part in _parts(joined)]
    if _passes_on(dataset, Subset):
        return _parts(dataset.dataset)
    return [dataset]


def _source_of(dataset: AnyDataset, index: int) -> tuple[AnyDataset, int]:
    """The part that an item comes from, and its index there."""
    if _passes_on(dataset, Subset):
        return _source_of(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))
    if _passes_on(dataset, ConcatDataset):
        place = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[place - 1] if place else 0
        return _source_of(dataset.datasets[place], index - start)
    return dataset, index


def _names_by_number(part: AnyDataset) -> dict[str, str]:
    """MNIST's family keeps its numbers, as in its IDX files."""
    from torchvision.datasets import MNIST

    if isinstance(part, MNIST) or getattr(part, "target_transform", None) is not None:
        return {}
    numbers = getattr(part, "class_to_idx", None)
    if isinstance(numbers, Mapping):
        names = {str(number): str(name) for name, number in numbers.items()}
        return names if len(names) == len(numbers) else {}  # Classes that were merged have no one name.
    classes = getattr(part, "classes", None)
    if classes is None:
        return {}
    return {str(number): str(name) for number, name in enumerate(classes)}


def _class_names(dataset: AnyDataset, options: ReadOptions) -> dict[int, dict[str, str]]:
    """Each part's names, by the part's id. There are none if the labels are to stay as they are."""
    names = {id(part): _names_by_number(part) for part in _parts(dataset)}
    first, *others = names.values()
    if any(bool(other) != bool(first) for other in others):
        raise InputError(
            "Some of the joined Datasets name their classes and some do not, so their numbers cannot be matched. "
            "Give each the attribute `classes`, and no target_transform."
        )
    declared = set(map(folded, options.classes or ()))
    declared_by_number = bool(declared) and declared.isdisjoint(map(folded, first.values()))
    if options.multi_hot_columns or (declared_by_number and all(other == first for other in others)):
        return {}
    return names


def _named(label: object, names: Mapping[str, str]) -> object:
    """A label that is no known number stays as it is."""
    if not names or isinstance(label, str):
        return label
    try:
        return names.get(label_name(label), label)
    except BadRecordError:
        return label


def _file_of(part: AnyDataset, index: int) -> str:
    """An item's path below its root, if it comes from torchvision's ImageFolder or its like."""
    from torchvision.datasets import DatasetFolder

    if not isinstance(part, DatasetFolder) or len(part.samples) != len(part):
        return ""
    return Path(os.path.relpath(part.samples[index][0], part.root)).as_posix()


def named_items(dataset: Dataset[Any], options: ReadOptions) -> Iterator[object]:
    """The Dataset's items, each with its class's name in place of its number, and with its file's path."""
    names = _class_names(dataset, options)
    for index, item in enumerate(items_of(dataset, not options.scoring, in_order=options.unit_ids is not None)):
        if isinstance(item, Pair):
            part, index_in_part = _source_of(dataset, index)
            origin = replace(item.origin, path=_file_of(part, index_in_part))
            yield Pair(item.content, _named(item.label, names.get(id(part), {})), origin)
        else:
            yield item
