"""What a table that lies beside a folder's files says of them: other labels, or their people."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from privateset.datasets.checks.people import MIN_GROUPS, sign_in_columns
from privateset.datasets.detect import suggestions
from privateset.datasets.detect.previews import is_table, previews_of
from privateset.datasets.files import listing
from privateset.datasets.findings import Findings
from privateset.datasets.images.locating import Locator
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError
from privateset.system.labelling import folded

_MAX_TABLES = 10


def _sampled_tables(folders: Collection[Path], encoding: str | None) -> Iterator[tuple[Path, list[list[str]]]]:
    """The first few tables in these folders that can be read, with their first rows."""
    tables = [folder / name for folder in sorted(folders) for name in listing(folder).files if is_table(folder / name)]
    for table in tables[:_MAX_TABLES]:
        try:
            yield table, suggestions.sample_rows(previews_of(table, ReadOptions(encoding=encoding), Findings()))
        except InputError:
            continue


def ask_about_table_of_people(folders: Collection[Path], options: ReadOptions, findings: Findings) -> None:
    """A table that names people may say whose the files beside it are."""
    for table, rows in _sampled_tables(folders, options.encoding):
        columns = {column[0].strip(): column[1:] for column in zip(*rows, strict=True)}
        if len(columns) < 2 or len(rows) <= MIN_GROUPS or table.suffix.lower() == ".txt":
            continue
        sign = sign_in_columns(columns, "column")
        if sign and sign.certain:
            findings.ask(
                f"{table} lies beside the files, and its column {sign.name} seems to name their people. Give that "
                f"table as the data, with {sign.flag}, or add --unit record if single records are meant."
            )
            return


def _follows(folders: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a column says no more and no less than the folder does, as a class's name or number would."""
    usual: dict[str, str] = {}
    agreeing = 0
    for (folder, cell), count in Counter(zip(folders, map(folded, cells), strict=True)).most_common():
        if folder not in usual:
            usual[folder] = cell
            agreeing += count
    return len(set(usual.values())) == len(usual) and agreeing >= 0.95 * len(folders)


def _labels_otherwise(rows: Sequence[list[str]], place: int, locator: Locator, root: Path, names: set[str]) -> bool:
    """Whether the column at `place` names files under `root`, and no column of their rows follows their folders."""
    inside = Locator(root)
    listed_rows = []
    folders = []
    for row in rows:
        files = locator.candidates(row[place])
        name = inside.relative(files[0]) if files else ""
        if name in names:
            listed_rows.append(row)
            folders.append(name.partition("/")[0] if "/" in name else "")
    if not listed_rows:
        return False
    has_classes = all(folders) and len({name.partition("/")[0] for name in names}) > 1
    return not (has_classes and any(_follows(folders, column) for column in zip(*listed_rows, strict=True)))


def refuse_table_of_labels(folders: Collection[Path], root: Path, names: Sequence[str], options: ReadOptions) -> None:
    """Refuse the folders under `root` as classes, if a table labels their images otherwise."""
    for table, rows in _sampled_tables(folders, options.encoding):
        locator = Locator(table.parent)
        flags = suggestions.for_table(rows, locator, has_header=True)
        if not rows or not ("--label" in flags or "label" in map(folded, rows[0])):
            continue
        for place, cells in enumerate(zip(*rows[1:], strict=True)):
            if suggestions.are_files(cells, locator) and _labels_otherwise(rows[1:], place, locator, root, set(names)):
                raise InputError(
                    f"The folders of {root} do not seem to be classes, as a table lists their images. Give that as the "
                    f"data: {shlex.quote(str(table))} {flags}. If they are classes, declare them with --classes."
                )
