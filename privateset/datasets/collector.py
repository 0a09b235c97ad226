"""Gathering converted images from any reader."""

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch

from privateset.datasets.findings import Findings
from privateset.datasets.labels import Labels, Units, is_ours
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Bytes
from privateset.privacy.records import Records


class Collector:
    """Holds the pixels once, as bytes."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        self.options, self.findings, self.record = options, findings, findings.record
        self._pixels = bytearray()
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._first_of_shape: dict[tuple[int, ...], str] = {}
        self._labels, self._units = Labels(options.classes, findings, options.scoring), Units(options.unit)

    def add(self, x: Bytes, labels: Sequence[str], units: Sequence[str] | None, place: Callable[[int], str]) -> None:
        """Add converted images (N, C, H, W): all of them, or none and a `BadRecordError`."""
        if self.options.team.size > 1:
            rows = [row for row in range(len(x)) if self.wants(units[row] if units else None, place(row))]
            x, labels, units = x[rows], [labels[row] for row in rows], units and [units[row] for row in rows]
            if rows:
                self._keep(x, labels, units, lambda index: place(rows[index]))
        else:
            self._keep(x, labels, units, place)

    def wants(self, unit: str | None, place: str) -> bool:
        """Whether the record is for this process. A reader that knows its unit need not open the others."""
        return is_ours(self.options.team, unit, place)

    def _keep(self, x: Bytes, labels: Sequence[str], units: Sequence[str] | None, place: Callable[[int], str]) -> None:
        self._labels.check(labels)
        self._units.add(units, len(x))
        self._labels.add(labels, place)
        if x.shape[1:] not in self._shapes:
            self._first_of_shape[x.shape[1:]] = place(0)
        self._shapes[x.shape[1:]] += len(x)
        if len(self._shapes) == 1:
            self._pixels += x.tobytes()

    def add_one(self, x: Bytes, label: str, unit: str | None, place: str) -> None:
        self.add(x, [label], [unit or ""] if self.options.unit else None, lambda _: place)

    def _check_shapes(self) -> None:
        shapes, firsts = zip(*self.options.team.gather((self._shapes, self._first_of_shape)), strict=True)
        self._shapes, self._first_of_shape = sum(shapes, Counter()), dict(ChainMap(*firsts))
        for axes, cause in (
            (slice(1, 3), "The images differ in size. Give them one with --size, as in --size 64."),
            (slice(0, 1), "Some images are grey and some are colour. Choose with --channels 1 or --channels 3."),
        ):
            if len({shape[axes] for shape in self._shapes}) > 1:
                places = (
                    f"{count:,} of {' × '.join(map(str, shape))}, such as {self._first_of_shape[shape]}"
                    for shape, count in self._shapes.most_common()
                )
                self.findings.refuse(cause, *places)

    def finish(self) -> Records:
        """The records, or an `InputError` that lists every problem."""
        self._check_shapes()
        owner = self._units.finish()
        classes, y = self._labels.finish(owner)
        if not self._shapes and not self.findings.refused:
            self.findings.refuse("It holds no usable image. Check the path; docs/inputs.md lists what can be read.")
        if self._pixels and np.ptp(np.frombuffer(self._pixels, np.uint8)) < 32:
            self.findings.notice(
                "The images use under an eighth of the range from black to white, so most detail is lost. "
                "Declare their true range, as in --range 0,4095 for 12-bit data."
            )
        self.findings.conclude()
        [shape] = self._shapes
        return Records(
            torch.from_numpy(np.frombuffer(self._pixels, np.uint8).reshape(len(y), *shape)), y, classes, owner
        )
