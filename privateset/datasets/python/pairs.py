"""Reading pairs of an image or a text and its label, from lists or a torch Dataset. Records are numbered from 0."""

from collections.abc import Iterable, Iterator, Sequence

from PIL import Image

from privateset.datasets.convert.pixels import convert
from privateset.datasets.convert.values import image_label, plain_text, stored_image, text_labels, unit_name
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.arrays import Stream, check_count
from privateset.datasets.options import ReadOptions
from privateset.datasets.python.items import Pair
from privateset.datasets.records.collectors import Collector, ImageCollector, TextCollector
from privateset.datasets.spec import Items
from privateset.system.errors import InputError
from privateset.system.labelling import Modality


def modality_of_item(item: object) -> Modality | None:
    """Whether the item is a text or an image. A bad one is neither."""
    if not isinstance(item, Pair):
        return None
    if isinstance(item.content, str):
        return Modality.TEXT
    if isinstance(item.content, Image.Image | list) or getattr(item.content, "ndim", 0) > 0:
        return Modality.IMAGE
    return None


def _of_one_modality(layout: Items) -> Iterator[object]:
    """A mixture is refused, even with `--skip-bad`: the first record must not decide what the others are."""
    for index, item in enumerate(layout.items):
        if modality_of_item(item) not in (None, layout.modality):
            raise InputError(f"The data mixes texts and images, as at record {index}. Give one kind.")
        yield item


def _read_images(items: Iterable[object], count: int | None, options: ReadOptions, findings: Findings) -> Collector:
    units = None if options.unit_ids is None else Stream.of_values(options.unit_ids)
    if units is not None and count is None:
        items = list(items)
        count = len(items)
    check_count(findings.source, count or 0, units, "units")
    collector = ImageCollector(options, findings, expected=count or 0)
    for index, item in enumerate(items):
        with findings.record(f"record {index}"):
            if isinstance(item, BadRecordError):
                raise item
            if not isinstance(item, Pair):
                raise InputError(f"The Dataset's record {index} is not a pair. Make it return (image, label).")
            label = image_label(item.label, options)
            stored = stored_image(item.content, options)
            unit = None if units is None else unit_name(units.take(index, index + 1)[0])
            collector.add(convert(stored, options, findings)[0], label, unit, f"record {index}", item.origin)
    return collector


def _read_texts(items: Sequence[object], labelled: bool, options: ReadOptions, findings: Findings) -> Collector:
    columns = (options.label_column or ("label",)) if labelled and not options.no_labels else ()
    units = [None] * len(items) if options.unit_ids is None else list(options.unit_ids)
    if len(units) != len(items):
        raise InputError(f"There are {len(items):,} texts and {len(units):,} unit ids. Give one id for each text.")
    collector = TextCollector(options, findings, columns)
    for index, (item, unit) in enumerate(zip(items, units, strict=True)):
        with findings.record(f"record {index}"):
            if isinstance(item, BadRecordError):
                raise item
            if not (isinstance(item, Pair) and isinstance(item.content, str)):
                raise BadRecordError("The record is not a text with its label. Give each a str.")
            labels = text_labels(item.label, columns, options)
            collector.add(item.content, labels, plain_text(unit), f"record {index}", item.origin)
    return collector


def read_items(layout: Items, options: ReadOptions, findings: Findings) -> Collector:
    items = _of_one_modality(layout)
    if layout.modality == Modality.TEXT:
        return _read_texts(list(items), layout.labelled, options, findings)
    return _read_images(items, layout.count, options, findings)
