"""From a path and the flags to a `ReadSpec`."""

from pathlib import Path

from privateset.datasets.detect.annotations import refuse_tagged_words
from privateset.datasets.detect.arrays import BENCHMARKS, detect_benchmark, detect_idx, detect_npz
from privateset.datasets.detect.folders import detect_folder
from privateset.datasets.detect.splits import with_split_settings
from privateset.datasets.detect.table_files import tables_at
from privateset.datasets.detect.tables import detect_table_files
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import Folder, Items, Layout, ReadSpec, TextTable
from privateset.system.errors import InputError
from privateset.system.labelling import Modality

_READABLE = (
    "a table of text and label (CSV, TSV, JSON Lines, Parquet or xlsx), a folder with one subfolder for each class, "
    "a folder of IDX files, an .npz file, a table of images and labels, or a zip or tar archive of one of those"
)


def checked_spec(layout: Layout, options: ReadOptions, source: str) -> ReadSpec:
    """The spec, unless a flag is for the other modality."""
    if isinstance(layout, TextTable) or (isinstance(layout, Folder | Items) and layout.modality == Modality.TEXT):
        options.refuse_image_flags()
    else:
        options.refuse_text_flags(source)
    return ReadSpec(layout, options)


def _layout_of(path: Path, options: ReadOptions, findings: Findings) -> Layout | None:
    if path.suffix.lower() == ".npz" and path.is_file():
        return detect_npz(path, options)
    arrays = detect_idx(path, options, findings.source) or detect_benchmark(path, options, findings.source)
    if arrays is not None:
        return arrays
    refuse_tagged_words(path)
    tables = tables_at(path, options)
    if tables is not None:
        return detect_table_files(path, tables, options, findings)
    if path.is_dir():
        return detect_folder(path, options, findings)
    return None


def detect_path(path: Path, options: ReadOptions, findings: Findings) -> ReadSpec:
    """Look at the files, and say how they are read. Where that is unclear, refuse and name the flag."""
    source = findings.source
    options = with_split_settings(path, options, findings).with_volume_as_no_column()
    layout = _layout_of(path, options, findings) if source else None  # An empty path is not the current folder.
    if layout is not None:
        return checked_spec(layout, options, source)
    if source and path.exists():
        raise InputError(f"Cannot read {source}. Give {_READABLE}.")
    raise InputError(f"{source!r} does not exist. Give {_READABLE}; or one of {', '.join(BENCHMARKS)}.")
