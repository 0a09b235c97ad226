"""Labelling the receiver's own records with a release's model. It spends nothing, and its output is private."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np
import torch

from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data
from privateset.datasets.unlabelled.reading import Unlabelled, open_unlabelled
from privateset.datasets.unlabelled.source import Record
from privateset.evaluation.evaluate import options_for
from privateset.jobs.prediction_table import PredictionTable, Value, as_written
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.releases.coreset import Coreset
from privateset.releases.loading import load_model
from privateset.releases.model import Model
from privateset.releases.release import check_outside_releases
from privateset.system.bar import bar
from privateset.system.errors import InputError
from privateset.system.files import StrPath, check_writable, resolve, writing
from privateset.system.reading_flags import Columns, ReadingFlags
from privateset.system.spreadsheets import unused_name, write_rows
from privateset.system.workspaces import recover, staged_output

# An encoder takes texts of equal length together, so a batch of texts must be large to be fast.
_TEXTS_PER_BATCH = 1024
# A batch of images has about this many values, and a whole number of an encoder's micro-batches.
_VALUES_PER_BATCH = 2**21
_IMAGE_BATCH_MULTIPLE = 160


class PredictKeywords(TypedDict, total=False):
    """For type checkers: the reading flags that `predict` takes."""

    bands: str | int | Sequence[int] | None
    range: Sequence[float] | None
    window: Sequence[float] | None
    slices: int | None
    axis: int | None
    encoding: str | None
    text_column: Columns | None
    image_column: str | None
    images: StrPath | None
    columns: Columns | None
    skip_bad: bool


def predict(
    release: Coreset | Model | StrPath,
    data: Data,
    out: StrPath | None = None,
    *,
    overwrite: bool = False,
    arch: Arch | None = None,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Unpack[PredictKeywords],
) -> dict[str, Any]:
    """Label each record of `data` with the release's teacher, or with a published model.

    The keywords are the flags of `privateset predict`. The result is as private as the data.

    Returns:
        What `privateset predict --json` prints. Without `out` nothing is written, and it also has `rows`: a dict for
        each record, by column, from which `pandas.DataFrame` makes the table.

    Raises:
        InputError: Bad input. Nothing was written.
    """
    if unknown := options.keys() - PredictKeywords.__annotations__.keys():
        raise TypeError(f"predict() got an unexpected keyword argument {min(unknown)!r}")
    flags = ReadingFlags.of(options)
    if out is not None:
        _check_out(out, data, overwrite)
    classifier = load_model(release, arch=arch, model=model, encoder=encoder, device=device)
    reading = _reading_for(classifier, flags)
    typed_reading = replace(reading, text_column=flags.text_column)

    with open_unlabelled(data, typed_reading, classifier.image_shape, reading.text_column) as records:
        if not flags.skip_bad:
            records.check(progress)
        labeller = _Labeller(classifier, records, reading.slices or 1, progress)
        if out is None:
            rows = _as_dicts(labeller.columns, labeller.rows())
            return {"out": None, **labeller.summary(), "rows": rows}
        _write(out, chain([labeller.columns], labeller.rows()), overwrite)
    return {"out": str(out), **labeller.summary()}


def _refuse_existing(out: StrPath, overwrite: bool) -> None:
    if resolve(out).exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")


def _check_out(out: StrPath, data: Data, overwrite: bool) -> None:
    """Refuse a file that could not be written, or whose writing would lose something."""
    path = resolve(out)
    with writing(path):
        if Path(out).suffix.lower() != ".csv" or (path.exists() and not path.is_file()):
            raise InputError(f"--out {out} must be a file whose name ends in .csv. Choose another.")
        if isinstance(data, str | os.PathLike) and path == resolve(data):
            raise InputError(f"--out {out} is the data itself. Choose another.")
        check_outside_releases(path, "--out")
        recover(path)
        _refuse_existing(out, overwrite)
        check_writable(path)


def _reading_for(classifier: Model, flags: ReadingFlags) -> ReadOptions:
    """Records are read as the release's own were, except where the flags differ. Of splits, the test one is read."""
    reading = options_for(classifier, flags)
    if not classifier.image_shape:
        reading.refuse_image_flags()
    if reading.bands and not flags.bands:
        holder_log.warning("Images are read with the release's --bands %s.", ",".join(map(str, reading.bands)))
    return replace(reading, test=True)


class _Labeller:
    """Turns records into the table's rows, one batch at a time.

    Attributes:
        columns: The names of the data's own columns, and then of the predictions.
    """

    def __init__(self, classifier: Model, records: Unlabelled, slices: int, progress: bool) -> None:
        self._slices = slices
        self._classifier = classifier
        self._records = records
        self._progress = progress
        self._table = PredictionTable(classifier, records.columns)
        self._count = 0
        self._skipped: list[str] = []
        self.columns = [*records.columns, *self._table.columns]
        if self._table.label_column != "label":
            holder_log.warning(f"The data's own column label is kept, so the model's is {self._table.label_column}.")

    @property
    def _batch_size(self) -> int:
        shape = self._classifier.image_shape
        if not shape:
            return _TEXTS_PER_BATCH
        images = _IMAGE_BATCH_MULTIPLE * max(1, _VALUES_PER_BATCH // (_IMAGE_BATCH_MULTIPLE * math.prod(shape)))
        return max(1, images // self._slices)

    def _predictions(self, batch: Sequence[Record]) -> list[list[Value]]:
        """The predictions of those records that could be read."""
        texts = [record.content for record in batch if isinstance(record.content, str)]
        images = [record.content for record in batch if isinstance(record.content, np.ndarray)]
        if not (texts or images):
            return []
        if texts:
            return self._table.rows(self._classifier.logits(texts))
        # A volume is (slices, C, H, W), and gets the mean of its slices' logits.
        volumes = [image.reshape(-1, *image.shape[-3:]) for image in images]
        logits = self._classifier.logits(np.concatenate(volumes)).split([len(volume) for volume in volumes])
        return self._table.rows(torch.stack([of_volume.mean(0) for of_volume in logits]))

    def _rows_of(self, batch: Sequence[Record]) -> Iterator[list[Value]]:
        predictions = iter(self._predictions(batch))
        for record in batch:
            if record.content is None:
                self._skipped.append(record.place)
                yield [*record.cells, *(None for _ in self._table.columns)]
            else:
                yield [*record.cells, *next(predictions)]

    def rows(self) -> Iterator[list[Value]]:
        total = self._records.count
        records = iter(self._records)
        with bar("Labelling", total or 0, self._progress and total is not None) as shown:
            while batch := list(islice(records, self._batch_size)):
                yield from self._rows_of(batch)
                self._count += len(batch)
                shown.update(len(batch))

    def summary(self) -> dict[str, Any]:
        """What was labelled, once all the rows have been made."""
        return {
            "records": self._count,
            "classes": self._classifier.classes,
            "columns": self.columns,
            "label_column": self._table.label_column,
            "counts": self._table.counts,
            "skipped": self._skipped,
            "private": False,
        }


def _as_dicts(columns: Sequence[str], rows: Iterable[Sequence[Value]]) -> list[dict[str, Value]]:
    """If two of the data's own columns have one name, the second gets a number, so that neither is lost."""
    keys: list[str] = []
    for name in columns:
        keys.append(unused_name(name, [*columns, *keys]) if name in keys else name)
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _write(out: StrPath, rows: Iterable[Sequence[Value]], overwrite: bool) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    path = resolve(out)
    with writing(path), staged_output(path) as draft:
        draft.touch(0o600)
        write_rows(draft, ([as_written(value) for value in row] for row in rows))
        _refuse_existing(out, overwrite)  # Another program may have made it meanwhile.
