"""Unlabelled data at a path: a folder of images or of text files, one such file, a table or a file of arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from privateset.datasets.checks.names import SPLITS
from privateset.datasets.convert.image_files import is_image
from privateset.datasets.convert.texts import checked_text, text_of_file
from privateset.datasets.detect.folders import records_among
from privateset.datasets.detect.previews import is_table, may_be_table, previews_of
from privateset.datasets.detect.splits import is_split
from privateset.datasets.detect.table_files import split_of, tables_at, wanted_split
from privateset.datasets.files import listing, status_of_regular, walk
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import ALIGNED, Delimited
from privateset.datasets.unlabelled.arrays import array_file_source
from privateset.datasets.unlabelled.source import (
    PendingRecord,
    Record,
    Source,
    Wanted,
    converted,
    decoded,
    other_modality,
)
from privateset.datasets.unlabelled.tables import has_header, table_source
from privateset.system.errors import InputError
from privateset.system.labelling import Modality, folded

_READABLE = (
    "a folder of images or of .txt files, one such file, a table (CSV, TSV, JSON Lines, Parquet or xlsx), an .npz or "
    ".npy file, or a zip or tar archive of one of those"
)


def _pending_image(root: Path, name: str) -> PendingRecord:
    file = f"{root}/{name}"
    try:
        status_of_regular(file)
    except BadRecordError as error:
        return PendingRecord(error, name, [name])
    return PendingRecord(file, name, [name])


def _text_of(root: Path, name: str, options: ReadOptions, findings: Findings) -> str:
    file = f"{root}/{name}"
    status_of_regular(file)
    return checked_text(text_of_file(file, name, options, findings))


def _files_source(root: Path, names: Sequence[str], options: ReadOptions) -> Source:
    """`names` are the records' paths from `root`."""

    def images(findings: Findings) -> Iterator[Record]:
        return decoded((_pending_image(root, name) for name in names), options, findings)

    def texts(findings: Findings) -> Iterator[Record]:
        for name in names:
            yield converted(name, [name], partial(_text_of, root, name, options, findings), findings)

    # How many volumes the files make is not known until they are read.
    return Source(["path"], None if options.slices else len(names), texts if options.text_only else images)


def _tables_source(path: Path, tables: Sequence[Path], wanted: Wanted, findings: Findings) -> Source:
    if tables[0] != path:
        findings.notice(f"Read {', '.join(table.name for table in tables)[:300]}.")
    return table_source([previews_of(table, wanted.options, findings) for table in tables], wanted, findings)


def _names_in_wanted_split(folder: Path, options: ReadOptions, findings: Findings) -> list[str]:
    """Every file's path, sorted. Of a folder that has several splits, only the wanted one is read."""
    splits = [name for name in listing(folder).folders if folded(name) in SPLITS]
    wanted = [name for name in splits if SPLITS[folded(name)] == wanted_split(options)]
    if len(splits) < 2 or len(wanted) != 1:
        return sorted(walk(folder, findings))
    findings.notice(f"Only {wanted[0]}/ was read. For another split, give its own folder.")
    return sorted(f"{wanted[0]}/{name}" for name in walk(folder / wanted[0], findings))


def _folder_source(folder: Path, wanted: Wanted, findings: Findings) -> Source:
    """The folder's files are the records if they outnumber its tables (unless a flag asks for one), or none fits."""
    options = wanted.options
    names = _names_in_wanted_split(folder, options, findings)
    about_files = Findings(findings.source)
    modality, records = records_among(folder, names, options, about_files)
    fits = bool(records) and (modality == Modality.TEXT) == options.text_only

    files = set(records) if fits else set()
    tables_here = [name for name in names if (name not in files or split_of(name)) and is_table(folder / name)]
    if len(files) <= len(tables_here) or (tables_here and options.image_column):
        tables = tables_at(folder, options)
        if tables is not None:
            return _tables_source(folder, tables, wanted, findings)
    if fits:
        findings.notices += about_files.notices
        return _files_source(folder, records, options)
    _, texts = records_among(folder, names, ReadOptions(no_labels=True), Findings())
    if records or texts:
        raise other_modality(findings.source, options)
    raise InputError(f"{findings.source} holds no records. Give {_READABLE}.")


def _text_file_source(path: Path, wanted: Wanted, findings: Findings) -> Source:
    """A .txt file is a table if it has a header, and otherwise one text."""
    options = wanted.options
    if len(options.columns) == 1:
        [preview] = previews_of(path, options, findings)
        if isinstance(preview.format, Delimited):  # Each line is one cell, whatever commas and quotes it has.
            preview = replace(preview, format=replace(preview.format, delimiter=ALIGNED))
        return table_source([[preview]], wanted, findings)
    if options.columns or has_header(previews_of(path, options, Findings()), wanted):
        return _tables_source(path, [path], wanted, findings)
    if not options.text_only:
        raise other_modality(findings.source, options)
    findings.notice(f"{path.name} was read as one text. If each of its lines is a text, add --columns text.")
    return _files_source(path.parent, [path.name], options)


def path_source(path: Path, wanted: Wanted, findings: Findings) -> Source:
    """Look at the files, and settle how they are read."""
    options = wanted.options
    if not findings.source:  # An empty path is not the current folder.
        raise InputError(f"The path is empty. Give {_READABLE}.")
    arrays = array_file_source(path, wanted, findings)
    if arrays is not None:
        return arrays
    if path.is_dir():
        if is_split(path):
            return _tables_source(path, [path / f"{wanted_split(options)}.csv"], wanted, findings)
        return _folder_source(path, wanted, findings)
    if not path.exists():
        raise InputError(f"{findings.source!r} does not exist. Give {_READABLE}.")
    if is_image(str(path)):
        if options.text_only:
            raise other_modality(findings.source, options)
        return _files_source(path.parent, [path.name], options)
    if path.suffix.lower() == ".txt" and path.is_file():
        return _text_file_source(path, wanted, findings)
    if may_be_table(path):
        return _tables_source(path, [path], wanted, findings)
    raise InputError(f"Cannot read {findings.source}. Give {_READABLE}.")
