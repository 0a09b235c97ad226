"""Data given in Python: a pair of arrays or lists, or a torch Dataset."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, Subset

from privateset.datasets import texts
from privateset.datasets.arrays import Stream, as_array, check_counts, convert, label_names, read_arrays, unit_names
from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images import from_pillow
from privateset.datasets.items import items_of
from privateset.datasets.options import ReadOptions
from privateset.privacy.records import Records
from privateset.system.devices import generators_kept
from privateset.system.errors import InputError


def _class_names(dataset: Any) -> Sequence[object] | None:
    """What a Dataset's integer labels stand for. MNIST's family keeps its numbers, as in its IDX files."""
    from torchvision.datasets import MNIST

    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    relabelled = getattr(dataset, "target_transform", None) is not None
    return None if isinstance(dataset, MNIST) or relabelled else getattr(dataset, "classes", None)


def _named(label: Any, names: Sequence[object] | None) -> Any:
    """The name that a whole number stands for. Any other label stays as it is."""
    if names is None or isinstance(label, str):
        return label
    try:
        [name] = label_names([label])
    except BadRecordError:
        return label
    return str(names[int(name)]) if name.isdecimal() and int(name) < len(names) else label


def _pairs(dataset: Dataset[Any], private: bool) -> Iterator[Any]:
    names = _class_names(dataset)
    for item in items_of(dataset, private):
        yield (item[0], _named(item[1], names)) if isinstance(item, list | tuple) and len(item) == 2 else item


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image | list) or getattr(value, "ndim", 0) > 0


def _of_one_kind(items: Iterable[Any]) -> tuple[bool, Iterator[Any]]:
    """Whether the items are texts, and the items. A mixture is refused: no record may decide what the others are."""
    rest, head = iter(items), []

    def kind(item: Any) -> bool | None:
        value = item[0] if isinstance(item, list | tuple) and item else None
        return True if isinstance(value, str) else False if _is_image(value) else None

    for item in rest:
        head.append(item)
        if kind(item) is not None:
            break
    is_text = bool(head and kind(head[-1]))

    def checked() -> Iterator[Any]:
        for index, item in enumerate(chain(head, rest)):
            if kind(item) not in (None, is_text):
                raise InputError(f"The data mixes texts and images, as at record {index}. Give one kind.")
            yield item

    return is_text, checked()


def _read_images(collector: Collector, items: Iterable[Any], count: int | None) -> Records:
    given = collector.options.unit_ids
    if given is not None and count is None:
        count = len(items := list(items))
    ids = None if given is None else Stream.of_values(given)
    check_counts(collector.findings.source, count or 0, units=ids)
    collector.expect(count or 0)
    for index, item in enumerate(items):
        with collector.record(f"record {index}"):
            if isinstance(item, BadRecordError):
                raise item
            if not isinstance(item, list | tuple) or len(item) != 2:
                raise InputError(f"The Dataset's record {index} is not a pair. Make it return (image, label).")
            image, label = item
            [name], pillow = label_names([label]), isinstance(image, Image.Image)
            x = from_pillow(image, collector) if pillow else convert(collector, as_array(image)[None])
            collector.add_one(x, name, unit_names(ids.take(index, index + 1))[0] if ids else None, f"record {index}")
    return collector.finish()


def _read_dataset(dataset: Dataset[Any], options: ReadOptions, findings: Findings) -> Records:
    with generators_kept():
        is_text, items = _of_one_kind(_pairs(dataset, private=not options.scoring))
        if is_text:
            return texts.read_items(items, True, options, findings)
        indexed = isinstance(dataset, Sized) and not isinstance(dataset, Iterable)
        return _read_images(Collector(options, findings), items, len(dataset) if indexed else None)  # type: ignore[arg-type]


def _read_pair(x: Any, y: Any, options: ReadOptions, findings: Findings) -> Records:
    listed = isinstance(x, Sized) and not isinstance(x, str) and getattr(x, "ndim", 1) == 1
    is_text, items = _of_one_kind((value,) for value in (x if listed else ()))
    values = [value for [value] in items]
    if is_text:
        if y is not None and not (isinstance(y, Sized) and len(y) == len(x)):
            raise InputError(f"There are {len(x):,} texts, but not as many labels. Give one label for each, or None.")
        given: Any = [None] * len(x) if y is None else getattr(y, "to_numpy", lambda: y)()
        return texts.read_items(zip(values, given, strict=True), y is not None, options, findings)
    collector, labels = Collector(options, findings), Stream.of_values(y)
    if isinstance(x, list | tuple):  # The images may differ in size, so they cannot be stacked.
        check_counts(findings.source, len(x), labels=labels)
        return _read_images(collector, zip(x, labels.take(0, len(x)), strict=True), len(x))
    ids = options.unit_ids
    read_arrays(collector, Stream.of(x), labels, None if ids is None else Stream.of_values(ids))
    return collector.finish()


def read(data: object, options: ReadOptions, findings: Findings) -> Records:
    if options.unit and options.unit_ids is None:
        raise InputError("With arrays or a Dataset, unit must be a list with one id for each record.")
    if isinstance(data, Dataset):
        return _read_dataset(data, options, findings)
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise InputError(f"The data must be a path, (x, y) arrays or a torch Dataset, not a {type(data).__name__}.")
    return _read_pair(data[0], data[1], options, findings)


def are_labels(data: object) -> bool:
    """Whether the data is a list of labels alone."""
    return isinstance(data, Sized) and not isinstance(data, Dataset) and len(data) > 0 and all(map(np.isscalar, data))  # type: ignore[call-overload]
