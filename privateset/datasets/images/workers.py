"""Decoding many images on all the cores. Each is converted on its own, and they are added in their order."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from privateset.datasets.convert.image_files import Decoded, is_dicom, read_image
from privateset.datasets.convert.labels import Label
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import ImageCollector
from privateset.datasets.records.units import Origin
from privateset.system.errors import InputError
from privateset.system.pools import cores, processes_or_threads
from privateset.system.processes import Team

_BATCH_SIZE = 128
_MAX_WORKERS = 16


@dataclass(frozen=True)
class Pending:
    """A record that has yet to be decoded. `image` is its file's path, its file's content, or why it has neither."""

    image: str | bytes | BadRecordError
    place: str


@dataclass(frozen=True)
class PendingImage(Pending):
    label: Label
    unit: str | None
    origin: Origin


_Entry = TypeVar("_Entry", bound=Pending)


@dataclass(frozen=True)
class _DecodedBatch:
    """What a worker sends back."""

    images: list[Decoded | BadRecordError]
    findings: Findings


def _decode(
    images: Sequence[str | bytes | BadRecordError], options: ReadOptions, source: str, unit_tag: str | None
) -> _DecodedBatch:
    batch = _DecodedBatch([], Findings(source))
    for image in images:
        try:
            if isinstance(image, BadRecordError):
                raise image
            batch.images.append(read_image(image, options, batch.findings, unit_tag))
        except BadRecordError as error:
            batch.images.append(error)
    return batch


def _pool(workers: int, first_batch: Sequence[Pending]) -> Executor:
    """Processes are for many images, and for DICOM, some of whose decoders end their process on a damaged file."""
    if workers > 1 and len(first_batch) == _BATCH_SIZE:
        return processes_or_threads(workers)
    if any(isinstance(entry.image, str) and is_dicom(entry.image) for entry in first_batch[:1]):
        return processes_or_threads(1)
    return ThreadPoolExecutor(workers)


def decoded_in_order(
    entries: Iterator[_Entry], options: ReadOptions, findings: Findings, unit_tag: str | None = None
) -> Iterator[tuple[_Entry, Decoded | BadRecordError]]:
    """Each entry with its image. `unit_tag` is the DICOM keyword that holds the unit, if one does."""
    workers = max(1, min(_MAX_WORKERS, cores() // options.team.size))
    options = replace(options, team=Team(), unit_ids=None)  # These two cannot be sent to a worker.
    batch = list(islice(entries, _BATCH_SIZE))
    pool = _pool(workers, batch)
    waiting: deque[tuple[list[_Entry], Future[_DecodedBatch]]] = deque()
    try:
        with warnings.catch_warnings(action="ignore"):
            while batch or waiting:
                if batch:
                    images = [entry.image for entry in batch]
                    waiting.append((batch, pool.submit(_decode, images, options, findings.source, unit_tag)))
                    batch = list(islice(entries, _BATCH_SIZE))
                if not batch or len(waiting) > 2 * workers:
                    oldest, future = waiting[0]
                    decoded = future.result()
                    waiting.popleft()
                    findings.notices += decoded.findings.notices
                    findings.tallies += decoded.findings.tallies
                    yield from zip(oldest, decoded.images, strict=True)
    except BrokenExecutor:
        places = [entry.place for sent, _ in waiting for entry in sent] or ["the end"]
        raise InputError(
            f"A decoder died on an image of {findings.source}, between {places[0]} and {places[-1]}. That file is "
            "damaged, or too large for this machine's memory. Replace it."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def add_entries(collector: ImageCollector, entries: Iterator[PendingImage], unit_tag: str | None) -> None:
    """Decode the entries into the collector."""
    for entry, decoded in decoded_in_order(entries, collector.options, collector.findings, unit_tag):
        with collector.findings.record(entry.place):
            if isinstance(decoded, BadRecordError):
                raise decoded
            unit = decoded.unit if unit_tag else entry.unit
            origin = replace(entry.origin, patient=decoded.patient)
            file = entry.image if isinstance(entry.image, str) else None
            collector.add(decoded.x, entry.label, unit, entry.place, origin, file)
