"""Which records a DataLoader stands for, and which unit ids go with them."""

from collections.abc import Sized
from itertools import chain
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from privateset.system.errors import InputError


def _one_pass(sampler: Any, batched: bool) -> list[int]:
    return [int(index) for index in (chain.from_iterable(sampler) if batched else sampler)]


def sampled_rows(loader: DataLoader[Any]) -> list[int] | None:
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


def ids_of_rows(ids: Sized, rows: list[int], total: int) -> list[Any]:
    """The ids of the sorted `rows` of a Dataset of `total` records. Ids that could be in two orders are refused."""
    listed = list(ids)  # type: ignore[call-overload]
    in_order = rows == sorted(set(rows))
    if len(listed) == total and (in_order or len(rows) != total):
        return [listed[row] for row in sorted(set(rows))]
    if len(listed) == len(rows) and in_order:
        return listed
    raise InputError(
        f"The {len(listed):,} ids in unit cannot be paired with the records, as the DataLoader's sampler has an order "
        f"of its own. Give its dataset of {total:,} records or a Subset of it, with one id for each record in order."
    )
