"""Fetching a torch Dataset's items so that none decides how another comes out.

A random transform draws from a generator that the earlier items have advanced. So each item gets fresh seeds for the
generators of torch, NumPy and Python, and is fetched twice to show that it draws from no other.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from privateset.datasets.arrays import as_array
from privateset.datasets.findings import BadRecordError
from privateset.datasets.units import Origin
from privateset.system.devices import seed_all
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.people import kind_of_name

_END = object()
_INPUT_KEYS, _LABEL_KEYS = ("image", "img", "text"), ("label", "labels", "target")


def _fingerprint(item: Any) -> int:
    digest = hashlib.blake2b(digest_size=16)
    for value in item if isinstance(item, list | tuple) else ():
        try:
            array = as_array(value)
            digest.update(repr(array.tolist()).encode() if array.dtype == np.object_ else array.tobytes())
        except Exception:  # Whatever is wrong with the value, the reader will report it.
            continue
    return int.from_bytes(digest.digest())


class Pair(tuple[Any, Any]):
    """An item's input and label, with the `origin` that its other keys or its Dataset give."""

    origin = Origin()

    @classmethod
    def of(cls, value: Any, label: Any, origin: Origin) -> "Pair":
        pair = cls((value, label))
        pair.origin = origin
        return pair


def origin_of(item: Any) -> Origin:
    return item.origin if isinstance(item, Pair) else Pair.origin


def _as_pair(item: Any) -> Any:
    """From a dict with the usual keys."""
    if not isinstance(item, Mapping):
        return item
    inputs = [item[key] for key in _INPUT_KEYS if key in item]
    labels = [item[key] for key in _LABEL_KEYS if key in item]
    if not (inputs and labels):
        return item
    cells = {key: str(value) for key, value in item.items() if isinstance(key, str) and kind_of_name(key)}
    return Pair.of(inputs[0], labels[0], Origin(cells))


def _fetch(dataset: Dataset[Any], index: int) -> Any:
    try:
        return _as_pair(dataset[index])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return BadRecordError(f"The Dataset raised {type(error).__name__}: {reason(error)}. Repair the record.")


def _refusal(what: str) -> InputError:
    return InputError(
        f"The Dataset gives {what} when it is read again, so it has a random generator or a state of its own. One "
        "record could then change how all the others come out, which would void the guarantee. Leave out its random "
        "transforms, or make them draw from torch.rand, numpy.random or random."
    )


def _indexed(dataset: Dataset[Any], size: int) -> Iterator[Any]:
    for index in range(size):
        fetch = partial(_seeded, secrets.randbits(32), partial(_fetch, dataset, index))
        before, item = _fingerprint(fetch()), fetch()
        if before != _fingerprint(item):
            raise _refusal(f"another record {index}")
        yield item


def _seeded(seed: int, fetch: Callable[[], Any]) -> Any:
    seed_all(seed)
    return fetch()


def _one_pass(dataset: IterableDataset[Any], secret: bytes) -> Iterator[Any]:
    seeds = (int.from_bytes(hashlib.blake2b(b"%d" % n, key=secret, digest_size=4).digest()) for n in count())
    stream = _seeded(next(seeds), partial(iter, dataset))
    while (item := _seeded(next(seeds), partial(next, stream, _END))) is not _END:
        yield _as_pair(item)


def _streamed(dataset: IterableDataset[Any]) -> Iterator[Any]:
    """A stream may shuffle, so two passes are compared as sets. One that can be read only once is taken as it is."""
    secret = secrets.token_bytes(16)
    first = 0
    for item in _one_pass(dataset, secret):
        first += _fingerprint(item)
        yield item
    if sum(map(_fingerprint, _one_pass(dataset, secret))) not in (0, first):
        raise _refusal("other records")


def _streamed_in_order(dataset: IterableDataset[Any]) -> Iterator[Any]:
    """Ids are paired with records by position, so a pass under other seeds must give the same ones in that order."""
    first = []
    for item in _one_pass(dataset, secrets.token_bytes(16)):
        first.append(_fingerprint(item))
        yield item
    if list(map(_fingerprint, _one_pass(dataset, secrets.token_bytes(16)))) != first:
        raise InputError(
            "The stream does not give the same records in the same order when it is read again, so the ids in unit "
            "cannot be paired with them. Turn off its shuffling and random transforms, or give lists of the records, "
            "their labels and their ids in one order."
        )


def items_of(dataset: Dataset[Any], private: bool, in_order: bool = False) -> Iterator[Any]:
    """Each item, or a `BadRecordError` in its place. Reading `private` ones reseeds the global generators."""
    if isinstance(dataset, IterableDataset):
        if in_order:
            return _streamed_in_order(dataset)
        return _streamed(dataset) if private else map(_as_pair, dataset)
    if not isinstance(dataset, Sized):
        raise InputError("The Dataset has no length. Give it a __len__ method.")
    return _indexed(dataset, len(dataset)) if private else map(partial(_fetch, dataset), range(len(dataset)))
