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
from privateset.system.devices import seed_all
from privateset.system.errors import InputError, is_out_of_memory, reason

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


def _as_pair(item: Any) -> Any:
    """From a dict with the usual keys."""
    if not isinstance(item, Mapping):
        return item
    inputs, labels = ([item[key] for key in keys if key in item] for keys in (_INPUT_KEYS, _LABEL_KEYS))
    return (inputs[0], labels[0]) if inputs and labels else item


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


def _streamed(dataset: IterableDataset[Any]) -> Iterator[Any]:
    """A stream may shuffle, so two passes are compared as sets. One that can be read only once is taken as it is."""
    secret = secrets.token_bytes(16)

    def one_pass() -> Iterator[Any]:
        seeds = (int.from_bytes(hashlib.blake2b(b"%d" % n, key=secret, digest_size=4).digest()) for n in count())
        stream = _seeded(next(seeds), partial(iter, dataset))
        while (item := _seeded(next(seeds), partial(next, stream, _END))) is not _END:
            yield _as_pair(item)

    first = 0
    for item in one_pass():
        first += _fingerprint(item)
        yield item
    if sum(map(_fingerprint, one_pass())) not in (0, first):
        raise _refusal("other records")


def items_of(dataset: Dataset[Any], private: bool) -> Iterator[Any]:
    """Each item, or a `BadRecordError` in its place. Reading `private` ones reseeds the global generators."""
    if isinstance(dataset, IterableDataset):
        return _streamed(dataset) if private else map(_as_pair, dataset)
    if not isinstance(dataset, Sized):
        raise InputError("The Dataset has no length. Give it a __len__ method.")
    return _indexed(dataset, len(dataset)) if private else map(partial(_fetch, dataset), range(len(dataset)))
