"""What a torch Dataset says of its items beside their values: its classes' names, and its files."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from privateset.datasets.checks.origins import file_of_item
from privateset.datasets.convert.values import label_name
from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions
from privateset.datasets.python.items import Pair, items_of

# Datasets are the user's own classes, whose attributes are known only by convention.
AnyDataset = Any


def passes_on(dataset: AnyDataset, wrapper: Any) -> bool:
    """Whether it gives another Dataset's items unchanged. A subclass that fetches its own may renumber them."""
    return isinstance(dataset, wrapper) and type(dataset).__getitem__ is wrapper.__getitem__


def _source_of(dataset: AnyDataset, index: int) -> tuple[AnyDataset, int]:
    """The part that an item comes from, and its index there."""
    if passes_on(dataset, Subset):
        return _source_of(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))
    if passes_on(dataset, ConcatDataset):
        place = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[place - 1] if place else 0
        return _source_of(dataset.datasets[place], index - start)
    return dataset, index


def _named(label: object, names: Mapping[str, str]) -> object:
    """A label that is no known number stays as it is."""
    if not names or isinstance(label, str):
        return label
    try:
        return names.get(label_name(label), label)
    except BadRecordError:
        return label


def named_items(
    dataset: Dataset[Any], names: Mapping[int, Mapping[str, str]], options: ReadOptions
) -> Iterator[object]:
    """The Dataset's items, each with its class's name in place of its number, and with its file's path.

    `names` has each part's names by their numbers, under the part's id.
    """
    for index, item in enumerate(items_of(dataset, not options.scoring, in_order=options.unit_ids is not None)):
        if isinstance(item, Pair):
            part, index_in_part = _source_of(dataset, index)
            origin = replace(item.origin, path=file_of_item(part, index_in_part))
            yield Pair(item.content, _named(item.label, names.get(id(part), {})), origin)
        else:
            yield item
