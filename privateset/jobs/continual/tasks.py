"""Splitting the classes into tasks, joining the tasks' samples, and scoring a learner on the tasks that it has seen."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from privateset.methods.method import MethodOutput
from privateset.system.errors import InputError, check_whole
from privateset.system.labelling import folded

# The labels of each task's classes, in the order in which they are learnt.
Tasks = list[list[int]]
Order = str | Sequence[object] | None

# The order of Chen, Kerkouche and Fritz (2022), for classes that are named by the ten digits.
DIGIT_ORDER = ("5", "6", "1", "2", "0", "8", "9", "3", "4", "7")


def _order_refusal(name: str, fault: str) -> InputError:
    return InputError(f"--order names {name!r} {fault}. List every class once, between commas.")


def _ordered_labels(classes: Sequence[str], order: Order) -> list[int]:
    if order is None:
        order = DIGIT_ORDER if sorted(classes) == sorted(DIGIT_ORDER) else classes
    elif isinstance(order, str):
        order = order.split(",")
    names = [folded(str(name)) for name in order]
    label_of_name = {folded(name): label for label, name in enumerate(classes)}
    for name in names:
        if name not in label_of_name:
            raise _order_refusal(name, "which is not a class")
    for name in label_of_name:
        if names.count(name) > 1:
            raise _order_refusal(name, "twice")
    for name in label_of_name:
        if name not in names:
            raise _order_refusal(name, "nowhere")
    return [label_of_name[name] for name in names]


def split(classes: Sequence[str], count: int, order: Order) -> Tasks:
    """`count` tasks, as even as can be. A task has two classes or more, since a step learns what tells them apart."""
    labels = _ordered_labels(classes, order)
    count = check_whole("--tasks", count)
    if 2 * count > len(classes):
        raise InputError(
            f"A task needs two classes or more, so {len(classes)} classes cannot make {count} tasks. "
            f"Use --tasks {len(classes) // 2} or fewer."
        )
    boundaries = [math.ceil(len(labels) * task / count) for task in range(count + 1)]
    return [labels[start:end] for start, end in pairwise(boundaries)]


def joined_samples(outputs: Sequence[MethodOutput], tasks: Tasks) -> tuple[Tensor, Tensor]:
    """All the tasks' images and their labels, in the order of the classes. A task's own labels count from 0."""
    images = []
    labels = []
    for output, task in zip(outputs, tasks, strict=True):
        assert output.x is not None
        images.append(output.x)
        labels.append(torch.tensor(task)[output.y])
    y, order = torch.cat(labels).sort(stable=True)
    return torch.cat(images)[order], y


def mean_over_tasks(predicted: Tensor, truth: Tensor, tasks: Tasks) -> float:
    """The mean of the tasks' accuracies, in percent. Labels count from 0 through the tasks' classes in order."""
    task_of_label = truth.new_tensor([number for number, labels in enumerate(tasks) for _ in labels])
    task_of_record = task_of_label[truth]
    is_right = (predicted == truth).double()
    return 100 * statistics.fmean(is_right[task_of_record == number].mean().item() for number in range(len(tasks)))
