"""What a torch Dataset's whole-number labels stand for."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from privateset.datasets.arrays import label_names
from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError
from privateset.system.labelling import folded


def _passes_on(dataset: Any, kind: Any) -> bool:
    """Whether it gives another Dataset's items unchanged. A subclass that fetches its own may renumber them."""
    return isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__


def _own_names(dataset: Any) -> dict[str, str]:
    """By the number, as text. MNIST's family keeps its numbers, as in its IDX files."""
    from torchvision.datasets import MNIST

    if isinstance(dataset, MNIST) or getattr(dataset, "target_transform", None) is not None:
        return {}
    if isinstance(numbers := getattr(dataset, "class_to_idx", None), Mapping):
        by_number = {str(number): str(name) for name, number in numbers.items()}
        return by_number if len(by_number) == len(numbers) else {}  # Classes that were merged have no one name.
    classes = getattr(dataset, "classes", None)
    return {str(number): str(name) for number, name in enumerate(() if classes is None else classes)}


def _parts(dataset: Any) -> list[Any]:
    if _passes_on(dataset, ConcatDataset):
        return [part for joined in dataset.datasets for part in _parts(joined)]
    return _parts(dataset.dataset) if _passes_on(dataset, Subset) else [dataset]


def source_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The Dataset behind any Subset and ConcatDataset that an item comes from, and its index there."""
    if _passes_on(dataset, Subset):
        return source_of(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))
    if _passes_on(dataset, ConcatDataset):
        place = bisect_right(dataset.cumulative_sizes, index)
        return source_of(dataset.datasets[place], index - [0, *dataset.cumulative_sizes][place])
    return dataset, index


class ClassNames:
    """Each part of a joined Dataset numbers its own classes."""

    def __init__(self, dataset: Any, options: ReadOptions) -> None:
        self._dataset, self._names = dataset, {id(part): _own_names(part) for part in _parts(dataset)}
        first, *others = self._names.values()
        if any(bool(names) != bool(first) for names in others):
            raise InputError(
                "Some of the joined Datasets name their classes and some do not, so their numbers cannot be matched. "
                "Give each the attribute `classes`, and no target_transform."
            )
        declared = set(map(folded, options.classes or ()))
        # Classes that were declared by their numbers keep them.
        numbered = declared and declared.isdisjoint(map(folded, first.values())) and all(n == first for n in others)
        self._wanted = bool(first) and not (numbered or options.multi_hot_columns)

    def __call__(self, label: Any, index: int) -> Any:
        """The name of the label of the item at `index`. A label that is no known number stays as it is."""
        if not self._wanted or isinstance(label, str):
            return label
        try:
            [number] = label_names([label])
        except BadRecordError:
            return label
        part, _ = source_of(self._dataset, index)
        return self._names[id(part)].get(number, label)
