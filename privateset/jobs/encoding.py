"""Encoding the records, which with a pretrained network may be the longest part of a run."""

import logging

from torch import Tensor

from privateset.methods.invented import invented_input
from privateset.privacy.records import Encoder, Records
from privateset.system.bar import bar
from privateset.system.feature_cache import caching_features
from privateset.system.labelling import Modality, Schema
from privateset.system.memory import needing_memory
from privateset.system.scratch import room_for

IMAGES_AT_ONCE = 160

_log = logging.getLogger("privateset")


def row_shape(records: Records, encoder: Encoder | None) -> tuple[int, ...]:
    """The shape of one record as queries will see it. An encoder shows that on an invented record."""
    rows = records.x if encoder is None else encoder(invented_input(records.schema))
    return tuple(rows.shape[1:])


def with_progress(encoder: Encoder, schema: Schema, show_progress: bool) -> Encoder:
    """An encoder of images that takes them some at a time, and whose rows go to a file if memory is short.

    Its bar counts in hundredths, since the number of records is private.
    """
    example_rows = encoder(invented_input(schema))

    def encode(images: Tensor) -> Tensor:
        rows = room_for(len(images), example_rows)
        with bar("Encoding", 100, show_progress) as progress:
            for start in range(0, len(images), IMAGES_AT_ONCE):
                part = slice(start, start + IMAGES_AT_ONCE)
                rows[part] = encoder(images[part])
                progress.update(100 * start // len(images) - progress.n)
            progress.update(100 - progress.n)
        return rows

    return encode


def encoded(records: Records, encoder: Encoder, show_progress: bool, rows_are_needed: bool) -> Records:
    """The records with the encoder's rows. A stopped run that has asked all its queries gets zeros instead."""
    if not rows_are_needed:
        example_rows = encoder(invented_input(records.schema))
        return records.encoded(lambda raw: example_rows.new_zeros(()).expand(len(raw), *example_rows.shape[1:]))
    if records.modality == Modality.TEXT:
        _log.info("Encoding the records.")
    else:
        encoder = with_progress(encoder, records.schema, show_progress)
    fix = "Use a machine with more memory or, for images, a smaller --size."
    with needing_memory("Holding the encoded records", fix), caching_features():
        return records.encoded(encoder)
