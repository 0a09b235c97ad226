"""The private records in memory, grouped by unit. Only readers, `PrivateData` and the holder's reports touch them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from privateset.models.classifiers import as_pixels
from privateset.models.label_tasks import is_multi_label
from privateset.privacy.query import Batch
from privateset.system.devices import send
from privateset.system.labelling import NO_COLUMNS, Labelling, Modality, Schema
from privateset.system.scratch import room_for

# A function from records to rows. Each row must follow from its own record alone, and have a public length.
# Its argument is `Any` because each encoder takes only one of the two forms of `Records.raw`.
Encoder = Callable[[Any], Tensor]


@dataclass(frozen=True, repr=False, eq=False)
class _UnitIndex:
    """Where each unit's records are. Those of unit u are `rows[starts[u] : starts[u] + sizes[u]]`."""

    rows: Tensor
    sizes: Tensor
    starts: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class Records:
    """N private records. They have no `repr` that a log could show.

    Attributes:
        x: The records' values. As they are read, images are bytes (N, C, H, W) and texts have empty rows.
            `encoded` replaces these by an encoder's rows.
        y: Numbers (N) that index `classes`, or multi-hot rows (N, classes) for multi-label data.
        classes: The names of the classes, which are assumed public.
        owner: Each record's unit (N), numbered from 0 with no gaps. If it is None, each record is a unit of its own.
        modality: Whether the records are images or texts.
        texts: Each record's text, if the records are texts.
        labelling: The label columns of a table of texts.
        unit_ids: The ids that the data gives the units. They are for the holder's reports.
        files: The files that the records came from. They are for the holder's reports.
        ordered: Whether the classes are grades, in their order.
        slices: If the records are slices, how many each volume has. Those of one volume stand together, in one unit.
    """

    x: Tensor
    y: Tensor
    classes: tuple[str, ...]
    owner: Tensor | None = None
    modality: Modality = Modality.IMAGE
    texts: Sequence[str] = ()
    labelling: Labelling = NO_COLUMNS
    unit_ids: Sequence[str] = ()
    files: Sequence[str] = ()
    ordered: bool = False
    slices: int = 1
    # The schema from before the records were encoded.
    _as_read: Schema | None = None

    @cached_property
    def units(self) -> int:
        """The exact number of units, which is private."""
        if self.owner is None:
            return len(self.y)
        return len(self.owner.unique())

    @property
    def schema(self) -> Schema:
        """What is public about the records as they were read, whatever they have since been encoded to."""
        if self._as_read is not None:
            return self._as_read
        shape = self.shape if self.modality == Modality.IMAGE else (0, 0, 0)
        return Schema(self.modality, self.classes, shape, self.labelling, is_multi_label(self.y), self.ordered)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels, height and width of an image."""
        _, channels, height, width = self.x.shape
        return channels, height, width

    @property
    def raw(self) -> Any:
        """What an encoder takes: the texts, or the tensor of images. The caller knows which from the modality."""
        return self.texts if self.modality == Modality.TEXT else self.x

    def encoded(self, encoder: Encoder) -> "Records":
        """The records with an encoder's rows as `x`. The rows are as private as the records."""
        return replace(self, x=encoder(self.raw), unit_ids=(), files=(), _as_read=self.schema)

    def on(self, device: torch.device) -> "Records":
        """The records with `x` on a device, unless it would take over half of the memory that is free there."""
        if self.x.device == device:
            return self
        if device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(device)
            if 2 * self.x.nbytes > free_bytes:
                return self
        return replace(self, x=self.x.to(device))

    def of_classes(self, labels: Sequence[int]) -> "Records":
        """The images whose one label is among `labels`, relabelled from 0 in that order."""
        new_label = torch.full((len(self.classes),), -1)
        new_label[torch.tensor(labels)] = torch.arange(len(labels))
        is_kept = new_label[self.y] >= 0

        owner = None
        if self.owner is not None:
            _, owner = self.owner[is_kept].unique(return_inverse=True)
        rows = is_kept.nonzero()[:, 0].to(self.x.device)
        x = torch.index_select(self.x, 0, rows, out=room_for(len(rows), self.x))
        classes = tuple(self.classes[label] for label in labels)
        return replace(self, x=x, y=new_label[self.y[is_kept]], classes=classes, owner=owner)

    @cached_property
    def _unit_index(self) -> _UnitIndex:
        assert self.owner is not None
        _, sizes = self.owner.unique(return_counts=True)
        return _UnitIndex(rows=self.owner.argsort(stable=True), sizes=sizes, starts=sizes.cumsum(0) - sizes)

    def texts_of(self, units: Tensor) -> Iterator[list[str]]:
        """Yield the texts of each of `units`."""
        if self.owner is None:
            for unit in units.tolist():
                yield [self.texts[unit]]
            return
        rows = self._unit_index.rows.tolist()
        sizes = self._unit_index.sizes.tolist()
        starts = self._unit_index.starts.tolist()
        for unit in units.tolist():
            start = starts[unit]
            yield [self.texts[row] for row in rows[start : start + sizes[unit]]]

    def unit_groups(self, units: Tensor, size: int) -> Iterator[Tensor]:
        """Split `units` into groups that hold at most `size` records each. A larger unit is a group of its own."""
        if len(units) == 0:
            return
        if self.owner is None:
            yield from units.split(size)
            return
        start = 0
        records_in_group = 0
        for index, unit_size in enumerate(self._unit_index.sizes[units].tolist()):
            if records_in_group and records_in_group + unit_size > size:
                yield units[start:index]
                start = index
                records_in_group = 0
            records_in_group += unit_size
        yield units[start:]

    def is_one_large_unit(self, units: Tensor, size: int) -> bool:
        """Whether `units` is a single unit with more than `size` records."""
        if self.owner is None or len(units) != 1:
            return False
        return int(self._unit_index.sizes[units]) > size

    def _locate(self, units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For every record of `units`, unit after unit: its row, its unit's position in `units` and its unit's size."""
        positions = torch.arange(len(units))
        if self.owner is None:
            return units, positions, torch.ones_like(units)
        index = self._unit_index
        sizes = index.sizes[units]
        positions = positions.repeat_interleave(sizes)
        records_before_unit = sizes.cumsum(0) - sizes
        place_in_unit = torch.arange(len(positions)) - records_before_unit[positions]
        rows = index.rows[index.starts[units][positions] + place_in_unit]
        return rows, positions, sizes[positions]

    def batches(self, units: Tensor, size: int, device: torch.device) -> Iterator[tuple[Batch, Tensor]]:
        """Yield all the records of `units` on a device, `size` at a time.

        With each batch comes a tensor on the CPU that gives the position of each record's unit in `units`.
        """
        all_rows, all_positions, all_unit_sizes = self._locate(units)
        pieces = zip(all_rows.split(size), all_positions.split(size), all_unit_sizes.split(size), strict=True)
        for rows, positions, unit_sizes in pieces:
            x = self.x.index_select(0, send(rows, self.x.device))
            batch = Batch(
                x=as_pixels(send(x, device)),
                y=send(self.y[rows], device),
                unit_size=send(unit_sizes, device),
                texts=[self.texts[row] for row in rows.tolist()] if self.texts else (),
            )
            yield batch, positions
