"""Which side of a split each record goes to.

What a unit adds to the training side follows from that unit alone, so a release's guarantee holds from the original
files. Only the test side, which no release depends on, is mended in the light of other units.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from privateset.datasets.records.identity import hashes, names_of, owners
from privateset.privacy.records import Records


@dataclass(frozen=True)
class Sides:
    """The rows of each side, and how many held-out rows were left out as copies of training records."""

    train: list[int]
    test: list[int]
    overlapping: int


def _is_held_out(key: bytes, fraction: float, seed: int) -> bool:
    digest = hashlib.blake2b(key, digest_size=8, key=str(seed).encode()).digest()
    return int.from_bytes(digest) < fraction * 2**64


def _first_of_each(rows: Sequence[int], keys: Sequence[object]) -> list[int]:
    first: dict[object, int] = {}
    for row in rows:
        first.setdefault(keys[row], row)
    return list(first.values())


def _agreeing(rows: Sequence[int], contents: Sequence[bytes], labels: Sequence[object]) -> list[int]:
    """Without the copies whose labels differ, since none of those can be trusted to score by."""
    labels_of = defaultdict(set)
    for row in rows:
        labels_of[contents[row]].add(labels[row])
    return [row for row in rows if len(labels_of[contents[row]]) == 1]


def choose_sides(records: Records, fraction: float, seed: int, drop_copies: bool) -> Sides:
    """A unit is held out by a hash of its id, and a single record by a hash of its content."""
    contents = hashes(records)
    labels = list(names_of(records))
    unit_keys = contents
    if records.owner is not None:
        ids = [unit.encode(errors="surrogatepass") for unit in records.unit_ids]
        unit_keys = [ids[unit] for unit in owners(records).tolist()]
    held_out = [_is_held_out(key, fraction, seed) for key in unit_keys]
    train = [row for row, out in enumerate(held_out) if not out]
    trained_on = {contents[row] for row in train}
    test = [row for row, out in enumerate(held_out) if out and contents[row] not in trained_on]
    overlapping = sum(held_out) - len(test)
    if drop_copies:
        train = _first_of_each(train, list(zip(unit_keys, contents, labels, strict=True)))
        test = _first_of_each(_agreeing(test, contents, labels), contents)
    return Sides(train, test, overlapping)
