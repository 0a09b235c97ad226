"""Which tables in a folder are the data: its only one, `metadata.csv`, one named for the split, or a set of shards."""

import re
from pathlib import Path

from privateset.datasets.checks.names import SPLITS
from privateset.datasets.convert.image_files import EXTENSIONS
from privateset.datasets.detect.headers import find_header
from privateset.datasets.detect.previews import is_table, may_be_table, previews_of
from privateset.datasets.files import listing
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError
from privateset.system.labelling import folded

# As in train.csv or train-00000-of-00002.parquet. The groups are the first word and the number of shards.
_SHARD = re.compile(r"([a-z]+)(?:[-_]\d+(?:-of-(\d+))?(?:-[0-9a-f]+)?)?\.")
# What Hugging Face keeps beside its tables.
_BOOKKEEPING = re.compile(r"dataset_info.*|dataset_dict\.json|state\.json|cache-.*\.arrow")


def wanted_split(options: ReadOptions) -> str:
    return "test" if options.test else "train"


def split_of(table_name: str) -> str | None:
    match = _SHARD.match(table_name.lower())
    return SPLITS.get(match[1]) if match else None


def _tables_listed(folder: Path, names: list[str]) -> list[Path]:
    """A text file is a table only if it is named for a split."""
    names = [name for name in names if split_of(name) or not name.lower().endswith(".txt")]
    return [folder / name for name in names if is_table(folder / name) and not _BOOKKEEPING.fullmatch(name)]


def _is_labelled_metadata(table: Path, options: ReadOptions) -> bool:
    """Hugging Face's metadata may hold only captions, beside class folders."""
    if not table.name.lower().startswith("metadata."):
        return False
    return options.wants_table or bool(find_header(previews_of(table, options, Findings()), [["file_name", "label"]]))


def _tables_here(folder: Path, options: ReadOptions, split: str | None) -> list[Path] | None:
    """The tables to read in this folder itself. The list is empty if it has only tables, and none can be chosen."""
    names = listing(folder)
    tables = _tables_listed(folder, names.files)
    metadata = [table for table in tables if _is_labelled_metadata(table, options)]
    if metadata or not tables:
        return metadata or None
    only_tables = not names.folders and not any(name.lower().endswith(EXTENSIONS) for name in names.files)
    named_for_split = [table for table in tables if split and split_of(table.name) == split]
    beside_one_flat_folder = len(names.folders) == 1 and not listing(folder / names.folders[0]).folders
    if named_for_split and (only_tables or options.wants_table or beside_one_flat_folder):
        return named_for_split
    names_a_split = split is not None and any(split_of(table.name) for table in tables)
    if (only_tables or options.wants_table) and not names_a_split:
        # JSON files often lie beside a table, and only describe it.
        likely = [table for table in tables if table.suffix.lower() != ".json"] or tables
        are_shards = only_tables and all(table.suffix.lower() in (".parquet", ".arrow") for table in likely)
        if len(likely) == 1 or are_shards:
            return likely
    return [] if only_tables else None


def _tables_in(folder: Path, options: ReadOptions, split: str | None) -> list[Path] | None:
    """The tables to read, or None if the records are the folder's files. `split` is None in a split's own folder."""
    tables = _tables_here(folder, options, split)
    if tables is not None:
        return tables
    names = listing(folder)
    for name in names.folders:
        if split is not None and SPLITS.get(folded(name)) == split:
            tables = _tables_in(folder / name, options, None)
        elif len(names.folders) == 1 and folded(name) not in SPLITS:
            # Hugging Face keeps shards in data/, or in a folder named for their configuration.
            tables = _tables_in(folder / name, options, split)
        if tables:
            return tables
    if options.wants_table and not options.wants_text and _tables_listed(folder, names.files):
        return []
    return None


def _check_shards(path: Path, tables: list[Path], split: str) -> None:
    stems = [table.name.partition(".")[0].lower() for table in tables]
    are_rivals = len(set(stems)) < len(stems) or (len(tables) > 1 and any(map(str.isalpha, stems)))
    if not tables or are_rivals:
        present = [name for name in listing(path).files if is_table(path / name)]
        example = f", such as {path / present[0]}" if present else ""
        raise InputError(
            f"{path} has {len(tables)} tables named {split}, and needs one. Give one table's path{example}."
        )
    matches = [_SHARD.match(table.name.lower()) for table in tables]
    counts = {int(match[2]) for match in matches if match and match[2]}
    if counts and counts != {len(tables)}:
        raise InputError(
            f"{tables[0].parent} has {len(tables)} shards named {split}, and their names say "
            f"{max(counts)}. Get the missing ones, or remove those of another version."
        )


def tables_at(path: Path, options: ReadOptions) -> list[Path] | None:
    """The table that `path` is, or the tables that it stands for. None means that the data is not a table."""
    if not path.is_dir():
        return [path] if may_be_table(path) else None
    if options.label_pattern and not options.wants_table:
        return None
    tables = _tables_in(path, options, wanted_split(options))
    if tables is not None:
        _check_shards(path, tables, wanted_split(options))
    return tables


def other_splits_beside(table: Path, options: ReadOptions) -> tuple[str, ...]:
    """If one table lists the files of several splits' folders, those that are not wanted."""
    splits = {name: SPLITS[folded(name)] for name in listing(table.parent).folders if folded(name) in SPLITS}
    if split_of(table.name) or wanted_split(options) not in splits.values():
        return ()
    return tuple(name for name, split in splits.items() if split != wanted_split(options))
