"""A table, or a folder of tables: of texts, of images' paths, or of labels alone."""

import os
from pathlib import Path

from privateset.datasets import benchmarks, idx, manifest, texts
from privateset.datasets.collector import Collector
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.tables import is_table, read_table
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.files import is_clutter
from privateset.system.labelling import folded


def suits(path: Path) -> bool:
    if not path.is_dir():
        return is_table(path)
    entries = [entry for entry in path.iterdir() if not is_clutter(entry.name)]
    return any(map(is_table, entries)) and not (
        any(map(Path.is_dir, entries)) or idx.suits(path) or benchmarks.suits(path)
    )


def _table_at(path: Path, test: bool) -> Path:
    """The table that the path is, or the one for this split in a folder of tables."""
    if not path.is_dir():
        return path
    split = "test" if test else "train"
    found = [table for table in path.iterdir() if is_table(table) and table.name.lower().partition(".")[0] == split]
    if len(found) != 1:
        raise InputError(f"{path} has {len(found)} tables named {split}, and no class folders. Give one table's path.")
    return found[0]


def read(path: Path, options: ReadOptions, findings: Findings) -> Records:
    """A table with a `path` column lists images, unless it is known to be text."""
    of_text, of_images = texts.columns_of(options), manifest.columns_of(options)
    text_only = options.wants_text
    unlabelled = not options.label_columns and options.classes is None
    layouts = [of_images] * (not text_only) + [of_text] + [texts.columns_of(options, labelled=False)] * unlabelled
    needs = ", ".join(of_text) + f" (or for images {', '.join(of_images)})" * (not text_only)
    table = read_table(_table_at(path, options.test), layouts, findings, needs)
    if layouts[table.layout] is of_images and ("text" not in table.header or table.has("path")):
        manifest.read_manifest(collector := Collector(options, findings), table)
        return collector.finish()
    if layouts[table.layout] != of_text and sum(map(bool, table.names)) > len(layouts[table.layout]):
        raise InputError(
            f"{path} has no column named label, and has {', '.join(table.names)[:500]}. Name the labels with "
            "--label-column, or pass --no-labels to generate text without any."
        )
    return texts.read_texts(table, layouts[table.layout], options, findings)


def read_labels(path: Path, options: ReadOptions, needed: bool) -> Records | None:
    """A table's label columns alone. If they are not `needed`, they only find its header."""
    _, *wanted = texts.columns_of(options)
    findings = Findings(os.fspath(path), options.skip_bad, 25, options.team)
    layouts = [wanted] if needed else [wanted, texts.columns_of(options, labelled=False)]
    table = read_table(_table_at(path, options.test), layouts, findings, ", ".join(wanted))
    if table.layout:
        return None
    used = [folded(name) for name in wanted]
    labels = used[: len(used) - bool(options.unit)] * needed
    collector = texts.TextCollector(options, findings, labels)
    for number, cells in table.rows(used, used[: len(wanted) - bool(options.unit)], options):
        collector.add("-", [cells[name] for name in labels], options.unit and cells[used[-1]], f"row {number}")
    return collector.finish()
