"""Which of a table's columns make its records, and whether those are texts or images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from privateset.datasets.convert.image_files import EXTENSIONS
from privateset.datasets.detect import suggestions
from privateset.datasets.detect.annotations import refuse_annotated_columns, refuse_annotations_as_labels
from privateset.datasets.detect.headers import Header, find_header, table_file
from privateset.datasets.detect.previews import Preview, previews_of
from privateset.datasets.detect.splits import is_split
from privateset.datasets.detect.table_files import other_splits_beside, tables_at
from privateset.datasets.findings import Findings
from privateset.datasets.images.locating import Locator
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import ColumnRoles, ImageTable, ReadSpec, TextTable
from privateset.system.errors import InputError
from privateset.system.labelling import folded

IMAGE_COLUMNS = ("path", "file_name", "filename", "image")
# These units need no column of a table of images, though a column of that name comes first.
_UNITS_OF_FILES = ("folder", "patientid")

# For each shard of a table, the ways to read it.
Shards = Sequence[Sequence[Preview]]


@dataclass(frozen=True)
class _Wanted:
    """One set of columns that would make a table readable, as the user or the default names them."""

    text: Sequence[str] = ()
    image: str | None = None
    labels: Sequence[str] = ()
    unit: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.text, self.image, *self.labels, self.unit) if name]

    @property
    def roles(self) -> ColumnRoles:
        return ColumnRoles(
            text=tuple(map(folded, self.text)),
            image=self.image and folded(self.image),
            labels=tuple(map(folded, self.labels)),
            unit=self.unit and folded(self.unit),
        )


def _label_columns(options: ReadOptions) -> Sequence[str]:
    if options.label_pattern or options.no_labels:
        return ()
    return options.multi_hot_columns or options.label_column or ("label",)


def _of_texts(options: ReadOptions) -> _Wanted:
    return _Wanted(text=options.text_column or ("text",), labels=_label_columns(options), unit=options.unit)


def _of_images(column: str, options: ReadOptions) -> _Wanted:
    needs_column = not options.unit_pattern and folded(options.unit or "") not in _UNITS_OF_FILES
    return _Wanted(image=column, labels=_label_columns(options), unit=options.unit if needs_column else None)


def _choices(previews: Sequence[Preview], options: ReadOptions) -> list[_Wanted]:
    """What the table could be, in order of preference: images, labelled texts, texts alone."""
    if options.image_column:
        return [_of_images(options.image_column, options)]
    choices = []
    if not options.wants_text:
        typed = [column for preview in previews for column in preview.image_columns]
        choices += [_of_images(column, options) for column in (*typed, *IMAGE_COLUMNS)]
    if choices and (options.unit_pattern or options.label_pattern):
        return choices
    choices.append(_of_texts(options))
    if not (options.label_column or options.label_separator) and options.classes is None:
        choices.append(replace(_of_texts(options), labels=()))
    return choices


def _lacking_columns(previews: Sequence[Preview], needs: str, options: ReadOptions) -> InputError:
    path = previews[0].path
    rows = suggestions.sample_rows(previews)
    refuse_annotated_columns(path, rows[0] if rows else (), options)
    flags = suggestions.for_table(rows, Locator(options.images or path.parent), previews[0].starts_with_header)
    present = ", ".join(rows[0])[:400] if rows else "none"
    hint = f"Try {flags}. " if flags else ""
    return InputError(
        f"{path} needs the columns {needs}, and has {present}. {hint}Name yours with --text-column or --image-column, "
        "--label-column or --labels, and --unit. If the table has no header, name all its columns with --columns a,b."
    )


def _headers(shards: Shards, choices: Sequence[_Wanted], needs: str, options: ReadOptions) -> list[Header]:
    """Each shard's header. The first shard chooses, and the others must have the same columns."""
    wanted = [choice.names for choice in choices]
    headers = []
    for previews in shards:
        header = find_header(previews, wanted)
        if header is None:
            raise _lacking_columns(previews, needs, options)
        headers.append(header)
        wanted = [wanted[header.choice]]
    return headers


def _is_of_images(header: Header, image: str, options: ReadOptions) -> bool:
    """For a table that has a column of texts too. Either may describe the other, so all its rows must agree."""
    if image == "path":
        return header.has(image)
    if image in header.preview.image_columns or options.wants_images:
        return True
    locator = Locator(header.preview.path.parent)
    exist = {cell.lower().endswith(EXTENSIONS) and bool(locator.plain(cell)) for cell in header.cells(image)}
    if len(exist) > 1:
        raise InputError(
            f"{header.preview.path} has texts, and only some of its rows name an image that exists. Choose with "
            f"--text-column text or --image-column {image}."
        )
    return exist == {True}


def _refuse_rival_image_keys(header: Header, image: str, choices: Sequence[_Wanted]) -> None:
    """One JSON record must not choose the column of images, by having a key that comes before the others' key."""
    rivals = [choice.image for choice in choices if choice.roles.image != image and choice.roles.image in header.keys]
    if rivals and image in header.preview.patchy:
        raise InputError(
            f"Only some records of {header.preview.path} have the key {image!r}, and some have {rivals[0]!r}. Say "
            f"which names the images, as in --image-column {rivals[0]}."
        )


def _tell_of_unused_columns(header: Header, roles: ColumnRoles, findings: Findings) -> None:
    unused = [key for key in header.keys if key and key not in roles.used]
    if unused:
        findings.notice(f"These columns were not used: {', '.join(unused)[:300]}.")


def _image_table(headers: Sequence[Header], roles: ColumnRoles, options: ReadOptions, findings: Findings) -> ImageTable:
    unit = folded(options.unit or "")
    if unit in _UNITS_OF_FILES and all(header.has(unit) for header in headers):
        roles = replace(roles, unit=unit)
    _tell_of_unused_columns(headers[0], roles, findings)
    return ImageTable(
        files=tuple(table_file(header, roles, options, findings) for header in headers),
        roles=roles,
        image_folder=options.images or headers[0].preview.path.parent,
        unit_tag=options.unit if unit == "patientid" and roles.unit is None else None,
    )


def _refuse_unnamed_labels(header: Header, previews: Sequence[Preview]) -> None:
    """A table with further columns and none named `label` more likely has labels than not."""
    path = header.preview.path
    flags = suggestions.for_table(suggestions.sample_rows(previews), Locator(path.parent), has_header=True)
    hint = f", as in {flags}" if flags else ""
    raise InputError(
        f"{path} has no column named label, and has {', '.join(header.names)[:400]}. Name the labels with "
        f"--label-column{hint}, or pass --no-labels to generate text without any."
    )


def refuse_file_names(header: Header, column: str) -> None:
    path = header.preview.path
    cells = [cell.strip() for cell in islice(header.cells(folded(column)), 200)]
    if suggestions.are_files(cells, Locator(path.parent)):
        raise InputError(
            f"The column {column} of {path} holds the names of image files, such as {cells[0][:80]}, and not "
            f"texts. Read the images with {suggestions.flag('--image-column', column)}."
        )


def _text_table(headers: Sequence[Header], roles: ColumnRoles, options: ReadOptions, findings: Findings) -> TextTable:
    if len(set(roles.used)) < len(roles.used):
        raise InputError("The text, the labels and the unit need a column each. Name another with its flag.")
    first = headers[0]
    label_names = tuple(first.names[first.keys.index(key)] for key in roles.labels)
    if options.multi_hot_columns and label_names:
        label_names = ("label",)
    return TextTable(tuple(table_file(header, roles, options, findings) for header in headers), roles, label_names)


def detect_table(shards: Shards, options: ReadOptions, findings: Findings) -> TextTable | ImageTable:
    """A table with a column of images is of images, unless it is known to be text."""
    choices = _choices(shards[0], options)
    of_texts = _of_texts(options)
    needs = ", ".join(choices[0].names)
    if choices[0].image and not options.image_column:
        needs = f"{', '.join(of_texts.names)} (or for images {needs})"
    headers = _headers(shards, choices, needs, options)
    first = headers[0]
    chosen = choices[first.choice]
    image = chosen.roles.image
    if not is_split(first.preview.path):
        refuse_annotated_columns(first.preview.path, first.names, options)
    for column in chosen.roles.labels:
        refuse_annotations_as_labels(first.preview.path, list(islice(first.cells(column), 200)))
    if image is not None:
        could_be_texts = of_texts in choices and set(of_texts.roles.used) <= set(first.keys)
        if not could_be_texts or _is_of_images(first, image, options):
            _refuse_rival_image_keys(first, image, choices)
            return _image_table(headers, chosen.roles, options, findings)
        chosen = of_texts
        headers = _headers(shards, [chosen], needs, options)
    options.refuse("a table of texts", "label_pattern", "unit_pattern")
    if chosen != of_texts and sum(map(bool, first.names)) > len(chosen.names):
        _refuse_unnamed_labels(first, shards[0])
    refuse_file_names(first, chosen.text[0])
    _tell_of_unused_columns(first, chosen.roles, findings)
    return _text_table(headers, chosen.roles, options, findings)


def detect_table_files(
    path: Path, tables: Sequence[Path], options: ReadOptions, findings: Findings
) -> TextTable | ImageTable:
    """`path` is the one table, or the folder in which `tables` were found."""
    if tables[0] != path:
        more = f" and {len(tables) - 1:,} more shards" if len(tables) > 1 else ""
        findings.notice(f"Read {tables[0].relative_to(path)}{more}.")
    layout = detect_table([previews_of(table, options, findings) for table in tables], options, findings)
    if isinstance(layout, ImageTable) and tables[0] != path:
        return replace(layout, other_splits=other_splits_beside(tables[0], options))
    return layout


def detect_labels_table(path: Path, options: ReadOptions, findings: Findings, needed: bool) -> ReadSpec | None:
    """For a count, a table that may have no texts. Labels that are not `needed` only find its header.

    None means that the data must be read whole. Without a unit copies count once, so that holds for images.
    """
    if options.wants_images or options.unit_pattern or options.label_pattern or is_split(path):
        return None
    tables = tables_at(path, options)
    if tables is None:
        return None
    of_texts = _of_texts(options)
    choices = [replace(of_texts, text=())]
    if not needed:
        choices.append(replace(of_texts, labels=()))
    shards = [previews_of(table, options, findings) for table in tables]
    headers = _headers(shards, choices, ", ".join(choices[0].names), options)
    if headers[0].choice or (not options.unit and set(IMAGE_COLUMNS) & set(headers[0].keys)):
        return None
    text = tuple(key for key in of_texts.roles.text if all(key in header.keys for header in headers))
    table = _text_table(headers, replace(of_texts.roles, text=text, text_is_optional=True), options, findings)
    if not needed:
        table = replace(table, roles=replace(table.roles, labels=()), label_names=())
    return ReadSpec(table, options)
