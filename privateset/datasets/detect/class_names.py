"""What a torch Dataset's attributes say of its classes' names."""

from collections.abc import Mapping

from torch.utils.data import ConcatDataset, Subset

from privateset.datasets.options import ReadOptions
from privateset.datasets.python.named_items import AnyDataset, passes_on
from privateset.system.errors import InputError
from privateset.system.labelling import folded


def _parts(dataset: AnyDataset) -> list[AnyDataset]:
    """The Datasets behind any Subset and ConcatDataset."""
    if passes_on(dataset, ConcatDataset):
        return [part for joined in dataset.datasets for part in _parts(joined)]
    if passes_on(dataset, Subset):
        return _parts(dataset.dataset)
    return [dataset]


def _names_by_number(part: AnyDataset) -> dict[str, str]:
    """MNIST's family keeps its numbers, as in its IDX files."""
    from torchvision.datasets import MNIST

    if isinstance(part, MNIST) or getattr(part, "target_transform", None) is not None:
        return {}
    numbers = getattr(part, "class_to_idx", None)
    if isinstance(numbers, Mapping):
        names = {str(number): str(name) for name, number in numbers.items()}
        return names if len(names) == len(numbers) else {}  # Classes that were merged have no one name.
    classes = getattr(part, "classes", None)
    if classes is None:
        return {}
    return {str(number): str(name) for number, name in enumerate(classes)}


def class_names_of(dataset: AnyDataset, options: ReadOptions) -> dict[int, dict[str, str]]:
    """Each part's names, by the part's id. There are none if the labels are to stay as they are."""
    names = {id(part): _names_by_number(part) for part in _parts(dataset)}
    first, *others = names.values()
    if any(bool(other) != bool(first) for other in others):
        raise InputError(
            "Some of the joined Datasets name their classes and some do not, so their numbers cannot be matched. "
            "Give each the attribute `classes`, and no target_transform."
        )
    declared = set(map(folded, options.classes or ()))
    declared_by_number = bool(declared) and declared.isdisjoint(map(folded, first.values()))
    if options.multi_hot_columns or (declared_by_number and all(other == first for other in others)):
        return {}
    return names
