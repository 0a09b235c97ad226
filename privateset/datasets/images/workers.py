"""Decoding many images on all the cores. Each is converted on its own, and they are added in their order."""

import warnings
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self, TypeVar

from privateset.datasets.convert.image_files import Decoded, ImageSource, is_dicom, read_image
from privateset.datasets.convert.labels import Label
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.series import series_key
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
    """A record that has yet to be decoded. `image` is where it is, or why that is not known."""

    image: ImageSource | BadRecordError
    place: str

    def owner(self) -> str | None:
        """Its unit, if that is known without its file."""
        return None

    def agrees_with(self, other: Self) -> bool:
        """Whether the two could be slices of one volume."""
        return True


@dataclass(frozen=True)
class PendingImage(Pending):
    label: Label
    unit: str | None
    origin: Origin

    def owner(self) -> str | None:
        return self.unit

    def agrees_with(self, other: Self) -> bool:
        return self.label == other.label


_Entry = TypeVar("_Entry", bound=Pending)


@dataclass(frozen=True)
class _DecodedBatch:
    """What a worker sends back."""

    images: list[Decoded | BadRecordError]
    findings: Findings


def _decode(
    images: Sequence[ImageSource | BadRecordError], options: ReadOptions, source: str, unit_tag: str | None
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
    first = first_batch[0].image if first_batch else None
    if isinstance(first, tuple) or (isinstance(first, str) and is_dicom(first)):
        return processes_or_threads(1)
    return ThreadPoolExecutor(workers)


def _with_series_joined(entries: Iterable[_Entry], source: str, unit_tag: str | None) -> Iterator[_Entry]:
    """The entries, with the first of each DICOM series standing for all its files."""
    groups: dict[Hashable, list[_Entry]] = {}
    for position, entry in enumerate(entries):
        key = series_key(entry.image, source, unit_tag) if isinstance(entry.image, str) else None
        groups.setdefault(position if key is None else (key, entry.owner()), []).append(entry)
    for first, *others in groups.values():
        if not all(map(first.agrees_with, others)):
            yield replace(first, image=BadRecordError("The slices of its series have different labels. Give them one."))
        elif others:
            yield replace(first, image=tuple(str(entry.image) for entry in (first, *others)))
        else:
            yield first


def decoded_in_order(
    entries: Iterator[_Entry], options: ReadOptions, findings: Findings, unit_tag: str | None = None
) -> Iterator[tuple[_Entry, Decoded | BadRecordError]]:
    """Each entry with its image. `unit_tag` is the DICOM keyword that holds the unit, if one does."""
    workers = max(1, min(_MAX_WORKERS, cores() // options.team.size))
    if options.slices:
        workers = 1  # Only one volume is in memory at a time.
        entries = _with_series_joined(entries, findings.source, unit_tag)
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
