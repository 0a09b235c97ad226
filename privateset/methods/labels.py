"""The labels of the samples that a method makes. They are always in the order of the classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from privateset.system.errors import InputError

MAX_DISTILLED_SAMPLES = 10_000  # Distilled samples are all optimised at once, so they must fit in memory together.


def balanced_labels(classes: int, spc: int) -> Tensor:
    """`spc` labels of each class, or a refusal if those are too many to distil."""
    if spc * classes > MAX_DISTILLED_SAMPLES:
        raise InputError(
            f"--spc {spc} makes {spc * classes:,} samples, and the limit is {MAX_DISTILLED_SAMPLES:,}. "
            f"Use --spc {MAX_DISTILLED_SAMPLES // classes} or less."
        )
    return torch.arange(classes).repeat_interleave(spc)


def proportional_labels(samples: int, class_sizes: Sequence[float]) -> Tensor:
    """`samples` labels: one of each class, and the rest in proportion to the noisy `class_sizes`."""
    spare_samples = samples - len(class_sizes)
    # The boundaries between classes are rounded, and not the counts, so that the counts add up exactly.
    boundaries = torch.tensor([0, *class_sizes], dtype=torch.float64).cumsum(0)
    boundaries = (boundaries / boundaries[-1] * spare_samples).round().long()
    return torch.repeat_interleave(1 + boundaries.diff())
