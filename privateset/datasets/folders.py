"""Folders of images or of text files: one subfolder a class, or labels and people that a pattern finds in the path."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from privateset.datasets import suggestions
from privateset.datasets.collector import Collector
from privateset.datasets.decoding import Entry, read_entries
from privateset.datasets.delimited import as_unicode
from privateset.datasets.dicom import is_dicom
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images import is_image
from privateset.datasets.limits import MAX_CELL
from privateset.datasets.options import ReadOptions
from privateset.datasets.paths import PART_FOLDER, Listed, choose_split, matched, walk
from privateset.datasets.result import ReadRecords
from privateset.datasets.texts import TextCollector
from privateset.datasets.units import Origin
from privateset.system.errors import InputError
from privateset.system.labelling import folded


def suits(path: Path, options: ReadOptions) -> bool:
    return path.is_dir()


def _is_text(name: str, options: ReadOptions) -> bool:
    """Beside the class folders there are only notes about them."""
    file = name.rpartition("/")[2].lower()
    placed = file != name.lower() or options.label_pattern or options.no_labels
    return bool(placed) and bool(re.fullmatch(r"(?!readme|licen[cs]e)([^.]+(\.\d+)?|.*\.txt)", file, re.S))


def _choose_kind(root: Path, names: Sequence[str], options: ReadOptions, findings: Findings) -> tuple[bool, list[str]]:
    """Whether the records are texts, and their files. If either kind could be meant, no single file chooses."""
    images, others = list[str](), list[str]()
    for name in names:
        (images if is_image(f"{root}/{name}") else others).append(name)
    stems = {name.rpartition(".")[0] for name in images} if others else set()
    texts = [name for name in others if _is_text(name, options) and name.rpartition(".")[0] not in stems]
    if 0 < len(images) <= len(texts) and not (options.wants_text or options.wants_images):
        raise InputError(
            f"{findings.source} has {len(texts):,} text files and {len(images):,} images, such as {images[0]}. For the "
            "texts add --text-column text, and for the images --channels 1 or --channels 3."
        )
    is_text = bool(texts) and not options.wants_images and (options.wants_text or not images)
    for name in sorted(set(names) - set(texts)) if is_text else others:
        kind, suffix = "texts" if is_text else "images", os.path.splitext(name)[1].lower()
        findings.notice(f"Skipped {{count}} files that are not {kind} ({suffix or 'no extension'}).")
    return is_text, texts if is_text else images


def _check_classes(path: Path, root: Path, names: Sequence[str]) -> None:
    """Refuse folders that only divide the files, where no flag says that they are classes."""
    classes = sorted({name.partition("/")[0] for name in names if "/" in name})
    if flags := suggestions.for_listing_table({path, root}, root, names):
        raise InputError(
            f"The folders of {root} do not seem to be classes, as a table lists their images. Give that as the data: "
            f"{flags}. If they are classes, declare them with --classes."
        )
    if classes and all(map(PART_FOLDER.fullmatch, classes)):
        raise InputError(
            f"The folders {', '.join(classes[:3])} look like parts of one dataset, and not classes. Give the table of "
            "its labels as the data, or use --label-pattern. If they are classes, declare them with --classes."
        )


def _ask_about_table_of_people(places: set[Path], findings: Findings) -> None:
    if beside := suggestions.table_of_people(places):
        table, sign = beside
        findings.ask(
            f"{table} lies beside the files, and its column {sign.name} seems to name their people. Give that table "
            f"as the data, with {sign.flag}, or add --unit record if single records are meant."
        )


def _entries(path: Path, root: Path, names: Sequence[str], options: ReadOptions, findings: Findings) -> Iterator[Entry]:
    by_folder, listed = folded(options.unit or "") == "folder", Listed(options, findings)
    split, loose = "" if root == path else f"{root.name}/", [name for name in names if "/" not in name]
    for_labels = suggestions.label_pattern(loose)
    for_people = suggestions.unit_pattern(names) if by_folder else ""
    for name in names:
        parts, place, unit = name.split("/"), split + name, None
        try:
            if options.label_pattern:
                label = matched(options.label_pattern, "--label-pattern", (name, place))
            elif len(parts) == 1 and not options.no_labels:
                raise BadRecordError(
                    "The file is in no class folder. Move it into one, list it in a table, or take the label from its "
                    f"name with {for_labels}."
                )
            else:
                label = "" if options.no_labels else parts[0]
            if options.unit_pattern:
                unit = matched(options.unit_pattern, "--unit-pattern", (name, place))
            elif by_folder and (len(parts) != 3 or options.label_pattern):
                raise BadRecordError(
                    "--unit folder needs the layout class/person/image; otherwise the folder may not be one person. "
                    f"Use {for_people} in its place.",
                    skippable=False,
                )
            elif by_folder:
                unit = parts[1]
            if listed.is_new(file := f"{root}/{name}", label, unit, place):
                yield Entry(file, label, unit, place, Origin(path=name))
        except BadRecordError as error:
            findings.bad_record(error, place)


def _read_texts(entries: Iterator[Entry], options: ReadOptions, findings: Findings) -> ReadRecords:
    if options.unit and not options.unit_pattern and folded(options.unit) != "folder":
        raise InputError(f"Text files have no column {options.unit}. Use --unit folder or --unit-pattern.")
    columns = [] if options.no_labels else list(options.label_column[:1] or ["label"])
    collector = TextCollector(options, findings, columns)
    for entry in entries:
        with findings.record(entry.place):
            try:
                with open(entry.image, "rb") as file:
                    text, legacy = as_unicode(file.read(4 * MAX_CELL + 4))
            except (OSError, UnicodeError) as error:
                raise BadRecordError(f"The file cannot be read as text ({type(error).__name__}). Replace it.") from None
            findings.notice("{count} files are not UTF-8, and were read as Windows-1252.", legacy)
            collector.add(text, [entry.label] * len(columns), entry.unit, entry.place, entry.origin)
    return collector.finish()


def read(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    options.refuse("a folder with no table of labels in it", "image_column", "images", "columns", "labels")
    root = choose_split(path, options, findings)
    is_text, names = _choose_kind(root, list(walk(root, findings)), options, findings)
    if not (is_text or options.classes or options.label_pattern):
        _check_classes(path, root, names)
    if not (options.unit or options.by_record or options.scoring or (names and is_dicom(f"{root}/{names[0]}"))):
        _ask_about_table_of_people({path, root}, findings)
    entries = _entries(path, root, names, options, findings)
    if is_text:
        return _read_texts(entries, options, findings)
    collector = Collector(options, findings)
    collector.expect(len(names))
    by_tag = options.unit and not options.unit_pattern and folded(options.unit) != "folder"
    read_entries(collector, entries, options.unit if by_tag else None)
    return collector.finish()
