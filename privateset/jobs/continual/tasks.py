"""Splitting the classes into tasks, and scoring a learner on the tasks that it has seen."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from privateset.system.errors import InputError, check_whole
from privateset.system.labelling import folded

Tasks = list[list[int]]

# The order of Chen, Kerkouche and Fritz (2022), for classes that are named by the ten digits.
_DIGITS = "5,6,1,2,0,8,9,3,4,7"


def _ordered(classes: Sequence[str], order: str | Sequence[object] | None) -> list[int]:
    if order is None:
        order = _DIGITS if sorted(classes) == sorted(_DIGITS.split(",")) else classes
    names = [folded(str(name)) for name in (order.split(",") if isinstance(order, str) else order)]
    labels = {folded(name): label for label, name in enumerate(classes)}
    for fault, found in (
        ("which is not a class", [name for name in names if name not in labels]),
        ("twice", [name for name in labels if names.count(name) > 1]),
        ("nowhere", [name for name in labels if name not in names]),
    ):
        if found:
            raise InputError(f"--order names {found[0]!r} {fault}. List every class once, between commas.")
    return [labels[name] for name in names]


def split(classes: Sequence[str], count: int, order: str | Sequence[object] | None) -> Tasks:
    """`count` runs of labels, as even as can be. A task has two classes or more, since a step learns what differs."""
    labels, count = _ordered(classes, order), check_whole("--tasks", count)
    if 2 * count > len(classes):
        raise InputError(
            f"A task needs two classes or more, so {len(classes)} classes cannot make {count} tasks. "
            f"Use --tasks {len(classes) // 2} or fewer."
        )
    return [labels[start:end] for start, end in pairwise(-(-len(labels) * n // count) for n in range(count + 1))]


def mean_over_tasks(predicted: Tensor, truth: Tensor, tasks: Tasks) -> float:
    """The mean of the tasks' accuracies, in percent. Labels count from 0 through the tasks' classes in order."""
    task = truth.new_tensor([number for number, labels in enumerate(tasks) for _ in labels])[truth]
    right = (predicted == truth).double()
    return 100 * statistics.fmean(right[task == number].mean().item() for number in range(len(tasks)))
