"""Gathering converted images from any reader."""

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence

from privateset.datasets.findings import Findings
from privateset.datasets.labels import Label, Labels, Units
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Bytes
from privateset.datasets.shards import Shard
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.scratch import Store

_FAINT = 32


class Collector:
    """Holds the pixels once, as bytes."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        if options.wants_text:
            raise InputError(
                f"Text is needed here, and {findings.source} is not a table of texts (CSV, TSV, JSON Lines, Parquet "
                "or xlsx) or a folder of them. Check the path. For images, leave out the flags for text."
            )
        if len(options.label_columns) > 1:
            raise InputError("--label-column can be given only once for images. For 0/1 columns, use --labels a,b,c.")
        self.options, self.findings, self.record, self.shard = options, findings, findings.record, Shard(findings)
        self._pixels, self._expected, self._files = Store(), 0, list[str]()
        self._darkest, self._brightest = 255, 0
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._first_of_shape: dict[tuple[int, ...], str] = {}
        self._labels, self._units = Labels(options.classes, findings, options), Units(options.unit)

    def expect(self, records: int) -> None:
        """Say about how many records will come, so that a lack of room is found at the first."""
        self._expected = records // self.options.team.size

    def add(self, x: Bytes, labels: Sequence[Label], units: Sequence[str] | None, place: Callable[[int], str]) -> None:
        """Add converted images (N, C, H, W): all of them, or none and a `BadRecordError`."""
        if self.options.team.size > 1:
            rows = [row for row in range(len(x)) if self.shard.takes(units[row] if units else None, x[row].tobytes())]
            x, labels, units = x[rows], [labels[row] for row in rows], units and [units[row] for row in rows]
            if rows:
                self._keep(x, labels, units, lambda index: place(rows[index]))
        else:
            self._keep(x, labels, units, place)

    def _keep(
        self, x: Bytes, labels: Sequence[Label], units: Sequence[str] | None, place: Callable[[int], str]
    ) -> None:
        self._labels.check(labels)
        self._units.add(units, len(x))
        self._labels.add(labels, place)
        if x.shape[1:] not in self._shapes:
            self._first_of_shape[x.shape[1:]] = place(0)
        self._shapes[x.shape[1:]] += len(x)
        if len(self._shapes) == 1:
            self._store(x)

    def _store(self, x: Bytes) -> None:
        if self._brightest - self._darkest < _FAINT:
            self._darkest, self._brightest = min(self._darkest, int(x.min())), max(self._brightest, int(x.max()))
        self._pixels.add(x.tobytes(), self._expected * x[0].nbytes)

    def add_one(self, x: Bytes, label: Label, unit: str | None, place: str) -> None:
        self.add(x, [label], [unit or ""] if self.options.unit else None, lambda _: place)

    def keep_one(self, x: Bytes, label: Label, unit: str | None, place: str, file: str | None) -> None:
        """Add a record that the `shard` has taken already. A reader that asks it first need not open the others."""
        self._keep(x, [label], [unit or ""] if self.options.unit else None, lambda _: place)
        self._files += [file] if file else []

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
        self.shard.check()
        self._check_shapes()
        owner = self._units.finish()
        classes, y = self._labels.finish(owner)
        if not self._shapes and not self.findings.refused:
            self.findings.refuse("It holds no usable image. Check the path; docs/inputs.md lists what can be read.")
        if 0 <= self._brightest - self._darkest < _FAINT:
            self.findings.notice(
                "The images use under an eighth of the range from black to white, so most detail is lost. "
                "Declare their true range, as in --range 0,4095 for 12-bit data or --window 40,400 for CT."
            )
        self.findings.conclude()
        [shape] = self._shapes
        x, files = self._pixels.finish().view(len(y), *shape), self._files if len(self._files) == len(y) else ()
        return Records(x, y, classes, owner, unit_ids=self._units.ids, files=files)
