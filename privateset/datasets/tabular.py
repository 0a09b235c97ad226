"""A table, or a folder that has one or its shards: of texts, of images, or of labels alone."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from privateset.datasets import manifest, suggestions, texts
from privateset.datasets.findings import Findings
from privateset.datasets.grids import Grid
from privateset.datasets.images import EXTENSIONS
from privateset.datasets.locating import Locator
from privateset.datasets.marks import labels_in
from privateset.datasets.options import ReadOptions
from privateset.datasets.paths import SPLITS, listing
from privateset.datasets.result import ReadRecords
from privateset.datasets.tables import Table, find_header, first_rows, grids_of, is_table
from privateset.datasets.units import Origin
from privateset.system.errors import InputError
from privateset.system.labelling import folded

IMAGE_COLUMNS = ("path", "file_name", "filename", "image")
_SHARD = re.compile(r"([a-z]+)(?:[-_]\d+(?:-of-(\d+))?(?:-[0-9a-f]+)?)?\.")


def _split_of(table: Path) -> str | None:
    match = _SHARD.match(table.name.lower())
    return SPLITS.get(match[1]) if match else None


def _has_labels(table: Path, options: ReadOptions) -> bool:
    """Hugging Face's metadata may hold only captions, beside class folders."""
    quiet = Findings.silent()
    return options.wants_table or bool(find_header(table, grids_of(table, quiet), [["file_name", "label"]], quiet))


def _tables_in(folder: Path, options: ReadOptions, split: str | None) -> list[Path] | None:
    """Those to read, or None if the records are the folder's files. `split` is None inside a split's own folder."""
    folders, files = listing(folder)
    # A text file is a table only by its name.
    tables = [folder / name for name in files if not name.lower().endswith(".txt") or _split_of(Path(name))]
    tables = [table for table in tables if is_table(table) and not table.name.startswith("dataset_info")]
    if metadata := [t for t in tables if t.name.lower().startswith("metadata.") and _has_labels(t, options)]:
        return metadata
    named, others = ([table for table in tables if split and _split_of(table) == wanted] for wanted in (split, None))
    others = others if split else tables
    alone = not folders and not any(name.lower().endswith(EXTENSIONS) for name in files)
    if named and (alone or options.wants_table or (len(folders) == 1 and not listing(folder / folders[0])[0])):
        return named
    if tables and (alone or options.wants_table) and len(others) == len(tables):
        # JSON files often lie beside a table, and only describe it.
        likely = [table for table in tables if table.suffix.lower() != ".json"] or tables
        if len(likely) == 1 or (alone and all(table.suffix.lower() == ".parquet" for table in likely)):
            return likely
    if tables and alone:
        return []
    for name in folders:
        own_split = split is not None and SPLITS.get(folded(name)) == split
        # Hugging Face keeps shards in data/, or in a folder named for their configuration.
        inside = own_split or (len(folders) == 1 and folded(name) not in SPLITS)
        if inside and (found := _tables_in(folder / name, options, None if own_split else split) or []):
            return found
    return [] if tables and options.wants_table and not options.wants_text else None


def _tables_at(path: Path, options: ReadOptions) -> list[Path] | None:
    if not path.is_dir():
        return [path] if is_table(path) else None
    return None if options.label_pattern and not options.wants_table else _tables_in(path, options, _wanted(options))


def _wanted(options: ReadOptions) -> str:
    return "test" if options.test else "train"


def suits(path: Path, options: ReadOptions) -> bool:
    return _tables_at(path, options) is not None


def _ways(path: Path, options: ReadOptions, findings: Findings) -> dict[Path, list[Grid]]:
    """Each way to read each table that is wanted."""
    found = _tables_at(path, options) or []
    stems = [table.name.partition(".")[0].lower() for table in found]
    if not found or len(set(stems)) < len(stems) or (len(found) > 1 and any(map(str.isalpha, stems))):
        there = [name for name in listing(path)[1] if is_table(path / name)]
        raise InputError(
            f"{path} has {len(found)} tables named {_wanted(options)}, and needs one. Give one table's path"
            + (f", such as {path / there[0]}." if there else ".")
        )
    counts = {int(match[2]) for table in found if (match := _SHARD.match(table.name.lower())) and match[2]}
    if counts and counts != {len(found)}:
        raise InputError(
            f"{found[0].parent} has {len(found)} shards named {_wanted(options)}, and their names say "
            f"{max(counts)}. Get the missing ones, or remove those of another version."
        )
    return {table: grids_of(table, findings, options.columns) for table in found}


def _headed(
    ways: Mapping[Path, Sequence[Grid]], layouts: list[list[str]], needs: str, options: ReadOptions, findings: Findings
) -> list[Table]:
    """The tables with their headers, all in the first one's layout."""
    tables: list[Table] = []
    for path, grids in ways.items():
        table = find_header(path, grids, [layouts[tables[0].layout]] if tables else layouts, findings)
        if table is None:
            raise _lacking(path, grids, needs, options)
        tables.append(table)
    return tables


def _lacking(path: Path, grids: Sequence[Grid], needs: str, options: ReadOptions) -> InputError:
    rows = first_rows(path, grids)
    flags = suggestions.for_table(rows, Locator(options.images or path.parent), grids[0].named if grids else True)
    return InputError(
        f"{path} needs the columns {needs}, and has {', '.join(rows[0])[:400] if rows else 'none'}. "
        + (f"Try {flags}. " if flags else "")
        + "Name yours with --text-column or --image-column, --label-column or --labels, and --unit. If the table has "
        "no header, name all its columns with --columns a,b."
    )


def _is_of_images(table: Table, image: str, typed: bool, options: ReadOptions) -> bool:
    """For a table that has a column of texts too. Either may describe the other, so all its rows must agree."""
    if image == "path":
        return table.has(image)
    if typed or options.wants_images:
        return True
    locate, rows = Locator(table.path.parent), table.silent().rows([image], [], options, [image])
    found = {bool(locate.plain(cells[image])) and cells[image].lower().endswith(EXTENSIONS) for _, cells, _ in rows}
    if len(found) > 1:
        raise InputError(
            f"{table.path} has texts, and only some of its rows name an image that exists. Choose with --text-column "
            f"text or --image-column {image}."
        )
    return found == {True}


def _refuse_rival_image_keys(table: Table, image: str, names: Sequence[str]) -> None:
    """One JSON record must not choose the column of images, by having a key that comes before the others' key."""
    rivals = [name for name in names if folded(name) != image and folded(name) in table.header]
    if rivals and table.is_patchy(image):
        raise InputError(
            f"Only some records of {table.path} have the key {image!r}, and some have {rivals[0]!r}. Say which names "
            f"the images, as in --image-column {rivals[0]}."
        )


def _refuse_file_names(table: Table, column: str, options: ReadOptions) -> None:
    rows = table.silent().rows([folded(column)], [], options)
    cells = [cell.strip() for row in islice(rows, 200) for cell in row.cells.values()]
    if suggestions.are_files(cells, Locator(table.path.parent)):
        raise InputError(
            f"The column {column} of {table.path} holds the names of image files, such as {cells[0][:80]}, and not "
            f"texts. Read the images with {suggestions.flag('--image-column', column)}."
        )


def read_tables(
    ways: Mapping[Path, Sequence[Grid]], options: ReadOptions, findings: Findings, other_splits: Sequence[str] = ()
) -> ReadRecords:
    """A table with a column of images is of images, unless it is known to be text."""
    path, grids = next(iter(ways.items()))
    typed = [name for grid in grids for name in grid.images]
    names = [options.image_column] if options.image_column else [*typed, *IMAGE_COLUMNS] * (not options.wants_text)
    of_text = texts.columns_of(options)
    unlabelled = not (options.label_column or options.label_separator) and options.classes is None
    text_layouts = [of_text, *[texts.columns_of(options, labelled=False)] * unlabelled] * (not options.image_column)
    layouts = [manifest.columns_of(options, name) for name in names]
    needs = ", ".join(of_text) + f" (or for images {', '.join(layouts[0])})" if layouts else ", ".join(of_text)
    needs = ", ".join(layouts[0]) if options.image_column else needs
    if options.unit_pattern or options.label_pattern:
        text_layouts = [] if names else text_layouts
    tables = _headed(ways, layouts + text_layouts, needs, options, findings)
    first, wanted = tables[0], (layouts + text_layouts)[tables[0].layout]
    if first.layout < len(layouts):
        image, both = folded(wanted[0]), text_layouts and set(map(folded, of_text)) <= set(first.header)
        if not both or _is_of_images(first, image, image in typed, options):
            _refuse_rival_image_keys(first, image, names)
            return manifest.read_manifest(tables, image, options, findings, other_splits)
        wanted = of_text
    options.refuse("a table of texts", "label_pattern", "unit_pattern")
    if wanted != of_text and sum(map(bool, first.names)) > len(wanted):
        flags = suggestions.for_table(first_rows(path, grids), Locator(path.parent), True)
        raise InputError(
            f"{path} has no column named label, and has {', '.join(first.names)[:400]}. Name the labels with "
            f"--label-column{f', as in {flags}' * bool(flags)}, or pass --no-labels to generate text without any."
        )
    _refuse_file_names(first, wanted[0], options)
    return texts.read_texts(tables, wanted, options, findings)


def read(path: Path, options: ReadOptions, findings: Findings) -> ReadRecords:
    ways, others = _ways(path, options, findings), list[str]()
    if (first := next(iter(ways))) != path:
        findings.notice(
            f"Read {first.relative_to(path)}" + f" and {len(ways) - 1:,} more shards" * (len(ways) > 1) + "."
        )
        splits = {name: SPLITS[folded(name)] for name in listing(first.parent)[0] if folded(name) in SPLITS}
        if not _split_of(first) and _wanted(options) in splits.values():
            others = [name for name, split in splits.items() if split != _wanted(options)]
    return read_tables(ways, options, findings, others)


def read_labels(path: Path, options: ReadOptions, needed: bool) -> ReadRecords | None:
    """For counting, a table that may have no texts. Labels that are not `needed` only find its header.

    Without a unit, copies count once, so a table of images gives None and must be read whole.
    """
    if options.wants_images or options.unit_pattern or options.label_pattern:
        return None
    text_columns = [folded(name) for name in options.text_column or ["text"]]
    wanted = texts.columns_of(options)[len(text_columns) :]
    findings = Findings(os.fspath(path), options.skip_bad, False, options.team)
    layouts = [wanted] if needed else [wanted, texts.columns_of(options, labelled=False)]
    tables = _headed(_ways(path, options, findings), layouts, ", ".join(wanted), options, findings)
    if tables[0].layout or (not options.unit and set(IMAGE_COLUMNS) & set(tables[0].header)):
        return None
    labels = [folded(name) for name in wanted]
    unit = labels.pop() if options.unit else None
    counted_labels = labels if needed else []
    collector = texts.TextCollector(
        options, findings, ["label"] if options.multi_hot_columns and needed else counted_labels
    )
    for table in tables:
        present = [name for name in text_columns if name in table.header]
        for_people = table.columns_for_people([*present, *labels], options)
        collector.units.watch_columns(for_people)
        used = [*present, *map(folded, wanted)]
        for number, cells, extras in table.rows(used, labels, options, present, for_people):
            with findings.record(place := f"row {number}"):
                # A row with no text is a copy of no other.
                text = texts.joined_text(cells, present) or f"{table.path.name} {place}"
                row_labels = labels_in(cells, counted_labels, options)
                collector.add(text, row_labels, unit and cells[unit], place, Origin(extras))
    return collector.finish()
