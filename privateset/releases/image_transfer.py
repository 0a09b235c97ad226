"""The transfer set of a release of images: its samples and random views of them, with the teacher's logits."""

import torch

from privateset.models.encoders.images import recorded_encoders
from privateset.models.views import random_views
from privateset.releases.teacher import Teacher
from privateset.releases.transfer_set import TransferRequest, TransferSet
from privateset.releases.transfer_size import VIEWS_AT_ONCE, default_images, max_images
from privateset.system.bar import bar
from privateset.system.errors import InputError
from privateset.system.memory import needing_memory

BYTES_PER_VALUE = 4
LABELLED_AT_ONCE = 160  # A multiple of the encoders' usual micro-batches, which are filled up with blanks.


def _image_count(teacher: Teacher, wanted: int | None) -> int:
    samples = teacher.coreset.x
    if wanted is None:
        return default_images(samples, recorded_encoders(teacher.recipe)[0]["side"])
    if not len(samples) <= wanted <= max_images(samples):
        raise InputError(
            f"--samples must be from {len(samples):,}, since a transfer set holds the release's own samples, to "
            f"{max_images(samples):,} for images of this size, not {wanted:,}."
        )
    return wanted


def image_transfer_set(teacher: Teacher, request: TransferRequest) -> TransferSet:
    """The samples come first. The views take the samples in turn, so that each has as many."""
    samples = teacher.coreset.x
    count = _image_count(teacher, request.samples)
    generator = torch.Generator().manual_seed(request.seed % 2**64)
    with needing_memory("This transfer set", "Use fewer --samples.", BYTES_PER_VALUE * count * samples[0].numel()):
        x = samples.new_empty(count, *samples.shape[1:])

    x[: len(samples)] = samples.clamp(0, 1)
    for start in range(len(samples), count, VIEWS_AT_ONCE):
        rows = torch.arange(start, min(start + VIEWS_AT_ONCE, count))
        x[rows] = random_views(samples, rows % len(samples), generator)

    logits = []
    with bar("Labelling", count, request.progress) as progress:
        for images in x.split(LABELLED_AT_ONCE):
            logits.append(teacher.logits(images))
            progress.update(len(images))
    return TransferSet(torch.cat(logits), x=x, settings={"views": count - len(samples)})
