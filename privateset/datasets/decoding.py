"""Decoding many images on all the cores. Each is converted on its own, and they are added in their order."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from PIL import Image

from privateset.datasets import dicom
from privateset.datasets.arrays import as_array, convert
from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images import from_pillow, read_image
from privateset.datasets.labels import Label
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Bytes, Decoded
from privateset.datasets.units import Origin
from privateset.system.errors import InputError
from privateset.system.processes import Team

_AT_ONCE, _MAX_WORKERS = 128, 16


class Entry(NamedTuple):
    """`image` is a file's path, a file's content, a Pillow image or an array."""

    image: Any
    label: Label
    unit: str | None
    place: str
    origin: Origin


class _Batch(NamedTuple):
    """What a worker sends back."""

    images: list[Decoded | BadRecordError]
    notices: Counter[str]
    tallies: Counter[str]


def converted(image: Any, options: ReadOptions, findings: Findings) -> Bytes:
    """From a Pillow image or an array."""
    if isinstance(image, Image.Image):
        return from_pillow(image, options, findings)
    return convert(as_array(image)[None], options, findings)


def _decode(images: Sequence[Any], options: ReadOptions, source: str, tag: str | None) -> _Batch:
    findings = Findings.silent(source)
    batch = _Batch([], findings.notices, findings.tallies)
    for image in images:
        try:
            if isinstance(image, str | bytes):
                batch.images.append(read_image(image, options, findings, tag))
            else:
                batch.images.append(Decoded(converted(image, options, findings)))
        except BadRecordError as error:
            batch.images.append(error)
    return batch


def _begin_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def _pool(workers: int, worth_forking: bool) -> Executor:
    """Only Linux forks safely, and a spawned process would run the user's script again."""
    if worth_forking and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin_worker)
    return ThreadPoolExecutor(workers)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _decoded(entries: Iterator[Entry], collector: Collector, tag: str | None) -> Iterator[tuple[Entry, Any]]:
    options, findings = replace(collector.options, team=Team(), unit_ids=None), collector.findings
    workers, first = max(1, min(_MAX_WORKERS, _cores() // findings.team.size)), list(islice(entries, _AT_ONCE))
    # Some of DICOM's decoders end their process on a damaged file.
    fragile = any(isinstance(entry.image, str) and dicom.is_dicom(entry.image) for entry in first[:1])
    pool, waiting = _pool(workers, fragile or (workers > 1 and len(first) == _AT_ONCE)), deque[Any]()

    def finished(batch: list[Entry], future: Future[Any]) -> Iterator[tuple[Entry, Any]]:
        found, notices, tallies = future.result()
        findings.notices += notices
        findings.tallies += tallies
        waiting.popleft()
        return zip(batch, found, strict=True)

    try:
        for batch in chain([first], iter(lambda: list(islice(entries, _AT_ONCE)), [])):
            images = [entry.image for entry in batch]
            waiting.append((batch, pool.submit(_decode, images, options, findings.source, tag)))
            if len(waiting) > 2 * workers:
                yield from finished(*waiting[0])
        while waiting:
            yield from finished(*waiting[0])
    except BrokenExecutor:
        places = [entry.place for batch, _ in waiting for entry in batch] or ["the end"]
        raise InputError(
            f"A decoder died on an image of {findings.source}, between {places[0]} and {places[-1]}. That file is "
            "damaged, or too large for this machine's memory. Replace it."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def read_entries(collector: Collector, entries: Iterable[Entry], tag: str | None = None) -> None:
    """`tag` is the DICOM tag that holds the unit, if one does.

    An entry that has its unit is decoded only by its own process. Any other's process follows from what is in the file.
    """
    shard = collector.shard
    ours = (entry for entry in entries if not entry.unit or shard.takes(entry.unit, ""))
    with warnings.catch_warnings(action="ignore"):
        for entry, decoded in _decoded(ours, collector, tag):
            with collector.record(entry.place):
                if isinstance(decoded, BadRecordError):
                    raise decoded
                unit = decoded.unit if tag else entry.unit
                implied_unit = None if collector.options.by_record else decoded.patient
                if entry.unit or shard.takes(unit or implied_unit, decoded.x.tobytes()):
                    file = entry.image if isinstance(entry.image, str) else None
                    origin = replace(entry.origin, patient=decoded.patient)
                    collector.keep_one(decoded.x, entry.label, unit, entry.place, origin, file)
