"""What makes two records the same: their converted content, their labels and their unit."""

import hashlib
from collections.abc import Iterator
from itertools import compress

import torch
from torch import Tensor

from privateset.datasets.findings import holder_log
from privateset.datasets.result import ReadRecords
from privateset.privacy.records import Records
from privateset.system.labelling import Modality


def contents(records: Records) -> Iterator[bytes]:
    """Each record's text or pixels, as bytes."""
    if records.modality == Modality.TEXT:
        return map(str.encode, records.texts)
    return (row.tobytes() for row in records.x.numpy())


def hashes(records: Records) -> list[bytes]:
    """A slice is known by its whole volume and its place in it, since unlike volumes may share a blank slice."""
    own = [hashlib.sha256(content).digest()[:16] for content in contents(records)]
    if records.slices == 1:
        return own
    starts = range(0, len(own), records.slices)
    of_volumes = (hashlib.sha256(b"".join(own[start : start + records.slices])).digest()[:16] for start in starts)
    return [of_volume + place.to_bytes(2) for of_volume in of_volumes for place in range(records.slices)]


def names_of(records: Records) -> Iterator[str | tuple[str, ...]]:
    """Each record's class, or its several labels."""
    if records.schema.multi_label:
        return (tuple(compress(records.classes, row)) for row in records.y.numpy())
    return (records.classes[label] for label in records.y.tolist())


def owners(records: Records) -> Tensor:
    return torch.arange(len(records.y)) if records.owner is None else records.owner


def without_copies(records: ReadRecords) -> ReadRecords:
    """Where the unit is a record, copies with one label are one record.

    One more record then adds at most one to the set that is left, and takes none from it.
    """
    if records.owner is not None:
        return records
    first_rows: dict[object, int] = {}
    for row, key in enumerate(zip(hashes(records), names_of(records), strict=True)):
        first_rows.setdefault(key, row)
    if len(first_rows) == len(records.y):
        return records
    holder_log.warning(f"{len(records.y) - len(first_rows):,} records are copies with the same label, and count once.")
    return records.select(list(first_rows.values()))
