"""The options by which records are read: the user's flags, and what the command adds to them."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from privateset.system.errors import InputError
from privateset.system.grades import bin_names
from privateset.system.labelling import folded, in_order
from privateset.system.options import MAX_CLASS_NAME, MAX_CLASSES, flag_of
from privateset.system.people import PERSON, RECORD, VOLUME
from privateset.system.processes import Team
from privateset.system.reading_flags import Classes, ReadingFlags

# The flags that only a table or a file's path can answer.
FOR_FILES = ("image_column", "images", "columns", "label_pattern", "unit_pattern")
# A resumed run may change these flags. What follows from them, such as the range and the classes, is compared itself.
_NOT_IN_JOURNAL = ("images", "columns", "labels", "one_hot", "window", "classes", "no_labels")


@dataclass(frozen=True)
class ReadOptions(ReadingFlags):
    """Every reading flag, with what follows from the flags together and from the command's purpose.

    Attributes:
        unit: `folder`, or the name of a column, a DICOM tag or an array. It is None for single records.
        unit_ids: The ids that were given in Python, one for each record.
        by_record: Whether `--unit record` was given.
        range: From `--range` or from `--window`.
        classes: The declared classes, if there is at most one label column.
        values: The declared values of each label column, by its folded name, if there are several.
        multi_label: Whether a record may have any number of labels.
        test: Whether the test split is wanted, in place of the training split.
        scoring: Whether the records will score a release, which has these `classes`.
        expected_unit: In scoring, the release's unit. It groups the records if they have it.
        text_only: Whether images are refused.
        keep_cells: Whether a table's rows are kept whole, for `split`.
        vetted_classes: The folded classes that had enough units before the data was split.
        converted: Whether `split` wrote the images with `range`, `bands` and `axis` applied already.
        allows_flat: With `slices`, whether a flat image is read too, as a volume of one slice.
        team: The processes that share the records. Each keeps its own units.
    """

    unit: str | None = None
    unit_ids: Any = None  # A list, an array, a tensor or a pandas Series.
    by_record: bool = False
    classes: tuple[str, ...] | None = None
    values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    multi_label: bool = False
    test: bool = False
    scoring: bool = False
    expected_unit: str | None = None
    text_only: bool = False
    keep_cells: bool = False
    vetted_classes: frozenset[str] = frozenset()
    converted: bool = False
    allows_flat: bool = False
    team: Team = field(default_factory=Team)

    def __post_init__(self) -> None:
        """The flags were checked as `ReadingFlags`, and what follows from them is not checked again."""

    @classmethod
    def from_flags(cls, flags: ReadingFlags) -> "ReadOptions":
        options = cls(**flags.pick(*ReadingFlags.names()))
        options = _with_classes(_with_unit(options, flags), flags)
        if flags.window:
            centre, width = flags.window
            options = replace(options, range=(centre - width / 2, centre + width / 2), window=None)
        multi_label = bool(flags.label_separator or (flags.labels and not flags.one_hot))
        return replace(options, multi_label=multi_label)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """From a call's keywords. Those that are not reading flags are ignored."""
        return cls.from_flags(ReadingFlags.of(given))

    @property
    def multi_hot_columns(self) -> tuple[str, ...]:
        """The 0/1 columns. In scoring a multi-label release, they are by default its classes."""
        if self.labels:
            return self.labels
        if self.multi_label and not (self.label_separator or self.label_column or self.label_pattern):
            return self.classes or ()
        return ()

    @property
    def by_folder(self) -> bool:
        """Whether the unit is the folder that holds a record's file."""
        return folded(self.unit or "") == "folder"

    @property
    def wants_images(self) -> bool:
        return bool(self.image_column or self.images or any(self.preprocessing().values()))

    @property
    def wants_text(self) -> bool:
        return self.text_only or self.no_labels or bool(self.text_column)

    @property
    def wants_table(self) -> bool:
        return bool(self.image_column or self.images or self.columns or self.labels or self.label_column)

    @property
    def declares_classes(self) -> bool:
        return self.classes is not None or 0 < len(self.label_column) == len(self.values)

    def without_units(self) -> "ReadOptions":
        return replace(self, unit=None, unit_ids=None, unit_pattern=None)

    def with_volume_as_no_column(self) -> "ReadOptions":
        """Among volumes, the unit `volume` says what `record` does: that no people are meant."""
        if self.slices and self.unit == VOLUME:
            return replace(self, unit=None, by_record=True)
        return self

    def refuse(self, source: str, *names: str) -> None:
        """Refuse the first of these flags that was given, since it does not apply to `source`."""
        for name in names:
            if self.is_given(name):
                raise InputError(f"{flag_of(name)} does not apply to {source}. Leave it out.")

    def refuse_unit(self, source: str) -> None:
        if self.unit:
            flag = "--unit-pattern" if self.unit_pattern else f"--unit {self.unit}"
            raise InputError(
                f"{source} does not say whose each record is, so {flag} cannot apply. "
                "Use class/person/image folders, a CSV with a unit column, or an .npz file with an array of ids."
            )

    def refuse_text_flags(self, source: str) -> None:
        """Refuse what does not apply to images."""
        if self.wants_text:
            raise InputError(
                f"Text is needed here, and {source} is not a table of texts (CSV, TSV, JSON Lines, Parquet "
                "or xlsx) or a folder of them. Check the path. For images, leave out the flags for text."
            )
        if len(self.label_column) > 1:
            raise InputError("--label-column can be given only once for images. For 0/1 columns, use --labels a,b,c.")

    def refuse_image_flags(self) -> None:
        """Refuse what does not apply to text."""
        for name, value in self.preprocessing().items():
            if value:
                raise InputError(f"The data is text, and {flag_of(name)} converts images. Leave it out.")
        self.refuse("text", "image_column", "images")

    def preprocessing(self) -> dict[str, Any]:
        """How each image was converted, as `recipe.json` keeps it."""
        stored: dict[str, Any] = {
            "size": self.size and list(self.size),
            "channels": self.channels,
            "range": self.range and list(self.range),
        }
        if self.bands:
            stored["bands"] = list(self.bands)
        if self.slices:
            stored |= self.pick("slices", "axis")
        return stored

    @property
    def stored_text_column(self) -> str | list[str] | None:
        """`--text-column`, as a recipe and a journal keep it."""
        if len(self.text_column) > 1:
            return list(self.text_column)
        return self.text_column[0] if self.text_column else None

    def journal_settings(self) -> dict[str, Any]:
        """The reading flags that a resumed run must leave as they were, by their keywords."""
        names = [name for name in ReadingFlags.names() if name not in _NOT_IN_JOURNAL]
        return self.pick(*names) | {
            "text_column": self.stored_text_column,
            "label_column": ",".join(self.label_column) or None,
            "labels": "several" if self.multi_label else None,
            "unit": self.unit or RECORD,
        }


def name_fault(name: str) -> str | None:
    """Why this text cannot name a class, if it cannot."""
    if not name.strip():
        return "is empty"
    if len(name) > MAX_CLASS_NAME:
        return f"has more than {MAX_CLASS_NAME:,} characters"
    if "\0" in name:
        return "is not valid Unicode text: it holds a NUL character (code 0)"
    if any(unicodedata.category(letter) == "Cs" for letter in name):
        return "is not valid Unicode text"
    return None


def _with_unit(options: ReadOptions, flags: ReadingFlags) -> ReadOptions:
    if flags.unit_pattern is not None:
        return replace(options, unit=PERSON)
    if flags.unit is None:
        return options
    if not isinstance(flags.unit, str):
        return replace(options, unit=PERSON, unit_ids=flags.unit)
    if folded(flags.unit) == RECORD:
        return replace(options, unit=None, by_record=True)
    return options


def _with_classes(options: ReadOptions, flags: ReadingFlags) -> ReadOptions:
    if flags.bins:
        return replace(options, classes=bin_names(flags.bins), ordered=True)
    arranged = tuple if flags.ordered else in_order
    if flags.classes is None:
        return replace(options, classes=arranged(_class_names(flags.labels)) if flags.labels else None)
    declared = _values_by_column(flags.classes, flags.label_column or ("label",))
    values = {column: arranged(names) for column, names in declared.items()}
    if len(flags.label_column) > 1 or not values:
        return replace(options, classes=None, values=values)
    [classes] = values.values()
    if flags.labels and set(map(folded, flags.labels)) != set(map(folded, classes)):
        raise InputError("--labels names the classes, and --classes names others. Leave out --classes.")
    return replace(options, classes=classes)


def _class_names(classes: str | Sequence[object]) -> tuple[str, ...]:
    listed = classes.split(",") if isinstance(classes, str) else classes
    names = [str(name).strip() for name in listed]
    for name in names:
        if fault := name_fault(name):
            raise InputError(f"A name in --classes {fault}. List the names between commas, as in --classes a,b,c.")
    if len(set(map(folded, names))) < len(names):
        raise InputError("--classes names a class twice (letter case does not count). List each class once.")
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"--classes must list 2 to {MAX_CLASSES:,} classes, not {len(names):,}.")
    return tuple(names)


def _names_its_column(item: str, column: str) -> bool:
    """Whether `item` is `COLUMN=a,b`. Classes may themselves be named as in `label=0,label=1`."""
    before, _, after = item.partition("=")
    return folded(before) == folded(column) and f"{before}=" not in after


def _values_by_column(classes: Classes, columns: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The declared values by folded column, from names, a mapping, or one `COLUMN=a,b` for each column."""
    given: list[tuple[str, str | Sequence[object]]]
    if isinstance(classes, Mapping):
        given = [(str(column), names) for column, names in classes.items()]
    else:
        items = [classes] if isinstance(classes, str) else [str(item) for item in classes]
        if len(columns) > 1 or (len(items) == 1 and _names_its_column(items[0], columns[0])):
            given = [(column, names) for column, _, names in (item.partition("=") for item in items)]
        else:
            given = [(columns[0], classes)]
    keys = [folded(column) for column, _ in given]
    if not set(keys) <= set(map(folded, columns)) or len(set(keys)) < len(keys):
        raise InputError(
            f"--classes must say whose values it lists, once for each of {', '.join(columns)}: "
            f"as in --classes {columns[0]}=a,b."
        )
    return {folded(column): _class_names(names) for column, names in given}
