"""Gathering converted images from any reader."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from privateset.datasets.contrast import faint_band
from privateset.datasets.dicom import CT_WITHOUT_CONTRAST
from privateset.datasets.findings import Findings
from privateset.datasets.labels import Label, Labels
from privateset.datasets.options import ReadOptions
from privateset.datasets.pixels import Bytes
from privateset.datasets.result import ReadRecords
from privateset.datasets.shards import Shard
from privateset.datasets.units import Origin, Units
from privateset.system.errors import InputError
from privateset.system.scratch import Store


class Collector:
    """Holds the pixels once, as bytes."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        if options.wants_text:
            raise InputError(
                f"Text is needed here, and {findings.source} is not a table of texts (CSV, TSV, JSON Lines, Parquet "
                "or xlsx) or a folder of them. Check the path. For images, leave out the flags for text."
            )
        if len(options.label_column) > 1:
            raise InputError("--label-column can be given only once for images. For 0/1 columns, use --labels a,b,c.")
        self.options = options
        self.findings = findings
        self.record = findings.record
        self.shard = Shard(findings)
        self.units = Units(options, findings)
        self._labels = Labels(options.classes, findings, options)
        self._pixels = Store()
        self._expected = 0
        self._files: list[str] = []
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._first_of_shape: dict[tuple[int, ...], str] = {}

    def expect(self, records: int) -> None:
        """Say about how many records will come, so that a lack of room is found at the first."""
        self._expected = records // self.options.team.size

    def add(
        self,
        x: Bytes,
        labels: Sequence[Label],
        units: Sequence[str] | None,
        place: Callable[[int], str],
        origins: Sequence[Origin] = (),
    ) -> None:
        """Add converted images (N, C, H, W): all of them, or none and a `BadRecordError`."""
        if self.options.team.size == 1:
            self._keep(x, labels, units, place, origins)
            return
        rows = [row for row in range(len(x)) if self.shard.takes(units[row] if units else None, x[row].tobytes())]
        if rows:
            own_labels = [labels[row] for row in rows]
            own_units = [units[row] for row in rows] if units else None
            own_origins = [origins[row] for row in rows] if origins else ()
            self._keep(x[rows], own_labels, own_units, lambda index: place(rows[index]), own_origins)

    def _keep(
        self,
        x: Bytes,
        labels: Sequence[Label],
        units: Sequence[str] | None,
        place: Callable[[int], str],
        origins: Sequence[Origin],
    ) -> None:
        self._labels.check(labels)
        self.units.add(units, len(x))
        self._labels.add(labels, place)
        for origin, label in zip(origins, labels, strict=False):
            self.units.add_origin(origin, label)
        if x.shape[1:] not in self._shapes:
            self._first_of_shape[x.shape[1:]] = place(0)
        self._shapes[x.shape[1:]] += len(x)
        if len(self._shapes) == 1:
            self._pixels.add(x.tobytes(), self._expected * x[0].nbytes)

    def add_one(self, x: Bytes, label: Label, unit: str | None, place: str, origin: Origin) -> None:
        self.add(x, [label], [unit or ""] if self.options.unit else None, lambda _: place, [origin])

    def keep_one(self, x: Bytes, label: Label, unit: str | None, place: str, origin: Origin, file: str | None) -> None:
        """Add a record that the `shard` has taken already. A reader that asks it first need not open the others."""
        self._keep(x, [label], [unit or ""] if self.options.unit else None, lambda _: place, [origin])
        if file:
            self._files.append(file)

    def _check_shapes(self) -> None:
        shapes, firsts = zip(*self.options.team.gather((self._shapes, self._first_of_shape)), strict=True)
        self._shapes = sum(shapes, Counter())
        self._first_of_shape = dict(ChainMap(*firsts))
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

    def _check_contrast(self, x: Tensor) -> None:
        """Images that are mostly empty are told from black ones by a declared range."""
        if not len(x) or self.options.scoring:
            return
        if 2 * self.findings.tallies[CT_WITHOUT_CONTRAST] > len(x):
            self.findings.ask(
                "Most of the CT images have no window in their header, and their tissue would get only a few grey "
                "levels. Choose one with --window, as in --window 40,400 for soft tissue, or with --range LOW,HIGH."
            )
        elif band := faint_band(x.numpy(), trim=self.options.range is None):
            self.findings.ask(
                f"Most of the images use under an eighth of the range from black to white (grey levels {band[0]} to "
                f"{band[1]} of 255), so the budget would buy next to nothing. Say which values are black and white "
                "with --range LOW,HIGH, as in --range 0,4095 for 12-bit data."
            )

    def _check_classes_are_not_patients(self, classes: Sequence[str], y: Tensor) -> None:
        if self.options.declares_classes or y.ndim > 1:
            return
        pairs = {(origin.patient, label) for origin, label in zip(self.units.origins, y.tolist(), strict=False)}
        patients = defaultdict(set)
        for patient, label in set().union(*self.options.team.gather(pairs)):
            patients[label].add(patient)
        everyone = set().union(*patients.values())
        alone = [classes[label] for label, own in patients.items() if len(own) == 1 and all(own)]
        if alone and len(everyone) > 1:
            self.findings.ask(
                f"The class {min(alone)!r} holds one patient's files alone, so its name may be theirs, and class "
                "names are published. Sort the files into one folder for each class, or give a table of their labels. "
                "If these are classes, declare them with --classes a,b,c."
            )

    def finish(self) -> ReadRecords:
        """The records, or an `InputError` that lists every problem."""
        self.shard.check()
        self._check_shapes()
        ownership = self.units.finish()
        classes, y = self._labels.finish(ownership.owner)
        self._check_classes_are_not_patients(classes, y)
        if not self._shapes and not self.findings.refused:
            self.findings.refuse("It holds no usable image. Check the path; docs/inputs.md lists what can be read.")
        self.findings.conclude()
        [shape] = self._shapes
        x = self._pixels.finish().view(len(y), *shape)
        self._check_contrast(x)
        return ReadRecords(
            x,
            y,
            classes,
            ownership.owner,
            unit_ids=ownership.ids,
            files=self._files if len(self._files) == len(y) else (),
            options=replace(self.options, unit=ownership.unit),
            questions=self.findings.questions(),
            sign=ownership.sign,
            cells=[origin.cells for origin in self.units.origins] if self.options.keep_cells else (),
        )
