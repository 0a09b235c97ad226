"""The ways in which a table's file could be read, each with its rows as text, in which to look for the header."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from privateset.datasets.checks.damage import naming_damage
from privateset.datasets.convert.cells import other_cell
from privateset.datasets.convert.json_objects import record_of
from privateset.datasets.detect.quoting import RowShape, spans_of
from privateset.datasets.detect.splits import SPLIT_NOTE
from privateset.datasets.encodings import decoded, encoding_of, is_legacy
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.limits import MAX_COLUMNS
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import ALIGNED, ArrowFile, Delimited, InMemory, Json, Sheet, TableFormat
from privateset.datasets.tables.arrow import arrow_rows, arrow_source, frame_rows, open_parquet
from privateset.datasets.tables.delimited import delimited_rows, lines_of
from privateset.datasets.tables.json_records import numbered_values, parsed
from privateset.datasets.tables.raw import check_unpacked, content_of, is_blank
from privateset.releases.release import is_release
from privateset.system.errors import InputError
from privateset.system.labelling import folded

# The header is looked for in so many rows.
TITLE_ROWS = 30
# What a preview shows for a cell that holds an image. It looks like a file's name, as both are suggested alike.
EMBEDDED_IMAGE = "embedded.png"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".arrow", ".xlsx", ".xlsm", *_JSON_SUFFIXES)
# A file with one of these endings is taken for a table only if it is named as the data.
_VAGUE_SUFFIXES = ("", ".data", ".dat", ".tab", ".lst", ".list", ".label")
_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[\r\n]', re.IGNORECASE)

NumberedRow = tuple[int, list[str]]


@dataclass(frozen=True)
class Preview:
    """One way to read a file.

    Attributes:
        rows: Gives the rows that are not blank, with their numbers.
        starts_with_header: Whether the first of those is the header, whatever it holds.
        patchy: The folded keys that only some JSON records have.
        image_columns: The folded columns whose type is an image.
        skipped_lines: How many lines at the top are no rows, as Excel's `sep=;` is not.
    """

    path: Path
    format: TableFormat
    rows: Callable[[], Iterator[NumberedRow]]
    starts_with_header: bool = False
    patchy: frozenset[str] = frozenset()
    image_columns: tuple[str, ...] = ()
    skipped_lines: int = 0

    def first_rows(self, count: int) -> list[NumberedRow]:
        with naming_damage(self.path):
            return list(islice(self.rows(), count))

    @property
    def is_aligned(self) -> bool:
        return isinstance(self.format, Delimited) and self.format.delimiter == ALIGNED


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return _suffix(path) in _SUFFIXES and path.is_file()


def may_be_table(path: Path) -> bool:
    return _suffix(path) in (*_SUFFIXES, *_VAGUE_SUFFIXES) and path.is_file()


def _shown(value: object) -> str:
    is_packed = isinstance(value, dict) and "bytes" in value
    is_content = isinstance(value, bytes) and b"\0" in value
    is_pixels = isinstance(value, Image.Image) or (isinstance(value, np.ndarray) and value.ndim > 1)
    return EMBEDDED_IMAGE if is_packed or is_content or is_pixels else other_cell(value)


def _as_text(rows: Iterable[tuple[int, Sequence[object]]]) -> Iterator[NumberedRow]:
    for number, values in rows:
        if not is_blank(values):
            yield number, [_shown(value) for value in values]


def _encoding(path: Path, content: bytes, options: ReadOptions, findings: Findings) -> str:
    if options.encoding:
        return options.encoding
    encoding = encoding_of(content, path.name)
    if is_legacy(encoding):
        _refuse_mixed_encodings(path, content)
        findings.notice(f"{path.name} is not UTF-8, and was read as {encoding}. --encoding overrules that.")
    return encoding


def _refuse_mixed_encodings(path: Path, content: bytes) -> None:
    """One row that is not UTF-8 must not garble the accents of those that are."""
    first_lines: dict[bool, int] = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.isascii():
            is_utf8 = line.decode(errors="ignore").encode() == line
            first_lines.setdefault(is_utf8, number)
    if len(first_lines) == 2:
        raise InputError(
            f"{path.name} mixes encodings: line {first_lines[True]} is UTF-8, and line {first_lines[False]} is not. "
            "Save the whole file as UTF-8, or name its encoding with --encoding."
        )


def _spanned_rows(lines: Sequence[str], delimiter: str, skipped: int) -> Iterator[NumberedRow]:
    for number, span in enumerate(spans_of(lines, delimiter), 1):
        if number > skipped and not is_blank(span.cells):
            yield number, span.cells


def _aligned_rows(lines: Sequence[str]) -> Iterator[NumberedRow]:
    for number, line in enumerate(lines, 1):
        widely_split = re.split(r"\s{2,}|\t", line.strip())
        if line.strip():
            yield number, widely_split if len(widely_split) > 1 else line.split()


def _divides_evenly(preview: Preview) -> bool:
    """Whether most of the first rows have one number of cells, which is more than one."""
    widths = [len(cells) for _, cells in preview.first_rows(TITLE_ROWS)]
    usual = statistics.mode(widths or [0])
    return usual > 1 and widths.count(usual) >= 0.8 * len(widths)


def _delimited_previews(path: Path, encoding: str) -> list[Preview]:
    lines = lines_of(path, encoding)
    declared = _SEP_LINE.match(lines[0]) if lines else None
    if declared:
        rows = partial(_spanned_rows, lines, declared[1], 1)
        return [Preview(path, Delimited(encoding, declared[1]), rows, skipped_lines=1)]
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS
    previews = [Preview(path, Delimited(encoding, mark), partial(_spanned_rows, lines, mark, 0)) for mark in delimiters]
    if not any(map(_divides_evenly, previews)):
        previews.append(Preview(path, Delimited(encoding, ALIGNED), partial(_aligned_rows, lines)))
    return previews


def _own_preview(path: Path) -> Preview:
    """A table that `split` or a release wrote. It follows RFC 4180, so no quotation mark in it is stray."""
    layout = Delimited("utf-8", ",", escaped=True)
    return Preview(path, layout, lambda: _as_text(enumerate(delimited_rows(path, layout, 0, None), 1)), True)


def is_coco(text: str) -> bool:
    whole = parsed(text) if '"annotations"' in text and text.lstrip().startswith("{") else None
    return isinstance(whole, dict) and all(isinstance(whole.get(key), list) for key in ("images", "annotations"))


def coco_refusal(path: Path) -> InputError:
    return InputError(
        f"{path} is in COCO's format, which has boxes and masks. Only labels of whole images are read, so give a table "
        "with a row for each image, and the columns path and label."
    )


def _is_json_list(text: str) -> bool:
    if not text.lstrip().startswith("["):
        return False
    if isinstance(parsed(text), list):
        return True
    if parsed(text.lstrip().splitlines()[0]) is None:  # One broken record must not turn a list into lines.
        raise ValueError("it starts as a JSON list, and is not a valid one")
    return False


def _is_task(value: object) -> bool:
    """Whether a JSON value is a task of Label Studio's."""
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("data"), dict) and isinstance(value.get("annotations"), list)


def _json_header(records: Sequence[dict[str, Any]]) -> tuple[list[str], frozenset[str]]:
    """Every key that occurs, and the folded ones that some records lack."""
    spellings: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for key, count in Counter(chain.from_iterable(records)).items():
        # Of several spellings, that of the first record must not win.
        spellings[folded(key)] = folded(key) if folded(key) in spellings else key
        counts[folded(key)] += count
    if len(spellings) > MAX_COLUMNS:
        raise ValueError(f"its records have more than the limit of {MAX_COLUMNS:,} different keys")
    return list(spellings.values()), frozenset(key for key, count in counts.items() if count < len(records))


def _json_preview(path: Path, content: bytes, encoding: str) -> Preview:
    text = decoded(content, encoding)
    if is_coco(text):
        raise coco_refusal(path)
    is_list = _is_json_list(text)
    values = [value for _, value in numbered_values(text, is_list) if isinstance(value, dict)]
    if not values:
        raise ValueError("it is neither one JSON object on each line nor one JSON list of objects")
    tasks = sum(map(_is_task, values))
    if 0 < tasks < len(values):
        raise InputError(f"Only some records of {path} are Label Studio's tasks. Keep one kind.")
    layout = Json(encoding, is_list, is_label_studio=tasks > 0)
    records = []
    for value in values:
        try:
            records.append(record_of(value, layout.is_label_studio))
        except BadRecordError:  # It is reported when the table is read.
            continue
    header, patchy = _json_header(records)

    def rows() -> Iterator[NumberedRow]:
        yield 0, header
        keys = [folded(key) for key in header]
        for number, record in enumerate(records, 1):
            by_key = {folded(key): value for key, value in record.items()}
            yield number, [_shown(by_key.get(key)) for key in keys]

    return Preview(path, layout, rows, starts_with_header=True, patchy=patchy)


def _sheet_previews(path: Path) -> list[Preview]:
    from privateset.datasets.tables.workbook import Workbook

    book = Workbook(path)

    def rows(name: str) -> Iterator[NumberedRow]:
        for number, values in book.rows(name, MAX_COLUMNS + 1):
            width = max(place for place, value in enumerate(values, 1) if value is not None)
            if width > MAX_COLUMNS:
                raise ValueError(f"the sheet {name} has more than the limit of {MAX_COLUMNS:,} columns")
            yield number, [_shown(value) for value in values[:width]]

    return [Preview(path, Sheet(name), partial(rows, name)) for name in book.sheet_names]


def _check_parquet_size(path: Path, schema: pa.Schema) -> None:
    """Parquet stores a repeated text once, so the texts are measured without being spelt out."""
    text_columns = [field.name for field in schema if "string" in str(field.type) and not field.type.num_fields]
    size = 0
    with open_parquet(path, text_columns) as file:
        if not any("binary" in str(field.type) for field in schema):
            groups = range(file.num_row_groups)
            check_unpacked(sum(file.metadata.row_group(group).total_byte_size for group in groups))
            check_unpacked(8 * file.metadata.num_rows)
        for batch in file.iter_batches(columns=text_columns, use_threads=False) if text_columns else ():
            for column in batch.columns:
                if pa.types.is_dictionary(column.type):
                    lengths = pc.binary_length(column.dictionary).take(column.indices)
                else:
                    lengths = pc.binary_length(column)
                size += pc.sum(lengths).as_py() or 0
            check_unpacked(size)


def arrow_preview(path: Path, layout: ArrowFile | InMemory) -> Preview:
    source = arrow_source(path, layout)
    if layout == ArrowFile(is_parquet=True):
        _check_parquet_size(path, source.schema)
    image_columns = []
    for field in source.schema:
        feature = source.features.get(field.name)
        is_declared = isinstance(feature, dict) and feature.get("_type") == "Image"
        if is_declared or str(field.type).startswith("struct<bytes: binary"):
            image_columns.append(folded(field.name))

    def rows() -> Iterator[NumberedRow]:
        yield 0, source.schema.names
        yield from _as_text(enumerate(arrow_rows(source, frozenset()), 1))

    return Preview(path, layout, rows, starts_with_header=True, image_columns=tuple(image_columns))


def frame_preview(path: Path, frame: Any) -> Preview:
    """A DataFrame's rows are numbered by their position, from 0."""

    def rows() -> Iterator[NumberedRow]:
        yield -1, [str(name) for name in frame.columns]
        yield from _as_text(enumerate(frame_rows(frame)))

    return Preview(path, InMemory(frame, is_frame=True), rows, starts_with_header=True)


def _previews(path: Path, options: ReadOptions, findings: Findings) -> list[Preview]:
    suffix = _suffix(path)
    if suffix in (".parquet", ".arrow"):
        return [arrow_preview(path, ArrowFile(is_parquet=suffix == ".parquet"))]
    if path.suffix == ".csv" and (is_release(path.parent) or (path.parent / SPLIT_NOTE).is_file()):
        return [_own_preview(path)]
    content = content_of(path)
    if suffix in _VAGUE_SUFFIXES and content.startswith(b"PAR1"):
        return [arrow_preview(path, ArrowFile(is_parquet=True))]
    if suffix in (".xlsx", ".xlsm") or content.startswith(b"PK\x03\x04"):
        return _sheet_previews(path)
    encoding = _encoding(path, content, options, findings)
    if suffix in _JSON_SUFFIXES or (suffix in _VAGUE_SUFFIXES and re.match(rb'[\s\[]*\{\s*"', content)):
        return [_json_preview(path, content, encoding)]
    return _delimited_previews(path, encoding)


def _under_names(previews: Sequence[Preview], names: Sequence[str]) -> Preview:
    """A table that has no header, under the names of `--columns`."""
    path = previews[0].path
    if previews[0].starts_with_header:
        raise InputError(f"{path} names its own columns. Leave out --columns.")
    shape = RowShape(len(names))

    def fitting(preview: Preview) -> int:
        rows = [cells for _, cells in preview.first_rows(TITLE_ROWS)]
        if preview.is_aligned:  # A text takes up all the words that are left over.
            return sum(len(cells) >= len(names) for cells in rows)
        return sum(map(shape.fits, rows))

    best = max(previews, key=fitting)
    if not fitting(best):
        raise InputError(f"The rows of {path} do not have {len(names)} cells. Give --columns a name for each.")
    header = (best.skipped_lines, list(names))
    return replace(best, rows=lambda: chain([header], best.rows()), starts_with_header=True)


def previews_of(path: Path, options: ReadOptions, findings: Findings) -> list[Preview]:
    """Each way to read a file: under each usual delimiter, or each of its sheets."""
    with naming_damage(path):
        previews = _previews(path, options, findings)
    if not previews:
        raise InputError(f"{path} has no sheet. Check the file.")
    if options.columns:
        return [_under_names(previews, options.columns)]
    return previews
