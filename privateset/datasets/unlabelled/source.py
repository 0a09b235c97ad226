"""What every kind of unlabelled data is turned into: its columns, and a way to go through its records."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from privateset.datasets.convert.pixels import Bytes
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.workers import Pending, decoded_in_order
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError


@dataclass(frozen=True)
class Wanted:
    """What a model takes.

    Attributes:
        options: They convert each record for the model, and name no label and no unit.
        shape: Its images' (C, H, W). It is empty for text.
        usual_text_column: Where its own records had their texts. Unless the options name a column, this is tried first.
    """

    options: ReadOptions
    shape: tuple[int, ...]
    usual_text_column: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    """One record.

    Attributes:
        place: What messages call it.
        cells: Its file's path, its number, or its table's own cells.
        content: Its text, its converted image (C, H, W) or its volume's slices. It is None if it cannot be read.
    """

    place: str
    cells: Sequence[str]
    content: str | Bytes | None


@dataclass(frozen=True)
class Source:
    """Unlabelled data whose layout is settled.

    Attributes:
        columns: The names of each record's `cells`.
        count: The number of records. It is None for a stream, which can be gone through only once.
        records: Gives every record in order, bad ones too, and notes their faults in the findings that it is given.
    """

    columns: Sequence[str]
    count: int | None
    records: Callable[[Findings], Iterator[Record]]


@dataclass(frozen=True)
class PendingRecord(Pending):
    cells: Sequence[str]


def converted(place: str, cells: Sequence[str], convert: Callable[[], str | Bytes], findings: Findings) -> Record:
    """The record whose content `convert` gives, or a bad one if that raises a `BadRecordError`."""
    with findings.record(place):
        return Record(place, cells, convert())
    return Record(place, cells, None)


def decoded(entries: Iterable[PendingRecord], options: ReadOptions, findings: Findings) -> Iterator[Record]:
    """The records of image files, which are decoded on all the cores."""
    for entry, image in decoded_in_order(iter(entries), options, findings):
        if isinstance(image, BadRecordError):
            findings.bad_record(image, entry.place)
            yield Record(entry.place, entry.cells, None)
        else:
            yield Record(entry.place, entry.cells, image.x)


def other_modality(source: str, options: ReadOptions) -> InputError:
    """The refusal of images for a model of text, or of texts for a model of images."""
    if options.text_only:
        return InputError(
            f"The release classifies text, and {source} holds images. Give a table of texts or a folder of .txt files, "
            "or use a release of images."
        )
    return InputError(
        f"The release classifies images, and {source} holds text. Give a folder of images, a table of their paths or "
        "an array, or use a release of text."
    )
