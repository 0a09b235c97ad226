"""The private records in memory, grouped by unit. Only readers, the door and the holder's own reports touch them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from privateset.models.classifiers import as_pixels
from privateset.privacy.query import Batch
from privateset.system.devices import send
from privateset.system.labelling import NO_COLUMNS, Labelling, Modality, Schema
from privateset.system.scratch import room_for

# From images or texts to rows. Each row must follow from its own record alone, and have a public length.
Encoder = Callable[[Any], Tensor]


@dataclass(frozen=True, repr=False, eq=False)
class Records:
    """Rows `x`, labels `y` (N) that index `classes`, and each record's unit, from 0. Without `owner`, each is its own.

    As they are read, images are bytes (N, C, H, W), and text is in `texts` with empty rows. `encoded` gives others.
    With several labels a record, `y` is (N, classes), of 0 and 1. `unit_ids` and `files` are for the holder's reports.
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
    _as_read: Schema | None = None

    @cached_property
    def units(self) -> int:
        return len(self.y if self.owner is None else self.owner.unique())

    @property
    def schema(self) -> Schema:
        """As the records were read, whatever they have been encoded to."""
        if self._as_read:
            return self._as_read
        shape = self.shape if self.modality == Modality.IMAGE else (0, 0, 0)
        return Schema(self.modality, self.classes, shape, self.labelling, self.y.ndim == 2)

    @property
    def raw(self) -> Any:
        """What an encoder takes."""
        return self.texts if self.modality == Modality.TEXT else self.x

    def encoded(self, encoder: Encoder) -> "Records":
        return replace(self, x=encoder(self.raw), unit_ids=(), files=(), _as_read=self.schema)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of an image."""
        _, channels, height, width = self.x.shape
        return channels, height, width

    @cached_property
    def _groups(self) -> tuple[Tensor, Tensor, Tensor]:
        """The records' indices in order of unit, each unit's number of records, and its start among those indices."""
        assert self.owner is not None
        sizes = self.owner.unique(return_counts=True)[1]
        return self.owner.argsort(stable=True), sizes, sizes.cumsum(0) - sizes

    def on(self, device: torch.device) -> "Records":
        """With `x` kept on the device, unless it would take over half of the memory that is free there."""
        crowded = device.type == "cuda" and 2 * self.x.nbytes > torch.cuda.mem_get_info(device)[0]
        return self if crowded or self.x.device == device else replace(self, x=self.x.to(device))

    def of_classes(self, labels: Sequence[int]) -> "Records":
        """The records that have one of `labels`, relabelled from 0 in that order."""
        local = torch.full((len(self.classes),), -1).index_put((torch.tensor(labels),), torch.arange(len(labels)))
        kept = local[self.y] >= 0
        owner = None if self.owner is None else self.owner[kept].unique(return_inverse=True)[1]
        classes = tuple(self.classes[label] for label in labels)
        rows = kept.nonzero()[:, 0].to(self.x.device)
        x = torch.index_select(self.x, 0, rows, out=room_for(len(rows), self.x))
        return replace(self, x=x, y=local[self.y[kept]], classes=classes, owner=owner)

    def texts_of(self, units: Tensor) -> Iterator[list[str]]:
        """Each unit's texts."""
        if self.owner is None:
            return ([self.texts[unit]] for unit in units.tolist())
        order, sizes, starts = (part.tolist() for part in self._groups)
        return ([self.texts[row] for row in order[starts[u] : starts[u] + sizes[u]]] for u in units.tolist())

    def exceeds(self, units: Tensor, size: int) -> bool:
        """Whether `units` is one unit, with more than `size` records."""
        return self.owner is not None and len(units) == 1 and int(self._groups[1][units]) > size

    def micro_batches(self, units: Tensor, size: int) -> Iterator[Tensor]:
        """Split `units` into runs that hold at most `size` records. A larger unit is a run of its own."""
        if self.owner is None:
            yield from units.split(size) if len(units) else ()
            return
        start = held = 0
        for index, records in enumerate(self._groups[1][units].tolist()):
            if held and held + records > size:
                yield units[start:index]
                start, held = index, 0
            held += records
        if held:
            yield units[start:]

    def batches(self, units: Tensor, size: int, device: torch.device) -> Iterator[tuple[Batch, Tensor]]:
        """All records of `units`, `size` at a time, each time with every record's position in `units`."""
        rows, position, siblings = units, torch.arange(len(units)), torch.ones_like(units)
        if self.owner is not None:
            order, sizes, starts = self._groups
            sizes = sizes[units]
            position = position.repeat_interleave(sizes)
            within = torch.arange(len(position)) - (sizes.cumsum(0) - sizes)[position]
            rows, siblings = order[starts[units][position] + within], sizes[position]
        for index, owner, count in zip(rows.split(size), position.split(size), siblings.split(size), strict=True):
            x = send(self.x.index_select(0, send(index, self.x.device)), device)
            texts = [self.texts[row] for row in index.tolist()] if self.texts else ()
            yield Batch(as_pixels(x), send(self.y[index], device), send(count, device), texts), owner
