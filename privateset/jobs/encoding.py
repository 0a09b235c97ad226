"""Encoding the records, which with a pretrained network may be the longest part of a run."""

import logging

from torch import Tensor

from privateset.methods.method import example
from privateset.privacy.records import Encoder, Records
from privateset.system.bar import bar
from privateset.system.labelling import Modality
from privateset.system.memory import needing_memory
from privateset.system.scratch import room_for

_IMAGES_AT_ONCE = 160


def in_parts(encoder: Encoder, like: Tensor, shown: bool) -> Encoder:
    """For images, with rows `like` those given. The bar counts in hundredths, as the number of records is private."""

    def encode(images: Tensor) -> Tensor:
        rows = room_for(len(images), like)
        with bar("Encoding", 100, shown) as progress:
            for start in range(0, len(images), _IMAGES_AT_ONCE):
                part = slice(start, start + _IMAGES_AT_ONCE)
                rows[part] = encoder(images[part])
                progress.update(100 * start // len(images) - progress.n)
            progress.update(100 - progress.n)
        return rows

    return encode


def encoded(held: Records, encoder: Encoder, shown: bool, needed: bool = True) -> Records:
    """The rows are not `needed` by a stopped run that has asked all its queries, and are then left as zeros."""
    given = example(held.schema)
    if (like := encoder(given)) is given:  # A network that trains from scratch takes the images as they are.
        return held
    if not needed:
        return held.encoded(lambda raw: like.new_zeros(()).expand(len(raw), *like.shape[1:]))
    if held.modality == Modality.TEXT:
        logging.getLogger("privateset").info("Encoding the records.")
    fix = "Use a machine with more memory or, for images, a smaller --size."
    with needing_memory("Holding the encoded records", fix):
        return held.encoded(encoder if held.modality == Modality.TEXT else in_parts(encoder, like, shown))
