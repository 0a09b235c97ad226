"""Which records a DataLoader stands for, and which unit ids go with them."""

import sys
from dataclasses import replace
from itertools import chain
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError


def _one_pass(sampler: Any, batched: bool) -> list[int]:
    return [int(index) for index in (chain.from_iterable(sampler) if batched else sampler)]


def _sampled_rows(loader: DataLoader[Any]) -> list[int] | None:
    """The rows that the loader's sampler can give, in the order in which they were listed. None stands for all."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    batched = loader.batch_sampler is not None
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
        batched = False
    if type(sampler) in (SequentialSampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if type(sampler) is DistributedSampler:
        return None
    if type(sampler) is SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero()[:, 0].tolist()
    rows = _one_pass(sampler, batched)
    if set(rows) != set(_one_pass(sampler, batched)):
        raise InputError(
            "The DataLoader's sampler gives other records each time, so it does not say which are meant. Give its "
            "dataset, or a Subset of it."
        )
    return rows


def _ids_of_rows(ids: list[Any], rows: list[int], total: int) -> list[Any]:
    """The ids of the sorted `rows` of a Dataset of `total` records. Ids that could be in two orders are refused."""
    in_order = rows == sorted(set(rows))
    if len(ids) == total and (in_order or len(rows) != total):
        return [ids[row] for row in sorted(set(rows))]
    if len(ids) == len(rows) and in_order:
        return ids
    raise InputError(
        f"The {len(ids):,} ids in unit cannot be paired with the records, as the DataLoader's sampler has an order "
        f"of its own. Give its dataset of {total:,} records or a Subset of it, with one id for each record in order."
    )


def behind_loader(loader: DataLoader[Any], options: ReadOptions) -> tuple[Any, ReadOptions]:
    """The loader's dataset, or the subset that its sampler can give, and the options with the ids of those records.

    A record that was drawn twice would be protected less, so a sampler counts only for what it leaves out.
    """
    data: Any = loader.dataset
    rows = _sampled_rows(loader)
    if rows is None:
        return data, options
    if not all(-len(data) <= row < len(data) for row in rows):
        raise InputError("The DataLoader's sampler has an index that its dataset lacks. Correct the sampler.")
    rows = [row % len(data) for row in rows]
    if options.unit_ids is not None:
        options = replace(options, unit_ids=_ids_of_rows(list(options.unit_ids), rows, len(data)))
    rows = sorted(set(rows))
    if len(rows) == len(data):
        return data, options
    if is_instance_of(data, "datasets", "Dataset"):
        return data.select(rows), options
    return Subset(data, rows), options


def is_instance_of(data: object, library: str, class_name: str) -> bool:
    """As `isinstance`, without importing a library that the user has not imported."""
    return isinstance(data, getattr(sys.modules.get(library), class_name, ()))
