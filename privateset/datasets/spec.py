"""`ReadSpec`: all that was decided about how the data is read. The guarantee assumes that it is public."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from privateset.datasets.options import ReadOptions
from privateset.system.labelling import Modality

# In place of a delimiter: the columns are aligned with spaces.
ALIGNED = " "


@dataclass(frozen=True)
class Delimited:
    """CSV and its like.

    Attributes:
        quoted: Whether quotation marks may join several lines into one row, as in RFC 4180.
        escaped: Whether `split` or a release wrote it, with an apostrophe before any cell that could be a formula.
        skip_spaces: Whether spaces after a delimiter are no part of the next cell.
    """

    encoding: str
    delimiter: str
    quoted: bool = True
    escaped: bool = False
    skip_spaces: bool = True


@dataclass(frozen=True)
class Json:
    """One object on each line or, if it `is_list`, one list of objects."""

    encoding: str
    is_list: bool
    is_label_studio: bool = False


@dataclass(frozen=True)
class Sheet:
    """One sheet of an xlsx workbook."""

    name: str


@dataclass(frozen=True)
class ArrowFile:
    """Parquet, or else the Arrow stream that Hugging Face's `save_to_disk` writes."""

    is_parquet: bool


@dataclass(frozen=True, eq=False)
class InMemory:
    """A pandas DataFrame or a Hugging Face Dataset. Neither library is a requirement, so `table` has no type."""

    table: Any
    is_frame: bool


TableFormat = Delimited | Json | Sheet | ArrowFile | InMemory


@dataclass(frozen=True)
class TableFile:
    """One table, or one shard of it.

    Attributes:
        header: The columns' names. For JSON, these are the keys to read.
        first_row: The number of the first row below the header, as an editor shows it.
        other_columns: The names of the columns that are carried along, because they may name people or for `split`.
        survey_rows: The rows in which Qualtrics describes its columns.
    """

    path: Path
    format: TableFormat
    header: tuple[str, ...]
    first_row: int
    other_columns: tuple[str, ...] = ()
    survey_rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class ColumnRoles:
    """The folded names of the columns that make a record. A count may find no `text` column, or an empty cell there."""

    text: tuple[str, ...] = ()
    image: str | None = None
    labels: tuple[str, ...] = ()
    unit: str | None = None
    text_is_optional: bool = False

    @property
    def used(self) -> list[str]:
        return [name for name in (*self.text, self.image, *self.labels, self.unit) if name is not None]


@dataclass(frozen=True)
class TextTable:
    """`label_names` are the label columns as the release will name them."""

    files: tuple[TableFile, ...]
    roles: ColumnRoles
    label_names: tuple[str, ...]


@dataclass(frozen=True)
class ImageTable:
    """A table whose cells hold images, or name their files.

    Attributes:
        image_folder: Where the files are.
        other_splits: The folders beside the table whose files are not wanted.
        unit_tag: The DICOM keyword that holds the unit, if one does.
    """

    files: tuple[TableFile, ...]
    roles: ColumnRoles
    image_folder: Path
    other_splits: tuple[str, ...] = ()
    unit_tag: str | None = None


@dataclass(frozen=True)
class Folder:
    """Files whose paths give their labels.

    Attributes:
        files: Each record's path from `root`, with / between the names.
        split: The name of the split that `root` is, with a final /, or nothing.
        unit_tag: The DICOM keyword that holds the unit, if one does.
    """

    root: Path
    files: tuple[str, ...]
    modality: Modality
    split: str = ""
    unit_tag: str | None = None


@dataclass(frozen=True, eq=False)
class Npz:
    """The keys of an archive's arrays. `people` are its arrays (N) that may name people, which only a check reads."""

    path: Path
    images: str
    labels: str
    units: str | None
    people: Mapping[str, Any]


@dataclass(frozen=True)
class Idx:
    """A pair of files in MNIST's format."""

    images: Path
    labels: Path


@dataclass(frozen=True, eq=False)
class Arrays:
    """Images and labels, as anything that NumPy can make an array of."""

    images: Any
    labels: Any


@dataclass(frozen=True, eq=False)
class Items:
    """Pairs of an image or a text and its label, from lists or a torch Dataset. `count` is None for a stream."""

    items: Iterable[object]
    modality: Modality
    count: int | None
    labelled: bool = True


Layout = TextTable | ImageTable | Folder | Npz | Idx | Arrays | Items


@dataclass(frozen=True)
class ReadSpec:
    """Where the records are and how they are stored, with the options that convert each one."""

    layout: Layout
    options: ReadOptions

    def column_flags(self) -> dict[str, object]:
        """The flags that name a table's columns as they were found."""
        layout = self.layout
        if not isinstance(layout, TextTable | ImageTable):
            return {}
        flags: dict[str, object] = {"text_column": layout.roles.text, "image_column": layout.roles.image}
        if not self.options.labels:
            flags["label_column"] = layout.label_names if isinstance(layout, TextTable) else layout.roles.labels
        return {name: value for name, value in flags.items() if value}
