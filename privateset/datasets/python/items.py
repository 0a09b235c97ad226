"""Fetching a torch Dataset's items so that none decides how another comes out.

A random transform draws from a generator that the earlier items have advanced. So each item gets fresh seeds for the
generators of torch, NumPy and Python, and is fetched twice to show that it draws from no other.
"""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from privateset.datasets.convert.values import as_array
from privateset.datasets.findings import BadRecordError
from privateset.datasets.records.units import Origin
from privateset.system.devices import seed_all
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.people import kind_of_name

INPUT_KEYS = ("image", "img", "text")
_LABEL_KEYS = ("label", "labels", "target")


@dataclass(frozen=True, eq=False)
class Pair:
    """An item's image or text and its label, with the `origin` that its other keys or its Dataset give."""

    content: object
    label: object
    origin: Origin = field(default_factory=Origin)


def _as_pair(item: object) -> object:
    """A `Pair` from two values or from a dict with the usual keys. Anything else is left for the reader to refuse."""
    if isinstance(item, list | tuple) and len(item) == 2:
        return Pair(item[0], item[1])
    if isinstance(item, Mapping):
        inputs = [item[key] for key in INPUT_KEYS if key in item]
        labels = [item[key] for key in _LABEL_KEYS if key in item]
        if inputs and labels:
            cells = {key: str(value) for key, value in item.items() if isinstance(key, str) and kind_of_name(key)}
            return Pair(inputs[0], labels[0], Origin(cells))
    return item


def _fingerprint(item: object) -> int:
    digest = hashlib.blake2b(digest_size=16)
    if isinstance(item, Pair):
        for value in (item.content, item.label):
            with suppress(ValueError, TypeError, OSError):  # The reader will report what is wrong with the value.
                array = as_array(value)
                digest.update(repr(array.tolist()).encode() if array.dtype == np.object_ else array.tobytes())
    return int.from_bytes(digest.digest())


def _fetch(dataset: Dataset[Any], index: int) -> object:
    try:
        return _as_pair(dataset[index])
    except Exception as error:  # The Dataset is the user's own code, and may raise anything.
        if is_out_of_memory(error):
            raise
        return BadRecordError(f"The Dataset raised {type(error).__name__}: {reason(error)}. Repair the record.")


def _has_own_state(what: str) -> InputError:
    return InputError(
        f"The Dataset gives {what} when it is read again, so it has a random generator or a state of its own. One "
        "record could then change how all the others come out, which would void the guarantee. Leave out its random "
        "transforms, or make them draw from torch.rand, numpy.random or random."
    )


def _indexed(dataset: Dataset[Any], size: int) -> Iterator[object]:
    for index in range(size):
        seed = secrets.randbits(32)
        seed_all(seed)
        first = _fingerprint(_fetch(dataset, index))
        seed_all(seed)
        item = _fetch(dataset, index)
        if _fingerprint(item) != first:
            raise _has_own_state(f"another record {index}")
        yield item


def _one_pass(dataset: IterableDataset[Any], secret: bytes) -> Iterator[object]:
    """The stream's items, each under a seed of its own that follows from the `secret`."""
    seeds = (int.from_bytes(hashlib.blake2b(b"%d" % n, key=secret, digest_size=4).digest()) for n in count())
    seed_all(next(seeds))
    stream = iter(dataset)
    seed_all(next(seeds))
    for item in stream:
        yield _as_pair(item)
        seed_all(next(seeds))


def _streamed(dataset: IterableDataset[Any]) -> Iterator[object]:
    """A stream may shuffle, so two passes are compared as sets. One that can be read only once is taken as it is."""
    secret = secrets.token_bytes(16)
    first = 0
    for item in _one_pass(dataset, secret):
        first += _fingerprint(item)
        yield item
    if sum(map(_fingerprint, _one_pass(dataset, secret))) not in (0, first):
        raise _has_own_state("other records")


def _streamed_in_order(dataset: IterableDataset[Any]) -> Iterator[object]:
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


def items_of(dataset: Dataset[Any], private: bool, in_order: bool) -> Iterator[object]:
    """Each item, or a `BadRecordError` in its place. Reading `private` ones reseeds the global generators."""
    if isinstance(dataset, IterableDataset):
        if in_order:
            return _streamed_in_order(dataset)
        return _streamed(dataset) if private else map(_as_pair, dataset)
    if not isinstance(dataset, Sized):
        raise InputError("The Dataset has no length. Give it a __len__ method.")
    if private:
        return _indexed(dataset, len(dataset))
    return (_fetch(dataset, index) for index in range(len(dataset)))
