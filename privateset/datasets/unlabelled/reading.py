"""The calls by which commands read records that need no labels. Any labels are ignored, and copies stay."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from privateset.datasets.detect.places import on_disk
from privateset.datasets.detect.splits import with_split_settings
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data
from privateset.datasets.unlabelled.files import path_source
from privateset.datasets.unlabelled.objects import object_source
from privateset.datasets.unlabelled.source import Record, Source, Wanted
from privateset.system.bar import bar
from privateset.system.memory import needing_memory
from privateset.system.scratch import Store


class _UnlabelledFindings(Findings):
    how_to_list_all = "With --skip-bad, `privateset predict --json` lists every bad record."


class Unlabelled:
    """Open data, whose records are converted as they are asked for.

    Attributes:
        columns: The names of each record's `cells`.
        count: The number of records, bad ones too. It is None for a stream.
    """

    def __init__(self, source: Source, findings: Findings) -> None:
        self.columns = source.columns
        self.count = source.count
        self._source = source
        self._findings = findings

    def check(self, progress: bool) -> None:
        """Go through the records and keep none, so that a bad one is refused before slow work begins on the others."""
        if self.count is None:
            return
        findings = copy.deepcopy(self._findings)
        with bar("Checking", self.count, progress) as shown:
            for _ in self._source.records(findings):
                shown.update()
        if findings.refused:
            findings.conclude()

    def __iter__(self) -> Iterator[Record]:
        """Each record in order. With `--skip-bad` a bad one has no content, and else an `InputError` lists them all."""
        findings = self._findings
        has_content = False
        for record in self._source.records(findings):
            has_content = has_content or record.content is not None
            if not findings.refused:
                yield record
        if not (has_content or findings.refused):
            findings.refuse("It holds no usable record. Check the path; docs/inputs.md lists what can be read.")
        findings.conclude()


def _for_model(options: ReadOptions, shape: Sequence[int]) -> ReadOptions:
    """Of these options, those that find and convert records. Images get the model's size and channels."""
    common = ReadOptions(**options.pick("encoding", "columns", "skip_bad", "test"), scoring=True, keep_cells=True)
    if not shape:
        return replace(common, text_column=options.text_column, text_only=True, no_labels=True)
    channels, height, width = shape
    of_images = options.pick("bands", "range", "slices", "axis", "converted", "image_column", "images")
    return replace(common, size=(height, width), channels=channels, allows_flat=True, **of_images)


@contextmanager
def open_unlabelled(
    data: Data, options: ReadOptions, shape: Sequence[int], usual_text_column: Sequence[str] = ()
) -> Iterator[Unlabelled]:
    """Yield the records of `data` for a model that takes images of `shape` (C, H, W), or texts if that is empty.

    Unless the options name a table's column of texts, it is the `usual_text_column`, or else `text`.
    """
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
    findings = _UnlabelledFindings(name, options.skip_bad)
    wanted = Wanted(_for_model(options, shape), tuple(shape), tuple(usual_text_column))
    with ExitStack() as stack:
        if isinstance(data, str | os.PathLike):
            path = stack.enter_context(on_disk(Path(data).expanduser(), options, name))
            options = with_split_settings(path, wanted.options, Findings())
            source = path_source(path, replace(wanted, options=_for_model(options, shape)), findings)
        else:
            source = object_source(data, wanted, findings)
        yield Unlabelled(source, findings)


def read_unlabelled(data: Data, options: ReadOptions, shape: Sequence[int]) -> Tensor | list[str]:
    """Every sound record: images as bytes (N, C, H, W) of `shape`, or texts if that is empty.

    The options may be those of other records, so a table that lacks their column of texts is read by `text`.
    """
    texts = []
    pixels = Store()
    with (
        needing_memory("Reading the unlabelled records", "Use a machine with more memory, or fewer records."),
        open_unlabelled(data, replace(options, text_column=()), shape, options.text_column) as records,
    ):
        for record in records:
            if isinstance(record.content, str):
                texts.append(record.content)
            elif record.content is not None:
                pixels.add(record.content.tobytes(), (records.count or 0) * record.content.nbytes)
    return pixels.finish().view(-1, *shape) if shape else texts
